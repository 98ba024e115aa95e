"""Boxes and their extras moved to the image that --resize stores, or dropped by its crop."""

import json
from itertools import pairwise
from typing import Any, Literal

import numpy as np

from shardpipe.codecs.documents import read_text
from shardpipe.codecs.extras import read_corners, read_keypoints
from shardpipe.codecs.objects import move_keypoints
from shardpipe.codecs.outlines import (
    Runs,
    draw_outlines,
    measure_area,
    move_points,
    read_outline,
    write_outline,
)
from shardpipe.codecs.table import kind_of
from shardpipe.codecs.yolo import (
    MAX_SHARE,
    MIN_SHARE,
    Corners,
    YoloObject,
    read_objects,
    write_objects,
)
from shardpipe.geometry import Geometry, same_ratio
from shardpipe.manifest.format import COCO_BOXES, NAME, YOLO_BOXES
from shardpipe.packing.collection import Notice
from shardpipe.storage.compression import unzip_member

MIN_SIDE = 1e-6  # of what is left of a box, as a share of the image; YOLO lines hold no less

# Any other key might hold a value for each box, and fall out of step when one is dropped.
_LISTS = "boxes", "labels", "area", "segmentation", "keypoints", "corners"
_JSON_KEYS = frozenset({"format", "image_id", "crowd", *_LISTS})

_DROPPED = Notice(
    "Boxes that lay outside the crop of --resize", "They were dropped with their labels."
)
_CLIPPED = Notice("Boxes that reached past the crop of --resize", "They were clipped to it.")

BoxFormat = Literal["yolo", "xywh"]
Point = tuple[float, float]


def box_format(extension: str, data: bytes, yolo: bool) -> BoxFormat | None:
    """The format of a member whose boxes can be moved.

    Rows of numbers may mean anything, so text is YOLO's only by its name, or if `yolo` says so.
    """
    name = extension.removesuffix(".gz")
    try:
        if name == COCO_BOXES:
            # Without "format", the same keys may as well hold corners.
            document = json.loads(unzip_member(extension, data))
            known = isinstance(document, dict) and document.keys() <= _JSON_KEYS
            return "xywh" if known and document.get("format") == "xywh" else None
        if name == YOLO_BOXES or (yolo and kind_of(name) == "text" and name != NAME):
            objects = read_objects(read_text(unzip_member(extension, data)))
            return "yolo" if objects or name == YOLO_BOXES else None
    except ValueError:
        pass  # not of that format after all
    return None


def fit_box_member(form: BoxFormat, data: bytes, geometry: Geometry, found: list[Notice]) -> bytes:
    """The member for the image that `geometry` gives. What was cut off is added to `found`."""
    crop = _CropMap(geometry, found)
    if form == "yolo":
        if geometry.scaled == geometry.target:  # shares of a side survive a scaling
            return data
        moved = (_move_object(each, crop) for each in read_objects(read_text(data)))
        return write_objects(list(filter(None, moved))).encode()
    document = json.loads(data)
    try:
        for group in filter(None, (document, document.get("crowd"))):
            _move_group(group, crop, geometry)
    except (LookupError, TypeError, ValueError):
        raise ValueError(
            "it needs boxes of four numbers, and for each a label and any extras in COCO's form"
        ) from None
    return json.dumps(document).encode()


class _CropMap:
    """The map from shares of the original image to shares of the stored one."""

    def __init__(self, geometry: Geometry, found: list[Notice]) -> None:
        self._geometry, self._found = geometry, found

    def point(self, x: float, y: float) -> Point:
        geometry = self._geometry
        (rows, columns), (top, left) = geometry.scaled, geometry.corner
        return (x * columns - left) / geometry.target[1], (y * rows - top) / geometry.target[0]

    def box(self, corners: Corners) -> Corners | None:
        """What is left of it, if anything."""
        moved = *self.point(*corners[:2]), *self.point(*corners[2:])
        x0, y0, x1, y1 = map(_clamp, moved)
        if min(x1 - x0, y1 - y0) < MIN_SIDE:
            self._found.append(_DROPPED)
            return None
        if min(moved) < -MIN_SIDE or max(moved) > 1 + MIN_SIDE:
            self._found.append(_CLIPPED)
        return x0, y0, x1, y1


