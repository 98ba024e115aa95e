"""What PyAV does not tell of a clip without decoding it: whether it is whole, and how it is shown.

MP4 and MOV are a tree of boxes, each of which starts with its length and its name. MKV and WebM
(Matroska) are a tree of elements, each of which starts with its ID and its length.
"""

import math
import struct
from collections.abc import Iterator
from fractions import Fraction
from itertools import repeat
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardpipe.geometry import Box, Size
from shardpipe.storage.stretches import Content

# EXIF's orientations from 1 to 8, as the matrices that take a stored (x, y) to where it is shown.
_ORIENTATIONS = np.array(
    [
        [1, 0, 0, 1],
        [-1, 0, 0, 1],
        [-1, 0, 0, -1],
        [1, 0, 0, -1],
        [0, 1, 1, 0],
        [0, 1, -1, 0],
        [0, -1, -1, 0],
        [0, -1, 1, 0],
    ]
)

_STREAMED_AVI = 0xFFFFFFFF  # the length of an AVI whose writer could not go back to fill it in

_FIRST_MP4_BOXES = b"ftyp", b"moov", b"mdat", b"wide", b"free", b"skip", b"pnot"
_NOTHING = memoryview(b"")

# The IDs of Matroska's elements.
_MATROSKA_MAGIC = b"\x1a\x45\xdf\xa3"
_SEGMENT, _TRACKS, _TRACK, _VIDEO, _PROJECTION = 0x18538067, 0x1654AE6B, 0xAE, 0xE0, 0x7670
_YAW, _ROLL = 0x7673, 0x7675
_HEIGHT, _WIDTH = 0xBA, 0xB0
_CROPS = 0x54BB, 0x54AA, 0x54CC, 0x54DD  # top, bottom, left and right
_READ = {_VIDEO, _YAW, _ROLL, _HEIGHT, _WIDTH, *_CROPS}
_CLUSTER, _BLOCK_GROUP, _BLOCKS = 0x1F43B675, 0xA0, (0xA3, 0xA1)
_ENTERED = {_SEGMENT, _TRACKS, _TRACK, _VIDEO, _PROJECTION, _CLUSTER, _BLOCK_GROUP}


class Aperture(NamedTuple):
    """The part of a stored frame that is shown: its size, and how far it lies off the centre."""

    height: float
    width: float
    down: float = 0
    right: float = 0

    def box_in(self, size: Size) -> Box:
        """Whole pixels of a frame. One that its codec has cropped already is not cropped twice."""
        height, width = min(round(self.height), size[0]), min(round(self.width), size[1])
        if min(height, width) < 1:
            return Box(0, 0, *size)
        rows, columns = size[0] - height, size[1] - width
        top, left = int(rows / 2 + self.down), int(columns / 2 + self.right)
        return Box(min(max(top, 0), rows), min(max(left, 0), columns), height, width)


class Track(NamedTuple):
    """One video track. It is cropped first, and then turned."""

    orientation: int = 1  # as in EXIF
    crop: Aperture | None = None
    has_square_pixels: bool = False  # for sure, whatever FFmpeg makes of its sizes


class Container(NamedTuple):
    """A clip's file, as far as its structure tells."""

    demuxer: str  # FFmpeg's name for its format
    tracks: list[Track]  # of video, in order; AVI has nothing to say of them


def read_container(data: Content) -> Container:
    """Raises `ValueError` for a file that is not whole, or is of another format."""
    start = data[:12]
    if start.startswith(_MATROSKA_MAGIC):
        return Container("matroska", _matroska_tracks(data))
    if start[4:8] in _FIRST_MP4_BOXES:
        return Container("mov", _mp4_tracks(data))
    if start.startswith(b"RIFF") and start.startswith(b"AVI ", 8):
        _check_avi(data)
        return Container("avi", [])
    found = f"it starts with {start!r}" if start else "it is empty"
    raise ValueError(f"not an MP4, MOV, MKV, WebM or AVI clip: {found}")


def _check_avi(data: Content) -> None:
    """Some writers count the file's first 8 bytes in its length, so those may seem to lack."""
    length = int.from_bytes(data[4:8], "little")
    if length != _STREAMED_AVI and length > len(data):
        raise ValueError("the clip is cut short")


def _nearest_orientation(matrix: NDArray[np.float64]) -> int:
    """The quarter turn or mirror that is nearest to a display matrix, [2, 2] at any scale."""
    return 1 + int((_ORIENTATIONS @ matrix.ravel()).argmax())


