"""The table of image formats, and how each is opened without decoding a pixel.

The index and the decoder both get an image's size and orientation here, so they always agree. JPEG,
PNG and TIFF need a file each, and the other formats are below.

`Image.open` does not serve: it hides why a plug-in refused a file, and its limits can only be set
for the whole process. The plug-ins also parse all metadata and fail with it. So each format hands
its plug-in only what the pixels need. The image's `info` still has `exif` and `icc_profile` where
they are sound, and `depth` where the format has more than one.
"""

import io
import re
import struct
from collections.abc import Callable, Iterator
from fractions import Fraction
from typing import Any

from PIL import Image
from PIL.AvifImagePlugin import AvifImageFile
from PIL.BmpImagePlugin import BmpImageFile
from PIL.GifImagePlugin import GifImageFile
from PIL.PpmImagePlugin import PpmImageFile
from PIL.WebPImagePlugin import WebPImageFile

from shardpipe.codecs.picture.common import (
    CUT_SHORT,
    MAX_PIXELS,
    Depth,
    Header,
    TooLarge,
    Unreadable,
    Unsupported,
    check_size,
    exif_orientation,
)
from shardpipe.codecs.picture.jpeg import open_jpeg, plain_jpeg_header
from shardpipe.codecs.picture.png import open_png, plain_png_header
from shardpipe.codecs.picture.tiff import open_tiff
from shardpipe.storage.filetypes import HEAD_BYTES, identify

_GIF_EXTENSION, _GIF_FRAME, _GIF_END = b"!,;"
_GIF_CONTROL = b"!\xf9"

_WEBP_PIXELS = (b"VP8 ", b"VP8L", b"ANMF")
_WEBP_KEPT = (*_WEBP_PIXELS, b"VP8X", b"ALPH", b"ANIM", b"ICCP", b"EXIF")
_WEBP_SIGNATURE_BYTES = 16

# An item's entry, in either version, up to its type. libavif passes over a type it does not know.
_AVIF_METADATA_ITEM = re.compile(rb"infe(?:\x02.{7}|\x03.{9})(Exif|mime)", re.DOTALL)
_AVIF_SIZE = re.compile(rb"\0\0\0\x14ispe\0\0\0\0(.{8})", re.DOTALL)


def picture_header(data: bytes) -> Header:
    """An image's size and orientation. A bad header is a `ValueError`."""
    header = plain_jpeg_header(data) or plain_png_header(data)
    if header is None:
        with open_picture(data) as image:
            # Pillow turns a TIFF upright by itself, size and all, and leaves "exif" unset.
            header = Header(
                image.height, image.width, exif_orientation(image.info.get("exif")), False
            )
    check_size(header.width, header.height)
    return header


def open_picture(data: bytes) -> Image.Image:
    """A Pillow image that is not yet loaded.

    Raises `ValueError` if the header is unreadable, or the image is past the limit. That is an
    `Unsupported` if the file is sound, and only of a kind that we do not decode.
    """
    for name, (signature, open_format) in _FORMATS.items():
        if re.match(signature, data, re.DOTALL):
            try:
                image = open_format(data)
            except (TooLarge, Unsupported, MemoryError):
                raise
            except Exception as error:  # each of Pillow's plug-ins fails in its own way
                raise ValueError(
                    f"unreadable picture header: the {name} {_explain_failure(error)}"
                ) from None
            check_size(*image.size)
            return image
    raise ValueError(f"unreadable picture header: {_describe_other_file(data)}")


def _describe_other_file(data: bytes) -> str:
    start = data[:HEAD_BYTES]
    if not start.strip(b"\0"):
        return "it starts with zeros, as after an interrupted copy" if data else "it is empty"
    if not (what := identify(start)):
        return f"it is in no known format, or is damaged: it starts with {start[:16]!r}"
    return f"it is {what.name}" + ", which must be converted first" * (what.kind == "picture")


def _explain_failure(error: Exception) -> str:
    if isinstance(error, Unreadable):
        return str(error)
    out_of_bytes = isinstance(error.__cause__ or error, struct.error | IndexError)
    if out_of_bytes or re.search("[Tt]runcated|EOF", str(error)):
        return CUT_SHORT
    if "not identified" in str(error):  # Pillow's last check, of the size
        return "has a width or height of 0"
    return f"is damaged or of an unsupported kind ({error})"


def _open_gif(data: bytes) -> Image.Image:
    """Of a GIF's extensions, only the first frame's transparency reaches Pillow."""
    width, height, flags = struct.unpack_from("<HHB", data, 6)
    at = palette_end = 13 + _palette_bytes(flags)
    control = b""
    while data[at] != _GIF_FRAME:
        if data[at] == _GIF_END:
            raise Unreadable("has no frame")
        if data[at] == _GIF_EXTENSION:
            if data.startswith(_GIF_CONTROL, at) and data[at + 2] >= 4 and data[at + 3] & 1:
                control = _GIF_CONTROL + bytes([4, 1, 0, 0, data[at + 6], 0])
            at += 2
            while data[at]:
                at += 1 + data[at]
        at += 1
    # Pillow applies its own pixel limit to a frame that juts out, or has a way of disposal.
    left, top, columns, rows = struct.unpack_from("<4H", data, at + 1)
    sides = max(width, left + columns), max(height, top + rows)
    if max(sides) > 0xFFFF:
        raise Unreadable("has a frame that lies outside the largest possible picture")
    pieces = (
        data[:6],
        struct.pack("<HH", *sides),
        data[10:palette_end],
        control,
        memoryview(data)[at:],
    )
    return GifImageFile(io.BytesIO(b"".join(pieces)))


