"""Reads members by offset, and checks each against the CRC-32 in the index."""

import os
import resource
import weakref
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from functools import lru_cache
from itertools import compress
from operator import attrgetter
from typing import TYPE_CHECKING, Any, Protocol, TypeVar

import numpy as np
from numpy.typing import NDArray
from zlib_ng.zlib_ng import crc32

from shardpipe.errors import BAD_CHECKSUM, ShardpipeError, describe
from shardpipe.stopwatch import SAMPLED, Stage, timed
from shardpipe.storage.address import is_remote
from shardpipe.storage.cache.folder import Cache
from shardpipe.storage.compression import MAX_MEMBER_BYTES
from shardpipe.storage.retry import Retrier, retry_disk
from shardpipe.storage.scattered import read_scattered
from shardpipe.storage.shard import REINDEX, Extent, Extents, OutOfFiles, Shard
from shardpipe.storage.tar import TAR_BLOCK, states_size
from shardpipe.storage.unpacked import UnpackedShards

if TYPE_CHECKING:
    from shardpipe.storage.remote_shards import RemoteShards

MAX_OPEN_FILES = 128  # over all readers of a process, and at most a quarter of its limit

T = TypeVar("T")

_held = attrgetter("held")


class OpenFile(Protocol):
    """Whatever members can be read from by offset."""

    descriptor: int


