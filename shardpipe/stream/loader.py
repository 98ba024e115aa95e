"""A stream run ahead of its consumer, counting what it hands over."""

import multiprocessing
import os
import time
import weakref
from collections.abc import Callable, Iterator, Mapping
from itertools import islice
from numbers import Real
from typing import Any

from shardpipe.errors import ShardpipeError, one_of, whole_number
from shardpipe.machine import default_threads, default_workers
from shardpipe.plan.state import Position
from shardpipe.runtime.counters import Counters
from shardpipe.runtime.pinning import pinner
from shardpipe.runtime.pipeline import Crew, Feed, feed
from shardpipe.runtime.workers.pool import Workers
from shardpipe.schedule.job import Recipe
from shardpipe.schedule.schedule import Schedule
from shardpipe.storage.spool import Spool
from shardpipe.stream.train import TrainStream
from shardpipe.stream.val import ValStream


class Loader:
    """Runs a stream ahead of the consumer. Nothing starts before the first batch is asked for.

    A `for` over a training loader goes on from where the last one stopped, to the end of that
    epoch. Over a validation loader it is one pass from the beginning.

    Args:
        stream: A `TrainStream` or a `ValStream`.
        num_workers: Processes that make batches. With 0, threads of this process do. Default:
            up to 4 for a training stream that decodes or transforms, and otherwise 0.
        threads: Decoding threads in each process. Default: this rank's share of the cores.
        prefetch: Batches under way in each process.
        pin_memory: Hand over tensors in page-locked memory, for non-blocking copies to a GPU.
        start_method: "fork", "spawn" or "forkserver". Default: that of `multiprocessing`.
        timeout: Seconds to wait for one batch, after which the loop raises. Default: no limit.
    """

    def __init__(
        self,
        stream: TrainStream | ValStream,
        *,
        num_workers: int | None = None,
        threads: int | None = None,
        prefetch: int = 2,
        pin_memory: bool = False,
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
        if num_workers is not None:
            num_workers = whole_number("num_workers", num_workers, least=0)
        self._num_workers = num_workers
        self._threads = None if threads is None else whole_number("threads", threads, least=1)
        self._prefetch = whole_number("prefetch", prefetch, least=1)
        self._pin_memory = pin_memory
        self._start_method = start_method
        self._timeout = None if timeout is None else _seconds(timeout)
        self._counters = Counters()
        self._waited = self._used = 0.0  # seconds: for batches, and on them
        self._run: _Run | None = None

    @property
    def epoch(self) -> int:
        """The epoch that the next batch belongs to."""
        return self.stream._current().epoch

    def __len__(self) -> int:
        """The batches in an epoch on this rank."""
        return self.stream._schedule().length(self.stream._position)

    def __iter__(self) -> Iterator[Any]:
        return self._batches(None)

    def batches(self, n: int) -> Iterator[Any]:
        """The next `n` training batches, across epochs; or at most `n` of a validation pass."""
        return self._batches(whole_number("n", n, least=0))

    def skip(self, n: int) -> None:
        """Pass over the next `n` training batches without reading them."""
        if isinstance(self.stream, ValStream):
            raise ShardpipeError("skip() is for training. A validation pass has every sample.")
        n = whole_number("n", n, least=0)
        self.stream._position = self.stream._schedule().after(self.stream._current(), n)

    def state_dict(self) -> dict[str, Any]:
        """The position after the last batch handed over: small, JSON, and equal on all ranks."""
        return self.stream.state_dict()

    def load_state_dict(self, state_dict: Mapping[str, Any], *, new_phase: bool = False) -> None:
        """See `TrainStream.load_state_dict`."""
        self.stream.load_state_dict(state_dict, new_phase=new_phase)

    def stats(self) -> dict[str, float]:
        """This rank's totals so far. Time counts only while a loop over the loader is running."""
        counters, elapsed = self._counters, self._waited + self._used or float("inf")
        return {
            "samples": counters.samples,
            "samples_per_second": counters.samples / elapsed,
            "wait_share": self._waited / elapsed,
            "bytes_read": counters.bytes_read,
            "retries": counters.retries,
            "skipped": counters.skipped,
            "rejected": counters.rejected,
        }

    def close(self) -> None:
        """Stop all processes and threads. The position stays, and the next loop starts new ones."""
        run, self._run = self._run, None
        if run:
            run.close()
            if self._timeout and run.interrupted:  # a thread that was left behind may still plan
                self.stream._scheduled = None

    def __enter__(self) -> "Loader":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_run": None}

    def _batches(self, count: int | None) -> Iterator[Any]:
        stream = self.stream
        training = isinstance(stream, TrainStream)
        position = stream._current()
        epoch, done = position.epoch, 0
        limit, loop = None if training else count, None
        last = count == 0
        if isinstance(stream, ValStream) and not last:
            loop, position = stream._begin()
            if count and position.steps >= count:  # what is to be resumed is a longer pass
                position = Position()
            done = int(position.steps)
        while not last:
            asked = time.perf_counter()
            if training:
                position = stream._position  # which a loaded state or `skip` may have moved
            if isinstance(stream, ValStream):
                stream._check_loop(loop)
            try:
                run = self._run_at(position, None if limit is None else limit - done)
                batch, position = run.take()
            except BaseException:
                self.close()
                raise
            done += 1
            ended = position.epoch != epoch and not (training and count)
            last = ended or done == count
            if isinstance(stream, ValStream):
                stream._record(position, ended=last)
                if last:
                    run.rest()
            else:
                stream._position = position  # before the yield: a trainer may never come back
            handed = time.perf_counter()
            self._waited += handed - asked
            try:
                yield batch
            except GeneratorExit:  # `break`, or an exception in the loop
                if not last and self._run is run and run.position is position:
                    self.close()
                raise
            self._used += time.perf_counter() - handed  # not if dropped: that may be much later
            del batch

    def _run_at(self, position: Position, limit: int | None) -> "_Run":
        """The run whose next batch is at `position`, made with the stream's present transforms."""
        schedule, recipe, run = self.stream._schedule(), self.stream._recipe(), self._run
        if run and not run.serves(schedule, recipe, position):
            self.close()
        if self._run is None:
            self._run = self._new_run(recipe)
        if self._run.position is None:
            positions = islice(schedule.positions(position), limit)
            jobs = self.stream._supply.jobs(schedule, self._run.spool, self._counters)
            crew, ahead = self._run.crew, self._run.ahead
            batches = feed(jobs, positions, crew, ahead, self._counters, self._timeout)
            self._run.begin(schedule, position, batches)
        return self._run

    def _new_run(self, recipe: Recipe) -> "_Run":
        count, spool = self._worker_count(recipe), self.stream._supply.new_spool()
        new_maker = self.stream._makers(self._threads or default_threads(max(1, count)), spool)
        pin = pinner(self._pin_memory)
        if not count:
            return _Run(new_maker(recipe), spool, self._prefetch, pin)
        workers = Workers(
            recipe,
            new_maker,
            count=count,
            prefetch=self._prefetch,
            start_method=self._start_method,
            arrive=pin,
            timeout=self._timeout,
        )
        return _Run(workers, spool, self._prefetch * count, pinner(False))

    def _worker_count(self, recipe: Recipe) -> int:
        """Workers keep the work off the trainer's GIL. Bare bytes are sooner read than sent."""
        if self._num_workers is not None:
            return self._num_workers
        busy = recipe.decode or recipe.transform or recipe.batch_transform
        training = isinstance(self.stream, TrainStream)
        return default_workers(self._start_method) if busy and training else 0


class _Run:
    """A crew and the batches that it has under way. It stops when dropped, and at exit."""

    def __init__(
        self, crew: Crew, spool: Spool | None, ahead: int, hand_over: Callable[[Any], Any]
    ) -> None:
        self.crew, self.spool, self.ahead = crew, spool, ahead
        self.position: Position | None = None  # of the next batch; None while at rest
        self.interrupted = False  # whether the last `take` gave no batch
        self._hand_over = hand_over
        self._pid = os.getpid()
        self._feeds: list[Feed] = []  # one at most, in a list that the finalizer can see
        self.close = weakref.finalize(self, _stop, crew, self._feeds, self._pid)

    def serves(self, schedule: Schedule, recipe: Recipe, position: Position) -> bool:
        in_step = self.position is None or (self._schedule, self.position) == (schedule, position)
        return in_step and self.crew.recipe == recipe and self._pid == os.getpid()

    def begin(self, schedule: Schedule, position: Position, batches: Feed) -> None:
        self._schedule, self.position = schedule, position
        self._feeds.append(batches)

    def take(self) -> tuple[Any, Position]:
        """The next batch, and the position after it."""
        assert self.position is not None
        self.interrupted = True
        try:
            batch = self._hand_over(next(self._feeds[0]))
        except StopIteration:
            raise ShardpipeError(
                "A shorter loop over this validation loader was begun inside this one, and left "
                "unfinished. Give a nested loop a Loader of its own."
            ) from None
        self.interrupted = False
        self.position = self._schedule.after(self.position)
        return batch, self.position

    def rest(self) -> None:
        self.position = None
        self._feeds.pop().close()
        self.crew.rest()


def _seconds(timeout: object) -> float:
    if isinstance(timeout, bool) or not isinstance(timeout, Real) or not float(timeout) > 0:
        raise ShardpipeError(
            f"timeout must be a number of seconds above 0, or None for no limit, not {timeout!r}."
        )
    return float(timeout)


def _stop(crew: Crew, feeds: list[Feed], pid: int) -> None:
    if pid == os.getpid():  # a forked child inherits this finalizer, but not the crew
        crew.close()
        while feeds:
            feeds.pop().close()
