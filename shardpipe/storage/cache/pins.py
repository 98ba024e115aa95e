"""Keeps a cached manifest, or the scans, from being evicted while any process uses them.

Users share a lock on a small file beside them, and eviction needs that lock alone. It is the
kernel's, so it ends with its process, however that dies.
"""

import fcntl
import os
import sys
import weakref
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from shardpipe.storage.mapping import map_file


class Pin:
    """A hold on `folder/NAME*`, until its `with` block ends, or it and its copies are gone.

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
            descriptor = _open(self._stem, stack)
            fcntl.flock(descriptor, fcntl.LOCK_SH)
            if not os.fstat(descriptor).st_nlink:  # it was evicted while we waited
                return False
            os.pwrite(descriptor, b"\n", 0)  # a mapping cannot be empty
            self._holder = mapping = map_file(descriptor)
            # On Linux the mapping alone keeps the lock, so a Mix of many manifests needs no files.
            if sys.platform != "linux":
                weakref.finalize(mapping.obj, stack.pop_all().close)
        return True


def pin_path(stem: Path) -> Path:
    return stem.with_name(f"{stem.name}.pin")


@contextmanager
def unpinned(stem: Path) -> Iterator[bool]:
    """Whether nobody has a pin. If so, nobody gets one before the block ends."""
    with ExitStack() as stack:
        try:
            descriptor = _open(stem, stack)
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError:
            yield False
            return
        stack.callback(fcntl.flock, descriptor, fcntl.LOCK_UN)  # a fork may have a copy by then
        yield True


def _open(stem: Path, stack: ExitStack) -> int:
    descriptor = os.open(pin_path(stem), os.O_RDWR | os.O_CREAT, 0o600)
    stack.callback(os.close, descriptor)
    return descriptor
