"""Batches on their way to a device, as two executors that wrap another.

`Pinning` leaves the copy to the user. `OnDevice` makes it: a batch is sent on a side stream, and
then received on the consumer's. Both walk a batch with `map_leaves`.
"""

import copy
import ctypes
import dataclasses
import threading
from collections import deque
from collections.abc import Callable, MutableMapping
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import torch

from shardpipe.decode.draft import BatchResult
from shardpipe.job import Job
from shardpipe.runtime.maker import Executor, Finish
from shardpipe.stopwatch import Stage, timed
from shardpipe.waiting import Task, ThreadPool, WaitReason, wait_for

_PLAIN = frozenset([str, bytes, int, float, bool, type(None)])
_CAPTURE_MODE_RELAXED = 2
_COPY = WaitReason("its copy to the device", "Check that the GPU is not stuck.")


class Pinning:
    """An executor that hands over another's batches in page-locked memory, for the caller's GPU."""

    def __init__(self, executor: Executor) -> None:
        self._executor, self._threads = executor, _GpuThreads(torch.cuda.current_device())

    def start(self, job: Job, draft: Any = None) -> Finish:
        return partial(self._finish, self._executor.start(job, draft))

    def stage(self, batch: Any) -> Any:
        """Pin a batch on a thread of ours, as it arrives from a worker."""
        self._threads.prepare()
        return pin_batch(batch)

    def rest(self) -> None:
        self._executor.rest()

    def close(self) -> None:
        self._executor.close()

    def _finish(self, finish: Finish) -> BatchResult:
        result = finish()
        return result._replace(batch=timed(Stage.COPYING)(pin_batch)(result.batch))


class _Upload:
    """A job, and its batch once that has been sent off."""

    def __init__(self, job: Job, finish: Finish) -> None:
        self.job, self.finish = job, finish
        self.task: Task[BatchResult] | None = None


class OnDevice:
    """An executor that hands over another's batches on a device, and copies one batch ahead."""

    def __init__(self, executor: Executor, transfer: "Transfer") -> None:
        self._executor, self._transfer = executor, transfer
        self._thread = ThreadPool(1, "copy", _COPY)
        self._coming: deque[_Upload] = deque()

    def start(self, job: Job, draft: Any = None) -> Finish:
        upload = _Upload(job, self._executor.start(job, draft))
        if not draft:
            self._coming.append(upload)
        return partial(self._finish, upload)

    def rest(self) -> None:
        self._coming.clear()
        self._executor.rest()

    def close(self) -> None:
        self._executor.close()
        self._thread.close()
        self._coming.clear()

    def _finish(self, upload: _Upload) -> BatchResult:
        if upload in self._coming:  # spares are not
            self._coming.remove(upload)
        if (result := self._begin(upload).result()).batch is None:  # it is not complete yet
            return result
        if self._coming:
            self._begin(self._coming[0])
        return result._replace(batch=self._transfer.receive(result.batch))

    def _begin(self, upload: _Upload) -> Task[BatchResult]:
        """Finishing may run transforms, so it stays on this thread. An error waits for its turn."""
        if upload.task is None:
            try:
                wait_for(lambda _: True, _COPY, upload.job.rows.keys)  # a warning names these keys
                upload.task = self._thread.submit(_send, self._transfer, upload.finish())
            except Exception as error:
                upload.task = Task(_COPY)
                upload.task.set_exception(error)
            del upload.finish  # which holds the batch's memory on the CPU
        return upload.task


def _send(transfer: "Transfer", result: BatchResult) -> BatchResult:
    send = timed(transfer.counts_as)(transfer.send)
    return result if result.batch is None else result._replace(batch=send(result.batch))


def transfer_to(device: torch.device) -> "Transfer":
    return CudaTransfer(with_index(device)) if device.type == "cuda" else Transfer(device)


def with_index(device: torch.device) -> torch.device:
    """A bare "cuda" is the calling thread's present GPU."""
    is_bare = device.type == "cuda" and device.index is None
    return torch.device("cuda", torch.cuda.current_device()) if is_bare else device


class _SentBatch(NamedTuple):
    """A batch whose copies may still be under way."""

    batch: Any
    tensors: list[torch.Tensor]  # that were made on the side stream
    arrived: torch.cuda.Event
    is_whole: bool  # False if it holds something that has to move itself


class Transfer:
    """The way to a device that has no CUDA streams: a plain copy, on the consumer's thread."""

    counts_as = Stage.COPYING  # in the statistics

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
        return map_leaves(self._move, sent)

    def _move(self, value: Any) -> Any:
        return value.to(self.device) if _can_move(value) else value


class CudaTransfer(Transfer):
    """Copies from page-locked memory on a side stream."""

    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        self._stream, self._threads = torch.cuda.Stream(device), _GpuThreads(device)

    def stage(self, batch: Any) -> Any:
        self._threads.prepare()
        return pin_batch(batch, "to")

    def send(self, batch: Any) -> _SentBatch:
        tensors: list[torch.Tensor] = []
        others: list[Any] = []

        def send_leaf(value: Any) -> Any:
            if not _can_pin(value):
                others.append(value)
                return value
            tensors.append(_pin_tensor(value).to(self.device, non_blocking=True))
            return tensors[-1]

        self._threads.prepare()
        with torch.cuda.stream(self._stream):
            batch = map_leaves(send_leaf, batch)
        is_whole = not any(map(_can_move, others))
        return _SentBatch(batch, tensors, self._stream.record_event(), is_whole)

    def receive(self, sent: _SentBatch) -> Any:
        consumer = torch.cuda.current_stream(self.device)
        consumer.wait_event(sent.arrived)
        for tensor in sent.tensors:
            # Or a later batch could take its memory while the consumer's kernels are still queued.
            tensor.record_stream(consumer)
        return sent.batch if sent.is_whole else super().receive(sent.batch)


class _GpuThreads:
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


def pin_batch(batch: Any, method: str = "pin_memory") -> Any:
    """A page-locked copy. What has `method` sees to itself, now or, with "to", when it is moved."""

    def pin(value: Any) -> Any:
        if method != "pin_memory" or torch.is_tensor(value) or not hasattr(type(value), method):
            return _pin_tensor(value)
        return value.pin_memory()

    return map_leaves(pin, batch, method)


def _pin_tensor(value: Any) -> Any:
    """A page-locked copy of a dense tensor. Anything else is left as it is."""
    if not _can_pin(value):
        return value
    is_expanded = 0 in value.stride()  # torch refuses to pin that as it is
    return (value.contiguous() if is_expanded else value).pin_memory()
