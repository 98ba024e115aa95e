"""Turns the scans of all shards into what a manifest will hold."""

import hashlib
import json
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from shardpipe.arrays import Ints
from shardpipe.errors import ShardpipeError
from shardpipe.manifest.format import FORMAT, VERSION
from shardpipe.manifest.indexing.join import joined, unmatched
from shardpipe.manifest.indexing.overlap import find_overlap
from shardpipe.manifest.indexing.review import Choices, Notes, review
from shardpipe.manifest.indexing.shard_scan import ShardScan, ShardScans
from shardpipe.manifest.keys import KeyFilter, KeyIndex, KeyList
from shardpipe.manifest.location import relative
from shardpipe.manifest.read import Roles
from shardpipe.manifest.write import finish_tables, write_head
from shardpipe.storage.address import Address
from shardpipe.storage.cache.folder import temporary_beside
from shardpipe.storage.locations.expand import Expansion

BLOCK_BYTES = 3_200_000  # of neighbouring samples that training reads together: about 32 photos
MAX_BLOCK = 256  # which the format allows
MIN_BLOCKS = 256  # in a dataset, so that a small one still shuffles well

Column = tuple[str, ...]  # its path in the JSON, such as ("fields", "jpg", "crc")


def write_manifest(
    path: Path, scans: ShardScans, notes: Notes, origin: Address | None = None, **records: Any
) -> None:
    """Write the tables, then the JSON that names them: until then, an old manifest stays whole.

    `records` are further entries for the JSON, such as `roles`, `joins` and `excluded`.
    `origin` is where the manifest is to be uploaded, and so what its shards are relative to.
    """
    survey = _Survey(scans())
    with temporary_beside(path) as draft:
        with draft.open("w+b") as file:
            layout = _write_tables(file, scans(), survey)
        tables = finish_tables(draft, path)

    samples = survey.lengths["keys", "end"]
    block = min(BLOCK_BYTES * samples // survey.data_bytes, MAX_BLOCK, samples // MIN_BLOCKS)
    head = {
        "format": FORMAT,
        "version": VERSION,
        "dataset": survey.digest.hexdigest()[:32],
        "samples": samples,
        "block": max(1, block),
        "tables": tables,
        **layout,
        **records,
        "ignored": notes.ignored,
        "left_out": [
            {"shard": relative(url, origin or path), **fault._asdict()}
            for url, fault in notes.left_out
        ],
        "shards": [
            {**shard, "url": relative(shard["url"], origin or path)} for shard in survey.shards
        ],
    }
    write_head(path, head)


class _Survey:
    """The first pass: how long and how wide each column is, and what identifies the data."""

    def __init__(self, scans: Iterable[tuple[str, ShardScan]]) -> None:
        self.lengths: Counter[Column] = Counter()
        self.largest: defaultdict[Column, int] = defaultdict(int)
        self.shapes: dict[tuple[int, ...], int] = {(): 0}
        self.shards: list[dict[str, Any]] = []
        self.joined: set[str] = set()  # fields with a member outside its sample's shard
        self.digest = hashlib.sha256()
        self.data_bytes = 1
        for url, scan, pieces in _pieces(scans, self.shapes):
            self.measure(pieces)
            members = scan.members
            self.joined |= {scan.fields[i] for i in members["field"][members["shard"] != 0]}
            shard = {"url": url, "samples": len(scan.keys), "bytes": scan.size}
            if scan.joined:
                shard["joined"] = True
            if scan.keys:  # joined members have no say here, so they cannot reorder training
                sizes = members["size"][members["shard"] == 0]
                self.data_bytes += int(sizes.sum()) + 512 * len(sizes)
                own = {c: v for c, v in pieces.items() if c[0] == "keys" or c[1] not in self.joined}
                # States name the dataset by this, so it must never cover anything more.
                self.digest.update(_digest(own, "text", "end", "sample", "size", "crc"))
            if scan.compression or (scan.unpacked_size and not scan.size):  # it cannot seek
                content = json.dumps([scan.unpacked_size, scan.keys]).encode() + members.tobytes()
                shard["compression"] = scan.compression
                shard["unpacked_bytes"] = scan.unpacked_size
                shard["digest"] = hashlib.sha256(content).hexdigest()[:32]
            self.shards.append(shard)
        self.measure(self.shape_table())

    def measure(self, pieces: dict[Column, Ints]) -> None:
        for column, values in pieces.items():
            self.lengths[column] += len(values)
            self.largest[column] = max(self.largest[column], int(values.max(initial=0)))

    def shape_table(self) -> dict[Column, Ints]:
        ranks = np.array(list(map(len, self.shapes)))
        width = max(2, ranks.max())
        sides = np.array([(*shape, *[0] * (width - len(shape))) for shape in self.shapes])
        return {("shapes", "rank"): ranks, ("shapes", "sides"): sides.ravel()}

    def dtype(self, column: Column) -> np.dtype[Any] | None:
        """The narrowest type that holds a column, or None if it says nothing and is left out."""
        samples, largest = self.lengths["keys", "end"], self.largest[column]
        match column:
            case ("fields", _, "sample"):
                if self.lengths[column] == samples:
                    return None
                largest = samples  # any sample's number can be looked up in it
            case ("fields", extension, "shard") if extension not in self.joined:
                return None
            case ("fields", _, "shape" | "digest") if not largest:
                return None
        return np.min_scalar_type(largest).newbyteorder("<")


def _pieces(
    scans: Iterable[tuple[str, ShardScan]], shapes: dict[tuple[int, ...], int]
) -> Iterator[tuple[str, ShardScan, dict[Column, Ints]]]:
    """Each shard's piece of every column, in the numbering of the whole manifest."""
    samples = key_bytes = 0
    for number, (url, scan) in enumerate(scans):
        keys = [key.encode(errors="surrogateescape") for key in scan.keys]
        text = np.frombuffer(b"".join(keys), np.uint8)
        pieces: dict[Column, Ints] = {
            ("keys", "text"): text,
            ("keys", "end"): key_bytes + np.cumsum(list(map(len, keys)), dtype=np.int64),
        }
        shape_numbers = np.array([shapes.setdefault(shape, len(shapes)) for shape in scan.shapes])
        for field, extension in enumerate(scan.fields):
            members = scan.members[scan.members["field"] == field]
            columns = {
                "sample": samples + members["sample"].astype(np.int64),
                "shard": number + members["shard"],
                **{name: members[name] for name in ("offset", "size", "crc", "digest")},
                "shape": shape_numbers[members["shape"]],
            }
            pieces |= {("fields", extension, name): values for name, values in columns.items()}
        yield url, scan, pieces
        samples, key_bytes = samples + len(keys), key_bytes + len(text)


def _digest(pieces: dict[Column, Ints], *names: str) -> bytes:
    digest = hashlib.sha256()
    for column in sorted(column for column in pieces if column[-1] in names):
        digest.update(json.dumps(column).encode() + pieces[column].astype("<u8").tobytes())
    return digest.digest()


def _write_tables(
    file: BinaryIO, scans: Iterable[tuple[str, ShardScan]], survey: _Survey
) -> dict[str, Any]:
    """The second pass. Returns the JSON that says where each column is."""
    dtypes = {c: dtype for c in sorted(survey.lengths) if (dtype := survey.dtype(c)) is not None}
    layout: dict[str, Any] = {}
    cursors, end = {}, 0
    for column, dtype in dtypes.items():
        cursors[column] = start = end + -end % 8
        end = start + survey.lengths[column] * dtype.itemsize
        branch = layout
        for name in column[:-1]:
            branch = branch.setdefault(name, {})
        branch[column[-1]] = f"{dtype.name}[{survey.lengths[column]}] at {start}"

    def append(pieces: dict[Column, Ints]) -> None:
        for column in pieces.keys() & dtypes.keys():
            file.seek(cursors[column])
            cursors[column] += file.write(pieces[column].astype(dtypes[column]).tobytes())

    for _, _, pieces in _pieces(scans, survey.shapes):
        append(pieces)
    append(survey.shape_table())
    return layout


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
        scans, records["excluded"], unseen = _subset(scans, key_filter)
        warnings += unseen
    return Merged(scans, notes, records, warnings)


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
