"""WebP, rebuilt from its whole chunks: libwebp refuses a file for any one that is not."""

import io
import struct

from PIL import Image
from PIL.WebPImagePlugin import WebPImageFile

from shardpipe.codecs.picture.common import CUT_SHORT, Unreadable, check_size

_PIXELS = (b"VP8 ", b"VP8L", b"ANMF")
_KEPT = (*_PIXELS, b"VP8X", b"ALPH", b"ANIM", b"ICCP", b"EXIF")
_SIGNATURE_BYTES = 16


class _SignatureFirst(io.BytesIO):
    """A file whose first read stops before the size, to which Pillow would apply its own limit."""

    def read(self, size: int | None = -1, /) -> bytes:
        at_start = self.tell() == 0 and size is not None and size > _SIGNATURE_BYTES
        return super().read(_SIGNATURE_BYTES if at_start else size)


def open_webp(data: bytes) -> Image.Image:
    view, at, has_pixels = memoryview(data), 12, False
    kept: list[bytes | memoryview] = []
    while at + 8 <= len(data):
        name, length = struct.unpack_from("<4sI", data, at)
        stop = at + 8 + length
        if stop > len(data) and name in _PIXELS:
            raise Unreadable(CUT_SHORT)
        if stop <= len(data) and name in _KEPT:
            kept += view[at:stop], bytes(length % 2)
            has_pixels |= name in _PIXELS
        at = stop + length % 2
    if not has_pixels:
        stated = 8 + int.from_bytes(data[4:8], "little")
        raise Unreadable(CUT_SHORT if stated > len(data) else "has no pixel data")
    if data.startswith(b"VP8X", 12):  # libwebp takes the memory of the canvas on opening
        check_size(*(1 + int.from_bytes(data[at : at + 3], "little") for at in (24, 27)))
    head = struct.pack("<4sI4s", b"RIFF", 4 + sum(map(len, kept)), b"WEBP")
    return WebPImageFile(_SignatureFirst(b"".join([head, *kept])))
