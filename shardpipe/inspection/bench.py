"""How fast a loader runs with one setting, its memory, and where a sample spends its time.

Each setting runs in a new process, or it would inherit the heap of the ones before it.
"""

import multiprocessing
import os
import time
import timeit
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor, wait
from concurrent.futures.process import BrokenProcessPool
from contextlib import closing
from functools import partial
from itertools import islice
from typing import Any, TypeVar

from shardpipe.codecs.base import Codec, Context
from shardpipe.codecs.mask import MaskOf
from shardpipe.codecs.picture.codec import MultiCropCodec
from shardpipe.decode.ranges import open_large_members
from shardpipe.decode.recipe import Recipe
from shardpipe.decode.samples import Failed, load_sample
from shardpipe.errors import ShardpipeError, describe
from shardpipe.inspection.memory import tree_total
from shardpipe.job import Job, Row
from shardpipe.machine import default_threads
from shardpipe.plan.position import Position
from shardpipe.storage.reader import Reader
from shardpipe.storage.shard import Extent
from shardpipe.stream.base import cursor_of
from shardpipe.stream.loader import Loader
from shardpipe.stream.train import TrainStream

PREFETCH = 2
MAX_WARM_UP = 1.0  # seconds, after the first batches have come
TOLERANCE = 0.05  # a setting this near to the best is as good

Result = TypeVar("Result")
NewStream = Callable[[], TrainStream]

SAMPLES = 256  # that are read; fewer are decoded if time runs out


def measure(new_stream: NewStream, workers: int, seconds: float) -> dict[str, Any]:
    method = multiprocessing.get_start_method()
    # A forked process shares the pages of this one's libraries, so this one has to count too.
    memory = partial(tree_total, os.getpid(), with_root=method == "fork")
    timed = partial(_time_loader, new_stream, workers, seconds, method, memory)
    result, peak = run_in_process(timed, memory)
    return {**result, "peak_memory_bytes": max(peak, result["peak_memory_bytes"])}


