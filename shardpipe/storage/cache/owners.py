"""Who has put which entries in the pixel cache.

An owner is a stream, by its data and settings, so it is the same in every run and on every rank.
Its list has a record for each entry, with the bytes of all its entries so far. So millions of
entries are counted with one read, and any number of them are evicted by cutting the list short.
Only the holder of the ledger's lock changes a list.
"""

import os
import struct
from contextlib import suppress
from pathlib import Path

KIND = "pixels"  # the folder of the cache

_RECORD = struct.Struct("<16sQ")  # an entry's name, and the running total


def entry_path(folder: str | Path, name: bytes) -> str:
    return f"{folder}/{name[:1].hex()}/{name.hex()}"


class OwnerList:
    """An owner's list, open for the length of a `with` block."""

    def __init__(self, path: str | Path) -> None:
        self._folder = os.path.dirname(path)
        self._descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
        self._count = os.fstat(self._descriptor).st_size // _RECORD.size  # the last may be torn

    def __enter__(self) -> "OwnerList":
        return self

    def __exit__(self, *_: object) -> None:
        os.close(self._descriptor)

    def total(self) -> int:
        """The bytes of the owner's entries."""
        return self._last()[1]

    def append(self, name: bytes, total: int) -> None:
        os.pwrite(self._descriptor, _RECORD.pack(name, total), self._count * _RECORD.size)
        self._count += 1

    def shorten(self, total: float) -> None:
        """Remove the newest entries, until the others have at most `total` bytes."""
        while self._count and (last := self._last())[1] > total:
            with suppress(FileNotFoundError):
                os.unlink(entry_path(self._folder, last[0]))
            self._count -= 1
        os.ftruncate(self._descriptor, self._count * _RECORD.size)

    def _last(self) -> tuple[bytes, int]:
        if not self._count:
            return b"", 0
        at = (self._count - 1) * _RECORD.size
        name, total = _RECORD.unpack(os.pread(self._descriptor, _RECORD.size, at))
        return name, total
