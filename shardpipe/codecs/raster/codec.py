"""The codec of an `Array` field."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardpipe.codecs.arrays import view_npy
from shardpipe.codecs.base import Codec, Context, Shape, as_value_error
from shardpipe.codecs.documents import Function
from shardpipe.codecs.mask import Channels, explain_wrong_channels
from shardpipe.codecs.picture.codec import PictureCodec
from shardpipe.codecs.raster.files import Raster, arrange, explain_channels_first, read_image
from shardpipe.codecs.raster.fit import Fit, fit_array, scale_vectors, store
from shardpipe.codecs.raster.ranged import RangedArray, Values, copy, cut, load
from shardpipe.codecs.table import is_spatial
from shardpipe.crops.patch import Block
from shardpipe.errors import ShardpipeError
from shardpipe.geometry import Geometry, Size
from shardpipe.storage.compression import unzip_member
from shardpipe.storage.stretches import Content, LargeMember

_PICTURES = PictureCodec()


class _RowLayout(NamedTuple):
    dtype: np.dtype[Any]
    shape: Shape
    is_fitted: bool  # its last two sides are its bucket's, and so differ between batches


@dataclass(eq=False)
class RasterCodec(Codec):
    """An array in its stored type, as `[channel, height, width]` or with a depth before those."""

    key: str  # in the batch, for messages
    extension: str  # of an image or an npy, unless there is a `function`
    channels: Channels | None
    nearest: bool
    vectors: bool
    fill: float | None
    function: Callable[[bytes], Any] | None

    # Later rows are likely to be like the first, and so are written straight into their batch.
    # Threads may each add one here, but only the earliest is ever used.
    _first_rows: list[_RowLayout] = field(default_factory=list, init=False)

    name = "raster"
    joins_tiles = True
    unzips = False  # but by itself, once for all that ask

    def __post_init__(self) -> None:
        self._is_npy = self.reads_ranges = not (self.function or is_spatial(self.extension))

    def sides(self, data: Content, context: Context, axes: int) -> Shape:
        """Those of its spatial axes. What it decodes is kept in the context for `decode`."""
        return self._open(data, context, axes).shape[1:]

    def decode(self, data: Content, context: Context) -> NDArray[Any]:
        block = context.block
        values = self._open(data, context, _count_axes(context))
        if block and values.shape[1:] == block.sides:
            return self._cut(values, block, context)
        if block and len(block.size) > 2:
            raise ValueError(
                f"it has the sides {values.shape[1:]}, and must have those of the main array, "
                f"{block.sides}, to follow a cut of three axes"
            )
        geometry = self._geometry(values, context)
        return self._join([(values, geometry)], context.out, is_fitted=bool(context.geometry))

    def foresee(self, data: Content, context: Context) -> None:
        if not isinstance(data, LargeMember):
            return
        block, values = context.block, self._open(data, context, _count_axes(context))
        assert isinstance(values, RangedArray)
        if block and values.shape[1:] == block.sides:
            values.cut(block.slices).announce()
        else:
            geometry = self._geometry(values, context)
            values.cut(Fit.plan(values.shape, geometry, self.nearest).window).announce()

    def decode_unplaced(self, data: Content, context: Context) -> NDArray[Any]:
        values = self._open(data, context, 2)
        self._geometry(values, context)
        return load(values)

    def join_tiles(
        self, tiles: Sequence[tuple[Any, Geometry]], out: NDArray[np.uint8] | None
    ) -> NDArray[Any]:
        if len(kinds := {f"{v.dtype.name}{list(v.shape[:-2])}" for v, _ in tiles}) > 1:
            raise ShardpipeError(
                f'A mosaic cannot join the arrays of "{self.key}", which differ in their type or '
                f"channels: {', '.join(sorted(kinds))}. Make them alike, as with decode=."
            )
        return self._join(tiles, out, is_fitted=True)

    def decode_only(self, data: Content, context: Context) -> None:
        self._open(data, context, _count_axes(context))

    def collate(self, values: list[Any]) -> Any:
        return _PICTURES.collate(values)

    def buffer_shape(self, size: Size | None, frames: int | None = None) -> Shape | None:
        if not self._first_rows:
            return None
        dtype, shape, is_fitted = self._first_rows[0]
        if is_fitted and not size:
            return None
        *others, width = (*shape[:-2], *size) if is_fitted and size else shape
        return *others, width * dtype.itemsize

    def view(self, buffer: NDArray[np.uint8]) -> NDArray[Any]:
        return buffer.view(self._first_rows[0].dtype)

    def _open(self, data: Content, context: Context, axes: int) -> Values:
        shared = {} if context.shared is None else context.shared
        has_channels = self.channels is not None and axes == 2
        key = self.name, id(self.function), has_channels
        if key not in shared:
            shared[key] = self._read(data, context, has_channels)
        raster: Raster = shared[key]
        values = arrange(raster, self.channels, axes)
        self._check_settings(values)
        if not raster.is_arranged:
            self._check_channels(raster.values.shape, axes, context.size)
        return values

    def _check_channels(self, shape: Shape, axes: int, main: Size | None) -> None:
        # The index has the shapes of all npy members, which say more than one of them does.
        is_default = self.channels == "last" and not self._is_npy
        if is_default and (cause := explain_channels_first(self.key, shape, axes)):
            raise ShardpipeError(cause)
        if not (main and self.channels and len(shape) == 3 and axes == 2):
            return
        if cause := explain_wrong_channels(shape, self.channels, main):
            raise ValueError(cause.replace("mask", "array").replace("Mask", "Array"))

    def _read(self, data: Content, context: Context, has_channels: bool) -> Raster:
        if isinstance(data, LargeMember):
            return Raster(RangedArray.open(data))
        if self.function:
            from shardpipe.codecs.tensors import as_array

            value = Function(self.function).decode(data, context)
            with as_value_error("result of decode"):
                return Raster(as_array(value))
        data = unzip_member(self.extension, data)
        return Raster(view_npy(data)) if self._is_npy else read_image(data, has_channels)

    def _check_settings(self, values: Values) -> None:
        """One that does not suit the stored type is no fault of a sample, and is never skipped."""
        dtype, count = values.dtype, values.shape[0]
        if self.vectors and (dtype.kind not in "if" or count > 3):
            raise ShardpipeError(
                f'"{self.key}" has vectors=True, which takes signed numbers with x in channel 0 '
                f"and y in channel 1, and it has {count} channel(s) of {dtype.name}. Check "
                "its channels=, or convert it with decode=."
            )
        if self.fill and not _holds(dtype, self.fill):
            raise ShardpipeError(
                f'"{self.key}" keeps its type, {dtype.name}, which cannot hold fill={self.fill}. '
                "Pass a fill that it can, or convert it with decode=."
            )

    def _geometry(self, values: Values, context: Context) -> Geometry:
        return context.geometry_for((values.shape[-2], values.shape[-1]))

    def _join(
        self, tiles: Sequence[tuple[Any, Geometry]], out: NDArray[np.uint8] | None, is_fitted: bool
    ) -> NDArray[Any]:
        first, geometry = tiles[0]
        shape = *first.shape[:-2], *geometry.target
        row = self._allocate(first.dtype, shape, out)
        if is_fitted and not self._first_rows:
            self._first_rows.append(_RowLayout(row.dtype, shape, is_fitted))
        covered = sum(own.destination.height * own.destination.width for _, own in tiles)
        if covered < math.prod(geometry.target):
            self._pad(row)
        for values, own in tiles:
            fit_array(values, own, self.nearest, self.vectors, row)
        return row

    def _cut(self, values: Values, block: Block, context: Context) -> NDArray[Any]:
        row = self._allocate(values.dtype, (values.shape[0], *block.size), context.out)
        if not self._first_rows:
            self._first_rows.append(_RowLayout(row.dtype, row.shape, is_fitted=False))
        if block.lengths != block.size:
            self._pad(row)
        unflipped = row[..., ::-1] if context.flipped else row
        inside = unflipped[tuple(map(slice, (len(row), *block.lengths)))]
        copy(cut(values, block.slices), inside)
        if self.vectors and context.flipped:
            store(scale_vectors(inside, -1, 1), inside)
        return row

    def _allocate(
        self, dtype: np.dtype[Any], shape: Shape, out: NDArray[np.uint8] | None
    ) -> NDArray[Any]:
        dtype = dtype.newbyteorder("=")
        fits = out is not None and out.shape == (*shape[:-1], shape[-1] * dtype.itemsize)
        return out.view(dtype) if out is not None and fits else np.empty(shape, dtype)

    def _pad(self, row: NDArray[Any]) -> None:
        if self.fill is None and self.nearest:
            raise ShardpipeError(
                f'"{self.key}" has to be padded, and any value could be a class. Give the one that '
                "your loss ignores, as Array(..., fill=255)."
            )
        row.fill(self.fill or 0)


def _count_axes(context: Context) -> int:
    return len(context.block.size) if context.block else 2


def _holds(dtype: np.dtype[Any], value: float) -> bool:
    if dtype.kind in "fc":
        return not math.isfinite(value) or abs(value) <= float(np.finfo(dtype).max)
    least, most = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    return float(value).is_integer() and least <= value <= most
