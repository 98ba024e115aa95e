"""Indexes shards: `build_manifest`, and the same behind the scenes for a stream of tar URLs."""

import hashlib
import json
import os
from collections.abc import Mapping, Sequence
from contextlib import nullcontext, suppress
from itertools import chain
from pathlib import Path

import numpy as np
from filelock import FileLock

from shardpipe.codecs.video import import_pyav
from shardpipe.errors import ShardpipeError, abridge, one_of, warn, whole_number
from shardpipe.machine import rank_cores, usable_cores
from shardpipe.manifest.columns import Column
from shardpipe.manifest.format import VERSION, ListInstead
from shardpipe.manifest.indexing.annotate import (
    drafted_manifest,
    inherited_columns,
    inherited_roles,
    write_with_columns,
)
from shardpipe.manifest.indexing.join import expand_columns
from shardpipe.manifest.indexing.member_columns import member_columns, parse_columns
from shardpipe.manifest.indexing.merge import merge
from shardpipe.manifest.indexing.review import Choices, refuse_output_folders
from shardpipe.manifest.indexing.scanners import (
    pin_scans,
    scan_all,
    scan_together,
    stamp,
    versions_digest,
)
from shardpipe.manifest.indexing.shard_scan import ScanOptions
from shardpipe.manifest.indexing.tables import SUFFIXES
from shardpipe.manifest.keys import KeyFilter, Keys, read_keys
from shardpipe.manifest.location import is_manifest
from shardpipe.manifest.overwrite import check_replaceable
from shardpipe.manifest.read import Manifest, open_if_sound
from shardpipe.manifest.write import destination, local_or_uploaded, make_folder
from shardpipe.storage.access import Access, Urls
from shardpipe.storage.address import Address, is_remote
from shardpipe.storage.cache.folder import atomic_write, cache_folder
from shardpipe.storage.cache.pins import Pin
from shardpipe.storage.cache.quota import count_in, trim
from shardpipe.storage.locations.expand import (
    Expansion,
    Location,
    Locations,
    as_path,
    expand_files,
    shown,
)
from shardpipe.storage.tar import Split


