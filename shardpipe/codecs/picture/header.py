"""A picture's bytes go in, and a Pillow image that is not yet loaded comes out, or else an error.

`Image.open` does not serve: it hides why a plug-in refused a file, and its limits can only be set
for the whole process. The plug-ins also parse all metadata and fail with it. So a format's module
hands its plug-in only what the pixels need. The image's `info` still has `exif` and `icc_profile`
where they are sound, and `depth` where the format has more than one.

common   the pixel limit, `Depth`, and the errors of these modules
header   the size and orientation alone, for indexing

avif, gif, jpeg, png, ppm, tiff and webp each open one format.

A picture's size and orientation. The index and the decoder share this, so they always agree.

A bad header is a `ValueError`.
"""

import io
import re
import struct
from collections.abc import Callable
from typing import NamedTuple

from PIL import Image
from PIL.BmpImagePlugin import BmpImageFile

from shardpipe.codecs.picture import avif, gif, jpeg, png, ppm, tiff, webp
from shardpipe.codecs.picture.common import (
    CUT_SHORT,
    TooLarge,
    Unreadable,
    Unsupported,
    check_size,
)
from shardpipe.codecs.picture.jpeg import FRAME_MARKERS
from shardpipe.storage.filetypes import HEAD_BYTES, identify

# Pillow knows many more, among them EPS, which runs an outside program.
_FORMATS: dict[str, tuple[bytes, Callable[[bytes], Image.Image]]] = {
    "JPEG": (rb"\xff\xd8(\xff|\Z)", jpeg.open_jpeg),
    "PNG": (rb"\x89PNG", png.open_png),
    "WebP": (rb"RIFF....WEBP", webp.open_webp),
    "GIF": (rb"GIF8[79]a", gif.open_gif),
    "TIFF": (rb"(II|MM)([*+]\0|\0[*+])", tiff.open_tiff),
    "BMP": (rb"BM(.{13}\0\0\0|.{0,15}\Z)", lambda data: BmpImageFile(io.BytesIO(data))),
    "AVIF": (rb"....ftyp(.{4}){0,16}avi[fs]", avif.open_avif),
    "PPM": (rb"P[1-6f](\s|\Z)", ppm.open_ppm),
}


def open_picture(data: bytes) -> Image.Image:
    """Raises `ValueError` if the header is unreadable, or the picture is past the limit.

    That is an `Unsupported` if the file is sound, and only of a kind that we do not decode.
    """
    for name, (signature, open_format) in _FORMATS.items():
        if re.match(signature, data, re.DOTALL):
            try:
                image = open_format(data)
            except (TooLarge, Unsupported, MemoryError):
                raise
            except Exception as error:  # each of Pillow's plug-ins fails in its own way
                raise ValueError(f"unreadable picture header: the {name} {_cause(error)}") from None
            check_size(*image.size)
            return image
    raise ValueError(f"unreadable picture header: {_what_else(data)}")


def _what_else(data: bytes) -> str:
    start = data[:HEAD_BYTES]
    if not start.strip(b"\0"):
        return "it starts with zeros, as after an interrupted copy" if data else "it is empty"
    if not (what := identify(start)):
        return f"it is in no known format, or is damaged: it starts with {start[:16]!r}"
    return f"it is {what.name}" + ", which must be converted first" * (what.kind == "picture")


def _cause(error: Exception) -> str:
    if isinstance(error, Unreadable):
        return str(error)
    out_of_bytes = isinstance(error.__cause__ or error, struct.error | IndexError)
    if out_of_bytes or re.search("[Tt]runcated|EOF", str(error)):
        return CUT_SHORT
    if "not identified" in str(error):  # Pillow's last check, of the size
        return "has a width or height of 0"
    return f"is damaged or of an unsupported kind ({error})"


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
