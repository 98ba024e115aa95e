"""The limit: JPEGs that are already in memory, decoded and dropped. No resize, no batch."""

from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import cycle, islice

import simplejpeg

from tools.benchmark.comparison.fitting import cover, nearest_bucket, stored_size
from tools.benchmark.comparison.job import Batch, Job
from tools.benchmark.contenders import Batches


def decode_only(job: Job, threads: int) -> Batches:
    assert job.resolution
    tasks = cycle([_task(path.read_bytes(), job.resolution) for path in job.data.originals])
    pending: deque[Future[Batch]] = deque()
    with ThreadPoolExecutor(threads) as pool:
        while True:
            while len(pending) < 2 * threads:
                pending.append(pool.submit(_decode, list(islice(tasks, job.batch_size))))
            yield pending.popleft().result()


def _task(jpeg: bytes, resolution: int) -> tuple[bytes, int, int]:
    """The decoder may halve a picture, up to three times, while it still covers its bucket."""
    height, width = size = stored_size(jpeg)
    least, _, _ = cover(size, nearest_bucket(size, resolution))
    room = min(height // least[0], width // least[1])
    shrink = max(factor for factor in (1, 2, 4, 8) if factor <= max(1, room))
    return jpeg, -(-height // shrink), -(-width // shrink)


def _decode(tasks: list[tuple[bytes, int, int]]) -> Batch:
    for jpeg, height, width in tasks:
        simplejpeg.decode_jpeg(jpeg, min_height=height, min_width=width, strict=False)
    return {"txt": [""] * len(tasks)}
