"""The tables in an MP4's header that say where each packet lies.

FFmpeg goes through all of them as it opens a file, which for a long film takes longer than decoding
a row. So it is given the header without them, and the few packets of a row are looked up here.
"""

import struct
from contextlib import suppress

import numpy as np

from shardpipe.arrays import Ints
from shardpipe.codecs.video.containers import boxes_in, find_box

_TO_TABLES = b"moov", b"trak", b"mdia", b"minf", b"stbl"


def without_tables(boxes: memoryview, path: tuple[bytes, ...] = _TO_TABLES) -> bytes:
    """The same tracks with no packets. Each keeps the description that its decoder needs."""
    kept = []
    for name, content in boxes_in(boxes):
        if path or name == b"stsd":
            own = without_tables(content, path[1:]) if name in path[:1] else content
            kept += [struct.pack(">I4s", 8 + len(own), name), own]
    return b"".join(kept)


def find_packets(header: memoryview, track: int, position: int, count: int) -> list[list[int]]:
    """The position and size of each of `count` packets of a track, from that at `position` on.

    They are the file's own. FFmpeg's differ where an edit list skips some, and where it joins
    single samples of sound, so the caller checks them. Tables of a rare kind give none.
    """
    with suppress(IndexError, ValueError):
        return _look_up(header, track, position, count)
    return []


def _look_up(header: memoryview, track: int, position: int, count: int) -> list[list[int]]:
    tracks = [own for name, own in boxes_in(find_box(header, b"moov")) if name == b"trak"]
    tables = dict(boxes_in(find_box(tracks[track], *_TO_TABLES[2:])))

    def table(name: bytes, skipped: int = 8, dtype: str = ">u4") -> Ints:
        return np.frombuffer(tables.get(name, b"")[skipped:], dtype)

    # Packets lie in chunks. Each run of chunks with as many packets has one entry in `stsc`.
    chunks = table(b"co64", dtype=">u8") if b"co64" in tables else table(b"stco")
    first_chunks, per_chunk, _ = table(b"stsc").reshape(-1, 3).T.astype(np.int64)
    counts = per_chunk.repeat(np.diff(first_chunks, append=len(chunks) + 1))
    chunk = int(chunks.searchsorted(position, "right")) - 1
    first, counts = counts[:chunk].sum(), counts[chunk : chunk + count + 1]
    common, total = table(b"stsz", 4)[:2]  # a size that all packets have is not listed for each
    sizes = np.broadcast_to(common, int(total)) if common else table(b"stsz", 12)
    sizes = sizes[first : first + counts.sum()].astype(np.int64)
    before = sizes.cumsum() - sizes
    shifts = chunks[chunk : chunk + len(counts)].astype(np.int64) - before[counts.cumsum() - counts]
    positions = before + shifts[counts.cumsum().searchsorted(np.arange(len(sizes)), "right")]
    start = positions.searchsorted(position)
    return list(np.column_stack([positions, sizes])[start : start + count].tolist())
