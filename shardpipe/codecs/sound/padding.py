"""Rows of sound to a batch's columns."""

from typing import Any

import numpy as np
import torch

from shardpipe.codecs.sound.codec import length_heard
from shardpipe.codecs.tensors import as_tensor


def pad_sounds(
    values: list[Any], masks: list[Any] | None, least: int
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor] | None:
    """The samples, their lengths and their mask, padded to the longest row or to `least`.

    It is None if a transform has left values that differ in more than their last axis.
    """
    rows = [as_tensor(value) if isinstance(value, np.ndarray) else value for value in values]
    if not all(isinstance(row, torch.Tensor) and row.ndim for row in rows):
        return None
    if len({(row.shape[:-1], row.dtype) for row in rows}) > 1:
        return None
    pairs = list(zip(rows, masks or [None] * len(rows), strict=True))
    # `least` counts samples, so it says nothing of what a transform has made of them.
    are_samples = all(_fits(mask, row) for row, mask in pairs)
    longest = max(least * are_samples, *(row.shape[-1] for row in rows))
    padded = rows[0].new_zeros(len(rows), *rows[0].shape[:-1], longest)
    heard = np.zeros((len(rows), longest), np.bool_)
    for number, (row, mask) in enumerate(pairs):
        padded[number, ..., : row.shape[-1]] = row
        own = mask if _fits(mask, row) else mask is None or np.asarray(mask).any()
        heard[number, : row.shape[-1]] = own
    return padded, torch.tensor(list(map(length_heard, heard))), torch.from_numpy(heard)


def _fits(mask: Any, row: torch.Tensor) -> bool:
    return getattr(mask, "shape", None) == row.shape[-1:]
