"""Indexes shards: `build_manifest`, and the same behind the scenes for a stream of tar URLs."""

import hashlib
import os
import tempfile
from collections.abc import Mapping
from itertools import chain
from pathlib import Path
from typing import Any

from filelock import FileLock

from shardpipe.errors import ShardpipeError, abridge, one_of, whole_number
from shardpipe.machine import rank_cores, usable_cores
from shardpipe.manifest.join import expand_columns, joined
from shardpipe.manifest.names import Split
from shardpipe.manifest.part import Part, Parts
from shardpipe.manifest.place import is_manifest, origin_of, upload
from shardpipe.manifest.ranks import scan_together
from shardpipe.manifest.read import VERSION, Manifest
from shardpipe.manifest.review import review
from shardpipe.manifest.scanners import scan_all, stamps
from shardpipe.manifest.subset import Keys, read_keys, subset
from shardpipe.manifest.write import write_manifest
from shardpipe.storage.access import Access, Urls
from shardpipe.storage.cache import cache_folder
from shardpipe.storage.urls import Location, Locations, expand


def build_manifest(
    urls: Locations,
    output: Location,
    *,
    skip_bad: bool = False,
    split: Split = "first",
    workers: int | None = None,
    join: Mapping[str, Locations] | None = None,
    keep: Keys | None = None,
    exclude: Keys = (),
    distributed: bool = False,
) -> Path | str:
    """Scan tar shards and write their manifest to `output`, which is returned.

    Args:
        urls: Paths, URLs, folders, globs, brace patterns, `::` lists or a text file of these.
        output: A `.json` file, on a disk or in a store. Its tables are written beside it.
        skip_bad: Index what is sound and record the rest, instead of raising.
        split: The dot of a file name at which the key ends and the extension begins.
        workers: Processes that scan. Default: one a core.
        join: Parallel tars by name. Their members join the samples by key, as `name.extension`.
        keep: Index only these keys: a list, or a text file with one to a line.
        exclude: Keys to leave out, in the same form.
        distributed: Split the scanning among a launcher's ranks. Rank 0 writes the manifest; the
            others return as soon as their share is done, so before it exists.

    Raises:
        ShardpipeError: Listing every fault found. An existing manifest is left as it was.
    """
    one_of("split", split, "first", "last")
    cores = rank_cores() if distributed else usable_cores()
    workers = cores if workers is None else whole_number("workers", workers, least=1)
    origin = origin_of(output)
    path = Path(os.path.abspath(os.path.expanduser(origin.key if origin else output)))
    if not is_manifest(origin or path):
        raise ShardpipeError(f"A manifest's name ends in .json, and {path.name} does not.")
    shards = expand(urls)
    columns = expand_columns(join or {})
    kept, excluded = None if keep is None else read_keys(keep), read_keys(exclude)
    try:
        if not origin:
            path.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise ShardpipeError(f"Cannot write {path}: {error.strerror}.") from None
    everything = list(dict.fromkeys(chain(shards, *columns.values())))
    if not distributed:
        scans = scan_all(everything, split, workers)
    elif not (scans := scan_together(everything, split, workers, None if origin else path) or []):
        return origin or path
    files = dict(zip(everything, scans, strict=True))

    def parts_of(urls: list[str]) -> Parts:
        return lambda: ((url, Part.load(files[url])) for url in urls)

    notes = review(parts_of(everything)(), skip_bad, split)
    parts, choices = parts_of(shards), dict[str, Any]()
    for name, column in columns.items():
        parts, choices.setdefault("joins", {})[name] = joined(parts, name, parts_of(column))
    if kept is not None or excluded:
        parts, choices["excluded"] = subset(parts, kept, excluded)
    if not origin:
        write_manifest(path, parts, notes, **choices)
        return path
    with tempfile.TemporaryDirectory() as folder:
        write_manifest(draft := Path(folder, path.name), parts, notes, origin, **choices)
        upload(draft, origin)
    return origin


def open_source(
    source: Locations, cache_dir: Location | None = None, urls: Urls = None
) -> Manifest:
    """A stream's source: a manifest, or tars, which the first process to get here indexes."""
    if isinstance(source, str | os.PathLike) and is_manifest(source):
        return Manifest(source, Access(urls), cache_dir)
    shards = expand(source)
    if manifests := list(filter(is_manifest, shards)):
        raise ShardpipeError(f"A source is one manifest or a list of tars: {abridge(manifests)}.")
    name = hashlib.sha256(f"{VERSION}{stamps(shards)}".encode()).hexdigest()[:32]
    path = cache_folder("manifests", cache_dir) / f"{name}.json"
    if not path.exists():
        with FileLock(path.with_suffix(".lock")):
            if not path.exists():
                build_manifest(shards, path)
    signed = [url for url in shards if getattr(url, "secret", None)]
    return Manifest(path, Access(urls or signed or None))
