"""Samples to a batch. Each member's codec makes its column."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import numpy as np
import torch

from shardpipe.codecs.base import Unstackable
from shardpipe.codecs.table import BYTES, codec_for
from shardpipe.codecs.tensors import as_tensor
from shardpipe.errors import ShardpipeError, describe
from shardpipe.schedule.fields import GEOMETRY_KEYS
from shardpipe.schedule.rows import Row, Sample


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
    if name in GEOMETRY_KEYS:  # pairs of whole numbers, unless a transform has changed them
        with suppress(TypeError, ValueError, RuntimeError):
            array = np.array(values)
            if array.dtype.kind in "iuf":
                return as_tensor(array if array.dtype.kind == "f" else array.astype(np.int64))
    member = rows[0].members.get(name)
    try:
        return (codec_for(member[0]) if member else BYTES).collate(values)
    except Unstackable as error:
        odd = rows[error.row]
        cause = (
            f'"{name}" has shape {tuple(values[error.row].shape)} and cannot be stacked with '
            f'{tuple(values[0].shape)} of "{rows[0].key}". Pass buckets=512, or another '
            "resolution, and keep one size a batch in any transform."
        )
        raise ShardpipeError(describe(odd.url, odd.key, cause)) from None
