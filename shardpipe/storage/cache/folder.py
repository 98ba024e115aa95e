"""The cache folder, kept to its size across all the processes of a machine.

A ledger holds the bytes in use. It is raised before a range, a copy, a plan or an entry is made,
and just after a scan or a manifest, whose size is not known before. A crash may leave it a little
off, so it is counted afresh whenever it says that the cache is full.
"""

import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import platformdirs

from shardpipe.errors import ShardpipeError
from shardpipe.storage.address import Location, as_path
from shardpipe.storage.cache.eviction import evict, in_eviction_order, items_in, size_of
from shardpipe.storage.files import locked, make_private, open_for_locking, others_can_write

KINDS = "manifests", "pixels", "plans", "ranges", "scans", "unpacked", "verify"  # its own folders
FREE_SHARE = 0.9  # of the disk's free space, where no cache_size is given
LOW_WATER = 0.9  # of the limit: eviction goes down to this, so that it is rare


@dataclass(frozen=True)
class Cache:
    """The cache as the user's `cache_dir` and `cache_size` ask for it. Making one does no I/O."""

    root: Location | None = None  # by default $SHARDPIPE_CACHE, or else the user's cache folder
    size: int | None = None  # in bytes; by default most of the disk's free space

    @property
    def keeps_ranges(self) -> bool:
        """Whether what is fetched from stores is kept, which the user has to ask for."""
        return self.root is not None if self.size is None else self.size > 0

    def folder(self, name: str = "") -> Path:
        """A folder of the cache that only this user can enter, or with no name the cache itself.

        Where others can write to the place that was named, the cache is a folder inside it.
        """
        root = as_path("cache_dir", self.root) if self.root else os.environ.get("SHARDPIPE_CACHE")
        folder = Path(root or platformdirs.user_cache_dir("shardpipe")).expanduser().absolute()
        try:
            folder.mkdir(0o700, parents=True, exist_ok=True)
            if any(map(others_can_write, [folder, *(folder / kind for kind in KINDS)])):
                make_private(folder := folder / f"shardpipe-{os.geteuid()}")
            for part in Path(name).parts:
                make_private(folder := folder / part)
        except OSError as error:
            way_out = "Choose" if self.root else "Set SHARDPIPE_CACHE to"
            raise ShardpipeError(
                f"Cannot create the cache folder {folder}: {error.strerror}. {way_out} a place of "
                "your own that can be written."
            ) from None
        return folder

    def quota(self) -> "Quota":
        """The room that the cache has on its disk now, within its size."""
        root = self.folder()
        try:
            with Quota(root, 0).ledger() as ledger:
                limit = int(FREE_SHARE * (shutil.disk_usage(root).free + ledger.used))
        except OSError as error:
            raise ShardpipeError(f"Cannot use the cache in {root}: {error.strerror}.") from None
        return Quota(root, limit if self.size is None else min(limit, self.size))

    def count_in(self, paths: Iterable[Path]) -> None:
        """Add the files of a new scan or manifest to the ledger. Indexing never fails for that."""
        with suppress(OSError), Quota(self.folder(), 0).ledger() as ledger:
            ledger.add(size_of(paths))

    def trim(self) -> None:
        """Bring the cache back to its size, after `count_in`.

        Copies of shards stay, since it is not yet known which of them the stream needs. A size of
        0 only says that this stream keeps no ranges, so it does not empty the cache of others.
        """
        with suppress(OSError, ShardpipeError):
            quota = Cache(self.root, self.size or None).quota()
            with quota.ledger() as ledger:
                if ledger.used > quota.limit:
                    ledger.make_room(0, spare_copies=True)


@dataclass(frozen=True)
class Quota:
    """A cache folder that exists, and the most bytes that it may hold."""

    root: Path
    limit: int
    kept: frozenset[str] = frozenset()  # the stems of files that this run cannot do without

    @contextmanager
    def ledger(self) -> Iterator["Ledger"]:
        """No other thread or process adds or evicts a file in the meantime."""
        with open_for_locking(self.root / "ledger") as descriptor, locked(descriptor):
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

    def release(self, size: int) -> None:
        """Count out bytes that were evicted."""
        self._record(max(0, self.used - size))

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


class NoRoom(Exception):
    """A file that would not fit in the cache, even after eviction."""
