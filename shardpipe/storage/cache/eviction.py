"""What a cache folder holds, in which order it goes, and the pins that keep a thing in use there.

Only our own kinds of file are listed, since `cache_dir` may be a folder that holds others.
"""

import os
import re
import shutil
import struct
import sys
import weakref
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

from shardpipe.storage.files import acquire_lock, locked, open_for_locking
from shardpipe.storage.memory import map_file

# Of the limit. Within it, scans and manifests go last: to make one again, whole shards are read.
INDEX_SHARE = 0.25
PIXELS = "pixels"  # the pixel cache's folder
PLANS = "plans"

_RECORD = struct.Struct("<16sQ")  # of an owner's list: an entry's name, and the running total
_DIGEST = re.compile(r"\.?([0-9a-f]{32})(\..*)?")  # a temporary file has a dot in front


class Item(NamedTuple):
    """A range, a copy of a shard, a scan, a manifest, a plan, or a stream's cached pixels."""

    used_at: float
    size: int
    kind: str  # the folder of the cache that it is in
    name: str
    paths: list[str]


def items_in(root: Path) -> Iterator[Item]:
    for kind in "ranges", "unpacked":
        for path in _files_below(root / kind):
            if path.endswith((".range", ".tar", ".part")):
                yield _item(kind, os.path.basename(path).rpartition(".")[0], [path])
    for kind in "scans", "manifests", PLANS:
        yield from _named_by_digest(root, kind)
    for listed in (root / PIXELS).glob("*.list"):
        with suppress(OSError), OwnerList(listed) as own:
            files = [str(listed), str(_pin_path(listed.with_suffix("")))]
            yield _item(PIXELS, listed.stem, files)._replace(size=own.total())


def plans_in(root: Path, series: str) -> Iterator[Item]:
    return _named_by_digest(root, PLANS, series)


def _named_by_digest(root: Path, kind: str, prefix: str = "") -> Iterator[Item]:
    groups: defaultdict[str, list[str]] = defaultdict(list)
    with suppress(OSError):
        for entry in list(os.scandir(root / kind)):
            if (match := _DIGEST.fullmatch(entry.name)) and match[1].startswith(prefix):
                groups[match[1]] += _files_below(entry.path) if entry.is_dir() else [entry.path]
    return (_item(kind, name, paths) for name, paths in groups.items())


def in_eviction_order(items: Iterable[Item], limit: int) -> list[Item]:
    """Those used longest ago come first, but the newest scans and manifests come after all."""
    early, late, index_bytes = [], [], 0
    for item in sorted(items, reverse=True):
        is_index = item.kind in ("scans", "manifests")
        index_bytes += item.size if is_index else 0
        if is_index and index_bytes <= INDEX_SHARE * limit:
            late.append(item)
        else:
            early.append(item)
    return [*reversed(early), *reversed(late)]


def evict(root: Path, item: Item, wanted: float) -> int:
    """The bytes freed by removing an item, unless it is pinned. Of pixels, only those wanted go."""
    if item.kind == PIXELS:
        return _evict_pixels(root / item.kind / item.name, item, wanted)
    return item.size if _evict_whole(root, item) else 0


def size_of(paths: Iterable[str | Path]) -> int:
    return sum(stat.st_size for stat in _stats(paths))


class Pin:
    """A hold on `folder/NAME*`, until its `with` block ends, or it and its copies are gone.

    Users share a lock on a small file beside those, and eviction needs that lock alone.
    Take it before you look whether the files are there. It also marks them as just used.
    """

    def __init__(self, stem: Path) -> None:
        self._stem = stem
        self._holder: object = None  # the lock lasts as long as this does
        with suppress(OSError):  # in a cache that is read-only, nothing is evicted either
            while not self._take():
                pass

    def __reduce__(self) -> tuple[Any, ...]:
        return Pin, (self._stem,)

    def __enter__(self) -> None:
        pass

    def __exit__(self, *_: object) -> None:
        self._holder = None

    def _take(self) -> bool:
        with ExitStack() as stack:
            descriptor = stack.enter_context(open_for_locking(_pin_path(self._stem)))
            acquire_lock(descriptor, shared=True)
            if not os.fstat(descriptor).st_nlink:  # it was evicted while we waited
                return False
            os.pwrite(descriptor, b"\n", 0)  # a mapping cannot be empty
            self._holder = mapping = map_file(descriptor)
            # On Linux the mapping alone keeps the lock, so a Mix of many manifests needs no files.
            if sys.platform != "linux":
                weakref.finalize(mapping.obj, stack.pop_all().close)
        return True


