"""YOLO label text: a line for each object, with its class and coordinates in shares of the picture.

    class cx cy w h                 a box
    class x y x y x y ...           a polygon, or the corners of a turned box
    class cx cy w h x y v ...       a box and keypoints, each with a visibility or a score

A model's own labels may end in a confidence and a track's number.

The format leaves it to data.yaml to say that lines hold keypoints, and they are polygons otherwise.
Away from that file, visibilities of 0, 1 and 2 say so, or else a first line "# keypoints: 17".
"""

import itertools
import math
import re
from collections.abc import Collection
from contextlib import suppress
from typing import Literal, NamedTuple

from shardpipe.errors import printable

# Labelling tools let a box reach past the picture, but not by the picture's own size.
MIN_SHARE, MAX_SHARE = -1, 2
SLACK = 0.02  # by which a keypoint may miss its box, or that box the picture

Corners = tuple[float, float, float, float]  # x0, y0, x1, y1
YoloShape = Literal["box", "polygon", "keypoints"]

_DECLARATION = re.compile(r"# keypoints: ([0-9]{1,9})(?=\r?\n)")
_DECLARE = (
    "Say how many keypoints a line has, or 0: with Boxes(keypoints=), or for `pack` with kpt_shape "
    "in data.yaml"
)


class YoloObject(NamedTuple):
    """One line of a label file."""

    label: int
    shape: YoloShape
    numbers: tuple[float, ...]  # of its shape
    rest: tuple[float, ...] = ()  # a confidence, a track's number, or both

    @property
    def corners(self) -> Corners:
        if self.shape == "polygon":
            xs, ys = self.numbers[::2], self.numbers[1::2]
            return min(xs), min(ys), max(xs), max(ys)
        x, y, width, height = self.numbers[:4]
        return x - width / 2, y - height / 2, x + width / 2, y + height / 2


def read_objects(
    text: str, keypoints: int | None = None, values: int | None = None
) -> dict[YoloObject, int]:
    """Each line that is no repeat, with its place among those that are not blank.

    `keypoints` and the `values` of each are data.yaml's `kpt_shape`, where it is known. Keypoints
    that have no visibility get one. A bad line is a `ValueError` that starts with "line N".
    """
    text = text.removeprefix("\ufeff")
    if declared := _DECLARATION.match(text):
        text, keypoints, values = text[declared.end() :], int(declared[1]), 3
    objects: dict[YoloObject, int] = {}
    places = itertools.count()
    for number, line in enumerate(text.splitlines(), 1):
        # A comma parts numbers that have decimal points, and otherwise stands for one.
        if cells := line.replace(",", " " if "." in line else ".").split():
            try:
                objects.setdefault(_parse_line(cells, keypoints, values), next(places))
            except ValueError as error:
                raise ValueError(f"line {number}: {error}") from None
    return objects


