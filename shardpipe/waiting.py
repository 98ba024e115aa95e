"""Waits for a batch that are never silent for long, and threads that may be left behind."""

import math
import os
import sys
import threading
import time
import weakref
from collections.abc import Callable, Iterator, Sequence
from concurrent import futures
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from queue import Empty, SimpleQueue
from typing import Any, NamedTuple, TypeVar

from shardpipe.errors import ShardpipeError, abridge, log

WARN_AFTER = 60.0  # seconds for one batch; again whenever the wait has doubled
MAX_CLOSING = 2.0  # seconds; a thread that is still busy then ends later, by itself

T = TypeVar("T")


class WaitReason(NamedTuple):
    """Who is waited for, and what the user can do if that never ends."""

    who: str
    advice: str


@dataclass
class _Wait:
    since: float
    timeout: float
    warn_after: float
    reason: WaitReason
    keys: Sequence[str]

    def seconds(self) -> float:
        return time.monotonic() - self.since

    def news(self) -> str:
        keys = abridge([f'"{key}"' for key in self.keys], 32)
        which = f" Its keys are {keys}." if keys else ""
        who, advice = self.reason
        return f"A batch has waited {self.seconds():.1f} s for {who}.{which} {advice}"


class _Present(threading.local):
    wait: _Wait | None = None


_present = _Present()
os.register_at_fork(after_in_child=lambda: setattr(_present, "wait", None))


class Watch:
    """The clock of the batch that a consumer waits for. `wait_for` enforces its `timeout`."""

    def __init__(self, timeout: float | None = None) -> None:
        self.timeout = timeout
        self._wait: _Wait | None = None

    @contextmanager
    def warning(self) -> Iterator[None]:
        """Warn of long waits from a thread, since the consumer's own may be the one stuck."""
        stop: SimpleQueue[None] = SimpleQueue()
        thread = threading.Thread(
            target=self._warn, args=(stop,), name="shardpipe-watch", daemon=True
        )
        thread.start()
        try:
            yield
        finally:
            stop.put(None)
            join([thread])

    @contextmanager
    def during(self, reason: WaitReason, keys: Sequence[str] = ()) -> Iterator[None]:
        """One stage of the wait. The first after a `reset` starts the clock."""
        limit = self.timeout or math.inf
        wait = self._wait = self._wait or _Wait(time.monotonic(), limit, WARN_AFTER, reason, keys)
        wait.reason, wait.keys = reason, keys
        outer, _present.wait = _present.wait, wait
        try:
            yield
        finally:
            _present.wait = outer

    def reset(self) -> None:
        self._wait = None

    def _warn(self, stop: SimpleQueue[None]) -> None:
        while True:
            wait = self._wait
            pause = min(wait.warn_after - wait.seconds(), WARN_AFTER) if wait else WARN_AFTER
            if wait and pause <= 0:
                wait.warn_after = 2 * wait.seconds()
                hint = "" if self.timeout else " Loader(timeout=...) sets a limit to the wait."
                log.warning(f"shardpipe: {wait.news()}{hint}")
                continue
            with suppress(Empty):
                stop.get(timeout=pause)
                return


def wait_for(done: Callable[[float], object], reason: WaitReason, keys: Sequence[str] = ()) -> None:
    """Call `done`, which may block for the seconds that it is given, until it says yes."""
    wait = _present.wait or _Wait(0, math.inf, math.inf, reason, ())
    before, wait.reason = wait.reason, reason
    wait.keys = keys or wait.keys
    while not done(min(max(wait.timeout - wait.seconds(), 0), 0.5)):
        if wait.seconds() >= wait.timeout:
            raise ShardpipeError(
                f"{wait.news()} If it is only slow, raise timeout={wait.timeout:g}. "
                "The loader's position is unchanged."
            )
    wait.reason = before


class Task(futures.Future[T]):
    """A future whose `result` keeps to the caller's `Watch`."""

    def __init__(self, reason: WaitReason) -> None:
        super().__init__()
        self._reason = reason

    def done_within(self, seconds: float) -> bool:
        with suppress(futures.TimeoutError):
            self.exception(seconds)
        return self.done()

    def result(self, timeout: float | None = None) -> T:
        if timeout is None and not self.done():
            wait_for(self.done_within, self._reason)
        return super().result(timeout)


_Queue = SimpleQueue[tuple[Task[Any], Callable[[], Any]] | None]


class Threads:
    """A thread pool. Unlike the standard one, it can close, and Python exit, while one is stuck."""

    def __init__(self, count: int, name: str, reason: WaitReason) -> None:
        self._count, self._name, self._reason = count, name, reason
        self._queue: _Queue = SimpleQueue()
        self._threads: list[threading.Thread] = []
        self.close = weakref.finalize(self, _stop, self._queue, self._threads, os.getpid())

    def submit(self, function: Callable[..., T], *arguments: Any) -> Task[T]:
        task: Task[T] = Task(self._reason)
        if not self.close.alive:
            raise ShardpipeError("This iterator's threads have been stopped. Start a new loop.")
        self._queue.put((task, partial(function, *arguments)))
        if len(self._threads) < self._count:
            thread = threading.Thread(
                target=_serve, args=(self._queue,), name=self._name, daemon=True
            )
            thread.start()
            self._threads.append(thread)
        return task


def join(threads: Sequence[threading.Thread]) -> None:
    """Wait for threads that were told to end, but not for ever."""
    if sys.is_finalizing():  # daemon threads have stopped where they were
        return
    deadline = time.monotonic() + MAX_CLOSING
    for thread in threads:
        if thread is not threading.current_thread():  # a collection may run on any thread
            thread.join(max(0, deadline - time.monotonic()))


def _serve(queue: _Queue) -> None:
    while item := queue.get():
        _run(*item)
        del item  # or an idle thread would hold a batch


def _run(task: Task[T], function: Callable[[], T]) -> None:
    try:
        task.set_result(function())
    except BaseException as error:
        task.set_exception(error)
        del task  # the error's traceback holds this frame


def _stop(queue: _Queue, threads: list[threading.Thread], pid: int) -> None:
    if pid != os.getpid():  # a forked child has the pool, but not its threads
        return
    with suppress(Empty):
        while item := queue.get_nowait():
            item[0].cancel()
    for _ in threads:
        queue.put(None)
    join(threads)
