"""Turns the scans of all shards into what a manifest will hold."""

from pathlib import Path
from typing import Any, NamedTuple

from shardpipe.manifest.indexing.join import joined, unmatched
from shardpipe.manifest.indexing.overlap import find_overlap
from shardpipe.manifest.indexing.review import Choices, Notes, review
from shardpipe.manifest.indexing.shard_scan import ShardScan, ShardScans
from shardpipe.manifest.indexing.subset import KeyFilter, subset
from shardpipe.manifest.indexing.write import write_manifest
from shardpipe.manifest.read import Roles
from shardpipe.storage.address import Address
from shardpipe.storage.locations.expand import Expansion


class Merged(NamedTuple):
    """A manifest that is yet to be written, and what its user should be warned of."""

    scans: ShardScans
    notes: Notes
    records: dict[str, Any]  # entries of the JSON, such as what was joined or excluded
    warnings: list[str]

    def write(self, path: Path, origin: Address | None = None) -> None:
        write_manifest(path, self.scans, self.notes, origin, **self.records)


def merge(
    files: dict[str, Path],
    found: Expansion,
    columns: dict[str, list[str]],
    key_filter: KeyFilter,
    roles: Roles,
    choices: Choices,
) -> Merged:
    """Review, join and subset. `files` has the scan of each tar of `found` and `columns`."""
    # If all samples are undecodable, they are meant for a decoder of the user's own.
    skips_undecodable = choices.skip_bad and any(
        len(scan.keys) > len({fault.key for fault in scan.undecodable})
        for scan in map(ShardScan.load, files.values())
    )

    def load(url: str) -> ShardScan:
        scan = ShardScan.load(files[url])
        return scan.without_undecodable() if skips_undecodable else scan

    def scans_of(urls: list[str]) -> ShardScans:
        return lambda: ((url, load(url)) for url in urls)

    if roles:  # so `pack` wrote these tars, and it leaves no dot in a key
        choices = choices._replace(split_is_given=True)
    notes = review(scans_of(list(files))(), found.missing, choices)
    scans = scans_of(found.shards)
    if not choices.allow_overlap and (overlap := find_overlap(scans)):
        raise choices.refusal(
            overlap,
            " To use all as they are, run `shardpipe index --allow-overlap` (allow_overlap=True).",
        )
    records: dict[str, Any] = {"roles": roles}
    warnings = list(notes.warnings)
    for name, column in columns.items():
        scans, record = joined(scans, name, scans_of(column), key_filter.wants)
        records.setdefault("joins", {})[name] = record
        warnings += unmatched(name, record)
    if key_filter.keep is not None or key_filter.exclude:
        scans, records["excluded"], unseen = subset(scans, key_filter)
        warnings += unseen
    return Merged(scans, notes, records, warnings)
