"""Recognises the same sample in two manifests.

A fingerprint is a hash of a sample's key, of its own members' sizes and CRCs, and of a window's
bounds. Every manifest has those, but a small PNG's CRC-32 has only 16 bits that vary, since its
data ends in a CRC-32 of its own. So where both manifests have the members' digests, those must
agree too.
"""

from collections.abc import Callable, Iterator

import numpy as np
from numpy.typing import NDArray

from shardpipe.arrays import CHUNK, Flags, Ints, chunks_of
from shardpipe.codecs.window import WINDOW
from shardpipe.manifest.format import PRECOMPUTED
from shardpipe.manifest.keys import Hashes, hash_keys, hash_mix, key_hashes
from shardpipe.manifest.read import FieldTable, Manifest


def fingerprints(manifest: Manifest) -> Iterator[Hashes]:
    """64 bits for each sample, `CHUNK` at a time. Joined members have no part in them."""
    sums = _sum_members(manifest, size_and_crc)
    chunks = zip(key_hashes(manifest), sums, _sum_bounds(manifest), strict=True)
    return (keys + members + bounds for keys, members, bounds in chunks)


def digests(manifest: Manifest) -> Iterator[Hashes]:
    """The same from the members' digests. It is 0 for a sample that was indexed without them."""
    return _sum_members(manifest, digest_of)


def may_be_same(first: Ints, second: Ints) -> Flags:
    """For the digests of samples whose fingerprints are equal."""
    return np.asarray((first == second) | (first == 0) | (second == 0))


def match_indices(first: Hashes, second: Hashes) -> tuple[Ints, Ints]:
    """The indexes of equal fingerprints, on each side.

    Where one occurs several times, its nth occurrence on one side pairs with its nth on the other.
    """
    if not (len(first) and len(second)):
        return np.zeros(0, np.int64), np.zeros(0, np.int64)
    (ours, our_order), (theirs, their_order) = _sort_with_order(first), _sort_with_order(second)
    pairs = []
    for start in range(0, len(ours), CHUNK):
        some = ours[start : start + CHUNK]
        places = theirs.searchsorted(some) + start + np.arange(len(some)) - ours.searchsorted(some)
        found = (theirs.take(places, mode="clip") == some) & (places < len(theirs))
        pairs.append((our_order[start : start + CHUNK][found], their_order[places[found]]))
    del ours, theirs
    return np.concatenate([own for own, _ in pairs]), np.concatenate([own for _, own in pairs])


def own_extensions(manifest: Manifest) -> list[str]:
    """Those that were not joined. A result of `precompute` has its source's, wherever they lie."""
    if (own := manifest.head.get(PRECOMPUTED, {}).get("own")) is None:
        own = {extension for extension, field in manifest.fields.items() if field.shard is None}
        own -= {WINDOW} if manifest.extras.windows else set()
    return [extension for extension in manifest.fields if extension in own]


def size_and_crc(field: FieldTable, rows: Ints | slice) -> Hashes:
    return np.asarray(field.size[rows].astype(np.uint64) << np.uint64(32) | field.crc[rows])


def digest_of(field: FieldTable, rows: Ints | slice) -> Hashes:
    if field.digest is None:
        return np.zeros(len(field.size[rows]), np.uint64)
    return field.digest[rows].astype(np.uint64)


def hash_bounds(bounds: NDArray[np.float64]) -> Hashes:
    """From [sample, bound]. A bound of 0 adds nothing, and so neither does what is no window."""
    sums = np.zeros(len(bounds), np.uint64)
    for place, own in enumerate(bounds.T):
        sums += hash_mix(own.view(np.uint64), place) * (own != 0)
    return sums


def _sum_members(
    manifest: Manifest, content_of: Callable[[FieldTable, slice], Hashes]
) -> Iterator[Hashes]:
    """A sum, so that no order of fields matters."""
    own = {extension: manifest.fields[extension] for extension in own_extensions(manifest)}
    names = hash_keys(list(own))
    for start in range(0, len(manifest), CHUNK):
        stop = min(start + CHUNK, len(manifest))
        sums, known = np.zeros(stop - start, np.uint64), np.ones(stop - start, np.bool_)
        for name, field in zip(names, own.values(), strict=True):
            rows: slice = slice(start, stop)
            samples: Ints | slice = slice(None)
            if field.sample is not None:
                rows = slice(
                    *field.sample.searchsorted(np.array([start, stop], field.sample.dtype))
                )
                samples = field.sample[rows].astype(np.int64) - start
            sums[samples] += hash_mix(content := content_of(field, rows), name)
            if content_of is digest_of:
                known[samples] &= content != 0
        yield sums * known


def _sum_bounds(manifest: Manifest) -> Iterator[Hashes]:
    windows = manifest.extras.windows
    for samples in chunks_of(len(manifest)):
        none = np.zeros((samples.stop - samples.start, 0))
        yield hash_bounds(windows.bounds[samples] if windows else none)


def _sort_with_order(hashes: Hashes) -> tuple[Hashes, Ints]:
    """What a stable `argsort` would give, several times sooner.

    Each index rides in the low bits of its hash through a plain sort. The few that tie in the other
    bits are then put right.
    """
    low = np.uint64((1 << len(hashes).bit_length()) - 1)
    spans = [slice(start, start + CHUNK) for start in range(0, len(hashes), CHUNK)]
    entries, order = hashes & ~low, np.arange(len(hashes), dtype=np.min_scalar_type(len(hashes)))
    entries |= order
    entries.sort()
    ties = np.zeros(len(hashes), np.bool_)
    for span in spans:
        order[span] = entries[span] & low
        some = entries[span.start : span.stop + 1]
        tied = span.start + np.flatnonzero(some[1:] ^ some[:-1] <= low)
        ties[tied] = ties[tied + 1] = True
        entries[span] = hashes[order[span]]
    rows = np.flatnonzero(ties)
    right = rows[np.lexsort((order[rows], entries[rows]))]
    entries[rows], order[rows] = entries[right], order[right]
    return entries, order
