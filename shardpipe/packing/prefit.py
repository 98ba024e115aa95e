"""Fits a sample's pictures to their bucket once, so that training only has to decode them."""

import gzip
import io
import json
from typing import Any

import numpy as np
import simplejpeg
from numpy.typing import NDArray
from PIL import Image

from shardpipe.codecs.base import Context
from shardpipe.codecs.mask import MaskOf
from shardpipe.codecs.picture.depth import stored_values
from shardpipe.codecs.picture.fit import fit_picture
from shardpipe.codecs.picture.pixels import load_picture
from shardpipe.codecs.table import codec_for, is_spatial
from shardpipe.crops import before_packing, center_crop
from shardpipe.errors import ShardpipeError, abridge
from shardpipe.formats.limits import unzipped
from shardpipe.formats.pictures import open_picture
from shardpipe.formats.pictures.header import picture_header
from shardpipe.geometry import Geometry
from shardpipe.packing.sample import Collection, Members
from shardpipe.plan.buckets import Buckets
from shardpipe.schedule.grouping import grouping_of
from shardpipe.schedule.layout import FIT_RECORD, lay_out

FULL_COLOUR_QUALITY = 95  # below it, colour is stored at half size, which decodes much sooner


class Prefit:
    """The main picture becomes a `jpg`. The others get its crop, and keep their names."""

    def __init__(
        self, source: Collection, buckets: Buckets, quality: int, masks: frozenset[str]
    ) -> None:
        self._grouping, self._quality, self._masks = grouping_of(buckets), quality, masks
        shaped = [e for e in source.extensions if codec_for(e).maskable]
        if unknown := sorted(masks - set(shaped)):
            raise ShardpipeError(
                f"--mask {abridge(unknown)} is none of the pictures and arrays: {abridge(shaped)}."
            )
        self._main = lay_out({}, set(shaped) - masks, False, source.together).picture
        if not self._main or "jpg" in masks:
            raise ShardpipeError("--resize needs a picture that is no mask, and stores it as jpg.")

    def __call__(self, members: Members) -> Members:
        main = next((extension for extension in self._main if extension in members), None)
        if main is None:
            wanted = abridge([f".{extension}" for extension in self._main])
            raise ValueError(
                f"it has no picture to resize: the other samples keep theirs in {wanted}, and "
                f"this one has only {abridge([f'.{extension}' for extension in members])}"
            )
        fitted = dict(members)
        data = unzipped(main, fitted.pop(main))
        size = picture_header(data).upright
        geometry = center_crop(size, self._grouping.bucket_of(size).target or size)
        for extension in fitted:
            if extension in self._masks or is_spatial(extension):
                fit = _mask if extension in self._masks else _paired
                content = fit(extension, unzipped(extension, members[extension]), geometry)
                zipped = extension.endswith(".gz")
                fitted[extension] = gzip.compress(content, mtime=0) if zipped else content
        fitted["jpg"] = data if _is_ready(data, geometry) else self._jpeg(data, geometry)
        corner = geometry.corner
        if FIT_RECORD in members:  # it was fitted before
            size, corner, _ = before_packing(geometry, json.loads(members[FIT_RECORD]))
        record = {"original_size": size, "crop_top_left": corner}
        return fitted | {FIT_RECORD: json.dumps(record).encode()}

    def _jpeg(self, data: bytes, geometry: Geometry) -> bytes:
        pixels = fit_picture(data, Context(geometry))
        colour = "444" if self._quality >= FULL_COLOUR_QUALITY else "420"
        jpeg: bytes = simplejpeg.encode_jpeg(pixels, self._quality, colorsubsampling=colour)
        return jpeg


def _is_ready(data: bytes, geometry: Geometry) -> bool:
    """A baseline JPEG that has its size already would only lose by being encoded again."""
    if picture_header(data) != (*geometry.target, 1, True):
        return False
    with open_picture(data) as image:
        return not image.info.get("progressive")


def _paired(extension: str, data: bytes, geometry: Geometry) -> bytes:
    pixels = fit_picture(data, Context(geometry))
    suffix = "." + extension.removesuffix(".gz").rpartition(".")[2]
    file, kind = io.BytesIO(), Image.registered_extensions().get(suffix, "PNG")
    Image.fromarray(pixels).save(file, kind, quality=95, lossless=True)
    return file.getvalue()


def _mask(extension: str, data: bytes, geometry: Geometry) -> bytes:
    """With its type and palette, in a format that loses nothing."""
    file, codec = io.BytesIO(), codec_for(extension)
    values = MaskOf(codec).decode(data, Context(geometry)).transpose(1, 2, 0)

    def like(stored: NDArray[Any]) -> NDArray[Any]:
        return np.ascontiguousarray(values[..., 0] if stored.ndim == 2 else values, stored.dtype)

    if not codec.spatial:
        np.save(file, like(np.load(io.BytesIO(data))))
        return file.getvalue()
    with load_picture(data, picture_header(data)) as stored:
        fitted = like(stored_values(stored))
        if fitted.dtype == np.uint32:  # Pillow would write them as signed
            raise ValueError("a mask with values of 2**31 or more can be resized only as .npy")
        image = Image.fromarray(fitted.astype(np.int32) if fitted.dtype == np.int8 else fitted)
        if stored.mode == "P":
            image.putpalette(stored.getpalette() or [])
        image.save(file, "TIFF" if stored.format == "TIFF" or stored.mode in ("I", "F") else "PNG")
    return file.getvalue()