class OwnerList:
    """The entries that one owner has put in the pixel cache, open for a `with` block.

    An owner is a stream, by its data and settings, so it is the same in every run and on every
    rank. Each record has the bytes of all entries so far. So millions of entries are counted with
    one read, and any number of them are evicted by cutting the list short. Only the holder of the
    ledger's lock changes a list.
    """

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


def entry_path(folder: str | Path, name: bytes) -> str:
    return f"{folder}/{name[:1].hex()}/{name.hex()}"


def _evict_pixels(stem: Path, item: Item, wanted: float) -> int:
    with _unpinned(stem) as free:
        if not free:
            return 0
        with OwnerList(item.paths[0]) as own:
            own.shorten(item.size - wanted)
            left = own.total()
        if left:
            os.utime(item.paths[0], (item.used_at, item.used_at))  # cutting it is no use of it
        else:
            _unlink(item.paths)
        return item.size - left


def _evict_whole(root: Path, item: Item) -> bool:
    """A reader of a range or a copy can do without it."""
    if item.kind in ("manifests", PLANS):
        return _evict_pinnable(root / item.kind / item.name, item.paths)
    if item.kind == "scans":
        with _unpinned(root / "scans") as free:
            if free:
                _unlink(item.paths)
            return free
    _unlink(item.paths)
    if (folder := Path(item.paths[0]).parent).name != item.kind:
        with suppress(OSError):  # it is not empty yet
            folder.rmdir()
    return True


def _evict_pinnable(stem: Path, paths: list[str]) -> bool:
    """A plan, or a manifest made from tars, is `stem.*`. One from a store is the folder `stem`."""
    with _unpinned(stem) as free:
        if free:
            # A JSON says that its tables are whole, so it goes first, even if `paths` lacks it.
            copies = [path for path in stem.glob("*") if path.suffix.lower() == ".json"]
            _unlink([stem.with_suffix(".json"), *copies])
            _unlink(set(paths) - {str(_pin_path(stem))})
            shutil.rmtree(stem, ignore_errors=True)
            _unlink([_pin_path(stem)])  # last, since a new pin can be taken from here on
        return free


@contextmanager
def _unpinned(stem: Path) -> Iterator[bool]:
    """Whether nobody has a pin. If so, nobody gets one before the block ends."""
    with ExitStack() as stack:
        free = False
        with suppress(OSError):
            descriptor = stack.enter_context(open_for_locking(_pin_path(stem)))
            stack.enter_context(locked(descriptor, timeout=0))
            free = True
        yield free


def _pin_path(stem: Path) -> Path:
    return stem.with_name(f"{stem.name}.pin")


def _unlink(paths: Iterable[str | Path]) -> None:
    for path in paths:
        Path(path).unlink(missing_ok=True)


def _item(kind: str, name: str, paths: list[str]) -> Item:
    stats = list(_stats(paths))
    used_at = max((stat.st_mtime for stat in stats), default=0.0)
    return Item(used_at, sum(stat.st_size for stat in stats), kind, name, paths)


def _stats(paths: Iterable[str | Path]) -> Iterator[os.stat_result]:
    for path in paths:
        with suppress(FileNotFoundError):
            yield os.stat(path)


def _files_below(top: str | Path) -> list[str]:
    return [os.path.join(folder, name) for folder, _, names in os.walk(top) for name in names]
