"""Fits a sample's images to their bucket once, so that training only has to decode them.

A member that a new size or crop would leave wrong, such as a mask or boxes in an unknown format,
stops the run until a flag says what it is.
"""

import gzip
import io
import json
import re
import shlex
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

import numpy as np
import simplejpeg
from numpy.typing import NDArray
from PIL import Image

from shardpipe.codecs.base import Context
from shardpipe.codecs.documents import read_text
from shardpipe.codecs.mask import MaskOf
from shardpipe.codecs.picture.colour import profile_of, stored_values
from shardpipe.codecs.picture.header import open_picture, picture_header
from shardpipe.codecs.picture.pixels import load_picture
from shardpipe.codecs.table import BYTES, codec_for, has_frames, is_spatial, kind_of, shape_of
from shardpipe.crops import center_crop, locate_in_original
from shardpipe.errors import ShardpipeError, abridge
from shardpipe.geometry import Geometry, same_ratio
from shardpipe.manifest.format import NAME
from shardpipe.manifest.main_image import main_image
from shardpipe.packing.boxes import box_format, fit_box_member
from shardpipe.packing.collection import Collection, Members, Notice, pattern_of
from shardpipe.packing.labels import NUMBER
from shardpipe.packing.rasters import has_deep_colours, is_flow
from shardpipe.plan.buckets import Buckets
from shardpipe.selection.grouping import grouping_of
from shardpipe.selection.layout import FIT_RECORD
from shardpipe.storage.compression import unzip_member
from shardpipe.storage.locations.splits import words

FULL_COLOUR_QUALITY = 95  # below it, colour is stored at half size, which decodes much sooner

MAX_MASK_VALUES = 64  # a grey image with more is a photo or a depth map, and may be blended
MIN_MAP_SIDE = 16  # an array with a shorter side is a camera matrix or a list of boxes
MAX_CHANCE_ROWS = 0.01  # up to this share of captions may happen to be rows of numbers

_COORDINATE_WORDS = frozenset(
    {"bbox", "bboxes", "box", "boxes", "bndbox", "polygon", "polygons", "segmentation"}
    | {"keypoints", "landmarks", "xmin", "xyxy", "xywh"}
)
_KEYS_OF_A_BOX = ({"x", "y", "width", "height"}, {"x", "y", "w", "h"}, {"x1", "y1", "x2", "y2"})
_XML_TAGS = re.compile(rb"<(bndbox|box|polygon|polyline|points|keypoints)[\s>]")
_NUMBERS = re.compile(r"[\s\[\](),.-]*\d[\d\s\[\](),.e-]*")


