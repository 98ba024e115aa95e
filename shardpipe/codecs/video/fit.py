"""A clip's frames scaled, made RGB, turned upright and cropped. The heavy steps free the GIL."""

from functools import partial

import av
import numpy as np
from av.video.reformatter import Interpolation, VideoReformatter
from numpy.typing import NDArray

from shardpipe.codecs.picture.fit import MAX_WASTE, fit_pixels
from shardpipe.codecs.picture.pixels import Decoded, Pixels
from shardpipe.codecs.video.clip import Clip
from shardpipe.codecs.video.colour import colour_matrix
from shardpipe.codecs.video.frames import decode_frames
from shardpipe.codecs.video.timing import Ints
from shardpipe.formats.pictures.header import Header
from shardpipe.geometry import Geometry

_ACCURATE_RND = 0x40000  # which PyAV 17 has no name for; without it, colours are a level too dark


def fit_frames(clip: Clip, numbers: Ints, geometry: Geometry, out: NDArray[np.uint8]) -> None:
    """Write some frames to `out`, which is [frame, height, width, 3]."""
    scaling, whole = _Converter(_converted_as(clip.header, geometry)), _Converter(clip.header)
    for number, frame in decode_frames(clip, numbers.tolist()):
        first, stop = numbers.searchsorted([number, number + 1])
        # FFmpeg would scale the two fields of an interlaced frame apart, and coarsen their combing.
        as_rgb = whole if frame.interlaced_frame else scaling
        fit_pixels(Decoded(as_rgb(frame), 1), as_rgb.header, geometry, out[first])
        out[first + 1 : stop] = out[first]


class _Converter:
    """Makes frames RGB at the size that a header states. They are not yet upright.

    FFmpeg gets there twice as fast by way of separate planes. Each step keeps its own tables, and
    starts no thread, since one would hang a child that is forked later.
    """

    def __init__(self, header: Header) -> None:
        self.header = header
        self._scale = partial(VideoReformatter().reformat, format="gbrp", threads=1)
        self._interleave = partial(VideoReformatter().reformat, format="rgb24", threads=1)

    def __call__(self, frame: av.VideoFrame) -> Pixels:
        height, width = self.header.height, self.header.width
        frame.colorspace = colour_matrix(frame)
        # From half the size down, the mean of each pixel's area is close to bicubic, and quicker.
        shrinks = 2 * height <= frame.height and 2 * width <= frame.width
        method = (Interpolation.AREA if shrinks else Interpolation.BICUBIC) | _ACCURATE_RND
        (rgb,) = self._interleave(self._scale(frame, width, height, interpolation=method)).planes
        return np.ndarray((height, width, 3), np.uint8, memoryview(rgb), 0, (rgb.line_size, 3, 1))


def _converted_as(header: Header, geometry: Geometry) -> Header:
    """Frames are scaled before they are made RGB, unless most of the result would be cut off."""
    (rows, columns), (height, width) = geometry.scaled, geometry.target
    if geometry.cuts_first or rows * columns > MAX_WASTE * height * width:
        return header
    rows, columns = header.as_stored((rows, columns))
    return header._replace(height=rows, width=columns)