def write_objects(objects: Collection[YoloObject]) -> str:
    """Text that reads the same with no data.yaml. It is plain YOLO wherever that is enough."""
    text = "".join(
        " ".join([str(label), *(f"{round(value, 7):.10g}" for value in numbers + rest)]) + "\n"
        for label, _, numbers, rest in objects
    )
    with suppress(ValueError):
        if [each.shape for each in read_objects(text)] == [each.shape for each in objects]:
            return text
    counts = [(len(each.numbers) - 4) // 3 for each in objects if each.shape == "keypoints"]
    return f"# keypoints: {max(counts, default=0)}\n{text}"


def _parse_line(cells: list[str], keypoints: int | None, values: int | None) -> YoloObject:
    label, *numbers = _parse_numbers(cells)
    shape: YoloShape
    if len(numbers) in (4, 5):
        shape, size = "box", 4
    elif keypoints:
        numbers = _add_visibilities(numbers, keypoints, values)
        shape, size = "keypoints", 4 + 3 * keypoints
    else:
        shape, size = _find_shape(numbers, declared=keypoints == 0)
    if not (label.is_integer() and 0 <= label < 2**63):
        raise ValueError(f"a line starts with its class, a whole number from 0, not {cells[0]}")
    shares = numbers[:size]
    if shape == "keypoints":
        del shares[6::3]
    if min(shares) < MIN_SHARE or max(shares) > MAX_SHARE:
        value = next(value for value in shares if not MIN_SHARE <= value <= MAX_SHARE)
        raise ValueError(
            f"YOLO coordinates are shares of the picture, from 0 to 1, not {value:g}. "
            "Divide pixels by the picture's width and height"
        )
    if shape != "polygon" and (side := min(numbers[2:4])) < 0:
        raise ValueError(f"a box's width and height are at least 0, not {side:g}")
    return YoloObject(int(label), shape, tuple(numbers[:size]), tuple(numbers[size:]))


def _parse_numbers(cells: list[str]) -> list[float]:
    try:
        if math.isfinite(sum(numbers := list(map(float, cells)))):
            return numbers
    except ValueError:
        pass
    return list(map(_parse_number, cells))  # which names the one at fault


def _parse_number(cell: str) -> float:
    try:
        if math.isfinite(value := float(cell)):
            return value
    except ValueError:
        pass
    raise ValueError(
        f'a YOLO line holds only numbers, as "class cx cy w h", not "{printable(cell[:40])}"'
    )


def _add_visibilities(numbers: list[float], keypoints: int, values: int | None) -> list[float]:
    """The numbers of a line that is known to hold keypoints, with three for each."""
    values = values or (3 if len(numbers) >= 4 + 3 * keypoints else 2)
    end = 4 + values * keypoints
    if not end <= len(numbers) <= end + 2:
        raise ValueError(
            f"a box and {keypoints} keypoint(s) of {values} values are {end} numbers, not "
            f"{len(numbers)}"
        )
    if values == 3:
        return numbers
    points = zip(numbers[4:end:2], numbers[5:end:2], strict=True)
    marked = [(0.0, 0.0, 0.0) if min(x, y) < 0 else (x, y, 2.0) for x, y in points]
    return [*numbers[:4], *(value for point in marked for value in point), *numbers[end:]]


def _find_shape(numbers: list[float], declared: bool) -> tuple[YoloShape, int]:
    """The shape of a line, and how many numbers it takes. `declared` rules out keypoints."""
    count = len(numbers)
    if count < 4:
        raise ValueError(f"a class is followed by 4 numbers (cx cy w h) or more, not by {count}")
    may_be_track = numbers[-1].is_integer() and numbers[-1] >= 1
    if count == 6:
        if numbers[-1] == 1:
            raise ValueError(
                "it may be a triangle, or a box with a confidence and a track's number. Repeat the "
                "triangle's first point, or remove the track's number"
            )
        return ("box", 4) if may_be_track else ("polygon", 6)
    visibilities, is_whole = set(numbers[6::3]), count % 3 == 1
    if count % 3 and visibilities <= {0, 1, 2}:
        # No polygon has a 2, or an odd count. One along the picture's edge does have 0 and 1.
        if 2 in visibilities or (is_whole and count % 2):
            return "keypoints", count if is_whole else count - 1
        if is_whole and not declared and _holds(0.5, 0.5, 1, 1, _corner_points(numbers)):
            triples = zip(numbers[4::3], numbers[5::3], numbers[6::3], strict=True)
            cx, cy, width, height = numbers[:4]
            if width and height and _holds(cx, cy, width, height, [t[:2] for t in triples if t[2]]):
                return "keypoints", count
            raise ValueError(f"it may be a polygon, or a box with keypoints. {_DECLARE}")
    if count % 2 == 0 or (declared and (may_be_track or not is_whole)):
        return "polygon", count - count % 2
    raise ValueError(
        f"its {count} numbers may be a polygon with a confidence, or keypoints with scores for "
        f"visibilities. {_DECLARE}"
    )


def _corner_points(numbers: list[float]) -> list[tuple[float, float]]:
    cx, cy, width, height = numbers[:4]
    return [(cx - width / 2, cy - height / 2), (cx + width / 2, cy + height / 2)]


def _holds(
    cx: float, cy: float, width: float, height: float, points: list[tuple[float, float]]
) -> bool:
    return all(max(abs(x - cx) - width / 2, abs(y - cy) - height / 2) <= SLACK for x, y in points)
