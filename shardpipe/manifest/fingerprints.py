"""Tells the same sample in two manifests: by its key, and its own members' sizes and CRCs."""

from collections.abc import Iterator

import numpy as np

from shardpipe.manifest.keys import CHUNK, Hashes, hashes_of, key_hashes, mixed
from shardpipe.manifest.precomputed import ENTRY as PRECOMPUTED
from shardpipe.manifest.read import Ints, Manifest


def own_extensions(manifest: Manifest) -> list[str]:
    """Those that were not joined. A result of `precompute` has its source's, wherever they lie."""
    if (own := manifest.head.get(PRECOMPUTED, {}).get("own")) is not None:
        return [extension for extension in manifest.fields if extension in own]
    return [extension for extension, field in manifest.fields.items() if field.shard is None]


def fingerprints(manifest: Manifest) -> Iterator[Hashes]:
    """64 bits for each sample, `CHUNK` at a time. Joined members have no part in them."""
    own = {extension: manifest.fields[extension] for extension in own_extensions(manifest)}
    names = hashes_of(list(own))
    for start, hashes in zip(range(0, len(manifest), CHUNK), key_hashes(manifest), strict=True):
        stop = start + len(hashes)
        for name, field in zip(names, own.values(), strict=True):
            rows: slice = slice(start, stop)
            samples: Ints | slice = slice(None)
            if field.sample is not None:
                rows = slice(
                    *field.sample.searchsorted(np.array([start, stop], field.sample.dtype))
                )
                samples = field.sample[rows].astype(np.int64) - start
            content = field.size[rows].astype(np.uint64) << np.uint64(32)
            content |= field.crc[rows]
            hashes[samples] += mixed(content, name)  # a sum, so that no order of fields matters
        yield hashes


def paired(first: Hashes, second: Hashes) -> tuple[Ints, Ints]:
    """The indexes of equal fingerprints. Of twins, the nth on one side pairs with the nth."""
    if not (len(first) and len(second)):
        return np.zeros(0, np.int64), np.zeros(0, np.int64)
    (ours, our_order), (theirs, their_order) = _sorted(first), _sorted(second)
    pairs = []
    for start in range(0, len(ours), CHUNK):
        some = ours[start : start + CHUNK]
        places = theirs.searchsorted(some) + start + np.arange(len(some)) - ours.searchsorted(some)
        found = (theirs.take(places, mode="clip") == some) & (places < len(theirs))
        pairs.append((our_order[start : start + CHUNK][found], their_order[places[found]]))
    del ours, theirs
    return np.concatenate([own for own, _ in pairs]), np.concatenate([own for _, own in pairs])


def _sorted(hashes: Hashes) -> tuple[Hashes, Ints]:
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
