"""Batches from a worker to its parent, with no copy of their large tensors.

A worker decodes straight into slabs of shared memory, and lends them to the parent, which gives
each back when the last tensor on it is gone.
"""

import itertools
import mmap
import os
import pickle
import threading
import weakref
from collections import defaultdict, deque
from functools import partial
from typing import Any

import numpy as np

from shardpipe.errors import ShardpipeError
from shardpipe.runtime.buffers import Bytes
from shardpipe.runtime.workers import tensors
from shardpipe.runtime.workers.channel import Channel
from shardpipe.runtime.workers.slabs import Slab
from shardpipe.storage.spool import nameless_file

MIN_SHARED_BYTES = 1 << 16  # anything smaller goes down the pipe

Span = tuple[int, int, int]  # slab, offset, size
Return = tuple[int, bool]  # a slab, and whether it is retired

_numbers = itertools.count()


class Sender:
    """The worker's end. Past `most` slabs, as when a user keeps every batch, it sends copies."""

    def __init__(self, channel: Channel, most: int) -> None:
        self._channel = channel
        self._most = most
        self._lock = threading.Lock()
        self._slabs: dict[int, mmap.mmap] = {}
        self._free: defaultdict[int, list[int]] = defaultdict(list)  # by capacity
        self._unsent: dict[int, int] = {}  # file descriptors
        self._in_use: weakref.WeakValueDictionary[int, Bytes] = weakref.WeakValueDictionary()
        self._releases: dict[int, weakref.finalize[Any, Any]] = {}
        self._lent: dict[int, Bytes] = {}

    def allocate(self, size: int) -> Bytes:
        capacity = 1 << (size - 1).bit_length()  # pages that are never touched cost nothing
        with self._lock:
            free = self._free[capacity]
            if size < MIN_SHARED_BYTES or not (free or len(self._slabs) < self._most):
                return np.empty(size, np.uint8)
            number = free.pop() if free else self._new_slab(capacity)
            self._in_use[number] = whole = np.frombuffer(self._slabs[number], np.uint8)
            self._releases[number] = weakref.finalize(whole, free.append, number)
        return whole[:size]

    def take_back(self, returns: list[Return]) -> None:
        for number, retired in returns:
            if retired and number in self._lent:  # a child of the trainer may still read it
                with self._lock:
                    self._releases.pop(number).detach()
                    del self._slabs[number], self._in_use[number]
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

        try:
            body = tensors.dumps(value, in_band, lambda data: bool(self._locate(data)))
        except (pickle.PicklingError, AttributeError, TypeError) as error:
            raise ShardpipeError(
                f"A batch cannot leave its loader worker: {error}. Let the transforms return "
                "values that can be pickled, or pass num_workers=0."
            ) from error
        self._lent |= lent
        new = {number: self._unsent.pop(number) for number in lent if number in self._unsent}
        self._channel.send(pickle.dumps((list(new), spans)))
        for descriptor in new.values():
            self._channel.send(b"", descriptor)
            os.close(descriptor)
        self._channel.send(body)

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

    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self._slabs: dict[int, Slab] = {}
        self._done_with: deque[int] = deque()

    def receive(self) -> Any:
        new, spans = pickle.loads(self._channel.receive()[0])
        descriptors = {number: self._channel.receive()[1] for number in new}
        body, _ = self._channel.receive()
        self._slabs |= {n: Slab(found) for n, found in descriptors.items() if found is not None}
        if None in descriptors.values():
            raise ShardpipeError(
                "A batch cannot be received, because this process has too many open files. "
                "Raise `ulimit -n`, or lower num_workers or prefetch."
            )
        wholes = {
            number: self._slabs[number].lend(partial(self._done_with.append, number))
            for number in {number for number, _, _ in spans}
        }
        return tensors.loads(body, [wholes[n][at : at + size] for n, at, size in spans])

    def returns(self) -> list[Return]:
        """The slabs to give back with the next job."""
        numbers = [self._done_with.popleft() for _ in range(len(self._done_with))]
        returns = [(n, self._slabs[n].retired) for n in numbers if n in self._slabs]
        for number, retired in returns:
            if retired:
                del self._slabs[number]
        return returns

    def forget(self) -> None:
        """Tensors that the user still holds keep their own memory alive, and no open file."""
        slabs, self._slabs = self._slabs, {}
        for slab in list(slabs.values()):
            slab.retire_if_lent()
