"""The memory in which fetched members wait for their step.

The spool is a file in memory, which workers read as they read a local shard. Its pages are used
again and again, since a fresh page costs the kernel more than filling it does.

A large member goes to the spool as it arrives. Small ones stay as bytes until their step is due,
and then go in one write, since each write gives up the GIL.
"""

import os
import pickle
import threading
import weakref
from bisect import bisect_left, insort
from collections import deque
from collections.abc import Iterable
from contextlib import suppress
from multiprocessing.reduction import DupFd
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardpipe.arrays import Ints
from shardpipe.errors import ShardpipeError
from shardpipe.readahead.planner import Members
from shardpipe.storage.memory import memory_file
from shardpipe.storage.reader import OpenFile, Reader
from shardpipe.storage.shard import Data, Shard
from shardpipe.storage.unpacked import UnpackedShards

MIN_LARGE_BYTES = 1 << 15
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
    """A reader that also finds the members that were fetched into a spool.

    A job holds no secret. So the reader has the `signed` shards, for the parts of large members
    that were not foreseen.
    """

    def __init__(
        self, unpacked: UnpackedShards | None, spool: Spool, signed: Iterable[Shard] = ()
    ) -> None:
        super().__init__(unpacked)
        self.spool, self._signed = spool, {shard: shard for shard in signed}

    def __reduce__(self) -> tuple[Any, ...]:
        """A signer that cannot be pickled stays behind, since a worker hardly ever needs it."""
        signed: list[Shard] = []
        with suppress(pickle.PicklingError, AttributeError, TypeError):
            pickle.dumps(own := list(self._signed))
            signed = own
        return SpoolReader, (self.unpacked, self.spool, signed)

    def _with_secret(self, shard: Shard) -> Shard:
        return self._signed.get(shard, shard)

    def _open_file(self, shard: Shard) -> OpenFile:
        return self.spool if shard == SPOOLED else super()._open_file(shard)


class Buffer:
    """Fetched members by key. `free` is what is left of `memory`; jobs under way come on top."""

    def __init__(self, spool: Spool, memory: int) -> None:
        self.free = memory
        self._spool = spool
        self._large: dict[int, int] = {}  # offsets in the spool
        self._small: dict[int, bytes] = {}  # empty until they arrive
        self._under_way: deque[list[tuple[int, int]]] = deque()  # each job's offsets and sizes

    def reserve(self, members: Members) -> None:
        large = members["size"] >= MIN_LARGE_BYTES
        offsets = map(self._spool.reserve, members["size"][large].tolist())
        self._large.update(zip(keys_of(members[large]), offsets, strict=True))
        self._small.update(dict.fromkeys(keys_of(members[~large]), b""))
        self.free -= int(members["size"].sum())

    def is_reserved(self, members: Members) -> NDArray[np.bool_]:
        keys, large = keys_of(members), members["size"] >= MIN_LARGE_BYTES
        found = [list(map(kind.__contains__, keys)) for kind in (self._large, self._small)]
        return np.where(large, *found).astype(np.bool_)

    def put(self, key: int, start: int, data: Data) -> None:
        """A piece of a member that is reserved. Any thread may call this."""
        if (offset := self._large.get(key)) is not None:
            self._spool.write(offset + start, data)
        else:
            self._small[key] = bytes(data)

    def hand_over(self, members: Members, *, spares: bool) -> Ints:
        """The offsets of a job's members in the spool. `spares` belong to the oldest job under way.

        A damaged member fails its check where it is read.
        """
        sizes, offsets = members["size"], np.zeros(len(members), np.int64)
        large = sizes >= MIN_LARGE_BYTES
        offsets[large] = list(map(self._large.pop, keys_of(members[large])))
        spans = list(zip(offsets[large].tolist(), sizes[large].tolist(), strict=True))
        if len(small := sizes[~large]):
            found = map(self._small.pop, keys_of(members[~large]))
            data = b"".join(map(bytes.ljust, found, small.tolist()))
            start = self._spool.reserve(len(data))
            self._spool.write(start, data)
            offsets[~large] = start + np.cumsum(small) - small
            spans.append((start, len(data)))
        self.free += int(sizes.sum())
        if spares:
            self._under_way[0] += spans
        else:
            self._under_way.append(spans)
        return offsets

    def release_oldest(self) -> None:
        for offset, size in self._under_way.popleft():
            self._spool.release(offset, size)

    def close(self) -> None:
        self._small.clear()
        self._spool.clear()


def keys_of(members: Members) -> list[int]:
    """A number for each. The garbage collector does not visit numbers, as it would objects."""
    keys: list[int] = (members["step"] << 32 | members["cell"]).tolist()
    return keys
