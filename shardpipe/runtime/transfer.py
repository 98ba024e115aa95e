"""Moves one batch to a device: sent on a side stream, then received on the consumer's."""

import copy
import ctypes
import dataclasses
import threading
from collections.abc import Callable, MutableMapping
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import torch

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
