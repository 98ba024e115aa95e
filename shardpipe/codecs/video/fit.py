"""A clip's frames scaled, made RGB, turned upright and cropped. The heavy steps free the GIL."""

from functools import partial

import av
import numpy as np
from av.video.reformatter import Colorspace, Interpolation, VideoReformatter
from numpy.typing import NDArray

from shardpipe.codecs.picture.fit import MAX_WASTE, fit_pixels
from shardpipe.codecs.picture.pixels import Decoded, Pixels
from shardpipe.codecs.video.clip import Clip
from shardpipe.codecs.video.frames import decode_frames
from shardpipe.codecs.video.timing import Ints
from shardpipe.formats.pictures.header import Header
from shardpipe.geometry import Geometry

_ACCURATE_RND = 0x40000  # which PyAV 17 has no name for; without it, colours are a level too dark
_SCALING = Interpolation.BICUBIC | _ACCURATE_RND
_UNTAGGED = 0, 2, 3  # FFmpeg's colour matrices: none, unspecified and reserved


def fit_frames(clip: Clip, numbers: Ints, geometry: Geometry, out: NDArray[np.uint8]) -> None:
    """Write some frames to `out`, which is [frame, height, width, 3]."""
    header = _converted_as(clip.header, geometry)
    as_rgb = _Converter(header)
    for number, frame in decode_frames(clip, numbers.tolist()):
        first, stop = numbers.searchsorted([number, number + 1])
        fit_pixels(Decoded(as_rgb(frame), 1), header, geometry, out[first])
        out[first + 1 : stop] = out[first]


class _Converter:
    """Makes frames RGB at the size that a header states. They are not yet upright.

    FFmpeg gets there twice as fast by way of separate planes. Each step keeps its own tables, and
    starts no thread, since one would hang a child that is forked later.
    """

    def __init__(self, header: Header) -> None:
        self._height, self._width = header.height, header.width
        self._scale = partial(VideoReformatter().reformat, interpolation=_SCALING, threads=1)
        self._interleave = partial(VideoReformatter().reformat, format="rgb24", threads=1)

    def __call__(self, frame: av.VideoFrame) -> Pixels:
        planes = self._scale(frame, self._width, self._height, "gbrp", _guessed_matrix(frame))
        (rgb,) = self._interleave(planes).planes
        shape, strides = (self._height, self._width, 3), (rgb.line_size, 3, 1)
        return np.ndarray(shape, np.uint8, memoryview(rgb), strides=strides)


def _guessed_matrix(frame: av.VideoFrame) -> Colorspace | None:
    """What players take for a frame that names none. FFmpeg would always take BT.601."""
    if frame.colorspace not in _UNTAGGED or frame.format.is_rgb:
        return None
    is_hd = max(frame.width, frame.height) >= 1280 or min(frame.width, frame.height) > 576
    return Colorspace.ITU709 if is_hd else Colorspace.ITU601


def _converted_as(header: Header, geometry: Geometry) -> Header:
    """Frames are scaled before they are made RGB, unless most of the result would be cut off."""
    (rows, columns), (height, width) = geometry.scaled, geometry.target
    if geometry.cuts_first or rows * columns > MAX_WASTE * height * width:
        return header
    rows, columns = header.as_stored((rows, columns))
    return header._replace(height=rows, width=columns)
