"""The `device` arguments, and what keeps the trainer's default device away from batches."""

from collections.abc import Callable
from typing import TypeVar

import torch
from torch.overrides import has_torch_function

from shardpipe.errors import ShardpipeError

T = TypeVar("T")
Device = str | int | torch.device


def parse_device(device: Device) -> torch.device:
    """Read a `device` argument. This does not start CUDA, which a later fork would not survive."""
    try:
        parsed = torch.device("cuda", device) if type(device) is int else torch.device(device)
    except (RuntimeError, TypeError):
        raise ShardpipeError(
            f'device must be a name such as "cuda" or "cuda:1", a GPU\'s number or a torch.device, '
            f"not {device!r}."
        ) from None
    if parsed.type == "cuda" and (parsed.index or 0) >= (count := torch.cuda.device_count()):
        raise ShardpipeError(
            f'device is "{parsed}", and this torch ({torch.__version__}) sees {count} CUDA '
            "device(s). Check the driver and CUDA_VISIBLE_DEVICES, or leave device out."
        )
    return parsed


def with_index(device: torch.device) -> torch.device:
    """A bare "cuda" is the calling thread's present GPU."""
    if device.type == "cuda" and device.index is None:
        return torch.device("cuda", torch.cuda.current_device())
    return device


def on_cpu(function: Callable[[], T]) -> T:
    """Call `function` with the CPU as the default device.

    A default device is a torch function mode, which slows every operation. So ours is set only
    where there is a mode already. Asking for the default device itself would start CUDA.
    """
    if not has_torch_function((None,)):
        return function()
    with torch.device("cpu"):
        return function()
