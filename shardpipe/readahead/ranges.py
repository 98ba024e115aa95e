"""Long reads of many neighbouring members, from disks and stores alike."""

import os
import threading
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from functools import cached_property, partial
from itertools import compress, repeat
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from shardpipe.readahead.planner import Members
from shardpipe.storage.reader import check_unchanged, close_shards, max_open_shards, retry_read
from shardpipe.storage.retry import Abandoned, Retrier
from shardpipe.storage.shard import (
    PIECE_BYTES,
    Data,
    Extent,
    OutOfFiles,
    Piece,
    Shard,
    Span,
    read_in_pieces,
)
from shardpipe.storage.tar import TAR_BLOCK

if TYPE_CHECKING:
    from shardpipe.storage.remote_shards import RemoteShards

# The shards whose members are to be fetched, with the number by which `RangeReader` knows each.
ShardNumbers = Mapping[Shard, int]


class RangeReader:
    """Long reads for one run, from paths and URLs alike. It knows shards by number."""

    def __init__(self, shards: Sequence[Shard], remote: "RemoteShards | None") -> None:
        self._shards, self._remote = shards, remote
        self.retrier = Retrier()
        self._local = LocalShards(self.retrier.stopped)
        self.in_stores: ShardNumbers = {s: n for n, s in enumerate(remote.shards if remote else ())}
        self.has_disks = any(shard.is_on_disk for shard in shards)

    @cached_property
    def everywhere(self) -> ShardNumbers:
        """The shards on disks too. A run from the page cache never needs this table."""
        return {shard: number for number, shard in enumerate(self._numbered)}

    def pieces(
        self, members: Members, wanted: NDArray[np.bool_]
    ) -> Iterator[tuple[int, int, Data]]:
        """Read neighbours as one range, and yield pieces of those that are wanted, damaged or not.

        Each comes with its member's index, and how far into that member it begins.
        """
        number = int(members["shard"][0])
        columns = (members[name].tolist() for name in ("offset", "size", "crc"))
        extents = list(map(Extent, repeat(self._numbered[number]), *columns))
        indexes = defaultdict(list)  # two batches may want the same member
        for index, extent in compress(enumerate(extents), wanted.tolist()):
            indexes[extent].append(index)
        if self._remote and number < len(self.in_stores):
            pieces = self._remote.pieces(list(dict.fromkeys(extents)), indexes, self.retrier)
        else:
            are_whole = not members["part"][0]
            pieces = self._local.pieces(list(indexes), are_whole) if indexes else iter(())
        for extent, start, data in pieces:
            for index in indexes[extent]:
                yield index, start, data

    def members(self, extents: Sequence[Extent]) -> Iterator[tuple[Extent, Data | None]]:
        """Read neighbours as one range, and yield each whole, or None for one that is damaged."""
        if self._remote and extents[0].shard in self.in_stores:
            sound = dict(self._remote.read(extents, set(extents), self.retrier))
            return ((extent, sound.get(extent)) for extent in extents)
        return self._local.members(extents)

    @cached_property
    def _numbered(self) -> list[Shard]:
        return [*self.in_stores, *(shard for shard in self._shards if shard.is_on_disk)]


class LocalShards:
    """A reader of long ranges from paths, for any number of threads, until `stopped` is set."""

    def __init__(self, stopped: threading.Event) -> None:
        self._stopped = stopped
        self._modified: dict[Shard, int] = {}  # when each was first opened
        files = max(1, max_open_shards() // 4)
        self._files, self._dispensable = threading.Semaphore(files), threading.Semaphore(files - 1)

    def pieces(self, extents: Sequence[Extent], are_whole: bool = True) -> Iterator[Piece]:
        """Members of one shard, or parts of members, in order of offset, each once.

        A damaged one is passed on as it is. A fault of the whole shard raises `ShardpipeError`.
        """
        shard = extents[0].shard
        with self._open(shard) as file:
            modified = self._modified.setdefault(shard, file.opened)
            if failed := (yield from read_in_pieces(extents, partial(self._parts, file))):
                headers = [file.read(extent.offset - TAR_BLOCK, TAR_BLOCK) for extent in failed]
                written_to = file.modified() != modified
                file.close()  # the check needs a file of its own
                shard.check()
                for extent, header in zip(failed, headers, strict=True):
                    check_unchanged(extent, header if are_whole else None, written_to)

    def members(self, extents: Sequence[Extent]) -> Iterator[tuple[Extent, Data | None]]:
        """As `pieces`, but each whole, and None for one that fails its check for any reason."""
        shard, spans = extents[0].shard, [(extent.offset, extent.end) for extent in extents]
        with self._open(shard) as file:
            for extent, data in zip(extents, self._parts(file, spans), strict=True):
                if extent.matches(data):
                    yield extent, data
                else:
                    shard.check()  # it may have been cut or removed since it was opened
                    yield extent, None

    def _parts(self, file: "_File", spans: Sequence[Span]) -> Iterator[Data]:
        """Each read ends with a span, and the next goes on from there: the disk sees no seek."""
        stops = [stop for _, stop in spans]
        begin, done = spans[0][0], 0
        while done < len(spans):
            if self._stopped.is_set():
                raise Abandoned
            some = spans[done : bisect_right(stops, begin + PIECE_BYTES, done + 1)]
            chunk = memoryview(file.read(begin, some[-1][1] - begin))
            yield from (chunk[start - begin : stop - begin] for start, stop in some)
            begin, done = some[-1][1], done + len(some)

    @contextmanager
    def _open(self, shard: Shard) -> Iterator["_File"]:
        """If the program leaves us too few files, fewer ranges are read at once from then on."""
        while True:
            self._files.acquire()
            keep_turn = False
            try:
                try:
                    file = _File(shard)
                except OutOfFiles:
                    if keep_turn := self._dispensable.acquire(blocking=False):
                        continue
                    close_shards()
                    file = _File(shard)
                with closing(file):
                    yield file
                return
            finally:
                if not keep_turn:
                    self._files.release()


class _File:
    """A shard, open for one range: disks read ahead by handle, so ranges must not share one."""

    def __init__(self, shard: Shard) -> None:
        self._shard = shard
        self._descriptor: int | None = shard.open()
        self.opened = self.modified()

    def read(self, offset: int, size: int) -> bytes:
        return retry_read(self._shard, lambda: os.pread(self._open(), size, offset), self.close)

    def modified(self) -> int:
        return retry_read(self._shard, lambda: os.fstat(self._open()), self.close).st_mtime_ns

    def close(self) -> None:
        descriptor, self._descriptor = self._descriptor, None
        if descriptor is not None:
            os.close(descriptor)

    def _open(self) -> int:
        if self._descriptor is None:
            self._descriptor = self._shard.open()
        return self._descriptor
