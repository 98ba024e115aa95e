"""Samples to a batch. A column is made as its field asks, or else by its member's codec."""

import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence

from shardpipe.codecs.base import Codec, Shape, Unstackable
from shardpipe.codecs.table import BYTES
from shardpipe.codecs.tensors import as_tensor, first_odd_shape, in_one_type, stack, stack_rows
from shardpipe.decode.recipe import Recipe
from shardpipe.errors import ShardpipeError, describe
from shardpipe.fields import GEOMETRY_KEYS, Array, Collate
from shardpipe.fields.base import WITH_LENGTHS
from shardpipe.geometry import Affine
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
    batch = own_columns(
        [sample.get("__key__", row.key) for row, sample in pairs],
        [sample.get("__url__", row.url) for row, sample in pairs],
        valid,
    )
    names = dict.fromkeys(name for sample in samples for name in sample)
    values = {
        name: [sample.get(name) for sample in samples]
        for name in names
        if name in in_place or name not in batch
    }
    first = {name: member[0] for name in values if (member := rows[0].member(name))}
    return batch | collate_columns(rows, values, in_place, first, recipe, edge)


def own_columns(keys: list[str], urls: list[str], valid: list[bool]) -> Sample:
    """Those that every batch begins with."""
    return {
        "__key__": list(keys),
        "__url__": list(urls),
        "valid": torch.from_numpy(np.array(valid)),
    }


def collate_columns(
    rows: Sequence[Row],
    columns: Mapping[str, Any],
    in_place: Mapping[str, torch.Tensor],
    extensions: Mapping[str, str | None],
    recipe: Recipe,
    edge: float | None,
) -> Sample:
    """The same from each key's values. `extensions` are those of the first row's members."""
    batch: Sample = {}
    for name, values in columns.items():
        if name in in_place:
            batch[name] = in_place[name]
        elif name in batch:  # the lengths of a padded column
            continue
        elif (field := recipe.fields.get(name)) and (
            together := field.collate_keys(name, columns, recipe.measured, edge)
        ):
            batch |= together
        elif collation := recipe.collation(name):
            least = _least_length(values, columns, edge, recipe) if collation == "pad" else 0
            batch |= _collate_as_asked(name, values, collation, rows, least, recipe)
        else:
            codec = recipe.codec(name, own) if (own := extensions.get(name)) else BYTES
            batch[name] = _collate_by_codec(name, values, codec, rows, recipe)
    return batch


def convert_affine(value: Any) -> Any:
    """An `Affine`, or a list of them, as the tensor that users get. Anything else is kept."""
    if type(value) is Affine or (type(value) is list and set(map(type, value)) == {Affine}):
        return torch.from_numpy(np.array(value, np.float32))
    return value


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


def _least_length(
    values: list[Any], columns: Mapping[str, Any], edge: float | None, recipe: Recipe
) -> int:
    """The edge, if a padded field is what the buckets measure. A transcript beside audio is not."""
    if edge is None:
        return 0
    measured = list(map(length_of, columns.get(recipe.measured or "", ())))
    if set(measured) <= {None}:
        # Nothing says what a column counts, except that a float, as of seconds, is no count.
        return edge if isinstance(edge, int) else 0
    pairs = zip(values, measured, strict=True)
    return int(edge) if all(own is None or length_of(own) == length for own, length in pairs) else 0


def length_of(value: Any) -> int | None:
    """That of its first axis, if it has one."""
    has_axis = isinstance(value, list | tuple) or getattr(value, "ndim", 0) > 0
    return len(value) if has_axis else None


def _collate_as_asked(
    name: str,
    values: list[Any],
    collation: Collate,
    rows: Sequence[Row],
    least: int,
    recipe: Recipe,
) -> Sample:
    if callable(collation):
        try:
            return {name: collation(values)}
        except Exception as error:
            cause = f'collating "{name}" raised {error!r} on the batch that starts here.'
            raise ShardpipeError(describe(rows[0].url, rows[0].key, cause)) from error
    try:
        if collation in WITH_LENGTHS:
            tensors = _as_sequences(values, recipe.blanks.get(name))
            lengths = torch.tensor([tensor.shape[0] for tensor in tensors], dtype=torch.int64)
            if lengths.any():  # a transform may have changed the stored type
                recipe.blanks[name] = no_rows(tensors[0])
            column = _pad_column(tensors, least) if collation == "pad" else torch.cat(tensors)
            return {name: column, f"{name}_length": lengths}
        return {name: _stack_column(values) if collation == "stack" else values}
    except _BadValue as error:
        cause = f'"{name}" has collate="{collation}", and {error}.'
        raise ShardpipeError(describe(rows[error.row].url, rows[error.row].key, cause)) from None


