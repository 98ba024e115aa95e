"""Reads parts of a large member, each checked as a whole member is.

The index cuts such a member into stretches of one size, and keeps the CRC-32 of all its bytes up to
the end of each. Two of those give the CRC-32 of the stretches between them. So any run of stretches
is an `Extent` like a member's own, which the same code reads, fetches, caches and checks.
"""

import struct
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple, overload

import numpy as np
from numpy.typing import ArrayLike
from xxhash import xxh3_64
from zlib_ng.zlib_ng import crc32, crc32_combine

from shardpipe.arrays import Ints
from shardpipe.storage.shard import Data, Extent

LARGE_BYTES = 4 << 20  # a member of more has stretches
MIN_RANGED_BYTES = 256 << 10  # none of less has, not even a long recording
MAX_LARGE_BYTES = 64 << 30  # of a member that is only ever read in parts
STRETCH_BYTES = 64 << 10  # unless its codec asks for another size
MAX_STRETCHES = 1 << 18  # of one member, whose stretches grow instead: each of its jobs holds them

_HEAD = struct.Struct("<II")  # the size of a stretch, and their number


class Stretches(NamedTuple):
    """What the index keeps of one large member."""

    size: int  # of each but the last
    crcs: Ints  # [stretch + 1]: of all bytes before it, so the first is 0
    outline: bytes = b""  # what its codec needs to find a part; empty if it can only be read whole

    @classmethod
    def parse(cls, stored: bytes) -> "Stretches":
        size, count = _HEAD.unpack_from(stored)
        crcs = np.frombuffer(stored, "<u4", count + 1, _HEAD.size)
        return cls(size, crcs, stored[_HEAD.size + crcs.nbytes :])

    def dump(self) -> bytes:
        head = _HEAD.pack(self.size, len(self.crcs) - 1)
        return head + self.crcs.astype("<u4").tobytes() + self.outline

    def extent(self, whole: Extent, start: int, stop: int) -> Extent:
        """That of a run of stretches in the member at `whole`."""
        before, after = self.crcs.item(start // self.size), self.crcs.item(-(-stop // self.size))
        crc = after ^ crc32_combine(before, 0, stop - start)
        return Extent(whole.shard, whole.offset + start, stop - start, crc, whole.digest)


def measure_stretches(
    chunks: Iterable[Data], total: int, size: int = STRETCH_BYTES
) -> tuple[Stretches, int]:
    """The stretches of a member of `total` bytes, and its digest as `checksums` gives it."""
    while size * MAX_STRETCHES < total:
        size *= 2
    crcs, crc, digest, done = [0], 0, xxh3_64(), 0
    for data in chunks:
        digest.update(chunk := memoryview(data))
        while chunk:
            piece, chunk = chunk[: size - done % size], chunk[size - done % size :]
            crc, done = crc32(piece, crc), done + len(piece)
            if done % size == 0 or done == total:
                crcs.append(crc)
    return Stretches(size, np.array(crcs, np.uint32)), digest.intdigest() >> 1


class Pace(NamedTuple):
    """How the spans that are wanted of a member become reads."""

    gap: int  # so many bytes between two spans are read over
    most: int  # a read takes no further span once it has so many


ON_DISK = Pace(0, 1 << 19)  # what is read is still in the processor's cache when it is used
IN_STORE = Pace(1 << 20, 1 << 25)  # each read is a request


class Copy(NamedTuple):
    """A run of a member's stretches that read-ahead has fetched."""

    start: int  # in the member
    extent: Extent  # where it waits


class LargeMember:
    """A member that is read only as far as it is asked for. Damage is a `ValueError`.

    It stands in for `bytes` as far as `len`, an index and a slice go.

    Args:
        extent: The whole member's.
        stretches: From the index.
        read: Gives the checked bytes of an extent.
        copies: What has been fetched ahead, in order.
        pace: For what has not.
    """

    def __init__(
        self,
        extent: Extent,
        stretches: Stretches,
        read: Callable[[Extent], bytes],
        copies: Sequence[Copy] = (),
        pace: Pace = ON_DISK,
    ) -> None:
        self.extent, self.outline = extent, stretches.outline
        self._stretches, self._read, self._copies, self._pace = stretches, read, copies, pace
        self._copy_starts = [copy.start for copy in copies]
        self._last: tuple[int, bytes] = 0, b""  # the latest read, and where it starts
        self._announced: list[tuple[Ints, Ints]] = []

    def __len__(self) -> int:
        return self.extent.size

    @overload
    def __getitem__(self, where: int) -> int: ...
    @overload
    def __getitem__(self, where: slice) -> bytes: ...
    def __getitem__(self, where: int | slice) -> int | bytes:
        if not isinstance(where, slice):
            first, data = self._last
            if 0 <= where - first < len(data):
                return data[where - first]
            return self[where : where + 1 or None][0]
        start, stop, _ = where.indices(len(self))
        if stop <= start:
            return b""
        size = self._stretches.size
        first, data = self._load(start - start % size, min(stop + -stop % size, len(self)))
        return data[start - first : stop - first]

    def read(self, starts: ArrayLike, stops: ArrayLike) -> Iterator[memoryview]:
        """The bytes of each span, which come in ascending order. Near ones are read together."""
        starts, stops = np.asarray(starts, np.int64), np.asarray(stops, np.int64)
        spans = list(zip(starts.tolist(), stops.tolist(), strict=True))
        pace = ON_DISK if self._copies else self._pace
        for first, last, start, stop in self._runs(starts, stops, pace):
            at, data = self._load(start, stop)
            view = memoryview(data)
            yield from [view[start - at : stop - at] for start, stop in spans[first:last]]

    def announce(self, starts: ArrayLike, stops: ArrayLike) -> None:
        """Say, from `Codec.foresee`, that these spans will be read."""
        self._announced.append((np.asarray(starts, np.int64), np.asarray(stops, np.int64)))

    def foreseen(self) -> list[Copy]:
        """The runs that hold all that was announced, where they lie in the shard."""
        if not self._announced:
            return []
        starts, stops = map(np.concatenate, zip(*self._announced, strict=True))
        order = starts.argsort(kind="stable")
        runs = self._runs(starts[order], stops[order], Pace(0, len(self)))
        return [Copy(run[2], self._stretches.extent(self.extent, *run[2:])) for run in runs]

    def _runs(self, starts: Ints, stops: Ints, pace: Pace) -> list[tuple[int, int, int, int]]:
        """Whole stretches around the spans: which spans each run has, and its start and stop."""
        if not len(starts):
            return []
        if starts[0] < 0 or stops.max() > len(self):
            raise ValueError("it is cut short")
        size = self._stretches.size
        starts = starts - starts % size
        stops = np.minimum(np.maximum.accumulate(stops + -stops % size), len(self))
        breaks = np.append(True, starts[1:] - stops[:-1] > pace.gap)
        into_run = starts - np.maximum.accumulate(starts * breaks)
        breaks[1:] |= np.diff(into_run // pace.most) != 0
        firsts = np.flatnonzero(breaks)
        lasts = np.append(firsts[1:], len(starts))
        columns = firsts, lasts, starts[firsts], stops[lasts - 1]
        return list(zip(*(column.tolist() for column in columns), strict=True))

    def _load(self, start: int, stop: int) -> tuple[int, bytes]:
        """Bytes that hold a run of stretches, and where they start."""
        first, data = self._last
        if first <= start and stop <= first + len(data):
            return self._last
        del data
        self._last = 0, b""  # so that the new bytes can take the memory of the old
        extent = self._stretches.extent(self.extent, start, stop)
        if number := bisect_right(self._copy_starts, start):
            first, copy = self._copies[number - 1]
            if stop <= first + copy.size:
                extent = extent._replace(shard=copy.shard, offset=copy.offset + start - first)
        self._last = start, self._read(extent)
        return self._last


Content = bytes | LargeMember  # what a codec that reads by range is given
