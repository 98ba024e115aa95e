"""Finds samples by their keys in bulk, through a hash that NumPy works out for many at once.

The hash decides the sides of `Dataset.split`, so it never changes.
"""

from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from shardpipe.manifest.read import Ints, Manifest

CHUNK = 1 << 17  # keys at a time

Hashes = NDArray[np.uint64]

_MASKS = np.array([(1 << 8 * count) - 1 for count in range(9)], np.uint64)
_ROUNDS = np.array([(32, 0xD6E8FEB86659FD93), (29, 0xCF1BBCDCB7A56463)], np.uint64)


def mixed(hashes: Hashes, words: Ints | int) -> Hashes:
    """The hashes with one more number taken into each."""
    x: Hashes = hashes ^ np.asarray(words).astype(np.uint64)
    for shift, factor in _ROUNDS:
        x ^= x >> shift
        x *= factor
    x ^= x >> np.uint64(32)
    return x


def hashes_of(keys: Sequence[str]) -> Hashes:
    encoded = [key.encode(errors="surrogateescape") for key in keys]
    ends = np.cumsum(list(map(len, encoded)), dtype=np.int64)
    return _hashed(np.frombuffer(b"".join(encoded), np.uint8), ends)


def key_hashes(manifest: Manifest) -> Iterator[Hashes]:
    """Those of all samples, `CHUNK` at a time."""
    for start in range(0, len(manifest), CHUNK):
        yield _hashed(*manifest.key_bytes(start, start + CHUNK))


class KeyIndex:
    """The samples of a manifest by key, in eight bytes a sample."""

    def __init__(self, manifest: Manifest) -> None:
        self._manifest = manifest
        # The low bits of each hash make way for the sample's number, so one sort orders both.
        self._low = np.uint64((1 << len(manifest).bit_length()) - 1)
        self._entries = np.empty(len(manifest), np.uint64)
        for start, hashes in zip(range(0, len(manifest), CHUNK), key_hashes(manifest), strict=True):
            numbers = np.arange(start, start + len(hashes), dtype=np.uint64)
            self._entries[start : start + CHUNK] = hashes & ~self._low | numbers
        self._entries.sort()

    def find(self, keys: Sequence[str]) -> tuple[Ints, Ints]:
        """Every match, as an index into `keys` and a sample with that key."""
        hashes = hashes_of(keys)
        firsts = self._entries.searchsorted(hashes & ~self._low)
        counts = self._entries.searchsorted(hashes | self._low, "right") - firsts
        indexes = np.repeat(np.arange(len(keys)), counts)
        places = np.arange(len(indexes)) + np.repeat(firsts - counts.cumsum() + counts, counts)
        samples = (self._entries[places] & self._low).astype(np.int64)
        pairs = zip(indexes.tolist(), self._manifest.keys(samples), strict=True)
        same = np.array([keys[index] == key for index, key in pairs], np.bool_)
        return indexes[same], samples[same]


def listed(manifest: Manifest, keys: set[str]) -> tuple[Ints, set[str]]:
    """The samples that have one of some keys, and the keys that no sample has."""
    wanted, unseen = np.sort(hashes_of(list(keys))), set(keys)
    found = [np.zeros(0, np.int64)]
    for start, hashes in zip(range(0, len(manifest), CHUNK), key_hashes(manifest), strict=True):
        samples = start + np.flatnonzero(among(hashes, wanted))
        names = manifest.keys(samples)
        found.append(samples[np.array([name in keys for name in names], np.bool_)])
        unseen.difference_update(names)
    return np.concatenate(found), unseen


def among(hashes: Hashes, wanted: Hashes) -> NDArray[np.bool_]:
    """Whether each hash is one of `wanted`, which are sorted."""
    if not len(wanted):
        return np.zeros(len(hashes), np.bool_)
    found: NDArray[np.bool_] = wanted.take(wanted.searchsorted(hashes), mode="clip") == hashes
    return found


def _hashed(text: NDArray[np.uint8], ends: Ints) -> Hashes:
    """Of keys that lie end to end, eight bytes at a time."""
    lengths = np.diff(ends, prepend=0)
    padded = np.concatenate([text, np.zeros(8, np.uint8)])
    words: Hashes = np.ndarray(len(text) + 1, "<u8", padded, strides=(1,))  # one at every byte
    hashes, starts = mixed(np.zeros(len(ends), np.uint64), lengths), ends - lengths
    for done in range(0, int(lengths.max(initial=0)), 8):
        rows = slice(None) if lengths.min() > done else np.flatnonzero(lengths > done)
        masks = _MASKS[np.minimum(lengths[rows] - done, 8)]
        hashes[rows] = mixed(hashes[rows], words[starts[rows] + done] & masks)
    return hashes