def gif_durations(data: bytes) -> Iterator[Fraction]:
    """How long each frame is shown, in seconds. Bytes that end early raise."""
    at, hundredths = 13 + _palette_bytes(data[10]), 0
    while (kind := data[at]) != _GIF_END:
        if kind == _GIF_FRAME:
            yield Fraction(hundredths if hundredths > 1 else 0, 100)  # as browsers and FFmpeg do
            at, hundredths = at + 11 + _palette_bytes(data[at + 9]), 0
        elif kind == _GIF_EXTENSION:
            if data[at + 1] == 0xF9:
                (hundredths,) = struct.unpack_from("<H", data, at + 4)
            at += 2
        while kind in (_GIF_FRAME, _GIF_EXTENSION) and data[at]:
            at += 1 + data[at]
        at += 1


def _palette_bytes(flags: int) -> int:
    return 3 << (flags & 7) + 1 if flags & 0x80 else 0


def _open_webp(data: bytes) -> Image.Image:
    """Rebuilt from its whole chunks, since libwebp refuses a file for any one that is not."""
    view, at, has_pixels = memoryview(data), 12, False
    kept: list[bytes | memoryview] = []
    while at + 8 <= len(data):
        name, length = struct.unpack_from("<4sI", data, at)
        stop = at + 8 + length
        if stop > len(data) and name in _WEBP_PIXELS:
            raise Unreadable(CUT_SHORT)
        if stop <= len(data) and name in _WEBP_KEPT:
            kept += view[at:stop], bytes(length % 2)
            has_pixels |= name in _WEBP_PIXELS
        at = stop + length % 2
    if not has_pixels:
        stated = 8 + int.from_bytes(data[4:8], "little")
        raise Unreadable(CUT_SHORT if stated > len(data) else "has no pixel data")
    if data.startswith(b"VP8X", 12):  # libwebp takes the memory of the canvas on opening
        check_size(*(1 + int.from_bytes(data[at : at + 3], "little") for at in (24, 27)))
    head = struct.pack("<4sI4s", b"RIFF", 4 + sum(map(len, kept)), b"WEBP")
    return WebPImageFile(_SignatureFirst(b"".join([head, *kept])))


class _SignatureFirst(io.BytesIO):
    """A file whose first read stops before the size, to which Pillow would apply its own limit."""

    def read(self, size: int | None = -1, /) -> bytes:
        at_start = self.tell() == 0 and size is not None and size > _WEBP_SIGNATURE_BYTES
        return super().read(_WEBP_SIGNATURE_BYTES if at_start else size)


def webp_durations(data: bytes) -> Iterator[Fraction]:
    """How long each frame is shown, in seconds. Bytes that end early raise."""
    at = 12
    while at < 8 + int.from_bytes(data[4:8], "little"):
        name, length = struct.unpack_from("<4sI", data, at)
        if name == b"ANMF":
            yield Fraction(int.from_bytes(data[at + 20 : at + 23], "little"), 1000)
        at += 8 + length + length % 2


def _open_avif(data: bytes) -> Image.Image:
    """With its EXIF and XMP hidden. Its orientation has boxes of its own, which still count."""
    file, at, described = io.BytesIO(data), 0, False
    while at + 8 <= len(data):
        length, name = struct.unpack_from(">I4s", data, at)
        if length == 1:
            (length,) = struct.unpack_from(">Q", data, at + 8)
        stop = at + length if length else len(data)
        if name in (b"meta", b"moov"):
            if stop > len(data):
                raise Unreadable(CUT_SHORT)
            described = True
            for size in _AVIF_SIZE.findall(data, at, stop):  # libavif's own limit gives no reason
                check_size(*struct.unpack(">II", size))
            for item in _AVIF_METADATA_ITEM.finditer(data, at, stop):
                file.seek(item.start(1))
                file.write(b"skip")
        at = stop
    if not described:
        raise Unreadable(CUT_SHORT)
    file.seek(0)
    image = AvifImageFile(file)
    image._decoder = _AvifFrames(image._decoder)
    return image


class _AvifFrames:
    """Pillow's AVIF decoder under our pixel limit. From 13.1, Pillow passes one of its own."""

    def __init__(self, decoder: Any) -> None:
        self._decoder = decoder

    def get_frame(self, number: int, *limit: int) -> Any:
        return self._decoder.get_frame(number, *[MAX_PIXELS] * len(limit))


def _open_ppm(data: bytes) -> Image.Image:
    """Also PBM, PGM and PFM."""
    image = PpmImageFile(io.BytesIO(data))
    decoder, _, _, arguments = image.tile[0]
    if decoder != "raw" and isinstance(arguments, tuple):
        image.info["depth"] = Depth(arguments[-1])  # the header's maxval
    else:
        image.info["depth"] = Depth({"I": 65535, "F": 1, "1": 1}.get(image.mode, 255))
    return image


# Each format's first bytes, and what opens it.
# Pillow knows many more, among them EPS, which runs an outside program.
_FORMATS: dict[str, tuple[bytes, Callable[[bytes], Image.Image]]] = {
    "JPEG": (rb"\xff\xd8(\xff|\Z)", open_jpeg),
    "PNG": (rb"\x89PNG", open_png),
    "WebP": (rb"RIFF....WEBP", _open_webp),
    "GIF": (rb"GIF8[79]a", _open_gif),
    "TIFF": (rb"(II|MM)([*+]\0|\0[*+])", open_tiff),
    "BMP": (rb"BM(.{13}\0\0\0|.{0,15}\Z)", lambda data: BmpImageFile(io.BytesIO(data))),
    "AVIF": (rb"....ftyp(.{4}){0,16}avi[fs]", _open_avif),
    "PPM": (rb"P[1-6f](\s|\Z)", _open_ppm),
}
