"""Bounding boxes with their labels, moved to where the main picture's pixels went."""

import re
from collections.abc import Mapping
from typing import Any, Literal, get_args

import numpy as np
from numpy.typing import NDArray

from shardpipe.codecs.base import Codec, Context
from shardpipe.codecs.documents import PathNotFound, read_text, value_at
from shardpipe.codecs.yolo import MAX_SHARE, MIN_SHARE, read_yolo
from shardpipe.geometry import Geometry, Size

Format = Literal["xyxy", "xywh", "yolo"]
Corners = NDArray[np.float64]  # [N, 4]: x0, y0, x1, y1
Labels = NDArray[np.int64]

# Beside boxes that have no "labels", one of these means that 0 for all would be wrong.
_LIKE_LABELS = r"(gt_|class_)?(labels?|cls|class(es)?|categor(y|ies))(_?(ids?|names?))?"


class BoxesIn(Codec):
    """The boxes in YOLO text or, given the codec of a `document` such as JSON, in that."""

    name = "boxes"

    def __init__(
        self,
        document: Codec | None,
        format: Format,
        path: str | None,
        labels: str | Literal[False] | None,
        keypoints: int | None = None,
    ) -> None:
        self._keypoints = keypoints
        self._document, self._format, self._path, self._labels = document, format, path, labels

    def decode(self, data: bytes, context: Context) -> dict[str, Any]:
        assert context.size  # a sample with no picture is left out
        geometry = context.geometry or Geometry.whole(context.size, context.size, context.flipped)
        return _as_target(*move_boxes(*self.read(data, context.size), geometry))

    def read(self, data: bytes, size: Size) -> tuple[Corners, Labels]:
        """The boxes in the pixels of an upright picture of that size, not yet clipped."""
        if self._document and data.strip():
            numbers, labels = self._from_document(self._document.decode(data, Context()))
            corners = _to_corners(numbers, self._format)
        else:
            corners, labels = read_yolo(read_text(data), self._keypoints)
        if self._labels is False:
            labels = np.zeros_like(labels)
        return corners * (size[::-1] * 2 if self._format == "yolo" else 1), labels

    def _from_document(self, document: Any) -> tuple[NDArray[np.float64], Labels]:
        path = self._path or ("boxes" if isinstance(document, Mapping) else None)
        numbers = _parse_boxes(_reach_argument(document, "path", path) if path else document)
        parent, beside = _siblings(document, path) if path else ("", {})
        stated = beside.get("format")
        if isinstance(stated, str) and stated in get_args(Format) and stated != self._format:
            raise ValueError(f'it says "format": "{stated}", and is read as "{self._format}"')
        labels_path = self._labels
        if labels_path is None and len(numbers):
            labels_path = _find_labels(beside, parent)
        if not labels_path or not len(numbers):
            return numbers, np.zeros(len(numbers), np.int64)
        labels = _parse_labels(_reach_argument(document, "labels", labels_path))
        if len(labels) != len(numbers):
            raise ValueError(f"there are {len(numbers)} box(es) and {len(labels)} label(s)")
        return numbers, labels


def move_boxes(corners: Corners, labels: Labels, geometry: Geometry) -> tuple[NDArray[Any], Labels]:
    """Boxes in the target's pixels, clipped to the picture, without those that have no area."""
    affine, (top, left, height, width) = geometry.affine, geometry.destination
    points = corners.reshape(-1, 2, 2) * affine.diagonal() + affine[:, 2]  # [box, corner, axis]
    points = np.sort(points, axis=1)  # a flip swaps left and right
    # Rounded, so that a box that only touches the crop's edge leaves no sliver.
    points = points.clip((left, top), (left + width, top + height)).round(6).astype(np.float32)
    kept = (points[:, 1] > points[:, 0]).all(axis=1)
    return points[kept].reshape(-1, 4), labels[kept]


def _as_target(boxes: NDArray[Any], labels: Labels) -> dict[str, Any]:
    """The form that torchvision's detectors and torchmetrics take."""
    from shardpipe.codecs.tensors import as_tensor

    return {"boxes": as_tensor(boxes), "labels": as_tensor(labels)}


def no_boxes() -> dict[str, Any]:
    return _as_target(np.zeros((0, 4), np.float32), np.zeros(0, np.int64))


def _reach_argument(document: Any, argument: str, path: str) -> Any:
    try:
        return value_at(document, path)
    except PathNotFound as error:
        raise ValueError(f'{argument}="{path}": {error}') from None


def _siblings(document: Any, path: str) -> tuple[str, Mapping[Any, Any]]:
    """The start of a path, up to its last dot, and the keys there: in a list, its first item's."""
    parent = path[: path.rfind(".") + 1]
    try:
        holder = value_at(document, parent[:-1]) if parent else document
    except PathNotFound:  # the dots are part of the keys
        flat = document.items() if isinstance(document, Mapping) else ()
        holder = {str(k).removeprefix(parent): v for k, v in flat if str(k).startswith(parent)}
    holder = holder[0] if isinstance(holder, list) and holder else holder
    return parent, holder if isinstance(holder, Mapping) else {}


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


def _as_list(value: Any) -> Any:
    """An array's header can state billions of rows that take no bytes."""
    if not hasattr(value, "tolist"):
        return value
    if value.ndim and len(value) and not value.nbytes:
        raise ValueError(f"the array of shape {tuple(value.shape)} holds no numbers")
    return value.tolist()


def _parse_boxes(value: Any) -> NDArray[np.float64]:
    """From a list of boxes, a single box, or null."""
    rows = [] if value is None else _as_list(value)
    if not isinstance(rows, list):
        raise ValueError(f"boxes are a list, not {value!r:.60}. Say where they are with path=")
    if len(rows) == 4 and not any(isinstance(item, list | Mapping) for item in rows):
        rows = [rows]
    for number, row in enumerate(rows, 1):
        if not _is_box(row):
            way_out = ". End path= in the key of its numbers" * isinstance(row, Mapping)
            raise ValueError(f"box {number} is not four numbers: {row!r:.80}{way_out}")
    return np.array(rows, np.float64).reshape(-1, 4)


def _is_box(row: Any) -> bool:
    """Numbers may be written as strings, as they are after a conversion from XML."""
    try:
        return isinstance(row, list) and len(row) == 4 and all(abs(float(n)) < 1e15 for n in row)
    except (TypeError, ValueError, OverflowError):
        return False


def _parse_labels(value: Any) -> Labels:
    value = _as_list(value)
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


def _to_corners(numbers: NDArray[np.float64], format: Format) -> Corners:
    first, second = numbers[:, :2], numbers[:, 2:]
    if format == "xyxy":
        corners = numbers
    elif format == "xywh":
        corners = np.hstack([first, first + second])
    else:
        outside = (numbers < MIN_SHARE) | (numbers > MAX_SHARE)
        _refuse(numbers, outside, 'is not in shares of the picture, as format="yolo" has them')
        corners = np.hstack([first - second / 2, first + second / 2])
    inverted = corners[:, 2:] < corners[:, :2]
    _refuse(numbers, inverted, f'has a width or height below 0, read as format="{format}"')
    return corners


def _refuse(numbers: NDArray[np.float64], wrong: NDArray[np.bool_], cause: str) -> None:
    for row in np.flatnonzero(wrong.any(axis=1))[:1]:
        raise ValueError(f"box {row + 1}, {numbers[row].tolist()}, {cause}")
