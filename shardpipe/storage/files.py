"""Local files that several processes share: atomic writes, locks, and private folders.

Every lock is the kernel's `flock`, so it ends with its process, however that dies.
"""

import errno
import fcntl
import os
import time
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import BinaryIO

from shardpipe.errors import ShardpipeError

_POLL_SECONDS = 0.01  # `flock` itself has no timeout


@contextmanager
def atomic_write(path: Path) -> Iterator[BinaryIO]:
    """Write a file that gets its name only once all of it is on disk."""
    with temporary_beside(path) as temporary:
        with temporary.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        temporary.replace(path)


@contextmanager
def temporary_beside(path: Path) -> Iterator[Path]:
    """A temporary name beside `path`, removed at the end unless the caller has renamed it."""
    temporary = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.tmp")
    try:
        yield temporary
    except OSError as error:
        raise ShardpipeError(f"Cannot write {path}: {error.strerror}.") from None
    finally:
        if os.path.exists(temporary):
            temporary.unlink()


@contextmanager
def lock_file(path: Path, timeout: float | None = None, *, shared: bool = False) -> Iterator[None]:
    """Keep other threads and processes out of a block, by an empty file that is made if need be.

    Raises `TimeoutError` after `timeout` seconds. On a file system that has no locks, such as
    Lustre mounted without `flock`, the block runs all the same.
    """
    while True:
        with ExitStack() as stack:
            descriptor = stack.enter_context(open_for_locking(path))
            try:
                stack.enter_context(locked(descriptor, shared=shared, timeout=timeout))
            except OSError as error:
                if error.errno != errno.ENOSYS:
                    raise
            if os.fstat(descriptor).st_nlink:  # or else its last holder has removed it
                yield
                return


@contextmanager
def open_for_locking(path: Path) -> Iterator[int]:
    """A descriptor of a file that only this user can read, which is made if it is not there."""
    descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


@contextmanager
def locked(
    descriptor: int, *, shared: bool = False, timeout: float | None = None
) -> Iterator[None]:
    """Hold the lock of an open file for the length of a block."""
    acquire_lock(descriptor, shared=shared, timeout=timeout)
    try:
        yield
    finally:
        fcntl.flock(descriptor, fcntl.LOCK_UN)  # closing would not do, if we forked meanwhile


def acquire_lock(descriptor: int, *, shared: bool = False, timeout: float | None = None) -> None:
    """Lock an open file until its last descriptor is closed, or raise `TimeoutError`."""
    mode = fcntl.LOCK_SH if shared else fcntl.LOCK_EX
    if timeout is None:
        return fcntl.flock(descriptor, mode)
    deadline = time.monotonic() + timeout
    while True:
        try:
            return fcntl.flock(descriptor, mode | fcntl.LOCK_NB)
        except BlockingIOError:
            if time.monotonic() >= deadline:
                raise TimeoutError from None
        time.sleep(_POLL_SECONDS)


def make_private(folder: Path) -> None:
    """Make a folder that only this user can enter. One that others could have filled is refused."""
    folder.mkdir(0o700, parents=True, exist_ok=True)
    if others_can_write(folder):
        raise PermissionError(errno.EPERM, "other users can write to it")
    if folder.stat().st_mode & 0o077:
        folder.chmod(0o700)


def is_ours(status: os.stat_result) -> bool:
    """Whether this user alone can have written a file."""
    return status.st_uid == os.geteuid() and not status.st_mode & 0o022


def others_can_write(path: Path) -> bool:
    try:
        return not is_ours(path.stat())
    except FileNotFoundError:
        return False
