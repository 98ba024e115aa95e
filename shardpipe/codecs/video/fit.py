"""A clip's frames scaled, made RGB, turned upright and cropped. The heavy steps free the GIL."""

from functools import partial
from typing import Any

import av
import numpy as np
from av.video.reformatter import Interpolation, VideoReformatter
from numpy.typing import NDArray
from PIL import Image

from shardpipe.arrays import Ints
from shardpipe.codecs.picture.common import Header
from shardpipe.codecs.picture.fit import fit_pixels, is_scaled_whole
from shardpipe.codecs.picture.pixels import Decoded, Pixels
from shardpipe.codecs.video.clip import Clip
from shardpipe.codecs.video.colour import Tags, colour_tags, map_to_srgb
from shardpipe.codecs.video.frames import decode_frames
from shardpipe.geometry import Box, Colour, Geometry, Size, same_ratio

_ACCURATE_RND = 0x40000  # which PyAV 17 has no name for; without it, colours are a level too dark


def fit_frames(
    clip: Clip,
    numbers: Ints,
    geometry: Geometry,
    out: NDArray[np.uint8],
    matrix: str | None,
    background: Colour,
) -> None:
    """Write some frames to `out`, which is [frame, height, width, 3]."""
    converter, window = _Converter(), _window(clip, geometry)
    for number, frame in decode_frames(clip, numbers.tolist()):
        tags = colour_tags(frame, clip.tags, clip.decoder.name, matrix)
        size = _converted_size(clip, window, frame, tags, geometry)
        pixels = converter.convert(frame, size, tags, background)
        pixels = pixels[Geometry.whole(clip.stored, size)._replace(source=window).source_at(size)]
        header = clip.header._replace(height=pixels.shape[0], width=pixels.shape[1])
        fit_frame(pixels, header, geometry, out, numbers == number)


def fit_frame(
    pixels: Pixels,
    header: Header,
    geometry: Geometry,
    out: NDArray[np.uint8],
    shown: NDArray[np.bool_],
) -> None:
    """Write one frame to each place in `out` at which it is `shown`."""
    first, *others = np.flatnonzero(shown)
    fit_pixels(Decoded(pixels, 1), header, geometry, out[first])
    for other in others:
        out[other] = out[first]


def _window(clip: Clip, geometry: Geometry) -> Box:
    """The part of a frame that is used.

    A manifest from an earlier release may have the size of another track, or one with no crop. Its
    rows keep their buckets, and get the middle of the frame, so that nothing is stretched.
    """
    if same_ratio(clip.header.upright, geometry.original):
        return clip.window
    (top, left, height, width), header = clip.window, clip.header
    rows, columns = header.as_stored(geometry.original)
    wider = (header.width / header.height) / (columns / rows)
    rows, columns = max(1, round(height * min(1, wider))), max(1, round(width / max(1, wider)))
    return Box(top + (height - rows) // 2, left + (width - columns) // 2, rows, columns)


def _converted_size(
    clip: Clip, window: Box, frame: av.VideoFrame, tags: Tags, geometry: Geometry
) -> Size:
    """Frames are scaled before they are made RGB, which is quicker, wherever that does no harm.

    FFmpeg would scale the two fields of an interlaced frame apart, and coarsen their combing. It
    would also blend the colour of transparent pixels into that of their neighbours.
    """
    (height, width), (rows, columns) = clip.stored, clip.header.as_stored(geometry.scaled)
    if frame.interlaced_frame or _has_alpha(frame):
        return height, width
    if is_scaled_whole(geometry) and window[2:] == clip.stored:
        return rows, columns
    # Mapping costs so much that it pays to scale twice, at first to double the size that is needed.
    room = min(window.height / rows, window.width / columns) / 2
    shrink = max(1, room) if tags.needs_mapping else 1
    return round(height / shrink), round(width / shrink)


def _has_alpha(frame: av.VideoFrame) -> bool:
    return frame.format.has_palette or any(part.is_alpha for part in frame.format.components)


class _Converter:
    """Makes frames RGB at some size. They are not yet upright.

    FFmpeg gets there twice as fast by way of separate planes. Each step keeps its own tables, and
    starts no thread, since one would hang a child that is forked later.
    """

    def __init__(self) -> None:
        self._scale = partial(VideoReformatter().reformat, threads=1)
        self._interleave = partial(VideoReformatter().reformat, format="rgb24", threads=1)
        self._with_alpha = partial(VideoReformatter().reformat, format="rgba", threads=1)

    def convert(self, frame: av.VideoFrame, size: Size, tags: Tags, background: Colour) -> Pixels:
        frame.colorspace, frame.color_range = tags.matrix, tags.range
        pixels = self._colours(frame, size, tags)
        if not _has_alpha(frame):
            return pixels
        alpha = _array(self._with_alpha(frame, *size[::-1]), 0, np.uint8, 4)[..., 3]
        below = Image.new("RGB", size[::-1], background)
        below.paste(Image.fromarray(pixels), mask=Image.fromarray(alpha))
        return np.array(below)

    def _colours(self, frame: av.VideoFrame, size: Size, tags: Tags) -> Pixels:
        height, width = size
        # From half the size down, the mean of each pixel's area is close to bicubic, and quicker.
        shrinks = 2 * height <= frame.height and 2 * width <= frame.width
        method = (Interpolation.AREA if shrinks else Interpolation.BICUBIC) | _ACCURATE_RND
        scale = partial(self._scale, frame, width, height, interpolation=method)
        if not tags.needs_mapping:
            return _array(self._interleave(scale(format="gbrp")), 0, np.uint8, 3)
        deep = scale(format="gbrp16le")
        planes = [_array(deep, plane, "<u2", 1)[..., 0] for plane in (2, 0, 1)]
        return map_to_srgb(np.stack(planes), tags)


def _array(frame: av.VideoFrame, number: int, dtype: Any, channels: int) -> NDArray[Any]:
    """One plane as [height, width, channel], with no copy."""
    plane, size = frame.planes[number], np.dtype(dtype).itemsize
    shape, strides = (plane.height, plane.width, channels), (plane.line_size, channels * size, size)
    return np.ndarray(shape, dtype, memoryview(plane), 0, strides)
