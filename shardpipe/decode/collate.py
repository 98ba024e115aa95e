"""Samples to a batch. A column is made as its field asks, or else by its member's codec."""

import math
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import numpy as np
import torch

from shardpipe.codecs.base import Shape, Unstackable
from shardpipe.codecs.table import BYTES
from shardpipe.codecs.tensors import as_tensor, first_odd_shape, stack
from shardpipe.decode.recipe import Recipe
from shardpipe.errors import ShardpipeError, describe
from shardpipe.fields import GEOMETRY_KEYS, Collate
from shardpipe.job import ColumnSpec, Row, Sample

MAX_PADDED_BYTES, MAX_GROWTH = 1 << 30, 1024  # a column past both is refused

_AFFINE = ColumnSpec("affine")


def collate(
    rows: list[Row],
    samples: list[Sample],
    valid: list[bool],
    in_place: Mapping[str, torch.Tensor],
    recipe: Recipe,
    edge: float | None = None,
) -> Sample:
    """Make a batch. `in_place` has the columns that were decoded straight into their batch tensor.

    `edge` is that of a bucket by length.
    """
    if any(row.size and _AFFINE in row.members for row in rows):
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
                batch |= _collate_as_asked(name, values, collation, rows, least, recipe)
            else:
                batch[name] = _collate_by_codec(name, values, rows, recipe)
    return batch


def is_blank(value: Any) -> bool:
    """An empty list says no more than None of a column's type, or of its other axes."""
    return value is None or (isinstance(value, list | tuple) and not value)


def no_rows(value: Any = ()) -> torch.Tensor:
    """A tensor of length 0, with the type and the other axes of a value that is numbers."""
    try:
        tensor = _to_tensor(0, value)
    except _BadValue:
        return no_rows()
    return tensor.new_zeros(0, *tensor.shape[1:])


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


