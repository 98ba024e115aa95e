"""The fitting rule: scale a picture until it covers the target, perhaps mirror it, then crop."""

from typing import Any, NamedTuple

from shardpipe.schedule.job import Crop, Size


class Geometry(NamedTuple):
    """All sizes are upright, and height comes first."""

    original: Size
    cover: Size
    target: Size
    top_left: tuple[int, int]  # of the crop, within `cover` as it is after any flip
    flipped: bool = False


def geometry_of(
    original: Size, target: Size, crop: Crop, seed: int, flip: bool = False
) -> Geometry:
    (h, w), (height, width) = original, target
    scale = max(height / h, width / w)
    cover = max(height, round(h * scale)), max(width, round(w * scale))
    spare_rows, spare_columns = cover[0] - height, cover[1] - width
    if crop == "random":
        top_left = seed % (spare_rows + 1), seed % (spare_columns + 1)  # one of them has no room
    else:
        top_left = spare_rows // 2, spare_columns // 2
    return Geometry(original, cover, target, top_left, flip and seed >> 63 == 1)


def from_the_start(geometry: Geometry, record: Any) -> Geometry:
    """For a picture that `pack --resize` has fitted once already: both fits as one."""
    try:
        (h, w), (top, left) = map(int, record["original_size"]), map(int, record["crop_top_left"])
        first = geometry_of((h, w), geometry.original, "center", 0)
    except (KeyError, TypeError, ValueError, ZeroDivisionError):
        raise ValueError("it lacks a sound original_size or crop_top_left") from None
    if geometry.flipped:
        left = first.cover[1] - first.target[1] - left
    rows, columns = (now / then for now, then in zip(geometry.cover, first.target, strict=True))
    top, left = (
        geometry.top_left[0] + round(top * rows),
        geometry.top_left[1] + round(left * columns),
    )
    return geometry._replace(original=(h, w), top_left=(top, left))
