"""Many images cropped, flipped, turned upright and resized at once, by two matrix products.

Each output pixel is a weighted sum along one axis, and then along the other. So an image needs a
matrix for each axis, and all that differs between images is in those. The weights are those of the
CPU's antialiased bicubic. Images are padded to one size, and the padding gets no weight.
"""

import math
from typing import NamedTuple

import torch

from shardpipe.codecs.picture.common import Header
from shardpipe.geometry import Box, Geometry, Size

MIN_SIDE = 64  # of a padded image
MAX_SQUARE = 1024  # up to this side, an image is padded to a square
_REACH = 2  # of the bicubic filter to each side, in pixels of the smaller image


class AxisMap(NamedTuple):
    """How one axis of a stored image becomes an axis of the output."""

    origin: float  # where in the image the output's edge lies
    step: float  # of the image for each output pixel; negative if the axis is reversed
    low: int  # the pixels of the image that the filter may read
    high: int
    begin: int  # the output pixels that are not padding
    end: int


def find_windows(header: Header, geometry: Geometry) -> tuple[AxisMap, AxisMap]:
    """For the rows of an image as it is stored, and for its columns."""
    if geometry.cuts_first:
        whole, (top, left, height, width) = geometry.original, geometry.source
    else:
        whole = geometry.scaled
        rows, columns = geometry._replace(flipped=False).source_at(whole)
        top, left = rows.start, columns.start
        height, width = rows.stop - top, columns.stop - left
    if geometry.flipped:
        left, width = left + width, -width
    # A paired image may have another size than the one that the geometry is of.
    down, across = header.upright[0] / whole[0], header.upright[1] / whole[1]
    first = header.stored_box(Box(top * down, left * across, 0, 0))
    last = header.stored_box(Box((top + height) * down, (left + width) * across, 0, 0))
    outputs = geometry.paste[:: -1 if is_turned(header) else 1]

    def window(axis: int) -> AxisMap:
        start, stop, out = first[axis], last[axis], outputs[axis]
        step, low, high = (stop - start) / (out.stop - out.start), 0, header[axis]
        if geometry.cuts_first:
            low = max(low, math.floor(min(start, stop)))
            high = min(high, math.ceil(max(start, stop)))
        return AxisMap(start - step * out.start, step, low, high, out.start, out.stop)

    return window(0), window(1)


def is_turned(header: Header) -> bool:
    """Whether the stored rows are the upright columns."""
    return header.as_stored((0, 1)) != (0, 1)


def padded_size(header: Header) -> Size:
    """Powers of two, so that a batch has few sizes, each of which costs some dozens of kernels."""
    height, width = (1 << (max(side, MIN_SIDE) - 1).bit_length() for side in header[:2])
    side = max(height, width)
    return (side, side) if side <= MAX_SQUARE else (height, width)


def count_taps(windows: tuple[AxisMap, AxisMap]) -> int:
    """The most pixels along an axis that one output pixel is made of."""
    return math.ceil(2 * _REACH * max(1, abs(windows[0].step), abs(windows[1].step))) + 1


def working_bytes(padded: Size, size: Size, taps: int) -> int:
    """At most what `resize` and its caller allocate for one image."""
    (height, width), (rows, columns) = padded, size
    pixels = 3 * (height * width + rows * width + rows * columns)
    matrices = rows * height + columns * width
    return 5 * pixels + 4 * matrices + 48 * taps * (rows + columns)  # bytes, and float32


def float_type(device: torch.device) -> torch.dtype:
    """Half precision is good to a fraction of a level, and does not depend on the TF32 switch."""
    return torch.float16 if device.type == "cuda" else torch.float32


def resize(images: torch.Tensor, windows: torch.Tensor, size: Size, taps: int) -> torch.Tensor:
    """From `uint8[N, H, W, 3]` to `uint8[N, *size, 3]`. `windows` is `float32[N, 2, Window]`."""
    (count, height, width, _), (rows, columns) = images.shape, size
    dtype = float_type(images.device)
    down = _weights(windows[:, 0], height, rows, taps, dtype)
    across = _weights(windows[:, 1], width, columns, taps, dtype)
    # The first product is taken transposed, which puts the columns first for the second.
    half = torch.bmm(images.to(dtype).view(count, height, width * 3).mT, down.mT)
    whole = torch.bmm(across, half.clamp_(0, 255).view(count, width, 3 * rows))
    whole = whole.clamp_(0, 255).round_().view(count, columns, 3, rows).permute(0, 3, 1, 2)
    return whole.to(torch.uint8, memory_format=torch.contiguous_format)


def fill_padding(images: torch.Tensor, windows: torch.Tensor, fill: torch.Tensor) -> torch.Tensor:
    """What `resize` gave, with the colours `uint8[N, 3]` outside the windows."""

    def inside(axis: int) -> torch.Tensor:
        *_, begin, end = windows[:, axis, :, None].unbind(1)
        places = torch.arange(images.shape[1 + axis], device=images.device)
        return (begin <= places) & (places < end)

    is_image = inside(0)[:, :, None, None] & inside(1)[:, None, :, None]
    return torch.where(is_image, images, fill[:, None, None])


def _weights(
    windows: torch.Tensor, length: int, outputs: int, taps: int, dtype: torch.dtype
) -> torch.Tensor:
    """[N, outputs, length]. Only the few weights of a row that may not be 0 are worked out."""
    origin, step, low, high, _, _ = windows[:, :, None, None].unbind(1)
    taps, scale = min(taps, length), step.abs().clamp_(min=1)
    counting = torch.arange(max(outputs, taps), dtype=torch.float32, device=windows.device)
    centres = torch.addcmul(origin - 0.5, step, counting[:outputs, None] + 0.5)
    places = (centres - _REACH * scale).ceil_().clamp_(0, length - taps) + counting[:taps]
    x = (places - centres).abs_().div_(scale).clamp_(max=_REACH)
    weights = torch.where(x < 1, (1.5 * x - 2.5) * x * x + 1, -0.5 * (x - 1) * (x - 2) ** 2)
    weights *= (low <= places) & (places < high)
    weights /= weights.sum(2, keepdim=True).clamp_(min=0.1)  # it is less only in the padding
    matrices = torch.zeros(len(windows), outputs, length, dtype=dtype, device=windows.device)
    return matrices.scatter_(2, places.long(), weights.to(dtype))
