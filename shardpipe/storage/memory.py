"""Files in memory, and files mapped into it, through the C library.

Python's own calls fall short. Before 3.13, `mmap.mmap` holds a descriptor for as long as the
mapping lasts, so a Mix of a thousand manifests would use up a process's open files. It cannot
choose an address. And conda's and some of uv's Pythons are built without `os.memfd_create` and
`os.RWF_NOWAIT`.
"""

import ctypes
import mmap
import os
import tempfile
import weakref

_MAP_FIXED = 0x10  # on Linux and macOS
_MFD_CLOEXEC, _RWF_NOWAIT = 1, 8  # on Linux, which alone has their calls
_MAP_FAILED = ctypes.c_void_p(-1).value

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_void_p
_libc.mmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_int64)
_libc.munmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t)
_memfd_create, _preadv2 = getattr(_libc, "memfd_create", None), getattr(_libc, "preadv2", None)


def memory_file() -> int:
    """The descriptor of a new file that has no name, and so cannot outlive its processes.

    On Linux it is in memory, and does not count against the size of /dev/shm.
    """
    if _memfd_create and (descriptor := _memfd_create(b"shardpipe", _MFD_CLOEXEC)) >= 0:
        return int(descriptor)
    with tempfile.TemporaryFile() as file:
        return os.dup(file.fileno())


def map_file(descriptor: int, *, writable: bool = False, private: bool = False) -> memoryview:
    """The whole file, until the last view of it is gone. `private` keeps writes to this process."""
    size = os.fstat(descriptor).st_size
    address = _map(None, size, descriptor, writable, private)
    memory = (ctypes.c_ubyte * size).from_address(address)
    weakref.finalize(memory, _libc.munmap, address, size).atexit = False  # threads may still read
    view = memoryview(memory).cast("B")
    return view if writable else view.toreadonly()


def map_file_at(address: int, size: int, descriptor: int, *, private: bool = False) -> None:
    """Map a file, writable, in the place of memory that the caller has mapped and still owns."""
    _map(address, size, descriptor, True, private)


def is_in_page_cache(descriptor: int, offset: int) -> bool:
    """Whether the kernel says that it has a byte in memory. It cannot for FUSE, nor on macOS."""
    byte = ctypes.c_char()
    vector = (ctypes.c_size_t * 2)(ctypes.addressof(byte), 1)  # a `struct iovec`
    place = ctypes.c_int64(offset)
    return _preadv2 is not None and _preadv2(descriptor, vector, 1, place, _RWF_NOWAIT) == 1


def _map(address: int | None, size: int, descriptor: int, writable: bool, private: bool) -> int:
    protection = mmap.PROT_READ | (mmap.PROT_WRITE if writable else 0)
    flags = (mmap.MAP_PRIVATE if private else mmap.MAP_SHARED) | (_MAP_FIXED if address else 0)
    mapped: int = _libc.mmap(address, size, protection, flags, descriptor, 0)
    if mapped == _MAP_FAILED:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return mapped
