"""Keeps the cache to its size, across all the processes of a machine.

A ledger holds the bytes in use. It is raised before a range, a copy or an entry is made, and just
after a scan or a manifest, whose size is not known before. A crash may leave it a little off, so it
is counted afresh whenever it says that the cache is full. Its lock is the kernel's, which ends with
the process.
"""

import fcntl
import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from shardpipe.errors import ShardpipeError
from shardpipe.storage.cache.eviction import evict, in_eviction_order, items_in, size_of
from shardpipe.storage.cache.folder import cache_folder, make_private
from shardpipe.storage.locations.expand import Location

FREE_SHARE = 0.9  # of the disk's free space, where no cache_size is given
LOW_WATER = 0.9  # of the limit: eviction goes down to this, so that it is rare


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
        descriptor = os.open(self.root / "ledger", os.O_RDWR | os.O_CREAT, 0o600)
        with locked(descriptor):
            yield Ledger(self, descriptor)


class Ledger:
    """The count of a cache's bytes, while this thread alone may change it."""

    def __init__(self, quota: Quota, descriptor: int) -> None:
        self._quota, self._descriptor = quota, descriptor
        self._is_new = False
        try:
            self.used = int(os.pread(descriptor, 20, 0))
        except ValueError:
            self.used = sum(item.size for item in items_in(quota.root))
            self._is_new = True

    def add(self, size: int) -> None:
        """Count bytes that are on the disk already, where a new ledger has found them itself."""
        self._record(self.used if self._is_new else self.used + size)

    def reserve(self, size: int, needed: bool = False) -> None:
        """Count bytes that are about to be written. Only those `needed` may pass the limit."""
        if self.used + size > self._quota.limit:
            self.make_room(size)
        if self.used + size > self._quota.limit and not needed:
            raise NoRoom
        self._record(self.used + size)

    def create(self, path: Path, size: int) -> int:
        """A descriptor of a new file that already has its full size, so that it counts."""
        self.reserve(size, needed=path.stem in self._quota.kept)
        for folder in reversed(path.relative_to(self._quota.root).parents[:-1]):
            make_private(self._quota.root / folder)
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
        try:
            os.ftruncate(descriptor, size)
        except OSError:
            os.close(descriptor)
            path.unlink()
            raise
        return descriptor

    def make_room(self, size: int, spare_copies: bool = False) -> None:
        """Count afresh, and evict if `size` more would not fit."""
        root, limit = self._quota.root, self._quota.limit
        items = in_eviction_order(items_in(root), limit)
        used = sum(item.size for item in items)
        goal = LOW_WATER * limit if used + size > limit else limit
        for item in items:
            if used + size <= goal:
                break
            spared = item.name in self._quota.kept or (spare_copies and item.kind == "unpacked")
            if not spared:
                used -= evict(root, item, used + size - goal)
        self._record(used)

    def _record(self, used: int) -> None:
        self.used = used
        os.pwrite(self._descriptor, b"%20d" % used, 0)


def count_in(cache_dir: Location | None, paths: Iterable[Path]) -> None:
    """Add the files of a new scan or manifest to the ledger. Indexing never fails for that."""
    with suppress(OSError), Quota(cache_folder("", cache_dir), 0).ledger() as ledger:
        ledger.add(size_of(paths))


def trim(cache_dir: Location | None, cache_size: int | None) -> None:
    """Bring the cache back to its size, after `count_in`.

    Copies of shards stay, since it is not yet known which of them the stream needs. A `cache_size`
    of 0 only says that this stream keeps no ranges, so it does not empty the cache of others.
    """
    with suppress(OSError, ShardpipeError):
        quota = Quota.measure(cache_dir, cache_size or None)
        with quota.ledger() as ledger:
            if ledger.used > quota.limit:
                ledger.make_room(0, spare_copies=True)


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
