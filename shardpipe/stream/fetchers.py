"""The threads that wait on the network."""

import threading
import time
from itertools import count
from queue import PriorityQueue
from typing import TYPE_CHECKING

from shardpipe.storage.retry import Effort
from shardpipe.stream.spans import Need, Span

if TYPE_CHECKING:
    from shardpipe.storage.remote import RemoteShards

THREADS = 32  # requests in flight for one rank
MAX_CLOSING = 2.0  # seconds; a thread in a stalled request ends later, by itself


class Fetchers:
    """Daemon threads, since an executor's would finish their queue before Python could exit."""

    def __init__(self, shards: "RemoteShards") -> None:
        self.effort = Effort()
        self._shards = shards
        self._queue: PriorityQueue[tuple[bool, int, Span | None, list[Need]]] = PriorityQueue()
        self._order = count()
        self._threads: list[threading.Thread] = []

    def start(self, needs: list[Need], urgent: bool) -> None:
        """Fetch neighbours in one request. Those that are `held` get their data, if it is sound."""
        span = Span()
        for need in needs:
            need.span = span
        self._queue.put((not urgent, next(self._order), span, needs))
        if len(self._threads) < THREADS:
            thread = threading.Thread(target=self._serve, name="shardpipe-fetch", daemon=True)
            self._threads.append(thread)
            thread.start()

    def close(self) -> None:
        self.effort.stopped.set()
        for _ in self._threads:
            self._queue.put((False, -next(self._order), None, []))
        deadline = time.monotonic() + MAX_CLOSING
        for thread in self._threads:
            if thread is not threading.current_thread():  # a collection may run on any thread
                thread.join(max(0, deadline - time.monotonic()))

    def _serve(self) -> None:
        while self._fetch(*self._queue.get()[2:]):
            pass

    def _fetch(self, span: Span | None, needs: list[Need]) -> bool:
        if span is None:
            return False
        try:
            extents = list(dict.fromkeys(need.extent for need in needs))
            held = [need for need in needs if need.held]
            found = self._shards.read(extents, {need.extent for need in held}, self.effort)
            for need in held:
                need.data = found.get(need.extent)
        except Exception as error:
            span.error = error
        span.done.set()
        return True
