"""Finds the keys that a `Writer` was given more than once. `write` sees only its own shard's.

Ranks repeat each other's samples more often than their authors know: torch's `DistributedSampler`
evens out the ranks with the first samples again.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardpipe.errors import printable
from shardpipe.manifest.indexing.shard_scan import ShardScan, ShardScans
from shardpipe.manifest.keys import Hashes, hash_keys, hash_mix
from shardpipe.writing.columns import given_columns, with_samples

_Flags = NDArray[np.bool_]


class Distinct(NamedTuple):
    """The shards without the `copies`: samples that an earlier rank has written, alike in all."""

    scans: ShardScans
    copies: int
    warnings: list[str]
    fault: str = ""  # if the copies are too many to be padding


def without_copies(scans: ShardScans, ranks: Sequence[int]) -> Distinct:
    """`ranks` has the rank that wrote each shard, and never falls."""
    if not _has_repeats(np.concatenate([hash_keys(scan.keys) for _, scan in scans()])):
        return Distinct(scans, 0, [])
    hashes = [(hash_keys(scan.keys), _contents(scan)) for _, scan in scans()]
    counts = [len(keys) for keys, _ in hashes]
    keys, contents = map(np.concatenate, zip(*hashes, strict=True))
    is_repeat = _firsts(keys) != np.arange(len(keys))
    writers = np.repeat(ranks, counts)
    is_copy = writers[_firsts(hash_mix(keys, contents))] != writers
    if 2 * (copies := int(is_copy.sum())) >= len(keys):
        return Distinct(scans, copies, [], f"{_some(scans, is_copy)} repeat those of another rank.")
    kept = np.split(~is_copy, np.cumsum(counts)[:-1])

    def remaining() -> Iterator[tuple[str, ShardScan]]:
        for (url, scan), own in zip(scans(), kept, strict=True):
            yield url, with_samples(scan, own)

    warnings = []
    if is_copy.any():
        warnings.append(
            f"{_some(scans, is_copy)} were written by several ranks, as under a DistributedSampler."
            " The manifest has each once, though the tars still hold the copies."
        )
    if (shares_key := is_repeat & ~is_copy).any():
        warnings.append(
            f"{_some(scans, shares_key)} have the key of a sample in another shard. All are kept, "
            "so an epoch gives such a key more than once. Write each sample once, under a key of "
            "its own."
        )
    return Distinct(remaining, copies, warnings)


def _has_repeats(hashes: Hashes) -> bool:
    """Sorts them in place, so that the usual answer takes little memory."""
    hashes.sort()
    return bool((hashes[1:] == hashes[:-1]).any())


def _contents(scan: ShardScan) -> Hashes:
    """A hash of each sample's extensions, bytes and columns."""
    members, sums = scan.members, np.zeros(len(scan.keys), np.uint64)
    extensions = hash_keys(scan.fields)[members["field"]]
    np.add.at(sums, members["sample"], hash_mix(extensions, members["digest"]))
    for name, pairs in given_columns(scan):
        cells = hash_keys([ascii((name, value)) for _, value in pairs])
        sums[[sample for sample, _ in pairs]] += cells
    return sums


def _firsts(hashes: Hashes) -> NDArray[np.intp]:
    """For each, the place of the first that is equal."""
    _, firsts, inverse = np.unique(hashes, return_index=True, return_inverse=True)
    return firsts[inverse]


def _some(scans: ShardScans, chosen: _Flags) -> str:
    place = int(chosen.argmax())
    for _, scan in scans():
        if place < len(scan.keys):
            break
        place -= len(scan.keys)
    return printable(f'{int(chosen.sum()):,} sample(s), such as "{scan.keys[place]}",')
