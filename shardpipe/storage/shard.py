"""A shard as it was when indexed, and a member's extent in it."""

import errno
import os
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from typing import NamedTuple

from xxhash import xxh3_64
from zlib_ng.zlib_ng import crc32

from shardpipe.errors import ShardpipeError, describe
from shardpipe.storage.address import is_remote
from shardpipe.storage.retry import retry_disk

REINDEX = (
    "Restore the shard or, if the change was meant, run `shardpipe index` again. To resume a run "
    "on it, keep the old manifest, and give the new one another name, as a Timeline's next entry."
)

PIECE_BYTES = 1 << 20  # a large member is passed on in pieces, so that it is held only once

Data = bytes | memoryview


class OutOfFiles(ShardpipeError):
    """The process may open no more files."""


class Shard(NamedTuple):
    """One tar file."""

    url: str  # a path or an `Address`; empty for a place that is no file of the user's
    size: int  # of the file; 0 if its source does not say
    unpacked_size: int = 0  # of the tar inside, if the shard is read from a copy
    digest: str = ""  # the name of that copy
    held: bytes = b""  # a member that its manifest holds, and has checked. This is then no file.

    @property
    def is_on_disk(self) -> bool:
        """Whether it is read where it lies. A compressed one is read from its copy in the cache."""
        return not (self.digest or self.held or is_remote(self.url))

    def check(self) -> None:
        """That a local shard is still there. `RemoteShards` checks the others, side by side."""
        if self.url and not is_remote(self.url):
            os.close(self.open())

    def open(self) -> int:
        """A file descriptor, if the file is still there and as long as it was."""
        try:
            descriptor, size = retry_disk(self.url, self._open)
        except OSError as error:
            cause = f"cannot open this shard: {error.strerror}."
            if error.errno in (errno.EMFILE, errno.ENFILE):
                cause += " The program holds too many: raise the limit with `ulimit -n`."
                raise OutOfFiles(describe(self.url, None, cause)) from None
            raise ShardpipeError(describe(self.url, None, f"{cause} {REINDEX}")) from None
        if size != self.size:
            os.close(descriptor)
            cause = f"has {size:,} bytes, and had {self.size:,} when it was indexed. {REINDEX}"
            raise ShardpipeError(describe(self.url, None, cause))
        return descriptor

    def _open(self) -> tuple[int, int]:
        descriptor = os.open(self.url, os.O_RDONLY)
        try:
            return descriptor, os.fstat(descriptor).st_size
        except OSError:
            os.close(descriptor)
            raise


class Extent(NamedTuple):
    """Where a member's bytes are."""

    shard: Shard
    offset: int  # in the unpacked tar
    size: int
    crc: int  # guards a read against damage
    digest: int = 0  # tells it from other members; 0 if the manifest is too old to say

    @property
    def end(self) -> int:
        return self.offset + self.size

    def matches(self, data: Data) -> bool:
        return len(data) == self.size and crc32(data) == self.crc


class Extents(NamedTuple):
    """Many extents, as columns."""

    shards: list[Shard]
    offsets: list[int]
    sizes: list[int]
    crcs: list[int]
    digests: list[int]


def checksums(chunks: Iterable[Data]) -> tuple[int, int]:
    """A member's CRC-32 and digest: the upper 63 bits of its XXH3, so that an int64 holds it.

    A CRC-32 is no identity: small PNGs of one size, which hold CRCs of their own, often share one.
    """
    crc, digest = 0, xxh3_64()
    for chunk in chunks:
        crc = crc32(chunk, crc)
        digest.update(chunk)
    return crc, digest.intdigest() >> 1


Span = tuple[int, int]  # start and stop, in a shard
Piece = tuple[Extent, int, Data]  # a member, how far into it these bytes begin, and the bytes


def read_in_pieces(
    extents: Sequence[Extent], read: Callable[[Sequence[Span]], Iterator[Data]]
) -> Generator[Piece, None, list[Extent]]:
    """Yields the pieces of all members in order, and returns the members that fail their check."""
    owners, spans = [], []
    for extent in extents:
        for start in range(extent.offset, end := extent.end, PIECE_BYTES):
            owners.append(extent)
            spans.append((start, min(start + PIECE_BYTES, end)))
    failed, crc, size = [], 0, 0
    for extent, (start, stop), data in zip(owners, spans, read(spans), strict=True):
        yield extent, start - extent.offset, data
        crc, size = crc32(data, crc), size + len(data)
        if stop == extent.end:
            if (crc, size) != (extent.crc, extent.size):
                failed.append(extent)
            crc = size = 0
    return failed
