"""What lies beside a member's boxes: outlines, keypoints, corners, crowds and areas."""

from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardpipe.codecs.outlines import Floats, Ints, Outline, Runs, measure_area, read_outline
from shardpipe.geometry import Size, same_ratio

Listed = Callable[[str], list[Any] | None]  # from a key of COCO's, to a value for each box

MAX_NUMBER = 1e15

_PACK_AGAIN = "Shards that an earlier release packed from a COCO file lack them, so pack it again"


class ExtrasReader:
    """Has a method for each extra. `unit` is the pixels in a stored 1, across and down."""

    def __init__(
        self, boxes: Floats, listed: Listed, size: Size, unit: Size, keypoints: int | None
    ) -> None:
        self._boxes, self._listed, self._size = boxes, listed, size
        self._unit, self._keypoints = unit, keypoints

    def masks(self) -> list[Outline | None]:
        if self._listed("segmentation") is None:
            raise ValueError(f'masks need a "segmentation" beside the boxes. {_PACK_AGAIN}')
        if None in (outlines := self._outlines):
            raise ValueError(f"box {outlines.index(None) + 1} has no polygon or mask")
        return outlines

    def keypoints(self) -> Floats:
        if (stored := self._listed("keypoints")) is None:
            raise ValueError(f'there are no "keypoints" beside the boxes. {_PACK_AGAIN}')
        numbers = as_numbers(stored)
        if self._keypoints and numbers.shape[1:] == (3 * self._keypoints,):
            keypoints = numbers.reshape(len(stored), -1, 3)
        else:
            keypoints = self._keypoints_one_by_one()
        return keypoints if self._unit == (1, 1) else keypoints * (*self._unit, 1)

    def _keypoints_one_by_one(self) -> Floats:
        found = self._read_each("keypoints", read_keypoints)
        if not (count := self._keypoints or max(map(len, found))):
            raise ValueError("no box has keypoints. Say how many others have, with keypoints=")
        keypoints = np.zeros((len(found), count, 3))
        for number, own in enumerate(found):
            if len(own) not in (0, count):
                raise ValueError(f"box {number + 1} has {len(own)} keypoint(s), not {count}")
            keypoints[number, : len(own)] = own
        return keypoints

    def corners(self) -> Floats:
        """Those that are stored, or else a polygon's four, or else those of the box itself."""
        corners = self._boxes[:, [0, 1, 2, 1, 2, 3, 0, 3]].reshape(-1, 4, 2)
        for number, stored in enumerate(self._read_each("corners", read_corners)):
            if stored is not None:
                corners[number] = stored * self._unit
            elif outline := self._outlines[number]:
                points = outline[0] if len(outline) == 1 else np.zeros((0, 2))
                if len(points) != 4 and not (len(points) == 5 and (points[0] == points[4]).all()):
                    raise ValueError(f"box {number + 1} has an outline that is not four corners")
                corners[number] = points[:4]
        return corners

    def crowd(self) -> NDArray[np.bool_]:
        return np.array(self._read_each("iscrowd", lambda flag: flag in (1, "1")))

    def area(self) -> Floats:
        """As it is stored, or else that of the outline, or else that of the box."""
        areas: Floats = (self._boxes[:, 2:] - self._boxes[:, :2]).prod(axis=1)
        for number, stored in enumerate(self._read_each("area", read_area)):
            if stored is not None:
                areas[number] = stored * self._unit[0] * self._unit[1]
            elif outline := self._outlines[number]:
                areas[number] = measure_area(outline, self._size)
        return areas

    def index(self) -> Ints:
        return np.array(self._listed("index"), np.int64)

    @cached_property
    def _outlines(self) -> list[Any]:
        return self._read_each("segmentation", self._read_outline)

    def _read_outline(self, value: Any) -> Outline | None:
        outline = read_outline(value)
        if isinstance(outline, Runs):
            if not same_ratio(outline.size, self._size):
                raise ValueError(
                    "its mask is {1}x{0}, and the picture is {3}x{2}".format(
                        *outline.size, *self._size
                    )
                )
        elif outline and self._unit != (1, 1):
            return tuple(polygon * self._unit for polygon in outline)
        return outline

    def _read_each(self, key: str, read: Callable[[Any], Any]) -> list[Any]:
        found = []
        for number, value in enumerate(self._listed(key) or [None] * len(self._boxes), 1):
            try:
                found.append(read(value))
            except ValueError as error:
                raise ValueError(f"box {number}: {error}") from None
        return found


def read_keypoints(value: Any) -> Floats:
    """[K, 3], from COCO's one list of x, y and visibility, or from a row for each keypoint."""
    try:
        numbers = np.array([] if value is None else as_list(value), np.float64)
        if numbers.ndim == 2 and numbers.shape[1] == 2:
            numbers = np.pad(numbers, ((0, 0), (0, 1)), constant_values=2)
        if numbers.shape[1:] in ((), (3,)) and (abs(numbers) < MAX_NUMBER).all():
            return numbers.reshape(-1, 3)
    except (TypeError, ValueError, OverflowError):
        pass
    raise ValueError(f"keypoints are an x, a y and a visibility each, not {value!r:.60}")


def read_corners(value: Any) -> Floats | None:
    """[4, 2], from eight numbers or four pairs."""
    if (value := as_list(value)) in (None, []):
        return None
    if (numbers := as_numbers(value)).size != 8:
        raise ValueError(f"corners are an x and a y, four times, not {value!r:.60}")
    return numbers.reshape(4, 2)


def read_area(value: Any) -> float | None:
    try:
        if value is None or 0 <= float(value) < 1e30:
            return None if value is None else float(value)
    except (TypeError, ValueError, OverflowError):
        pass
    raise ValueError(f"an area is a number from 0, not {value!r:.40}")


def as_list(value: Any) -> Any:
    """An array's header can state billions of rows that take no bytes."""
    if not hasattr(value, "tolist"):
        return value
    if value.ndim and len(value) and not value.nbytes:
        raise ValueError(f"the array of shape {tuple(value.shape)} holds no numbers")
    return value.tolist()


def as_numbers(rows: list[Any]) -> Floats:
    """The quick way for lists of numbers that are all alike. For any others, it gives no number."""
    try:
        if abs(numbers := np.array(rows, np.float64)).max() < MAX_NUMBER:
            return numbers
    except (TypeError, ValueError, OverflowError):
        pass
    return np.zeros(0)
