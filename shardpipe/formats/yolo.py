"""YOLO label text: a line for each object, with its class and coordinates in shares of the picture.

    class cx cy w h                 a box, perhaps followed by a confidence
    class x y x y x y ...           a polygon, or the corners of a turned box
    class cx cy w h x y v ...       a box and keypoints, each with a visibility of 0, 1 or 2

Keypoints without a visibility cannot be told from a polygon, and are read as one.
"""

import math
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardpipe.errors import printable

# Labelling tools let a box reach past the picture, but not by the picture's own size.
MIN_SHARE, MAX_SHARE = -1, 2

Corners = tuple[float, float, float, float]  # x0, y0, x1, y1
Shape = Literal["box", "polygon", "keypoints"]


class YoloObject(NamedTuple):
    """One line of a label file."""

    label: int
    shape: Shape
    numbers: list[float]  # all that follow the class

    @property
    def corners(self) -> Corners:
        if self.shape == "polygon":
            xs, ys = self.numbers[::2], self.numbers[1::2]
            return min(xs), min(ys), max(xs), max(ys)
        x, y, width, height = self.numbers[:4]
        return x - width / 2, y - height / 2, x + width / 2, y + height / 2


def read_yolo(text: str) -> tuple[NDArray[np.float64], NDArray[np.int64]]:
    """Boxes `[N, 4]` as x0, y0, x1, y1 in shares of the picture, unclipped, and labels `[N]`.

    A polygon gives its bounding box. A bad line is a `ValueError` that starts with "line N".
    """
    objects = read_objects(text)
    boxes = np.array([found.corners for found in objects], np.float64).reshape(-1, 4)
    return boxes, np.array([found.label for found in objects], np.int64)


def read_objects(text: str) -> list[YoloObject]:
    """Each line that is not blank, with its polygon or keypoints."""
    objects = []
    for number, line in enumerate(text.removeprefix("\ufeff").splitlines(), 1):
        # A comma parts numbers that have decimal points, and otherwise stands for one.
        if cells := line.replace(",", " " if "." in line else ".").split():
            try:
                objects.append(_object(cells))
            except ValueError as error:
                raise ValueError(f"line {number}: {error}") from None
    return objects


def _object(cells: list[str]) -> YoloObject:
    label, *numbers = map(_number, cells)
    shape = _shape(numbers)
    if not (label.is_integer() and 0 <= label < 2**63):
        raise ValueError(f"a line starts with its class, a whole number from 0, not {cells[0]}")
    for value in numbers[:4] if shape == "box" else numbers:
        if not MIN_SHARE <= value <= MAX_SHARE:
            raise ValueError(
                f"YOLO coordinates are shares of the picture, from 0 to 1, not {value:g}. "
                "Divide pixels by the picture's width and height"
            )
    if shape != "polygon" and (side := min(numbers[2:4])) < 0:
        raise ValueError(f"a box's width and height are at least 0, not {side:g}")
    return YoloObject(int(label), shape, numbers)


def _number(cell: str) -> float:
    try:
        if math.isfinite(value := float(cell)):
            return value
    except ValueError:
        pass
    raise ValueError(
        f'a YOLO line holds only numbers, as "class cx cy w h", not "{printable(cell[:40])}"'
    )


def _shape(numbers: list[float]) -> Shape:
    count = len(numbers)
    if count in (4, 5):
        return "box"
    if count > 5 and _has_keypoints(numbers):
        return "keypoints"
    if count > 5 and count % 2 == 0:
        return "polygon"
    raise ValueError(
        f"a class is followed by 4 numbers (cx cy w h), a polygon or keypoints, not by {count}"
    )


def _has_keypoints(numbers: list[float]) -> bool:
    xs, ys, visibilities = numbers[4::3], numbers[5::3], numbers[6::3]
    if len(numbers) % 3 != 1 or not set(visibilities) <= {0, 1, 2}:
        return False
    if len(numbers) % 2 or 2 in visibilities:
        return True
    # A polygon along the picture's edge has such zeros and ones too, but does not start with a box
    # that lies in the picture and holds the other points.
    cx, cy, width, height = numbers[:4]
    reach_x, reach_y, slack = width / 2, height / 2, 0.02
    return (
        min(width, height) > 0
        and max(abs(cx - 0.5) + reach_x, abs(cy - 0.5) + reach_y) <= 0.5 + slack
        and all(
            not seen or max(abs(x - cx) - reach_x, abs(y - cy) - reach_y) <= slack
            for x, y, seen in zip(xs, ys, visibilities, strict=True)
        )
    )
