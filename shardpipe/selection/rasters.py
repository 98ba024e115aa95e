"""The refusals of `Array` fields, patches and tiles, from the arguments and from the index."""

import operator

import numpy as np

from shardpipe.arrays import tally
from shardpipe.codecs.base import Shape
from shardpipe.codecs.raster.files import channel_axis, explain_channels_first
from shardpipe.codecs.table import is_spatial
from shardpipe.crops import Crop
from shardpipe.crops.patch import Patch
from shardpipe.errors import ShardpipeError
from shardpipe.fields import ParsedFields
from shardpipe.fields.array import Array
from shardpipe.selection.grouping import Grouping
from shardpipe.selection.samples import Selection

LOOKED_AT = 64  # samples, spread over a source, where some can speak for all


def is_cut_to_size(part: Selection, crop: Crop) -> bool:
    """Whether its rows are patches or tiles."""
    return isinstance(crop, Patch) or bool(_tile_of(part))


def check_patch(crop: Crop, fields: ParsedFields, grouping: Grouping) -> None:
    """Refuse the arguments that a `Patch` cannot go with."""
    for name, field in fields.items():
        if isinstance(field.own_crop, Patch):
            raise ShardpipeError(
                f'fields: "{name}" is resized, and a Patch keeps the stored scale. Read it as a '
                "plain field, and give the stream crop=Patch(...)."
            )
    if not isinstance(crop, Patch):
        return
    if grouping.resizes:
        raise ShardpipeError(
            "A Patch has a size of its own, and keeps the stored scale. Drop buckets=, or resize "
            "with crop=RandomResizedCrop()."
        )
    if crop.around and (crop.around not in fields or fields[crop.around].follows_crop):
        raise ShardpipeError(
            f'Patch(around="{crop.around}") needs a plain field of that name, which holds points: '
            f'fields={{"{crop.around}": "points.npy", ...}}.'
        )
    _check_followers(fields, len(crop.sides))


def _check_followers(fields: ParsedFields, axes: int) -> None:
    """Of a patch or a tile."""
    if "crop_start" in fields:
        raise ShardpipeError('fields: the batch gets a key "crop_start". Pick another name.')
    for name, field in fields.items():
        if axes > 2 and field.follows_crop and not isinstance(field, Array):
            raise ShardpipeError(
                f'fields: "{name}" has two axes, and cannot follow a cut of three. Read a volume '
                'as an Array, and its labels as Array(..., channels=None, resize="nearest").'
            )


def check_rasters(part: Selection, crop: Crop, has_picture: bool) -> None:
    """Refuse what the index shows would come wrong."""
    tile = _tile_of(part)
    # Values that were precomputed from tiles are still tiles, and have nothing left to cut.
    if not has_picture and (isinstance(crop, Patch) or (tile and not part.catalog.values)):
        raise ShardpipeError(
            f"A {'tile' if tile else 'Patch'} is cut from the main image, and no field is one. "
            'Read an array as one, as in fields={"image": Array("npy")}.'
        )
    if tile and (part.grouping.resizes or crop.keeps_whole):
        raise ShardpipeError(
            "A tile has a size of its own, and keeps the stored scale. Drop buckets= and crop=."
        )
    if tile and isinstance(crop, Patch) and len(crop.sides) != len(tile):
        raise ShardpipeError(f"A Patch of {crop.sides} cannot be cut from tiles of {tile}.")
    size = crop.sides if isinstance(crop, Patch) else tile
    axes = len(size) or 2
    if tile:
        _check_followers(part.decoded_as, axes)
    unfilled = [name for name, field in part.decoded_as.items() if field.lacks_fill]
    if size and unfilled and (sides := _find_too_small(part, size)):
        kind = type(part.decoded_as[unfilled[0]]).__name__
        raise ShardpipeError(
            f'A sample of {sides} is padded to {size}, and in "{unfilled[0]}" any value could be a '
            f"class. Give the one that your loss ignores, as {kind}(..., fill=255)."
        )
    for name, field in part.decoded_as.items():
        is_npy = isinstance(field, Array) and not (field.decode or is_spatial(field.choices[0]))
        if is_npy and field.channels_at == "last":
            shapes = part.shapes_of(part.members[name])
            some = map(part.manifest.shape, shapes[:: -(-len(shapes) // LOOKED_AT)])
            causes = [explain_channels_first(name, shape, axes) for shape in some]
            if 2 * causes.count(None) < len(causes):
                raise ShardpipeError(f"fields: {next(filter(None, causes))}")


def _find_too_small(part: Selection, size: Shape) -> Shape | None:
    """The sides of some main image that is shorter than a patch, as far as the index knows."""
    array = part.layout.array
    if part.shape_of is None or (array and array.decode):
        return None
    counts = tally(part.shape_of, len(part.picture_sizes))
    for shape in map(part.manifest.shape, np.flatnonzero(counts).tolist()):
        axis = channel_axis(shape, array.channels, len(size)) if array else None
        sides = tuple(side for n, side in enumerate(shape if array else shape[:2]) if n != axis)
        if any(map(operator.lt, sides[::-1], size[::-1])):
            return sides
    return None


def _tile_of(part: Selection) -> tuple[int, ...]:
    """The size of its samples, if they are tiles."""
    windows = part.manifest.extras.windows
    return max((form.tile for form in windows.forms), default=()) if windows else ()
