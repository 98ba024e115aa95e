"""`build_manifest`: checks its arguments, and takes the steps of indexing in a row."""

import os
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path

import numpy as np

from shardpipe.codecs.video.codec import import_pyav
from shardpipe.errors import ShardpipeError, abridge, one_of, warn, whole_number
from shardpipe.machine import rank_cores, usable_cores
from shardpipe.manifest.columns import Column
from shardpipe.manifest.format import TABLE_JOIN, ListInstead
from shardpipe.manifest.indexing.inherit import inherit_columns, inherit_entries
from shardpipe.manifest.indexing.join import parse_joins
from shardpipe.manifest.indexing.member_columns import (
    ColumnSource,
    bounds_in,
    member_columns,
    member_windows,
    parse_columns,
    parse_windows,
)
from shardpipe.manifest.indexing.merge import Merged, all_tars, merge
from shardpipe.manifest.indexing.review import Choices
from shardpipe.manifest.indexing.scanners import (
    pin_scans,
    scan_all,
    scan_together,
)
from shardpipe.manifest.indexing.shard_scan import ScanOptions
from shardpipe.manifest.indexing.tables import SUFFIXES, table_columns
from shardpipe.manifest.keys import KeyFilter, Keys, read_keys
from shardpipe.manifest.location import is_manifest
from shardpipe.manifest.overwrite import check_replaceable
from shardpipe.manifest.read import Manifest, open_if_sound
from shardpipe.manifest.windows.shapes import with_findings
from shardpipe.manifest.write import destination, local_or_uploaded, make_folder, rewrite
from shardpipe.storage.address import Address, Location, Locations, safe_repr
from shardpipe.storage.cache.folder import Cache
from shardpipe.storage.locations.expand import Expansion, expand_files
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
    windows: str | None = None,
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
        windows: The path of a list in each sample's JSON, such as `"json.scenes"`, to record for
            `Dataset.windows`. Its items have `start` and `end` in seconds, or `start_frame` and
            `end_frame`. By default it is the path that the manifest at `output` has, if any.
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
        one_of("split", split if isinstance(split, str) else safe_repr(split), "first", "last")
    _check_flags(skip_bad=skip_bad, distributed=distributed, video=video)
    _check_flags(allow_splits=allow_splits, allow_overlap=allow_overlap, missing_ok=missing_ok)
    if video:
        import_pyav()
    wanted, tables = parse_columns(columns), [] if table is None else expand_files(table, SUFFIXES)
    listed = None if windows is None else parse_windows(windows)
    cores = rank_cores() if distributed else usable_cores()
    workers = cores if workers is None else whole_number("workers", workers, least=1)
    path, origin = destination("output", output)

    if (tables or wanted or listed) and (manifest := _manifest_among(urls)):
        if wanted or listed or join or keep is not None or exclude or video:
            raise ShardpipeError(
                "Only a table can be added to a manifest. For all else, index its tars."
            )
        with local_or_uploaded(path, origin) as local:
            _write_with_columns(manifest, {}, tables, local, origin)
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
    joins = parse_joins(join or {})
    if clash := sorted(joins.keys() & found.columns.keys()):
        raise ShardpipeError(f"The list of shards has {abridge(clash)}: join as another name.")
    joins |= found.columns
    if not origin:
        make_folder(path)

    replaced = open_if_sound(origin or path) if replaces else None
    listed = listed or _windows_of(replaced)
    sources = [*wanted.values(), *([bounds_in(listed)] if listed else [])]
    scanned = sorted({own.in_own_tar(joins) for own in sources})
    options = ScanOptions(split or "first", bool(video), tuple(scanned))
    everything = all_tars(found.shards, joins)
    uses_cache = bool(origin) or not distributed
    with pin_scans(Cache()) if uses_cache else nullcontext():
        if not distributed:
            scans = scan_all(everything, options, workers)
        else:
            scans = scan_together(everything, options, workers, None if origin else path) or []
        if not scans:  # a rank other than 0
            return origin or path
        files = dict(zip(everything, scans, strict=True))
        inherited = inherit_entries(found.shards, joins, replaced)
        choices = Choices(bool(skip_bad), split is not None, bool(allow_overlap))
        merged = merge(files, found, joins, key_filter, inherited, choices)
        for warning in merged.warnings:
            warn(warning)
        with local_or_uploaded(path, origin) as local:
            if not (sources or tables or (replaced and replaced.extras.columns)):
                merged.write(local, origin)
            else:
                with write_draft(merged, local) as draft:
                    own = member_columns(draft, merged.scans(), wanted, joins, bool(skip_bad))
                    if listed:
                        _add_windows(draft, merged, listed, joins, bool(skip_bad), bool(windows))
                    _write_with_inherited(draft, own, tables, replaced, local, origin)
    if uses_cache:
        Cache().trim()
    return origin or path


