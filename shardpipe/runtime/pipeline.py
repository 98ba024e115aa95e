"""The one way from jobs to batches: jobs are started ahead, and finished in order."""

import os
import weakref
from collections import deque
from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch.utils.data import get_worker_info

from shardpipe.decode.draft import BatchResult
from shardpipe.decode.recipe import Recipe
from shardpipe.machine import default_threads
from shardpipe.runtime.bulk import WorkersOrThreads, is_bulk
from shardpipe.runtime.jobs import Jobs
from shardpipe.runtime.maker import BatchMaker, Finish
from shardpipe.runtime.pinning import pinner
from shardpipe.runtime.workers.pool import Workers
from shardpipe.schedule.job import Job
from shardpipe.storage.reader import Reader
from shardpipe.waiting import WaitReason, Watch

MAX_FAILED_SPARES = 4096  # for one batch, before the search for a sound sample is given up

_READ = WaitReason("its samples to be read", "Check the store or the disk that holds the data.")
_TRANSFORM = WaitReason(
    "a transform in the trainer's own thread", "Only in a worker can that be interrupted."
)

Batches = Generator[Any, None, None]
Executor = BatchMaker | WorkersOrThreads


@dataclass(frozen=True, kw_only=True)
class Settings:
    """How a pipeline runs. None of it changes a batch. `Loader` describes each."""

    workers: int = 0
    threads: int | None = None
    prefetch: int = 1
    pin_memory: bool = False
    start_method: str | None = None
    timeout: float | None = None


class Pipeline:
    """The threads or processes that make batches to one recipe. It stops when dropped, and at exit.

    After `start`, it is an iterator over the batches of those jobs. After `rest`, it holds no
    batch, and can be started again with the same workers.
    """

    def __init__(self, recipe: Recipe, settings: Settings, reader: Reader) -> None:
        self.recipe, self.reader, self._timeout = recipe, reader, settings.timeout
        stock_worker = get_worker_info()
        processes = settings.workers or (stock_worker.num_workers if stock_worker else 1)
        new_maker = partial(
            BatchMaker, recipe, reader, settings.threads or default_threads(processes)
        )
        pin = pinner(settings.pin_memory)
        self._executor: Executor
        if settings.workers:  # their batches are pinned as they arrive, on a thread
            self._hand_over = pinner(False)
            workers = Workers(
                new_maker,
                count=settings.workers,
                prefetch=settings.prefetch,
                start_method=settings.start_method,
                arrive=pin,
                timeout=settings.timeout,
            )
            self._executor = WorkersOrThreads(workers, new_maker(), recipe, pin)
        else:
            self._hand_over, self._executor = pin, new_maker()
        self._ahead = settings.prefetch * max(1, settings.workers)
        self._pid = os.getpid()
        self._running: list[Batches] = []  # one at most, in a list that the finalizer can see
        self.close = weakref.finalize(self, _stop, self._executor, self._running, self._pid)

    @property
    def is_inherited(self) -> bool:
        """Whether this process is a forked child, which has none of the threads or workers."""
        return self._pid != os.getpid()

    def start(self, jobs: Jobs) -> None:
        run = _Run(jobs, self._executor, self.recipe, Watch(self._timeout))
        self._running.append(run.batches(self._ahead))

    def __iter__(self) -> Iterator[Any]:
        return self

    def __next__(self) -> Any:
        return self._hand_over(next(self._running[0]))

    def rest(self) -> None:
        self._running.pop().close()
        self._executor.rest()


class _Run:
    """One sequence of jobs on its way through an executor."""

    def __init__(self, jobs: Jobs, executor: Executor, recipe: Recipe, watch: Watch) -> None:
        self._jobs, self._executor, self._recipe, self._watch = jobs, executor, recipe, watch
        self._under_way: deque[tuple[Job, Finish]] = deque()

    def batches(self, ahead: int) -> Batches:
        """The batch of each job, with `ahead` more under way."""
        under_way, coming = self._under_way, iter(self._jobs)
        with closing(self._jobs), self._watch.warning():
            while job := self._waited(partial(next, coming, None)):
                under_way.append((job, self._executor.start(job)))
                most = 1 if is_bulk(job, self._recipe) else ahead  # more would only take memory
                while under_way and (not self._jobs.ready() or len(under_way) > most):
                    yield from self._finish_oldest()
            while under_way:
                yield from self._finish_oldest()

    def _finish_oldest(self) -> Iterator[Any]:
        """Its batch, or nothing if it was given up. No frame holds a batch that was handed over."""
        job, finish = self._under_way.popleft()
        result = self._finished(job, finish)
        failures = [line for row, line in result.failures.items() if job.valid[row]]
        if result.failures:
            result = self._with_spares(job, result)
        self._jobs.finished(job)
        self._jobs.counters.add_rejected(job, result.rejected)
        self._jobs.counters.add_failures(failures, self._recipe.skip)
        self._watch.reset()
        made = [] if result.failures else [result.batch]
        return (made.pop() for _ in range(len(made)))

    def _with_spares(self, job: Job, result: BatchResult) -> BatchResult:
        """Fill the rows that failed, each with the first of its spares that is sound."""
        choices = self._jobs.spares(job, list(result.failures))
        first, bad = next(iter(result.failures.values())), set[int]()
        while result.failures:
            spares = {r: next((s for s in choices[r] if s not in bad), -1) for r in result.failures}
            if -1 in spares.values() or len(bad) > MAX_FAILED_SPARES:
                self._jobs.give_up(first)
                break
            second = self._waited(partial(self._jobs.spare_job, job, spares))
            result = self._finished(second, self._executor.start(second, result.draft))
            bad.update(spares[row] for row in result.failures)
        return result

    def _waited(self, get: Callable[[], Any]) -> Any:
        with self._watch.during(_READ):
            return get()

    def _finished(self, job: Job, finish: Finish) -> BatchResult:
        with self._watch.during(_TRANSFORM, job.rows.keys):  # an executor's waits give their own
            return finish()


def _stop(executor: Executor, running: list[Batches], pid: int) -> None:
    if pid == os.getpid():  # a forked child inherits this finalizer, but not the executor
        executor.close()
        while running:
            running.pop().close()
