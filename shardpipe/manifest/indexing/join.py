"""Adds the members of parallel tars to samples, by key."""

import hashlib
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from itertools import compress, islice
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardpipe.errors import ShardpipeError, abridge
from shardpipe.manifest.indexing.shard_scan import ShardScan, ShardScans
from shardpipe.storage.locations.expand import Locations, expand, shown

EXAMPLES = 10  # of unmatched keys, kept in the manifest


def expand_columns(join: Mapping[str, Locations]) -> dict[str, list[str]]:
    """Read the `join` argument."""
    if not isinstance(join, Mapping):
        raise ShardpipeError(
            f'join maps names to tars, as {{"captions": urls}}, not {shown(join)}.'
        )
    for name in join:
        if not isinstance(name, str) or not re.fullmatch(r"[a-z0-9_-]+", name):
            raise ShardpipeError(
                f"A joined column is named in lower-case letters, digits, _ and -, not {name!r}."
            )
    return {name: expand(join[name]) for name in sorted(join)}


def joined(
    main: ShardScans, name: str, column: ShardScans, wanted: Callable[[str], bool]
) -> tuple[ShardScans, dict[str, Any]]:
    """`main` with the column's members as `name`.extension, and a record of what did not match.

    The column's shards follow all others, and hold no sample of their own. The record is of the
    `wanted` keys only, since a subset leaves out the others.
    """
    table = _Table(main, name, column)

    def scans() -> Iterator[tuple[str, ShardScan]]:
        for number, (url, scan) in enumerate(main()):
            yield url, table.added_to(scan, number)
        for url, scan in column():
            yield url, replace(scan, keys=[], fields=[], shapes=[], joined=True)

    return scans, table.report(main, column, wanted)


def unmatched(name: str, record: dict[str, Any]) -> list[str]:
    """A join's warnings."""
    return [
        f'Joining "{name}": {note["count"]:,} {what}, such as {abridge(note["first"])}.'
        for what, note in record.items()
        if note["count"]
    ]


