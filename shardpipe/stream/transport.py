"""Batches from a worker to its parent, with no copy of their large tensors.

A worker decodes straight into slabs of shared memory, and lends them to the parent, which gives
each back when the last tensor on it is gone.
"""

import io
import itertools
import mmap
import os
import pickle
import threading
import weakref
from collections import defaultdict, deque
from multiprocessing.connection import Connection
from multiprocessing.reduction import recv_handle, send_handle
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from shardpipe.errors import ShardpipeError
from shardpipe.storage.spool import nameless_file

MIN_SHARED_BYTES = 1 << 16  # anything smaller goes down the pipe

Bytes = NDArray[np.uint8]
Span = tuple[int, int, int]  # slab, offset, size

_numbers = itertools.count()


class Sender:
    """The worker's end. Past `most` slabs, as when a user keeps every batch, it sends copies."""

    def __init__(self, pipe: Connection, most: int) -> None:
        self._pipe = pipe
        self._most = most
        self._lock = threading.Lock()
        self._slabs: dict[int, mmap.mmap] = {}
        self._free: defaultdict[int, list[int]] = defaultdict(list)  # by capacity
        self._unsent: dict[int, int] = {}  # file descriptors
        self._in_use: weakref.WeakValueDictionary[int, Bytes] = weakref.WeakValueDictionary()
        self._lent: dict[int, Bytes] = {}

    def allocate(self, size: int) -> Bytes:
        capacity = 1 << (size - 1).bit_length()  # pages that are never touched cost nothing
        with self._lock:
            free = self._free[capacity]
            if size < MIN_SHARED_BYTES or not (free or len(self._slabs) < self._most):
                return np.empty(size, np.uint8)
            number = free.pop() if free else self._new_slab(capacity)
            self._in_use[number] = whole = np.frombuffer(self._slabs[number], np.uint8)
        weakref.finalize(whole, free.append, number)
        return whole[:size]

    def take_back(self, numbers: list[int]) -> None:
        for number in numbers:
            self._lent.pop(number, None)

    def send(self, value: object) -> None:
        spans: list[Span] = []
        lent: dict[int, Bytes] = {}

        def in_band(buffer: pickle.PickleBuffer) -> bool:
            data = np.frombuffer(buffer.raw(), np.uint8)
            if len(data) < MIN_SHARED_BYTES:
                return True
            if not (found := self._locate(data)):
                copy = self.allocate(len(data))
                if not (found := self._locate(copy)):
                    return True
                copy[:] = data
            number, offset, lent[number] = found
            spans.append((number, offset, len(data)))
            return False

        body = io.BytesIO()
        try:
            _Pickler(body, protocol=5, buffer_callback=in_band).dump(value)
        except (pickle.PicklingError, AttributeError, TypeError) as error:
            raise ShardpipeError(
                f"A batch cannot leave its loader worker: {error}. Let the transforms return "
                "values that can be pickled, or pass num_workers=0."
            ) from error
        self._lent |= lent
        new = {number: self._unsent.pop(number) for number in lent if number in self._unsent}
        self._pipe.send((list(new), spans))
        for descriptor in new.values():
            send_handle(self._pipe, descriptor, os.getppid())
            os.close(descriptor)
        self._pipe.send_bytes(body.getbuffer())

    def close(self) -> None:
        for descriptor in self._unsent.values():
            os.close(descriptor)

    def _new_slab(self, capacity: int) -> int:
        descriptor = nameless_file()
        os.ftruncate(descriptor, capacity)
        number = next(_numbers)
        self._slabs[number], self._unsent[number] = mmap.mmap(descriptor, capacity), descriptor
        return number

    def _locate(self, data: Bytes) -> tuple[int, int, Bytes] | None:
        with self._lock:
            for number, whole in self._in_use.items():
                offset = data.ctypes.data - whole.ctypes.data
                if 0 <= offset < len(whole) and number not in self._lent:
                    return number, offset, whole
        return None


class Receiver:
    """The parent's end."""

    def __init__(self, pipe: Connection) -> None:
        self._pipe = pipe
        self._slabs: dict[int, mmap.mmap] = {}
        self._done_with: deque[int] = deque()

    def receive(self) -> tuple[bytes, list[Bytes]]:
        """A pickle and its buffers."""
        new, spans = self._pipe.recv()
        for number in new:
            descriptor = recv_handle(self._pipe)
            self._slabs[number] = mmap.mmap(descriptor, 0)
            os.close(descriptor)
        wholes = {number: np.frombuffer(self._slabs[number], np.uint8) for number, _, _ in spans}
        for number, whole in wholes.items():
            weakref.finalize(whole, self._done_with.append, number)
        return self._pipe.recv_bytes(), [wholes[n][at : at + size] for n, at, size in spans]

    def returns(self) -> list[int]:
        """The slabs to give back with the next job."""
        return [self._done_with.popleft() for _ in range(len(self._done_with))]

    def forget(self) -> None:
        """Tensors that the user still holds keep their own slab alive."""
        self._slabs.clear()


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: object) -> Any:
        if type(value) is not torch.Tensor or not _is_plain(value):
            return NotImplemented
        data = torch.empty(0, dtype=torch.uint8).set_(value.untyped_storage()).numpy()
        layout = value.storage_offset(), tuple(value.shape), value.stride()
        return _tensor, (pickle.PickleBuffer(data.data), value.dtype, *layout)


def _is_plain(tensor: torch.Tensor) -> bool:
    special = tensor.requires_grad or tensor.is_quantized or tensor.is_nested
    special = special or tensor.is_conj() or tensor.is_neg()
    return tensor.is_cpu and tensor.layout == torch.strided and not special and tensor.numel() > 0


def _tensor(data: Any, dtype: torch.dtype, *layout: Any) -> torch.Tensor:
    storage = torch.from_numpy(np.frombuffer(data, np.uint8)).untyped_storage()
    return torch.empty(0, dtype=dtype, device="cpu").set_(storage, *layout)
