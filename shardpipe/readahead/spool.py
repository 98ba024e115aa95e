"""A file in memory, in which fetched members wait. Workers read it as they read a local shard.

Its pages are used again and again, since a fresh page costs the kernel more than filling it does.
"""

import os
import threading
import weakref
from bisect import bisect_left, insort
from multiprocessing.reduction import DupFd
from typing import Any

from shardpipe.errors import ShardpipeError
from shardpipe.storage.memory import memory_file
from shardpipe.storage.reader import OpenFile, Reader
from shardpipe.storage.shard import Data, Shard
from shardpipe.storage.unpacked import UnpackedShards

SPOOLED = Shard("", 0)  # the shard of an extent that lies in the spool


class Spool:
    """A file in memory. One thread reserves its space, any may write, and any process may read."""

    def __init__(self, inherited: Any = None) -> None:
        self.descriptor: int = inherited.detach() if inherited else memory_file()
        weakref.finalize(self, os.close, self.descriptor).atexit = False  # threads may still write
        self._owner = os.getpid()
        self._writing = threading.Lock()  # the kernel takes writers in turn too, but they spin
        self._forget()

    def __reduce__(self) -> tuple[Any, ...]:
        return Spool, (DupFd(self.descriptor),)

    def reserve(self, size: int) -> int:
        """The offset of the smallest gap with room."""
        room, start = self._gaps[bisect_left(self._gaps, (size,))]
        self._remove(start, start + room)
        if room > size:
            self._add(start + size, start + room)
        return start

    def release(self, offset: int, size: int) -> None:
        start, stop = offset, offset + size
        if offset in self._starts:
            self._remove(start := self._starts[offset], offset)
        if offset + size in self._stops:
            self._remove(offset + size, stop := self._stops[offset + size])
        self._add(start, stop)

    def write(self, offset: int, data: Data) -> None:
        try:
            with self._writing:
                done = os.pwrite(self.descriptor, data, offset)
                while done < len(data):
                    done += os.pwrite(self.descriptor, data[done:], offset + done)
        except OSError as error:
            raise ShardpipeError(
                f"Cannot keep fetched samples in memory: {error.strerror}. "
                "remote=Remote(read_ahead=...) sets how many bytes are kept."
            ) from None

    def clear(self) -> None:
        """Give the memory back now, since any forked process may keep the file open."""
        if os.getpid() == self._owner:
            os.ftruncate(self.descriptor, 0)
            self._forget()

    def _forget(self) -> None:
        self._gaps: list[tuple[int, int]] = []  # size and start, in order
        self._starts: dict[int, int] = {}  # of each gap, by its stop
        self._stops: dict[int, int] = {}  # and the other way round
        self._add(0, 1 << 62)

    def _add(self, start: int, stop: int) -> None:
        insort(self._gaps, (stop - start, start))
        self._starts[stop], self._stops[start] = start, stop

    def _remove(self, start: int, stop: int) -> None:
        del self._gaps[bisect_left(self._gaps, (stop - start, start))]
        del self._starts[stop], self._stops[start]


class SpoolReader(Reader):
    """A reader that also finds the members that were fetched into a spool."""

    def __init__(self, unpacked: UnpackedShards | None, spool: Spool) -> None:
        super().__init__(unpacked)
        self.spool = spool

    def __reduce__(self) -> tuple[Any, ...]:
        return SpoolReader, (self.unpacked, self.spool)

    def _open_file(self, shard: Shard) -> OpenFile:
        return self.spool if shard == SPOOLED else super()._open_file(shard)
