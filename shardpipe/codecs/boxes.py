"""The objects that a member lists: boxes, labels, and the extras that a field asks for."""

import re
from collections.abc import Mapping, Sequence
from typing import Any, Literal, get_args

import numpy as np
from numpy.typing import NDArray

from shardpipe.codecs.base import Codec, Context
from shardpipe.codecs.documents import PathNotFound, read_text, value_at
from shardpipe.codecs.extras import MAX_NUMBER, ExtrasReader, Listed, as_list, as_numbers
from shardpipe.codecs.objects import Extra, Mirror, Objects, join_extras, make_target, no_objects
from shardpipe.codecs.outlines import Floats, Ints
from shardpipe.codecs.yolo import MAX_SHARE, MIN_SHARE, YoloObject, read_objects
from shardpipe.geometry import Geometry, Size

Format = Literal["xyxy", "xywh", "yolo"]

# Beside boxes that have no "labels", one of these means that 0 for all would be wrong.
_LIKE_LABELS = r"(gt_|class_)?(labels?|cls|class(es)?|categor(y|ies))(_?(ids?|names?))?"
_FORMATS = get_args(Format)
_OTHER_KEYS = {"segmentation": ("segmentations", "masks"), "area": ("areas",)}


class BoxesIn(Codec):
    """The boxes in YOLO text or, given the codec of a `document` such as JSON, in that."""

    name = "boxes"
    joins_tiles = True

    def __init__(
        self,
        document: Codec | None,
        format: Format,
        path: str | None,
        labels: str | Literal[False] | None,
        keypoints: int | None = None,
        extras: Sequence[Extra] = (),
        mirror: Mirror | None = None,
    ) -> None:
        self._document, self._format, self._path, self._labels = document, format, path, labels
        self._keypoints, self._extras, self._mirror = keypoints, extras, mirror

    def decode(self, data: bytes, context: Context) -> dict[str, Any]:
        assert context.size  # a sample with no picture is left out
        geometry = context.geometry or Geometry.whole(context.size, context.size, context.flipped)
        return make_target([(self.read(data, context.size), geometry)], self._mirror)

    def decode_unplaced(self, data: bytes, context: Context) -> Objects:
        assert context.size
        return self.read(data, context.size)

    def join_tiles(
        self, tiles: Sequence[tuple[Any, Geometry]], out: NDArray[np.uint8] | None
    ) -> dict[str, Any]:
        return make_target(tiles, self._mirror, drops_remnants=True)

    def read(self, data: bytes, size: Size) -> Objects:
        """In the pixels of an upright picture of that size."""
        if self._document and data.strip():
            return self._from_document(self._document.decode(data, Context()), size)
        lines = read_objects(read_text(data), self._keypoints)
        boxes = np.array([line.corners for line in lines], np.float64).reshape(-1, 4)
        labels = np.array([line.label for line in lines], np.int64)

        def listed(key: str) -> list[Any]:
            return list(lines.values()) if key == "index" else [_in_line(x, key) for x in lines]

        return self._add_extras(boxes, labels * (self._labels is not False), listed, size)

    def _from_document(self, document: Any, size: Size) -> Objects:
        path = self._path or ("boxes" if isinstance(document, Mapping) else None)
        objects, beside = self._read_group(document, path, self._labels, size)
        if "crowd" not in self._extras or not isinstance(beside.get("crowd"), Mapping):
            return objects
        # `pack` keeps crowd regions apart, so that nobody trains on them unawares.
        labels: Literal[False] | None = False if self._labels is False else None
        crowds, _ = self._read_group(beside["crowd"], "boxes", labels, size)
        extras = {n: join_extras(n, [own, crowds.extras[n]]) for n, own in objects.extras.items()}
        places = np.arange(len(objects.boxes) + len(crowds.boxes))
        extras["crowd"] = places >= len(objects.boxes)
        if "index" in extras:
            extras["index"] = places
        boxes = np.concatenate([objects.boxes, crowds.boxes])
        return Objects(boxes, np.concatenate([objects.labels, crowds.labels]), extras)

    def _read_group(
        self, document: Any, path: str | None, labels_path: str | Literal[False] | None, size: Size
    ) -> tuple[Objects, Mapping[Any, Any]]:
        """The objects whose boxes are at a path, and the keys beside those."""
        stored = as_list(_reach_argument(document, "path", path) if path else document)
        numbers = _parse_boxes(stored)
        parent, holder = _find_holder(document, path) if path else ("", {})
        first = holder[0] if isinstance(holder, list) and holder else holder
        beside = first if isinstance(first, Mapping) else {}
        stated = beside.get("format")
        if isinstance(stated, str) and stated in _FORMATS and stated != self._format:
            raise ValueError(f'it says "format": "{stated}", and is read as "{self._format}"')
        if labels_path is None and len(numbers):
            labels_path = _find_labels(beside, parent)
        labels = np.zeros(len(numbers), np.int64)
        if labels_path and len(numbers):
            labels = _parse_labels(_reach_argument(document, "labels", labels_path))
        if len(labels) != len(numbers):
            raise ValueError(f"there are {len(numbers)} box(es) and {len(labels)} label(s)")

        def listed(key: str) -> list[Any] | None:
            if key == "index":
                return list(range(len(numbers)))
            return _list_beside([beside] if _is_one_box(stored) else holder, key, len(labels))

        return self._add_extras(_to_corners(numbers, self._format), labels, listed, size), beside

    def _add_extras(self, boxes: Floats, labels: Ints, listed: Listed, size: Size) -> Objects:
        """With format="yolo", all coordinates come as shares of the picture."""
        if not len(boxes):
            return no_objects(self._extras, self._keypoints or 0)
        unit = size[::-1] if self._format == "yolo" else (1, 1)
        boxes = boxes if unit == (1, 1) else boxes * (unit * 2)
        if not self._extras:
            return Objects(boxes, labels, {})
        reader = ExtrasReader(boxes, listed, size, unit, self._keypoints)
        return Objects(boxes, labels, {name: getattr(reader, name)() for name in self._extras})


