"""The codec of images, and that of a `Picture` field, which makes several views of one decoding.

Indexing uses these too, and must start without torch. So what decodes is imported where it is used.
"""

import hashlib
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardpipe.codecs.base import Codec, Context, Pending, Shape, Unstackable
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

    def decode(self, data: bytes, context: Context) -> Any:
        value, fill = self.begin(data, context)
        fill()
        return value

    def begin(self, data: bytes, context: Context) -> Pending:
        from shardpipe.codecs.picture.fit import plan_picture

        out, fill = plan_picture(data, context)
        return Pending(self.view(out), fill)

    def geometries(self, size: Size, context: Context) -> list[Geometry]:
        """One for each view that is made of a picture of this size."""
        return [context.geometry_for(size)]

    def geometries_by_field(self, size: Size, context: Context) -> dict[str, list[Geometry]]:
        """All that one decoding serves, by field. They say how far the decoder may shrink it."""
        return {"": self.geometries(size, context)}

    def collate(self, values: list[Any]) -> Any:
        from shardpipe.codecs.tensors import first_odd_shape

        column = super().collate(values)
        if isinstance(column, list) and (row := first_odd_shape(column)):
            raise Unstackable(row)
        return column

    def check(self, data: bytes) -> None:
        from shardpipe.codecs.picture.pixels import Decoding, shrink_towards

        # At its smallest scale, which still reads all of a JPEG's data.
        header = picture_header(data)
        Decoding(data, header, shrink_towards(header, (1, 1)), Context()).run()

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
        self.spec, self.sharing = spec, sharing

    def begin(self, data: bytes, context: Context) -> Pending:
        out = np.empty(self.buffer_shape(None), np.uint8) if context.out is None else context.out
        return Pending(self.view(out), partial(self._fill, data, context, out))

    def _fill(self, data: bytes, context: Context, out: NDArray[np.uint8]) -> None:
        from shardpipe.codecs.picture.fit import fit_pixels

        shared = {} if context.shared is None else context.shared
        self.decode_only(data, context._replace(shared=shared))
        header, decoded, own = shared[self.spec.name]
        for geometry, view in zip(own, out if self.spec.views else [out], strict=True):
            fit_pixels(decoded, header, geometry, view)

    def decode_only(self, data: bytes, context: Context) -> None:
        from shardpipe.codecs.picture.fit import decode_for

        header, shared = picture_header(data), {} if context.shared is None else context.shared
        if self.spec.name not in shared:
            planned = self.geometries_by_field(header.upright, context)
            geometries = [geometry for own in planned.values() for geometry in own]
            decoded = decode_for(data, header, geometries, context)
            shared.update({name: (header, decoded, own) for name, own in planned.items()})

    def geometries(self, size: Size, context: Context) -> list[Geometry]:
        return self.spec.geometries(size, context.seed)

    def geometries_by_field(self, size: Size, context: Context) -> dict[str, list[Geometry]]:
        return {spec.name: spec.geometries(size, context.seed) for spec in self.sharing}

    def scaling(self) -> tuple[object, ...] | None:
        """What fixes the scaled pixels, unless a crop of the same decoding draws its scale."""
        specs = self.spec, *self.sharing
        if any(spec.crop.draws_scale for spec in specs):
            return None
        return tuple((spec.size, spec.crop.scale_rule) for spec in specs)

    def buffer_shape(self, size: Size | None, frames: int | None = None) -> Shape:
        shape = (*self.spec.size, 3)
        return (self.spec.views, *shape) if self.spec.views else shape