class _Table:
    """All members of a column, found by a digest of their key."""

    def __init__(self, main: ShardScans, name: str, column: ShardScans) -> None:
        self._name = name
        self._fields: dict[str, int] = {}
        self._shapes: dict[tuple[int, ...], int] = {}
        taken = [scan.fields for _, scan in main()]
        members, samples = [], 0
        for number, (_, scan) in enumerate(column(), len(taken)):
            fields = [
                self._fields.setdefault(f"{name}.{e}", len(self._fields)) for e in scan.fields
            ]
            shapes = [self._shapes.setdefault(shape, len(self._shapes)) for shape in scan.shapes]
            rows = scan.members.copy()
            rows["field"] = np.array(fields, np.int64)[rows["field"]]
            rows["shape"] = np.array(shapes, np.int64)[rows["shape"]]
            rows["sample"] += samples
            rows["shard"] = number
            members.append(rows)
            samples += len(scan.keys)
        if not samples or not any(taken):
            raise ShardpipeError(f'Cannot join "{name}": one of the two sides holds no sample.')
        self._members = np.concatenate(members)
        self._starts = np.searchsorted(self._members["sample"], np.arange(samples + 1))
        if clash := self._fields.keys() & {extension for fields in taken for extension in fields}:
            raise ShardpipeError(
                f"The samples have {abridge(sorted(clash))}: join as another name."
            )

        # Where keys start again in every shard, only the shard's number says which sample
        # a member is for.
        self._by_shard = False
        repeated = self._repeated_key(main) or self._repeated_key(column)
        self._by_shard = repeated is not None
        own_shards = sum(not scan.joined for _, scan in main())
        if self._by_shard and own_shards != len(members):
            raise ShardpipeError(
                f'Cannot join "{name}": the key {repeated!r} is in several shards, so shards must '
                f"pair up, but there are {own_shards:,} of samples and {len(members):,} to join."
            )
        digests = self._all_digests(column)
        self._order = np.argsort(digests)
        self._sorted = digests[self._order]

    def added_to(self, scan: ShardScan, number: int) -> ShardScan:
        if not scan.keys:
            return scan
        found = self._find(scan, number)
        owners = np.flatnonzero(found >= 0)
        starts = self._starts[found[owners]]
        counts = self._starts[found[owners] + 1] - starts
        shifts = np.repeat(starts - (np.cumsum(counts) - counts), counts)
        rows = self._members[np.arange(len(shifts)) + shifts]
        fields, rows["field"] = _renumbered(rows["field"], len(scan.fields))
        shapes, rows["shape"] = _renumbered(rows["shape"], len(scan.shapes))
        rows["sample"] = np.repeat(owners, counts)
        rows["shard"] -= number
        members = np.concatenate([scan.members, rows])
        names, sizes = list(self._fields), list(self._shapes)
        return replace(
            scan,
            fields=[*scan.fields, *(names[i] for i in fields)],
            shapes=[*scan.shapes, *(sizes[i] for i in shapes)],
            members=members[np.argsort(members["sample"], kind="stable")],
        )

    def report(
        self, main: ShardScans, column: ShardScans, wanted: Callable[[str], bool]
    ) -> dict[str, Any]:
        used = np.zeros(len(self._order), np.bool_)

        def lacking() -> Iterator[str]:
            for number, (_, scan) in enumerate(main()):
                found = self._find(scan, number)
                used[found[found >= 0]] = True
                yield from (scan.keys[i] for i in np.flatnonzero(found < 0))

        record = {"samples without it": _counted(filter(wanted, lacking()))}
        if not used.any():
            ours, theirs = (abridge(list(islice(_keys(side), 3))) for side in (main, column))
            raise ShardpipeError(
                f'Cannot join "{self._name}": no key matches. The samples have keys such as '
                f"{ours}, and the column has {theirs}."
            )
        strays = compress(_keys(column), ~used)
        return record | {"keys without a sample": _counted(filter(wanted, strays))}

    def _find(self, scan: ShardScan, number: int) -> NDArray[np.int64]:
        """For each sample, its number in the column, or -1."""
        digests = self._digests(scan, number)
        nearest = np.searchsorted(self._sorted, digests).clip(max=len(self._sorted) - 1)
        return np.where(self._sorted[nearest] == digests, self._order[nearest], -1)

    def _digests(self, scan: ShardScan, number: int) -> NDArray[np.bytes_]:
        salt = str(number).encode() if self._by_shard else b""
        keys = (key.encode(errors="surrogateescape") for key in scan.keys)
        digests = (hashlib.blake2b(key, digest_size=16, salt=salt).digest() for key in keys)
        return np.frombuffer(b"".join(digests), "S16")

    def _all_digests(self, scans: ShardScans) -> NDArray[np.bytes_]:
        return np.concatenate([self._digests(scan, n) for n, (_, scan) in enumerate(scans())])

    def _repeated_key(self, scans: ShardScans) -> str | None:
        _, firsts, counts = np.unique(self._all_digests(scans), True, return_counts=True)
        keys = _keys(scans)
        return next(islice(keys, firsts[counts > 1].min(), None)) if counts.max() > 1 else None


def _keys(scans: ShardScans) -> Iterator[str]:
    return (key for _, scan in scans() for key in scan.keys)


def _counted(keys: Iterator[str]) -> dict[str, Any]:
    first = list(islice(keys, EXAMPLES))
    return {"count": len(first) + sum(1 for _ in keys), "first": first}


def _renumbered(numbers: NDArray[Any], first: int) -> tuple[list[int], NDArray[np.int64]]:
    """The numbers that occur, and each replaced by its rank among them, counted from `first`."""
    used, ranks = np.unique(numbers, return_inverse=True)
    return used.tolist(), first + ranks
