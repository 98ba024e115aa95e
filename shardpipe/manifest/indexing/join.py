"""Adds the members of parallel tars to samples, by key."""

import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardpipe.arrays import Flags, Ints, ranges
from shardpipe.errors import ShardpipeError, abridge
from shardpipe.manifest.indexing.shard_scan import ShardScan, ShardScans
from shardpipe.manifest.keys import Keyed, KeyIndex, KeyList
from shardpipe.storage.address import Locations, safe_repr
from shardpipe.storage.locations.expand import expand

EXAMPLES = 10  # of unmatched keys, kept in the manifest


def parse_joins(join: Mapping[str, Locations]) -> dict[str, list[str]]:
    """Read the `join` argument."""
    if not isinstance(join, Mapping):
        raise ShardpipeError(
            f'join maps names to tars, as {{"captions": urls}}, not {safe_repr(join)}.'
        )
    for name in join:
        if not isinstance(name, str) or not re.fullmatch(r"[a-z0-9_-]+", name):
            raise ShardpipeError(
                f"A joined column is named in lower-case letters, digits, _ and -, not {name!r}."
            )
    return {name: expand(join[name], any_split=True) for name in sorted(join)}


def join_tars(
    main: ShardScans, name: str, parallel: ShardScans, wanted: Callable[[KeyIndex], Flags]
) -> tuple[ShardScans, dict[str, Any]]:
    """`main` with the parallel tars' members as `name`.extension, and what did not match.

    The parallel shards follow all others, and hold no sample of their own. Only `wanted` keys
    count as unmatched, since a subset leaves out the others.
    """
    join = _TarJoin(main, name, parallel)

    def scans() -> Iterator[tuple[str, ShardScan]]:
        for number, (url, scan) in enumerate(main()):
            yield url, join.add_members(scan, number)
        for url, scan in parallel():
            yield url, replace(scan, keys=[], fields=[], shapes=[], joined=True)

    return scans, join.report(wanted)


def describe_unmatched(name: str, record: dict[str, Any]) -> list[str]:
    """A join's warnings."""
    return [
        f'Joining "{name}": {note["count"]:,} {what}, such as {abridge(note["first"])}.'
        for what, note in record.items()
        if note["count"]
    ]


def count_keys(samples: Keyed, flags: Flags) -> dict[str, Any]:
    found = np.flatnonzero(flags)
    return {"count": len(found), "first": samples.keys(found[:EXAMPLES])}


class _TarJoin:
    """All members of the parallel tars, and which of their samples each main sample has."""

    def __init__(self, main: ShardScans, name: str, parallel: ShardScans) -> None:
        self._name = name
        self._fields: dict[str, int] = {}
        self._shapes: dict[tuple[int, ...], int] = {}
        taken = [scan.fields for _, scan in main()]
        members, samples = [], 0
        for number, (_, scan) in enumerate(parallel(), len(taken)):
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

        self._ours, self._theirs = (KeyList(s.keys for _, s in side()) for side in (main, parallel))
        self._indexes = KeyIndex(self._ours), KeyIndex(self._theirs)
        # Where keys start again in every shard, only the shard's number says which sample
        # a member is for.
        repeated = self._indexes[0].repeated or self._indexes[1].repeated
        own_shards = sum(not scan.joined for _, scan in main())
        if repeated and own_shards != len(members):
            raise ShardpipeError(
                f'Cannot join "{name}": the key {repeated!r} is in several shards, so shards must '
                f"pair up, but there are {own_shards:,} of samples and {len(members):,} to join."
            )
        self._partners = np.full(len(self._ours), -1)  # [main sample]: its parallel sample
        for number, (_, scan) in enumerate(parallel()):
            within = range(*self._ours.starts[number : number + 2]) if repeated else None
            partners, owners = self._indexes[0].find(scan.keys, within)
            self._give(owners, partners + self._theirs.starts[number])

    def _give(self, owners: Ints, partners: Ints) -> None:
        before = self._partners[owners]
        self._partners[owners] = partners
        rivals = np.where(before >= 0, before, self._partners[owners])
        if len(clash := np.flatnonzero(rivals != partners)[:1]):
            both = abridge(self._theirs.keys(np.append(rivals[clash], partners[clash])))
            raise ShardpipeError(f'Cannot join "{self._name}": {both} name one sample. Keep one.')

    def add_members(self, scan: ShardScan, number: int) -> ShardScan:
        if not scan.keys:
            return scan
        found = self._partners[slice(*self._ours.starts[number : number + 2])]
        owners = np.flatnonzero(found >= 0)
        starts = self._starts[found[owners]]
        counts = self._starts[found[owners] + 1] - starts
        rows = self._members[ranges(starts, counts)]
        fields, rows["field"] = _renumber(rows["field"], len(scan.fields))
        shapes, rows["shape"] = _renumber(rows["shape"], len(scan.shapes))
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

    def report(self, wanted: Callable[[KeyIndex], Flags]) -> dict[str, Any]:
        ours, theirs = self._indexes
        used = np.zeros(len(theirs), np.bool_)
        used[self._partners[self._partners >= 0]] = True
        if not used.any():
            raise ShardpipeError(
                f'Cannot join "{self._name}": no key matches. The samples have keys such as '
                f'"{ours.example}", and the column has "{theirs.example}".'
            )
        return {
            "samples without it": count_keys(self._ours, (self._partners < 0) & wanted(ours)),
            "keys without a sample": count_keys(self._theirs, ~used & wanted(theirs)),
        }


def _renumber(numbers: NDArray[Any], first: int) -> tuple[list[int], NDArray[np.int64]]:
    """The numbers that occur, and each replaced by its rank among them, counted from `first`."""
    used, ranks = np.unique(numbers, return_inverse=True)
    return used.tolist(), first + ranks
