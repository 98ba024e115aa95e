"""Finds shards that hold the same samples, and would give them twice an epoch or in halves.

There are two kinds: a copy of a shard, and parallel tars, which have the same keys with other
extensions and are meant to be joined.
"""

import hashlib
import json
from collections import Counter
from itertools import permutations
from typing import NamedTuple

import numpy as np

from shardpipe.codecs.table import kind_of
from shardpipe.errors import abridge, printable
from shardpipe.manifest.indexing.shard_scan import ShardScan, ShardScans

_MAX_LAYOUTS = 8  # that are compared with each other


_Extensions = frozenset[str]  # a shard's layout: those that most of its samples have


def find_overlap(scans: ShardScans) -> str | None:
    """What is wrong and how to mend it, if some shards hold the same samples."""
    names: dict[bytes, str] = {}
    copies: list[str] = []
    firsts: dict[_Extensions, _FirstShard] = {}
    for url, scan in scans():
        if not scan.keys:
            continue
        if (original := names.setdefault(_digest(scan), url)) != url:
            copies.append(f"{url} repeats {original}")
        if (layout := _layout(scan)) not in firsts and len(firsts) < _MAX_LAYOUTS:
            firsts[layout] = _FirstShard(url, frozenset(scan.keys))
    return describe_copies(copies) if copies else _find_parallel(scans, firsts)


def describe_copies(copies: list[str]) -> str:
    return (
        f"{len(copies):,} shard(s) are links to another or copies of it, so their samples would "
        f"come more than once an epoch: {abridge(copies, 3)}. Name each shard once."
    )


class _FirstShard(NamedTuple):
    """The first shard with some layout."""

    url: str
    keys: frozenset[str]


def _digest(scan: ShardScan) -> bytes:
    """Of the samples alone, so that a copy is known though compressed or in another order."""
    contents = np.zeros(len(scan.keys), np.uint64)
    np.add.at(contents, scan.members["sample"], scan.members["digest"])
    keys = (key.removeprefix("./") for key in scan.keys)
    samples = sorted(zip(keys, contents.tolist(), strict=True))
    return hashlib.sha256(json.dumps([samples, sorted(scan.fields)]).encode()).digest()


def _layout(scan: ShardScan) -> _Extensions:
    counts = np.bincount(scan.members["field"], minlength=len(scan.fields))
    return frozenset(scan.fields[i] for i in np.flatnonzero(2 * counts > len(scan.keys)))


def _find_parallel(scans: ShardScans, firsts: dict[_Extensions, _FirstShard]) -> str | None:
    pairs = [(one, other) for one, other in permutations(firsts, 2) if one - other and other - one]
    if not pairs:
        return None
    shared: Counter[tuple[_Extensions, _Extensions]] = (
        Counter()
    )  # keys of a first shard, met in a layout
    partners: dict[tuple[_Extensions, _Extensions], str] = {}
    for url, scan in scans():
        layout = _layout(scan)
        for one, first in firsts.items():
            if url != first.url and (count := len(first.keys.intersection(scan.keys))):
                shared[one, layout] += count
                partners.setdefault((one, layout), url)
    for one, other in pairs:
        # JPEGs here and PNGs there, under keys that start again in each shard, are not parallel.
        restarts = shared[one, one] or shared[other, other]
        alike = set(map(kind_of, one)) == set(map(kind_of, other))
        if 2 * shared[one, other] > len(firsts[one].keys) and not (restarts and alike):
            message = (
                f"{firsts[one].url} ({abridge(sorted(one))}) and {partners[one, other]} "
                f"({abridge(sorted(other))}) have the same keys with other extensions, and would "
                "be separate samples. If they are parts of the same samples, index one "
                "set of tars and add the other with --join NAME=URL (join={name: urls})."
            )
            return printable(message)
    return None
