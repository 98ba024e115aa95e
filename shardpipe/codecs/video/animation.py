"""An animated GIF, PNG, WebP or AVIF as a clip. Pillow decodes it, as it does a picture.

How long each frame of an animated picture is shown. Pillow would decode them all to tell.

A frame that is cut short counts, so that the damage shows when it is decoded.
"""

import io
import struct
from collections.abc import Iterable, Iterator
from contextlib import suppress
from fractions import Fraction
from itertools import islice, repeat
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from shardpipe.codecs.base import Context, Shape, unreadable
from shardpipe.codecs.picture.common import Depth
from shardpipe.codecs.picture.header import Header, picture_header
from shardpipe.codecs.video import mp4
from shardpipe.codecs.video.timing import MAX_FRAMES, Floats, clip_shape

_USUAL = Fraction(1, 10)  # what browsers give a frame whose time is left out


def frame_durations(data: bytes) -> Iterator[Fraction]:
    """In seconds. A picture that is no animation gives one, or none."""
    if data.startswith(b"GIF8"):
        durations = _of_gif(data)
    elif data.startswith(b"\x89PNG"):
        durations = _of_png(data)
    elif data.startswith(b"WEBPVP8X", 8):
        durations = _of_webp(data)
    elif data.startswith(b"ftypavis", 4):
        durations = _of_avif(data)
    else:
        return
    with suppress(IndexError, struct.error):  # the end of the bytes
        yield from (duration or _USUAL for duration in durations)


def _of_gif(data: bytes) -> Iterator[Fraction]:
    at, hundredths = 13 + _palette_bytes(data[10]), 0
    while (kind := data[at]) != ord(";"):
        if kind == ord(","):  # a frame
            yield Fraction(hundredths if hundredths > 1 else 0, 100)  # as browsers and FFmpeg do
            at, hundredths = at + 11 + _palette_bytes(data[at + 9]), 0
        elif kind == ord("!"):  # an extension
            if data[at + 1] == 0xF9:
                (hundredths,) = struct.unpack_from("<H", data, at + 4)
            at += 2
        while kind in b",!" and data[at]:
            at += 1 + data[at]
        at += 1


def _palette_bytes(flags: int) -> int:
    return 3 << (flags & 7) + 1 if flags & 0x80 else 0


def _of_png(data: bytes) -> Iterator[Fraction]:
    at, is_animated = 8, False
    while True:
        length, name = struct.unpack_from(">I4s", data, at)
        is_animated |= name == b"acTL"
        if name == b"IEND" or (name == b"IDAT" and not is_animated):
            return
        if name == b"fcTL" and is_animated:
            ticks, rate = struct.unpack_from(">HH", data, at + 28)
            yield Fraction(ticks, rate or 100)
        at += length + 12


def _of_webp(data: bytes) -> Iterator[Fraction]:
    at = 12
    while at < 8 + int.from_bytes(data[4:8], "little"):
        name, length = struct.unpack_from("<4sI", data, at)
        if name == b"ANMF":
            yield Fraction(int.from_bytes(data[at + 20 : at + 23], "little"), 1000)
        at += 8 + length + length % 2


def _of_avif(data: bytes) -> Iterator[Fraction]:
    runs, rate = mp4.read_durations(data)
    for count, ticks in runs if rate else ():
        yield from repeat(Fraction(ticks, rate), count)


_MICROSECONDS = 1_000_000


class Animation(NamedTuple):
    """What its structure tells, with no decoding."""

    header: Header
    times: Floats  # [frame]: in seconds from the first
    shape: Shape


def open_animation(data: bytes) -> Animation | None:
    """None for a still picture, and for all that is no picture."""
    durations = np.fromiter(islice(frame_durations(data), MAX_FRAMES + 1), np.float64)
    if len(durations) < 2:
        return None
    header, ends = picture_header(data), durations.cumsum()
    seconds = Fraction(ends[-1]).limit_denominator(_MICROSECONDS)
    shape = clip_shape(header.upright, len(durations), seconds)
    return Animation(header, np.append(0, ends[:-1]).round(9), shape)


def decode_animation(
    data: bytes, header: Header, wanted: Iterable[int], context: Context
) -> Iterator[tuple[int, NDArray[np.uint8]]]:
    """Each wanted frame with its number, as RGB that is not yet upright."""
    from shardpipe.codecs.picture.pixels import as_rgb

    formats = "GIF", "PNG", "WEBP", "AVIF"
    with unreadable("animation"), Image.open(io.BytesIO(data), formats=formats) as image:
        extra = bool(image.info.get("default_image"))  # a PNG's, for viewers that cannot animate
        for number in sorted(set(wanted)):
            image.seek(number + extra)
            image.load()
            if image.mode.startswith("I"):  # a PNG of deep grey
                image.info["depth"] = Depth.of_bits(16)
            yield number, np.array(as_rgb(image, context))[: header.height, : header.width]
