"""Masks: fitted like the main picture, but by nearest neighbour, so that no value is invented."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardpipe.codecs.base import Codec, Context

_WIDER = {"b1": np.uint8, "u2": np.int32, "u4": np.int64}  # types that every torch operation takes


class MaskOf(Codec):
    """The stored values of another kind, as [channel, height, width]. A palette gives indices."""

    name = "mask"

    def __init__(self, stored_as: Codec) -> None:
        self._stored_as = stored_as

    def decode(self, data: bytes, context: Context) -> NDArray[Any]:
        values = np.atleast_3d(self._stored_as.stored_values(data))
        if context.flipped:
            values = values[:, ::-1]
        if geometry := context.geometry:
            rows, columns = map(_nearest, values.shape, geometry.scaled, geometry.cut)
            values = values.take(rows, axis=0).take(columns, axis=1)
            if geometry.is_padded:
                padded = np.zeros((*geometry.target, values.shape[2]), values.dtype)
                padded[geometry.paste], values = values, padded
        dtype = _WIDER.get(values.dtype.str[1:], values.dtype)
        return np.array(values.transpose(2, 0, 1), dtype, order="C")


def _nearest(stored: int, scaled: int, cut: slice) -> NDArray[np.int64]:
    """The stored pixel under the centre of each pixel of the cut."""
    pixels: NDArray[np.int64] = np.arange(cut.start, cut.stop)
    return (2 * pixels + 1) * stored // (2 * scaled)
