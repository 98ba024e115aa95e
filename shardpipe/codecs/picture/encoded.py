"""JPEGs that are left encoded for a GPU, with the geometry that it is to give them.

A GPU's decoder takes fewer kinds of JPEG than the CPU's, and does not notice a file that is cut
short. So it gets only the ordinary ones, and all others are decoded as usual.
"""

import struct
from dataclasses import dataclass
from typing import Any

from shardpipe.codecs.base import Context
from shardpipe.formats.pictures.header import picture_header
from shardpipe.geometry import Geometry, Size

MAX_SIDE = 16384  # of the hardware decoder
MAX_SHRINK = 32  # torch's antialiasing kernel runs out of shared memory at about 90
MAX_SCALED_PIXELS = 1 << 24  # a strip such as 1 x 10,000 would take gigabytes once it is scaled

_BASELINE, _SCAN, _PROFILE, _ADOBE = 0xC0, 0xDA, 0xE2, 0xEE
_END = b"\xff\xd9"


@dataclass(frozen=True)
class Encoded:
    """One row of a column of pictures, still to be decoded."""

    data: bytes
    size: Size  # upright
    geometries: list[Geometry]  # one for each view
    shape: tuple[int, ...]  # of the row once it is decoded: [3, H, W] or [views, 3, H, W]


@dataclass(frozen=True)
class EncodedColumn:
    """A batch's pictures. A row is `Encoded`, or else a tensor that the CPU has decoded."""

    rows: list[Any]


def suits_gpu(data: bytes, size: Size, geometries: list[Geometry], context: Context) -> bool:
    """Whether a GPU would make the same picture of it as the CPU, but for rounding."""
    segments = _segments(data)
    frame, adobe = segments.get(_BASELINE, b""), segments.get(_ADOBE, b"")
    is_rgb = frame[6::3] == b"RGB" or adobe[11:12] == b"\0"  # and not YCbCr
    is_ordinary = bool(frame) and not is_rgb and picture_header(data).plain_jpeg
    needs_profile = context.color_profile and _PROFILE in segments
    return (
        is_ordinary
        and data.endswith(_END)
        and not needs_profile
        and max(size) <= MAX_SIDE
        and all(_can_fit(size, geometry) for geometry in geometries)
    )


def _can_fit(size: Size, geometry: Geometry) -> bool:
    if geometry.cuts_first and size != geometry.original:  # its box would not be whole pixels
        return False
    scaled = geometry.scaled
    is_mild = all(own <= MAX_SHRINK * side for own, side in zip(size, scaled, strict=True))
    return is_mild and scaled[0] * scaled[1] <= MAX_SCALED_PIXELS


def _segments(data: bytes) -> dict[int, bytes]:
    """The start of each segment before the pixels, by marker. Empty unless they lead to those."""
    at, segments = 2, dict[int, bytes]()
    while data.startswith(b"\xff\xd8") and at + 4 < len(data) and data[at] == 0xFF:
        marker, length = struct.unpack_from(">BH", data, at + 1)
        if marker == _SCAN:
            return segments
        segments[marker] = data[at + 4 : at + 2 + min(length, 32)]
        at += 2 + length
    return {}
