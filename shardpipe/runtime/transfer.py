"""Moves one batch to a device: sent on a side stream, then received on the consumer's."""

import copy
import dataclasses
from collections.abc import Callable, MutableMapping
from typing import Any, NamedTuple

import torch

_PLAIN = frozenset([str, bytes, int, float, bool, type(None)])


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
        """On any thread, as a batch arrives from a worker. `send` does not depend on it."""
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
        self._stream = torch.cuda.Stream(device)

    def stage(self, batch: Any) -> Any:
        torch.cuda.set_device(self.device)  # a new thread is on GPU 0
        return map_leaves(lambda value: _pinned(value) if _can_pin(value) else value, batch)

    def send(self, batch: Any) -> Sent:
        tensors: list[torch.Tensor] = []
        others: list[Any] = []

        def sent(value: Any) -> Any:
            if not _can_pin(value):
                others.append(value)
                return value
            tensors.append(_pinned(value).to(self.device, non_blocking=True))
            return tensors[-1]

        torch.cuda.set_device(self.device)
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


def map_leaves(function: Callable[[Any], Any], value: Any) -> Any:
    """A copy of nested containers, with a function applied to all but their text and numbers."""
    if type(value) in _PLAIN:  # first, since a column of JSON has thousands
        return value
    if isinstance(value, MutableMapping):
        mapped = copy.copy(value)
        mapped.update({name: map_leaves(function, item) for name, item in value.items()})
        return mapped
    if _can_move(value) or isinstance(value, type):
        return function(value)
    if isinstance(value, tuple) and hasattr(value, "_make"):
        return value._make(map_leaves(function, item) for item in value)
    if type(value) in (list, tuple):
        return type(value)(map_leaves(function, item) for item in value)
    if dataclasses.is_dataclass(value):
        twin = copy.copy(value)
        for field in dataclasses.fields(value):  # it may be frozen
            object.__setattr__(twin, field.name, map_leaves(function, getattr(value, field.name)))
        return twin
    return function(value)


def _can_move(value: Any) -> bool:
    """A tensor, or a class that moves itself, as `PackedSequence` does."""
    return callable(getattr(type(value), "to", None))


def _can_pin(value: Any) -> bool:
    is_dense = isinstance(value, torch.Tensor) and value.layout == torch.strided
    return is_dense and value.is_cpu and not (value.is_nested or value.is_quantized)


def _pinned(tensor: torch.Tensor) -> torch.Tensor:
    is_expanded = 0 in tensor.stride()  # torch refuses to pin that as it is
    return (tensor.contiguous() if is_expanded else tensor).pin_memory()
