"""Reads members by offset, and checks each against the CRC-32 in the index."""

import os
import weakref
from functools import lru_cache, partial

from zlib_ng.zlib_ng import crc32

from shardpipe.errors import ShardpipeError, describe
from shardpipe.storage.shard import Extent, Shard
from shardpipe.storage.unpacked import UnpackedShards

MAX_OPEN_FILES = 128


class _OpenFile:
    """Closes with its last reference, so that a file evicted during another thread's read lasts."""

    def __init__(self, unpacked: UnpackedShards | None, shard: Shard) -> None:
        self.descriptor = unpacked.open(shard) if unpacked and shard.digest else shard.open()
        weakref.finalize(self, os.close, self.descriptor)


class Reader:
    """One process's open shards. Any number of threads may read at once."""

    def __init__(self, unpacked: UnpackedShards | None) -> None:
        self._unpacked = unpacked
        self._file = lru_cache(MAX_OPEN_FILES)(partial(_OpenFile, unpacked))

    def read(self, extent: Extent) -> bytes:
        """A member's bytes.

        Raises `ValueError` if this member is damaged, and `ShardpipeError` if its whole shard is
        out of reach: a run may skip the first, never the second.
        """
        shard, offset, size, crc = extent
        file = self._file(shard)
        try:
            data = os.pread(file.descriptor, size, offset)
        except OSError as error:
            raise ShardpipeError(describe(shard.url, None, f"read failed: {error}.")) from None
        if len(data) != size or crc32(data) != crc:
            if self._unpacked and shard.digest:
                self._unpacked.discard(shard)
            raise ValueError(
                "its CRC-32 is not the one in the index, so the shard has changed or is damaged "
                "(restore it, or run `shardpipe index` again)"
            )
        return data

    def close(self) -> None:
        self._file.cache_clear()
