"""The user's cache folder, and writes that happen whole or not at all."""

import errno
import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

import platformdirs

from shardpipe.errors import ShardpipeError
from shardpipe.storage.locations.expand import Location, as_path

KINDS = "manifests", "pixels", "ranges", "scans", "unpacked", "verify"  # the cache's own folders


def cache_folder(name: str, root: Location | None = None) -> Path:
    """A folder of the cache that only this user can enter, or with no name the cache itself.

    Where others can write to the place that was named, the cache is a folder of our own inside it.
    """
    way_out = "Choose" if root else "Set SHARDPIPE_CACHE to"
    root = as_path("cache_dir", root) if root else None
    root = root or os.environ.get("SHARDPIPE_CACHE") or platformdirs.user_cache_dir("shardpipe")
    folder = Path(root).expanduser().absolute()
    try:
        folder.mkdir(0o700, parents=True, exist_ok=True)
        if any(map(_others_can_write, [folder, *(folder / kind for kind in KINDS)])):
            make_private(folder := folder / f"shardpipe-{os.geteuid()}")
        for part in Path(name).parts:
            make_private(folder := folder / part)
    except OSError as error:
        raise ShardpipeError(
            f"Cannot create the cache folder {folder}: {error.strerror}. {way_out} a place of "
            "your own that can be written."
        ) from None
    return folder


def make_private(folder: Path) -> None:
    """Make a folder that only this user can enter. One that others could have filled is refused."""
    folder.mkdir(0o700, parents=True, exist_ok=True)
    if _others_can_write(folder):
        raise PermissionError(errno.EPERM, "other users can write to it")
    if folder.stat().st_mode & 0o077:
        folder.chmod(0o700)


def is_ours(status: os.stat_result) -> bool:
    """Whether this user alone can have written a file."""
    return status.st_uid == os.geteuid() and not status.st_mode & 0o022


def _others_can_write(path: Path) -> bool:
    try:
        return not is_ours(path.stat())
    except FileNotFoundError:
        return False


@contextmanager
def temporary_beside(path: Path) -> Iterator[Path]:
    """A temporary name beside `path`, removed at the end unless the caller has renamed it."""
    draft = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.tmp")
    try:
        yield draft
    except OSError as error:
        raise ShardpipeError(f"Cannot write {path}: {error.strerror}.") from None
    finally:
        if os.path.exists(draft):
            draft.unlink()


@contextmanager
def atomic_write(path: Path) -> Iterator[BinaryIO]:
    """Write a file that gets its name only once all of it is on disk."""
    with temporary_beside(path) as draft:
        with draft.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
