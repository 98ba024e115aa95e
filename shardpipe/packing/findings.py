"""Members that hold something else than their name says, or that a resize leaves behind."""

import json
import re
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from shardpipe.codecs.base import Context
from shardpipe.codecs.table import codec_for, is_spatial, kind_of, preference, shape_of
from shardpipe.codecs.text import read_text
from shardpipe.formats.limits import unzipped
from shardpipe.formats.pictures import open_picture
from shardpipe.manifest.packed import NAME
from shardpipe.packing.advice import advice_line
from shardpipe.packing.labels import NUMBER
from shardpipe.packing.sample import Members
from shardpipe.packing.words import words

MAX_MASK_VALUES = 64  # a grey picture with more is a photo or a depth map, and may be blended
MIN_MAP_SIDE = 16  # an array with a shorter side is a camera matrix or a list of boxes

_PLACES = frozenset(
    {"bbox", "bboxes", "box", "boxes", "bndbox", "polygon", "polygons", "segmentation"}
    | {"keypoints", "landmarks", "xmin", "xyxy", "xywh"}
)
_XML_PLACES = re.compile(rb"<(bndbox|box|polygon|polyline|points|keypoints)[\s>]")
_NUMBERS = re.compile(r"[\s\[\](),.-]*\d[\d\s\[\](),.e-]*")


class Finding(NamedTuple):
    what: str
    way_out: str
    least_share: float = 0  # of all samples, below which it is chance


class Findings:
    """Counts what looks wrong in the samples that are packed.

    `caption_files` says that `txt` comes from a file beside the picture, and so is a guess.
    """

    def __init__(self, caption_files: bool, masks: frozenset[str]) -> None:
        self._caption_files, self._masks = caption_files, masks
        self._samples = 0
        self._counts: Counter[Finding] = Counter()
        self._first: dict[Finding, str] = {}

    def look(self, members: Members, fitted: Members | None) -> list[Finding]:
        """At a sound sample, and at what --resize made of it. This runs on any thread."""
        found = (
            list(_in_caption(members["txt"])) if self._caption_files and "txt" in members else []
        )
        return found + (list(self._left_behind(members, fitted)) if fitted else [])

    def add(self, origin: str, found: list[Finding]) -> None:
        self._samples += 1
        self._counts.update(found)
        for finding in found:
            self._first[finding] = min(origin, self._first.get(finding, origin))

    def advice(self) -> Iterator[str]:
        for finding, count in sorted(self._counts.items()):
            if count >= finding.least_share * self._samples:
                yield advice_line(finding.what, count, self._first[finding], finding.way_out)

    def _left_behind(self, members: Members, fitted: Members) -> Iterator[Finding]:
        others = [name for name in members if name not in self._masks and name != NAME]
        main = min(filter(is_spatial, others), key=preference)
        before, after = shape_of(main, members[main]), shape_of("jpg", fitted["jpg"])
        for extension in others:
            kind, data = kind_of(extension), members[extension]
            declare = f"If it is a mask, pass --mask {extension}."
            if kind == "picture":
                if extension != main and _is_mask(extension, unzipped(extension, data)):
                    yield Finding(f"Samples whose .{extension} was blended to 8-bit RGB", declare)
            elif before == after:
                continue
            elif kind == "array" and _covers(shape_of(extension, data)[:2], before):
                yield Finding(f"Samples whose .{extension} did not get the picture's crop", declare)
            elif _has_places(extension, data, before, after):
                yield Finding(
                    f"Samples whose .{extension} has boxes, points or a map that --resize left "
                    "as they were",
                    "They describe the original picture, whose size and crop are in fit.json. "
                    "Convert them by it, or pack without --resize.",
                    0.01 if kind == "text" else 0,
                )


def _in_caption(data: bytes) -> Iterator[Finding]:
    text = read_text(data)
    if not text.strip():
        yield Finding("Samples whose caption file is empty", "Their txt is empty too.")
    elif _coordinates(text):
        yield Finding(
            "Samples whose .txt holds rows of numbers, as YOLO labels do",
            "It comes in a batch as text, like a caption, and follows no crop or flip.",
            0.01,
        )


def _coordinates(text: str) -> list[float]:
    """The numbers after the first of each line, if all are boxes or polygons with a class."""
    numbers: list[float] = []
    for line in filter(str.strip, text.splitlines()):
        cells = line.replace(",", " ").split()
        found = [float(cell) for cell in cells if NUMBER.fullmatch(cell)]
        if len(found) < 4 or len(found) < 0.8 * len(cells):
            return []
        numbers += found[1:]
    return numbers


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


def _has_places(
    extension: str, data: bytes, before: tuple[int, ...], after: tuple[int, ...]
) -> bool:
    kind = kind_of(extension)
    if kind == "text":
        numbers = _coordinates(read_text(unzipped(extension, data)))
        cropped = before[0] * after[1] != before[1] * after[0]
        return bool(numbers) and (cropped or max(numbers) > 2)  # shares of a side survive a scaling
    if kind == "json":
        return _in_json(codec_for(extension).decode(unzipped(extension, data), Context()))
    if kind == "array":  # channels first, which --mask does not take
        return _covers(shape_of(extension, data)[-2:], before) or _names_places(extension)
    if extension.endswith("xml"):
        return bool(_XML_PLACES.search(data))
    return _names_places(extension) or "mask" in words(extension)


def _in_json(document: object) -> bool:
    pending = [document]
    while pending:
        value = pending.pop()
        if isinstance(value, dict):
            if any(_holds_places(key, inner) for key, inner in value.items()):
                return True
            pending += value.values()
        elif isinstance(value, list):
            pending += value
    return False


def _holds_places(key: str, value: object) -> bool:
    if "".join(words(key)) == "xmin":
        return value is not None
    if not _names_places(key) and key != "points":
        return False
    if isinstance(value, str):  # from a CSV
        return "," in value and bool(_NUMBERS.fullmatch(value))
    return isinstance(value, list | dict) and any(map(str.isdigit, json.dumps(value)))


def _names_places(name: str) -> bool:
    return not _PLACES.isdisjoint(words(name))
