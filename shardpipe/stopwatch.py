"""Adds up where a loader's time goes, for `Loader.stats`.

A function that is marked `@timed` reports to the stopwatch that runs on its thread, if one does. A
`ThreadPool` task runs under that of the thread which submitted it.
"""

import itertools
import threading
import time
from collections import defaultdict, deque
from collections.abc import Callable, Mapping
from enum import Enum
from functools import partial, wraps
from typing import ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")

# For what is called for each member, since asking for a thread's CPU time is a system call. It is a
# prime, so that every member of a sample gets its turn.
SAMPLED = 17


class Stage(str, Enum):
    """A part of the work on a batch."""

    PLANNING = "planning"  # making a job, and handing it on
    FETCHING = "fetching"  # waiting for what is read ahead
    LOADING = "loading"  # reading and decoding together
    READING = "reading"  # the part of that which reads
    TRANSFORMS = "transforms"
    COPYING = "copying"  # into a batch, between processes, and to a device


# These may wait for anything. Others count CPU time, which leaves out their waits for the GIL.
_BY_THE_CLOCK = Stage.FETCHING, Stage.TRANSFORMS


class Stopwatch:
    """The seconds of each stage, from any number of threads."""

    def __init__(self) -> None:
        self.laps: deque[tuple[Stage, float]] = deque()  # which needs no lock

    def run(self, function: Callable[P, T], *arguments: P.args, **keywords: P.kwargs) -> T:
        """Call a function, with this as the thread's stopwatch."""
        outer, _current.stopwatch = _current.stopwatch, self
        try:
            return function(*arguments, **keywords)
        finally:
            _current.stopwatch = outer

    def take(self) -> dict[Stage, float]:
        """The seconds since the last call. Only one thread may call it."""
        seconds: defaultdict[Stage, float] = defaultdict(float)
        for _ in range(len(self.laps)):
            stage, lap = self.laps.popleft()
            seconds[stage] += lap
        return dict(seconds)


def timed(stage: Stage, every: int = 1) -> Callable[[Callable[P, T]], Callable[P, T]]:
    """Count a function's time towards a stage. With `every`, one call stands for so many."""
    clock = time.perf_counter if stage in _BY_THE_CLOCK else time.thread_time

    def decorate(function: Callable[P, T]) -> Callable[P, T]:
        calls = itertools.count(1)

        @wraps(function)
        def call(*arguments: P.args, **keywords: P.kwargs) -> T:
            if next(calls) % every or not (stopwatch := _current.stopwatch):
                return function(*arguments, **keywords)
            start = clock()
            try:
                return function(*arguments, **keywords)
            finally:
                stopwatch.laps.append((stage, every * (clock() - start)))

        return call

    return decorate


def with_stopwatch(call: Callable[[], T]) -> Callable[[], T]:
    """A call that runs under this thread's stopwatch, on whichever thread it is made."""
    return partial(stopwatch.run, call) if (stopwatch := _current.stopwatch) else call


def add_seconds(seconds: Mapping[Stage, float]) -> None:
    """Give this thread's stopwatch what another process has measured."""
    if stopwatch := _current.stopwatch:
        stopwatch.laps.extend(seconds.items())


class _Current(threading.local):
    stopwatch: Stopwatch | None = None


_current = _Current()