class Reader:
    """The reader of a stream's members. Any number of threads may use it at once."""

    def __init__(self, unpacked: UnpackedShards | None) -> None:
        self.unpacked = unpacked
        _shards.fit_to_limit()

    def __reduce__(self) -> tuple[Any, ...]:
        return Reader, (self.unpacked,)

    @staticmethod
    def for_shards(shards: Iterable[Shard], cache: Cache | None = None) -> "Reader":
        """A reader that has room in the cache for a copy of each shard that needs one."""
        return Reader(UnpackedShards.reserve(shards, cache or Cache()))

    @timed(Stage.READING, every=SAMPLED)
    def read(self, extent: Extent) -> bytes:
        """A member's bytes.

        Raises `ValueError` if this member is damaged, and `ShardpipeError` if its whole shard is
        out of reach: a run may skip the first, never the second.
        """
        if extent.shard.held:
            return extent.shard.held
        _check_size(extent.size)
        data = self._read_checked(extent)
        if data is None and self.unpacked and extent.shard.digest:
            self.unpacked.discard(extent.shard)  # the copy may be at fault, and not the shard
            _shards.close()
            if (data := self._read_checked(extent)) is None:
                self.unpacked.discard(extent.shard)  # so that restoring the shard is enough
        if data is None:
            raise ValueError(BAD_CHECKSUM)
        return data

    @timed(Stage.READING)
    def read_all(self, extents: Extents) -> list[bytes]:
        """Members of local files, with no Python call for each. If it raises, `read` says why.

        From the page cache, cutting up one read of neighbours costs as much as a read for each.
        """
        shards, offsets, sizes, crcs, _ = extents
        if any(map(_held, shards)):
            in_files = [not shard.held for shard in shards]
            rest = iter(self.read_all(Extents._make([*compress(own, in_files)] for own in extents)))
            return [shard.held or next(rest) for shard in shards]
        _check_size(max(sizes, default=0))
        found: list[bytes] = []
        for part, descriptors in self._open_in_turns(shards):
            found += read_scattered(descriptors, sizes[part], offsets[part])
        if list(map(crc32, found)) != crcs or list(map(len, found)) != sizes:
            raise ValueError(BAD_CHECKSUM)
        return found

    @timed(Stage.READING)
    def read_into(self, extents: Extents, header: bytes, rows: NDArray[np.uint8]) -> bool:
        """The same for members that begin with `header`: the rest of each fills one of `rows`.

        Returns False if any has another header, or is damaged.
        """
        shards, offsets, sizes, crcs, _ = extents
        if any(map(_held, shards)):
            found = self.read_all(extents)
            rows[:] = np.frombuffer(b"".join(found), np.uint8).reshape(len(rows), -1)[
                :, len(header) :
            ]
            return all(data.startswith(header) for data in found)
        start, begun = bytearray(len(header)), crc32(header)
        for part, descriptors in self._open_in_turns(shards):
            each = zip(descriptors, offsets[part], sizes[part], crcs[part], rows[part], strict=True)
            for descriptor, offset, size, crc, row in each:
                read = os.preadv(descriptor, (start, row), offset)
                if read != size or start != header or crc32(row, begun) != crc:
                    return False
        return True

    def check_shard(self, extent: Extent) -> None:
        """After a member has failed its check: raises if the fault is more than that member's."""
        shard = extent.shard
        if not isinstance(file := _shards.get(self, shard), _ShardFile) or shard.digest:
            return
        header = self._read_bytes(shard, extent.offset - TAR_BLOCK, TAR_BLOCK)
        check_unchanged(extent, header, os.fstat(file.descriptor).st_mtime_ns != file.modified)

    def close(self) -> None:
        _shards.close()

    def _open_in_turns(self, shards: list[Shard]) -> Iterator[tuple[slice, list[int]]]:
        """Parts of a list, each with its files' descriptors, which last until the next is taken."""
        most = max(1, _shards.most // 2)  # these stay open, even if evicted
        one_each = dict.fromkeys(shards)
        at_once = len(shards) if len(one_each) <= most else most
        for start in range(0, len(shards), max(1, at_once)):
            part = slice(start, start + at_once)
            needed = one_each if at_once == len(shards) else set(shards[part])
            files: dict[Shard, Any] = {shard: _shards.get(self, shard) for shard in needed}
            descriptors = {shard: file.descriptor for shard, file in files.items()}
            yield part, list(map(descriptors.__getitem__, shards[part]))
            files.clear()

    def _read_checked(self, extent: Extent) -> bytes | None:
        shard = extent.shard
        if self.is_in_store(shard):  # a request for each member: streams read ahead instead
            store: Any = _shards.get(self, shard)
            found = [bytes(data) for _, data in store.read([extent], [extent], Retrier())]
            return found[0] if found else None
        data = self._read_bytes(shard, extent.offset, extent.size)
        if extent.matches(data):
            return data
        shard.check()  # it may have been cut or removed since it was opened
        return None

    def _read_bytes(self, shard: Shard, offset: int, size: int) -> bytes:
        def attempt() -> bytes:
            file: Any = _shards.get(self, shard)
            return os.pread(file.descriptor, size, offset)

        return retry_read(shard, attempt, _shards.close)

    def is_in_store(self, shard: Shard) -> bool:
        return is_remote(shard.url) and not (self.unpacked and shard.digest)

    def _with_secret(self, shard: Shard) -> Shard:
        return shard

    def _open(self, shard: Shard) -> "OpenFile | RemoteShards":
        shard = self._with_secret(shard)
        remote = open_remote([shard], Cache()) if self.is_in_store(shard) else None
        return remote or self._open_file(shard)

    def _open_file(self, shard: Shard) -> OpenFile:
        try:
            return _ShardFile(self.unpacked, shard)
        except OutOfFiles:  # the rest of the program has left us less than our share
            _shards.close()
            return _ShardFile(self.unpacked, shard)


def open_remote(
    shards: Sequence[Shard], cache: Cache, retired: Container[Shard] = ()
) -> "RemoteShards | None":
    """None if all the shards are local, which spares a run the import of an HTTP client."""
    if not any(is_remote(shard.url) for shard in shards):
        return None
    from shardpipe.storage.remote_shards import RemoteShards

    return RemoteShards(shards, cache, retired)


def max_open_shards() -> int:
    """The shards that this process may keep open."""
    return _shards.most


def close_shards() -> None:
    _shards.close()


def retry_read(shard: Shard, attempt: Callable[[], T], reopen: Callable[[], object]) -> T:
    """Read from a local shard, until a passing fault is over. Any other is a `ShardpipeError`."""
    try:
        return retry_disk(shard.url, attempt, reopen)
    except OSError as error:
        path = f" ({error.filename})" if error.filename else ""
        cause = f"cannot be read: {error.strerror}{path}."
        raise ShardpipeError(describe(shard.url, None, cause)) from None


def _check_size(size: int) -> None:
    if size > MAX_MEMBER_BYTES:
        raise ValueError(
            f"{size:,} bytes is past the limit of {MAX_MEMBER_BYTES:,} for a member that is read "
            "whole (Video, Audio, and Array under Patch or tiles read only the parts they need)"
        )


def check_unchanged(extent: Extent, header: bytes | None, written_to: bool) -> None:
    """Given the tar header before a member that failed its check: raises if the shard changed.

    A part of a member has no header before it, and neither has one inside a block.
    """
    if written_to:
        cause = "was written to while it was in use"
    elif header is not None and not (extent.offset % TAR_BLOCK or states_size(header, extent.size)):
        cause = f"no longer has the tar header that it had at byte {extent.offset - TAR_BLOCK:,}"
    else:
        return
    raise ShardpipeError(describe(extent.shard.url, None, f"{cause}. {REINDEX}"))


class _ShardFile:
    """An open shard. It closes with its last reference, so one evicted during a read lasts."""

    def __init__(self, unpacked: UnpackedShards | None, shard: Shard) -> None:
        self.descriptor = unpacked.open(shard) if unpacked and shard.digest else shard.open()
        weakref.finalize(self, os.close, self.descriptor)
        self.modified = os.fstat(self.descriptor).st_mtime_ns


class _OpenShards:
    """The shards that this process has open, by reader. Those used longest ago are closed."""

    def __init__(self) -> None:
        self.most = 0
        self.fit_to_limit()

    def fit_to_limit(self) -> None:
        limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        most = MAX_OPEN_FILES if limit < 0 else max(1, min(MAX_OPEN_FILES, limit // 4))
        if most != self.most:
            self.most, self.get = most, lru_cache(most)(Reader._open)

    def close(self) -> None:
        """All of them: another reader opens its own again as it needs them."""
        self.get.cache_clear()


_shards = _OpenShards()
