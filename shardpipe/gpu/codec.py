"""Leaves JPEGs encoded for a device. Any other image is decoded as usual, into the same column."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from shardpipe.codecs.base import Codec, Context, Shape, Unstackable
from shardpipe.codecs.picture.codec import PictureCodec
from shardpipe.codecs.picture.common import Header
from shardpipe.codecs.picture.header import picture_header
from shardpipe.decode.recipe import Recipe
from shardpipe.geometry import Geometry
from shardpipe.gpu import resize
from shardpipe.gpu.jpeg import BareJpeg, strip_jpeg

MAX_RESIZING_BYTES = 512 << 20  # on the device at one time
MAX_DECODED_BYTES = 512 << 20  # likewise


class ImageCrop(NamedTuple):
    """One crop of an image."""

    geometry: Geometry
    windows: tuple[resize.AxisMap, resize.AxisMap]
    taps: int


@dataclass(frozen=True)
class Encoded:
    """A sample's image, which the device is still to decode."""

    jpeg: BareJpeg  # the same object in all the fields of one member
    header: Header
    views: list[ImageCrop]
    shape: Shape  # that it will have: [3, H, W] or [views, 3, H, W]


@dataclass(frozen=True)
class ImageColumn:
    """Images that will be one tensor."""

    rows: list[Encoded | torch.Tensor]


class DeferringCodec(Codec):
    """Stands in for a codec of images.

    Only the image and its crop decide who decodes it, never the rest of the batch. So its pixels do
    not depend on the batch size or the number of ranks.
    """

    name = PictureCodec.name
    spatial = True

    def __init__(self, usual: PictureCodec) -> None:
        self._usual = usual

    def decode(self, data: bytes, context: Context) -> Any:
        return self._defer(data, context) or self._usual.decode(data, context)

    def collate(self, values: list[Any]) -> Any:
        if not all(isinstance(v, Encoded) or _is_bytes(v) for v in values):
            return values
        for row, value in enumerate(values):
            if tuple(value.shape) != tuple(values[0].shape):
                raise Unstackable(row)
        return ImageColumn(values)

    def _defer(self, data: bytes, context: Context) -> Encoded | None:
        if context.block or not (header := picture_header(data)).plain_jpeg:
            return None
        shared = {} if context.shared is None else context.shared
        if BareJpeg not in shared:
            shared[BareJpeg] = strip_jpeg(data, context.color_profile)
        if not (jpeg := shared[BareJpeg]):
            return None
        padded, views = resize.padded_size(header), []
        for geometry in self._usual.geometries(header.upright, context):
            windows = resize.find_windows(header, geometry)
            taps, size = resize.count_taps(windows), header.as_stored(geometry.target)
            if resize.working_bytes(padded, size, taps) > MAX_RESIZING_BYTES:
                return None
            views.append(ImageCrop(geometry, windows, taps))
        *count, height, width, channels = self._usual.buffer_shape(geometry.target) or ()
        return Encoded(jpeg, header, views, (*count, channels, height, width))


def _is_bytes(value: object) -> bool:
    return isinstance(value, torch.Tensor) and value.dtype == torch.uint8


class DeferringRecipe(Recipe):
    """A recipe whose images are left encoded, unless their field needs the pixels to collate."""

    def codec(self, name: str, extension: str) -> Codec:
        if not isinstance(usual := super().codec(name, extension), PictureCodec):
            return usual
        return DeferringCodec(usual) if self.collation(name) in (None, "list") else usual
