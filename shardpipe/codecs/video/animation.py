"""An animated GIF, PNG, WebP or AVIF as a clip. Pillow decodes it, as it does an image."""

import io
import struct
from collections.abc import Iterable, Iterator
from contextlib import suppress
from fractions import Fraction
from itertools import islice
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from shardpipe.codecs.base import Context, Shape, as_value_error
from shardpipe.codecs.picture.common import Depth, Header
from shardpipe.codecs.picture.header import gif_durations, picture_header, webp_durations
from shardpipe.codecs.picture.png import png_durations
from shardpipe.codecs.video.containers import avif_durations
from shardpipe.codecs.video.timing import MAX_FRAMES, Floats, clip_shape

_USUAL_SECONDS = Fraction(1, 10)  # what browsers give a frame whose time is left out
_MICROSECONDS = 1_000_000


class Animation(NamedTuple):
    """What its structure tells, with no decoding."""

    header: Header
    times: Floats  # [frame]: in seconds from the first
    shape: Shape


def open_animation(data: bytes) -> Animation | None:
    """None for a still picture, and for all that is no picture."""
    durations = np.fromiter(islice(_frame_durations(data), MAX_FRAMES + 1), np.float64)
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
    with as_value_error("animation"), Image.open(io.BytesIO(data), formats=formats) as image:
        extra = bool(image.info.get("default_image"))  # a PNG's, for viewers that cannot animate
        for number in sorted(set(wanted)):
            image.seek(number + extra)
            image.load()
            if image.mode.startswith("I"):  # a PNG of deep grey
                image.info["depth"] = Depth.of_bits(16)
            yield number, np.array(as_rgb(image, context))[: header.height, : header.width]


def _frame_durations(data: bytes) -> Iterator[Fraction]:
    """In seconds, from the file's structure, since Pillow would decode every frame to tell.

    An image that is no animation gives one, or none. A frame that is cut short counts, so that the
    damage shows when it is decoded.
    """
    if data.startswith(b"GIF8"):
        durations = gif_durations(data)
    elif data.startswith(b"\x89PNG"):
        durations = png_durations(data)
    elif data.startswith(b"WEBPVP8X", 8):
        durations = webp_durations(data)
    elif data.startswith(b"ftypavis", 4):
        durations = avif_durations(data)
    else:
        return
    with suppress(IndexError, struct.error):  # the end of the bytes
        yield from (duration or _USUAL_SECONDS for duration in durations)
