"""Pictures that Pillow does not write, and what the decoder makes of them."""

import struct
import zlib

import numpy as np

from shardpipe.codecs.base import Context
from shardpipe.codecs.picture.fit import fit_picture


def rgb(data):
    return fit_picture(data, Context())


def chunk(part, checksum=None):
    """A PNG chunk, from its name and content."""
    checksum = zlib.crc32(part) if checksum is None else checksum
    return struct.pack(">I", len(part) - 4) + part + struct.pack(">I", checksum)


def png(width, height, bits, colour_type, rows, *chunks):
    head = struct.pack(">IIBBBBB", width, height, bits, colour_type, 0, 0, 0)
    parts = b"IHDR" + head, *chunks, b"IDAT" + zlib.compress(rows), b"IEND"
    return b"\x89PNG\r\n\x1a\n" + b"".join(map(chunk, parts))


def png16(values, colour_type, *chunks):
    rows = b"".join(b"\0" + row.astype(">u2").tobytes() for row in values)
    return png(values.shape[1], values.shape[0], 16, colour_type, rows, *chunks)


def tiff(width, bits, *strips, order="<", tags=None):
    """One row, grey unless `tags` say otherwise.

    A tag's value is a number or a list of them, or else the (type, count, offset) of its entry.
    """
    body = b"".join(strips)
    sizes = [len(strip) for strip in strips]
    offsets = (8 + np.cumsum([0, *sizes[:-1]])).tolist()
    tags = {256: width, 257: 1, 258: bits, 262: 1, 273: offsets, 279: sizes} | (tags or {})
    entries = []
    for tag, value in sorted(tags.items()):
        if isinstance(value, tuple):
            entries.append(struct.pack(order + "HHII", tag, *value))
            continue
        values = np.array(value, order + "u2", ndmin=1)
        field = values.tobytes()
        if len(field) > 4:
            field, body = struct.pack(order + "I", 8 + len(body)), body + field
        entries.append(struct.pack(order + "HHI4s", tag, 3, len(values), field))
    head = struct.pack(order + "2sHI", b"II" if order == "<" else b"MM", 42, 8 + len(body))
    return head + body + struct.pack(order + "H", len(entries)) + b"".join(entries) + bytes(4)


def segment(marker, content):
    """A JPEG segment."""
    return struct.pack(">BBH", 0xFF, marker, len(content) + 2) + content