def _collate_by_codec(
    name: str, values: list[Any], codec: Codec, rows: Sequence[Row], recipe: Recipe
) -> Any:
    if name == "affine":
        if isinstance(column := convert_affine(values), torch.Tensor):
            return column
        values = list(map(convert_affine, values))  # some rows have no image
    if name in GEOMETRY_KEYS:  # pairs of whole numbers, unless a transform has changed them
        with suppress(TypeError, ValueError, RuntimeError):
            array = np.array(values)
            if array.dtype.kind in "iuf":
                return as_tensor(array if array.dtype.kind == "f" else array.astype(np.int64))
    try:
        column = codec.collate(values)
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
    if isinstance(recipe.fields.get(name), Array):
        return "Give all the same channels, and one size by buckets= or by crop=Patch(...)."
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
    kind = "Mask" if name in recipe.fields and recipe.fields[name].channels_at else "Field"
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
    return stack_rows(_in_one_type(tensors))


def _as_sequences(values: list[Any], like: torch.Tensor | None) -> list[torch.Tensor]:
    """Tensors that differ only in length. None has the length 0, and a single number 1.

    If all are blank, they have the type and the other axes of `like`.
    """
    tensors = {
        row: _with_axis(_to_tensor(row, value))
        for row, value in enumerate(values)
        if not is_blank(value)
    }
    first = next(iter(tensors.values()), no_rows() if like is None else like)
    blank = first[:0]
    rows = [tensors.get(row, blank) for row in range(len(values))]
    for row, tensor in enumerate(rows):
        if tensor.shape[1:] != first.shape[1:]:
            cause = f"{_explain_shapes(tensor, first)} in more than axis 0"
            raise _BadValue(row, f"{cause}. Only that may vary, so put the axis that varies first")
    return _in_one_type(rows)


def _pad_column(rows: list[torch.Tensor], least: int) -> torch.Tensor:
    """Pad to the longest row, or to `least` if that is longer."""
    first, longest = rows[0], max(least, *(tensor.shape[0] for tensor in rows))
    size = len(rows) * longest * math.prod(first.shape[1:]) * first.element_size()
    if size > MAX_PADDED_BYTES and size > MAX_GROWTH * sum(tensor.nbytes for tensor in rows):
        row = next((row for row, tensor in enumerate(rows) if len(tensor)), 0)
        cause = (
            f"padding its shape {tuple(rows[row].shape)} to {longest:,} would take {size:,} bytes"
        )
        raise _BadValue(row, f"{cause}, nearly all of them zeros")
    # torch pads to the longest row.
    first = torch.cat([first, first.new_zeros(longest - len(first), *first.shape[1:])])
    return pad_sequence([first, *rows[1:]], batch_first=True)


def _with_axis(tensor: torch.Tensor) -> torch.Tensor:
    return tensor if tensor.ndim else tensor[None]


def _to_tensor(row: int, value: Any) -> torch.Tensor:
    """From a number, an array, or lists of those to any depth."""
    if isinstance(converted := value, torch.Tensor):
        return converted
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


def _in_one_type(tensors: list[torch.Tensor]) -> list[torch.Tensor]:
    if alike := in_one_type(tensors):
        return alike
    row = next(row for row, tensor in enumerate(tensors) if tensor.dtype != tensors[0].dtype)
    raise _BadValue(row, f"no type holds both its {tensors[row].dtype} and {tensors[0].dtype}")


def _explain_shapes(odd: torch.Tensor, first: torch.Tensor) -> str:
    return f"its shape {tuple(odd.shape)} differs from the {tuple(first.shape)} of another row"
