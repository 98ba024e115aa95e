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
    places = theirs.searchsorted(ours)
    twins = np.flatnonzero(ours[1:] == ours[:-1]) + 1
    places[twins] += twins - ours.searchsorted(ours[twins])
    found = (theirs.take(places, mode="clip") == ours) & (places < len(theirs))
    return our_order[found], their_order[places[found]]


def _sorted(hashes: Hashes) -> tuple[Hashes, Ints]:
    """As a stable sort would, which takes three times as long."""
    order = np.argsort(hashes)
    hashes = hashes[order]
    same = hashes[1:] == hashes[:-1]
    twins = np.flatnonzero(np.append(same, False) | np.append(False, same))
    order[twins] = order[twins][np.lexsort((order[twins], hashes[twins]))]
    return hashes, order.astype(np.min_scalar_type(len(order)))
