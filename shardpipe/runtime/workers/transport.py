"""Batches from a worker to its parent, with no copy of their large tensors.

A worker decodes straight into slabs of shared memory, and lends them to the parent, which gives
each back when the last tensor on it is gone.

A child that the parent forks must get a batch as it gets any other memory: as a copy. So just
before a fork, each slab that holds one is retired. It is mapped again in the same place,
copy-on-write, and its worker never fills it again. Nothing is copied, and a trainer that does not
fork pays nothing.
"""

import itertools
import mmap
import os
import pickle
import socket
import threading
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np

from shardpipe.errors import ShardpipeError
from shardpipe.runtime.maker import BufferPool, Bytes
from shardpipe.runtime.workers import tensors
from shardpipe.stopwatch import Stage, timed
from shardpipe.storage.memory import map_file_at, memory_file

HEADER_BYTES = 8
ALIGNMENT = 64  # of each tensor in a slab
SHORT_BYTES = 1 << 16  # joining less than this to a message is quicker than a second system call
MIN_SHARED_BYTES = 1 << 16  # anything smaller goes down the pipe
MIN_SHARED_PICKLE_BYTES = 1 << 20  # the same for all that is not a tensor, such as bytes

_lock = threading.RLock()  # held across a fork
_numbers = itertools.count()
_shared: "weakref.WeakSet[_Slab]" = weakref.WeakSet()

Span = tuple[int, int, int]  # slab, offset, size
Return = tuple[int, bool]  # a slab, and whether it is retired


class _SharedMemory(mmap.mmap):
    """A slab, as its worker sees it."""

    number: int


class Sender:
    """The worker's end. Past `most` slabs, as when a user keeps every batch, it sends copies."""

    def __init__(self, channel: "Channel", most: int) -> None:
        self._channel = channel
        self._room = threading.Semaphore(most)
        self._unsent: dict[int, int] = {}  # the file descriptor of each slab, by its number
        self._lent: dict[int, tuple[_SharedMemory, Bytes]] = {}
        self.buffers = BufferPool(partial(_new_slab, self._room, self._unsent), MIN_SHARED_BYTES)

    def take_back(self, returns: list[Return]) -> None:
        for number, retired in returns:
            lent = self._lent.pop(number, None)
            if lent and retired:  # a child of the trainer may still read it
                self.buffers.retire(lent[0])
                self._room.release()

    @timed(Stage.COPYING)
    def send(self, value: object) -> None:
        lent: dict[int, tuple[_SharedMemory, Bytes]] = {}
        large: list[Bytes] = []  # the buffers that lie outside the pickle

        def lend(data: Bytes) -> Span:
            found = self._locate(data)
            assert found
            slab, whole, offset = found
            lent[slab.number] = slab, whole
            return slab.number, offset, len(data)

        def dump(goes_apart: Callable[[Bytes], object]) -> list[bytes]:
            def in_band(buffer: pickle.PickleBuffer) -> bool:
                data = np.frombuffer(buffer.raw(), np.uint8)
                if is_apart := len(data) >= MIN_SHARED_BYTES and goes_apart(data):
                    large.append(data)
                return not is_apart

            large.clear()
            try:
                return tensors.dumps(value, in_band, lambda data: bool(self._locate(data)))
            except (pickle.PicklingError, AttributeError, TypeError) as error:
                raise ShardpipeError(
                    f"A batch cannot leave its loader worker: {error}. Let the transforms return "
                    "values that can be pickled, or pass num_workers=0."
                ) from error

        parts = dump(lambda data: True)
        if loose := [number for number, data in enumerate(large) if not self._locate(data)]:
            # Into one slab: with one each, a list of a tensor for each row would use them all up.
            if copies := self._copy([large[number] for number in loose], ALIGNMENT):
                for number, copy in zip(loose, copies, strict=True):
                    large[number] = copy
            else:
                parts = dump(self._locate)
        spans, size = list(map(lend, large)), sum(map(len, parts))
        # An empty body says that the pickle itself is the last span.
        if size >= MIN_SHARED_PICKLE_BYTES and (copies := self._copy(parts, 1)):
            body, spans = b"", [*spans, (*lend(copies[0])[:2], size)]
        else:
            body = b"".join(parts)
        self._lent |= lent
        new = {number: self._unsent.pop(number) for number in lent if number in self._unsent}
        self._channel.send(
            pickle.dumps((list(new), spans, body if len(body) < SHORT_BYTES else None))
        )
        for descriptor in new.values():
            self._channel.send(b"", descriptor)
            os.close(descriptor)
        if len(body) >= SHORT_BYTES:
            self._channel.send(body)

    def close(self) -> None:
        for descriptor in self._unsent.values():
            os.close(descriptor)

    def _copy(self, parts: Sequence[Any], alignment: int) -> list[Bytes]:
        """Copies that follow each other in one slab, or none if there is no slab for them."""
        sizes = (len(part) + -len(part) % alignment for part in parts)
        *starts, size = itertools.accumulate(sizes, initial=0)
        if not self._locate(memory := self.buffers.allocate(size)):
            return []
        copies = [memory[at : at + len(part)] for at, part in zip(starts, parts, strict=True)]
        for copy, part in zip(copies, parts, strict=True):
            copy[:] = np.frombuffer(part, np.uint8)
        return copies

    def _locate(self, data: Bytes) -> tuple[_SharedMemory, Bytes, int] | None:
        """The slab that holds some bytes, unless the parent has it, and their offset there."""
        for slab, whole in self.buffers.in_use():
            offset = data.ctypes.data - whole.ctypes.data
            if 0 <= offset < len(whole) and slab.number not in self._lent:
                return slab, whole, offset
        return None


