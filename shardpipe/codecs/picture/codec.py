"""The codec of images, and that of a `Picture` field, which makes several views of one decoding.

Indexing uses these too, and must start without torch. So what decodes is imported where it is used.
"""

import hashlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardpipe.codecs.base import Codec, Context, Shape, Unstackable
from shardpipe.codecs.picture.header import picture_header
from shardpipe.crops import Crop
from shardpipe.geometry import Geometry, Size


class PictureCodec(Codec):
    """A picture, as upright RGB: `uint8[3, height, width]`, with the channels last in memory."""

    name = "picture"
    has_shape = spatial = stacks = maskable = True
    imports = ("shardpipe.codecs.picture.fit",)

    def probe(self, data: bytes) -> Shape:
        return picture_header(data).upright

    def decode(self, data: bytes, context: Context) -> NDArray[np.uint8]:
        from shardpipe.codecs.picture.fit import fit_picture

        return self.view(fit_picture(data, context))

    def geometries(self, size: Size, context: Context) -> list[Geometry]:
        """One for each view that is made of a picture of this size."""
        return [context.geometry_for(size)]

    def decoded_for(self, size: Size, context: Context) -> list[Geometry]:
        """All that one decoding serves, which says how far the decoder may shrink the picture."""
        return self.geometries(size, context)

    def collate(self, values: list[Any]) -> Any:
        from shardpipe.codecs.tensors import first_odd_shape

        column = super().collate(values)
        if isinstance(column, list) and (row := first_odd_shape(column)):
            raise Unstackable(row)
        return column

    def check(self, data: bytes) -> None:
        from shardpipe.codecs.picture.pixels import decode_pixels

        # At its smallest scale, which still reads all of a JPEG's data.
        decode_pixels(data, picture_header(data), (1, 1), Context())

    def decode_only(self, data: bytes, context: Context) -> None:
        from shardpipe.codecs.picture.fit import decode_for

        header = picture_header(data)
        decode_for(data, header, self.geometries(header.upright, context), context)

    def describe(self, shape: Shape) -> str:
        return f"{shape[1]}x{shape[0]}"

    def buffer_shape(self, size: Size | None, frames: int | None = None) -> Shape | None:
        return (*size, 3) if size else None

    def view(self, buffer: NDArray[np.uint8]) -> NDArray[np.uint8]:
        return buffer.swapaxes(-1, -2).swapaxes(-2, -3)

    def stored_values(self, data: bytes) -> NDArray[Any]:
        from shardpipe.codecs.picture.colour import stored_values
        from shardpipe.codecs.picture.pixels import load_picture

        header = picture_header(data)
        with load_picture(data, header) as image:
            return header.turn_upright(stored_values(image))


class ViewSpec(NamedTuple):
    """What one `Picture` field asks for."""

    name: str  # the batch key, so that two fields draw different crops
    size: Size
    crop: Crop
    flip: bool
    views: int | None

    def geometries(self, original: Size, seed: int) -> list[Geometry]:
        words = (ascii((seed, self.name, view)).encode() for view in range(self.views or 1))
        seeds = (int.from_bytes(hashlib.sha256(word).digest()[:8], "big") for word in words)
        return [self.crop(original, self.size, s, self.flip and s >> 63 == 1) for s in seeds]


class MultiCropCodec(PictureCodec):
    """The views of one field. It is one of `sharing`, the fields that use the same decoding."""

    def __init__(self, spec: ViewSpec, sharing: Sequence[ViewSpec]) -> None:
        self.spec, self._sharing = spec, sharing

    def decode(self, data: bytes, context: Context) -> NDArray[np.uint8]:
        from shardpipe.codecs.picture.fit import fit_pixels

        shared = {} if context.shared is None else context.shared
        self.decode_only(data, context._replace(shared=shared))
        header, decoded, own = shared[self.spec.name]
        out = np.empty(self.buffer_shape(None), np.uint8) if context.out is None else context.out
        for geometry, view in zip(own, out if self.spec.views else [out], strict=True):
            fit_pixels(decoded, header, geometry, view)
        return self.view(out)

    def decode_only(self, data: bytes, context: Context) -> None:
        from shardpipe.codecs.picture.fit import decode_for

        header, shared = picture_header(data), {} if context.shared is None else context.shared
        if self.spec.name not in shared:
            planned = {s.name: s.geometries(header.upright, context.seed) for s in self._sharing}
            geometries = [geometry for own in planned.values() for geometry in own]
            decoded = decode_for(data, header, geometries, context)
            shared.update({name: (header, decoded, own) for name, own in planned.items()})

    def geometries(self, size: Size, context: Context) -> list[Geometry]:
        return self.spec.geometries(size, context.seed)

    def decoded_for(self, size: Size, context: Context) -> list[Geometry]:
        return [g for spec in self._sharing for g in spec.geometries(size, context.seed)]

    def scaling(self) -> tuple[object, ...] | None:
        """What fixes the scaled pixels, unless a crop of the same decoding draws its scale."""
        specs = self.spec, *self._sharing
        if any(spec.crop.draws_scale for spec in specs):
            return None
        return tuple((spec.size, spec.crop.scale_rule) for spec in specs)

    def buffer_shape(self, size: Size | None, frames: int | None = None) -> Shape:
        shape = (*self.spec.size, 3)
        return (self.spec.views, *shape) if self.spec.views else shape
