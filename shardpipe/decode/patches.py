"""Which block of its sample a row takes: a `Patch`, a tile, or a patch of a tile.

The other crops need only the index. These may need the main array's own header, and the points that
another member holds.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardpipe.codecs.window import Tile, Window
from shardpipe.crops import Crop
from shardpipe.crops.patch import Block, Patch, Sides
from shardpipe.decode.recipe import Recipe
from shardpipe.errors import ShardpipeError
from shardpipe.geometry import Size
from shardpipe.job import Row, Rows, Sample


def is_placed_by_index(row: Row, target: Size | None, recipe: Recipe) -> bool:
    """Whether the crop, called with the size that the index has, gives a row's geometry."""
    if target:
        return True
    needs_points = isinstance(recipe.crop, Patch) and recipe.crop.wants_point(row.seed)
    return not (recipe.main_array or needs_points or (row.window and row.window.tile))


def cut_sides(crop: Crop, window: Window | None) -> Sides:
    """Those of a row that is a patch or a tile. Any other has none."""
    if isinstance(crop, Patch):
        return crop.sides
    return window.tile.size if window and window.tile else ()


def cut_sizes(rows: Rows, crop: Crop) -> set[Size]:
    """The heights and widths of those rows that are patches or tiles."""
    sizes = {cut_sides(crop, window) for window in rows.windows or [None]}
    return {(size[-2], size[-1]) for size in sizes if size}


def count_axes(crop: Crop, tile: Tile | None) -> int:
    """Those that are cut."""
    return len(tile.size) if tile else len(crop.sides) if isinstance(crop, Patch) else 2


def choose_block(
    crop: Crop, tile: Tile | None, sides: Sides, seed: int, read_field: Callable[[str], Any]
) -> Block | None:
    """None for a row that is neither. `sides` are the main image's, and a bad sample raises.

    `read_field` gives a field's value, and is called only if this visit needs the points.
    """
    if not tile and not isinstance(crop, Patch):
        return None
    if len(sides) < (axes := count_axes(crop, tile)):
        raise ValueError(f"a cut of three axes needs a volume, and this has the sides {sides}")
    sides = sides[-axes:]
    if tile and tile.whole != sides:
        raise ShardpipeError(
            f"The tiles were laid over the sides {tile.whole}, and the main array has {sides} "
            "besides its channels. Check its channels=, and mark that axis with None in the "
            "tiles' length, as in length=(None, 64, 64)."
        )
    within = Block(sides, tile.start, tile.end, tile.size) if tile else Block.whole(sides)
    if not isinstance(crop, Patch):
        return within
    if not (crop.around and crop.wants_point(seed)):
        return crop.place(within, seed)
    return crop.place(within, seed, _as_points(crop.around, read_field(crop.around), sides))


def block_keys(block: Block) -> Sample:
    """Those that a sample gains, or that have an entry for each of its axes."""
    from shardpipe.codecs.tensors import as_tensor  # `inspect` starts without torch

    start = as_tensor(np.array(block.start, np.int64))
    return {"original_size": block.sides, "target_size": block.size, "crop_start": start}


def _as_points(name: str, value: Any, sides: Sides) -> NDArray[Any]:
    try:
        points = np.asarray(() if value is None else value, np.float64)
    except (TypeError, ValueError):
        raise ValueError(f'the points in "{name}" are not numbers of one shape') from None
    if not points.size:
        return points.reshape(0, len(sides))
    if points.shape[1:] != (len(sides),):
        raise ValueError(f'the points in "{name}" are {points.shape}, and not [N, {len(sides)}]')
    if not (inside := (points >= 0) & (points <= sides)).all():
        point = tuple(points[inside.all(axis=1).argmin()].tolist())
        raise ValueError(
            f'the point {point} in "{name}" lies outside the sides {sides}. Points go in the '
            "order of the array's axes, so y comes before x"
        )
    return points