def build_manifest(
    urls: Locations,
    output: Location,
    *,
    skip_bad: bool = False,
    split: Split | None = None,
    workers: int | None = None,
    join: Mapping[str, Locations] | None = None,
    keep: Keys | None = None,
    exclude: Keys = (),
    distributed: bool = False,
    video: bool = False,
    columns: Sequence[str] = (),
    table: Locations | None = None,
    allow_splits: bool = False,
    allow_overlap: bool = False,
    missing_ok: bool = False,
) -> Path | str:
    """Index tar shards, and write the manifest that streams and `Dataset` read.

    A manifest records each member's position and checksums, and the shape of every image, video and
    array. One manifest serves any buckets, batch size and number of ranks. The tars are only read.
    The command `shardpipe index` does the same.

    ```python
    sp.build_manifest("data/train-{000..099}.tar", "data/train.json")
    ```

    Args:
        urls: The shards, as paths, URLs, folders, globs, brace patterns, lists joined with `::`, a
            `.txt` file with one of these on each line, or the JSON list of timm, Cosmos or wids.
            They keep the order given, and a folder or glob is sorted by name. Tars may be
            compressed.
        output: A `.json` file, on a disk or in a store. Its `.tables` file is written beside it.
        skip_bad: Index what is sound instead of raising, and record the damaged samples and shards
            under `left_out` in the manifest. A column's value that is unfit counts as missing.
        split: The dot of a file name at which the key ends and the extension begins: `"first"` or
            `"last"`. The default is the first, and names that leave it in doubt are refused.
        workers: The number of processes that scan. The default is one for each core.
        join: Parallel tars by name, as in `{"captions": urls}`. Their members join the samples by
            key, as `captions.txt`. If a key occurs in several shards, both sides must have the same
            number of shards, which are joined in pairs. A join changes neither the order nor the
            dataset for a saved state.
        keep: Index only these keys: a list, or a UTF-8 text file with one on each line.
        exclude: Keys to leave out, in the same form.
        distributed: Share the scanning among the ranks of `torchrun`, `srun` or `mpirun`. All must
            reach the folder `NAME.scans` beside the manifest, or `$SHARDPIPE_CACHE` if that is
            remote. Rank 0 scans whatever is missing and writes the manifest. The others return as
            soon as their share is done, so before it exists.
        video: Make a video that cannot be read an error now, and not only when a `Video` field
            reads it. The size, frames and length of videos are recorded whenever PyAV is installed.
        columns: Values from each sample's members, to record for a `Dataset`: `"cls"`, or a path
            such as `"json.aesthetic"`. The column is named after the last part, or as given in
            `"score=json.a.b"`.
        table: Parquet, CSV or JSON Lines files, whose rows give more columns by their `key`. With
            this, `urls` may be a manifest, and then no shard is read.
        allow_splits: Accept a folder or glob that holds several splits, such as train and val.
        allow_overlap: Accept shards that are copies of each other, or have the same keys with
            other extensions, and take all their samples as separate ones.
        missing_ok: Accept a `keep` or `exclude` list that matches no sample, or in which a key only
            resembles one.

    Returns:
        The manifest's path or URL.

    Raises:
        ShardpipeError: With every error that was found. An existing manifest is left as it was.

    You can interrupt indexing at any time. The manifest is replaced atomically, and each shard's
    scan is cached, so another call reads only new, changed or unfinished shards.

    A file at `output` that is no manifest is never replaced. A manifest there passes on its columns
    for the samples that have not changed. If it has other samples, or values that the new one
    lacks, it stays beside it as `NAME.DATASET.json`, so that older checkpoints can still resume.
    """
    if split is not None:
        one_of("split", split if isinstance(split, str) else shown(split), "first", "last")
    flags = {"skip_bad": skip_bad, "distributed": distributed, "video": video}
    flags |= {"allow_splits": allow_splits, "allow_overlap": allow_overlap}
    for name, flag in (flags | {"missing_ok": missing_ok}).items():
        if flag is not None and not (isinstance(flag, int | np.bool_) and flag in (0, 1)):
            raise ShardpipeError(f"{name} must be True or False, not {shown(flag)}.")
    if video:
        import_pyav()
    wanted, tables = parse_columns(columns), [] if table is None else expand_files(table, SUFFIXES)
    cores = rank_cores() if distributed else usable_cores()
    workers = cores if workers is None else whole_number("workers", workers, least=1)
    path, origin = destination("output", output)
    if (tables or wanted) and (manifest := _manifest_among(urls)):
        if wanted or join or keep is not None or exclude or video:
            raise ShardpipeError(
                "Only a table can be added to a manifest. For all else, index its tars."
            )
        with local_or_uploaded(path, origin) as local:
            write_with_columns(manifest, {}, tables, local, origin)
        return origin or path
    key_filter = KeyFilter(
        None if keep is None else read_keys("keep", keep),
        read_keys("exclude", exclude),
        bool(missing_ok),
    )
    found = Expansion(urls, any_split=bool(allow_splits))
    if (origin or str(path)) in found.lists:
        raise ShardpipeError(f"{origin or path} is the list of shards. Choose another output.")
    if not skip_bad:
        found.refuse_missing()
    replaces = check_replaceable(origin or path)
    joins = expand_columns(join or {})
    if clash := sorted(joins.keys() & found.columns.keys()):
        raise ShardpipeError(f"The list of shards has {abridge(clash)}: join as another name.")
    joins |= found.columns
    if not origin:
        make_folder(path)
    scanned = sorted({own.in_own_tar(joins) for own in wanted.values()})
    options = ScanOptions(split or "first", bool(video), tuple(scanned))
    everything = _all_tars(found.shards, joins)
    uses_cache = bool(origin) or not distributed
    with pin_scans() if uses_cache else nullcontext():
        if not distributed:
            scans = scan_all(everything, options, workers)
        else:
            scans = scan_together(everything, options, workers, None if origin else path) or []
        if not scans:  # a rank other than 0
            return origin or path
        files = dict(zip(everything, scans, strict=True))
        replaced = open_if_sound(origin or path) if replaces else None
        roles = inherited_roles(found.shards, joins, replaced)
        choices = Choices(bool(skip_bad), split is not None, bool(allow_overlap))
        merged = merge(files, found, joins, key_filter, roles, choices)
        for warning in merged.warnings:
            warn(warning)
        with local_or_uploaded(path, origin) as local:
            if not (wanted or tables or (replaced and replaced.extras.columns)):
                merged.write(local, origin)
            else:
                with drafted_manifest(local, merged.write) as draft:
                    own = member_columns(draft, merged.scans(), wanted, joins, bool(skip_bad))
                    _write_with_all_columns(draft, own, tables, replaced, local, origin)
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
    dots_start_fields: bool = False,
) -> Manifest:
    """A stream's source: a manifest, or tars, which the first process to get here indexes.

    With `skip`, the faulty samples of such tars are left out. With `video`, a bad clip is one.
    `dots_start_fields` says that `a.0.jpg` is surely the field `0.jpg` of the sample `a`.
    """
    if isinstance(source, str | os.PathLike) and is_manifest(as_path("A source", source)):
        with suppress(ListInstead):
            return Manifest(source, Access(urls), cache_dir, cache_size)
    access = Access(urls) if urls else None
    found = Expansion(source, access)
    refuse_manifests(found.shards)
    refuse_output_folders(source, found.shards)
    found.refuse_missing()
    tars = _all_tars(found.shards, found.columns)
    folder = cache_folder("manifests", cache_dir)
    options = ScanOptions(video=video)
    stamps = [stamp(url, options) for url in tars]
    versions = versions_digest(list(filter(is_remote, tars)), folder)
    choices = Choices("samples" if skip else False, dots_start_fields, by_stream=True)
    layout = len(found.shards), list(found.columns)
    facts = json.dumps([VERSION, stamps, versions, layout, choices])
    name = hashlib.sha256(facts.encode()).hexdigest()[:32]
    path, pin = folder / f"{name}.json", Pin(folder / name)
    if not path.exists():
        with FileLock(path.with_suffix(".lock")):
            if not path.exists():
                with pin_scans(cache_dir):
                    _index_into_cache(found, options, path, cache_dir, choices)
                count_in(cache_dir, folder.glob(f"{name}.*"))
                trim(cache_dir, cache_size)
    with suppress(FileNotFoundError):  # every run hears them, not only the one that indexed
        for warning in json.loads(path.with_suffix(".warnings").read_bytes()):
            warn(warning)
    signed = [url for url in tars if getattr(url, "secret", None)]
    return Manifest(path, access or Access(signed or None), pin=pin)


