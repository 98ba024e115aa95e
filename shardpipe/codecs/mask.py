"""Masks: fitted like the main picture, but by nearest neighbour, so that no value is invented."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardpipe.codecs.picture.depth import stored_values
from shardpipe.codecs.picture.fit import upright
from shardpipe.codecs.picture.pixels import load_picture
from shardpipe.decode.values import decode_value
from shardpipe.formats.probe import picture_header
from shardpipe.geometry import Geometry


def fit_mask(kind: str, data: bytes, geometry: Geometry | None) -> NDArray[Any]:
    """[channel, height, width] of the stored values; for a palette, its indices."""
    if kind == "array":
        values = np.asarray(decode_value(kind, data))
        if values.ndim not in (2, 3) or not values.size:
            raise ValueError(f"a mask is [height, width] or has channels last, not {values.shape}")
    else:
        header = picture_header(data)
        with load_picture(data, header) as image:
            values = upright(stored_values(image), header.orientation)
    values = np.atleast_3d(values)
    if geometry:
        rows, columns = map(_nearest, values.shape, *geometry[1:4])
        columns = values.shape[1] - 1 - columns if geometry.flipped else columns
        values = values.take(rows, axis=0).take(columns, axis=1)
    # Types that every torch operation takes.
    dtype = {"b1": np.uint8, "u2": np.int32, "u4": np.int64}.get(values.dtype.str[1:], values.dtype)
    return np.array(values.transpose(2, 0, 1), dtype, order="C")


def _nearest(stored: int, cover: int, target: int, start: int) -> NDArray[np.int64]:
    """The stored pixel under the centre of each pixel of the crop."""
    return (2 * np.arange(start, start + target) + 1) * stored // (2 * cover)