# MP4 and MOV


class _Mp4Box(NamedTuple):
    name: bytes
    start: int
    content: slice


def mp4_header(data: Content) -> tuple[bytes, tuple[int, int], bool]:
    """Its box of brands, where the box lies that lists its frames, and whether it has fragments."""
    boxes = {box.name: box for box in reversed(list(_top_boxes(data)))}
    brand, movie = boxes.get(b"ftyp"), boxes[b"moov"]
    brands = data[brand.start : brand.content.stop] if brand and not brand.start else b""
    return brands, (movie.start, min(movie.content.stop, len(data))), b"moof" in boxes


def _mp4_tracks(data: Content) -> list[Track]:
    """Raises `ValueError` if the file is not whole."""
    # Other boxes hold nothing that is needed, and some cameras append bytes that are no box.
    boxes = list(_top_boxes(data))
    needed = [box for box in boxes if box.name in (b"moov", b"moof", b"mdat")]
    if not needed or needed[-1].content.stop > len(data) or needed[-1].name == b"moof":
        raise ValueError("the clip is cut short")
    if not (movie := memoryview(next((data[b.content] for b in needed if b.name == b"moov"), b""))):
        raise ValueError("the clip is cut short: it has no moov box, which lists its frames")
    # Nothing lists the fragments, so FFmpeg would take a damaged one for the end of the file.
    if find_box(movie, b"mvex") and not all(box.name.isalnum() for box in boxes):
        raise ValueError("the clip is damaged between its fragments")
    return [_mp4_track(track, movie) for track in _track_boxes(movie, b"vide")]


