"""Follows a batch's rows through a `batch_transform`, which may sort, drop or repeat them."""

from collections.abc import Container, Mapping
from itertools import compress
from typing import Any

import numpy as np

from shardpipe.errors import ShardpipeError
from shardpipe.fields import OWN_KEYS
from shardpipe.job import Sample


class RowTracker:
    """Marks the keys of a batch that is about to be transformed."""

    def __init__(self, batch: Sample) -> None:
        self._keys = list(map(_Key, batch["__key__"]))
        batch["__key__"] = list(self._keys)  # the transform may sort that list in place
        self._fields = {name: column for name, column in batch.items() if name not in OWN_KEYS}

    def follow(self, result: Any, invalid: Container[int]) -> list[int]:
        """The row of the given batch that each row of the transform's result is."""
        keys = self._keys
        columns = list(result) if isinstance(result, tuple | list) else [result]
        if isinstance(result, Mapping):
            columns = [result.get("__key__"), *result.values()]
        by_object = {id(key): row for row, key in enumerate(keys)}
        for column in columns:
            if isinstance(column, list | tuple) and set(map(id, column)) <= by_object.keys():
                return [by_object[id(key)] for key in column]
        if isinstance(result, Mapping) and isinstance(columns[0], list | tuple | np.ndarray):
            valid = [(str(key), row) for row, key in enumerate(keys) if row not in invalid]
            by_text = {str(key): row for row, key in enumerate(keys)} | dict(valid)
            if len(dict(valid)) == len(valid) and all(str(key) in by_text for key in columns[0]):
                return [by_text[str(key)] for key in columns[0]]
        if any(column is untouched for column in columns for untouched in self._fields.values()):
            return list(range(len(keys)))  # which shows that no row has moved
        raise ShardpipeError(
            "precompute cannot tell which sample each row is after the batch_transform. Let that "
            'return the "__key__" of each row too, or do its work in the function.'
        )

    def left_out(self, result: Any, order: list[int]) -> dict[int, str]:
        """The rows that the transform has dropped or marked as not valid, with the cause."""
        valid: Any = result.get("valid") if isinstance(result, Mapping) else None
        if not hasattr(valid, "__len__") or len(valid) != len(order):
            valid = [True] * len(order)
        dropped = set(range(len(self._keys))) - set(compress(order, valid))
        return dict.fromkeys(dropped, "the batch_transform left it out")


class _Key(str):
    """An object of its own for each row, so that rows with equal keys can be told apart."""

    __slots__ = ()
