"""The package's threads, and waits for a batch that are never silent for long.

Every thread is a daemon named `shardpipe-...`, so one that is stuck on a lost mount cannot keep a
loader from closing, or Python from exiting.
"""

import math
import os
import sys
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent import futures
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from queue import Empty, SimpleQueue
from typing import Any, NamedTuple, TypeVar

from shardpipe.errors import ShardpipeError, abridge, log
from shardpipe.stopwatch import with_stopwatch

WARN_AFTER = 60.0  # seconds for one batch; again whenever the wait has doubled
MAX_CLOSING = 2.0  # seconds; a thread that is still busy then ends later, by itself

T = TypeVar("T")
Item = TypeVar("Item")


class WaitReason(NamedTuple):
    """Who is waited for, and what the user can do if that never ends."""

    who: str
    advice: str


_A_THREAD = WaitReason("a thread", "Check the store or the disk that holds the data.")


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


class ThreadPool:
    """A thread pool. Unlike the standard one, it can close, and Python exit, while one is stuck.

    It closes at the end of a `with` block, when it is dropped, and at exit. Closing cancels what
    has not begun. `reason` is what a consumer's `Watch` says of a long wait for one of its tasks.
    """

    def __init__(self, count: int, name: str, reason: WaitReason = _A_THREAD) -> None:
        self._count, self._name, self._reason = count, name, reason
        self._work = _Work()
        self.close = weakref.finalize(self, self._work.stop, os.getpid())

    def __enter__(self) -> "ThreadPool":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def submit(self, function: Callable[..., T], *arguments: Any) -> Task[T]:
        task: Task[T] = Task(self._reason)
        self._put(task, with_stopwatch(partial(function, *arguments)), urgent=False)
        return task

    def map(self, function: Callable[[Item], T], items: Iterable[Item]) -> Iterator[T]:
        """Submit all the items now, and give their results in order."""
        tasks = deque(self.submit(function, item) for item in items)
        return (tasks.popleft().result() for _ in range(len(tasks)))

    def post(self, call: Callable[[], object], *, urgent: bool = False) -> None:
        """Like `submit`, without the cost of a task: `call` reports its own end, and its errors.

        An urgent one goes before all that wait.
        """
        self._put(None, call, urgent)

    def _put(self, task: Task[Any] | None, call: Callable[[], object], urgent: bool) -> None:
        if not self.close.alive:
            raise ShardpipeError("This iterator's threads have been stopped. Start a new loop.")
        work = self._work
        (work.calls.appendleft if urgent else work.calls.append)((task, call))
        work.turns.put(True)
        if len(work.threads) < self._count:
            work.threads.append(start_thread(self._name, work.serve))


def start_thread(name: str, target: Callable[..., object], *arguments: Any) -> threading.Thread:
    """A single daemon thread, named `shardpipe-{name}`."""
    thread = threading.Thread(target=target, args=arguments, name=f"shardpipe-{name}", daemon=True)
    thread.start()
    return thread


def join(threads: Sequence[threading.Thread]) -> None:
    """Wait for threads that were told to end, but not for ever."""
    if sys.is_finalizing():  # daemon threads have stopped where they were
        return
    deadline = time.monotonic() + MAX_CLOSING
    for thread in threads:
        if thread is not threading.current_thread():  # a collection may run on any thread
            thread.join(max(0, deadline - time.monotonic()))


class Watch:
    """The clock of the batch that a consumer waits for. `wait_for` enforces its `timeout`."""

    def __init__(self, timeout: float | None = None) -> None:
        self.timeout = timeout
        self._wait: _Wait | None = None

    @contextmanager
    def warning(self) -> Iterator[None]:
        """Warn of long waits from a thread, since the consumer's own may be the one stuck."""
        stop: SimpleQueue[None] = SimpleQueue()
        thread = start_thread("watch", self._warn, stop)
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
        outer, _current.wait = _current.wait, wait
        try:
            yield
        finally:
            _current.wait = outer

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
    wait = _current.wait or _Wait(0, math.inf, math.inf, reason, ())
    before, wait.reason = wait.reason, reason
    wait.keys = keys or wait.keys
    while not done(min(max(wait.timeout - wait.seconds(), 0), 0.5)):
        if wait.seconds() >= wait.timeout:
            raise ShardpipeError(
                f"{wait.news()} If it is only slow, raise timeout={wait.timeout:g}. "
                "The loader's position is unchanged."
            )
    wait.reason = before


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


class _CurrentWait(threading.local):
    wait: _Wait | None = None


_current = _CurrentWait()
os.register_at_fork(after_in_child=lambda: setattr(_current, "wait", None))


class _Work:
    """What a pool's threads share. They must not hold the pool, or it would never be dropped."""

    def __init__(self) -> None:
        self.calls: deque[tuple[Task[Any] | None, Callable[[], object]]] = deque()
        self.turns: SimpleQueue[bool] = SimpleQueue()  # True for each call; False ends a thread
        self.threads: list[threading.Thread] = []

    def serve(self) -> None:
        while self.turns.get():
            self._run_next()  # in a frame of its own, or an idle thread would hold a batch

    def stop(self, pid: int) -> None:
        if pid != os.getpid():  # a forked child has the pool, but not its threads
            return
        with suppress(IndexError):
            while True:
                if task := self.calls.popleft()[0]:
                    task.cancel()
        for _ in self.threads:
            self.turns.put(False)
        join(self.threads)

    def _run_next(self) -> None:
        try:
            task, call = self.calls.popleft()
        except IndexError:  # `stop` has taken it
            return
        if task is None:
            call()
        elif task.set_running_or_notify_cancel():
            try:
                task.set_result(call())
            except BaseException as error:
                task.set_exception(error)
                del task  # the error's traceback holds this frame
