"""JPEG, where the fast decoder does not take it. Pillow sees none of its comments, EXIF or XMP."""

import io
import re
import struct

from PIL import Image
from PIL.JpegImagePlugin import JpegImageFile

from shardpipe.formats.pictures.common import CUT_SHORT, Unreadable, Unsupported

FRAME_MARKERS = frozenset(range(0xC0, 0xD0)) - {0xC4, 0xC8, 0xCC}

_MARKER = re.compile(rb"\xff[\xc0-\xfe]")  # viewers pass over any other bytes between segments
_WITHOUT_LENGTH = range(0xD0, 0xDA)
_SCAN, _EXIF, _JPEG_LS = 0xDA, 0xE1, 0xF7
_METADATA = frozenset([*range(0xE0, 0xF0), 0xFE])
# The metadata that says what the colours mean: its first bytes, and its least sound length.
_COLOUR = {0xE0: (b"JFIF\0", 14), 0xE2: (b"ICC_PROFILE\0", 14), 0xEE: (b"Adobe", 12)}


def open_jpeg(data: bytes) -> Image.Image:
    kept, exif, framed, at = [data[:2]], [], False, 2
    while (found := _MARKER.search(data, at)) and (marker := found[0][1]) != _SCAN:
        start, at = found.span()
        if marker not in _WITHOUT_LENGTH:
            at += max(2, *struct.unpack_from(">H", data, at))
        content = data[start + 4 : at]
        if marker in FRAME_MARKERS or marker == _JPEG_LS:
            _check_frame(marker, content)
            framed = True
        if marker == _EXIF and content.startswith(b"Exif\0\0"):
            exif.append(content[6:])
        if marker not in _METADATA or _is_about_colour(marker, content):
            kept.append(data[start:at])
    if not found:
        raise Unreadable("has no pixel data" if data.endswith(b"\xff\xd9") else CUT_SHORT)
    if not framed:
        raise Unreadable("has no frame header before its pixel data")
    image = JpegImageFile(io.BytesIO(b"".join([*kept, memoryview(data)[found.start() :]])))
    image.info["exif"] = b"".join(exif)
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
