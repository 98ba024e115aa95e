"""Where a picture's pixels go: a box of the picture is mapped to a box of the output.

A crop is a function that picks the two boxes. Every codec that fits a member to a bucket follows
its `Geometry`, so pictures and masks agree whatever the crop. Height always comes before width.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

Size = tuple[int, int]  # (height, width)


class Box(NamedTuple):
    """A rectangle, in pixels."""

    top: float
    left: float
    height: float
    width: float


class Geometry(NamedTuple):
    """The map from an upright picture to its row of a batch."""

    original: Size
    source: Box  # the part of the original that is used
    target: Size
    destination: Box  # the whole pixels of the target that it fills; the rest is padding
    flipped: bool = False  # mirrored within the destination

    @classmethod
    def whole(cls, original: Size, target: Size) -> "Geometry":
        """All of a picture, stretched over all of the target."""
        return cls(original, Box(0, 0, *original), target, Box(0, 0, *target))

    @property
    def scaled(self) -> Size:
        """The size of the whole picture, at the scale that makes the source box fit."""
        (height, width), source, destination = self.original, self.source, self.destination
        return (
            round(height * destination.height / source.height),
            round(width * destination.width / source.width),
        )

    @property
    def cut(self) -> tuple[slice, slice]:
        """The source box, as rows and columns of the picture once it is scaled and flipped."""
        (rows, columns), (_, _, height, width) = self.scaled, map(int, self.destination)
        top = min(round(self.source.top * rows / self.original[0]), rows - height)
        left = min(round(self.source.left * columns / self.original[1]), columns - width)
        left = columns - width - left if self.flipped else left
        return slice(top, top + height), slice(left, left + width)

    @property
    def paste(self) -> tuple[slice, slice]:
        """The destination box, as rows and columns of the target."""
        top, left, height, width = map(int, self.destination)
        return slice(top, top + height), slice(left, left + width)

    @property
    def is_padded(self) -> bool:
        return self.destination[2:] != self.target

    @property
    def corner(self) -> tuple[int, int]:
        """The target's top and left in the scaled, flipped picture: a batch's `crop_top_left`."""
        rows, columns = self.cut
        return rows.start - int(self.destination.top), columns.start - int(self.destination.left)


# (original, target, the visit's seed, flipped)
Crop = Callable[[Size, Size, int, bool], Geometry]


def center_crop(original: Size, target: Size, seed: int = 0, flipped: bool = False) -> Geometry:
    return _covering(original, target, flipped, lambda spare: spare // 2)


def random_crop(original: Size, target: Size, seed: int, flipped: bool) -> Geometry:
    # One seed serves both axes, since only one of them has pixels to spare.
    return _covering(original, target, flipped, lambda spare: seed % (spare + 1))


CROPS: dict[str, Crop] = {"center": center_crop, "random": random_crop}


def before_packing(geometry: Geometry, record: Any) -> tuple[Size, tuple[int, int]]:
    """The true original and corner of a picture that `pack --resize` has fitted once already."""
    try:
        (h, w), (top, left) = map(int, record["original_size"]), map(int, record["crop_top_left"])
        packed = center_crop((h, w), geometry.original)
    except (KeyError, TypeError, ValueError, ZeroDivisionError):
        raise ValueError("it lacks a sound original_size or crop_top_left") from None
    if geometry.flipped:
        left = packed.scaled[1] - packed.target[1] - left
    rows, columns = (now / then for now, then in zip(geometry.scaled, packed.target, strict=True))
    corner = geometry.corner
    return (h, w), (corner[0] + round(top * rows), corner[1] + round(left * columns))


def _covering(original: Size, target: Size, flipped: bool, start: Callable[[int], int]) -> Geometry:
    """Scale until the target is covered. `start` picks where to cut, given the pixels to spare."""
    (h, w), (height, width) = original, target
    scale = max(height / h, width / w)
    rows, columns = max(height, round(h * scale)), max(width, round(w * scale))
    top, left = start(rows - height), start(columns - width)
    if flipped:  # the cut is counted in the mirrored picture
        left = columns - width - left
    source = Box(top * h / rows, left * w / columns, height * h / rows, width * w / columns)
    return Geometry(original, source, target, Box(0, 0, height, width), flipped)
