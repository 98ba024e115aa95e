"""The fitting rule: scale a picture until it covers the target, then crop."""

from typing import NamedTuple

from shardpipe.decode.job import Crop, Size


class Geometry(NamedTuple):
    """All sizes are upright, and height comes first."""

    original: Size
    cover: Size
    target: Size
    top_left: tuple[int, int]  # of the crop, within `cover`


def geometry_of(original: Size, target: Size, crop: Crop, seed: int) -> Geometry:
    (h, w), (height, width) = original, target
    scale = max(height / h, width / w)
    cover = max(height, round(h * scale)), max(width, round(w * scale))
    spare_rows, spare_columns = cover[0] - height, cover[1] - width
    if crop == "random":
        top_left = seed % (spare_rows + 1), seed % (spare_columns + 1)  # one of them has no room
    else:
        top_left = spare_rows // 2, spare_columns // 2
    return Geometry(original, cover, target, top_left)