def _new_slab(room: threading.Semaphore, unsent: dict[int, int], size: int) -> _SharedMemory | None:
    if not room.acquire(blocking=False):
        return None
    descriptor = memory_file()
    os.ftruncate(descriptor, size)
    slab = _SharedMemory(descriptor, size)
    slab.number = next(_numbers)
    unsent[slab.number] = descriptor
    return slab


class Receiver:
    """The parent's end."""

    def __init__(self, channel: "Channel") -> None:
        self._channel = channel
        self._slabs: dict[int, _Slab] = {}
        self._done_with: deque[int] = deque()
        self.last_bytes = 0  # of what was received last

    def receive(self) -> Any:
        new, spans, body = pickle.loads(self._channel.receive()[0])
        descriptors = {number: self._channel.receive()[1] for number in new}
        if body is None:
            body, _ = self._channel.receive()
        self._slabs |= {n: _Slab(found) for n, found in descriptors.items() if found is not None}
        if None in descriptors.values():
            raise ShardpipeError(
                "A batch cannot be received, because this process has too many open files. "
                "Raise `ulimit -n`, or lower num_workers or prefetch."
            )
        wholes = {
            number: self._slabs[number].lend(partial(self._done_with.append, number))
            for number in {number for number, _, _ in spans}
        }
        buffers = [wholes[number][at : at + size] for number, at, size in spans]
        self.last_bytes = len(body) + sum(map(len, buffers))
        return tensors.loads(body or buffers.pop(), buffers)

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


class Channel:
    """One end of a socket pair. One thread may send while another receives.

    Unlike a `multiprocessing` connection it can be shut, which wakes both of them even if some
    other process has inherited the far end.
    """

    def __init__(self, end: socket.socket) -> None:
        end.setblocking(True)  # whatever `socket.setdefaulttimeout` says
        self._socket = end

    def send(self, data: bytes | memoryview, descriptor: int | None = None) -> None:
        header = len(data).to_bytes(HEADER_BYTES, "little")
        sent = 0 if descriptor is None else socket.send_fds(self._socket, [header], [descriptor])
        rest = header[sent:]
        for part in [rest + data] if len(data) < SHORT_BYTES else [rest, data]:
            if part:
                self._socket.sendall(part)

    def receive(self) -> tuple[bytes, int | None]:
        """A message and its file descriptor. Raises `EOFError` or `ConnectionError` at the end."""
        start, descriptors, _, _ = socket.recv_fds(self._socket, HEADER_BYTES, 1)
        for descriptor in descriptors:
            os.set_inheritable(descriptor, False)
        size = int.from_bytes(start + self._read(HEADER_BYTES - len(start)), "little")
        return self._read(size), descriptors[0] if descriptors else None

    def shut(self) -> None:
        with suppress(OSError):  # macOS refuses once the far end has closed
            self._socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self._socket.close()

    def _read(self, size: int) -> bytes:
        parts = []
        while size:
            if not (part := self._socket.recv(min(size, 1 << 30), socket.MSG_WAITALL)):
                raise EOFError
            parts.append(part)
            size -= len(part)
        return b"".join(parts)


class _Slab:
    """A slab, as the parent maps it. It takes over the descriptor."""

    def __init__(self, descriptor: int) -> None:
        self.retired = False
        self._descriptor = descriptor
        self._close_file = weakref.finalize(self, os.close, descriptor)
        self._close_file.atexit = False  # an exit handler may still fork
        self._lent: Callable[[], Bytes | None] = lambda: None
        with _lock:
            # This object owns the addresses. Given the file, it would open it a second time.
            self._memory = mmap.mmap(-1, os.fstat(descriptor).st_size, mmap.MAP_PRIVATE)
            self._map(private=False)
            _shared.add(self)

    def lend(self, on_return: Callable[[], None]) -> Bytes:
        """All its bytes. `on_return` is called when the last view of them is gone."""
        with _lock:
            whole = np.frombuffer(self._memory, np.uint8)
            self._lent = weakref.ref(whole)
        weakref.finalize(whole, on_return)
        return whole

    def retire_if_lent(self) -> None:
        with _lock:
            held = self._lent()  # which cannot be returned before it is marked
            if held is not None and not self.retired:
                self.retired = True
                self._map(private=True)
                self._close_file()
                _shared.discard(self)

    def _map(self, *, private: bool) -> None:
        address = np.frombuffer(self._memory, np.uint8).ctypes.data
        map_file_at(address, len(self._memory), self._descriptor, private=private)


def _before_fork() -> None:
    _lock.acquire()
    for slab in list(_shared):
        slab.retire_if_lent()


def _in_child() -> None:
    """The slabs that are still shared hold no batch, and a child must not keep them alive."""
    global _lock
    _lock = threading.RLock()
    while _shared:
        slab = _shared.pop()
        slab._close_file()
        del slab._memory


os.register_at_fork(
    before=_before_fork, after_in_parent=lambda: _lock.release(), after_in_child=_in_child
)
