"""A picture decoded, scaled, turned upright and cropped. Every heavy step releases the GIL.

A `plan_` function does the arithmetic, and returns the call that does the work on the pixels. So a
caller can plan many pictures in a row, which is several times as quick: see `Codec.begin`. The
thread that made a plan must be the one that calls it. Plans are partials rather than closures,
whose many cells would set off the garbage collector.
"""

import math
import threading
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import torch
from PIL import Image

from shardpipe.codecs.base import Context
from shardpipe.codecs.picture.common import Header
from shardpipe.codecs.picture.header import picture_header
from shardpipe.codecs.picture.pixels import Decoded, Decoding, Pixels, shrink_towards
from shardpipe.geometry import Box, Geometry, Size, Slices

MAX_WASTE = 4  # times the target's area that is scaled before cropping
SCRATCH_PIXELS = 1 << 20  # for a larger crop, the time that scratch memory saves does not count

_Step = Callable[[Pixels], Pixels]  # its result may be a view with any strides

# What `interpolate` calls for antialiased bicubic, after a long list of checks under the GIL.
_bicubic: Callable[..., torch.Tensor] = torch._C._nn._upsample_bicubic2d_aa


class _Scratch(threading.local):
    """Memory that the crops of one thread use in turn."""

    def __init__(self) -> None:
        self.before, self.after = np.empty((2, 3 * SCRATCH_PIXELS), np.uint8)


scratch = _Scratch()


def fit_picture(data: bytes, context: Context) -> Pixels:
    """The fitted picture, or with no geometry the whole of it: in `context.out`, if that is set."""
    out, fill = plan_picture(data, context)
    fill()
    return out


def plan_picture(data: bytes, context: Context) -> tuple[Pixels, Callable[[], None]]:
    """The memory that `fit_picture` returns, and the call that fills it."""
    header = picture_header(data)
    geometry = context.geometry_for(header.upright)
    out = np.empty((*geometry.target, 3), np.uint8) if context.out is None else context.out
    if is_kept_as_stored(header, geometry):
        return out, partial(_decode_into, Decoding(data, header, 1, context, out), out)

    decoding = plan_decoding(data, header, [geometry], context)
    fit = plan_fit(header, geometry, decoding.shrink, out)
    return out, partial(_decode_and_fit, decoding, fit, header, geometry, out)


def decode_for(
    data: bytes, header: Header, geometries: Sequence[Geometry], context: Context
) -> Decoded:
    """Decode no more of a picture than some geometries need."""
    return plan_decoding(data, header, geometries, context).run()


def plan_decoding(
    data: bytes, header: Header, geometries: Sequence[Geometry], context: Context
) -> Decoding:
    _, rows = rows_for(header, geometries, 1)
    shrink = shrink_for(header, geometries)
    return Decoding(data, header, shrink, context, rows=rows if rows < header.height else None)


def shrink_for(header: Header, geometries: Sequence[Geometry]) -> int:
    """The most that the decoder may shrink a picture which serves some geometries."""
    shrink = 8
    for geometry in geometries:
        # Its own size, and not the geometry's original: a paired picture may be the larger.
        size = geometry.scaled if geometry.may_shrink else header.upright
        shrink = min(shrink, shrink_towards(header, header.as_stored(size)))
    return shrink


