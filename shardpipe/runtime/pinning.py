"""Copies a batch's tensors to page-locked memory, from which a GPU reads without blocking."""

import copy
from collections.abc import Callable, MutableMapping
from functools import partial
from typing import Any

import torch

from shardpipe.errors import warn


def pinner(pin_memory: bool) -> Callable[[Any], Any]:
    """A function for any thread, bound to the caller's GPU so that no rank touches GPU 0."""
    if pin_memory and not torch.cuda.is_available():
        warn("pin_memory=True has no effect: there is no CUDA device.")
    elif pin_memory:
        return partial(_pinned_for, torch.cuda.current_device())
    return lambda batch: batch


def _pinned_for(device: int, batch: Any) -> Any:
    torch.cuda.set_device(device)
    return _pinned(batch)


def _pinned(value: Any) -> Any:
    if hasattr(value, "pin_memory"):
        return value.pin_memory()
    if isinstance(value, MutableMapping):
        pinned = copy.copy(value)
        pinned.update({name: _pinned(item) for name, item in value.items()})
        return pinned
    if isinstance(value, tuple) and hasattr(value, "_make"):
        return value._make(map(_pinned, value))
    if type(value) in (list, tuple):
        return type(value)(map(_pinned, value))
    return value