def _move_group(group: dict[str, Any], crop: _CropMap, geometry: Geometry) -> None:
    (rows, columns), (height, width) = geometry.original, geometry.target
    stored = {key: group[key] for key in _LISTS if key in group or key == "labels"}
    group.update({key: [] for key in stored}, area=[])
    for values in zip(*stored.values(), strict=True):
        item = dict(zip(stored, values, strict=True))
        x, y, w, h = item["boxes"]
        if left := crop.box((x / columns, y / rows, (x + w) / columns, (y + h) / rows)):
            x0, y0, x1, y1 = left
            box = x0 * width, y0 * height, (x1 - x0) * width, (y1 - y0) * height
            item |= _move_extras(item, geometry) | {"boxes": [round(value, 4) for value in box]}
            for key, value in item.items():
                group[key].append(value)


def _move_extras(item: dict[str, Any], geometry: Geometry) -> dict[str, Any]:
    """Polygons and corners stay whole, since a stream clips what it draws.

    The area stays that in the original, to which a batch's `affine` leads back.
    """
    moved: dict[str, Any] = {}
    if isinstance(outline := read_outline(item.get("segmentation")), Runs):
        if not same_ratio(outline.size, geometry.original):
            raise ValueError
        draw_outlines([outline], geometry, mask := np.zeros((1, *geometry.target), np.uint8))
        moved["segmentation"] = write_outline(Runs.of_mask(mask[0]))
    elif outline:
        polygons = (move_points(polygon, geometry).round(4) for polygon in outline)
        moved["segmentation"] = write_outline(tuple(polygons))
    if (corners := read_corners(item.get("corners"))) is not None:
        moved["corners"] = move_points(corners, geometry).round(4).ravel().tolist()
    if item.get("keypoints"):
        keypoints = move_keypoints(read_keypoints(item["keypoints"]), geometry)
        moved["keypoints"] = keypoints.round(4).ravel().tolist()
    if item.get("area") is None:
        _, _, width, height = item["boxes"]
        area = measure_area(outline, geometry.original) if outline else width * height
        moved["area"] = round(area, 4)
    return moved


def _move_object(item: YoloObject, crop: _CropMap) -> YoloObject | None:
    if not (left := crop.box(item.corners)):
        return None
    x0, y0, x1, y1 = left
    numbers, rest = [(x0 + x1) / 2, (y0 + y1) / 2, x1 - x0, y1 - y0], item.numbers[4:]
    if item.shape == "polygon":
        corners = list(map(crop.point, item.numbers[::2], item.numbers[1::2]))
        numbers = _whole_corners(corners) if len(corners) == 4 else _clipped_polygon(corners)
    elif item.shape == "keypoints":
        points = map(crop.point, rest[::3], rest[1::3])
        for (x, y), visibility in zip(points, rest[2::3], strict=True):
            seen = visibility and 0 <= x <= 1 and 0 <= y <= 1
            numbers += (x, y, visibility) if seen else (0, 0, 0)
    return item._replace(numbers=tuple(numbers))


def _whole_corners(points: list[Point]) -> list[float]:
    """Four corners may be a turned box, which clipping would make something else."""
    numbers = [value for point in points for value in point]
    if not MIN_SHARE < min(numbers) <= max(numbers) < MAX_SHARE:
        raise ValueError(
            "four corners reach too far past the crop to be stored. Give --resize a bucket that "
            "is nearer to the picture's shape"
        )
    return numbers


def _clipped_polygon(points: list[Point]) -> list[float]:
    """Cut each edge where it crosses a side of the image, and press what is outside to that side.

    This keeps both the area inside and the clipped bounding box, which a stream would give.
    """
    numbers = []
    for (x0, y0), (x1, y1) in pairwise([*points, points[0]]):
        crossings = sorted(
            (side - start) / (end - start)
            for start, end in ((x0, x1), (y0, y1))
            for side in (0, 1)
            if min(start, end) < side < max(start, end)
        )
        for share in (0, *crossings):
            numbers += [_clamp(x0 + share * (x1 - x0)), _clamp(y0 + share * (y1 - y0))]
    if len(numbers) == 6 and numbers[-1] == 1:  # or it could be a box and a track's number
        numbers += numbers[:2]
    return numbers


def _clamp(share: float) -> float:
    return min(max(share, 0.0), 1.0)
