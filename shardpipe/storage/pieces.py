"""Neighbouring members, passed on a piece at a time so that a video is never in memory twice."""

from collections.abc import Callable, Generator, Iterator, Sequence

from zlib_ng.zlib_ng import crc32

from shardpipe.storage.shard import Data, Extent

PIECE_BYTES = 1 << 20

Span = tuple[int, int]  # start and stop, in a shard
Piece = tuple[Extent, int, Data]  # a member, how far into it these bytes begin, and the bytes


def pieces_of(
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
