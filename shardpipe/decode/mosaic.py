"""Rows under `Mosaic`. Each sample is loaded once, unplaced, and rows are then joined from tiles.

`shardpipe inspect` checks a recipe here, and starts without torch.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from shardpipe.codecs.base import Codec, Context, Pending
from shardpipe.codecs.picture.codec import PictureCodec
from shardpipe.codecs.picture.header import picture_header
from shardpipe.crops.mosaic import Mosaic
from shardpipe.decode.recipe import Recipe
from shardpipe.decode.replay import Outs
from shardpipe.errors import ShardpipeError
from shardpipe.geometry import Geometry, Size
from shardpipe.job import Sample

KEYS = "mosaic_keys"

Fills = list[Callable[[], object]]


@dataclass(slots=True)
class Unplaced:
    """A sample's value that follows the crop, as `Codec.decode_unplaced` gives it."""

    codec: Codec
    content: Any = None


class UnplacedCodec(Codec):
    """Stands in for a codec that `joins_tiles`."""

    def __init__(self, usual: Codec) -> None:
        self._usual, self.unzips = usual, usual.unzips

    def decode(self, data: bytes, context: Context) -> Unplaced:
        return Unplaced(self._usual, self._usual.decode_unplaced(data, context))


class UnplacedPictureCodec(PictureCodec):
    """The same for images, which are decoded whole and as large as any tile may need them.

    So neither a tile's pixels, nor whether an image fails, depend on which rows a rank makes of it.
    """

    def __init__(self, mosaic: Mosaic) -> None:
        self._mosaic = mosaic

    def geometries(self, size: Size, context: Context) -> list[Geometry]:
        own = context.geometry_for(size)
        return [Geometry.whole(own.original, self._mosaic.largest_size(own.original, own.target))]

    def begin(self, data: bytes, context: Context) -> Pending:
        from shardpipe.codecs.picture.fit import plan_decoding

        header, value = picture_header(data), Unplaced(self)
        decoding = plan_decoding(data, header, self.geometries(header.upright, context), context)

        def fill() -> None:
            value.content = header, decoding.run()

        return Pending(value, fill)

    def join_tiles(self, tiles: Sequence[tuple[Any, Geometry]], out: Any) -> Any:
        from shardpipe.codecs.picture.tiles import plan_tiles

        out, fill = plan_tiles(tiles, out)
        return Pending(self.view(out), fill)


class UnplacedRecipe(Recipe):
    """A recipe under which whatever follows the crop is left `Unplaced`."""

    crop: Mosaic

    def codec(self, name: str, extension: str) -> Codec:
        if (key := (f"unplaced {name}", extension)) not in self._codecs:
            codec = super().codec(name, extension)
            if type(codec) is PictureCodec:
                codec = UnplacedPictureCodec(self.crop)
            elif codec.joins_tiles and self.following([name]).get(name):
                codec = UnplacedCodec(codec)
            self._codecs[key] = codec
        return self._codecs[key]


def join_samples(
    samples: Sequence[Sample], tiles: Sequence[Geometry], outs: Outs, fills: Fills
) -> Sample:
    """A row, from the unplaced sample of each of its tiles. The first is its own.

    What its codecs leave for later is appended to `fills`: see `Codec.begin`.
    """
    import torch

    row = dict(samples[0])
    for name, own in samples[0].items():
        if own is None:  # an optional member. Missing boxes are not None, but an empty target.
            continue
        values = zip([sample.get(name) for sample in samples], tiles, strict=True)
        if found := [(value, tile) for value, tile in values if type(value) is Unplaced]:
            contents = [(value.content, tile) for value, tile in found]
            joined = found[0][0].codec.join_tiles(contents, outs.get(name))
            if isinstance(joined, Pending):
                joined, fill = joined
                fills.append(fill)
            row[name] = torch.from_numpy(joined) if isinstance(joined, np.ndarray) else joined
    row[KEYS] = [sample["__key__"] for sample in samples]
    return row


def check_mosaic(recipe: Recipe) -> None:
    """Refuse what cannot go with a mosaic."""
    for name, field in recipe.fields.items():
        if isinstance(field.own_crop, Mosaic):
            raise ShardpipeError(
                f'fields: "{name}" has a crop of its own, which sees no other sample. Read it as a '
                "plain field, and give the stream crop=Mosaic()."
            )
    if not isinstance(recipe.crop, Mosaic):
        return
    if not recipe.training:
        raise ShardpipeError(
            "Mosaic is for training, since validation has no global batch to take partners from. "
            "Pass crop=Letterbox(), with buckets=Buckets.for_long_side(640) for rectangles."
        )
    if not recipe.decode:
        raise ShardpipeError("Mosaic joins decoded images, so it cannot go with decode=False.")
    if KEYS in recipe.fields:
        raise ShardpipeError(f'fields: Mosaic adds the key "{KEYS}". Pick another name.')
    for name, field in recipe.following(()).items():
        if field.is_pattern or field.has_frames or not _joins_tiles(recipe, name):
            raise ShardpipeError(
                f'fields: "{name}" would have to follow the mosaic, which only single images, '
                "masks, arrays and boxes can. Give it a size of its own, with Picture(..., "
                "size=224) or Video(..., size=224), or use another crop."
            )


def _joins_tiles(recipe: Recipe, name: str) -> bool:
    codecs = (recipe.codec(name, extension) for extension in recipe.fields[name].choices)
    return all(codec.joins_tiles or type(codec) is PictureCodec for codec in codecs)
