"""Keeps the cache to its size, across all the processes of a machine.

A ledger holds the bytes in use, and is raised before a file is made. A crash can only leave it too
high, and it is counted afresh whenever it says that the cache is full. Its lock is the kernel's,
which ends with the process.
"""

import fcntl
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from shardpipe.errors import ShardpipeError
from shardpipe.storage.cache.folder import cache_folder
from shardpipe.storage.locations.expand import Location

FREE_SHARE = 0.9  # of the disk's free space, where no cache_size is given
LOW_WATER = 0.9  # of the limit: eviction goes down to this, so that it is rare
_FOLDERS = ("ranges", "unpacked")


@dataclass(frozen=True)
class Quota:
    """A cache folder, and the most bytes that it may hold."""

    root: Path
    limit: int
    kept: frozenset[str] = frozenset()  # the stems of files that this run cannot do without

    @classmethod
    def measure(cls, cache_dir: Location | None, cache_size: int | None) -> "Quota":
        root = cache_folder("", cache_dir)
        try:
            with cls(root, 0).ledger() as ledger:
                limit = int(FREE_SHARE * (shutil.disk_usage(root).free + ledger.used))
        except OSError as error:
            raise ShardpipeError(f"Cannot use the cache in {root}: {error.strerror}.") from None
        return cls(root, limit if cache_size is None else min(limit, cache_size))

    @contextmanager
    def ledger(self) -> Iterator["Ledger"]:
        """No other thread or process adds or evicts a file in the meantime."""
        descriptor = os.open(self.root / "ledger", os.O_RDWR | os.O_CREAT, 0o666)
        with locked(descriptor):
            yield Ledger(self, descriptor)


class Ledger:
    """The count of a cache's bytes, while this thread alone may change it."""

    def __init__(self, quota: Quota, descriptor: int) -> None:
        self._quota, self._descriptor = quota, descriptor
        try:
            self.used = int(os.pread(descriptor, 20, 0))
        except ValueError:
            self.used = sum(size for _, size, _ in self._files())

    def create(self, path: Path, size: int) -> int:
        """A descriptor of a new file that already has its full size, so that it counts."""
        if self.used + size > self._quota.limit:
            self.make_room(size)
        if self.used + size > self._quota.limit and path.stem not in self._quota.kept:
            raise NoRoom
        self._record(self.used + size)
        path.parent.mkdir(parents=True, exist_ok=True)
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
        try:
            os.ftruncate(descriptor, size)
        except OSError:
            os.close(descriptor)
            path.unlink()
            raise
        return descriptor

    def make_room(self, size: int) -> None:
        """Count afresh, and evict the files used longest ago if `size` more would not fit."""
        files, limit = sorted(self._files()), self._quota.limit
        used = sum(length for _, length, _ in files)
        goal = LOW_WATER * limit if used + size > limit else limit
        for _, length, name in files:
            if used + size <= goal:
                break
            if (path := Path(name)).stem not in self._quota.kept:
                path.unlink(missing_ok=True)
                used -= length
                if path.parent.name not in _FOLDERS:
                    with suppress(OSError):  # it is not empty yet
                        path.parent.rmdir()
        self._record(used)

    def _files(self) -> Iterator[tuple[float, int, str]]:
        for top in _FOLDERS:
            for folder, _, names in os.walk(self._quota.root / top):
                for name in names:
                    # Only our own kinds of file: cache_dir may be a folder that holds others.
                    if name.endswith((".range", ".tar", ".part")):
                        with suppress(FileNotFoundError):
                            stat = os.stat(path := os.path.join(folder, name))
                            yield stat.st_mtime, stat.st_size, path

    def _record(self, used: int) -> None:
        self.used = used
        os.pwrite(self._descriptor, b"%20d" % used, 0)


class NoRoom(Exception):
    """A file that would not fit in the cache, even after eviction."""


@contextmanager
def locked(descriptor: int) -> Iterator[None]:
    """Hold a file alone, then close it."""
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        try:
            yield
        finally:
            fcntl.flock(descriptor, fcntl.LOCK_UN)  # closing would not do, if we forked meanwhile
    finally:
        os.close(descriptor)