class Resizer:
    """Fits samples to their buckets.

    The main image becomes a `jpg`. Other images, masks and boxes get its crop, and keep their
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
        if set(filter(has_frames, extensions)) - copied:
            raise ShardpipeError(
                "--resize is for pictures. Pack clips without it or, where they come beside "
                "pictures, name their member with --copy."
            )
        if lists := sorted(e for e in extensions - copied if is_spatial(e) and pattern_of(e) != e):
            raise ShardpipeError(
                "--resize gives all of a sample's images one crop, which does not suit a list such "
                f"as {pattern_of(lists[0])}. Pack without it, or leave the list out with --without."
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

    def __call__(self, members: Members, found: list[Notice]) -> Members:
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
            size, scaled, corner, _ = locate_in_original(geometry, json.loads(members[FIT_RECORD]))
            record = {"original_size": size, "crop_top_left": corner, "scaled_size": scaled}
        return fitted | {FIT_RECORD: json.dumps(record).encode()}

    def _follow(
        self, extension: str, stored: bytes, geometry: Geometry, found: list[Notice]
    ) -> bytes | None:
        """A member that follows the main image, unzipped, or None for one that does not."""
        try:
            kind = self._roles.get(extension, {}).get("kind")
            if kind in ("depth", "flow", "picture") and is_flow(extension, stored):
                raise ValueError(
                    "it looks like optical flow, whose values --resize would not scale. Pack it "
                    "without --resize or, if its values are to stay, name it with --mask"
                )
            if has_deep_colours(extension, stored):
                raise ValueError(
                    "it has several channels of 16 bits, of which --resize would keep 8. Pack it "
                    "without --resize"
                )
            if extension in self._masks or has_deep_values(extension, stored):
                _check_ratio(extension, stored, geometry)
                return _mask(extension, unzip_member(extension, stored), geometry)
            if form := box_format(extension, stored, self._yolo):
                return fit_box_member(form, unzip_member(extension, stored), geometry, found)
            if not (is_spatial(extension) and extension in self._roles):
                found += _check_undeclared(extension, stored, geometry)
            if is_spatial(extension):
                _check_ratio(extension, stored, geometry)
                return _resize_pair(extension, unzip_member(extension, stored), geometry)
        except ValueError as error:
            raise ValueError(f"its .{extension}: {error}") from None
        return None

    def _jpeg(self, data: bytes, geometry: Geometry) -> bytes:
        pixels = _fit(data, geometry)
        colour = "444" if self._quality >= FULL_COLOUR_QUALITY else "420"
        if profile := _kept_profile(data):  # which the quicker encoder cannot embed
            options = {"quality": self._quality, "subsampling": ":".join(colour)}
            Image.fromarray(pixels).save(file := io.BytesIO(), "JPEG", **options, **profile)
            return file.getvalue()
        jpeg: bytes = simplejpeg.encode_jpeg(pixels, self._quality, colorsubsampling=colour)
        return jpeg


def has_deep_values(extension: str, data: bytes) -> bool:
    """Whether it is an image whose values would not survive as 8-bit colours."""
    if kind_of(extension) != "picture":
        return False
    with open_picture(unzip_member(extension, data)) as image:
        return image.mode[0] in "IF"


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


def _resize_pair(extension: str, data: bytes, geometry: Geometry) -> bytes:
    pixels = _fit(data, geometry)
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
        np.save(file, like(codec.decode(data, Context())))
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


def _check_undeclared(extension: str, data: bytes, geometry: Geometry) -> Iterator[Notice]:
    """For a member of which neither a flag nor the manifest says what it is."""
    kind, before, quoted = kind_of(extension), geometry.original, shlex.quote(extension)
    whose = f"Samples whose .{extension}"
    if kind == "picture":
        if _is_mask(extension, unzip_member(extension, data)):
            way_on = f"Pass --mask {quoted} to keep its values, or --pair {quoted} to blend them."
            yield Notice(f"{whose} may be a mask", way_on, 0)
        return
    if before == geometry.target or extension == NAME:
        return
    copy = (
        f"or pass --copy {quoted} to keep it as it is, for the original picture whose size and "
        "crop are in fit.json."
    )
    shape = shape_of(extension, data) if kind == "array" else ()
    if covers(shape[:2], before):
        way_on = f"Pass --mask {quoted} to give it the picture's crop, {copy}"
        yield Notice(f"{whose} has the picture's shape", way_on, 0)
    elif _has_coordinates(extension, data, cropped=geometry.scaled != geometry.target):
        as_yolo = "If they are YOLO labels, pass --yolo. " if kind == "text" else ""
        may_be_caption = kind == "text" and not _is_named_for_coordinates(extension)
        yield Notice(
            f"{whose} has boxes or points that --resize cannot move",
            f"{as_yolo}Pack without --resize, {copy}",
            MAX_CHANCE_ROWS if may_be_caption else 0,
        )
    # An array with its channels first is no mask that --mask takes.
    elif covers(shape[-2:], before) or (
        codec_for(extension) is BYTES and "mask" in words(extension)
    ):
        yield Notice(
            f"{whose} has a map that --resize cannot crop", f"Pack without --resize, {copy}", 0
        )


def _is_mask(extension: str, data: bytes) -> bool:
    if {"mask", "seg", "segmentation", "label", "labels"}.intersection(words(extension)):
        return True
    with open_picture(data) as image:
        if image.mode == "L":
            return image.format != "JPEG" and image.getcolors(MAX_MASK_VALUES) is not None
        return image.mode in ("1", "P")


def covers(sides: tuple[int, ...], size: tuple[int, ...]) -> bool:
    """Whether an array's two sides are the image's, at any scale."""
    if len(sides) != 2 or (sides != size and min(sides) < MIN_MAP_SIDE):
        return False
    return bool(same_ratio(sides, size))


def _has_coordinates(extension: str, data: bytes, cropped: bool) -> bool:
    """Whether a new size, and a crop if there is one, would leave the member wrong."""
    codec, named = codec_for(extension), _is_named_for_coordinates(extension)
    if codec is BYTES:
        is_xml = extension.removesuffix(".gz").endswith("xml")
        return bool(_XML_TAGS.search(unzip_member(extension, data))) if is_xml else named
    if codec.name == "text":
        text = read_text(unzip_member(extension, data))
        if numbers := _rows_of_numbers(text):
            return cropped or max(numbers) > 2  # shares of a side survive a scaling
        return named and _has_digits(text)
    if codec.name in ("json", "msgpack", "npz", "safetensors"):
        with suppress(ValueError):  # such as an npz of strings, which is packed all the same
            document = codec.decode(unzip_member(extension, data), Context())
            return _in_document(document) or (named and _holds_numbers(document))
    return named and codec.name != "label"


def _is_named_for_coordinates(name: str) -> bool:
    return not _COORDINATE_WORDS.isdisjoint(words(name))


def _rows_of_numbers(text: str) -> list[float]:
    """The numbers after the first of each line, if all are boxes or polygons with a class."""
    numbers: list[float] = []
    for line in filter(str.strip, text.splitlines()):
        cells = line.replace(",", " ").split()
        found = [float(cell) for cell in cells if NUMBER.fullmatch(cell)]
        if len(found) < 4 or len(found) < 0.8 * len(cells):
            return []
        numbers += found[1:]
    return numbers


def _in_document(document: object) -> bool:
    pending = [document]
    while pending:
        value = pending.pop()
        if isinstance(value, Mapping):
            if any(keys <= value.keys() for keys in _KEYS_OF_A_BOX):
                return True
            if any(_is_coordinates(str(key), inner) for key, inner in value.items()):
                return True
            pending += value.values()
        elif isinstance(value, list):
            pending += value
    return False


def _is_coordinates(key: str, value: object) -> bool:
    if "".join(words(key)) == "xmin":
        return value is not None
    return (key == "points" or _is_named_for_coordinates(key)) and _holds_numbers(value)


def _holds_numbers(value: object) -> bool:
    """Whether it has several, as a list, an object, an array or the cell of a CSV."""
    if isinstance(value, str):
        return "," in value and bool(_NUMBERS.fullmatch(value))
    if isinstance(value, list | dict):
        return _has_digits(json.dumps(value, default=str, skipkeys=True))
    shape = getattr(value, "shape", ())
    return bool(shape) and all(shape)


def _has_digits(text: str) -> bool:
    return any(map(str.isdigit, text))


def _fit(data: bytes, geometry: Geometry) -> NDArray[np.uint8]:
    # It brings in torch, which takes longer than packing a thousand photos as they are.
    from shardpipe.codecs.picture.fit import fit_picture

    return fit_picture(data, Context(geometry))