def _collate_as_asked(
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
            column, lengths = _pad_column(values, least, recipe.blanks.get(name))
            if lengths.any():  # a transform may have changed the stored type
                recipe.blanks[name] = no_rows(column[0])
            return {name: column, f"{name}_length": lengths}
        return {name: _stack_column(values) if collation == "stack" else values}
    except _BadValue as error:
        cause = f'"{name}" has collate="{collation}", and {error}.'
        raise ShardpipeError(describe(rows[error.row].url, rows[error.row].key, cause)) from None


def _collate_by_codec(name: str, values: list[Any], rows: list[Row], recipe: Recipe) -> Any:
    if name in GEOMETRY_KEYS:  # pairs of whole numbers, unless a transform has changed them
        with suppress(TypeError, ValueError, RuntimeError):
            array = np.array(values)
            if array.dtype.kind in "iuf":
                return as_tensor(array if array.dtype.kind == "f" else array.astype(np.int64))
    member = rows[0].member(name)
    try:
        column = (recipe.codec(name, member[0]) if member else BYTES).collate(values)
    except Unstackable as error:
        shape, first = tuple(values[error.row].shape), tuple(values[0].shape)
        cause = (
            f'"{name}" has shape {shape} and cannot be stacked with {first} of "{rows[0].key}". '
            + _advise_stacking(name, shape, first, recipe)
        )
        raise ShardpipeError(describe(rows[error.row].url, rows[error.row].key, cause)) from None
    # The transform has not evened it out. If it made text of it, say, no batch has a tensor.
    could_stack = (isinstance(value, torch.Tensor | np.ndarray | int) for value in values)
    if name in recipe.uneven and isinstance(column, list) and any(could_stack):
        cause = (
            f'"{name}" would be a tensor in some batches, and a list in the one that starts here, '
            "whose rows differ in shape or lack it. Even them out in the transform, or pass "
            f"{_advise_list(name, recipe)}, with optional=True for a member that some lack."
        )
        raise ShardpipeError(describe(rows[0].url, rows[0].key, cause))
    return column


def _advise_stacking(name: str, shape: Shape, first: Shape, recipe: Recipe) -> str:
    if shape[1:] == first[1:]:
        way_out = "Store them all with the same channels, or make those agree in a"
    elif len(shape) == len(first) == 4:  # clips
        buckets = "Buckets.for_resolution(256, frames=[17, 33])"
        return f"Pass {buckets}, and keep one shape in any transform."
    elif recipe.measured:
        way_out = "Give it one size, with Picture(..., size=224) or in a"
    else:
        way_out = "Pass buckets=512, or another resolution, and keep one size a batch in any"
    return f"{way_out} transform. For a list of each as it is, pass {_advise_list(name, recipe)}."


def _advise_list(name: str, recipe: Recipe) -> str:
    kind = "Mask" if name in recipe.fields and recipe.fields[name].channels else "Field"
    return f'fields={{"{name}": {kind}(..., collate="list"), ...}}'


class _BadValue(Exception):
    """One row's value cannot join the column."""

    def __init__(self, row: int, cause: str) -> None:
        super().__init__(cause)
        self.row = row


def _stack_column(values: list[Any]) -> torch.Tensor:
    tensors = list(map(_to_tensor, range(len(values)), values))
    if row := first_odd_shape(tensors):
        raise _BadValue(row, f'{_explain_shapes(tensors[row], tensors[0])}. Use "pad" or "list"')
    return _stack_tensors(tensors)


def _pad_column(
    values: list[Any], least: int = 0, like: torch.Tensor | None = None
) -> tuple[torch.Tensor, torch.Tensor]:
    """The column, and each row's length. None has the length 0, and a single number 1.

    Rows are padded to the longest, or to `least` if that is longer. If all are blank, the column
    has the type and the other axes of `like`.
    """
    tensors = {
        row: torch.atleast_1d(_to_tensor(row, value))
        for row, value in enumerate(values)
        if not is_blank(value)
    }
    lengths = [len(tensors.get(row, ())) for row in range(len(values))]
    first = next(iter(tensors.values()), no_rows() if like is None else like)
    rows, longest = [], max(least, *lengths)
    size = len(values) * longest * math.prod(first.shape[1:]) * first.element_size()
    if size > max(MAX_PADDED_BYTES, MAX_GROWTH * sum(t.nbytes for t in tensors.values())):
        cause = f"padding its shape {tuple(first.shape)} to {longest:,} would take {size:,} bytes"
        raise _BadValue(next(iter(tensors), 0), f"{cause}, nearly all of them zeros")
    for row, length in enumerate(lengths):
        tensor = tensors.get(row, first[:0])
        if tensor.shape[1:] != first.shape[1:]:
            cause = f"{_explain_shapes(tensor, first)} in more than axis 0"
            raise _BadValue(row, f"{cause}. Only that is padded, so put the axis that varies first")
        rows.append(torch.cat([tensor, tensor.new_zeros(longest - length, *first.shape[1:])]))
    return _stack_tensors(rows), torch.tensor(lengths, dtype=torch.int64)


def _to_tensor(row: int, value: Any) -> torch.Tensor:
    """From a number, an array, or lists of those to any depth."""
    converted = value
    if isinstance(value, list | tuple) and value:
        nested = any(isinstance(item, list | tuple) for item in value)
        converted = stack([_to_tensor(row, item) for item in value] if nested else list(value))
    elif isinstance(value, list | tuple):
        converted = torch.zeros(0, dtype=torch.int64)
    elif isinstance(value, int | float | np.generic | np.ndarray):
        converted = as_tensor(np.asarray(value))
    if isinstance(value, bytes):
        raise _BadValue(row, "it is bytes. Give the field a decode= function that returns numbers")
    if not isinstance(converted, torch.Tensor):
        raise _BadValue(
            row, f'{value!r:.60} is not numbers of one shape. Use "list", or a function'
        )
    return converted


def _stack_tensors(tensors: list[torch.Tensor]) -> torch.Tensor:
    if isinstance(column := stack(tensors), torch.Tensor):
        return column
    row = next(row for row, tensor in enumerate(tensors) if tensor.dtype != tensors[0].dtype)
    raise _BadValue(row, f"no type holds both its {tensors[row].dtype} and {tensors[0].dtype}")


def _explain_shapes(odd: torch.Tensor, first: torch.Tensor) -> str:
    return f"its shape {tuple(odd.shape)} differs from the {tuple(first.shape)} of another row"
