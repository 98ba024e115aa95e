"""The local shards of a run, read many neighbouring members at a time."""

import os
import threading
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from functools import partial

from shardpipe.storage.reader import check_unchanged, close_shards, max_open_shards, retry_read
from shardpipe.storage.retry import Abandoned
from shardpipe.storage.shard import (
    PIECE_BYTES,
    Data,
    Extent,
    OutOfFiles,
    Piece,
    Shard,
    Span,
    pieces_of,
)
from shardpipe.storage.tar import TAR_BLOCK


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


class LocalShards:
    """A reader of long ranges from paths, for any number of threads, until `stopped` is set."""

    def __init__(self, stopped: threading.Event) -> None:
        self._stopped = stopped
        self._modified: dict[Shard, int] = {}  # when each was first opened
        files = max(1, max_open_shards() // 4)
        self._files, self._dispensable = threading.Semaphore(files), threading.Semaphore(files - 1)

    def pieces(self, extents: Sequence[Extent]) -> Iterator[Piece]:
        """Members of one shard, in order of offset, each once.

        A damaged one is passed on as it is. A fault of the whole shard raises `ShardpipeError`.
        """
        shard = extents[0].shard
        with self._opened(shard) as file:
            modified = self._modified.setdefault(shard, file.opened)
            if failed := (yield from pieces_of(extents, partial(self._parts, file))):
                headers = [file.read(extent.offset - TAR_BLOCK, TAR_BLOCK) for extent in failed]
                written_to = file.modified() != modified
                file.close()  # the check needs a file of its own
                shard.check()
                for extent, header in zip(failed, headers, strict=True):
                    check_unchanged(extent, header, written_to)

    def _parts(self, file: _File, spans: Sequence[Span]) -> Iterator[Data]:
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
    def _opened(self, shard: Shard) -> Iterator[_File]:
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
