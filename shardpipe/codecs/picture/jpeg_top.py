"""The top of a JPEG, decoded without the rows below it. A random crop leaves out a sixth of them.

The decoder has no setting for this, so it gets a copy whose header states a smaller height. It
writes those rows, and then complains of the bytes that are left. It stops at its first complaint,
so that one proves that the rows are sound, and that the file goes on to a proper end.
"""

import struct

import numpy as np
import simplejpeg
from numpy.typing import NDArray

_BASELINE, _RESTART_INTERVAL, _SCAN = 0xC0, 0xDD, 0xDA
_BYTES_LEFT = "extraneous bytes before marker 0xd9"
_MARGIN = 4  # rows, once shrunk: the colours of a row are smoothed with those of the next


def decode_top(data: bytes, rows: int, shrink: int) -> NDArray[np.uint8] | None:
    """At least the first `rows`, shrunk. None says to decode all of it, as for any damage."""
    if (at := _size_offset(data)) is None:
        return None
    (height, width), rows = struct.unpack_from(">HH", data, at), rows + _MARGIN * shrink
    if rows >= height:
        return None
    shorter = b"".join([data[:at], struct.pack(">H", rows), memoryview(data)[at + 2 :]])
    pixels = np.empty((-(-rows // shrink), -(-width // shrink), 3), np.uint8)
    try:
        height, width, _ = pixels.shape
        simplejpeg.decode_jpeg(shorter, min_height=height, min_width=width, buffer=pixels)
    except ValueError as error:
        if _BYTES_LEFT not in str(error):
            return None
    return pixels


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
