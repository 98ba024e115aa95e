"""Reads members by offset, and checks each against the CRC-32 in the index."""

import os
import weakref
from functools import lru_cache, partial
from operator import attrgetter
from typing import TYPE_CHECKING, Any

from zlib_ng.zlib_ng import crc32

from shardpipe.errors import ShardpipeError, describe
from shardpipe.storage.address import is_remote
from shardpipe.storage.retry import Effort
from shardpipe.storage.shard import Extent, Extents, Shard
from shardpipe.storage.spool import SPOOLED, Spool
from shardpipe.storage.unpacked import UnpackedShards

if TYPE_CHECKING:
    from shardpipe.storage.remote import RemoteShards

MAX_OPEN_FILES = 128

_DESCRIPTOR = attrgetter("descriptor")


class _OpenFile:
    """Closes with its last reference, so that a file evicted during another thread's read lasts."""

    def __init__(self, unpacked: UnpackedShards | None, shard: Shard) -> None:
        self.descriptor = unpacked.open(shard) if unpacked and shard.digest else shard.open()
        weakref.finalize(self, os.close, self.descriptor)


def _open(
    unpacked: UnpackedShards | None, spool: Spool | None, shard: Shard
) -> "_OpenFile | Spool | RemoteShards":
    if spool and shard == SPOOLED:
        return spool
    if not is_remote(shard.url) or (unpacked and shard.digest):
        return _OpenFile(unpacked, shard)
    from shardpipe.storage.remote import RemoteShards

    return RemoteShards([shard], None, None)


class Reader:
    """One process's open shards. Any number of threads may read at once."""

    def __init__(self, unpacked: UnpackedShards | None, spool: Spool | None = None) -> None:
        self._unpacked = unpacked
        self._opened = lru_cache(MAX_OPEN_FILES)(partial(_open, unpacked, spool))

    def read(self, extent: Extent) -> bytes:
        """A member's bytes.

        Raises `ValueError` if this member is damaged, and `ShardpipeError` if its whole shard is
        out of reach: a run may skip the first, never the second.
        """
        data = self._sound(extent)
        if data is None:
            raise ValueError(
                "its CRC-32 is not the one in the index, so the shard has changed or is damaged "
                "(restore it; run `shardpipe index` again only if the change was meant)"
            )
        return data

    def read_all(self, extents: Extents) -> list[bytes] | None:
        """Local or spooled members, with no Python call for each. On None, `read` says why."""
        shards, offsets, sizes, crcs = extents
        found: list[bytes] = []
        for start in range(0, len(shards), MAX_OPEN_FILES):
            part = slice(start, start + MAX_OPEN_FILES)
            files: list[Any] = list(map(self._opened, shards[part]))
            try:
                found += map(os.pread, map(_DESCRIPTOR, files), sizes[part], offsets[part])
            except OSError:
                return None
        return found if list(map(crc32, found)) == crcs and list(map(len, found)) == sizes else None

    def close(self) -> None:
        self._opened.cache_clear()

    def _sound(self, extent: Extent) -> bytes | None:
        shard = extent.shard
        source = self._opened(shard)
        if not isinstance(source, _OpenFile | Spool):  # a request each: streams use `ReadAhead`
            found = [bytes(data) for _, data in source.read([extent], [extent], Effort())]
            return found[0] if found else None
        try:
            data = os.pread(source.descriptor, extent.size, extent.offset)
        except OSError as error:
            raise ShardpipeError(describe(shard.url, None, f"read failed: {error}.")) from None
        if extent.matches(data):
            return data
        if self._unpacked and shard.digest:
            self._unpacked.discard(shard)
        return None
