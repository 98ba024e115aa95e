"""Where a picture's pixels go: a box of the picture is mapped to a box of the output.

A crop picks the two boxes (see `crops`). Every codec that fits a member to a bucket follows its
`Geometry`, so pictures, masks and boxes agree whatever the crop. Height comes before width, except
in `affine`, which maps points as x and y.
"""

import re
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Size = tuple[int, int]  # (height, width)
Colour = tuple[int, int, int]
Slices = tuple[slice, slice]  # rows and columns

MAX_SIDE = 16384  # of a target
RATIO_TOLERANCE = 0.01  # of aspect ratios that count as the same, beyond the rounding of a side


class Box(NamedTuple):
    """A rectangle, in pixels."""

    top: float
    left: float
    height: float
    width: float


class Affine(NamedTuple):
    """The rows of a matrix that maps (x, y, 1) in the original to the target.

    A sample holds this until a user's code sees it, so that a batch makes one tensor of all.
    """

    x: tuple[float, float, float]
    y: tuple[float, float, float]


class Geometry(NamedTuple):
    """The map from an upright picture to its row of a batch.

    Most crops scale the whole picture and cut whole pixels out of that. One with `cuts_first` cuts
    whole pixels out of the original, and scales those.
    """

    original: Size
    source: Box  # the part of the original that is used
    target: Size
    destination: Box  # the whole pixels of the target that it fills; the rest is padding
    flipped: bool = False  # mirrored within the destination
    cuts_first: bool = False
    fill: Colour = (0, 0, 0)  # of a picture's padding
    may_shrink: bool = True  # while decoding, which is quicker and changes the pixels a little

    @classmethod
    def whole(cls, original: Size, target: Size, flipped: bool = False) -> "Geometry":
        """All of a picture, stretched over all of the target."""
        return cls(original, Box(0, 0, *original), target, Box(0, 0, *target), flipped)

    @property
    def scaled(self) -> Size:
        """The size of the whole picture, at the scale that makes the source box fit."""
        (height, width), source, destination = self.original, self.source, self.destination
        return (
            round(height * destination.height / source.height),
            round(width * destination.width / source.width),
        )

    @property
    def cut(self) -> Slices:
        """The source box, as rows and columns of the picture once it is scaled and flipped."""
        return self.source_at(self.scaled)

    def source_at(self, size: Size) -> Slices:
        """The source box, as rows and columns of the picture once it has a size and is flipped."""
        (rows, columns), (h, w), source = size, self.original, self.source
        height, width = round(source.height * rows / h), round(source.width * columns / w)
        top = min(round(source.top * rows / h), rows - height)
        left = min(round(source.left * columns / w), columns - width)
        left = columns - width - left if self.flipped else left
        return slice(top, top + height), slice(left, left + width)

    @property
    def paste(self) -> Slices:
        """The destination box, as rows and columns of the target."""
        top, left, height, width = map(int, self.destination)
        return slice(top, top + height), slice(left, left + width)

    @property
    def is_padded(self) -> bool:
        return self.destination[2:] != self.target

    @property
    def only_scales(self) -> bool:
        """Whether all of the picture fills the target, the same way round."""
        return self.scaled == self.target and not (self.flipped or self.is_padded)

    @property
    def corner(self) -> tuple[int, int]:
        """The target's top and left in the scaled, flipped picture: a batch's `crop_top_left`."""
        rows, columns = self.cut
        return rows.start - int(self.destination.top), columns.start - int(self.destination.left)

    @property
    def affine(self) -> NDArray[np.float64]:
        """[2, 3], from (x, y, 1) in the original to the target. Pixel 0 reaches from 0 to 1."""
        return np.array(self.affine_rows, np.float64)

    @property
    def affine_rows(self) -> Affine:
        source, destination = self.source, self.destination
        across, down = destination.width / source.width, destination.height / source.height
        left = destination.left
        if self.flipped:
            across, left = -across, left + destination.width
        return Affine(
            (across, 0.0, left - across * source.left),
            (0.0, down, destination.top - down * source.top),
        )


def parse_size(text: object) -> Size | None:
    """From "WIDTHxHEIGHT". It is None for anything else, and for a side that is out of range."""
    pattern = r"\s*([0-9]{1,9})\s*[xX\N{MULTIPLICATION SIGN}]\s*([0-9]{1,9})\s*"
    match = re.fullmatch(pattern, text) if isinstance(text, str) else None
    if not match or not all(1 <= int(side) <= MAX_SIDE for side in match.groups()):
        return None
    return int(match[2]), int(match[1])


def same_ratio(first: Any, second: Any) -> Any:
    """Whether one size could be the other, scaled. Each side may be an array of `int64`.

    `pack` and the streams share this rule, so whatever is packed as a pair is read as one.
    """
    (h1, w1), (h2, w2) = first, second
    rounding = np.maximum(h1 + w1, h2 + w2)
    return abs(h1 * w2 - h2 * w1) < rounding + RATIO_TOLERANCE * np.maximum(h1 * w2, h2 * w1)
