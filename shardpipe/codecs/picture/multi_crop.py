"""Pictures with a geometry of their own, and several views of one from a single decoding."""

import hashlib
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardpipe.codecs.base import Context, Shape
from shardpipe.codecs.picture import PictureCodec
from shardpipe.codecs.picture.header import picture_header
from shardpipe.crops import CROP_CLASSES, Crop, RandomResizedCrop
from shardpipe.geometry import Geometry, Size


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


class Views(PictureCodec):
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
        if any(isinstance(spec.crop, RandomResizedCrop) for spec in specs):
            return None
        return tuple((spec.size, scale_rule(spec.crop)) for spec in specs)

    def buffer_shape(self, size: Size | None, frames: int | None = None) -> Shape:
        shape = (*self.spec.size, 3)
        return (self.spec.views, *shape) if self.spec.views else shape


def scale_rule(crop: Crop) -> str:
    """A name for how a crop scales, the same in every process. "center" and "random" agree."""
    return repr(crop) if isinstance(crop, CROP_CLASSES) else "cover"
