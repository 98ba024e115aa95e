"""Where each sample goes: its split, its place in the shuffle, and its shard.

All of it follows from the samples and the flags, so every rank works out the same. The orders are
hashes of names, so that new files leave the old ones where they were.
"""

from bisect import bisect_right
from dataclasses import dataclass

import numpy as np

from shardpipe.arrays import Flags, Ints, narrowest
from shardpipe.errors import ShardpipeError
from shardpipe.packing.collection import Collection, SourceOptions
from shardpipe.plan.buckets import Buckets
from shardpipe.plan.draws import derive
from shardpipe.storage.tar_writer import finished_size

Splits = dict[str, Ints]  # the samples of "train" and perhaps "val", in the order to store


@dataclass(frozen=True, kw_only=True)
class PackSettings:
    """All the flags on which the output depends."""

    reading: SourceOptions
    shard_size: int
    shuffle: bool
    seed: int
    val: int | float  # a count of images, or a share of them
    skip_bad: bool
    buckets: Buckets | None
    quality: int
    copied: tuple[str, ...]

    def shuffle_lot(self, key: str) -> int:
        """Training samples are stored in the order of these, and else as they came."""
        return derive("shuffle", self.seed, key) if self.shuffle else 0

    def val_lot(self, name: str) -> int:
        """The images with the lowest are set aside."""
        return derive("val", self.seed, name) if self.val else 0


def split_listed(collection: Collection, settings: PackSettings) -> Splits:
    """For `collection.keys`, before any is read."""
    lots = np.fromiter(map(settings.shuffle_lot, collection.keys), np.uint64, collection.count)
    originals = collection.find_originals() if settings.val else ()
    val_lots = np.fromiter(map(settings.val_lot, originals), np.uint64)
    return split_by_lots(lots, val_lots, collection, settings)


def split_by_lots(
    shuffle_lots: Ints, val_lots: Ints, collection: Collection, settings: PackSettings
) -> Splits:
    """Samples that have the same image must have the same of `val_lots`."""
    held: Flags = np.zeros(len(shuffle_lots), np.bool_)
    if settings.val and len(held):
        images = np.unique(val_lots)
        count = settings.val if settings.val >= 1 else max(1, round(settings.val * len(images)))
        if count >= len(images):
            raise ShardpipeError(
                f"--val asks for {count:,} of {len(images):,} {collection.noun.one}(s), which "
                "leaves no others."
            )
        held = val_lots < images[int(count)]
    order: Ints = np.argsort(shuffle_lots, kind="stable").astype(narrowest(len(held)))
    train: Splits = {"train": order[~held[order]]}
    return train | {"val": np.flatnonzero(held)} if held.any() else train


def cut(samples: Ints, sizes: Ints, limit: int) -> list[Ints]:
    """Into tars of up to `limit` bytes. Only a sample that is larger makes one that is.

    `sizes` has the bytes that each sample takes in a tar, by its number.
    """
    ends, bounds = sizes[samples], [0]
    ends.cumsum(out=ends)
    while (first := bounds[-1]) < len(samples):
        before = int(ends[first - 1]) if first else 0
        bounds.append(
            bisect_right(ends, limit, first + 1, key=lambda end: finished_size(int(end) - before))
        )
    return np.split(samples, bounds[1:-1]) if len(samples) else []
