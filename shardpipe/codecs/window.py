"""The part of its members that a row is, if its sample is a window."""

from typing import NamedTuple

WINDOW = "window"  # the extension of the member that is a window's item or row, as JSON


class Tile(NamedTuple):
    """A box in an array's spatial axes, in its elements."""

    start: tuple[int, ...]
    size: tuple[int, ...]  # the same for all tiles, so it is longer than an array that is too short
    whole: tuple[int, ...]  # the sides that were tiled, which are the array's without its channels

    @property
    def end(self) -> tuple[int, ...]:
        """Within the array."""
        return tuple(min(at + size, side) for at, size, side in zip(*self, strict=True))


class ListItem(NamedTuple):
    """Where a window is described in its file's own document."""

    extension: str
    path: str  # of the list
    number: int


class Window(NamedTuple):
    """A stretch of a video or a recording, or a tile of an array. Ends are exclusive."""

    start: float = 0.0  # in seconds from the file's first frame or sample
    end: float = 0.0
    frames: range | None = None  # if it was given so; the seconds then go by the clip's mean rate
    tile: Tile | None = None  # such a window has no seconds
    item: ListItem | bytes | None = None  # bytes are a table's row; a regular window has none
