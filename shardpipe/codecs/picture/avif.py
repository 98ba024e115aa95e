"""AVIF, with its EXIF and XMP hidden. Its orientation has boxes of its own, which still count."""

import io
import re
import struct

from PIL import Image
from PIL.AvifImagePlugin import AvifImageFile

from shardpipe.codecs.picture.common import CUT_SHORT, Unreadable, check_size

# An item's entry, in either version, up to its type. libavif passes over a type it does not know.
_METADATA_ITEM = re.compile(rb"infe(?:\x02.{7}|\x03.{9})(Exif|mime)", re.DOTALL)
_SIZE = re.compile(rb"\0\0\0\x14ispe\0\0\0\0(.{8})", re.DOTALL)


def open_avif(data: bytes) -> Image.Image:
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
            for size in _SIZE.findall(data, at, stop):  # libavif's own limit gives no reason
                check_size(*struct.unpack(">II", size))
            for item in _METADATA_ITEM.finditer(data, at, stop):
                file.seek(item.start(1))
                file.write(b"skip")
        at = stop
    if not described:
        raise Unreadable(CUT_SHORT)
    file.seek(0)
    return AvifImageFile(file)
