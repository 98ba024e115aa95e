"""One image's COCO annotations as `boxes.json`, in the pixels of the upright picture."""

import json
import math
from pathlib import Path
from typing import Any, NamedTuple

from shardpipe.formats.pictures.header import Header, picture_header
from shardpipe.packing.advice import Finding
from shardpipe.packing.sample import Members, same_ratio

_TURNED = Finding(
    "Pictures whose annotated width and height are those before their EXIF turn",
    "Their boxes were turned with them. If the boxes were drawn on the upright picture, swap "
    "width and height in the annotation file.",
)
_SCALED = Finding(
    "Pictures that are larger or smaller than their annotated width and height",
    "Their boxes were scaled to fit them.",
)
_TAKEN_AS_UPRIGHT = Finding(
    "Pictures with an EXIF turn, whose annotated size would fit them either way up",
    "Their boxes were taken as drawn on the upright picture. If they were not, remove the tag.",
)

Object = dict[str, Any]  # of JSON


def boxes_member(
    path: Path,
    image: Object,
    annotations: list[Object],
    extension: str,
    members: Members,
    found: list[Finding],
) -> bytes:
    """`members[extension]` is the picture, and `path` the annotation file."""
    header = picture_header(members[extension])
    try:
        frame = _frame(image, header) if annotations else _Frame(*header.upright[::-1])
    except ValueError as error:
        raise ValueError(f"{path}, image {image['id']}: {error}") from None
    if frame.orientation > 1:
        found.append(_TURNED)
    elif annotations and header.orientation > 1:
        sideways = header.orientation > 4 and frame.width != frame.height
        if not (sideways and image.get("width")):
            found.append(_TAKEN_AS_UPRIGHT)
    if frame.scale != (1, 1):
        found.append(_SCALED)
    objects: Object = {"boxes": [], "labels": []}
    crowd: Object = {"boxes": [], "labels": []}
    for annotation in annotations:
        group = crowd if is_crowd(annotation) else objects
        try:
            group["boxes"].append(frame.place(*_bbox(annotation)))
            group["labels"].append(whole(annotation, "category_id"))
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
        if self.orientation > 4:
            if x + width > self.width + 1 or y + height > self.height + 1:
                raise ValueError(
                    f"its bbox leaves the annotated {self.width:g}x{self.height:g}, which is the "
                    "picture before its EXIF turn. If it was drawn upright, swap width and height"
                )
            x = self.width - x - width if self.orientation in (7, 8) else x
            y = self.height - y - height if self.orientation in (6, 7) else y
            x, y, width, height = y, x, height, width
        if self.scale == (1, 1):
            return [x, y, width, height]
        sides = zip((x, y, width, height), self.scale * 2, strict=True)
        return [round(value * factor, 4) for value, factor in sides]


def _frame(image: Object, header: Header) -> _Frame:
    rows, columns = header.upright
    width, height = (_number(image.get(side) or 0, side) for side in ("width", "height"))
    if min(width, height) <= 0:  # some tools do not fill them in
        return _Frame(columns, rows)
    if same_ratio((height, width), header.upright):
        return _Frame(width, height, 1, (columns / width, rows / height))
    if header.orientation > 4 and same_ratio((width, height), header.upright):
        return _Frame(width, height, header.orientation, (columns / height, rows / width))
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
    return box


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
