"""Members that --resize would spoil or leave behind, unless a flag says what they are."""

import shlex
from collections.abc import Iterator

from shardpipe.codecs.picture.header import open_picture
from shardpipe.codecs.table import BYTES, codec_for, kind_of, shape_of
from shardpipe.geometry import Geometry, same_ratio
from shardpipe.manifest.format import NAME
from shardpipe.packing.advice import Finding
from shardpipe.packing.coordinates import has_coordinates, is_named_for_coordinates
from shardpipe.storage.compression import unzip_member
from shardpipe.storage.locations.splits import words

MAX_MASK_VALUES = 64  # a grey picture with more is a photo or a depth map, and may be blended
MIN_MAP_SIDE = 16  # an array with a shorter side is a camera matrix or a list of boxes
CHANCE = 0.01  # up to this share of captions may happen to be rows of numbers


def undeclared(extension: str, data: bytes, geometry: Geometry) -> Iterator[Finding]:
    """For a member of which neither a flag nor the manifest says what it is."""
    kind, before, quoted = kind_of(extension), geometry.original, shlex.quote(extension)
    whose = f"Samples whose .{extension}"
    if kind == "picture":
        if _is_mask(extension, unzip_member(extension, data)):
            way_on = f"Pass --mask {quoted} to keep its values, or --pair {quoted} to blend them."
            yield Finding(f"{whose} may be a mask", way_on, 0)
        return
    if before == geometry.target or extension == NAME:
        return
    copy = (
        f"or pass --copy {quoted} to keep it as it is, for the original picture whose size and "
        "crop are in fit.json."
    )
    shape = shape_of(extension, data) if kind == "array" else ()
    if _covers(shape[:2], before):
        way_on = f"Pass --mask {quoted} to give it the picture's crop, {copy}"
        yield Finding(f"{whose} has the picture's shape", way_on, 0)
    elif has_coordinates(extension, data, cropped=geometry.scaled != geometry.target):
        as_yolo = "If they are YOLO labels, pass --yolo. " if kind == "text" else ""
        may_be_caption = kind == "text" and not is_named_for_coordinates(extension)
        yield Finding(
            f"{whose} has boxes or points that --resize cannot move",
            f"{as_yolo}Pack without --resize, {copy}",
            CHANCE if may_be_caption else 0,
        )
    # An array with its channels first is no mask that --mask takes.
    elif _covers(shape[-2:], before) or (
        codec_for(extension) is BYTES and "mask" in words(extension)
    ):
        yield Finding(
            f"{whose} has a map that --resize cannot crop", f"Pack without --resize, {copy}", 0
        )


def has_deep_values(extension: str, data: bytes) -> bool:
    """Whether it is a picture whose values would not survive as 8-bit colours."""
    if kind_of(extension) != "picture":
        return False
    with open_picture(unzip_member(extension, data)) as image:
        return image.mode[0] in "IF"


def _is_mask(extension: str, data: bytes) -> bool:
    if {"mask", "seg", "segmentation", "label", "labels"}.intersection(words(extension)):
        return True
    with open_picture(data) as image:
        if image.mode == "L":
            return image.format != "JPEG" and image.getcolors(MAX_MASK_VALUES) is not None
        return image.mode in ("1", "P")


def _covers(sides: tuple[int, ...], size: tuple[int, ...]) -> bool:
    """Whether an array's two sides are the picture's, at any scale."""
    if len(sides) != 2 or (sides != size and min(sides) < MIN_MAP_SIDE):
        return False
    return bool(same_ratio(sides, size))
