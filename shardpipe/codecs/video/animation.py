"""An animated GIF, PNG, WebP or AVIF as a clip. Pillow decodes it, as it does a picture."""

import io
from collections.abc import Iterable, Iterator
from fractions import Fraction
from itertools import islice
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from shardpipe.codecs.base import Context, Shape, unreadable
from shardpipe.codecs.video.timing import MAX_FRAMES, Floats, clip_shape
from shardpipe.formats.pictures.common import Depth
from shardpipe.formats.pictures.header import Header, picture_header
from shardpipe.formats.videos.animation import frame_durations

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
