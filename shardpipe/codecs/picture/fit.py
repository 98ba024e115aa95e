"""A picture decoded, scaled, turned upright and cropped. Every heavy step releases the GIL."""

import numpy as np
import torch
from PIL import Image
from torch.nn.functional import interpolate

from shardpipe.codecs.picture.pixels import Colour, Pixels, decode_pixels
from shardpipe.formats.probe import Header, picture_header
from shardpipe.geometry import Geometry
from shardpipe.schedule.job import Size

MAX_WASTE = 4  # times the target's area that is scaled before cropping


def fit_picture(
    data: bytes, geometry: Geometry | None, background: Colour, place: Pixels | None = None
) -> Pixels:
    """The fitted picture, or with no geometry the whole of it: in `place`, if one is given."""
    header = picture_header(data)
    size = header.height, header.width
    as_stored = not geometry or (geometry.target == size and not geometry.flipped)
    if place is not None and as_stored and header.orientation == 1 and place.shape[:2] == size:
        pixels, _ = decode_pixels(data, header, size, background, place)
        return place if np.may_share_memory(pixels, place) else copied(pixels, place)
    return copied(_fitted(data, header, geometry, background), place)


def copied(pixels: Pixels, place: Pixels | None) -> Pixels:
    """A view made contiguous."""
    if place is None:
        place = np.empty(pixels.shape, np.uint8)
    if pixels.strides[1] == 3:
        place[...] = pixels
    else:  # mirrored or turned: NumPy's inner loop would be three bytes long
        for channel in range(3):
            place[..., channel] = pixels[..., channel]
    return place


def _fitted(data: bytes, header: Header, geometry: Geometry | None, background: Colour) -> Pixels:
    cover = geometry.cover if geometry else header.upright
    stored_cover = (cover[1], cover[0]) if header.orientation > 4 else cover
    pixels, shrink = decode_pixels(data, header, stored_cover, background)
    if geometry is None:
        return upright(pixels, header.orientation)

    (top, left), (height, width) = geometry.top_left, geometry.target
    columns = -1 if geometry.flipped else 1
    if cover[0] * cover[1] > MAX_WASTE * height * width and cover != header.upright:
        return _scale_crop_only(upright(pixels, header.orientation)[:, ::columns], geometry)
    # The last row and column of a shrunk JPEG are only partly picture.
    extent = header.height / shrink, header.width / shrink
    if extent != stored_cover:
        pixels = _scale(pixels, extent, stored_cover)
    return upright(pixels, header.orientation)[:, ::columns][
        top : top + height, left : left + width
    ]


def upright(pixels: Pixels, orientation: int) -> Pixels:
    """Undo an EXIF orientation, as a view."""
    if orientation > 4:
        pixels = pixels.swapaxes(0, 1)
    rows = -1 if orientation in (3, 4, 7, 8) else 1
    columns = -1 if orientation in (2, 3, 6, 7) else 1
    return pixels[::rows, ::columns]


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


def _scale_crop_only(pixels: Pixels, geometry: Geometry) -> Pixels:
    """For a strip such as 1 x 10,000, whose cover would take gigabytes."""
    (top, left), (height, width) = geometry.top_left, geometry.target
    (h, w), (rows, columns) = pixels.shape[:2], geometry.cover
    box = (
        left * w / columns,
        top * h / rows,
        (left + width) * w / columns,
        (top + height) * h / rows,
    )
    return np.array(Image.fromarray(pixels).resize((width, height), Image.Resampling.BICUBIC, box))
