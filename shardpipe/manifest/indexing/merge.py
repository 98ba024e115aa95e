"""Turns the scans of all shards into what a manifest will hold."""

from pathlib import Path
from typing import Any, NamedTuple

from shardpipe.formats.names import Split
from shardpipe.manifest.indexing.join import joined, unmatched
from shardpipe.manifest.indexing.overlap import overlaps
from shardpipe.manifest.indexing.review import Notes, SkipBad, Wording, review
from shardpipe.manifest.indexing.shard_scan import ShardScan, ShardScans
from shardpipe.manifest.indexing.subset import KeyFilter, subset
from shardpipe.manifest.indexing.write import write_manifest
from shardpipe.storage.address import Address


class Merged(NamedTuple):
    """A manifest that is yet to be written, and what its user should be warned of."""

    scans: ShardScans
    notes: Notes
    records: dict[str, Any]  # entries of the JSON that say what was joined or excluded
    warnings: list[str]

    def write(self, path: Path, origin: Address | None = None) -> None:
        write_manifest(path, self.scans, self.notes, origin, **self.records)


def merge(
    files: dict[str, Path],
    shards: list[str],
    columns: dict[str, list[str]],
    key_filter: KeyFilter,
    skip_bad: SkipBad,
    split: Split,
    wording: Wording,
) -> Merged:
    """Review, join and subset. `files` has the scan of each tar of `shards` and `columns`."""

    def scans_of(urls: list[str]) -> ShardScans:
        return lambda: ((url, ShardScan.load(files[url])) for url in urls)

    every_scan = scans_of(list(files))
    notes = review(every_scan(), skip_bad, split, wording)
    scans = scans_of(shards)
    records: dict[str, Any] = {}
    warnings = [*notes.warnings, *overlaps(scans)]
    for name, column in columns.items():
        scans, record = joined(scans, name, scans_of(column), key_filter.wants)
        records.setdefault("joins", {})[name] = record
        warnings += unmatched(name, record)
    if key_filter.keep is not None or key_filter.exclude:
        scans, records["excluded"], unseen = subset(scans, key_filter)
        warnings += unseen
    return Merged(scans, notes, records, warnings)