def _in_line(line: YoloObject, key: str) -> list[float] | None:
    """What a line of YOLO text has for a key of COCO's."""
    if (key, line.shape) == ("segmentation", "polygon"):
        return list(line.numbers)
    return list(line.numbers[4:]) if key == line.shape == "keypoints" else None


def _list_beside(holder: Any, key: str, count: int) -> list[Any] | None:
    """A value for each box, from a list of objects or from an object of lists."""
    items = holder if isinstance(holder, list) else [holder]
    spellings = (key, *_OTHER_KEYS.get(key, ()))
    items = [item for item in items if isinstance(item, Mapping)]
    if not (found := next((k for k in spellings if any(k in item for item in items)), None)):
        return None
    values = [item.get(found) for item in items] if isinstance(holder, list) else holder[found]
    is_sequence = isinstance(values, list) or getattr(values, "ndim", 0) > 0
    if not is_sequence or len(values) != count:
        raise ValueError(f'"{found}" needs a value for each of the {count} box(es)')
    return list(values)


def _reach_argument(document: Any, argument: str, path: str) -> Any:
    try:
        return value_at(document, path)
    except PathNotFound as error:
        raise ValueError(f'{argument}="{path}": {error}') from None


def _find_holder(document: Any, path: str) -> tuple[str, Any]:
    """The start of a path, up to its last dot, and what is there."""
    parent = path[: path.rfind(".") + 1]
    try:
        holder = value_at(document, parent[:-1]) if parent else document
    except PathNotFound:  # the dots are part of the keys
        flat = document.items() if isinstance(document, Mapping) else ()
        holder = {str(k).removeprefix(parent): v for k, v in flat if str(k).startswith(parent)}
    return parent, holder


def _find_labels(keys: Mapping[Any, Any], parent: str) -> str | None:
    """The path of the labels, if there are any."""
    if "labels" in keys:
        return f"{parent}labels"
    for key in keys:
        if re.fullmatch(_LIKE_LABELS, str(key), re.IGNORECASE):
            raise ValueError(
                f'the boxes have no "labels" beside them, but "{key}". Pass '
                f'labels="{parent}{key}", or labels=False to make every label 0'
            )
    return None


def _parse_boxes(value: Any) -> Floats:
    """From a list of boxes, a single box, or null."""
    rows = [] if value is None else value
    if not isinstance(rows, list):
        raise ValueError(f"boxes are a list, not {value!r:.60}. Say where they are with path=")
    if _is_one_box(rows):
        rows = [rows]
    if (numbers := as_numbers(rows)).shape[1:] == (4,):
        return numbers
    for number, row in enumerate(rows, 1):
        if not _is_box(row):
            way_out = ". End path= in the key of its numbers" * isinstance(row, Mapping)
            raise ValueError(f"box {number} is not four numbers: {row!r:.80}{way_out}")
    return np.array(rows, np.float64).reshape(-1, 4)


def _is_one_box(rows: list[Any]) -> bool:
    return len(rows) == 4 and not any(isinstance(item, list | Mapping) for item in rows)


def _is_box(row: Any) -> bool:
    """Numbers may be written as strings, as they are after a conversion from XML."""
    try:
        return (
            isinstance(row, list) and len(row) == 4 and all(abs(float(n)) < MAX_NUMBER for n in row)
        )
    except (TypeError, ValueError, OverflowError):
        return False


def _parse_labels(value: Any) -> Ints:
    value = as_list(value)
    if type(value) is list and all(type(label) is int and abs(label) < 2**63 for label in value):
        return np.array(value, np.int64)
    labels = []
    for number, label in enumerate(value if isinstance(value, list) else [value], 1):
        try:
            if float(label).is_integer():
                labels.append(np.int64(label if isinstance(label, int) else int(float(label))))
                continue
        except (TypeError, ValueError, OverflowError):
            pass
        raise ValueError(f"label {number} is not a whole number: {label!r:.40}")
    return np.array(labels, np.int64)


def _to_corners(numbers: Floats, format: Format) -> Floats:
    first, second = numbers[:, :2], numbers[:, 2:]
    if format == "xyxy":
        corners = numbers
    elif format == "xywh":
        corners = np.concatenate([first, first + second], axis=1)
    else:
        outside = (numbers < MIN_SHARE) | (numbers > MAX_SHARE)
        _refuse(numbers, outside, 'is not in shares of the picture, as format="yolo" has them')
        corners = np.hstack([first - second / 2, first + second / 2])
    inverted = corners[:, 2:] < corners[:, :2]
    _refuse(numbers, inverted, f'has a width or height below 0, read as format="{format}"')
    return corners


def _refuse(numbers: Floats, wrong: NDArray[np.bool_], cause: str) -> None:
    if wrong.any():
        row = wrong.any(axis=1).argmax()
        raise ValueError(f"box {row + 1}, {numbers[row].tolist()}, {cause}")
