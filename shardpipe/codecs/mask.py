"""Masks: fitted like the main picture, but by nearest neighbour, so that no value is invented."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardpipe.codecs.base import Codec, Context
from shardpipe.geometry import Geometry

_WIDER = {"b1": np.uint8, "u2": np.int32, "u4": np.int64}  # types that every torch operation takes


class MaskOf(Codec):
    """The stored values of another kind, as [channel, height, width]. A palette gives indices."""

    name = "mask"

    def __init__(self, stored_as: Codec, fill: float = 0) -> None:
        self._stored_as, self._fill = stored_as, fill

    def decode(self, data: bytes, context: Context) -> NDArray[Any]:
        values = np.atleast_3d(self._stored_as.stored_values(data))
        dtype = _holding(np.dtype(_WIDER.get(values.dtype.str[1:], values.dtype)), self._fill)
        if context.flipped:
            values = values[:, ::-1]
        if geometry := context.geometry:
            values = _source_box(values, geometry)
            if geometry.is_padded:
                padded = np.full((*geometry.target, values.shape[2]), self._fill, dtype)
                padded[geometry.paste], values = values, padded
        return np.array(values.transpose(2, 0, 1), dtype, order="C")

    def decode_only(self, data: bytes, context: Context) -> None:
        self._stored_as.stored_values(data)

    def collate(self, values: list[Any]) -> Any:
        return self._stored_as.collate(values)


def _holding(dtype: np.dtype[Any], fill: float) -> np.dtype[Any]:
    """The type, or a wider one if the fill needs it. That holds whether a row is padded or not."""
    if dtype.kind not in "iu":
        return dtype
    if not float(fill).is_integer():
        return np.promote_types(dtype, np.float32)
    choices = dtype, *(np.promote_types(dtype, wide) for wide in (np.int16, np.int32, np.int64))
    return next(d for d in choices if d.kind == "f" or np.iinfo(d).min <= fill <= np.iinfo(d).max)


def _source_box(values: NDArray[Any], geometry: Geometry) -> NDArray[Any]:
    """`values` are flipped already, and may have any size."""
    size = geometry.original if geometry.cuts_first else geometry.scaled
    counts = geometry.destination[2:]
    rows, columns = map(_nearest, values.shape, size, geometry.source_at(size), counts)
    return values.take(rows, axis=0).take(columns, axis=1)


def _nearest(stored: int, side: int, cut: slice, count: float) -> NDArray[np.int64]:
    """The stored pixel under the centre of each of `count` pixels that span a cut of `side`."""
    halves = 2 * int(count)  # in whole numbers throughout, so that all machines agree
    centres = np.arange(1, halves, 2) * (cut.stop - cut.start) + cut.start * halves
    return np.asarray(centres * stored // (halves * side))
