"""A few of the frames that a clip's row gets, from the first to the last."""

from typing import NamedTuple

import numpy as np
import simplejpeg
from numpy.typing import NDArray

from shardpipe.codecs.base import Codec, Context
from shardpipe.geometry import Geometry
from shardpipe.inspection.canvas import shown_size

FRAMES = 4  # in a strip
FRAME_SIDE = 192  # the page shows them smaller


class Frame(NamedTuple):
    jpeg: bytes
    seconds: float


def strip(
    codec: Codec, data: bytes, geometry: Geometry, frames: int | None, seed: int
) -> list[Frame]:
    """Through the stream's own codec, but uncropped, so that the page can show what is cut off."""
    size, flipped = geometry.original, geometry.flipped
    whole = Geometry.whole(size, shown_size(size, FRAME_SIDE), flipped)
    context = Context(whole, flipped, size=size, seed=seed, frames=frames, training=True)
    pixels, extras = codec.decode(data, context)
    times = extras["times"]
    shown = np.unique(np.linspace(0, len(times) - 1, FRAMES).round().astype(int))
    return [Frame(as_jpeg(np.moveaxis(pixels[:, i], 0, -1)), float(times[i])) for i in shown]


def as_jpeg(pixels: NDArray[np.uint8]) -> bytes:
    """From [height, width, 3]."""
    jpeg: bytes = simplejpeg.encode_jpeg(np.ascontiguousarray(pixels), 80, colorsubsampling="420")
    return jpeg
