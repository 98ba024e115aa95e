"""The user's cache folder, and writes that happen whole or not at all."""

import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

import platformdirs

from shardpipe.errors import ShardpipeError
from shardpipe.storage.locations.expand import Location, as_path


def cache_folder(name: str, root: Location | None = None) -> Path:
    """A folder of the cache, ready for writing."""
    way_out = "Choose" if root else "Set SHARDPIPE_CACHE to"
    root = as_path("cache_dir", root) if root else None
    root = root or os.environ.get("SHARDPIPE_CACHE") or platformdirs.user_cache_dir("shardpipe")
    folder = Path(root, name).expanduser().absolute()
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise ShardpipeError(
            f"Cannot create the cache folder {folder}: {error.strerror}. {way_out} a place that "
            "can be written."
        ) from None
    return folder


@contextmanager
def drafted(path: Path) -> Iterator[Path]:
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
def replacing(path: Path) -> Iterator[BinaryIO]:
    """Write a file that gets its name only once all of it is on disk."""
    with drafted(path) as draft:
        with draft.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
