"""One image's COCO annotations as `boxes.json`, in the pixels of the upright picture."""

import json
import math
from collections.abc import Container, Iterator
from itertools import accumulate
from pathlib import Path
from typing import Any, NamedTuple

from shardpipe.codecs.picture.header import Header, picture_header
from shardpipe.geometry import same_ratio
from shardpipe.packing.sample import Members

Object = dict[str, Any]  # of JSON


def boxes_member(
    path: Path,
    classes: Container[int],
    drawn_on: str | None,
    image: Object,
    annotations: list[Object],
    extension: str,
    members: Members,
) -> bytes:
    """`members[extension]` is the picture, and `drawn_on` the value of --boxes-on."""
    header = picture_header(members[extension])
    try:
        frame = _frame(image, header, drawn_on) if annotations else _Frame(*header.upright[::-1])
    except ValueError as error:
        raise ValueError(f"{path}, image {image['id']}: {error}") from None
    objects: Object = {"boxes": [], "labels": []}
    crowd: Object = {"boxes": [], "labels": []}
    for annotation in annotations:
        group = crowd if is_crowd(annotation) else objects
        try:
            group["boxes"].append(frame.place(*_bbox(annotation)))
            group["labels"].append(label := whole(annotation, "category_id"))
            if classes and label not in classes:
                raise ValueError(f"its category_id, {label}, is none of the file's categories")
        except ValueError as error:
            raise ValueError(f"{path}, {named(annotation)}: {error}") from None
    document = {"format": "xywh", **objects, "image_id": image["id"], "crowd": crowd}
    return json.dumps(document).encode()


class _Frame(NamedTuple):
    """The picture as the annotation file knows it, and the way from there to the upright one."""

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
        x = self.width - x - width if self.orientation in (2, 3, 7, 8) else x
        y = self.height - y - height if self.orientation in (3, 4, 6, 7) else y
        if self.orientation > 4:
            x, y, width, height = y, x, height, width
        if self.scale == (1, 1):
            return [x, y, width, height]
        sides = zip((x, y, width, height), self.scale * 2, strict=True)
        return [round(value * factor, 4) for value, factor in sides]


def _frame(image: Object, header: Header, drawn_on: str | None) -> _Frame:
    """The annotated size mostly shows whether boxes were drawn before the EXIF turn."""
    rows, columns = header.upright
    width, height = (_number(image.get(side) or 0, side) for side in ("width", "height"))
    turn, frames = header.orientation, {}
    for name, orientation in {"upright": 1, "stored": turn}.items():
        sides = (rows, columns) if orientation > 4 else (columns, rows)
        size = (width, height) if min(width, height) > 0 else sides  # some tools leave them out
        if same_ratio(size, sides):
            across, down = size[::-1] if orientation > 4 else size
            frames[name] = _Frame(size[0], size[1], orientation, (columns / across, rows / down))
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


def _bbox(annotation: Object) -> list[float]:
    bbox = annotation.get("bbox")
    if not isinstance(bbox, list) or len(bbox) != 4:
        raise ValueError(f"a bbox is [x, y, width, height], not {str(bbox)[:60]}")
    box = [_number(value, "bbox") for value in bbox]
    if min(box[2:]) < 0:
        raise ValueError(f"a bbox's width and height are at least 0, not {min(box[2:]):g}")
    attributes = annotation.get("attributes")
    degrees = attributes.get("rotation") if isinstance(attributes, dict) else None
    if not degrees or annotation.get("segmentation"):  # then the box is that of the outline
        return box
    # CVAT writes a box as it was before its turn about its centre.
    angle, (x, y, width, height) = math.radians(_number(degrees, "rotation")), box
    cos, sin = abs(math.cos(angle)), abs(math.sin(angle))
    across, down = width * cos + height * sin, width * sin + height * cos
    turned = x + (width - across) / 2, y + (height - down) / 2, across, down
    return [round(value, 4) for value in turned]


def outline_box(outline: Any) -> list[float] | None:
    """The bbox of a segmentation, which is polygons or a mask's runs. None if it is malformed."""
    try:
        if isinstance(outline, dict):
            xs, ys = zip(*_run_corners(outline["counts"], outline["size"][0]), strict=True)
        else:
            polygons = outline if isinstance(outline[0], list) else [outline]
            xs, ys = (tuple(v for polygon in polygons for v in polygon[n::2]) for n in (0, 1))
        return [min(xs), min(ys), max(xs) - min(xs), max(ys) - min(ys)]
    except (ArithmeticError, LookupError, TypeError, ValueError):
        return None


def _run_corners(counts: list[int] | str, rows: int) -> Iterator[tuple[int, int]]:
    """Runs go down the columns, and every second one is of the object."""
    ends = list(accumulate(_unpack_counts(counts) if isinstance(counts, str) else counts))
    for start, end in zip(ends[::2], ends[1::2], strict=False):
        if start < end:
            (left, top), (right, bottom) = divmod(start, rows), divmod(end - 1, rows)
            yield left, top if left == right else 0
            yield right + 1, bottom + 1 if left == right else rows


def _unpack_counts(text: str) -> list[int]:
    """Five bits to a letter, and a sixth for "more". From the fourth, counts are differences."""
    counts: list[int] = []
    value = shift = 0
    for code in (ord(letter) - 48 for letter in text):
        value, shift = value | (code & 31) << shift, shift + 5
        if not code & 32:
            value -= 1 << shift if code & 16 else 0
            counts.append(value + (counts[-2] if len(counts) > 2 else 0))
            value = shift = 0
    return counts


def _number(value: Any, name: str) -> float:
    try:
        if math.isfinite(number := float(value)):
            return number
    except (TypeError, ValueError, OverflowError):
        pass
    raise ValueError(f"its {name} needs a number, not {str(value)[:40]!r}")


def whole(item: Object, name: str) -> int:
    value = item.get(name)
    number = _number(value, name)
    if not number.is_integer() or abs(number) >= 2**63:
        raise ValueError(f"its {name} needs a whole number, not {value}")
    return value if type(value) is int else int(number)


def is_crowd(annotation: Object) -> bool:
    return any(annotation.get(name) in (1, "1") for name in ("iscrowd", "ignore"))


def named(annotation: Object) -> str:
    number = f"annotation {annotation['id']}" if "id" in annotation else "an annotation"
    return f"{number} of image {annotation.get('image_id')}"
