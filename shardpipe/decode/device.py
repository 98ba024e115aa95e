"""Keeps the trainer's default device away from batches."""

from collections.abc import Callable
from typing import TypeVar

import torch
from torch.overrides import has_torch_function

T = TypeVar("T")


def on_cpu(function: Callable[[], T]) -> T:
    """Call `function` with the CPU as the default device.

    A default device is a torch function mode, which slows every operation. So ours is set only
    where there is a mode already. Asking for the default device itself would start CUDA.
    """
    if not has_torch_function((None,)):
        return function()
    with torch.device("cpu"):
        return function()
