"""Moves one batch to a device: sent on a side stream, then received on the consumer's."""

import copy
import ctypes
import dataclasses
import threading
from collections.abc import Callable, MutableMapping
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple, TypeVar

import torch
from torch.overrides import has_torch_function

from shardpipe.errors import ShardpipeError, warn

_PLAIN = frozenset([str, bytes, int, float, bool, type(None)])
_CAPTURE_MODE_RELAXED = 2


class GpuThreads:
    """Sets up the loader's own threads for pinning and copying. Make it on the consumer's."""

    def __init__(self, device: torch.device | int) -> None:
        self._device, self._own = device, threading.local()
        torch.get_num_threads()  # this settles the consumer's count, which would follow ours

    def prepare(self) -> None:
        """Call it on such a thread, before each batch."""
        if not hasattr(self._own, "is_prepared"):
            self._own.is_prepared = True
            torch.get_num_threads()  # likewise, or the first copy would settle this thread's anew
            torch.set_num_threads(1)  # a copy gains little from cores that the decoders need
            torch.cuda.set_device(self._device)  # a new thread is on GPU 0
            _spare_graph_captures()


def _spare_graph_captures() -> None:
    """By default, a thread that allocates or queries spoils a CUDA graph that another captures."""
    mode = ctypes.byref(ctypes.c_int(_CAPTURE_MODE_RELAXED))
    with suppress(OSError):  # no driver
        if torch.version.hip:
            ctypes.CDLL("libamdhip64.so").hipThreadExchangeStreamCaptureMode(mode)
        else:
            ctypes.CDLL("libcuda.so.1").cuThreadExchangeStreamCaptureMode(mode)


class Sent(NamedTuple):
    """A batch whose copies may still be under way."""

    batch: Any
    tensors: list[torch.Tensor]  # that were made on the side stream
    arrived: torch.cuda.Event
    is_whole: bool  # False if it holds something that has to move itself


class Transfer:
    """The way to a device that has no CUDA streams: a plain copy, on the consumer's thread."""

    def __init__(self, device: torch.device) -> None:
        self.device = device

    def stage(self, batch: Any) -> Any:
        """On a thread of ours, as a batch arrives from a worker. `send` does not depend on it."""
        return batch

    def send(self, batch: Any) -> Any:
        """On a thread of its own, while the consumer works on the batch before."""
        return batch

    def receive(self, sent: Any) -> Any:
        """On the consumer's thread."""
        return map_leaves(self._moved, sent)

    def _moved(self, value: Any) -> Any:
        return value.to(self.device) if _can_move(value) else value


class CudaTransfer(Transfer):
    """Copies from page-locked memory on a side stream."""

    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        self._stream, self._threads = torch.cuda.Stream(device), GpuThreads(device)

    def stage(self, batch: Any) -> Any:
        self._threads.prepare()
        return map_leaves(pinned, batch)

    def send(self, batch: Any) -> Sent:
        tensors: list[torch.Tensor] = []
        others: list[Any] = []

        def sent(value: Any) -> Any:
            if not _can_pin(value):
                others.append(value)
                return value
            tensors.append(pinned(value).to(self.device, non_blocking=True))
            return tensors[-1]

        self._threads.prepare()
        with torch.cuda.stream(self._stream):
            batch = map_leaves(sent, batch)
        return Sent(batch, tensors, self._stream.record_event(), not any(map(_can_move, others)))

    def receive(self, sent: Sent) -> Any:
        consumer = torch.cuda.current_stream(self.device)
        consumer.wait_event(sent.arrived)
        for tensor in sent.tensors:
            # Or a later batch could take its memory while the consumer's kernels are still queued.
            tensor.record_stream(consumer)
        return sent.batch if sent.is_whole else super().receive(sent.batch)


def transfer_to(device: torch.device) -> Transfer:
    return CudaTransfer(device) if device.type == "cuda" else Transfer(device)


def map_leaves(function: Callable[[Any], Any], value: Any, method: str = "to") -> Any:
    """A copy of nested containers, with a function applied to all but their text and numbers.

    What has a `method` of that name is not entered, unless it is a mapping.
    """
    if type(value) in _PLAIN:  # first, since a column of JSON has thousands
        return value
    walk = partial(map_leaves, function, method=method)
    if isinstance(value, MutableMapping):
        mapped = copy.copy(value)
        mapped.update({name: walk(item) for name, item in value.items()})
        return mapped
    if hasattr(type(value), method) or isinstance(value, type):
        return function(value)
    if isinstance(value, tuple) and hasattr(value, "_make"):
        return value._make(map(walk, value))
    if type(value) in (list, tuple):
        return type(value)(map(walk, value))
    if dataclasses.is_dataclass(value):
        twin = copy.copy(value)
        for field in dataclasses.fields(value):  # it may be frozen
            object.__setattr__(twin, field.name, walk(getattr(value, field.name)))
        return twin
    return function(value)


def _can_move(value: Any) -> bool:
    """A tensor, or a class that moves itself, as `PackedSequence` does."""
    return callable(getattr(type(value), "to", None))


def _can_pin(value: Any) -> bool:
    is_dense = isinstance(value, torch.Tensor) and value.layout == torch.strided
    return is_dense and value.is_cpu and not (value.is_nested or value.is_quantized)


def pinned(value: Any) -> Any:
    """A page-locked copy of a dense tensor. Anything else is left as it is."""
    if not _can_pin(value):
        return value
    is_expanded = 0 in value.stride()  # torch refuses to pin that as it is
    return (value.contiguous() if is_expanded else value).pin_memory()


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