def refuse_manifests(shards: list[str]) -> None:
    if manifests := list(filter(is_manifest, shards)):
        raise ShardpipeError(f"A source is one manifest or a list of tars: {abridge(manifests)}.")


def _manifest_among(urls: Locations) -> Manifest | None:
    """The one that `urls` names, if it names just that."""
    only = urls[0] if isinstance(urls, list | tuple) and len(urls) == 1 else urls
    if isinstance(only, str | os.PathLike) and is_manifest(only):
        with suppress(ListInstead):
            return Manifest(only)
    return None


def _write_with_all_columns(
    draft: Manifest,
    own: Mapping[str, Column],
    tables: list[str],
    replaced: Manifest | None,
    path: Path,
    origin: Address | None,
) -> None:
    """Those of the manifest that is replaced stay, unless the members or tables give them anew."""
    inherited, added = inherited_columns(draft, replaced) if replaced else ({}, 0)
    draft.extras = draft.extras._replace(columns=inherited)
    write_with_columns(draft, own, tables, path, origin)
    if added and inherited:
        written = Manifest(path, origin=origin).extras.columns
        if old := [name for name in inherited if inherited[name].equals(written[name])]:
            warn(
                f"{added:,} new or changed sample(s) have no value in {abridge(old)}, so a "
                "condition on those columns leaves them out. --column or --table fills them again."
            )


def _index_into_cache(
    found: Expansion, options: ScanOptions, path: Path, cache_dir: Location | None, choices: Choices
) -> None:
    tars = _all_tars(found.shards, found.columns)
    scans = scan_all(tars, options, usable_cores(), cache_dir)
    files, everything = dict(zip(tars, scans, strict=True)), KeyFilter(None, set())
    roles = inherited_roles(found.shards, found.columns, cache_dir=cache_dir)
    merged = merge(files, found, found.columns, everything, roles, choices)
    if merged.warnings:
        with atomic_write(path.with_suffix(".warnings")) as file:
            file.write(json.dumps(merged.warnings).encode())
    merged.write(path)


def _all_tars(shards: list[str], columns: dict[str, list[str]]) -> list[str]:
    return list(dict.fromkeys(chain(shards, *columns.values())))
