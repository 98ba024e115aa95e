"""Turns the scans of all shards into one manifest: reviewed, joined, cut to a subset, and written.

Only one shard's scan is in memory at a time. So writing goes over the scans twice: once to measure
the manifest's arrays, and once to fill them.
"""

import hashlib
import json
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from shardpipe.arrays import Ints
from shardpipe.errors import ShardpipeError
from shardpipe.manifest.columns import Column
from shardpipe.manifest.format import PRECOMPUTED, Extras
from shardpipe.manifest.indexing.join import describe_unmatched, join_tars
from shardpipe.manifest.indexing.overlap import find_overlap
from shardpipe.manifest.indexing.review import Choices, Notes, review
from shardpipe.manifest.indexing.shard_scan import ShardScan, ShardScans
from shardpipe.manifest.keys import KeyFilter, KeyIndex, KeyList
from shardpipe.manifest.location import relative
from shardpipe.manifest.read import FIELD_ARRAYS
from shardpipe.manifest.write import (
    ArrayName,
    ManifestWriter,
    ShapeTable,
    bytes_in_tar,
    choose_block,
)
from shardpipe.storage.address import Address
from shardpipe.storage.locations.expand import Expansion

_Pieces = dict[ArrayName, Ints]  # one shard's part of each array


class Merged(NamedTuple):
    """A manifest that is yet to be written, and what its user should be warned of."""

    scans: ShardScans
    notes: Notes
    entries: dict[str, Any]  # of the JSON, such as what was joined or excluded
    warnings: list[str]

    def write(self, path: Path, origin: Address | None = None) -> None:
        write_manifest(path, self.scans, self.notes, origin, **self.entries)


def merge(
    files: dict[str, Path],
    found: Expansion,
    joins: dict[str, list[str]],
    key_filter: KeyFilter,
    inherited: Mapping[str, Any],
    choices: Choices,
) -> Merged:
    """Review, join and subset.

    `files` has the scan of each tar of `found` and `joins`, and `inherited` the entries of the JSON
    that earlier manifests pass on.
    """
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

    if inherited:  # so `pack` wrote these tars, and it leaves no dot in a key
        choices = choices._replace(split_is_given=True)
    notes = review(scans_of(list(files))(), found.missing, choices)
    scans = scans_of(found.shards)
    if not choices.allow_overlap and (overlap := find_overlap(scans)):
        raise choices.refusal(
            overlap,
            " To use all as they are, run `shardpipe index --allow-overlap` (allow_overlap=True).",
        )
    entries: dict[str, Any] = dict(inherited)
    warnings = list(notes.warnings)
    for name, tars in joins.items():
        scans, record = join_tars(scans, name, scans_of(tars), key_filter.wants)
        entries.setdefault("joins", {})[name] = record
        warnings += describe_unmatched(name, record)
    if key_filter.keep is not None or key_filter.exclude:
        scans, entries["excluded"], unseen = _subset(scans, key_filter)
        warnings += unseen
    return Merged(scans, notes, entries, warnings)


def write_manifest(
    path: Path,
    scans: ShardScans,
    notes: Notes,
    origin: Address | None = None,
    columns: Mapping[str, Column] | None = None,
    **entries: Any,
) -> None:
    """Write the manifest of some scanned shards.

    `origin` is where it is to be uploaded, and so what its shards are relative to. `entries` are
    further ones for the JSON, such as `roles`, `joins` and `excluded`.
    """
    totals, place = _Totals(scans()), origin or path
    # With these, the arrays lie as `rewrite` lays them, which is how `pack` has always stored them.
    has_extras = bool(columns) or PRECOMPUTED in entries
    order = FIELD_ARRAYS if has_extras else sorted(FIELD_ARRAYS)
    with ManifestWriter(path, totals.samples) as writer:
        for extension, members in sorted(totals.members.items()):
            largest = {array: totals.largest["fields", extension, array] for array in order}
            writer.reserve_field(extension, members, largest, extension in totals.joined)
        writer.reserve_keys(totals.largest["keys", "end"])
        writer.store_shapes(totals.shapes.array(), in_one_type=has_extras)
        for _, _, pieces in _renumber(scans(), totals.shapes):
            for name, values in pieces.items():
                writer.append(name, values)
        if totals.has_stretches:
            writer.store_stretches(pair for _, scan in scans() for pair in scan.stretches.items())
        entries |= writer.store_extras(Extras(columns or {}))
        entries["ignored"] = notes.ignored
        entries["left_out"] = [
            {"shard": relative(url, place), **fault._asdict()} for url, fault in notes.left_out
        ]
        entries["shards"] = [own | {"url": relative(own["url"], place)} for own in totals.shards]
        block = choose_block(totals.samples, totals.data_bytes)
        writer.finish(totals.digest.hexdigest()[:32], block, entries)


