"""Samples that have the same image, and so must stay on one side of any split."""

import hashlib
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import islice
from operator import itemgetter
from pathlib import Path

import numpy as np

from shardpipe.arrays import chunks_of, join_chunks
from shardpipe.dataset.split import SAME_IMAGE
from shardpipe.manifest.columns import Cells
from shardpipe.manifest.keys import hash_keys
from shardpipe.packing.collection import Collection
from shardpipe.packing.files import stamp_of
from shardpipe.packing.spool import HELD, Lookup, Spool, sort


def find_first_copies(root: Path, names: Sequence[str]) -> Iterator[str]:
    """For each file, the first name that has the same bytes. Only files of one size are read."""
    sizes = Spool(str(stamp_of(f"{root}/{name}")[0]) for name in names)
    shared = Lookup.of(sizes).repeated()

    def mark(name: str, size: str) -> str:
        if size in shared and (path := root / name).is_file():
            with suppress(OSError):  # it is the sample's fault, once that is read
                return hashlib.sha256(path.read_bytes()).hexdigest()
        return f"only {name}"

    return find_firsts(names, Spool(map(mark, names, sizes)))


def find_firsts(names: Sequence[str], marks: Sequence[str]) -> Iterator[str]:
    """For each name, the first in the alphabet that has the same mark."""
    shared = Lookup.of(marks).repeated()
    copies = (pair for pair in zip(marks, names, strict=True) if pair[0] in shared)
    firsts = Lookup(sort(copies, itemgetter(1)))
    return (firsts.first(mark) or name for mark, name in zip(marks, names, strict=True))


def remember_copies(collection: Collection) -> None:
    """For when the images are left out, so that the shards will not show who shares one."""
    if SAME_IMAGE in collection.columns:
        return
    originals = Spool(collection.find_originals())
    if shared := Lookup.of(originals).repeated():
        firsts, count = find_firsts(collection.keys, originals), collection.count
        chunks = (hash_keys(list(islice(firsts, HELD))) for _ in chunks_of(count, HELD))
        present = np.fromiter((name in shared for name in originals), np.bool_)
        hashes = join_chunks(chunks, count, np.uint64)
        collection.columns[SAME_IMAGE] = Cells("number", hashes, present)
