"""The one way from jobs to batches: jobs are started ahead, and finished in order."""

import os
import weakref
from collections import deque
from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from functools import partial
from typing import Any

from shardpipe.decode.draft import BatchResult
from shardpipe.decode.recipe import Recipe
from shardpipe.job import Job
from shardpipe.runtime.executors import NewMaker, RunSettings, is_bulk, new_executor
from shardpipe.runtime.jobs import Jobs
from shardpipe.runtime.maker import BatchMaker, Executor, Finish
from shardpipe.runtime.memory import SENT_BYTES, jobs_within
from shardpipe.stopwatch import Stage, Stopwatch, timed
from shardpipe.storage.reader import Reader
from shardpipe.waiting import WaitReason, Watch

MAX_FAILED_SPARES = 4096  # for one batch, before the search for a sound sample is given up

_READ = WaitReason("its samples to be read", "Check the store or the disk that holds the data.")
_TRANSFORM = WaitReason(
    "a transform in the trainer's own thread", "Only in a worker can that be interrupted."
)

Batches = Generator[Any, None, None]


class Pipeline:
    """The threads or processes that make batches to one recipe. It stops when dropped, and at exit.

    After `start`, it is an iterator over the batches of those jobs. After `rest`, it holds no
    batch, and can be started again with the same workers.
    """

    def __init__(
        self,
        recipe: Recipe,
        settings: RunSettings,
        reader: Reader,
        new_maker: NewMaker = BatchMaker,
    ) -> None:
        self.recipe, self.reader, self._settings = recipe, reader, settings
        self._executor = self._new_executor(new_maker)
        self._pid = os.getpid()
        self._running: list[Batches] = []  # one at most, in a list that the finalizer can see
        self.close = weakref.finalize(self, _stop, self._executor, self._running, self._pid)

    @property
    def is_inherited(self) -> bool:
        """Whether this process is a forked child, which has none of the threads or workers."""
        return self._pid != os.getpid()

    def start(self, jobs: Jobs) -> None:
        run = _Run(jobs, self._executor_for(jobs), self.recipe, self._settings)
        self._running.append(run.batches())

    def __iter__(self) -> Iterator[Any]:
        return self

    def __next__(self) -> Any:
        return next(self._running[0])

    def rest(self) -> None:
        self._running.pop().close()
        self._executor.rest()

    def _new_executor(self, new_maker: NewMaker) -> Executor:
        """A subclass may wrap it, for the pipeline's whole life."""
        return new_executor(self.recipe, self._settings, self.reader, new_maker)

    def _executor_for(self, jobs: Jobs) -> Executor:
        """A subclass may wrap it, for one sequence of jobs."""
        return self._executor


class _Run:
    """One sequence of jobs on its way through an executor."""

    def __init__(
        self, jobs: Jobs, executor: Executor, recipe: Recipe, settings: RunSettings
    ) -> None:
        self._jobs, self._executor, self._recipe = jobs, executor, recipe
        self._settings, self._watch = settings, Watch(settings.timeout)
        self._under_way: deque[tuple[Job, Finish]] = deque()
        self._stopwatch = Stopwatch()

    def batches(self) -> Batches:
        """The batch of each job, with later jobs under way."""
        under_way, coming = self._under_way, iter(self._jobs)
        sent_ahead = self._settings.copies_batches  # that batch is no longer being made
        with closing(self._jobs), self._watch.warning():
            while job := self._stopwatch.run(self._start_next, coming):
                most = self._most_ahead(job)
                while under_way and (not self._jobs.ready() or len(under_way) > most + sent_ahead):
                    yield from self._finish_oldest()
            while under_way:
                yield from self._finish_oldest()

    @timed(Stage.PLANNING)
    def _start_next(self, coming: Iterator[Job]) -> Job | None:
        job: Job | None = self._wait_for_job(partial(next, coming, None))
        if job:
            self._under_way.append((job, self._executor.start(job)))
        return job

    def _most_ahead(self, job: Job) -> int:
        """How many jobs like this one may be under way behind the one that is waited for."""
        settings = self._settings
        if is_bulk(job, self._recipe):
            return 1  # more would only take memory
        ahead = settings.prefetch * max(1, settings.workers)
        if settings.memory is None:
            return ahead
        fit = jobs_within(settings.memory, job, self._recipe, self._jobs.counters.largest_sent)
        return min(ahead, max(settings.prefetch, fit - 1))

    def _finish_oldest(self) -> Iterator[Any]:
        """Its batch, or nothing if it was given up. No frame holds a batch that was handed over."""
        job, finish = self._under_way.popleft()
        result, failures = self._stopwatch.run(self._complete, job, finish)
        self._jobs.finished(job)
        self._jobs.counters.add_costs(self._stopwatch.take(), result.counts.get(SENT_BYTES, 0))
        self._jobs.counters.add_rejected(job, result.rejected)
        self._jobs.counters.add_failures(failures, self._recipe.skip)
        self._watch.reset()
        made = [] if result.failures else [result.batch]
        return (made.pop() for _ in range(len(made)))

    def _complete(self, job: Job, finish: Finish) -> tuple[BatchResult, list[str]]:
        """The job's result, and a line for each valid row that has failed."""
        result = self._finish(job, finish)
        self._jobs.counters.extra.update(result.counts)
        failures = [line for row, line in result.failures.items() if job.valid[row]]
        return self._fill_with_spares(job, result) if result.failures else result, failures

    def _fill_with_spares(self, job: Job, result: BatchResult) -> BatchResult:
        """Fill the rows that failed, each with the first of its spares that is sound."""
        choices = self._jobs.spares(job, list(result.failures))
        first, bad = next(iter(result.failures.values())), set[int]()
        while result.failures:
            spares = {r: next((s for s in choices[r] if s not in bad), -1) for r in result.failures}
            if -1 in spares.values() or len(bad) > MAX_FAILED_SPARES:
                self._jobs.give_up(first)
                break
            second = self._wait_for_job(partial(self._jobs.spare_job, job, spares))
            result = self._finish(second, self._executor.start(second, result.draft))
            bad.update(spares[row] for row in result.failures)
        return result

    def _wait_for_job(self, get: Callable[[], Any]) -> Any:
        with self._watch.during(_READ):
            return get()

    def _finish(self, job: Job, finish: Finish) -> BatchResult:
        with self._watch.during(_TRANSFORM, job.rows.keys):  # an executor's waits give their own
            return finish()


def _stop(executor: Executor, running: list[Batches], pid: int) -> None:
    if pid == os.getpid():  # a forked child inherits this finalizer, but not the executor
        executor.close()
        while running:
            running.pop().close()
