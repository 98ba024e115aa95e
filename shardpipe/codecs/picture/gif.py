"""GIF, of whose extensions only the first frame's transparency reaches Pillow."""

import io
import struct

from PIL import Image
from PIL.GifImagePlugin import GifImageFile

from shardpipe.codecs.picture.common import Unreadable

_EXTENSION, _FRAME, _END = b"!,;"
_CONTROL = b"!\xf9"


def open_gif(data: bytes) -> Image.Image:
    width, height, flags = struct.unpack_from("<HHB", data, 6)
    at = palette_end = 13 + (3 << (flags & 7) + 1 if flags & 0x80 else 0)
    control = b""
    while data[at] != _FRAME:
        if data[at] == _END:
            raise Unreadable("has no frame")
        if data[at] == _EXTENSION:
            if data.startswith(_CONTROL, at) and data[at + 2] >= 4 and data[at + 3] & 1:
                control = _CONTROL + bytes([4, 1, 0, 0, data[at + 6], 0])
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