def rows_for(header: Header, geometries: Sequence[Geometry], shrink: int) -> tuple[int, int]:
    """Where the decoded rows that `fit_pixels` reads for some geometries start and stop."""
    start = every = -(-header.height // shrink)
    stop = 0
    for geometry in geometries:
        if not geometry.cuts_first:
            return 0, every
        rows, _ = _whole_pixels(stored_source(geometry, header, shrink))
        start, stop = min(start, rows.start), max(stop, rows.stop)
    return start, min(stop, every)


def fit_pixels(decoded: Decoded, header: Header, geometry: Geometry, out: Pixels) -> None:
    """Write the part of a decoded picture that a geometry picks, and its padding."""
    plan_fit(header, geometry, decoded.shrink, out)(decoded.pixels)


def plan_fit(
    header: Header, geometry: Geometry, shrink: int, out: Pixels
) -> Callable[[Pixels], None]:
    """The same, for the pixels of a picture that will be shrunk by so much."""
    plan = _plan_cut_then_scale if geometry.cuts_first else _plan_scale_then_cut
    return partial(_write_step, plan(header, geometry, shrink), _pad(geometry, out))


def is_kept_as_stored(header: Header, geometry: Geometry) -> bool:
    """Whether a picture is its row already, so that it can be decoded straight into it."""
    size = header.height, header.width
    return geometry.target == size and header.orientation == 1 and geometry.only_scales


def is_scaled_whole(geometry: Geometry) -> bool:
    """Whether all of a picture is scaled before it is cut. Too much of a strip would be wasted."""
    (rows, columns), (height, width) = geometry.scaled, geometry.target
    return not geometry.cuts_first and rows * columns <= MAX_WASTE * height * width


def scale_whole(decoded: Decoded, header: Header, size: Size) -> Pixels:
    """The first half of `fit_pixels` for such a geometry: upright, and in one piece of memory."""
    pixels = _plan_scale_upright(header, size, decoded.shrink)(decoded.pixels)
    if pixels.flags.c_contiguous:
        return pixels
    copy_pixels(pixels, whole := np.empty((*size, 3), np.uint8))
    return whole


def cut_scaled(pixels: Pixels, geometry: Geometry, out: Pixels) -> None:
    """The second half, which alone differs between visits."""
    copy_pixels(pixels[_mirror(geometry)][geometry.cut], _pad(geometry, out))


def _decode_and_fit(
    decoding: Decoding,
    fit: Callable[[Pixels], None],
    header: Header,
    geometry: Geometry,
    out: Pixels,
) -> None:
    decoded = decoding.run()
    if decoded.shrink == decoding.shrink:
        fit(decoded.pixels)
    else:  # a blemished JPEG, which was left to Pillow
        fit_pixels(decoded, header, geometry, out)


def _write_step(step: _Step, destination: Pixels, pixels: Pixels) -> None:
    copy_pixels(step(pixels), destination)


def _decode_into(decoding: Decoding, out: Pixels) -> None:
    pixels, _ = decoding.run()
    if not np.may_share_memory(pixels, out):
        copy_pixels(pixels, out)


def _pad(geometry: Geometry, out: Pixels) -> Pixels:
    """Write the padding, and return the part of `out` that is left for the picture."""
    if not geometry.is_padded:
        return out
    out[0] = geometry.fill
    out[1:] = out[0]  # whole rows at a time: NumPy would fill three bytes at a time
    return out[geometry.paste]


def copy_pixels(pixels: Pixels, out: Pixels) -> None:
    if pixels.strides[1] == 3:
        out[...] = pixels
    else:  # mirrored or turned: NumPy's inner loop would be three bytes long
        for channel in range(3):
            out[..., channel] = pixels[..., channel]


def _mirror(geometry: Geometry) -> Slices:
    return slice(None), slice(None, None, -1 if geometry.flipped else 1)


def _plan_scale_then_cut(header: Header, geometry: Geometry, shrink: int) -> _Step:
    """From the decoded pixels to those of the destination."""
    mirror, scaled = _mirror(geometry), geometry.scaled
    if not is_scaled_whole(geometry) and scaled != header.upright:
        return lambda pixels: _scale_cut_only(header.turn_upright(pixels)[mirror], geometry)
    scale, cut = _plan_scale_upright(header, scaled, shrink), geometry.cut
    return lambda pixels: scale(pixels)[mirror][cut]


def _plan_scale_upright(header: Header, size: Size, shrink: int) -> _Step:
    # The last row and column of a shrunk JPEG are only partly picture.
    extent, stored = (header.height / shrink, header.width / shrink), header.as_stored(size)
    if extent == stored:
        return header.turn_upright
    return lambda pixels: header.turn_upright(_scale(pixels, extent, stored))


def _plan_cut_then_scale(header: Header, geometry: Geometry, shrink: int) -> _Step:
    """The same, with no work spent on what lies outside the source box."""
    _, _, height, width = geometry.destination
    size, mirror = header.as_stored((int(height), int(width))), _mirror(geometry)
    box = stored_source(geometry, header, shrink)
    rows, columns = window = _whole_pixels(box)
    inner = Box(box.top - rows.start, box.left - columns.start, box.height, box.width)
    height, width = rows.stop - rows.start, columns.stop - columns.start
    if inner != (0, 0, height, width) or max(height * width, size[0] * size[1]) > SCRATCH_PIXELS:
        return partial(_cut_then_scale, header, window, inner, size, mirror)
    # The tensors are made now: right after decoding, that would cost several times as much.
    cut = np.ndarray((1, height, width, 3), np.uint8, scratch.before)
    scaled = np.ndarray((1, *size, 3), np.uint8, scratch.after)
    tensors, upright = (as_tensor(cut), as_tensor(scaled)), header.turn_upright(scaled[0])
    return partial(_scale_in_scratch, window, cut, *tensors, size, upright[mirror])


def _cut_then_scale(
    header: Header, window: Slices, box: Box, size: Size, mirror: Slices, pixels: Pixels
) -> Pixels:
    cut = pixels[window]
    scaled = _scale(cut, box[2:], size) if box[:2] == (0, 0) else _scale_box(cut, box, size)
    return header.turn_upright(scaled)[mirror]


def _scale_in_scratch(
    window: Slices,
    cut: Pixels,
    source: torch.Tensor,
    scaled: torch.Tensor,
    size: Size,
    result: Pixels,
    pixels: Pixels,
) -> Pixels:
    """`source` has the memory of `cut`, and `result` is a view of that of `scaled`."""
    cut[...] = pixels[window]
    _bicubic(source, size, False, out=scaled)
    return result


def stored_source(geometry: Geometry, header: Header, shrink: int) -> Box:
    """The source box in the decoded pixels. A paired picture may have another size."""
    if shrink == header.orientation == 1 and header[:2] == geometry.original:
        return geometry.source
    (own_height, own_width), (main_height, main_width) = header.upright, geometry.original
    down, across = own_height / main_height, own_width / main_width
    top, left, height, width = geometry.source
    upright = Box(top * down, left * across, height * down, width * across)
    top, left, height, width = header.stored_box(upright)
    return Box(top / shrink, left / shrink, height / shrink, width / shrink)


def _whole_pixels(box: Box) -> Slices:
    """The rows and columns that a box touches."""
    top, left, height, width = box
    return (
        slice(max(0, math.floor(top)), math.ceil(top + height)),
        slice(max(0, math.floor(left)), math.ceil(left + width)),
    )


def _scale(pixels: Pixels, extent: tuple[float, float], size: Size) -> Pixels:
    """Antialiased bicubic. Torch has a vectorised kernel for uint8 with the channels last."""
    # Torch would make this copy on threads of its own, which then spin on every core.
    pixels = np.ascontiguousarray(pixels)
    # With `[None]`, the new axis would have a stride of 0, which hides that the channels are last.
    source = as_tensor(pixels.reshape(1, *pixels.shape))
    if extent == pixels.shape[:2]:
        scaled = _bicubic(source, size, False, None)
    else:
        factors = [(side + 1e-6) / length for side, length in zip(size, extent, strict=True)]
        scaled = _bicubic(source, None, False, factors)
    result: Pixels = scaled.numpy().transpose(0, 2, 3, 1)[0, : size[0], : size[1]]
    return result


def as_tensor(pixels: Pixels) -> torch.Tensor:
    """NumPy makes the view: one of torch's would give up the GIL, and wait to get it back."""
    return torch.from_numpy(pixels.transpose(0, 3, 1, 2))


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
