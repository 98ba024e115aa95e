"""JPEG: its header, opening one that the fast decoder refuses, and decoding only its top."""

import io
import re
import struct
from typing import NamedTuple

import numpy as np
import simplejpeg
from numpy.typing import NDArray
from PIL import Image
from PIL.JpegImagePlugin import JpegImageFile

from shardpipe.codecs.picture.common import (
    CUT_SHORT,
    Header,
    Unreadable,
    Unsupported,
    exif_orientation,
)

_FRAME_MARKERS = frozenset(range(0xC0, 0xD0)) - {0xC4, 0xC8, 0xCC}
_MARKER = re.compile(rb"\xff[\xc0-\xfe]")  # viewers pass over any other bytes between segments
_WITHOUT_LENGTH = range(0xD0, 0xDA)
_BASELINE, _SCAN, _RESTART_INTERVAL, _EXIF, _JPEG_LS = 0xC0, 0xDA, 0xDD, 0xE1, 0xF7
_METADATA = frozenset([*range(0xE0, 0xF0), 0xFE])
# The metadata that says what the colours mean: its first bytes, and its least sound length.
_COLOUR = {0xE0: (b"JFIF\0", 14), 0xE2: (b"ICC_PROFILE\0", 14), 0xEE: (b"Adobe", 12)}

_BYTES_LEFT = "extraneous bytes before marker 0xd9"
_MARGIN = 4  # rows, once shrunk: the colours of a row are smoothed with those of the next


def plain_jpeg_header(data: bytes) -> Header | None:
    """The header of a well-formed JPEG, in a small part of Pillow's time with the GIL held."""
    at, exif = 2, None
    while data.startswith(b"\xff\xd8") and at + 10 <= len(data):
        lead, marker, length, bits, height, width, channels = struct.unpack_from(
            ">BBHBHHB", data, at
        )
        if lead != 0xFF or marker in (0xFF, _SCAN):
            break
        if marker in _FRAME_MARKERS:
            if bits == 8 and channels in (1, 3) and height and width:
                return Header(height, width, exif_orientation(exif), True)
            break
        if marker == _EXIF and exif is None and data.startswith(b"Exif\0\0", at + 4):
            exif = data[at + 4 : at + 2 + length]
        at += 2 + length
    return None


def open_jpeg(data: bytes) -> Image.Image:
    """Pillow sees none of its comments, EXIF or XMP."""
    kept, exif, size_at, at = [data[:2]], [], 0, 2
    while (found := _MARKER.search(data, at)) and (marker := found[0][1]) != _SCAN:
        start, at = found.span()
        if marker not in _WITHOUT_LENGTH:
            at += max(2, *struct.unpack_from(">H", data, at))
        content = data[start + 4 : at]
        if marker in _FRAME_MARKERS or marker == _JPEG_LS:
            _check_frame(marker, content)
            size_at = sum(map(len, kept)) + 5
        if marker == _EXIF and content.startswith(b"Exif\0\0"):
            exif.append(content[6:])
        if marker not in _METADATA or _is_about_colour(marker, content):
            kept.append(data[start:at])
    if not found:
        raise Unreadable("has no pixel data" if data.endswith(b"\xff\xd9") else CUT_SHORT)
    if not size_at:
        raise Unreadable("has no frame header before its pixel data")
    image = _open_at_any_size(b"".join([*kept, memoryview(data)[found.start() :]]), size_at)
    image.info["exif"] = b"".join(exif)
    return image


def _open_at_any_size(data: bytes, size_at: int) -> Image.Image:
    """Pillow applies its own pixel limit as it reads the header, so it is shown one pixel."""
    height, width = struct.unpack_from(">HH", data, size_at)
    file = io.BytesIO(data)
    struct.pack_into(">HH", file.getbuffer(), size_at, min(height, 1), min(width, 1))
    image = JpegImageFile(file)
    struct.pack_into(">HH", file.getbuffer(), size_at, height, width)
    image._size = width, height
    image.tile[0] = image.tile[0]._replace(extents=(0, 0, width, height))
    return image


def _check_frame(marker: int, content: bytes) -> None:
    bits, height, width, channels = struct.unpack_from(">BHHB", content)
    if marker == _JPEG_LS:
        raise Unsupported.because("the picture is JPEG-LS", height, width)
    if bits != 8:
        raise Unsupported.because(f"the JPEG has {bits}-bit samples", height, width)
    if channels not in (1, 3, 4):
        raise Unsupported.because(f"the JPEG has {channels} channels", height, width)


def _is_about_colour(marker: int, content: bytes) -> bool:
    if marker not in _COLOUR:
        return False
    start, least = _COLOUR[marker]
    return content.startswith(start) and len(content) >= least


class Top(NamedTuple):
    """The first rows of a JPEG, which can be decoded without the others.

    A random crop leaves out a sixth of the rows. The decoder has no setting for that, so it gets a
    copy whose header states a smaller height. It writes those rows, and then complains of the bytes
    that are left. It stops at its first complaint, so that one proves that the rows are sound, and
    that the file goes on to a proper end.
    """

    data: bytes  # all of the file
    at: int  # where it states its height
    rows: int
    height: int  # once shrunk
    width: int

    def decode(self) -> NDArray[np.uint8] | None:
        """None says to decode all of the JPEG, as for any damage."""
        data, at, rows, height, width = self
        shorter = np.frombuffer(data, np.uint8).copy()  # `bytearray` would hold the GIL
        struct.pack_into(">H", shorter.data, at, rows)
        pixels = np.empty((height, width, 3), np.uint8)
        try:
            simplejpeg.decode_jpeg(shorter, min_height=height, min_width=width, buffer=pixels)
        except ValueError as error:
            if _BYTES_LEFT not in str(error):
                return None
        return pixels


def cut_top(data: bytes, rows: int, shrink: int) -> Top | None:
    """At least the first `rows`, or None if all must be decoded to get those."""
    if (at := _size_offset(data)) is None:
        return None
    (height, width), rows = struct.unpack_from(">HH", data, at), rows + _MARGIN * shrink
    return Top(data, at, rows, -(-rows // shrink), -(-width // shrink)) if rows < height else None


def _size_offset(data: bytes) -> int | None:
    """Where the height and width are, if all the pixels are in one scan with no markers in it."""
    at, frame = 2, None
    while at + 10 < len(data) and data[at] == 0xFF:
        marker, length = struct.unpack_from(">BH", data, at + 1)
        if marker == _RESTART_INTERVAL:
            return None
        if marker == _SCAN:
            has_all_channels = frame is not None and data[at + 4] == data[frame + 4]
            return frame if has_all_channels else None
        if marker == _BASELINE:
            frame = at + 5
        at += 2 + length
    return None
