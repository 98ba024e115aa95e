"""Maps a file into memory without keeping it open.

Before Python 3.13, `mmap.mmap` holds a descriptor for as long as the mapping lasts, so a Mix of a
thousand manifests would use up a process's open files.
"""

import ctypes
import mmap
import os
import weakref

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_void_p
_libc.mmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_int64)
_libc.munmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t)
_FAILED = ctypes.c_void_p(-1).value


def map_file(descriptor: int, *, writable: bool = False, private: bool = False) -> memoryview:
    """The whole file, until the last view of it is gone. `private` keeps writes to this process."""
    size = os.fstat(descriptor).st_size
    protection = mmap.PROT_READ | (mmap.PROT_WRITE if writable else 0)
    sharing = mmap.MAP_PRIVATE if private else mmap.MAP_SHARED
    address = _libc.mmap(None, size, protection, sharing, descriptor, 0)
    if address == _FAILED:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    memory = (ctypes.c_ubyte * size).from_address(address)
    weakref.finalize(memory, _libc.munmap, address, size).atexit = False  # threads may still read
    view = memoryview(memory).cast("B")
    return view if writable else view.toreadonly()
