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
    if lack := _why_missing(parsed):
        raise ShardpipeError(f'device is "{parsed}", and {lack}, or leave device out.')
    return parsed


def _why_missing(device: torch.device) -> str | None:
    this = f"this torch ({torch.__version__})"
    if device.type != "cuda":
        try:
            torch.empty(0, device=device)
        except (RuntimeError, AssertionError, ImportError):  # each backend fails in its own way
            return f"{this} cannot use such a device here. Name one that this machine has"
    elif (device.index or 0) >= (count := torch.cuda.device_count()):
        if not torch.backends.cuda.is_built():
            return f"{this} is built without CUDA. Install a build that has it"
        return f"{this} sees {count} CUDA device(s). Check the driver and CUDA_VISIBLE_DEVICES"
    return None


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
