# mypy: disable-error-code="import-not-found, import-untyped"
"""A read-only FUSE mount on which every seek takes time, as on a network's disk."""

import multiprocessing
import os
import shutil
import subprocess
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from errno import ENOSYS
from pathlib import Path
from typing import Any

from tools.benchmark.contenders import installed
from tools.benchmark.launch import Failure

NEAR_BYTES = 1 << 17  # the kernel's requests for one long read may arrive out of order
RECENT_READS = 4  # on a handle, any of which a read may go on from


@dataclass
class Mount:
    """A folder as the mount shows it. `seek` and `seeks` are shared with its process."""

    path: Path
    seek: Any  # its value is the seconds that one takes
    seeks: Any  # and this one's counts them


@contextmanager
def mounted(folder: Path, path: Path) -> Iterator[Mount]:
    unmount = shutil.which("fusermount3") or shutil.which("fusermount")
    if not (unmount and installed("fuse")):
        raise Failure("This needs Linux with fusermount and libfuse 2, and `pip install fusepy`.")
    path.mkdir()
    spawn = multiprocessing.get_context("spawn")
    mount = Mount(path, spawn.Value("d", lock=False), spawn.Value("q"))
    process = spawn.Process(target=_serve, args=(folder, mount), daemon=True)
    process.start()
    try:
        while not path.is_mount():
            process.join(0.05)
            if not process.is_alive():
                raise Failure(f"{path} cannot be mounted: see the output above.")
        yield mount
    finally:
        if process.is_alive():
            subprocess.run([unmount, "-uz", path], check=False)
        process.kill()


class _SlowFiles:
    """The operations of the file system, as fusepy calls them."""

    def __init__(self, folder: Path, mount: Mount) -> None:
        self._folder, self._mount = folder, mount
        self._recent: dict[int, deque[int]] = {}  # by handle: where its last reads ended

    def __call__(self, operation: str, *arguments: Any) -> Any:
        if not hasattr(self, operation):
            raise OSError(ENOSYS, operation)
        return getattr(self, operation)(*arguments)

    def getattr(self, name: str, _: object = None) -> dict[str, int]:
        status = os.stat(f"{self._folder}{name}")
        return {"st_mode": status.st_mode, "st_size": status.st_size, "st_nlink": 1}

    def open(self, name: str, _: int) -> int:
        handle = os.open(f"{self._folder}{name}", os.O_RDONLY)
        self._recent[handle] = deque(maxlen=RECENT_READS)
        return handle

    def read(self, _: str, size: int, offset: int, handle: int) -> bytes:
        recent = self._recent[handle]
        distance = min((abs(offset - end) for end in recent.copy()), default=NEAR_BYTES + 1)
        recent.append(offset + size)
        if distance > NEAR_BYTES:
            with self._mount.seeks.get_lock():
                self._mount.seeks.value += 1
            time.sleep(self._mount.seek.value)
        return os.pread(handle, size, offset)

    def release(self, _: str, handle: int) -> None:
        os.close(handle)


def _serve(folder: Path, mount: Mount) -> None:
    from fuse import FUSE

    FUSE(_SlowFiles(folder, mount), str(mount.path), foreground=True, ro=True)