def stage_times(new_stream: Callable[..., TrainStream], seconds: float) -> dict[str, float]:
    """Seconds a sample, with the stream's own crop and codecs."""
    cursor = cursor_of(new_stream())
    (batch_size,) = cursor.source.batch_sizes
    batches = -(-SAMPLES // batch_size)
    reading = _time_reading(new_stream(decode=False, crop="center"), batches) / batch_size

    schedule, (selection,) = cursor.schedule(), cursor.source.selection.parts
    decoding = resizing = count = 0.0
    with closing(Reader.for_shards(selection.manifest.shards)) as reader:
        end = time.perf_counter() + seconds
        jobs = map(schedule.job, islice(schedule.positions(Position()), batches))
        for job, row in ((each, row) for each in jobs for row in each.rows):
            times = _time_sample(row, job, cursor.recipe, reader)
            decoding, resizing, count = decoding + times[0], resizing + times[1], count + 1
            if time.perf_counter() > end:
                break
    return {"reading": reading, "decoding": decoding / count, "resizing": max(0, resizing / count)}


def smallest_good(results: list[dict[str, Any]]) -> dict[str, Any]:
    """Of the settings that are as good as the best: the fewest workers, then the smallest batch."""
    enough = (1 - TOLERANCE) * max(result["samples_per_second"] for result in results)
    good = (result for result in results if result["samples_per_second"] >= enough)
    return min(good, key=lambda result: (result["num_workers"], result["batch_size"]))


def run_in_process(
    work: Callable[[], Result], gauge: Callable[[], int] = int
) -> tuple[Result, int]:
    """What `work` returns in a new process, and the highest reading of `gauge` meanwhile."""
    with ProcessPoolExecutor(1) as pool:
        future, peak, pause = pool.submit(work), 0, 0.1
        while wait([future], pause).not_done:
            start = time.perf_counter()
            peak = max(peak, gauge())
            pause = max(0.1, 50 * (time.perf_counter() - start))  # so that it takes 2% of a core
        try:
            return future.result(), peak
        except BrokenProcessPool:
            raise ShardpipeError(
                "The measuring process died, perhaps out of memory. Try smaller --batch-sizes."
            ) from None


def _time_loader(
    new_stream: NewStream, workers: int, seconds: float, method: str, memory: Callable[[], int]
) -> dict[str, Any]:
    stream, turn = new_stream(), max(1, workers)
    with Loader(stream, num_workers=workers, prefetch=PREFETCH, start_method=method) as loader:
        batches = loader.batches(1 << 62)
        _take(batches, turn * PREFETCH, 0)  # processes start, and the epoch is planned
        _take(batches, turn, min(MAX_WARM_UP, seconds / 2))
        count, elapsed = _take(batches, turn, seconds)
        # Behind a model the queue is full, and that is when a loader takes the most.
        time.sleep(elapsed / count * turn * PREFETCH)
        peak = memory()
    (batch_size,) = cursor_of(stream).source.batch_sizes
    samples = count * batch_size
    return {
        "batch_size": batch_size,
        "num_workers": workers,
        "threads": default_threads(turn),
        "batches": count,
        "seconds_per_batch": elapsed / count,
        "seconds_per_sample": elapsed / samples,
        "samples_per_second": samples / elapsed,
        "peak_memory_bytes": peak,
    }


def _take(batches: Iterator[Any], turn: int, seconds: float) -> tuple[int, float]:
    """The batches taken, and their time. Workers finish in bursts, so only whole turns count."""
    start, count = time.perf_counter(), 0
    while not count or time.perf_counter() - start < seconds:
        count += sum(1 for _ in islice(batches, turn))
    return count, time.perf_counter() - start


def _time_reading(undecoded: TrainStream, count: int) -> float:
    """A loader's whole time for one batch with `decode=False`."""
    with Loader(undecoded, threads=1, prefetch=1) as loader:
        batches = loader.batches(1 + count)
        next(batches)  # waits for the plan too
        start = time.perf_counter()
        taken = sum(1 for _ in batches)
        return (time.perf_counter() - start) / taken


def _time_sample(row: Row, job: Job, recipe: Recipe, reader: Reader) -> tuple[float, float]:
    """Resizing is what fitting takes beyond the decoding that it begins with."""
    resized = False

    def unfitted(codec: Codec, data: bytes, context: Context) -> Any:
        nonlocal resized
        if not _resizes(codec, context):
            return codec.decode(data, context)
        resized = True
        return codec.decode_only(data, context)

    try:
        row = _in_memory(open_large_members(row, recipe, reader), reader)
        load = partial(load_sample, row, job.target, {}, recipe, reader, frames=job.frames)
        if isinstance(sample := load(), Failed):
            raise sample
    except (Failed, ValueError) as error:
        raise ShardpipeError(describe(row.url, row.key, f"{str(error).rstrip('.')}.")) from None
    decoding = _time_call(lambda: load(unfitted))
    return decoding, _time_call(load) - decoding if resized else 0


def _resizes(codec: Codec, context: Context) -> bool:
    geometry = context.geometry if codec.spatial or isinstance(codec, MaskOf) else None
    follows = geometry is not None and (geometry.scaled != geometry.original or geometry.is_padded)
    return follows or bool(context.own_crop) or isinstance(codec, MultiCropCodec)


def _in_memory(row: Row, reader: Reader) -> Row:
    """Those that are read by range stay where they are."""
    members = dict(row.members)
    for column, member in row.members.items():
        if member and isinstance(member[1], Extent):
            members[column] = member[0], reader.read(member[1])
    return row._replace(members=members)


def _time_call(work: Callable[[], Any]) -> float:
    """The quicker of two runs, since the first pays for cold caches."""
    return min(timeit.repeat(work, timer=time.thread_time, number=1, repeat=2))
