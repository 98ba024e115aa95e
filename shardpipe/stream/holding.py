"""The memory in which fetched members wait for their jobs.

A large member goes to the spool as it arrives. Small ones stay as bytes until their job is due, and
then go in one write, since each write gives up the GIL.
"""

from collections import deque

from shardpipe.storage.shard import Data
from shardpipe.storage.spool import Spool
from shardpipe.stream.spans import Need

MIN_LARGE_BYTES = 1 << 15


class Holding:
    """`free` is what is left of the bound. Jobs that have been handed over come on top."""

    def __init__(self, spool: Spool, memory: int) -> None:
        self.free = memory
        self._spool = spool
        self._under_way: deque[list[tuple[int, int]]] = deque()  # each job's offsets and sizes

    def hold(self, need: Need) -> None:
        """Set memory aside."""
        size, need.held = need.size, True
        self.free -= size
        if size >= MIN_LARGE_BYTES:
            need.place = self._spool.reserve(size)

    def keep(self, need: Need, data: Data) -> None:
        """Called on any thread."""
        if need.place is None:
            need.data = bytes(data)
        else:
            self._spool.write(need.place, data)

    def hand_over(self, needs: list[Need], *, spares: bool) -> None:
        """Give every member its place. A damaged one was never kept, so fails its check there."""
        places = [(need.place, need.size) for need in needs if need.place is not None]
        if small := [need for need in needs if need.place is None]:
            data = b"".join([need.data or bytes(need.size) for need in small])
            offset = self._spool.reserve(len(data))
            self._spool.write(offset, data)
            places.append((offset, len(data)))
            for need in small:
                need.place, need.data = offset, None
                offset += need.size
        self.free += sum(size for _, size in places)
        if spares:  # of the oldest job
            self._under_way[0] += places
        else:
            self._under_way.append(places)

    def release_oldest(self) -> None:
        for place in self._under_way.popleft():
            self._spool.release(*place)

    def close(self) -> None:
        self._spool.clear()
