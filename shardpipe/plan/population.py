"""The samples as a plan sees them."""

from dataclasses import dataclass

import numpy as np

from shardpipe.plan.buckets import Buckets, fixed_ratios, nearest
from shardpipe.plan.draws import Ints

CHUNK = 1 << 17  # samples at a time in a pass over all of them, so that temporaries stay in cache


@dataclass(frozen=True)
class Population:
    """Samples are numbered in stored order, and each has one of a few distinct shapes.

    Every rule is worked out per shape. The only array as long as the dataset is `shape_of`, which
    can be the manifest's own memory-mapped column.
    """

    shape_of: Ints  # [sample]
    counts: Ints  # [shape]: how many samples have it
    nearest: Ints  # [shape]: its bucket before any border moves
    ratios: Ints | None  # [shape]; None where samples cannot change bucket
    bucket_count: int

    @classmethod
    def resized(cls, shape_of: Ints, sizes: Ints, buckets: Buckets) -> "Population":
        """Pictures to be fitted to `buckets`. `sizes` is the (height, width) of each shape."""
        counts = tally(shape_of, len(sizes))
        return cls(shape_of, counts, nearest(buckets, sizes), fixed_ratios(sizes), len(buckets))

    @classmethod
    def stored(cls, shape_of: Ints, shape_count: int) -> "Population":
        """One bucket for each shape that occurs."""
        counts = tally(shape_of, shape_count)
        buckets = np.maximum(np.cumsum(counts > 0) - 1, 0)
        return cls(shape_of, counts, buckets, None, int(np.count_nonzero(counts)))

    @classmethod
    def ungrouped(cls, length: int) -> "Population":
        """One bucket for all."""
        zero = np.zeros(1, np.uint8)
        return cls(np.broadcast_to(zero, length), np.array([length]), zero, None, 1)

    def __len__(self) -> int:
        return len(self.shape_of)

    def bucket_sizes(self) -> Ints:
        """How many samples are nearest to each bucket."""
        sizes = np.zeros(self.bucket_count, np.int64)
        np.add.at(sizes, self.nearest, self.counts)
        return sizes


def tally(values: Ints, length: int) -> Ints:
    """`np.bincount`, without the 8-byte copy of its whole input."""
    counts = np.zeros(length, np.int64)
    step = max(CHUNK, length)
    for start in range(0, len(values), step):
        counts += np.bincount(values[start : start + step].astype(np.intp), minlength=length)
    return counts
