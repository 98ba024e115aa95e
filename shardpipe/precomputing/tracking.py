"""Follows a batch's rows through a `batch_transform`, which may sort, drop or repeat them."""

from collections import Counter
from collections.abc import Container, Hashable, Mapping
from itertools import compress
from numbers import Number
from typing import Any

import numpy as np
import torch

from shardpipe.errors import ShardpipeError, printable
from shardpipe.fields import OWN_KEYS
from shardpipe.job import Sample

MARKS_AN_AXIS = 8  # so many values along each axis, or up to twice that, tell a row from others
_NOT_FIELDS = (*OWN_KEYS, "affine", "source")


class RowTracker:
    """Marks the keys of a batch that is about to be transformed."""

    def __init__(self, batch: Sample) -> None:
        self._keys = list(map(_Key, batch["__key__"]))
        batch["__key__"] = list(self._keys)  # the transform may sort that list in place
        self._untouched = [column for name, column in batch.items() if name not in OWN_KEYS]
        self._marks = {name: _mark_rows(batch[name]) for name in batch if name not in _NOT_FIELDS}

    def follow(self, result: Any, invalid: Container[int]) -> list[int]:
        """The row of the given batch that each row of the transform's result is."""
        columns = list(result) if isinstance(result, tuple | list) else [result]
        if isinstance(result, Mapping):
            columns = [result.get("__key__"), *result.values()]
        order = self._find_order(result, columns, invalid)
        if isinstance(result, Mapping):
            columns = [column for name, column in result.items() if name not in _NOT_FIELDS]
        self._check_order(order, columns)
        return order

    def left_out(self, result: Any, order: list[int]) -> dict[int, str]:
        """The rows that the transform has dropped or marked as not valid, with the cause."""
        valid: Any = result.get("valid") if isinstance(result, Mapping) else None
        if not hasattr(valid, "__len__") or len(valid) != len(order):
            valid = [True] * len(order)
        dropped = set(range(len(self._keys))) - set(compress(order, valid))
        return dict.fromkeys(dropped, "the batch_transform left it out")

    def _find_order(self, result: Any, columns: list[Any], invalid: Container[int]) -> list[int]:
        keys = self._keys
        by_object = {id(key): row for row, key in enumerate(keys)}
        for column in columns:
            if isinstance(column, list | tuple) and set(map(id, column)) <= by_object.keys():
                return [by_object[id(key)] for key in column]
        if isinstance(result, Mapping) and isinstance(columns[0], list | tuple | np.ndarray):
            valid = [(str(key), row) for row, key in enumerate(keys) if row not in invalid]
            by_text = {str(key): row for row, key in enumerate(keys)} | dict(valid)
            if len(dict(valid)) == len(valid) and all(str(key) in by_text for key in columns[0]):
                return [by_text[str(key)] for key in columns[0]]
        if any(column is untouched for column in columns for untouched in self._untouched):
            return list(range(len(keys)))  # which shows that no row has moved
        raise ShardpipeError(
            "precompute cannot tell which sample each row is after the batch_transform. Let that "
            'return the "__key__" of each row too, or do its work in the function.'
        )

    def _check_order(self, order: list[int], columns: list[Any]) -> None:
        """Refuse a field that comes back only with its rows in another order than the keys."""
        returned = list(map(_mark_rows, columns))
        for name, marks in self._marks.items():
            expected = [marks[row] for row in order] if len(marks) == len(self._keys) else []
            if (
                expected
                and expected not in returned
                and Counter(expected) in map(Counter, returned)
            ):
                raise ShardpipeError(
                    printable(f'The batch_transform returns the rows of "{name}" in another order ')
                    + 'than those of "__key__", so values would be stored for the wrong samples. '
                    'Reorder "__key__" and all fields alike. If the other order is meant, return '
                    "it under a new name, beside the field."
                )


class _Key(str):
    """An object of its own for each row, so that rows with equal keys can be told apart."""

    __slots__ = ()


def _mark_rows(column: Any) -> list[Hashable]:
    """What tells the rows of a column apart, and stays as it is when they are moved."""
    has_rows = isinstance(column, list | tuple) or (_is_array(column) and column.ndim)
    return list(map(_mark, column)) if has_rows else []


def _mark(value: Any) -> Hashable:
    if _is_array(value):
        steps = (slice(None, None, max(1, side // MARKS_AN_AXIS)) for side in value.shape)
        return tuple(value[tuple(steps)].flatten().tolist()) if value.ndim else _mark(value.item())
    if isinstance(value, list | tuple):
        return tuple(map(_mark, value))
    return value if isinstance(value, str | bytes | Number | None) else id(value)


def _is_array(value: Any) -> bool:
    if isinstance(value, torch.Tensor):
        return value.layout == torch.strided and not value.is_nested
    return isinstance(value, np.ndarray) and value.dtype != object
