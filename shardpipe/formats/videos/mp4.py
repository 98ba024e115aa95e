"""MP4 and MOV: a tree of boxes, each of which starts with its length and its name."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

FIRST_BOXES = b"ftyp", b"moov", b"mdat", b"wide", b"free", b"skip", b"pnot"


class _Box(NamedTuple):
    name: bytes
    content: memoryview
    is_whole: bool


def display_matrix(data: bytes) -> NDArray[np.float64]:
    """[2, 2] at any scale, of the first video track. A file that is cut short is refused."""
    # Other boxes hold nothing that is needed, and some cameras append bytes that are no box.
    needed = [box for box in _boxes(memoryview(data)) if box.name in (b"moov", b"moof", b"mdat")]
    if not (needed and needed[-1].is_whole) or needed[-1].name == b"moof":
        raise ValueError("the clip is cut short")
    if not (movie := _find(memoryview(data), b"moov")):
        raise ValueError("the clip is cut short: it has no moov box, which lists its frames")
    # Nothing lists the fragments, so FFmpeg would take a damaged one for the end of the file.
    if _find(movie, b"mvex") and not all(box.name.isalnum() for box in _boxes(memoryview(data))):
        raise ValueError("the clip is damaged between its fragments")
    for name, track, _ in _boxes(movie):
        if name == b"trak" and bytes(_find(track, b"mdia", b"hdlr")[8:12]) == b"vide":
            return _matrix(_find(track, b"tkhd"), 40) @ _matrix(_find(movie, b"mvhd"), 36)
    return np.eye(2)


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
        data = next((box.content for box in _boxes(data) if box.name == name), data[:0])
    return data


def _matrix(header: memoryview, at: int) -> NDArray[np.float64]:
    at += 12 if bytes(header[:1]) == b"\1" else 0  # version 1 has three longer times before it
    if len(header) < at + 36:
        return np.eye(2)
    return np.frombuffer(header, ">i4", 9, at).reshape(3, 3)[:2, :2].astype(np.float64)
