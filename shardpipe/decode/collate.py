"""Samples to a batch: a tensor where the values agree, otherwise a list."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from shardpipe.decode.fields import GEOMETRY_KEYS
from shardpipe.decode.job import Row, Sample
from shardpipe.decode.values import as_tensor
from shardpipe.errors import ShardpipeError, describe
from shardpipe.manifest.names import kind_of


def collate(
    rows: list[Row], samples: list[Sample], valid: list[bool], stacked: Mapping[str, torch.Tensor]
) -> Sample:
    """`stacked` has the columns that were decoded straight into their batch tensor."""
    batch: Sample = {
        "__key__": [row.key for row in rows],
        "__url__": [row.url for row in rows],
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
    if name in GEOMETRY_KEYS:
        return torch.from_numpy(np.array(values, np.int64))
    member = rows[0].members.get(name)
    kind = kind_of(member[0]) if member else None
    if all(isinstance(value, int | float | np.number | np.bool_) for value in values):
        # Documents stay a list even where a batch of them happens to be all numbers.
        return values if kind in ("json", "msgpack") else as_tensor(np.array(values))

    values = [as_tensor(value) if isinstance(value, np.ndarray) else value for value in values]
    if not all(isinstance(value, torch.Tensor) for value in values):
        return values
    odd = next((i for i, value in enumerate(values) if value.shape != values[0].shape), None)
    if odd is None:
        return torch.stack(values)
    if kind == "picture":
        cause = (
            f'"{name}" has shape {tuple(values[odd].shape)} and cannot be stacked with '
            f'{tuple(values[0].shape)} of "{rows[0].key}". Pass buckets=512, or another '
            "resolution, and keep one size a batch in any transform."
        )
        raise ShardpipeError(describe(rows[odd].url, rows[odd].key, cause))
    return values
