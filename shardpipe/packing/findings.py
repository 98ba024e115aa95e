"""Members that hold something else than their name says, or that a resize leaves behind."""

from collections import Counter
from collections.abc import Iterator

from shardpipe.codecs.table import BYTES, codec_for, kind_of, shape_of
from shardpipe.codecs.text import read_text
from shardpipe.errors import ShardpipeError, printable
from shardpipe.formats.limits import unzipped
from shardpipe.formats.pictures import open_picture
from shardpipe.geometry import Geometry
from shardpipe.manifest.packed import NAME
from shardpipe.packing.advice import Finding, advice_line
from shardpipe.packing.coordinates import has_coordinates, is_named_for_coordinates, rows_of_numbers
from shardpipe.packing.words import words

MAX_MASK_VALUES = 64  # a grey picture with more is a photo or a depth map, and may be blended
MIN_MAP_SIDE = 16  # an array with a shorter side is a camera matrix or a list of boxes
CHANCE = 0.01  # up to this share of captions may happen to be rows of numbers


class Findings:
    """A count of what was noticed in the samples, of which there are `total`."""

    def __init__(self, total: int) -> None:
        self._total = total
        self._counts: Counter[Finding] = Counter()
        self._first: dict[Finding, str] = {}

    def add(self, origin: str, found: list[Finding]) -> None:
        self._counts.update(found)
        for finding in found:
            self._first[finding] = min(origin, self._first.get(finding, origin))
            if finding.stops and self._is_common(finding):
                cause = f"{finding.what}, such as {origin}, stopped the run. {finding.way_out}"
                raise ShardpipeError(printable(f"{cause} Nothing was written."))

    def advice(self) -> Iterator[str]:
        for finding, count in sorted(self._counts.items()):
            if finding.stops or self._is_common(finding):
                yield advice_line(finding.what, count, self._first[finding], finding.way_out)

    def _is_common(self, finding: Finding) -> bool:
        return self._counts[finding] >= finding.least_share * self._total


def in_caption(data: bytes) -> Iterator[Finding]:
    """For a `txt` that is whatever file lay beside the picture."""
    text = read_text(data)
    if not text.strip():
        yield Finding("Samples whose caption file is empty", "Their txt is empty too.")
    elif rows_of_numbers(text):
        yield Finding(
            "Samples whose .txt holds rows of numbers, as YOLO labels do",
            "It comes in a batch as text, like a caption. To pack it as boxes, pass --yolo.",
            CHANCE,
        )


def left_behind(extension: str, data: bytes, geometry: Geometry) -> Iterator[Finding]:
    """For a member that --resize treats as neither a mask nor boxes."""
    kind, before = kind_of(extension), geometry.original
    declare = f"If it is a mask, pass --mask {extension}."
    if kind == "picture":
        if _is_mask(extension, unzipped(extension, data)):
            yield Finding(f"Samples whose .{extension} was blended to 8-bit RGB", declare)
        return
    if before == geometry.target or extension == NAME:
        return
    shape = shape_of(extension, data) if kind == "array" else ()
    if _covers(shape[:2], before):
        yield Finding(f"Samples whose .{extension} did not get the picture's crop", declare)
    elif has_coordinates(extension, data, cropped=geometry.scaled != geometry.target):
        as_yolo = "If they are YOLO labels, pass --yolo. " if kind == "text" else ""
        may_be_caption = kind == "text" and not is_named_for_coordinates(extension)
        yield Finding(
            f"Samples whose .{extension} has boxes or points that --resize cannot move",
            f"{as_yolo}Pack without --resize, or pass --copy {extension} to keep them as they are, "
            "for the original picture whose size and crop are in fit.json.",
            CHANCE if may_be_caption else 0,
            stops=True,
        )
    # An array with its channels first is no mask that --mask takes.
    elif _covers(shape[-2:], before) or (
        codec_for(extension) is BYTES and "mask" in words(extension)
    ):
        yield Finding(
            f"Samples whose .{extension} has a map that --resize left as it was",
            "It describes the original picture, whose size and crop are in fit.json. Convert it "
            "by these, or pack without --resize.",
        )


def _is_mask(extension: str, data: bytes) -> bool:
    if {"mask", "seg", "segmentation", "label", "labels"}.intersection(words(extension)):
        return True
    with open_picture(data) as image:
        if image.mode == "L":
            return image.format != "JPEG" and image.getcolors(MAX_MASK_VALUES) is not None
        return image.mode in ("1", "P", "F") or image.mode.startswith("I")


def _covers(sides: tuple[int, ...], size: tuple[int, ...]) -> bool:
    """Whether an array's two sides are the picture's, at any scale and give or take a pixel."""
    if len(sides) != 2 or (sides != size and min(sides) < MIN_MAP_SIDE):
        return False
    return abs(sides[0] * size[1] - sides[1] * size[0]) <= max(size)
