"""Copies a batch's tensors to page-locked memory, from which a GPU reads without blocking."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from shardpipe.errors import warn
from shardpipe.runtime.transfer import GpuThreads, map_leaves, pinned

Step = Callable[[Any], Any]


def pinners(pin_memory: bool) -> tuple[Step, Step]:
    """A function for the caller's thread, and one for ours that is bound to the caller's GPU."""
    if pin_memory and not torch.cuda.is_available():
        warn("pin_memory=True has no effect: there is no CUDA device.")
    elif pin_memory:
        return _pin, partial(_pin_on_thread, GpuThreads(torch.cuda.current_device()))
    return unchanged, unchanged


def unchanged(batch: Any) -> Any:
    return batch


def _pin_on_thread(threads: GpuThreads, batch: Any) -> Any:
    threads.prepare()
    return _pin(batch)


def _pin(batch: Any) -> Any:
    return map_leaves(_pin_leaf, batch, "pin_memory")


def _pin_leaf(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return pinned(value)
    return value.pin_memory() if hasattr(type(value), "pin_memory") else value
