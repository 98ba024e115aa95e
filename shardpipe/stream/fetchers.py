"""The threads that wait on the network."""

import threading
import time
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from itertools import count
from queue import PriorityQueue
from typing import TYPE_CHECKING

from shardpipe.storage.retry import Abandoned, Effort, Outage
from shardpipe.storage.shard import Data, Extent
from shardpipe.stream.spans import Need, Span

if TYPE_CHECKING:
    from shardpipe.storage.remote import RemoteShards

THREADS = 32  # requests in flight for one rank
MAX_CLOSING = 2.0  # seconds; a thread in a stalled request ends later, by itself


class Fetchers:
    """Daemon threads, since an executor's would finish their queue before Python could exit."""

    def __init__(self, shards: "RemoteShards", keep: Callable[[Need, Data], None]) -> None:
        self.effort = Effort()
        self._shards, self._keep = shards, keep
        self._queue: PriorityQueue[tuple[bool, int, Callable[[], None] | None]] = PriorityQueue()
        self._order = count()
        self._threads: list[threading.Thread] = []

    def start(self, needs: list[Need], urgent: bool) -> None:
        """Fetch neighbours in one request. Those that are `held` are kept, if sound."""
        span = Span()
        for need in needs:
            need.span = span
        self._queue.put((not urgent, next(self._order), partial(self._fetch, span, needs)))
        if len(self._threads) < THREADS:
            thread = threading.Thread(target=self._serve, name="shardpipe-fetch", daemon=True)
            self._threads.append(thread)
            thread.start()

    def wait(self, span: Span) -> None:
        """A request that gave up before it was due is made again: the store may be back by now."""
        if span.done.is_set() and (needs := span.unserved):
            span.error = span.unserved = None
            self._fetch(span, needs)  # here, since every thread may be waiting out the outage
        span.done.wait()
        if span.error:
            raise span.error

    def close(self) -> None:
        self.effort.stopped.set()
        for _ in self._threads:
            self._queue.put((False, -next(self._order), None))
        deadline = time.monotonic() + MAX_CLOSING
        for thread in self._threads:
            if thread is not threading.current_thread():  # a collection may run on any thread
                thread.join(max(0, deadline - time.monotonic()))

    def _serve(self) -> None:
        while fetch := self._queue.get()[2]:
            fetch()

    def _fetch(self, span: Span, needs: list[Need]) -> None:
        try:
            extents = [Extent(need.shard, need.offset, need.size, need.crc) for need in needs]
            holders = defaultdict(list)  # a member may be needed twice
            for extent, need in zip(extents, needs, strict=True):
                if need.held:
                    holders[extent].append(need)
            for extent, data in self._shards.read([*dict.fromkeys(extents)], holders, self.effort):
                for need in holders[extent]:
                    self._keep(need, data)
        except Abandoned:
            span.error = Abandoned()  # with no traceback, which would tie this frame into a cycle
        except Outage as error:
            span.error, span.unserved = error, needs
        except Exception as error:
            span.error = error
        span.done.set()
