"""What the report needs to show an `Array`, a patch or a tile, which the index alone cannot say."""

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from shardpipe.codecs.base import Codec, Context
from shardpipe.crops.patch import Block
from shardpipe.decode.recipe import Recipe
from shardpipe.geometry import Geometry, Size
from shardpipe.job import Row
from shardpipe.storage.reader import Reader

SHOWN_RANGE = 1, 99  # the percentiles of an array's values that become black and white


def place_visit(row: Row, recipe: Recipe, reader: Reader) -> tuple[Geometry, Block | None]:
    """By loading a row that has no bucket's size, as its stream would. Damage is a `ValueError`."""
    from shardpipe.decode.samples import Failed, load_sample  # which brings in torch

    if isinstance(sample := load_sample(row, None, {}, recipe, reader), Failed):
        raise ValueError(str(sample))
    sides, size, flipped = sample["original_size"], sample["target_size"], recipe.flips(row.seed)
    if "crop_start" not in sample:
        return recipe.crop(sides, sides, row.seed, flipped), None
    start = tuple(sample["crop_start"].tolist())
    block = Block(sides, start, tuple(np.minimum(np.add(start, size), sides).tolist()), size)
    return block.geometry(flipped), block


def draw_array(
    codec: Codec, data: bytes, block: Block | None, flipped: bool, size: Size
) -> NDArray[np.uint8]:
    """As RGB if it has three channels, or else the first in grey. A volume shows one slice."""
    if block and len(block.sides) > 2:  # the one through the middle of the block
        middle, plane = (block.start[0] + block.stop[0]) // 2, block.sides[1:]
        block = Block(block.sides, (middle, 0, 0), (middle + 1, *plane), (1, *plane))
    else:
        block = None
    values = codec.decode(data, Context(flipped=flipped, block=block))
    values = values[:, values.shape[1] // 2] if values.ndim > 3 else values
    step = max(1, values.shape[1] // (2 * size[0]))
    values = values[: 3 if len(values) == 3 else 1, ::step, ::step].real.astype(np.float64)
    finite = values[np.isfinite(values)]
    low, high = np.percentile(finite, SHOWN_RANGE) if finite.size else (0, 0)
    levels = np.nan_to_num((values - low) / (high - low or 1)).clip(0, 1) * 255
    pixels = np.broadcast_to(levels, (3, *levels.shape[1:])).transpose(1, 2, 0).astype(np.uint8)
    return np.array(Image.fromarray(pixels).resize(size[::-1], Image.Resampling.BILINEAR))
