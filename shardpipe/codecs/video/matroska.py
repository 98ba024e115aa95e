"""MKV and WebM: a tree of elements, each of which starts with its ID and its length."""

import math
import struct
from collections.abc import Iterator

import numpy as np

from shardpipe.codecs.video.track import Crop, Track, nearest_orientation

MAGIC = b"\x1a\x45\xdf\xa3"

_SEGMENT, _TRACKS, _TRACK, _VIDEO, _PROJECTION = 0x18538067, 0x1654AE6B, 0xAE, 0xE0, 0x7670
_YAW, _ROLL = 0x7673, 0x7675
_HEIGHT, _WIDTH = 0xBA, 0xB0
_CROPS = 0x54BB, 0x54AA, 0x54CC, 0x54DD  # top, bottom, left and right
_READ = {_VIDEO, _YAW, _ROLL, _HEIGHT, _WIDTH, *_CROPS}
_CLUSTER, _BLOCK_GROUP, _BLOCKS = 0x1F43B675, 0xA0, (0xA3, 0xA1)
_ENTERED = {_SEGMENT, _TRACKS, _TRACK, _VIDEO, _PROJECTION, _CLUSTER, _BLOCK_GROUP}


def read_tracks(data: bytes) -> list[Track]:
    """Raises `ValueError` if the file is not whole."""
    videos: list[dict[int, bytes]] = []
    for element, content in _elements(data):
        if element == _VIDEO:
            videos.append({})
        elif videos:
            videos[-1][element] = content
    return [Track(_orientation(video), _crop(video)) for video in videos]


def _orientation(video: dict[int, bytes]) -> int:
    yaw, roll = _degrees(video.get(_YAW, b"")), math.radians(_degrees(video.get(_ROLL, b"")))
    cos, sin, mirror = math.cos(roll), math.sin(roll), -1 if abs(yaw) == 180 else 1
    return nearest_orientation(np.array([[mirror * cos, -mirror * sin], [sin, cos]]))


def _degrees(content: bytes) -> float:
    if len(content) not in (4, 8):
        return 0.0
    value: float = struct.unpack(">f" if len(content) == 4 else ">d", content)[0]
    return value if math.isfinite(value) else 0.0


def _crop(video: dict[int, bytes]) -> Crop | None:
    numbers = (int.from_bytes(video.get(e, b"")[:8], "big") for e in (_HEIGHT, _WIDTH, *_CROPS))
    height, width, top, bottom, left, right = numbers
    if not (top or bottom or left or right):
        return None
    return Crop(height - top - bottom, width - left - right, (top - bottom) / 2, (left - right) / 2)


def _elements(data: bytes) -> Iterator[tuple[int, bytes]]:
    """Those that `read_tracks` reads, in the order of the file.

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
        elif element in _READ:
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
