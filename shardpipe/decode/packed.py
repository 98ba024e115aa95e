"""What `Packs` adds to the making of a batch: a check of each length, and the keys of the packs."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch

from shardpipe.codecs.base import Shape
from shardpipe.crops import NativeSize
from shardpipe.decode.collate import length_of
from shardpipe.decode.recipe import Recipe
from shardpipe.decode.samples import Failed
from shardpipe.decode.transforms import transform_sample
from shardpipe.errors import ShardpipeError
from shardpipe.fields.array import Array
from shardpipe.job import Packing, Row, Sample
from shardpipe.selection.tokens import is_counted


class PackedRows:
    """The pack and length of each row of a draft. A spare brings a length of its own."""

    def __init__(self, planned: Packing) -> None:
        self._planned, self.lengths = planned, list(planned.lengths)

    def note(self, numbers: Sequence[int], lengths: list[int]) -> None:
        for number, length in zip(numbers, lengths, strict=True):
            self.lengths[number] = length

    def that_fit(self) -> list[int]:
        """All rows but those whose spare is too long. One stays if its pack has no other."""
        packs, room, keeps_rows = self._planned
        fitting = [n for n, own in enumerate(self.lengths) if keeps_rows or own <= room[n]]
        filled = {packs[number] for number in fitting}
        alone = [packs.index(pack) for pack in set(packs) - filled]
        return sorted(fitting + alone)

    def of_rows(self, numbers: Sequence[int]) -> Packing:
        packs, lengths = self._planned.packs, self.lengths
        return Packing([packs[n] for n in numbers], [lengths[n] for n in numbers])


def transform_packed(recipe: Recipe, row: Row, sample: Sample, length: int) -> Sample | Failed:
    """Transform a sample, which fails if it does not then have the length that it was packed by."""
    keys = list(sample)
    decoded = {name: _count_tokens(recipe, name, sample[name]) for name in _images(recipe, row)}
    result = transform_sample(recipe, row, sample)
    if isinstance(result, Failed) or not recipe.decode:
        return result
    # A rejected sample keeps its place, so a key that it has lost is empty, and not renamed.
    seen = result if result.get("valid", True) else dict.fromkeys(keys) | result
    images = 0
    for name, before in decoded.items():  # a transform may have renamed it, or cut it into patches
        after = _count_tokens(recipe, name, seen[name]) if name in seen else None
        images += (before or 0) if after is None else after
    return _check_length(recipe, seen, length, images, decoded) or result


def add_packing_keys(batch: Sample, packing: Packing) -> Sample:
    lengths = np.array(packing.lengths, np.int64)
    starts = np.append(0, np.cumsum(lengths))
    keys = {
        "pack": np.array(packing.packs, np.int64),
        "length": lengths,
        "cu_seqlens": starts.astype(np.int32),
        "position_ids": np.arange(starts[-1]) - starts[:-1].repeat(lengths),
    }
    if name := next(filter(batch.__contains__, keys), None):
        raise ShardpipeError(
            f'"{name}" is a key of every batch under Packs. Give the field, or what the transform '
            f'adds, another name, such as "my_{name}". A batch_transform may replace it.'
        )
    return batch | {name: torch.from_numpy(array) for name, array in keys.items()}


def _images(recipe: Recipe, row: Row) -> set[str]:
    """The batch keys that count towards a row's length by their pixels."""
    if not (recipe.decode and recipe.crop.keeps_whole):
        return set()
    members = ((column.name, member) for column, member in row.members.items())
    return {name for name, own in members if own and is_counted(recipe.fields, name, own[0])}


def _count_tokens(recipe: Recipe, name: str, value: Any) -> int | None:
    """Of an image, a video or a list of images. None if the value is no longer such a thing."""
    crop, field = recipe.crop, recipe.fields.get(name)
    assert isinstance(crop, NativeSize)
    axes, total = 4 if field and field.has_frames else 3, 0
    for item in () if value is None else value if isinstance(value, list) else [value]:
        shape: Shape = getattr(item, "shape", ())  # also of an image that a device is to decode
        if len(shape) != axes or (shape[0] != 3 and not isinstance(field, Array)):
            return None
        *_, frames, height, width = 1, *shape[1:]
        total += height * width // crop.multiple**2 * crop.time_steps(frames)
    return total


def _check_length(
    recipe: Recipe, sample: Sample, planned: int, images: int, image_names: Iterable[str]
) -> Failed | None:
    """A sequence may also have the whole length, once a transform has put in its placeholders."""
    lengths = _measure_sequences(recipe, sample, image_names)
    found = {*lengths.values(), sum(lengths.values())}
    if not lengths or planned - images in found or (recipe.measured and planned in found):
        return None
    parts = [f'{own:,} in "{name}"' for name, own in lengths.items() if name]
    parts += [f"{images:,} for images"] * recipe.crop.keeps_whole
    cause = f"the index gives it the length {planned:,}, and it has {' and '.join(parts)}"
    if recipe.measured and recipe.measured not in lengths:
        cause += f'. The column "{recipe.measured}" must count what collate="concat" joins'
    if recipe.transform:
        cause += ". Under Packs, a transform must keep a sample's length"
    return Failed(cause)


def _measure_sequences(
    recipe: Recipe, sample: Sample, image_names: Iterable[str]
) -> dict[str, int]:
    """By name: the field that samples are packed by or, for a column, those that it may count."""
    if not (by := recipe.measured):
        return {"": 0}
    names = [by]
    if by not in sample or (sample[by] is not None and length_of(sample[by]) is None):
        joined = {name for name, field in recipe.fields.items() if field.collation == "concat"}
        names = sorted(joined.intersection(sample).difference(image_names))
    return {name: length_of(sample[name]) or 0 for name in names}
