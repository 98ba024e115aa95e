"""A picture decoded, scaled, turned upright and cropped. Every heavy step releases the GIL."""

import numpy as np
import torch
from PIL import Image
from torch.nn.functional import interpolate

from shardpipe.codecs.base import Context
from shardpipe.codecs.picture.pixels import Pixels, decode_pixels, upright
from shardpipe.formats.pictures.header import Header, picture_header
from shardpipe.geometry import Geometry, Size

MAX_WASTE = 4  # times the target's area that is scaled before cropping


def fit_picture(data: bytes, context: Context) -> Pixels:
    """The fitted picture, or with no geometry the whole of it: in `context.out`, if that is set."""
    header, (geometry, flipped, background, out) = picture_header(data), context
    size = header.height, header.width
    resized = geometry and (geometry.scaled != size or geometry.is_padded)
    turned = flipped or header.orientation != 1
    if out is not None and out.shape[:2] == size and not (resized or turned):
        pixels, _ = decode_pixels(data, header, size, background, out)
        if not np.may_share_memory(pixels, out):
            _copy(pixels, out)
        return out

    geometry = geometry or Geometry.whole(header.upright, header.upright)._replace(flipped=flipped)
    pixels = _source_box(data, header, geometry, context)
    if out is None:
        out = np.empty((*geometry.target, 3), np.uint8)
    if geometry.is_padded:
        out[...] = background
    _copy(pixels, out[geometry.paste])
    return out


def _copy(pixels: Pixels, out: Pixels) -> None:
    if pixels.strides[1] == 3:
        out[...] = pixels
    else:  # mirrored or turned: NumPy's inner loop would be three bytes long
        for channel in range(3):
            out[..., channel] = pixels[..., channel]


def _source_box(data: bytes, header: Header, geometry: Geometry, context: Context) -> Pixels:
    """The pixels for the destination, perhaps as a view with any strides."""
    scaled, (height, width) = geometry.scaled, geometry.target
    stored = header.as_stored(scaled)
    pixels, shrink = decode_pixels(data, header, stored, context.background)
    columns = -1 if geometry.flipped else 1
    if scaled[0] * scaled[1] > MAX_WASTE * height * width and scaled != header.upright:
        return _scale_cut_only(upright(pixels, header.orientation)[:, ::columns], geometry)
    # The last row and column of a shrunk JPEG are only partly picture.
    extent = header.height / shrink, header.width / shrink
    if extent != stored:
        pixels = _scale(pixels, extent, stored)
    return upright(pixels, header.orientation)[:, ::columns][geometry.cut]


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
