"""The parent's mappings of a worker's shared memory, and what a fork does to them.

A forked child must get a batch as it gets any other memory: as a copy. So just before a fork, each
slab that holds one is retired. It is mapped again in the same place, copy-on-write, and its worker
never fills it again. Nothing is copied, and a trainer that does not fork pays nothing.
"""

import ctypes
import mmap
import os
import threading
import weakref
from collections.abc import Callable

import numpy as np

from shardpipe.runtime.buffers import Bytes

MAP_FIXED = 0x10  # on Linux and macOS; Python's mmap cannot choose an address

_mmap = ctypes.CDLL(None, use_errno=True).mmap
_mmap.restype = ctypes.c_void_p
_mmap.argtypes = ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_int64

_lock = threading.RLock()  # held across a fork
_shared: "weakref.WeakSet[Slab]" = weakref.WeakSet()


class Slab:
    """A file in memory, mapped. It takes over the descriptor."""

    def __init__(self, descriptor: int) -> None:
        self.retired = False
        self._descriptor = descriptor
        self._close_file = weakref.finalize(self, os.close, descriptor)
        self._close_file.atexit = False  # an exit handler may still fork
        self._lent: Callable[[], Bytes | None] = lambda: None
        with _lock:
            # This object owns the addresses. Given the file, it would open it a second time.
            self._memory = mmap.mmap(-1, os.fstat(descriptor).st_size, mmap.MAP_PRIVATE)
            self._map(mmap.MAP_SHARED)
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
                self._map(mmap.MAP_PRIVATE)
                self._close_file()
                _shared.discard(self)

    def _map(self, flags: int) -> None:
        address = np.frombuffer(self._memory, np.uint8).ctypes.data
        access, size = mmap.PROT_READ | mmap.PROT_WRITE, len(self._memory)
        if _mmap(address, size, access, flags | MAP_FIXED, self._descriptor, 0) != address:
            raise OSError(number := ctypes.get_errno(), os.strerror(number))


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
