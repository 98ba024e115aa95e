"""Shapes from headers. The decoder uses these same functions, so the two always agree.

Format and size come from the bytes, never from the extension. A bad header is a `ValueError`.
"""

import io
import math
import struct
from typing import NamedTuple

import numpy as np
from zlib_ng import gzip_ng

from shardpipe.formats.names import kind_of
from shardpipe.formats.pictures import open_picture
from shardpipe.formats.pictures.common import check_size
from shardpipe.formats.pictures.jpeg import FRAME_MARKERS
from shardpipe.storage.compression import STREAM_ERRORS

MAX_MEMBER_BYTES = 1 << 30
MAX_UNZIPPED_BYTES = 1 << 28

_ORIENTATION = 0x0112


class Header(NamedTuple):
    height: int  # as stored
    width: int
    orientation: int  # EXIF's 1 to 8; from 5 on, the sides are swapped
    plain_jpeg: bool  # 8-bit grey or colour, which the fast decoder takes

    @property
    def upright(self) -> tuple[int, int]:
        return (self.width, self.height) if self.orientation > 4 else (self.height, self.width)


def shape_of(extension: str, data: bytes) -> tuple[int, ...]:
    """A picture's upright (height, width), or an array's shape."""
    data = unzipped(extension, data)
    return picture_header(data).upright if kind_of(extension) == "picture" else array_shape(data)


def unzipped(extension: str, data: bytes) -> bytes:
    """The content of a member, which `.gz` wraps."""
    if not extension.endswith(".gz"):
        return data
    try:
        with gzip_ng.GzipNGFile(fileobj=io.BytesIO(data)) as file:
            data = file.read(MAX_UNZIPPED_BYTES + 1)
    except STREAM_ERRORS as error:
        raise ValueError(f"cannot be unzipped: {error}") from None
    if len(data) > MAX_UNZIPPED_BYTES:
        raise ValueError(f"unzips to more than the limit of {MAX_UNZIPPED_BYTES:,} bytes")
    return data


def picture_header(data: bytes) -> Header:
    header = _jpeg_header(data)
    if header is None:
        with open_picture(data) as image:
            # Pillow turns a TIFF upright by itself, size and all, and leaves "exif" unset.
            header = Header(image.height, image.width, _orientation(image.info.get("exif")), False)
    check_size(header.width, header.height)
    return header


def array_shape(data: bytes) -> tuple[int, ...]:
    file, npy = io.BytesIO(data), np.lib.format
    try:
        old = npy.read_magic(file) == (1, 0)
        shape, _, dtype = (npy.read_array_header_1_0 if old else npy.read_array_header_2_0)(file)
    except Exception as error:  # the header is Python source, and so are its errors
        raise ValueError(f"unreadable .npy header: {error}") from None
    if not all(0 <= side < 1 << 32 for side in shape):
        raise ValueError(f"unreadable .npy header: impossible shape {shape}")
    if not dtype.hasobject and math.prod(shape) * dtype.itemsize > len(data) - file.tell():
        raise ValueError(f"the array of shape {shape} is cut short")
    return shape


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
