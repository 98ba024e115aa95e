"""A member's bytes to an array of `[channel, ..., height, width]`, with its stored values."""

import io
import math
import re
from importlib import import_module
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardpipe.codecs.base import Shape, as_value_error
from shardpipe.codecs.mask import Channels
from shardpipe.codecs.picture.codec import PictureCodec
from shardpipe.codecs.picture.common import Header, Unsupported
from shardpipe.codecs.picture.header import open_picture, picture_header
from shardpipe.codecs.picture.tiff import MOST_BANDS, SIGNATURE
from shardpipe.codecs.raster.ranged import RangedArray, Values
from shardpipe.errors import ShardpipeError
from shardpipe.storage.compression import MAX_UNZIPPED_BYTES

_PICTURES = PictureCodec()
DEEP_PNG = re.compile(rb"\x89PNG.{20}\x10[\x02\x04\x06]", re.DOTALL)  # 16 bits, several channels


class Raster(NamedTuple):
    """An array as it is stored."""

    values: Values
    is_arranged: bool = False  # its file says what its axes are, and the channels are first


def channel_axis(shape: Shape, channels: Channels | None, axes: int = 2) -> int | None:
    """Which axis of an array holds its channels, if any does, when a crop cuts `axes` of them.

    An array with only those axes has none, so the default, "last", also reads a depth map.
    """
    if len(shape) == 2 or channels is None or (len(shape) == axes and channels == "last"):
        return None
    return 0 if channels == "first" else len(shape) - 1


def explain_channels_first(name: str, shape: Shape, axes: int) -> str | None:
    """By default channels come last, so [13, 256, 256] would pass for 13 rows of 256 bands."""
    if len(shape) <= axes or not shape[0] <= MOST_BANDS < min(shape[-2:]):
        return None
    return (
        f'"{name}" has the shape {shape}, which by default means {shape[-1]} channels. Pass '
        'Array(..., channels="first"), or channels=None for a volume that has none. If they do '
        "come last, store them first."
    )


def arrange(raster: Raster, channels: Channels | None, axes: int = 2) -> Values:
    """A view with one axis of channels, and then two or three of space."""
    values = stored = raster.values
    if not raster.is_arranged:
        axis = channel_axis(stored.shape, channels, axes) if stored.ndim > 1 else None
        if isinstance(stored, RangedArray):
            values = stored.with_first(axis)
        else:
            values = stored[None] if axis is None else np.moveaxis(stored, axis, 0)
    if values.ndim not in (3, 4) or values.dtype.kind not in "biufc" or values.dtype.char in "gG":
        raise ValueError(
            "an Array is numbers with 2 or 3 axes besides its channels, not "
            f"{stored.dtype} of shape {stored.shape} with channels={channels!r}"
        )
    if 0 in values.shape:
        raise ValueError(f"the array of shape {stored.shape} is empty")
    return values


def read_image(data: bytes, has_channels: bool = True) -> Raster:
    """Of any format that is an image. Without `has_channels`, the pages of a TIFF are its depth."""
    if re.match(SIGNATURE, data):
        return _read_tiff(data, has_channels)
    if DEEP_PNG.match(data):  # of which Pillow would keep 8 bits
        header, decoder = picture_header(data), import_extra("imagecodecs")
        with as_value_error("PNG"):
            values = header.turn_upright(decoder.png_decode(data))
    else:
        values = _PICTURES.stored_values(data)
    return Raster(np.moveaxis(np.atleast_3d(values), -1, 0), is_arranged=True)


def raster_header(data: bytes) -> Header:
    """Like `picture_header`, and also of a TIFF that only an `Array` reads."""
    try:
        return picture_header(data)
    except Unsupported as error:
        if not _is_sound_tiff(data, error):
            raise
        return Header(error.shape[0], error.shape[1], 1, False)


def has_bands(data: bytes) -> bool:
    """Whether it is a TIFF that would lose bands as an image, or is none that we decode."""
    if not re.match(SIGNATURE, data):
        return False
    try:
        with open_picture(data) as image:
            return bool(image.info["bands"] > len(image.getbands()))
    except Unsupported as error:
        return _is_sound_tiff(data, error)


def import_extra(module: str) -> Any:
    try:
        return import_module(module)
    except ImportError:
        raise ShardpipeError(
            f"An Array needs {module} for a TIFF, and for a PNG with several channels of 16 bits: "
            "pip install 'shardpipe[tiff]'"
        ) from None


def _read_tiff(data: bytes, has_channels: bool) -> Raster:
    try:
        values, names, orientation = _read_series(data)
    except ValueError as error:
        if "imagecodecs" in str(error):  # its compression needs that, so it is not damaged
            import_extra("imagecodecs")
        raise
    if "Q" in names and set(names) <= set("QYX"):  # a NumPy array that was saved as it is
        return Raster(values)

    plane = [names.index("Y"), names.index("X")]
    bands = [axis for axis, name in enumerate(names) if name in "CS"]
    others = [axis for axis in range(values.ndim) if axis not in plane + bands]
    values = values.transpose(*plane, *bands, *others)
    if 1 < orientation <= 8:
        values = Header(0, 0, orientation, False).turn_upright(values)
    values = np.moveaxis(values, (0, 1), (-2, -1))
    if bands:
        count = math.prod(values.shape[: len(bands)])
        return Raster(values.reshape(count, *values.shape[len(bands) :]), is_arranged=True)
    pages_are_bands = len(others) > 1 or (others and has_channels)
    return Raster(values if pages_are_bands else values[None], is_arranged=True)


def _read_series(data: bytes) -> tuple[NDArray[Any], str, int]:
    """The first, without overviews or masks. With it come its axes' letters and its orientation."""
    tifffile = import_extra("tifffile")
    with as_value_error("TIFF"), tifffile.TiffFile(io.BytesIO(data)) as file:
        if not file.series:
            raise ValueError("it has no page")
        series = file.series[0]
        if (size := math.prod(series.shape) * series.dtype.itemsize) > MAX_UNZIPPED_BYTES:
            raise ValueError(f"it has {size:,} bytes, past the limit of {MAX_UNZIPPED_BYTES:,}")
        orientation = int(series.keyframe.tags.valueof("Orientation", 1))
        return series.asarray(maxworkers=1), series.axes, orientation


def _is_sound_tiff(data: bytes, error: Unsupported) -> bool:
    return bool(error.shape and re.match(SIGNATURE, data))
