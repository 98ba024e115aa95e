"""The threads that wait on the store."""

import threading
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import count
from queue import PriorityQueue
from typing import Generic, TypeVar

from shardpipe.storage.retry import Abandoned, Outage

THREADS = 32  # requests in flight for one rank
MAX_CLOSING = 2.0  # seconds; a thread in a stalled request ends later, by itself

Range = TypeVar("Range")


@dataclass(slots=True, eq=False)
class Request(Generic[Range]):
    range: Range
    done: bool = False
    error: Exception | None = None


class Fetchers(Generic[Range]):
    """A pool of threads that call `read` for each range, urgent ones first and else in turn.

    They are daemons, since an executor's would finish their queue before Python could exit.
    """

    def __init__(self, read: Callable[[Range], None]) -> None:
        self._read = read
        self._queue: PriorityQueue[tuple[bool, int, Request[Range] | None]] = PriorityQueue()
        self._order = count()
        self._finished = threading.Condition()  # one for all: an Event each is many objects
        self._pool: list[threading.Thread] = []
        self._second_tries: list[threading.Thread] = []

    def start(self, range: Range, *, urgent: bool = False) -> Request[Range]:
        request = Request(range)
        self._queue.put((not urgent, next(self._order), request))
        if len(self._pool) < THREADS:
            self._pool.append(_started(self._serve))
        return request

    def wait(self, requests: Iterable[Request[Range]], timeout: float | None = None) -> None:
        """Wait for all, and raise the first one's error, or `TimeoutError` after `timeout` seconds.

        A request that gave up before it was waited for is made again: the store may be back by now.
        """
        deadline = None if timeout is None else time.monotonic() + timeout
        for request in requests:
            if request.done and isinstance(request.error, Outage):
                self._try_again(request)
            with self._finished:
                while not request.done:
                    left = None if deadline is None else deadline - time.monotonic()
                    if left is not None and left <= 0:
                        raise TimeoutError(f"A batch's bytes did not arrive in {timeout:g} s.")
                    self._finished.wait(left)
            if request.error:
                raise request.error

    def close(self) -> None:
        for _ in self._pool:
            self._queue.put((False, -next(self._order), None))
        deadline = time.monotonic() + MAX_CLOSING
        for thread in self._pool + self._second_tries:
            if thread is not threading.current_thread():  # a collection may run on any thread
                thread.join(max(0, deadline - time.monotonic()))

    def _try_again(self, request: Request[Range]) -> None:
        """On a thread of its own, since the whole pool may be waiting out the outage."""
        request.done, request.error = False, None
        self._second_tries = [thread for thread in self._second_tries if thread.is_alive()]
        self._second_tries.append(_started(lambda: self._fetch(request)))

    def _serve(self) -> None:
        while request := self._queue.get()[2]:
            self._fetch(request)

    def _fetch(self, request: Request[Range]) -> None:
        try:
            self._read(request.range)
        except Abandoned:
            request.error = Abandoned()  # with no traceback, which would tie this frame in a cycle
        except Exception as error:
            request.error = error
        with self._finished:
            request.done = True
            self._finished.notify_all()


def _started(target: Callable[[], None]) -> threading.Thread:
    thread = threading.Thread(target=target, name="shardpipe-fetch", daemon=True)
    thread.start()
    return thread
