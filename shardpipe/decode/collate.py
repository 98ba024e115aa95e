"""Samples to a batch. A column is made as its field asks, or else by its member's codec."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import numpy as np
import torch

from shardpipe.codecs.base import Unstackable
from shardpipe.codecs.table import BYTES
from shardpipe.codecs.tensors import as_tensor
from shardpipe.decode.columns import Unfit, padded, stacked
from shardpipe.decode.recipe import Recipe
from shardpipe.errors import ShardpipeError, describe
from shardpipe.fields import GEOMETRY_KEYS, Collate
from shardpipe.schedule.rows import Row, Sample


def collate(
    rows: list[Row],
    samples: list[Sample],
    valid: list[bool],
    in_place: Mapping[str, torch.Tensor],
    recipe: Recipe,
    edge: float | None = None,
) -> Sample:
    """`in_place` has the columns that were decoded straight into their batch tensor.

    `edge` is that of a bucket by length.
    """
    pairs = list(zip(rows, samples, strict=True))
    batch: Sample = {
        "__key__": [sample.get("__key__", row.key) for row, sample in pairs],
        "__url__": [sample.get("__url__", row.url) for row, sample in pairs],
        "valid": torch.from_numpy(np.array(valid)),
    }
    for name in dict.fromkeys(name for sample in samples for name in sample):
        if name in in_place:
            batch[name] = in_place[name]
        elif name not in batch:
            values = [sample.get(name) for sample in samples]
            if collation := recipe.collation(name):
                least = _least_length(name, samples, edge, recipe) if collation == "pad" else 0
                batch |= _as_asked(name, values, collation, rows, least)
            else:
                batch[name] = _by_codec(name, values, rows, recipe)
    return batch


def _least_length(name: str, samples: list[Sample], edge: float | None, recipe: Recipe) -> int:
    """The edge, if a padded field is what the buckets measure. A transcript beside audio is not."""
    if edge is None:
        return 0
    measured = [_length(sample.get(recipe.measured or "")) for sample in samples]
    if set(measured) == {None}:
        # Nothing says what a column counts, except that a float, as of seconds, is no count.
        return edge if isinstance(edge, int) else 0
    pairs = zip((sample.get(name) for sample in samples), measured, strict=True)
    return int(edge) if all(own is None or _length(own) == length for own, length in pairs) else 0


def _length(value: Any) -> int | None:
    has_axis = isinstance(value, list | tuple) or getattr(value, "ndim", 0) > 0
    return len(value) if has_axis else None


def _as_asked(
    name: str, values: list[Any], collation: Collate, rows: list[Row], least: int
) -> Sample:
    if callable(collation):
        try:
            return {name: collation(values)}
        except Exception as error:
            cause = f'collating "{name}" raised {error!r} on the batch that starts here.'
            raise ShardpipeError(describe(rows[0].url, rows[0].key, cause)) from error
    try:
        if collation == "pad":
            return dict(zip((name, f"{name}_length"), padded(values, least), strict=True))
        return {name: stacked(values) if collation == "stack" else values}
    except Unfit as error:
        cause = f'"{name}" has collate="{collation}", and {error}.'
        raise ShardpipeError(describe(rows[error.row].url, rows[error.row].key, cause)) from None


def _by_codec(name: str, values: list[Any], rows: list[Row], recipe: Recipe) -> Any:
    if name in GEOMETRY_KEYS:  # pairs of whole numbers, unless a transform has changed them
        with suppress(TypeError, ValueError, RuntimeError):
            array = np.array(values)
            if array.dtype.kind in "iuf":
                return as_tensor(array if array.dtype.kind == "f" else array.astype(np.int64))
    member = rows[0].members.get(name)
    try:
        return (recipe.codec(name, member[0]) if member else BYTES).collate(values)
    except Unstackable as error:
        odd = rows[error.row]
        shape, first = tuple(values[error.row].shape), tuple(values[0].shape)
        way_out = "Pass buckets=512, or another resolution, and keep one size a batch in any"
        if recipe.measured:
            way_out = "Give it one size, with Picture(..., size=224) or in a"
        if shape[1:] == first[1:]:
            way_out = "Store them all with the same channels, or make those agree in a"
        elif len(shape) == len(first) == 4:  # clips
            way_out = "Pass Buckets.for_resolution(256, frames=[17, 33]), and keep one shape in any"
        cause = (
            f'"{name}" has shape {shape} and cannot be stacked with {first} of "{rows[0].key}". '
            f"{way_out} transform."
        )
        raise ShardpipeError(describe(odd.url, odd.key, cause)) from None
