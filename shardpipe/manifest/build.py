"""Indexes shards: `build_manifest`, and the same behind the scenes for a stream of tar URLs."""

import hashlib
import os
from collections.abc import Iterator
from pathlib import Path

from filelock import FileLock

from shardpipe.errors import ShardpipeError, abridge, one_of, whole_number
from shardpipe.machine import usable_cores
from shardpipe.manifest.names import Split
from shardpipe.manifest.part import Part
from shardpipe.manifest.read import VERSION, Manifest
from shardpipe.manifest.review import review
from shardpipe.manifest.scanners import scan_all, stamp
from shardpipe.manifest.write import write_manifest
from shardpipe.storage.cache import cache_folder
from shardpipe.storage.urls import Location, Locations, expand


def build_manifest(
    urls: Locations,
    output: Location,
    *,
    skip_bad: bool = False,
    split: Split = "first",
    workers: int | None = None,
) -> Path:
    """Scan tar shards and write their manifest to `output`, which is returned.

    Args:
        urls: Paths, folders, globs, brace patterns, `::` lists or a text file of these.
        output: A `.json` file. Its tables are written beside it.
        skip_bad: Index what is sound and record the rest, instead of raising.
        split: The dot of a file name at which the key ends and the extension begins.
        workers: Processes that scan. Default: one a core.

    Raises:
        ShardpipeError: Listing every fault found. An existing manifest is left as it was.
    """
    one_of("split", split, "first", "last")
    workers = usable_cores() if workers is None else whole_number("workers", workers, least=1)
    path = Path(os.path.abspath(os.path.expanduser(output)))
    if not _is_manifest(path):
        raise ShardpipeError(f"A manifest's name ends in .json, and {path.name} does not.")
    shards = expand(urls)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise ShardpipeError(f"Cannot write {path}: {error.strerror}.") from None
    files = scan_all(shards, split, workers)

    def parts() -> Iterator[tuple[str, Part]]:
        return zip(shards, map(Part.load, files), strict=True)

    write_manifest(path, parts, review(parts(), skip_bad, split))
    return path


def open_source(source: Locations, cache_dir: Location | None = None) -> Manifest:
    """A stream's source: a manifest, or tars, which the first process to get here indexes."""
    if isinstance(source, str | os.PathLike) and _is_manifest(source):
        return Manifest(source)
    shards = expand(source)
    if manifests := list(filter(_is_manifest, shards)):
        raise ShardpipeError(f"A source is one manifest or a list of tars: {abridge(manifests)}.")
    stamps = "".join(stamp(url, "first") for url in shards)
    name = hashlib.sha256(f"{VERSION}{stamps}".encode()).hexdigest()[:32]
    path = cache_folder("manifests", cache_dir) / f"{name}.json"
    if not path.exists():
        with FileLock(path.with_suffix(".lock")):
            if not path.exists():
                build_manifest(shards, path)
    return Manifest(path)


def _is_manifest(location: Location) -> bool:
    return os.fspath(location).lower().endswith(".json")
