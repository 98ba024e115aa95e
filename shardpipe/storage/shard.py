"""A shard as it was when indexed, and a member's place in it."""

import os
from typing import NamedTuple

from shardpipe.errors import ShardpipeError, describe

REINDEX = "Restore the shard, or run `shardpipe index` again."


class Shard(NamedTuple):
    url: str
    size: int  # of the file
    unpacked_size: int = 0  # of the tar inside, if the file is compressed
    digest: str = ""  # of a compressed shard's content: the name of its unpacked copy

    def open(self) -> int:
        """A file descriptor, if the file is still there and as long as it was."""
        try:
            descriptor = os.open(self.url, os.O_RDONLY)
        except OSError as error:
            cause = f"cannot open this shard: {error.strerror}. {REINDEX}"
            raise ShardpipeError(describe(self.url, None, cause)) from None
        if (size := os.fstat(descriptor).st_size) != self.size:
            os.close(descriptor)
            cause = f"has {size:,} bytes, and had {self.size:,} when it was indexed. {REINDEX}"
            raise ShardpipeError(describe(self.url, None, cause))
        return descriptor


class Extent(NamedTuple):
    shard: Shard
    offset: int  # in the unpacked tar
    size: int
    crc: int
