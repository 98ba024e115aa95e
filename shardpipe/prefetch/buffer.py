"""The memory in which fetched members wait for their step.

A large member goes to the spool as it arrives. Small ones stay as bytes until their step is due,
and then go in one write, since each write gives up the GIL.
"""

from collections import deque

import numpy as np
from numpy.typing import NDArray

from shardpipe.plan.draws import Ints
from shardpipe.prefetch.planner import Members
from shardpipe.storage.shard import Data
from shardpipe.storage.spool import Spool

MIN_LARGE_BYTES = 1 << 15


def keys_of(members: Members) -> list[int]:
    """A number for each. The garbage collector does not visit numbers, as it would objects."""
    keys: list[int] = (members["step"] << 32 | members["cell"]).tolist()
    return keys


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
