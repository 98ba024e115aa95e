"""A picture decoded, scaled, turned upright and cropped. Every heavy step releases the GIL."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from PIL import Image
from torch.nn.functional import interpolate

from shardpipe.codecs.base import Context
from shardpipe.codecs.picture.common import Header
from shardpipe.codecs.picture.header import picture_header
from shardpipe.codecs.picture.pixels import Decoded, Pixels, decode_pixels
from shardpipe.geometry import Box, Geometry, Size

MAX_WASTE = 4  # times the target's area that is scaled before cropping


def fit_picture(data: bytes, context: Context) -> Pixels:
    """The fitted picture, or with no geometry the whole of it: in `context.out`, if that is set."""
    header, out = picture_header(data), context.out
    size, geometry = (header.height, header.width), context.geometry_for(header.upright)
    resized = geometry.scaled != size or geometry.is_padded
    turned = context.flipped or header.orientation != 1
    if out is not None and out.shape[:2] == size and not (resized or turned):
        pixels, _ = decode_pixels(data, header, size, context, out)
        if not np.may_share_memory(pixels, out):
            _copy(pixels, out)
        return out

    if out is None:
        out = np.empty((*geometry.target, 3), np.uint8)
    fit_pixels(decode_for(data, header, [geometry], context), header, geometry, out)
    return out


def decode_for(
    data: bytes, header: Header, geometries: Sequence[Geometry], context: Context
) -> Decoded:
    """Decode no more of a picture than some geometries need."""
    # Its own size, and not the geometry's original: a paired picture may be the larger.
    sizes = (geometry.scaled if geometry.may_shrink else header.upright for geometry in geometries)
    heights, widths = zip(*sizes, strict=True)
    rows = None
    if all(geometry.cuts_first for geometry in geometries):
        boxes = (_stored_source(geometry, header) for geometry in geometries)
        rows = math.ceil(max(box.top + box.height for box in boxes))
    at_least = header.as_stored((max(heights), max(widths)))
    return decode_pixels(data, header, at_least, context, rows=rows)


def fit_pixels(decoded: Decoded, header: Header, geometry: Geometry, out: Pixels) -> None:
    """Write the part of a decoded picture that a geometry picks, and its padding."""
    source_box = _cut_then_scale if geometry.cuts_first else _scale_then_cut
    _paste(source_box(decoded, header, geometry), geometry, out)


def is_scaled_whole(geometry: Geometry) -> bool:
    """Whether all of a picture is scaled before it is cut. Too much of a strip would be wasted."""
    (rows, columns), (height, width) = geometry.scaled, geometry.target
    return not geometry.cuts_first and rows * columns <= MAX_WASTE * height * width


def scale_whole(decoded: Decoded, header: Header, size: Size) -> Pixels:
    """The first half of `fit_pixels` for such a geometry: upright, and in one piece of memory."""
    pixels = _scale_upright(decoded, header, size)
    if pixels.flags.c_contiguous:
        return pixels
    _copy(pixels, whole := np.empty((*size, 3), np.uint8))
    return whole


def cut_scaled(pixels: Pixels, geometry: Geometry, out: Pixels) -> None:
    """The second half, which alone differs between visits."""
    _paste(_cut(pixels, geometry), geometry, out)


def _paste(pixels: Pixels, geometry: Geometry, out: Pixels) -> None:
    if geometry.is_padded:
        out[0] = geometry.fill
        out[1:] = out[0]  # whole rows at a time: NumPy would fill three bytes at a time
    _copy(pixels, out[geometry.paste])


def _copy(pixels: Pixels, out: Pixels) -> None:
    if pixels.strides[1] == 3:
        out[...] = pixels
    else:  # mirrored or turned: NumPy's inner loop would be three bytes long
        for channel in range(3):
            out[..., channel] = pixels[..., channel]


def _scale_then_cut(decoded: Decoded, header: Header, geometry: Geometry) -> Pixels:
    """The pixels for the destination, perhaps as a view with any strides."""
    if is_scaled_whole(geometry) or geometry.scaled == header.upright:
        return _cut(_scale_upright(decoded, header, geometry.scaled), geometry)
    pixels = header.turn_upright(decoded.pixels)
    return _scale_cut_only(pixels[:, :: -1 if geometry.flipped else 1], geometry)


def _scale_upright(decoded: Decoded, header: Header, size: Size) -> Pixels:
    pixels, shrink = decoded
    # The last row and column of a shrunk JPEG are only partly picture.
    extent, stored = (header.height / shrink, header.width / shrink), header.as_stored(size)
    if extent != stored:
        pixels = _scale(pixels, extent, stored)
    return header.turn_upright(pixels)


def _cut(scaled: Pixels, geometry: Geometry) -> Pixels:
    return scaled[:, :: -1 if geometry.flipped else 1][geometry.cut]


def _cut_then_scale(decoded: Decoded, header: Header, geometry: Geometry) -> Pixels:
    """The same, with no work spent on what lies outside the source box."""
    (pixels, shrink), (rows, columns) = decoded, geometry.paste
    size = header.as_stored((rows.stop - rows.start, columns.stop - columns.start))
    top, left, height, width = (length / shrink for length in _stored_source(geometry, header))
    first_row, first_column = max(0, math.floor(top)), max(0, math.floor(left))
    pixels = pixels[first_row : math.ceil(top + height), first_column : math.ceil(left + width)]
    if (top, left) == (first_row, first_column):
        pixels = _scale(pixels, (height, width), size)
    else:
        pixels = _scale_box(pixels, Box(top - first_row, left - first_column, height, width), size)
    return header.turn_upright(pixels)[:, :: -1 if geometry.flipped else 1]


def _stored_source(geometry: Geometry, header: Header) -> Box:
    """The source box in a picture as it is stored, which as a paired one may have another size."""
    down, across = (own / main for own, main in zip(header.upright, geometry.original, strict=True))
    top, left, height, width = geometry.source
    return header.stored_box(Box(top * down, left * across, height * down, width * across))


def _scale(pixels: Pixels, extent: tuple[float, float], size: Size) -> Pixels:
    """Antialiased bicubic. Torch has a vectorised kernel for uint8 with the channels last."""
    source = torch.from_numpy(pixels)[None].permute(0, 3, 1, 2)
    if extent == pixels.shape[:2]:
        scaled = interpolate(source, size, mode="bicubic", antialias=True)
    else:
        factors = [(side + 1e-6) / length for side, length in zip(size, extent, strict=True)]
        scaled = interpolate(
            source, None, factors, mode="bicubic", antialias=True, recompute_scale_factor=False
        )
    result: Pixels = scaled.numpy()[0].transpose(1, 2, 0)
    return result[: size[0], : size[1]]


def _scale_cut_only(pixels: Pixels, geometry: Geometry) -> Pixels:
    """For a strip such as 1 x 10,000, which would take gigabytes if all of it were scaled."""
    (h, w), (height, width), (rows, columns) = pixels.shape[:2], geometry.scaled, geometry.cut
    box = (
        columns.start * w / width,
        rows.start * h / height,
        columns.stop * w / width,
        rows.stop * h / height,
    )
    size = columns.stop - columns.start, rows.stop - rows.start
    return np.array(Image.fromarray(pixels).resize(size, Image.Resampling.BICUBIC, box))


def _scale_box(pixels: Pixels, box: Box, size: Size) -> Pixels:
    """Pillow is slower than torch, but takes a box that starts within a pixel."""
    (h, w), top, left = pixels.shape[:2], max(0, box.top), max(0, box.left)
    corners = left, top, min(w, left + box.width), min(h, top + box.height)
    return np.array(Image.fromarray(pixels).resize(size[::-1], Image.Resampling.BICUBIC, corners))
