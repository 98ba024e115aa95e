"""A clip's frames scaled, made RGB, turned upright and cropped. The heavy steps free the GIL."""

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

_SCALING = Interpolation.BICUBIC | Interpolation.FULL_CHR_H_INT | Interpolation.ACCURATE_RND
_UNTAGGED = 0, 2, 3  # FFmpeg's colour matrices: none, unspecified and reserved


def fit_frames(clip: Clip, numbers: Ints, geometry: Geometry, out: NDArray[np.uint8]) -> None:
    """Write some frames to `out`, which is [frame, height, width, 3]."""
    header, scaler = _converted_as(clip.header, geometry), VideoReformatter()
    for number, frame in decode_frames(clip, numbers.tolist()):
        first, stop = numbers.searchsorted([number, number + 1])
        fit_pixels(Decoded(as_rgb(frame, header, scaler), 1), header, geometry, out[first])
        out[first + 1 : stop] = out[first]


def as_rgb(frame: av.VideoFrame, header: Header, scaler: VideoReformatter) -> Pixels:
    """At the size that `header` states, and not yet upright."""
    matrix = None
    if frame.colorspace in _UNTAGGED and not frame.format.is_rgb:  # as players guess it
        is_hd = max(frame.width, frame.height) >= 1280 or min(frame.width, frame.height) > 576
        matrix = Colorspace.ITU709 if is_hd else Colorspace.ITU601
    height, width = header.height, header.width
    rgb = scaler.reformat(frame, width, height, "rgb24", matrix, interpolation=_SCALING, threads=1)
    plane = rgb.planes[0]
    return np.ndarray((height, width, 3), np.uint8, memoryview(plane), 0, (plane.line_size, 3, 1))


def _converted_as(header: Header, geometry: Geometry) -> Header:
    """Frames are scaled before they are made RGB, unless most of the result would be cut off."""
    (rows, columns), (height, width) = geometry.scaled, geometry.target
    if geometry.cuts_first or rows * columns > MAX_WASTE * height * width:
        return header
    rows, columns = header.as_stored((rows, columns))
    return header._replace(height=rows, width=columns)
