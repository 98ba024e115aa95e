"""Which JPEGs a device may decode.

A device's decoder reads past damage that the CPU's reports, and by then it is too late to replace
the sample. So it gets only files that the CPU cannot fail on: those with sound tables, and one scan
that runs to a proper end. Within a scan, the CPU reads past damage too.
"""

import struct
from typing import NamedTuple

import numpy as np
import simplejpeg

_START, _END = b"\xff\xd8", b"\xff\xd9"
_BASELINE, _SCAN, _PROFILE, _ADOBE = 0xC0, 0xDA, 0xE2, 0xEE
_TABLES = 0xC4, 0xDB, 0xDD  # Huffman codes, quantisation and the restart interval
_METADATA = frozenset([*range(0xE0, 0xF0), 0xFE])
_SAMPLINGS = b"\x11", b"\x11\x11\x11", b"\x21\x11\x11", b"\x12\x11\x11", b"\x22\x11\x11"
_ONE_BLOCK = struct.pack(">HH", 8, 8)
_BLOCK_BYTES = 1024  # of a scan, which hold its first block

# By the byte after 0xFF: all but a stuffed zero and the restart markers.
_ENDS_SCAN = np.ones(256, bool)
_ENDS_SCAN[[0, *range(0xD0, 0xD8)]] = False


class BareJpeg(NamedTuple):
    """A JPEG without its metadata, which two decoders could read in two ways."""

    head: bytes
    scan: memoryview  # with the end marker


def strip_jpeg(data: bytes, color_profile: bool) -> BareJpeg | None:
    """None unless it is a sound baseline JPEG, grey or YCbCr, that needs no colour profile."""
    head, at, frame, marker = bytearray(_START), 2, 0, 0
    while marker != _SCAN:
        if at + 4 > len(data) or data[at] != 0xFF:
            return None
        marker, length = struct.unpack_from(">BH", data, at + 1)
        start, at = at, at + 2 + length
        if marker in _METADATA:
            if length < 2 or _changes_colours(marker, data[start + 4 : start + 16], color_profile):
                return None
            continue
        if marker == _BASELINE and not frame and _is_ordinary(data[start + 4 : at]):
            frame = len(head)
        elif marker != _SCAN and marker not in _TABLES:
            return None
        head += data[start:at]
    stop = _find_end(data, at)
    if not (frame and stop) or data[start + 4] != head[frame + 9]:  # a scan for each channel
        return None
    scan = memoryview(data)[at:stop]
    return BareJpeg(bytes(head), scan) if _has_sound_tables(head, frame, scan) else None


def _changes_colours(marker: int, content: bytes, color_profile: bool) -> bool:
    if marker == _ADOBE:
        return content[11:] != b"\1"  # which says YCbCr
    return color_profile and marker == _PROFILE and content == b"ICC_PROFILE\0"


def _is_ordinary(frame: bytes) -> bool:
    """From the sixth byte on, each channel has a name, a sampling and a table."""
    return frame[6::3] != b"RGB" and frame[7::3] in _SAMPLINGS


def _find_end(data: bytes, start: int) -> int | None:
    """Where the file stops, if the first marker after the scan's start is the end marker."""
    scan = np.frombuffer(data, np.uint8)[start:]
    leads = (scan[:-1] == 0xFF).nonzero()[0]
    markers = leads[_ENDS_SCAN.take(scan[1:].take(leads))]
    if len(markers) and data.startswith(_END, at := start + int(markers[0])):
        return at + len(_END)
    return None


def _has_sound_tables(head: bytearray, frame: int, scan: memoryview) -> bool:
    """The CPU's decoder is the judge. It gets the first block, as if that were the whole image."""
    parts = head[: frame + 5], _ONE_BLOCK, head[frame + 9 :], scan[:_BLOCK_BYTES], _END
    try:
        simplejpeg.decode_jpeg(b"".join(parts))
    except ValueError as error:
        return "extraneous bytes before marker" in str(error)  # the other blocks
    return True
