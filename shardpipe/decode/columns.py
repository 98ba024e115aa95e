"""Columns that are a tensor in every batch: a `Field`'s collate="stack" and collate="pad"."""

import math
from typing import Any

import numpy as np
import torch

from shardpipe.codecs.tensors import as_tensor, first_odd_shape, stack

MAX_PADDED_BYTES, MAX_GROWTH = 1 << 30, 1024  # a column past both is refused


class Unfit(Exception):
    """One row's value cannot join the column."""

    def __init__(self, row: int, cause: str) -> None:
        super().__init__(cause)
        self.row = row


def stacked(values: list[Any]) -> torch.Tensor:
    tensors = list(map(_tensor, range(len(values)), values))
    if row := first_odd_shape(tensors):
        raise Unfit(row, f'{_shapes(tensors[row], tensors[0])}. Use "pad" or "list"')
    return _one_tensor(tensors)


def is_blank(value: Any) -> bool:
    """An empty list says no more than None of a column's type, or of its other axes."""
    return value is None or (isinstance(value, list | tuple) and not value)


def no_rows(value: Any = ()) -> torch.Tensor:
    """A tensor of length 0, with the type and the other axes of a value that is numbers."""
    try:
        tensor = _tensor(0, value)
    except Unfit:
        return no_rows()
    return tensor.new_zeros(0, *tensor.shape[1:])


def padded(
    values: list[Any], least: int = 0, like: torch.Tensor | None = None
) -> tuple[torch.Tensor, torch.Tensor]:
    """The column, and each row's length. None has the length 0, and a single number 1.

    Rows are padded to the longest, or to `least` if that is longer. If all are blank, the column
    has the type and the other axes of `like`.
    """
    tensors = {
        row: torch.atleast_1d(_tensor(row, value))
        for row, value in enumerate(values)
        if not is_blank(value)
    }
    lengths = [len(tensors.get(row, ())) for row in range(len(values))]
    first = next(iter(tensors.values()), no_rows() if like is None else like)
    rows, longest = [], max(least, *lengths)
    size = len(values) * longest * math.prod(first.shape[1:]) * first.element_size()
    if size > max(MAX_PADDED_BYTES, MAX_GROWTH * sum(t.nbytes for t in tensors.values())):
        cause = f"padding its shape {tuple(first.shape)} to {longest:,} would take {size:,} bytes"
        raise Unfit(next(iter(tensors), 0), f"{cause}, nearly all of them zeros")
    for row, length in enumerate(lengths):
        tensor = tensors.get(row, first[:0])
        if tensor.shape[1:] != first.shape[1:]:
            cause = f"{_shapes(tensor, first)} in more than axis 0"
            raise Unfit(row, f"{cause}. Only that is padded, so put the axis that varies first")
        rows.append(torch.cat([tensor, tensor.new_zeros(longest - length, *first.shape[1:])]))
    return _one_tensor(rows), torch.tensor(lengths, dtype=torch.int64)


def _tensor(row: int, value: Any) -> torch.Tensor:
    """From a number, an array, or lists of those to any depth."""
    converted = value
    if isinstance(value, list | tuple) and value:
        nested = any(isinstance(item, list | tuple) for item in value)
        converted = stack([_tensor(row, item) for item in value] if nested else list(value))
    elif isinstance(value, list | tuple):
        converted = torch.zeros(0, dtype=torch.int64)
    elif isinstance(value, int | float | np.generic | np.ndarray):
        converted = as_tensor(np.asarray(value))
    if isinstance(value, bytes):
        raise Unfit(row, "it is bytes. Give the field a decode= function that returns numbers")
    if not isinstance(converted, torch.Tensor):
        raise Unfit(row, f'{value!r:.60} is not numbers of one shape. Use "list", or a function')
    return converted


def _one_tensor(tensors: list[torch.Tensor]) -> torch.Tensor:
    if isinstance(column := stack(tensors), torch.Tensor):
        return column
    row = next(row for row, tensor in enumerate(tensors) if tensor.dtype != tensors[0].dtype)
    raise Unfit(row, f"no type holds both its {tensors[row].dtype} and {tensors[0].dtype}")


def _shapes(odd: torch.Tensor, first: torch.Tensor) -> str:
    return f"its shape {tuple(odd.shape)} differs from the {tuple(first.shape)} of another row"
