"""MKV and WebM: a tree of elements, each of which starts with its ID and its length."""

import math
import struct
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

MAGIC = b"\x1a\x45\xdf\xa3"

_SEGMENT, _TRACKS, _TRACK, _VIDEO, _PROJECTION = 0x18538067, 0x1654AE6B, 0xAE, 0xE0, 0x7670
_YAW, _ROLL = 0x7673, 0x7675
_ENTERED = _SEGMENT, _TRACKS, _TRACK, _VIDEO, _PROJECTION


def display_matrix(data: bytes) -> NDArray[np.float64]:
    """[2, 2], of the first video track. Raises `ValueError` if the file is cut short."""
    videos, degrees = 0, {_YAW: 0.0, _ROLL: 0.0}
    for element, content in _elements(memoryview(data)):
        videos += element == _VIDEO
        if videos == 1 and element in degrees and len(content) in (4, 8):
            (value,) = struct.unpack(">f" if len(content) == 4 else ">d", content)
            degrees[element] = value if math.isfinite(value) else 0.0
    cos, sin = math.cos(roll := math.radians(degrees[_ROLL])), math.sin(roll)
    mirror = -1 if abs(degrees[_YAW]) == 180 else 1
    return np.array([[mirror * cos, -mirror * sin], [sin, cos]])


def _elements(data: memoryview) -> Iterator[tuple[int, memoryview]]:
    """Those of the segment, and all within its list of tracks, in the order of the file."""
    at, end = 0, len(data)
    while at < end:
        name = _number(data, at)
        size = _number(data, at + len(name))
        at += len(name) + len(size)
        element, most = int.from_bytes(name, "big"), (1 << 7 * len(size)) - 1
        length = int.from_bytes(size, "big") & most
        if length == most:  # a live recording's, which is unknown: what it holds comes next
            continue
        if at + length > len(data):
            raise ValueError("the clip is cut short")
        if element == _SEGMENT:
            end = at + length
        yield element, data[at : at + length]
        at += 0 if element in _ENTERED else length


def _number(data: memoryview, at: int) -> memoryview:
    """Its leading zero bits count the bytes that follow the first."""
    if at < len(data) and not data[at]:
        raise ValueError(f"the clip is damaged at byte {at:,}")
    if at >= len(data) or (stop := at + 9 - data[at].bit_length()) > len(data):
        raise ValueError("the clip is cut short")
    return data[at:stop]
