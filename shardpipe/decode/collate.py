"""Samples to a batch. A column is made as its field asks, or else by its member's codec."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import numpy as np
import torch

from shardpipe.codecs.base import Shape, Unstackable
from shardpipe.codecs.table import BYTES
from shardpipe.codecs.tensors import as_tensor
from shardpipe.decode.columns import Unfit, no_rows, padded, stacked
from shardpipe.decode.recipe import Recipe
from shardpipe.errors import ShardpipeError, describe
from shardpipe.fields import GEOMETRY_KEYS, Collate, Mask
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
    if any(row.size and "affine" in row.members for row in rows):
        raise ShardpipeError(
            '"affine" is a key of every batch with a picture. Give the field another name: '
            'fields={"my_affine": ...}.'
        )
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
                batch |= _as_asked(name, values, collation, rows, least, recipe)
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
    name: str, values: list[Any], collation: Collate, rows: list[Row], least: int, recipe: Recipe
) -> Sample:
    if callable(collation):
        try:
            return {name: collation(values)}
        except Exception as error:
            cause = f'collating "{name}" raised {error!r} on the batch that starts here.'
            raise ShardpipeError(describe(rows[0].url, rows[0].key, cause)) from error
    try:
        if collation == "pad":
            column, lengths = padded(values, least, recipe.blanks.get(name))
            if lengths.any():  # a transform may have changed the stored type
                recipe.blanks[name] = no_rows(column[0])
            return {name: column, f"{name}_length": lengths}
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
        column = (recipe.codec(name, member[0]) if member else BYTES).collate(values)
    except Unstackable as error:
        shape, first = tuple(values[error.row].shape), tuple(values[0].shape)
        cause = (
            f'"{name}" has shape {shape} and cannot be stacked with {first} of "{rows[0].key}". '
            + _ways_to_stack(name, shape, first, recipe)
        )
        raise ShardpipeError(describe(rows[error.row].url, rows[error.row].key, cause)) from None
    # The transform has not evened it out. If it made text of it, say, no batch has a tensor.
    could_stack = (isinstance(value, torch.Tensor | np.ndarray | int) for value in values)
    if name in recipe.uneven and isinstance(column, list) and any(could_stack):
        cause = (
            f'"{name}" would be a tensor in some batches, and a list in the one that starts here, '
            "whose rows differ in shape or lack it. Even them out in the transform, or pass "
            f"{_as_a_list(name, recipe)}, with optional=True for a member that some lack."
        )
        raise ShardpipeError(describe(rows[0].url, rows[0].key, cause))
    return column


def _ways_to_stack(name: str, shape: Shape, first: Shape, recipe: Recipe) -> str:
    if shape[1:] == first[1:]:
        way_out = "Store them all with the same channels, or make those agree in a"
    elif len(shape) == len(first) == 4:  # clips
        buckets = "Buckets.for_resolution(256, frames=[17, 33])"
        return f"Pass {buckets}, and keep one shape in any transform."
    elif recipe.measured:
        way_out = "Give it one size, with Picture(..., size=224) or in a"
    else:
        way_out = "Pass buckets=512, or another resolution, and keep one size a batch in any"
    return f"{way_out} transform. For a list of each as it is, pass {_as_a_list(name, recipe)}."


def _as_a_list(name: str, recipe: Recipe) -> str:
    kind = "Mask" if isinstance(recipe.fields.get(name), Mask) else "Field"
    return f'fields={{"{name}": {kind}(..., collate="list"), ...}}'
