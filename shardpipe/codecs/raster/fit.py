"""An array of `[channel, ..., height, width]` cut, resampled and mirrored, in its own type."""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardpipe.codecs.base import Shape
from shardpipe.codecs.mask import nearest_pixels
from shardpipe.codecs.raster.ranged import Values, cut, load
from shardpipe.geometry import Geometry, Slices

Taps = tuple[NDArray[np.int64], NDArray[np.float64] | None]  # each [tap, pixel]: indices, weights


class Fit(NamedTuple):
    """How an array of some size meets a geometry."""

    window: Slices  # the stored rows and columns that are needed
    taps: dict[int, Taps]  # into the window, for each axis that is resampled
    scales: tuple[float, ...]  # down and across

    @classmethod
    def plan(cls, shape: Shape, geometry: Geometry, nearest: bool) -> "Fit":
        stored = shape[-2], shape[-1]
        size = geometry.original if geometry.cuts_first else geometry.scaled
        picks = nearest_pixels(stored, geometry)
        window, taps, scales = [], {}, []
        each = zip((-2, -1), stored, size, geometry.source_at(size), picks, strict=True)
        for axis, own, side, part, picked in each:
            span = part.start * own / side, part.stop * own / side
            scales.append(len(picked) / (span[1] - span[0]))
            indices, weights = picked[None], None
            is_resized = own != side or len(picked) != part.stop - part.start
            if is_resized and not nearest:
                bounds = span if geometry.cuts_first else (0, own)
                indices, weights = _bilinear_taps(span, len(picked), bounds)
                indices = own - 1 - indices if geometry.flipped and axis == -1 else indices
            first = int(indices.min())
            window.append(slice(first, int(indices.max()) + 1))
            if is_resized:
                taps[axis] = indices - first, weights
        return cls((window[0], window[1]), taps, tuple(scales))


def fit_array(
    stored: Values, geometry: Geometry, nearest: bool, vectors: bool, out: NDArray[Any]
) -> None:
    """Write the source box to its destination in `out`. The array may have any size."""
    window, taps, (down, across) = Fit.plan(stored.shape, geometry, nearest)
    values = load(cut(stored, window))
    for axis, own in taps.items():
        values = _resample(values, axis, own)
    if geometry.flipped:
        values, across = values if -1 in taps else values[..., ::-1], -across
    store(scale_vectors(values, across, down) if vectors else values, out[(..., *geometry.paste)])


def scale_vectors(values: NDArray[Any], across: float, down: float) -> NDArray[Any]:
    """Channel 0 is x, and channel 1 is y. A third, such as a flag, is left as it is."""
    if across == down == 1:
        return values
    factors = np.array([across, down, 1][: len(values)], _working_type(values.dtype))
    return np.asarray(values * factors.reshape(-1, *[1] * (values.ndim - 1)))


def store(values: NDArray[Any], out: NDArray[Any]) -> None:
    """Whole numbers that were worked on as floats are rounded, and kept within their type."""
    if values.dtype.kind == "f" and out.dtype.kind in "biu":
        values = np.rint(values)
        if out.dtype.kind != "b":
            limits = np.iinfo(out.dtype)
            # The greatest int64 is no float, and would be rounded up.
            values = values.clip(limits.min, min(limits.max, np.nextafter(limits.max + 1.0, 0)))
    np.copyto(out, values, casting="unsafe")


def _bilinear_taps(span: tuple[float, float], count: int, bounds: tuple[float, float]) -> Taps:
    """A triangle filter that widens as it shrinks, as Pillow's and torch's antialiased one does.

    `count` pixels cover the `span` of an axis, and take nothing from beyond `bounds`.
    """
    step = (span[1] - span[0]) / count
    reach = max(step, 1.0)
    centres = span[0] + (np.arange(count) + 0.5) * step
    first = np.floor(centres - reach + 0.5).astype(np.int64)
    indices = first + np.arange(math.ceil(2 * reach))[:, None]
    weights = (1 - np.abs(indices + 0.5 - centres) / reach).clip(min=0)
    weights[(indices < math.floor(bounds[0])) | (indices >= math.ceil(bounds[1]))] = 0
    # A tap with no weight must not bring in a NaN from further away.
    indices = np.where(weights > 0, indices, centres.astype(np.int64))
    return indices, weights / weights.sum(axis=0)


def _resample(values: NDArray[Any], axis: int, taps: Taps) -> NDArray[Any]:
    indices, weights = taps
    if weights is None:
        return np.asarray(values.take(indices[0], axis))
    dtype = _working_type(values.dtype)
    values = np.ascontiguousarray(values)  # or `take` would make that copy for each tap
    factors = weights.astype(dtype)[..., None] if axis == -2 else weights.astype(dtype)
    with np.errstate(invalid="ignore"):  # from an infinite value
        total: NDArray[Any] = values.take(indices[0], axis) * factors[0]
        for own, factor in zip(indices[1:], factors[1:], strict=True):
            total += values.take(own, axis) * factor
    return total


def _working_type(dtype: np.dtype[Any]) -> np.dtype[Any]:
    return np.promote_types(dtype, np.float32)
