"""Masks: fitted like the main picture, but by nearest neighbour, so that no value is invented."""

from collections.abc import Sequence
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from shardpipe.codecs.base import Codec, Context, Shape
from shardpipe.errors import ShardpipeError
from shardpipe.geometry import Geometry, Size, same_ratio

Channels = Literal["first", "last"]

_WIDER = {"b1": np.uint8, "u2": np.int32, "u4": np.int64}  # types that every torch operation takes


class MaskOf(Codec):
    """The stored values of another kind, as [channel, height, width]. A palette gives indices."""

    name = "mask"
    joins_tiles = True

    def __init__(
        self, stored_as: Codec, fill: float | None = 0, channels: Channels = "last"
    ) -> None:
        self._stored_as, self._fill, self._channels = stored_as, fill, channels

    def decode(self, data: bytes, context: Context) -> NDArray[Any]:
        values = self.decode_unplaced(data, context)
        if context.geometry:
            return self.join_tiles([(values, context.geometry)], None)
        values = values[:, ::-1] if context.flipped else values
        return np.array(values.transpose(2, 0, 1), self._type_for(values), order="C")

    def decode_unplaced(self, data: bytes, context: Context) -> NDArray[Any]:
        """As [height, width, channel]."""
        values = self._channels_last(self._stored_as.stored_values(data), context.size)
        if context.geometry_for(values.shape[:2]).is_padded and self._fill is None:
            # Under the crop of precomputed values, which is unknown at the start.
            raise ValueError("its padding needs a value: pass Mask(..., fill=255)")
        return values

    def join_tiles(
        self, tiles: Sequence[tuple[Any, Geometry]], out: NDArray[np.uint8] | None
    ) -> NDArray[Any]:
        if len(channels := {values.shape[2] for values, _ in tiles}) > 1:
            raise ShardpipeError(
                f"Masks of {min(channels)} and of {max(channels)} channels cannot be tiles of one "
                "row. Store them all with the same channels."
            )
        dtype = np.result_type(*(self._type_for(values) for values, _ in tiles))
        joined = np.empty((*channels, *tiles[0][1].target), dtype)
        if tiles[0][1].is_padded:
            joined.fill(self._fill or 0)
        for values, geometry in tiles:
            rows, columns = nearest_pixels(values.shape[:2], geometry)
            taken = values.take(rows, axis=0).take(columns, axis=1)
            joined.transpose(1, 2, 0)[geometry.paste] = taken
        return joined

    def decode_only(self, data: bytes, context: Context) -> None:
        self._stored_as.stored_values(data)

    def collate(self, values: list[Any]) -> Any:
        return self._stored_as.collate(values)

    def _type_for(self, values: NDArray[Any]) -> np.dtype[Any]:
        return _widen_for(np.dtype(_WIDER.get(values.dtype.str[1:], values.dtype)), self._fill or 0)

    def _channels_last(self, values: NDArray[Any], main: Size | None) -> NDArray[Any]:
        if values.ndim not in (2, 3) or values.dtype.kind not in "biufc":
            raise ValueError(
                f"a mask is numbers with 2 or 3 axes, not {values.dtype} of shape {values.shape}"
            )
        if not self._stored_as.spatial and values.ndim == 3:
            if main and (cause := explain_wrong_channels(values.shape, self._channels, main)):
                raise ValueError(cause)
            values = np.moveaxis(values, 0, -1) if self._channels == "first" else values
        if 0 in values.shape[:2]:
            raise ValueError(f"a mask of {values.shape[1]}x{values.shape[0]} has no pixels")
        return np.atleast_3d(values)


def mask_size(shape: Shape, channels: Channels) -> Shape:
    """The height and width among the axes of an array."""
    return shape[-2:] if channels == "first" else shape[:2]


def explain_wrong_channels(shape: Shape, channels: Channels, main: Size) -> str | None:
    """Says so if an array fits the main picture only with its channels at the other end."""
    other: Channels = "first" if channels == "last" else "last"
    if same_ratio(mask_size(shape, channels), main) or not same_ratio(
        mask_size(shape, other), main
    ):
        return None
    return (
        f"the mask of shape {shape} fits its picture of {main[1]}x{main[0]} only with its channels "
        f'{other}. Pass Mask(..., channels="{other}")'
    )


def _widen_for(dtype: np.dtype[Any], fill: float) -> np.dtype[Any]:
    """The type, or a wider one if the fill needs it. That holds whether a row is padded or not."""
    if dtype.kind not in "iu":
        return dtype
    if not float(fill).is_integer():
        return np.promote_types(dtype, np.float32)
    choices = dtype, *(np.promote_types(dtype, wide) for wide in (np.int16, np.int32, np.int64))
    return next(d for d in choices if d.kind == "f" or np.iinfo(d).min <= fill <= np.iinfo(d).max)


def nearest_pixels(stored: Size, geometry: Geometry) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """For the rows and the columns of the destination, those of a map that has any size."""
    size = geometry.original if geometry.cuts_first else geometry.scaled
    counts = geometry.destination[2:]
    rows, columns = map(_nearest_along, stored, size, geometry.source_at(size), counts)
    return rows, stored[1] - 1 - columns if geometry.flipped else columns


def _nearest_along(stored: int, side: int, cut: slice, count: float) -> NDArray[np.int64]:
    """The stored pixel under the centre of each of `count` pixels that span a cut of `side`."""
    halves = 2 * int(count)  # in whole numbers throughout, so that all machines agree
    centres = np.arange(1, halves, 2) * (cut.stop - cut.start) + cut.start * halves
    return np.asarray(centres * stored // (halves * side))
