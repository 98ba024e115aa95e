"""How fast a loader runs with one setting, and how much memory it takes.

Each setting runs in a new process, or it would inherit the heap of the ones before it.
"""

import multiprocessing
import os
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor, wait
from concurrent.futures.process import BrokenProcessPool
from functools import partial
from itertools import islice
from typing import Any, TypeVar

from shardpipe.errors import ShardpipeError
from shardpipe.inspection.memory import tree_total
from shardpipe.machine import default_threads
from shardpipe.stream.base import cursor_of
from shardpipe.stream.loader import Loader
from shardpipe.stream.train import TrainStream

PREFETCH = 2
MAX_WARM_UP = 1.0  # seconds, after the first batches have come
TOLERANCE = 0.05  # a setting this near to the best is as good

Result = TypeVar("Result")
NewStream = Callable[[], TrainStream]


def measure(new_stream: NewStream, workers: int, seconds: float) -> dict[str, Any]:
    method = multiprocessing.get_start_method()
    # A forked process shares the pages of this one's libraries, so this one has to count too.
    memory = partial(tree_total, os.getpid(), with_root=method == "fork")
    timed = partial(_timed, new_stream, workers, seconds, method, memory)
    result, peak = apart(timed, memory)
    return {**result, "peak_memory_bytes": max(peak, result["peak_memory_bytes"])}


def smallest_good(results: list[dict[str, Any]]) -> dict[str, Any]:
    """Of the settings that are as good as the best: the fewest workers, then the smallest batch."""
    enough = (1 - TOLERANCE) * max(result["samples_per_second"] for result in results)
    good = (result for result in results if result["samples_per_second"] >= enough)
    return min(good, key=lambda result: (result["num_workers"], result["batch_size"]))


def apart(work: Callable[[], Result], gauge: Callable[[], int] = int) -> tuple[Result, int]:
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


def _timed(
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
