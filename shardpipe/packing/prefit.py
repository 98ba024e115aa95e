"""Fits a sample's pictures to their bucket once, so that training only has to decode them."""

import gzip
import io
import json
from dataclasses import dataclass

import numpy as np
import simplejpeg
from PIL import Image

from shardpipe.decode.fit import fit_picture
from shardpipe.decode.geometry import Geometry, geometry_of
from shardpipe.decode.job import Decode
from shardpipe.manifest.names import kind_of, picture_order
from shardpipe.manifest.probe import open_picture, picture_header, unzipped
from shardpipe.packing.sample import Members
from shardpipe.plan.buckets import Buckets, nearest

FIT = "fit.json"  # the member that tells a stream what the picture was before
FULL_COLOUR_QUALITY = 95  # below it, colour is stored at half size, which decodes much sooner


@dataclass(frozen=True)
class Prefit:
    buckets: Buckets
    quality: int

    def __call__(self, members: Members) -> Members:
        pictures = sorted((e for e in members if kind_of(e) == "picture"), key=picture_order)
        if not pictures:
            raise ValueError("it has no picture to resize")
        main, *paired = pictures
        fitted = dict(members)
        data = unzipped(main, fitted.pop(main))
        size = picture_header(data).upright
        target = self.buckets.sizes[nearest(self.buckets, np.array([size]))[0]]
        geometry = geometry_of(size, target, "center", 0)
        for extension in paired:
            fitted[extension] = _paired(extension, members[extension], geometry)
        fitted["jpg"] = data if _is_ready(data, geometry) else self._jpeg(data, geometry)
        fitted[FIT] = _record(geometry, members.get(FIT))
        return fitted

    def _jpeg(self, data: bytes, geometry: Geometry) -> bytes:
        pixels = np.ascontiguousarray(fit_picture(data, geometry, Decode().background))
        colour = "444" if self.quality >= FULL_COLOUR_QUALITY else "420"
        jpeg: bytes = simplejpeg.encode_jpeg(pixels, self.quality, colorsubsampling=colour)
        return jpeg


def _is_ready(data: bytes, geometry: Geometry) -> bool:
    """A baseline JPEG that has its size already would only lose by being encoded again."""
    if picture_header(data) != (*geometry.target, 1, True):
        return False
    with open_picture(data) as image:
        return not image.info.get("progressive")


def _paired(extension: str, data: bytes, geometry: Geometry) -> bytes:
    """A second picture, such as a depth map, keeps its name and so its format."""
    pixels = fit_picture(unzipped(extension, data), geometry, Decode().background)
    suffix = "." + extension.removesuffix(".gz").rpartition(".")[2]
    file, kind = io.BytesIO(), Image.registered_extensions().get(suffix, "PNG")
    Image.fromarray(pixels).save(file, kind, quality=95, lossless=True)
    return gzip.compress(file.getvalue(), mtime=0) if extension.endswith(".gz") else file.getvalue()


def _record(geometry: Geometry, earlier: bytes | None) -> bytes:
    """If the picture was fitted before, the record still speaks of the first original."""
    original, top_left = list(geometry.original), list(geometry.top_left)
    if earlier:
        try:
            record = json.loads(earlier)
            original = record["original_size"]
            for axis in 0, 1:
                scale = geometry.cover[axis] / geometry.original[axis]
                top_left[axis] += round(record["crop_top_left"][axis] * scale)
        except (LookupError, TypeError):
            raise ValueError(f".{FIT} is not the record of a fitted picture") from None
    return json.dumps({"original_size": original, "crop_top_left": top_left}).encode()
