"""Samples to a batch: a tensor where the values agree, otherwise a list. No value is changed."""

from collections.abc import Mapping
from contextlib import suppress
from functools import reduce
from typing import Any

import numpy as np
import torch

from shardpipe.decode.values import as_tensor
from shardpipe.errors import ShardpipeError, describe
from shardpipe.formats.names import kind_of
from shardpipe.schedule.fields import GEOMETRY_KEYS
from shardpipe.schedule.job import Row, Sample

_NUMBERS = (int, float, np.number, np.bool_)


def collate(
    rows: list[Row], samples: list[Sample], valid: list[bool], stacked: Mapping[str, torch.Tensor]
) -> Sample:
    """`stacked` has the columns that were decoded straight into their batch tensor."""
    pairs = list(zip(rows, samples, strict=True))
    batch: Sample = {
        "__key__": [sample.get("__key__", row.key) for row, sample in pairs],
        "__url__": [sample.get("__url__", row.url) for row, sample in pairs],
        "valid": torch.from_numpy(np.array(valid)),
    }
    for name in dict.fromkeys(name for sample in samples for name in sample):
        if name in stacked:
            batch[name] = stacked[name]
        elif name not in batch:
            batch[name] = _column(name, [sample.get(name) for sample in samples], rows)
    return batch


def _column(name: str, values: list[Any], rows: list[Row]) -> Any:
    if isinstance(values[0], str | bytes) or any(value is None for value in values):
        return values
    if name in GEOMETRY_KEYS:  # pairs of whole numbers, unless a transform has changed them
        with suppress(TypeError, ValueError, RuntimeError):
            array = np.array(values)
            if array.dtype.kind in "iuf":
                return as_tensor(array if array.dtype.kind == "f" else array.astype(np.int64))
    member = rows[0].members.get(name)
    kind = kind_of(member[0]) if member else None
    if all(isinstance(value, _NUMBERS) for value in values):
        # Documents stay a list even where a batch of them happens to be all numbers.
        return values if kind in ("json", "msgpack") else _numbers(values)

    # A subclass, such as a masked array, holds more than a tensor could.
    values = [as_tensor(v) if type(v) in (np.ndarray, np.memmap) else v for v in values]
    if not all(isinstance(value, torch.Tensor) for value in values):
        return values
    odd = next((i for i, value in enumerate(values) if value.shape != values[0].shape), None)
    if odd is None:
        return _stacked(values)
    if kind == "picture":
        cause = (
            f'"{name}" has shape {tuple(values[odd].shape)} and cannot be stacked with '
            f'{tuple(values[0].shape)} of "{rows[0].key}". Pass buckets=512, or another '
            "resolution, and keep one size a batch in any transform."
        )
        raise ShardpipeError(describe(rows[odd].url, rows[odd].key, cause))
    return values


def _numbers(values: list[Any]) -> Any:
    """NumPy would round a large whole number that stands beside a float."""
    array = np.array(values)
    if array.dtype.kind == "f":
        pairs = zip(values, array.tolist(), strict=True)
        if any(isinstance(old, int | np.integer) and int(old) != new for old, new in pairs):
            return values
    return as_tensor(array)


def _stacked(values: list[torch.Tensor]) -> Any:
    """In the type that torch would pick, or a wider one if that would change a value."""
    dtypes = {value.dtype for value in values}
    if len(dtypes) == 1:
        return torch.stack(values)
    choices = [torch.int64, torch.float64, torch.complex128]
    choices = choices[max(2 if d.is_complex else int(d.is_floating_point) for d in dtypes) :]
    with suppress(RuntimeError):  # torch promotes no wide unsigned type
        choices.insert(0, reduce(torch.promote_types, dtypes))
    for dtype in choices:
        if all(_holds(dtype, value) for value in values):
            return torch.stack([value.to(dtype) for value in values])
    return values


def _holds(dtype: torch.dtype, value: torch.Tensor) -> bool:
    converted = value.to(dtype)
    if value.is_complex():
        return dtype.is_complex
    converted = converted.real if dtype.is_complex else converted
    same = (converted.to(value.dtype) == value) | (converted.isnan() & value.isnan())
    # An unsigned number that overflows into a signed one would come back unharmed.
    return bool((same & ((converted.double() < 0) == (value.double() < 0))).all())