def avif_durations(data: bytes) -> Iterator[Fraction]:
    """How long each frame of an animated AVIF is shown, in seconds. It is laid out as an MP4."""
    movie = find_box(memoryview(data), b"moov")
    media = find_box(next(_track_boxes(movie, b"pict"), _NOTHING), b"mdia")
    header, table = find_box(media, b"mdhd"), find_box(media, b"minf", b"stbl", b"stts")[8:]
    at = 20 if _has_long_times(header) else 12
    if ticks_a_second := int.from_bytes(header[at : at + 4], "big"):
        for count, ticks in struct.iter_unpack(">II", table[: len(table) // 8 * 8]):
            yield from repeat(Fraction(ticks, ticks_a_second), count)


def _track_boxes(movie: memoryview, kind: bytes) -> Iterator[memoryview]:
    for name, track in boxes_in(movie):
        if name == b"trak" and bytes(find_box(track, b"mdia", b"hdlr")[8:12]) == kind:
            yield track


def _mp4_track(track: memoryview, movie: memoryview) -> Track:
    header = find_box(track, b"tkhd")
    orientation = _nearest_orientation(_matrix(header, 40) @ _matrix(find_box(movie, b"mvhd"), 36))
    # The first description of its frames has boxes of its own, after 78 bytes of numbers.
    description = next(boxes_in(find_box(track, b"mdia", b"minf", b"stbl", b"stsd")[8:]), None)
    boxes = description[1][78:] if description else _NOTHING
    if not (crop := _clean_aperture(find_box(boxes, b"clap"))):
        return Track(orientation)
    # With no `pasp`, FFmpeg takes a track of the crop's size for a whole frame that is squeezed.
    size = int.from_bytes(header[-4:-2], "big"), int.from_bytes(header[-8:-6], "big")
    return Track(orientation, crop, size == crop[:2] and not find_box(boxes, b"pasp"))


def _clean_aperture(box: memoryview) -> Aperture | None:
    """Its four numbers are fractions."""
    if len(box) < 32 or not all((numbers := struct.unpack_from(">8i", box))[1::2]):
        return None
    width, height, right, down = (numbers[at] / numbers[at + 1] for at in range(0, 8, 2))
    return Aperture(height, width, down, right)


def boxes_in(data: memoryview) -> Iterator[tuple[bytes, memoryview]]:
    """The name and content of each."""
    return ((box.name, data[box.content]) for box in _top_boxes(data))


def _top_boxes(data: Content | memoryview) -> Iterator[_Mp4Box]:
    at = 0
    while at + 8 <= len(data):
        length, header = int.from_bytes(data[at : at + 4], "big"), 8
        if length == 1:
            length, header = int.from_bytes(data[at + 8 : at + 16], "big"), 16
        stop = at + max(length, header) if length else len(data)
        yield _Mp4Box(bytes(data[at + 4 : at + 8]), at, slice(at + header, stop))
        at = stop


def find_box(data: memoryview, *path: bytes) -> memoryview:
    """A box's content, which is empty if there is no such box."""
    for name in path:
        data = next((content for found, content in boxes_in(data) if found == name), _NOTHING)
    return data


def _matrix(header: memoryview, at: int) -> NDArray[np.float64]:
    at += 12 if _has_long_times(header) else 0
    if len(header) < at + 36:
        return np.eye(2)
    return np.frombuffer(header, ">i4", 9, at).reshape(3, 3)[:2, :2].astype(np.float64)


def _has_long_times(header: memoryview) -> bool:
    """In version 1 of a header, each time takes 8 bytes and not 4."""
    return bytes(header[:1]) == b"\1"


# MKV and WebM


def cluster_starts(data: Content) -> list[int]:
    """Where each cluster begins: a few seconds of frames, which a demuxer can start from."""
    return [at for element, at, _ in _elements(data) if element == _CLUSTER]


def _matroska_tracks(data: Content) -> list[Track]:
    """Raises `ValueError` if the file is not whole."""
    videos: list[dict[int, bytes]] = []
    for element, _, content in _elements(data):
        if element == _VIDEO:
            videos.append({})
        elif videos and element != _CLUSTER:
            videos[-1][element] = content
    return [Track(_matroska_orientation(video), _pixel_crop(video)) for video in videos]


def _matroska_orientation(video: dict[int, bytes]) -> int:
    yaw, roll = _degrees(video.get(_YAW, b"")), math.radians(_degrees(video.get(_ROLL, b"")))
    cos, sin, mirror = math.cos(roll), math.sin(roll), -1 if abs(yaw) == 180 else 1
    return _nearest_orientation(np.array([[mirror * cos, -mirror * sin], [sin, cos]]))


def _degrees(content: bytes) -> float:
    if len(content) not in (4, 8):
        return 0.0
    value: float = struct.unpack(">f" if len(content) == 4 else ">d", content)[0]
    return value if math.isfinite(value) else 0.0


def _pixel_crop(video: dict[int, bytes]) -> Aperture | None:
    numbers = (int.from_bytes(video.get(e, b"")[:8], "big") for e in (_HEIGHT, _WIDTH, *_CROPS))
    height, width, top, bottom, left, right = numbers
    if not (top or bottom or left or right):
        return None
    return Aperture(
        height - top - bottom, width - left - right, (top - bottom) / 2, (left - right) / 2
    )


def _elements(data: Content) -> Iterator[tuple[int, int, bytes]]:
    """The ID, place and content of those that `_matroska_tracks` reads, and the place of clusters.

    It steps over every frame too. FFmpeg passes over damage between frames, and drops the rest of
    their cluster with no error.
    """
    at, end = 0, len(data)
    ends = [end]  # of the file, and of each element that `at` is within
    while at < end:
        while at == ends[-1]:
            ends.pop()
        element, size_at = _read_number(data, at)
        size, start = _read_number(data, size_at)
        most = (1 << 7 * (start - size_at)) - 1
        if element == _CLUSTER:
            yield element, at, b""
        if size & most == most and element in (_SEGMENT, _CLUSTER):
            at = start  # a live recording's length is unknown: what it holds comes next
            continue
        if (stop := start + (size & most)) > ends[-1]:
            raise _damage_at(at) if len(ends) > 1 else ValueError("the clip is cut short")
        if size_at - at > 4 or size & most == most:
            raise _damage_at(at)
        if element in _BLOCKS:
            if stop - start < 4 or not data[start]:  # it starts with its track and its time
                raise _damage_at(at)
        elif element in _READ:
            yield element, at, data[start:stop]
        elif element == _SEGMENT:
            end = stop  # bytes may be appended to it
        if element in _ENTERED:
            ends.append(stop)
        at = start if element in _ENTERED else stop


def _read_number(data: Content, at: int) -> tuple[int, int]:
    """It and its end. Its leading zero bits count the bytes that follow the first."""
    if at < len(data) and not data[at]:
        raise _damage_at(at)
    if at >= len(data) or (stop := at + 9 - data[at].bit_length()) > len(data):
        raise ValueError("the clip is cut short")
    return int.from_bytes(data[at:stop], "big"), stop


def _damage_at(at: int) -> ValueError:
    return ValueError(f"the clip is damaged at byte {at:,}")
