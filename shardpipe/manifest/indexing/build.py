"""Indexes shards: `build_manifest`, and the same behind the scenes for a stream of tar URLs."""

import hashlib
import json
import os
import tempfile
import warnings
from collections.abc import Mapping
from contextlib import nullcontext, suppress
from itertools import chain
from pathlib import Path

import numpy as np
from filelock import FileLock

from shardpipe.codecs.video import import_pyav
from shardpipe.errors import ShardpipeError, abridge, one_of, whole_number
from shardpipe.formats.names import Split
from shardpipe.machine import rank_cores, usable_cores
from shardpipe.manifest.head import VERSION, ListInstead
from shardpipe.manifest.indexing.conditions import ScanOptions
from shardpipe.manifest.indexing.distributed import scan_together
from shardpipe.manifest.indexing.join import expand_columns
from shardpipe.manifest.indexing.merge import Merged, merge
from shardpipe.manifest.indexing.review import TO_INDEXER, TO_STREAM, SkipBad
from shardpipe.manifest.indexing.scanners import pin_scans, scan_all, stamp
from shardpipe.manifest.indexing.subset import KeyFilter, Keys, read_keys
from shardpipe.manifest.indexing.versions import versions_digest
from shardpipe.manifest.location import is_manifest, origin_of, upload
from shardpipe.manifest.read import Manifest
from shardpipe.storage.access import Access, Urls
from shardpipe.storage.address import Address, is_remote
from shardpipe.storage.cache.folder import cache_folder, replacing
from shardpipe.storage.cache.pins import Pin
from shardpipe.storage.cache.quota import count_in, trim
from shardpipe.storage.locations.expand import Expansion, Location, Locations, as_path, shown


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
    video: bool = False,
) -> Path | str:
    """Scan tar shards and write their manifest to `output`, which is returned.

    A manifest is the index that `TrainStream` and `ValStream` read. The tars stay as they are. Each
    is read once, and its scan is kept in the cache, so another call reads only those that changed.

        build_manifest("data/train-{000..099}.tar", "data/train.json")

    Args:
        urls: Paths, URLs, folders, globs, brace patterns, `::` lists or a text file of these; or
            a list of shards of timm, Cosmos or wids. Tars may be compressed.
        output: A `.json` file, on a disk or in a store. Its tables are written beside it.
        skip_bad: Index what is sound and record the rest, instead of raising.
        split: The dot of a file name at which the key ends and the extension begins: "first"
            or "last".
        workers: Processes that scan. Default: one a core.
        join: Parallel tars by name. Their members join the samples by key, as `name.extension`.
        keep: Index only these keys: a list, or a text file with one to a line.
        exclude: Keys to leave out, in the same form.
        distributed: Split the scanning among a launcher's ranks. Rank 0 writes the manifest; the
            others return as soon as their share is done, so before it exists.
        video: Record each clip's size, frames and length, which a `Video` field needs. No frame
            is decoded. It needs `pip install 'shardpipe[video]'`.

    Raises:
        ShardpipeError: Listing every fault found. An existing manifest is left as it was.
    """
    one_of("split", split if isinstance(split, str) else shown(split), "first", "last")
    for name, flag in {"skip_bad": skip_bad, "distributed": distributed, "video": video}.items():
        if flag is not None and not (isinstance(flag, int | np.bool_) and flag in (0, 1)):
            raise ShardpipeError(f"{name} must be True or False, not {shown(flag)}.")
    if video:
        import_pyav()
    options = ScanOptions(split, bool(video))
    cores = rank_cores() if distributed else usable_cores()
    workers = cores if workers is None else whole_number("workers", workers, least=1)
    output = as_path("output", output, "the path or URL of a .json file")
    origin = origin_of(output)
    path = Path(os.path.abspath(os.path.expanduser(origin.key if origin else output)))
    if not is_manifest(origin or path):
        raise ShardpipeError(f"A manifest's name ends in .json, and {path.name} does not.")
    key_filter = KeyFilter(
        None if keep is None else read_keys("keep", keep), read_keys("exclude", exclude)
    )
    found = Expansion(urls)
    if (origin or str(path)) in found.lists:
        raise ShardpipeError(f"{origin or path} is the list of shards. Choose another output.")
    columns = expand_columns(join or {})
    if clash := sorted(columns.keys() & found.columns.keys()):
        raise ShardpipeError(f"The list of shards has {abridge(clash)}: join as another name.")
    columns |= found.columns
    try:
        if not origin:
            path.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise ShardpipeError(f"Cannot write {path}: {error.strerror}.") from None
    everything = _all_tars(found.shards, columns)
    uses_cache = bool(origin) or not distributed
    with pin_scans() if uses_cache else nullcontext():
        if not distributed:
            scans = scan_all(everything, options, workers)
        else:
            scans = scan_together(everything, options, workers, None if origin else path) or []
        if not scans:  # a rank other than 0
            return origin or path
        files = dict(zip(everything, scans, strict=True))
        merged = merge(files, found.shards, columns, key_filter, skip_bad, split, TO_INDEXER)
        for warning in merged.warnings:
            warnings.warn(warning, stacklevel=2)
        _write(merged, path, origin)
    if uses_cache:
        trim(None, None)
    return origin or path


