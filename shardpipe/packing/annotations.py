"""An image's COCO annotations as its `boxes.json`, in the pixels of the upright image."""

import json
import math
from collections.abc import Container, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from shardpipe.codecs.extras import read_area, read_keypoints
from shardpipe.codecs.objects import Mirror
from shardpipe.codecs.outlines import (
    Floats,
    Outline,
    Runs,
    find_extent,
    read_outline,
    to_mask,
    write_numbers,
    write_outline,
)
from shardpipe.codecs.picture.common import Header
from shardpipe.codecs.picture.header import picture_header
from shardpipe.geometry import same_ratio
from shardpipe.packing.collection import Members

JsonObject = dict[str, Any]


class Segmentation(NamedTuple):
    """That of an annotation. As Python lists, those of a file would take gigabytes."""

    outline: Outline | None  # None if it is malformed
    is_mask: bool


def compact_segmentation(item: JsonObject) -> JsonObject:
    """For each object of the file, as it is parsed."""
    stored = item.pop("segmentation", None)
    try:
        if not (outline := read_outline(stored)):
            return item
    except ValueError:
        outline = None
    item["segmentation"] = Segmentation(outline, isinstance(stored, dict))
    if outline and item.get("bbox") in (None, [], [0, 0, 0, 0]) and (box := find_extent(outline)):
        item["bbox"] = [box[0], box[1], box[2] - box[0], box[3] - box[1]]
    return item


def parse_extras(annotation: JsonObject) -> Iterator[str]:
    """Parse its keypoints and its area. Yields the keys that are malformed, which it removes."""
    for key, read in ("keypoints", read_keypoints), ("area", read_area):
        if key in annotation:
            try:
                annotation[key] = read(annotation[key])
            except ValueError:
                del annotation[key]
                yield key
    if "segmentation" in annotation and not annotation["segmentation"].outline:
        yield "segmentation"


def find_extra_keys(annotations: Sequence[JsonObject], keypoints: int) -> Iterator[str]:
    """Those that each `boxes.json` gets, since some annotation has a value for them."""
    for key in "area", "segmentation":
        if any(key in annotation for annotation in annotations):
            yield key
    yield from ["keypoints"] * bool(keypoints)
    yield from ["corners"] * any(map(_rotation, annotations))


class MemberMaker(NamedTuple):
    """What holds for all images of a file."""

    path: Path
    classes: Container[int]
    drawn_on: str | None  # the value of --boxes-on
    extra_keys: Sequence[str]
    keypoints: int  # the most that an object has
    mirror: Mirror | None

    def make(
        self, image: JsonObject, annotations: list[JsonObject], extension: str, members: Members
    ) -> bytes:
        """`members[extension]` is the image."""
        header = picture_header(members[extension])
        try:
            frame = (
                _match_annotated_size(image, header, self.drawn_on)
                if annotations
                else _AnnotatedImage(*header.upright[::-1])
            )
        except ValueError as error:
            raise ValueError(f"{self.path}, image {image['id']}: {error}") from None
        keys = "boxes", "labels", *self.extra_keys
        objects: JsonObject = {key: [] for key in keys}
        crowd: JsonObject = {key: [] for key in keys}
        for annotation in annotations:
            try:
                values = self._describe(annotation, frame)
            except ValueError as error:
                cause = f"{self.path}, {describe_annotation(annotation)}: {error}"
                raise ValueError(cause) from None
            for key, column in (crowd if is_crowd(annotation) else objects).items():
                column.append(values.get(key))
        document = {"format": "xywh", **objects, "image_id": image["id"], "crowd": crowd}
        return json.dumps(document).encode()

    def _describe(self, annotation: JsonObject, frame: "_AnnotatedImage") -> JsonObject:
        """Its value for each key of the member."""
        box, label = _bbox(annotation), whole_number(annotation, "category_id")
        if self.classes and label not in self.classes:
            raise ValueError(f"its category_id, {label}, is none of the file's categories")
        values: JsonObject = {"labels": label}
        if "segmentation" in annotation:  # then the box is that of the outline, whatever its turn
            outline = annotation["segmentation"].outline
            values["segmentation"] = outline and write_outline(frame.place_outline(outline))
        elif "corners" in self.extra_keys:
            degrees = _number(_rotation(annotation) or 0, "rotation")
            corners = _turn_box(box, degrees)
            values["corners"] = frame.place_points(corners).ravel().tolist()
            if degrees:
                box = np.r_[corners.min(axis=0), np.ptp(corners, axis=0)].round(4).tolist()
        values["boxes"] = frame.place(*box)
        if annotation.get("area") is not None:
            values["area"] = round(annotation["area"] * math.prod(frame.scale), 4)
        if len(own := annotation.get("keypoints", ())):
            keypoints = np.zeros((self.keypoints, 3))
            keypoints[: len(own)] = np.c_[frame.place_points(own[:, :2]), own[:, 2]]
            keypoints[keypoints[:, 2] <= 0] = 0
            if self.mirror and frame.orientation in (2, 4, 5, 7):  # those that mirror the image
                keypoints = keypoints[list(self.mirror)]
            values["keypoints"] = write_numbers(keypoints)
        return values


