"""MKV and WebM: a tree of elements, each of which starts with its ID and its length."""

import math
import struct
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

MAGIC = b"\x1a\x45\xdf\xa3"

_SEGMENT, _TRACKS, _TRACK, _VIDEO, _PROJECTION = 0x18538067, 0x1654AE6B, 0xAE, 0xE0, 0x7670
_YAW, _ROLL = 0x7673, 0x7675
_CLUSTER, _BLOCK_GROUP, _BLOCKS = 0x1F43B675, 0xA0, (0xA3, 0xA1)
_ENTERED = {_SEGMENT, _TRACKS, _TRACK, _VIDEO, _PROJECTION, _CLUSTER, _BLOCK_GROUP}


def display_matrix(data: bytes) -> NDArray[np.float64]:
    """[2, 2], of the first video track. Raises `ValueError` if the file is not whole."""
    videos, degrees = 0, {_YAW: 0.0, _ROLL: 0.0}
    for element, content in _elements(data):
        videos += element == _VIDEO
        if videos == 1 and element in degrees and len(content) in (4, 8):
            (value,) = struct.unpack(">f" if len(content) == 4 else ">d", content)
            degrees[element] = value if math.isfinite(value) else 0.0
    cos, sin = math.cos(roll := math.radians(degrees[_ROLL])), math.sin(roll)
    mirror = -1 if abs(degrees[_YAW]) == 180 else 1
    return np.array([[mirror * cos, -mirror * sin], [sin, cos]])


def _elements(data: bytes) -> Iterator[tuple[int, bytes]]:
    """Those that `display_matrix` reads, in the order of the file.

    It steps over every frame too. FFmpeg passes over damage between frames, and drops the rest of
    their cluster with no error.
    """
    at, end = 0, len(data)
    ends = [end]  # of the file, and of each element that `at` is within
    while at < end:
        while at == ends[-1]:
            ends.pop()
        element, size_at = _number(data, at)
        size, start = _number(data, size_at)
        most = (1 << 7 * (start - size_at)) - 1
        if size & most == most and element in (_SEGMENT, _CLUSTER):
            at = start  # a live recording's length is unknown: what it holds comes next
            continue
        if (stop := start + (size & most)) > ends[-1]:
            raise _damaged(at) if len(ends) > 1 else ValueError("the clip is cut short")
        if size_at - at > 4 or size & most == most:
            raise _damaged(at)
        if element in _BLOCKS:
            if stop - start < 4 or not data[start]:  # it starts with its track and its time
                raise _damaged(at)
        elif element in (_VIDEO, _YAW, _ROLL):
            yield element, data[start:stop]
        elif element == _SEGMENT:
            end = stop  # bytes may be appended to it
        if element in _ENTERED:
            ends.append(stop)
        at = start if element in _ENTERED else stop


def _number(data: bytes, at: int) -> tuple[int, int]:
    """It and its end. Its leading zero bits count the bytes that follow the first."""
    if at < len(data) and not data[at]:
        raise _damaged(at)
    if at >= len(data) or (stop := at + 9 - data[at].bit_length()) > len(data):
        raise ValueError("the clip is cut short")
    return int.from_bytes(data[at:stop], "big"), stop


def _damaged(at: int) -> ValueError:
    return ValueError(f"the clip is damaged at byte {at:,}")