def open_source(
    source: Locations,
    cache_dir: Location | None = None,
    urls: Urls = None,
    skip: bool = False,
    cache_size: int | None = None,
    video: bool = False,
) -> Manifest:
    """A stream's source: a manifest, or tars, which the first process to get here indexes.

    With `skip`, the faulty samples of such tars are left out. With `video`, their clips are opened.
    """
    if isinstance(source, str | os.PathLike) and is_manifest(as_path("A source", source)):
        with suppress(ListInstead):
            return Manifest(source, Access(urls), cache_dir, cache_size)
    access = Access(urls) if urls else None
    found = Expansion(source, access)
    refuse_manifests(found.shards)
    tars = _all_tars(found.shards, found.columns)
    folder = cache_folder("manifests", cache_dir)
    options = ScanOptions(video=video)
    stamps = [stamp(url, options) for url in tars]
    versions = versions_digest(list(filter(is_remote, tars)), folder)
    facts = json.dumps([VERSION, stamps, versions, len(found.shards), list(found.columns), skip])
    name = hashlib.sha256(facts.encode()).hexdigest()[:32]
    path, pin = folder / f"{name}.json", Pin(folder / name)
    if not path.exists():
        with FileLock(path.with_suffix(".lock")):
            if not path.exists():
                with pin_scans(cache_dir):
                    _index_into_cache(found, options, path, cache_dir, skip)
                count_in(cache_dir, folder.glob(f"{name}.*"))
                trim(cache_dir, cache_size)
    with suppress(FileNotFoundError):  # every run hears them, not only the one that indexed
        for warning in json.loads(path.with_suffix(".warnings").read_bytes()):
            warnings.warn(warning, stacklevel=2)
    signed = [url for url in tars if getattr(url, "secret", None)]
    return Manifest(path, access or Access(signed or None), pin=pin)


def refuse_manifests(shards: list[str]) -> None:
    if manifests := list(filter(is_manifest, shards)):
        raise ShardpipeError(f"A source is one manifest or a list of tars: {abridge(manifests)}.")


def _write(merged: Merged, path: Path, origin: Address | None) -> None:
    if not origin:
        merged.write(path)
        return
    with tempfile.TemporaryDirectory() as folder:
        draft = Path(folder, path.name)
        merged.write(draft, origin)
        upload(draft, origin)


def _index_into_cache(
    found: Expansion, options: ScanOptions, path: Path, cache_dir: Location | None, skip: bool
) -> None:
    tars = _all_tars(found.shards, found.columns)
    scans = scan_all(tars, options, usable_cores(), cache_dir)
    files, everything = dict(zip(tars, scans, strict=True)), KeyFilter(None, set())
    skip_bad: SkipBad = "samples" if skip else False
    merged = merge(files, found.shards, found.columns, everything, skip_bad, "first", TO_STREAM)
    if merged.warnings:
        with replacing(path.with_suffix(".warnings")) as file:
            file.write(json.dumps(merged.warnings).encode())
    merged.write(path)


def _all_tars(shards: list[str], columns: dict[str, list[str]]) -> list[str]:
    return list(dict.fromkeys(chain(shards, *columns.values())))
