"""What a container says of how a video track is to be shown."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardpipe.geometry import Box, Size

# EXIF's orientations from 1 to 8, as the matrices that take a stored (x, y) to where it is shown.
_ORIENTATIONS = np.array(
    [
        [1, 0, 0, 1],
        [-1, 0, 0, 1],
        [-1, 0, 0, -1],
        [1, 0, 0, -1],
        [0, 1, 1, 0],
        [0, 1, -1, 0],
        [0, -1, -1, 0],
        [0, -1, 1, 0],
    ]
)


class Crop(NamedTuple):
    """The part of a stored frame that is shown: its size, and how far it lies off the centre."""

    height: float
    width: float
    down: float = 0
    right: float = 0

    def box_in(self, size: Size) -> Box:
        """Whole pixels of a frame. One that its codec has cropped already is not cropped twice."""
        height, width = min(round(self.height), size[0]), min(round(self.width), size[1])
        if min(height, width) < 1:
            return Box(0, 0, *size)
        rows, columns = size[0] - height, size[1] - width
        top, left = int(rows / 2 + self.down), int(columns / 2 + self.right)
        return Box(min(max(top, 0), rows), min(max(left, 0), columns), height, width)


class Track(NamedTuple):
    """One video track. It is cropped first, and then turned."""

    orientation: int = 1  # as in EXIF
    crop: Crop | None = None
    has_square_pixels: bool = False  # for sure, whatever FFmpeg makes of its sizes


def nearest_orientation(matrix: NDArray[np.float64]) -> int:
    """The quarter turn or mirror that is nearest to a display matrix, [2, 2] at any scale."""
    return 1 + int((_ORIENTATIONS @ matrix.ravel()).argmax())
