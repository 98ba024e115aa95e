"""Fits a sample's pictures to their bucket once, so that training only has to decode them."""

import gzip
import io
import json
import shlex
from typing import Any

import numpy as np
import simplejpeg
from numpy.typing import NDArray
from PIL import Image

from shardpipe.codecs.base import Context
from shardpipe.codecs.mask import MaskOf
from shardpipe.codecs.picture.colour import profile_of, stored_values
from shardpipe.codecs.picture.fit import fit_picture
from shardpipe.codecs.picture.header import open_picture, picture_header
from shardpipe.codecs.picture.pixels import load_picture
from shardpipe.codecs.table import codec_for, is_clip, is_spatial, shape_of
from shardpipe.crops import before_packing, center_crop
from shardpipe.errors import ShardpipeError, abridge
from shardpipe.geometry import Geometry, same_ratio
from shardpipe.manifest.main_image import main_image
from shardpipe.packing.advice import Finding
from shardpipe.packing.boxes import box_format, move_boxes
from shardpipe.packing.findings import has_deep_values, undeclared
from shardpipe.packing.sample import Collection, Members
from shardpipe.plan.buckets import Buckets
from shardpipe.selection.grouping import grouping_of
from shardpipe.selection.layout import FIT_RECORD
from shardpipe.storage.compression import unzip_member

FULL_COLOUR_QUALITY = 95  # below it, colour is stored at half size, which decodes much sooner


class Resizer:
    """Fits samples to their buckets.

    The main picture becomes a `jpg`. Other pictures, masks and boxes get its crop, and keep their
    names. The members in `copied` stay as they are.
    """

    def __init__(
        self, collection: Collection, buckets: Buckets, quality: int, copied: frozenset[str]
    ) -> None:
        if collection.latents:
            raise ShardpipeError(
                "--resize would change the images that the precomputed "
                f"{abridge(collection.latents)} were made from, so the two could no longer be read "
                "together. Pack without it, or resize first and precompute from the result."
            )
        extensions = set(collection.presence.extensions)
        if set(filter(is_clip, extensions)) - copied:
            raise ShardpipeError(
                "--resize is for pictures. Pack clips without it or, where they come beside "
                "pictures, name their member with --copy."
            )
        self._grouping, self._quality, self._copied = grouping_of(buckets), quality, copied
        self._masks, self._yolo, self._roles = collection.masks, collection.yolo, collection.roles
        self._main = main_image(collection.presence, but=collection.roles)
        others = sorted(extensions - set(self._main) - self._masks)
        if unknown := sorted(copied - set(others)):
            raise ShardpipeError(
                f"--copy {abridge(unknown)} is none of the members that are no main picture or "
                f"mask: {abridge(others)}."
            )
        if not self._main or "jpg" in self._masks:
            raise ShardpipeError("--resize needs a picture that is no mask, and stores it as jpg.")

    def __call__(self, members: Members, found: list[Finding]) -> Members:
        """The members as they are stored. What was cut off or left behind is added to `found`."""
        main = next((extension for extension in self._main if extension in members), None)
        if main is None:
            wanted = abridge([f".{extension}" for extension in self._main])
            raise ValueError(
                f"it has no picture to resize: the other samples keep theirs in {wanted}, and "
                f"this one has only {abridge([f'.{extension}' for extension in members])}"
            )
        fitted = dict(members)
        data = unzip_member(main, fitted.pop(main))
        with open_picture(data) as image:
            if getattr(image, "is_animated", False) and image.format in ("GIF", "PNG", "WEBP"):
                raise ValueError("it is an animation, of which --resize would keep one frame")
        size = picture_header(data).upright
        geometry = center_crop(size, self._grouping.bucket_of(size).target or size)
        for extension, stored in fitted.items():
            if extension in self._copied:
                continue
            if (content := self._follow(extension, stored, geometry, found)) is not None:
                zipped = extension.endswith(".gz")
                fitted[extension] = gzip.compress(content, mtime=0) if zipped else content
        fitted["jpg"] = data if _is_ready(data, geometry) else self._jpeg(data, geometry)
        record = {"original_size": size, "crop_top_left": geometry.corner}
        if FIT_RECORD in members:  # it was fitted before, so its scale no longer follows from these
            size, scaled, corner, _ = before_packing(geometry, json.loads(members[FIT_RECORD]))
            record = {"original_size": size, "crop_top_left": corner, "scaled_size": scaled}
        return fitted | {FIT_RECORD: json.dumps(record).encode()}

    def _follow(
        self, extension: str, stored: bytes, geometry: Geometry, found: list[Finding]
    ) -> bytes | None:
        """A member that follows the main picture, unzipped, or None for one that does not."""
        try:
            if extension in self._masks or has_deep_values(extension, stored):
                _check_ratio(extension, stored, geometry)
                return _mask(extension, unzip_member(extension, stored), geometry)
            if form := box_format(extension, stored, self._yolo):
                return move_boxes(form, unzip_member(extension, stored), geometry, found)
            if not (is_spatial(extension) and extension in self._roles):
                found += undeclared(extension, stored, geometry)
            if is_spatial(extension):
                _check_ratio(extension, stored, geometry)
                return _paired(extension, unzip_member(extension, stored), geometry)
        except ValueError as error:
            raise ValueError(f"its .{extension}: {error}") from None
        return None

    def _jpeg(self, data: bytes, geometry: Geometry) -> bytes:
        pixels = fit_picture(data, Context(geometry))
        colour = "444" if self._quality >= FULL_COLOUR_QUALITY else "420"
        if profile := _kept_profile(data):  # which the quicker encoder cannot embed
            options = {"quality": self._quality, "subsampling": ":".join(colour)}
            Image.fromarray(pixels).save(file := io.BytesIO(), "JPEG", **options, **profile)
            return file.getvalue()
        jpeg: bytes = simplejpeg.encode_jpeg(pixels, self._quality, colorsubsampling=colour)
        return jpeg


def _check_ratio(extension: str, stored: bytes, geometry: Geometry) -> None:
    size, (rows, columns) = shape_of(extension, stored)[:2], geometry.original
    if len(size) == 2 and not same_ratio(size, geometry.original):
        raise ValueError(
            f"it is {size[1]}x{size[0]}, and would be stretched over one of {columns}x{rows}. "
            f"If it is a picture of its own, pass --copy {shlex.quote(extension)}"
        )


def _is_ready(data: bytes, geometry: Geometry) -> bool:
    """A baseline JPEG that has its size already would only lose by being encoded again."""
    if picture_header(data) != (*geometry.target, 1, True):
        return False
    with open_picture(data) as image:
        return not image.info.get("progressive")


def _kept_profile(data: bytes) -> dict[str, Any]:
    """Pillow's option to keep an RGB profile, without which the colours would mean others."""
    with open_picture(data) as image:
        profile = profile_of(image)
        is_rgb = profile and profile.mode == "RGB"
        return {"icc_profile": image.info["icc_profile"]} if is_rgb else {}


def _paired(extension: str, data: bytes, geometry: Geometry) -> bytes:
    pixels = fit_picture(data, Context(geometry))
    suffix = "." + extension.removesuffix(".gz").rpartition(".")[2]
    file, kind = io.BytesIO(), Image.registered_extensions().get(suffix, "PNG")
    Image.fromarray(pixels).save(file, kind, quality=95, lossless=True, **_kept_profile(data))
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
