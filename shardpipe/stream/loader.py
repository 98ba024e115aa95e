"""A stream run ahead of its consumer, counting what it hands over."""

import copy
import multiprocessing
import time
from collections.abc import Iterator, Mapping
from dataclasses import replace
from numbers import Real
from typing import Any

from shardpipe.errors import ShardpipeError, one_of, whole_number
from shardpipe.machine import default_workers
from shardpipe.runtime.jobs import Counters
from shardpipe.runtime.pipeline import RunSettings
from shardpipe.runtime.transfer import Device, parse_device
from shardpipe.stream.base import cursor_of
from shardpipe.stream.cursor import TrainCursor
from shardpipe.stream.runner import Adapt, Runner
from shardpipe.stream.train import TrainStream
from shardpipe.stream.val import ValStream

MAX_PREFETCH = 10_000


class Loader:
    """An iterable over a stream's batches, which are made ahead of the consumer.

        loader = Loader(TrainStream("train.json", batch_size=32, buckets=512))
        for epoch in range(loader.epoch, 10):
            for batch in loader:
                ...
            save(loader.state_dict())

    A `for` over a training loader goes on from where the last one stopped, to the end of that
    epoch. Over a validation loader it is one pass. Nothing starts before the first batch is asked
    for, and `break`, `close()`, leaving a `with` block or the program's end stops the workers.

    Args:
        stream: A `TrainStream` or a `ValStream`.
        num_workers: Processes that make batches. With 0, threads of this process do. Default:
            up to 4 for a training stream that decodes or transforms, and otherwise 0.
        threads: Decoding threads in each process. Default: this rank's share of the cores.
        prefetch: Batches under way in each process.
        pin_memory: Hand over tensors in page-locked memory, for non-blocking copies to a GPU.
        device: Hand over tensors on this device. To a CUDA device they are copied from page-locked
            memory on a side stream, one batch ahead. "cuda" is the GPU that is current when the
            first batch is asked for.
        start_method: "fork", "spawn" or "forkserver". Default: that of `multiprocessing`.
        timeout: Seconds to wait for one batch, after which the loop raises. Default: no limit,
            and a warning after a minute.
    """

    def __init__(
        self,
        stream: TrainStream | ValStream,
        *,
        num_workers: int | None = None,
        threads: int | None = None,
        prefetch: int = 2,
        pin_memory: bool = False,
        device: Device | None = None,
        start_method: str | None = None,
        timeout: float | None = None,
    ) -> None:
        if not isinstance(stream, TrainStream | ValStream):
            raise ShardpipeError(
                f"A Loader runs a TrainStream or a ValStream, not {stream!r}. A webdataset "
                "pipeline goes in DataLoader(pipeline, batch_size=None)."
            )
        one_of("start_method", start_method, None, *multiprocessing.get_all_start_methods())
        self.stream = stream
        self._default_workers = num_workers is None
        self._settings = RunSettings(
            workers=0 if num_workers is None else whole_number("num_workers", num_workers, least=0),
            threads=None if threads is None else whole_number("threads", threads, least=1),
            prefetch=whole_number("prefetch", prefetch, least=1),
            pin_memory=pin_memory,
            device=None if device is None else parse_device(device),
            start_method=start_method,
            timeout=None if timeout is None else _seconds(timeout),
        )
        if prefetch > MAX_PREFETCH:
            raise ShardpipeError(f"prefetch is at most {MAX_PREFETCH:,} batches, not {prefetch:,}.")
        self._counters = Counters()
        self._runner = Runner(self._counters)
        self._waited = self._used = 0.0  # seconds: for batches, and on them

    def __setattr__(self, name: str, value: object) -> None:
        if name in ("transform", "batch_transform") and type(self) is Loader:
            raise ShardpipeError(f"A Loader has no {name}. Assign loader.stream.{name}.")
        super().__setattr__(name, value)

    @property
    def epoch(self) -> int:
        """The epoch of the next batch. For a `ValStream(resume=True)`, the passes completed."""
        return cursor_of(self.stream).position().epoch

    @property
    def step(self) -> int:
        """The global steps that the run has completed, over all epochs, restarts and rescales."""
        if not isinstance(cursor := cursor_of(self.stream), TrainCursor):
            return int(cursor.position().steps)
        return cursor.step()

    def __len__(self) -> int:
        """The batches in an epoch on this rank."""
        return cursor_of(self.stream).epoch_length()

    def __iter__(self) -> Iterator[Any]:
        return self._batches(None)

    def batches(self, n: int) -> Iterator[Any]:
        """The next `n` training batches, across epochs; or at most the first `n` of a pass."""
        return self._batches(whole_number("n", n, least=0))

    def skip(self, n: int) -> None:
        """Pass over the next `n` training batches without reading them."""
        if not isinstance(cursor := cursor_of(self.stream), TrainCursor):
            raise ShardpipeError("skip() is for training. A validation pass has every sample.")
        cursor.skip(whole_number("n", n, least=0))

    def state_dict(self) -> dict[str, Any]:
        """The position after the last batch handed over: small, JSON, and equal on all ranks."""
        return self.stream.state_dict()

    def load_state_dict(self, state_dict: Mapping[str, Any], *, new_phase: bool = False) -> None:
        """Go on from a saved position, as the stream's own `load_state_dict` describes."""
        self.stream.load_state_dict(state_dict, new_phase=new_phase)

    def stats(self) -> dict[str, float]:
        """This rank's totals so far, for any logger. Time counts only while a loop is running.

        "samples" are the valid rows handed over, and "bytes_read" their batches' stored size.
        "wait_share" is the share of the time spent waiting for a batch. "retries" are requests sent
        again, "skipped" the samples that failed, and "rejected" those that a transform refused.
        With `Decode(cache=True)`, "cache_hits" and "cache_misses" count those rows' pictures.
        """
        counters, elapsed = self._counters, self._waited + self._used or float("inf")
        stats = {
            "samples": counters.samples,
            "samples_per_second": counters.samples / elapsed,
            "wait_share": self._waited / elapsed,
            "bytes_read": counters.bytes_read,
            "retries": counters.retries,
            "skipped": counters.skipped,
            "rejected": counters.rejected,
        }
        if (decode := cursor_of(self.stream).recipe.decode) and decode.cache:
            stats |= {"cache_hits": counters.cache_hits, "cache_misses": counters.cache_misses}
        return stats

    def close(self) -> None:
        """Stop all processes and threads. The position stays, and the next loop starts new ones."""
        self._runner.close()

    def __enter__(self) -> "Loader":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _batches(self, count: int | None, adapt: Adapt | None = None) -> Iterator[Any]:
        cursor, runner = cursor_of(self.stream), self._runner
        loop = cursor.loop(count)
        while not loop.ended:
            asked = time.perf_counter()
            batch = runner.next_batch(cursor, loop, self._present_settings, adapt)
            handed, position = time.perf_counter(), runner.position
            self._waited += handed - asked
            try:
                yield batch
            except GeneratorExit:  # `break`, or an exception in the loop
                if not loop.ended and runner.position is position:  # and no other loop has begun
                    self.close()
                raise
            self._used += time.perf_counter() - handed  # not if dropped: that may be much later
            del batch

    def _present_settings(self) -> RunSettings:
        """Workers keep the work off the trainer's GIL. Bare bytes are sooner read than sent."""
        recipe = cursor_of(self.stream).recipe
        busy = recipe.decode or recipe.transform or recipe.batch_transform
        if self._default_workers and busy and isinstance(self.stream, TrainStream):
            return replace(self._settings, workers=default_workers(self._settings.start_method))
        return self._settings


def adapted_batches(loader: Loader, count: int, adapt: Adapt) -> Iterator[tuple[Any, int, int]]:
    """For an adapter: `batches(count)`, each with its number of valid rows, and of planned rows."""
    counters = loader._counters
    before = replace(counters)
    for batch in loader._batches(count, adapt):
        rows = counters.rows + counters.fillers - before.rows - before.fillers
        yield batch, counters.samples - before.samples, rows
        before = replace(counters)


def twin_of(loader: Loader) -> Loader:
    """One with the same settings, and a position of its own."""
    twin = Loader(copy.copy(loader.stream))
    twin._settings, twin._default_workers = loader._settings, loader._default_workers
    return twin


def _seconds(timeout: object) -> float:
    if isinstance(timeout, bool) or not isinstance(timeout, Real) or not float(timeout) > 0:
        raise ShardpipeError(
            f"timeout must be a number of seconds above 0, or None for no limit, not {timeout!r}."
        )
    return float(timeout)
