"""The threads that wait on the store or the disk."""

import threading
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import count
from queue import PriorityQueue
from typing import Generic, TypeVar

from shardpipe.storage.retry import Abandoned, Outage
from shardpipe.waiting import WaitReason, join, wait_for

THREADS = 32  # requests in flight for one rank

_FETCHING = WaitReason(
    "its samples to be fetched", "Check the store or the disk that holds the data."
)

Range = TypeVar("Range")


@dataclass(slots=True, eq=False)
class Request(Generic[Range]):
    """A read that has been started, and how it ended."""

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

    def wait(self, requests: Iterable[Request[Range]], keys: Sequence[str] = ()) -> None:
        """Wait for all, and raise the first one's error. `keys` name the batch if it takes long.

        A request that gave up before it was waited for is made again: the store may be back by now.
        """
        for request in requests:
            if request.done and isinstance(request.error, Outage):
                self._try_again(request)
            wait_for(partial(self._done_within, request), _FETCHING, keys)
            if request.error:
                raise request.error

    def close(self) -> None:
        for _ in self._pool:
            self._queue.put((False, -next(self._order), None))
        join(self._pool + self._second_tries)

    def _done_within(self, request: Request[Range], seconds: float) -> bool:
        with self._finished:
            return self._finished.wait_for(lambda: request.done, seconds)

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