class _AnnotatedImage(NamedTuple):
    """The image as the annotation file knows it, and the way from there to the upright one."""

    width: float
    height: float
    orientation: int = 1  # EXIF's, if the boxes have yet to be turned
    scale: tuple[float, float] = (1, 1)  # of x and y, after the turn

    def place(self, x: float, y: float, width: float, height: float) -> list[float]:
        if x > self.width or y > self.height or min(x + width, y + height) < 0:
            raise ValueError(f"its bbox lies outside the picture, {self.width:g}x{self.height:g}")
        if self.orientation > 4 and (x + width > self.width + 1 or y + height > self.height + 1):
            raise ValueError(
                f"its bbox leaves the annotated {self.width:g}x{self.height:g}, which is the "
                "picture before its EXIF turn. If it was drawn upright, swap width and height"
            )
        x = self.width - x - width if self._reversed[0] else x
        y = self.height - y - height if self._reversed[1] else y
        if self.orientation > 4:
            x, y, width, height = y, x, height, width
        if self.scale == (1, 1):
            return [x, y, width, height]
        sides = zip((x, y, width, height), self.scale * 2, strict=True)
        return [round(value * factor, 4) for value, factor in sides]

    def place_points(self, points: Floats) -> Floats:
        """[N, x and y]."""
        if self.orientation > 1:
            points = np.where(self._reversed, (self.width, self.height) - points, points)
        return ((points[:, ::-1] if self.orientation > 4 else points) * self.scale).round(4)

    def place_outline(self, outline: Outline) -> Outline:
        if not isinstance(outline, Runs):
            return tuple(map(self.place_points, outline))
        if self.orientation == 1:  # a mask keeps its own scale
            return outline
        across, down = (-1 if is_reversed else 1 for is_reversed in self._reversed)
        mask = to_mask(outline)[::down, ::across]
        return Runs.of_mask(mask.T if self.orientation > 4 else mask)

    @property
    def _reversed(self) -> tuple[bool, bool]:
        """Whether x and y run the other way, before any swap of the two."""
        return self.orientation in (2, 3, 7, 8), self.orientation in (3, 4, 6, 7)


def _match_annotated_size(
    image: JsonObject, header: Header, drawn_on: str | None
) -> _AnnotatedImage:
    """The annotated size mostly shows whether boxes were drawn before the EXIF turn."""
    rows, columns = header.upright
    width, height = (_number(image.get(side) or 0, side) for side in ("width", "height"))
    turn, frames = header.orientation, {}
    for name, orientation in {"upright": 1, "stored": turn}.items():
        sides = (rows, columns) if orientation > 4 else (columns, rows)
        size = (width, height) if min(width, height) > 0 else sides  # some tools leave them out
        if same_ratio(size, sides):
            across, down = size[::-1] if orientation > 4 else size
            frames[name] = _AnnotatedImage(
                size[0], size[1], orientation, (columns / across, rows / down)
            )
    if len(set(frames.values())) == 1:
        return frames.popitem()[1]
    if frames and drawn_on:
        return frames[drawn_on]
    if frames:
        raise ValueError(
            "its EXIF tag turns the picture, and its annotated size fits either way. Say which "
            "picture the boxes were drawn on, with --boxes-on upright or --boxes-on stored"
        )
    raise ValueError(
        f"it is annotated as {width:g}x{height:g}, and the picture is {columns}x{rows}, so its "
        "boxes would not fit. Give the picture that was annotated, or correct width and height"
    )


def _bbox(annotation: JsonObject) -> list[float]:
    bbox = annotation.get("bbox")
    if not isinstance(bbox, list) or len(bbox) != 4:
        raise ValueError(f"a bbox is [x, y, width, height], not {str(bbox)[:60]}")
    box = [_number(value, "bbox") for value in bbox]
    if min(box[2:]) < 0:
        raise ValueError(f"a bbox's width and height are at least 0, not {min(box[2:]):g}")
    return box


def _rotation(annotation: JsonObject) -> Any:
    attributes = annotation.get("attributes")
    return attributes.get("rotation") if isinstance(attributes, dict) else None


def _turn_box(box: Sequence[float], degrees: float) -> Floats:
    """Its corners. CVAT writes a box as it was before a clockwise turn about its centre."""
    x, y, width, height = box
    cos, sin = math.cos(math.radians(degrees)), math.sin(math.radians(degrees))
    offsets = np.array([[-1, -1], [1, -1], [1, 1], [-1, 1]]) * (width / 2, height / 2)
    centre = x + width / 2, y + height / 2
    corners: Floats = offsets @ np.array([[cos, sin], [-sin, cos]]) + centre
    return corners


def _number(value: Any, name: str) -> float:
    try:
        if math.isfinite(number := float(value)):
            return number
    except (TypeError, ValueError, OverflowError):
        pass
    raise ValueError(f"its {name} needs a number, not {str(value)[:40]!r}")


def whole_number(item: JsonObject, name: str) -> int:
    value = item.get(name)
    number = _number(value, name)
    if not number.is_integer() or abs(number) >= 2**63:
        raise ValueError(f"its {name} needs a whole number, not {value}")
    return value if type(value) is int else int(number)


def is_crowd(annotation: JsonObject) -> bool:
    return any(annotation.get(name) in (1, "1") for name in ("iscrowd", "ignore"))


def describe_annotation(annotation: JsonObject) -> str:
    number = f"annotation {annotation['id']}" if "id" in annotation else "an annotation"
    return f"{number} of image {annotation.get('image_id')}"
