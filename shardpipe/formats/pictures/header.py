"""A picture's size and orientation. The index and the decoder share this, so they always agree.

A bad header is a `ValueError`.
"""

import struct
from typing import NamedTuple

from shardpipe.formats.pictures import open_picture
from shardpipe.formats.pictures.common import check_size
from shardpipe.formats.pictures.jpeg import FRAME_MARKERS

_ORIENTATION = 0x0112


class Header(NamedTuple):
    """What a picture's first bytes say of it."""

    height: int  # as stored
    width: int
    orientation: int  # EXIF's 1 to 8; from 5 on, the sides are swapped
    plain_jpeg: bool  # 8-bit grey or colour, which the fast decoder takes

    @property
    def upright(self) -> tuple[int, int]:
        return self.as_stored((self.height, self.width))

    def as_stored(self, size: tuple[int, int]) -> tuple[int, int]:
        """An upright (height, width) as it lies in the file, or the other way round."""
        return (size[1], size[0]) if self.orientation > 4 else size


def picture_header(data: bytes) -> Header:
    header = _jpeg_header(data)
    if header is None:
        with open_picture(data) as image:
            # Pillow turns a TIFF upright by itself, size and all, and leaves "exif" unset.
            header = Header(image.height, image.width, _orientation(image.info.get("exif")), False)
    check_size(header.width, header.height)
    return header


def _jpeg_header(data: bytes) -> Header | None:
    """The header of a well-formed JPEG, in a small part of Pillow's time with the GIL held."""
    at, exif = 2, None
    while data.startswith(b"\xff\xd8") and at + 10 <= len(data):
        lead, marker, length, bits, height, width, channels = struct.unpack_from(
            ">BBHBHHB", data, at
        )
        if lead != 0xFF or marker in (0xFF, 0xDA):
            break
        if marker in FRAME_MARKERS:
            if bits == 8 and channels in (1, 3) and height and width:
                return Header(height, width, _orientation(exif), True)
            break
        if marker == 0xE1 and exif is None and data.startswith(b"Exif\0\0", at + 4):
            exif = data[at + 4 : at + 2 + length]
        at += 2 + length
    return None


def _orientation(exif: object) -> int:
    """Damaged EXIF is common and harmless: viewers show such a picture as stored, and so do we."""
    if not isinstance(exif, bytes):
        return 1
    tiff = exif.removeprefix(b"Exif\0\0")
    order = "<" if tiff.startswith(b"II") else ">"
    try:
        (start,) = struct.unpack_from(order + "I", tiff, 4)
        (count,) = struct.unpack_from(order + "H", tiff, start)
        for at in range(start + 2, start + 2 + 12 * count, 12):
            tag, kind = struct.unpack_from(order + "HH", tiff, at)
            if tag == _ORIENTATION:
                (value,) = struct.unpack_from(order + ("I" if kind == 4 else "H"), tiff, at + 8)
                return int(value) if 1 <= value <= 8 else 1
    except struct.error:
        pass
    return 1