def _check_flags(**flags: object) -> None:
    for name, flag in flags.items():
        if flag is not None and not (isinstance(flag, int | np.bool_) and flag in (0, 1)):
            raise ShardpipeError(f"{name} must be True or False, not {safe_repr(flag)}.")


def _manifest_among(urls: Locations) -> Manifest | None:
    """The one that `urls` names, if it names just that."""
    only = urls[0] if isinstance(urls, list | tuple) and len(urls) == 1 else urls
    if isinstance(only, str | os.PathLike) and is_manifest(only):
        with suppress(ListInstead):
            return Manifest(only)
    return None


def _windows_of(manifest: Manifest | None) -> ColumnSource | None:
    listed = manifest and manifest.extras.window_list
    return ColumnSource(listed.form.member, listed.form.path) if listed else None


def _add_windows(
    draft: Manifest,
    merged: Merged,
    source: ColumnSource,
    joins: Iterable[str],
    skip_bad: bool,
    is_asked_for: bool,
) -> None:
    """If the path is only that of the replaced manifest, these tars need not have it."""
    try:
        listed = member_windows(draft, merged.scans(), source, joins, skip_bad)
    except ShardpipeError as error:
        if is_asked_for:
            raise
        warn(f"The earlier manifest had windows, and the new one has none. {error}")
    else:
        draft.extras = draft.extras._replace(window_list=with_findings(draft, listed))


@contextmanager
def write_draft(merged: Merged, path: Path) -> Iterator[Manifest]:
    """The index alone, in a hidden folder beside `path`, so that columns can be joined to it."""
    with tempfile.TemporaryDirectory(prefix=f".{path.name}.", dir=path.parent) as folder:
        merged.write(Path(folder, path.name))
        yield Manifest(Path(folder, path.name))


def _write_with_inherited(
    draft: Manifest,
    own: Mapping[str, Column],
    tables: list[str],
    replaced: Manifest | None,
    path: Path,
    origin: Address | None,
) -> None:
    """The replaced manifest's columns stay, unless the members or the tables give them anew."""
    inherited, added = inherit_columns(draft, replaced) if replaced else ({}, 0)
    draft.extras = draft.extras._replace(columns=inherited)
    _write_with_columns(draft, own, tables, path, origin)
    if added and inherited:
        written = Manifest(path, origin=origin).extras.columns
        if old := [name for name in inherited if inherited[name].equals(written[name])]:
            warn(
                f"{added:,} new or changed sample(s) have no value in {abridge(old)}, so a "
                "condition on those columns leaves them out. --column or --table fills them again."
            )


def _write_with_columns(
    manifest: Manifest,
    columns: Mapping[str, Column],
    tables: list[str],
    path: Path,
    origin: Address | None,
) -> None:
    """Write a copy with more columns, and with the tables'. They replace any of the same name."""
    entries = {}
    if tables:
        joined, record = table_columns(manifest, tables)
        if clash := sorted(joined.keys() & columns.keys()):
            raise ShardpipeError(
                f"The table has {abridge(clash)} too. Give the member's column another name, as in "
                f"my_{clash[0]}=json.{clash[0]}."
            )
        columns = {**columns, **joined}
        entries["joins"] = manifest.head.get("joins", {}) | {TABLE_JOIN: record}
    extras = manifest.extras._replace(columns={**manifest.extras.columns, **columns})
    rewrite(manifest, None, extras, path, origin, **entries)
