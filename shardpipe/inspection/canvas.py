"""Where things lie on a thumbnail, which holds both the whole picture and the batch's row.

All is worked out in the batch's pixels, so a picture that the stream flips is shown mirrored.
"""

from collections.abc import Sequence

from shardpipe.geometry import Box, Geometry, Size

Corners = tuple[float, ...]  # x0, y0, x1, y1


class Canvas:
    """The picture with the row inside it or, where there is padding, the other way round."""

    def __init__(self, geometry: Geometry) -> None:
        (h, w), (height, width) = geometry.original, geometry.target
        picture, row = mapped((0, 0, w, h), geometry), (0, 0, width, height)
        self._whole = row if geometry.is_padded else picture
        self.size = geometry.target if geometry.is_padded else geometry.original
        self.picture, self.row = self.shares(picture), self.shares(row)

    def shares(self, corners: Corners) -> Box:
        """A rectangle of the batch's pixels, in shares of the canvas and clipped to it."""
        left, top, right, bottom = self._whole
        x0, x1 = (min(max((x - left) / (right - left), 0), 1) for x in corners[::2])
        y0, y1 = (min(max((y - top) / (bottom - top), 0), 1) for y in corners[1::2])
        return Box(y0, x0, y1 - y0, x1 - x0)


def mapped(corners: Sequence[float], geometry: Geometry) -> Corners:
    """A rectangle of the upright original, in the batch's pixels."""
    (across, _, left), (_, down, top) = geometry.affine.tolist()
    x0, x1 = sorted(x * across + left for x in corners[::2])
    y0, y1 = (y * down + top for y in corners[1::2])
    return x0, y0, x1, y1


def shown_size(size: Size, side: int) -> Size:
    height, width = (max(1, round(length * side / max(size))) for length in size)
    return height, width