def all_tars(shards: list[str], joins: dict[str, list[str]]) -> list[str]:
    """Those that must be scanned, each once."""
    return list(dict.fromkeys(chain(shards, *joins.values())))


class _Totals:
    """The first pass: how long and how wide each array is, and what identifies the data."""

    def __init__(self, scans: Iterable[tuple[str, ShardScan]]) -> None:
        self.samples = 0
        self.members: Counter[str] = Counter()  # by extension
        self.largest: defaultdict[ArrayName, int] = defaultdict(int)
        self.shapes = ShapeTable()
        self.shards: list[dict[str, Any]] = []
        self.joined: set[str] = set()  # fields with a member outside its sample's shard
        self.digest = hashlib.sha256()
        self.data_bytes = 1
        self.has_stretches = False
        for url, scan, pieces in _renumber(scans, self.shapes):
            self._add(scan, pieces)
            self.shards.append(_describe_shard(url, scan))

    def _add(self, scan: ShardScan, pieces: _Pieces) -> None:
        self.samples += len(scan.keys)
        self.members.update({e: len(pieces["fields", e, "size"]) for e in scan.fields})
        for name, values in pieces.items():
            self.largest[name] = max(self.largest[name], int(values.max(initial=0)))
        self.has_stretches |= bool(scan.stretches)
        members = scan.members
        self.joined |= {scan.fields[i] for i in members["field"][members["shard"] != 0]}
        if scan.keys:  # joined members have no say here, so they cannot reorder training
            self.data_bytes += bytes_in_tar(members["size"][members["shard"] == 0])
            own = {n: v for n, v in pieces.items() if n[0] == "keys" or n[1] not in self.joined}
            # States name the dataset by this, so it must never cover anything more.
            self.digest.update(_digest(own, "text", "end", "sample", "size", "crc"))


def _renumber(
    scans: Iterable[tuple[str, ShardScan]], shapes: ShapeTable
) -> Iterator[tuple[str, ShardScan, _Pieces]]:
    """Each shard's piece of every array, in the numbering of the whole manifest."""
    samples = key_bytes = 0
    for number, (url, scan) in enumerate(scans):
        keys = [key.encode(errors="surrogateescape") for key in scan.keys]
        text = np.frombuffer(b"".join(keys), np.uint8)
        pieces: _Pieces = {
            ("keys", "text"): text,
            ("keys", "end"): key_bytes + np.cumsum(list(map(len, keys)), dtype=np.int64),
        }
        shape_numbers = shapes.number(scan.shapes)
        for field, extension in enumerate(scan.fields):
            members = scan.members[scan.members["field"] == field]
            arrays = {
                "sample": samples + members["sample"].astype(np.int64),
                "shard": number + members["shard"],
                **{name: members[name] for name in ("offset", "size", "crc", "digest")},
                "shape": shape_numbers[members["shape"]],
            }
            pieces |= {("fields", extension, name): values for name, values in arrays.items()}
        yield url, scan, pieces
        samples, key_bytes = samples + len(keys), key_bytes + len(text)


def _digest(pieces: _Pieces, *arrays: str) -> bytes:
    digest = hashlib.sha256()
    for name in sorted(name for name in pieces if name[-1] in arrays):
        digest.update(json.dumps(name).encode() + pieces[name].astype("<u8").tobytes())
    return digest.digest()


def _describe_shard(url: str, scan: ShardScan) -> dict[str, Any]:
    """Its entry in the JSON."""
    entry: dict[str, Any] = {"url": url, "samples": len(scan.keys), "bytes": scan.size}
    if scan.joined:
        entry["joined"] = True
    if scan.compression or (scan.unpacked_size and not scan.size):  # it cannot seek
        content = json.dumps([scan.unpacked_size, scan.keys]).encode() + scan.members.tobytes()
        entry["compression"] = scan.compression
        entry["unpacked_bytes"] = scan.unpacked_size
        entry["digest"] = hashlib.sha256(content).hexdigest()[:32]
    return entry


def _subset(scans: ShardScans, key_filter: KeyFilter) -> tuple[ShardScans, int, list[str]]:
    """The chosen samples, the number of the others, and warnings."""
    keys = KeyList(scan.keys for _, scan in scans())
    kept, warnings = key_filter.choose(KeyIndex(keys))
    if not kept.any():
        raise ShardpipeError(f"The lists of keys leave none of the {len(kept):,} samples.")
    by_shard = np.split(kept, keys.starts[1:-1])

    def remaining() -> Iterator[tuple[str, ShardScan]]:
        return (
            (url, scan.only(own.tolist()))
            for (url, scan), own in zip(scans(), by_shard, strict=True)
        )

    return remaining, len(kept) - int(np.count_nonzero(kept)), warnings
