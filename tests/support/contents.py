"""Batches as plain values, which `==` compares bit for bit."""

import torch


def contents(batches, valid_only=False):
    """For each batch its rows, without the shards' URLs."""
    return [
        [
            [(name, _plain(column[row])) for name, column in batch.items() if name != "__url__"]
            for row, valid in enumerate(batch["valid"])
            if valid or not valid_only
        ]
        for batch in batches
    ]


def _plain(value):
    if isinstance(value, torch.Tensor):
        return value.dtype, value.shape, value.stride(), value.numpy().tobytes()
    if isinstance(value, dict):
        return {name: _plain(item) for name, item in value.items()}
    return list(map(_plain, value)) if isinstance(value, list) else value
