"""MP4 and MOV: a tree of boxes, each of which starts with its length and its name."""

import struct
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardpipe.codecs.video.track import Crop, Track, nearest_orientation

FIRST_BOXES = b"ftyp", b"moov", b"mdat", b"wide", b"free", b"skip", b"pnot"

_NOTHING = memoryview(b"")


class _Box(NamedTuple):
    name: bytes
    content: memoryview
    is_whole: bool


def read_tracks(data: bytes) -> list[Track]:
    """Raises `ValueError` if the file is not whole."""
    # Other boxes hold nothing that is needed, and some cameras append bytes that are no box.
    needed = [box for box in _boxes(memoryview(data)) if box.name in (b"moov", b"moof", b"mdat")]
    if not (needed and needed[-1].is_whole) or needed[-1].name == b"moof":
        raise ValueError("the clip is cut short")
    if not (movie := _find(memoryview(data), b"moov")):
        raise ValueError("the clip is cut short: it has no moov box, which lists its frames")
    # Nothing lists the fragments, so FFmpeg would take a damaged one for the end of the file.
    if _find(movie, b"mvex") and not all(box.name.isalnum() for box in _boxes(memoryview(data))):
        raise ValueError("the clip is damaged between its fragments")
    return [_track(track, movie) for track in _tracks(movie, b"vide")]


def read_durations(data: bytes) -> tuple[list[tuple[int, int]], int]:
    """Of a sequence of pictures: each run of frames as (count, ticks each), and ticks a second."""
    media = _find(next(_tracks(_find(memoryview(data), b"moov"), b"pict"), _NOTHING), b"mdia")
    header, table = _find(media, b"mdhd"), _find(media, b"minf", b"stbl", b"stts")[8:]
    at = 20 if _has_long_times(header) else 12
    runs = struct.iter_unpack(">II", table[: len(table) // 8 * 8])
    return list(runs), int.from_bytes(header[at : at + 4], "big")


def _tracks(movie: memoryview, kind: bytes) -> Iterator[memoryview]:
    for name, track, _ in _boxes(movie):
        if name == b"trak" and bytes(_find(track, b"mdia", b"hdlr")[8:12]) == kind:
            yield track


def _track(track: memoryview, movie: memoryview) -> Track:
    header = _find(track, b"tkhd")
    orientation = nearest_orientation(_matrix(header, 40) @ _matrix(_find(movie, b"mvhd"), 36))
    # The first description of its frames has boxes of its own, after 78 bytes of numbers.
    description = next(_boxes(_find(track, b"mdia", b"minf", b"stbl", b"stsd")[8:]), None)
    boxes = description.content[78:] if description else _NOTHING
    if not (crop := _clean_aperture(_find(boxes, b"clap"))):
        return Track(orientation)
    # With no `pasp`, FFmpeg takes a track of the crop's size for a whole frame that is squeezed.
    size = int.from_bytes(header[-4:-2], "big"), int.from_bytes(header[-8:-6], "big")
    return Track(orientation, crop, size == crop[:2] and not _find(boxes, b"pasp"))


def _clean_aperture(box: memoryview) -> Crop | None:
    """Its four numbers are fractions."""
    if len(box) < 32 or not all((numbers := struct.unpack_from(">8i", box))[1::2]):
        return None
    width, height, right, down = (numbers[at] / numbers[at + 1] for at in range(0, 8, 2))
    return Crop(height, width, down, right)


def _boxes(data: memoryview) -> Iterator[_Box]:
    at = 0
    while at + 8 <= len(data):
        length, header = int.from_bytes(data[at : at + 4], "big"), 8
        if length == 1:
            length, header = int.from_bytes(data[at + 8 : at + 16], "big"), 16
        stop = at + max(length, header) if length else len(data)
        yield _Box(bytes(data[at + 4 : at + 8]), data[at + header : stop], stop <= len(data))
        at = stop


def _find(data: memoryview, *path: bytes) -> memoryview:
    """A box's content, which is empty if there is no such box."""
    for name in path:
        data = next((box.content for box in _boxes(data) if box.name == name), _NOTHING)
    return data


def _matrix(header: memoryview, at: int) -> NDArray[np.float64]:
    at += 12 if _has_long_times(header) else 0
    if len(header) < at + 36:
        return np.eye(2)
    return np.frombuffer(header, ">i4", 9, at).reshape(3, 3)[:2, :2].astype(np.float64)


def _has_long_times(header: memoryview) -> bool:
    """In version 1 of a header, each time takes 8 bytes and not 4."""
    return bytes(header[:1]) == b"\1"
