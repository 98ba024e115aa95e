"""Moves the borders between buckets until each holds whole global batches.

Line all pictures up by aspect ratio: a bucket is a stretch of that line. Rounding each border to a
multiple of the global batch moves only the pictures closest to it, and absorbs remainders and tiny
buckets alike. One bucket keeps the dataset's own remainder, to be topped up with fillers.
"""

import math
from collections.abc import Iterable, Iterator

import numpy as np

from shardpipe.plan.buckets import RATIO_BITS, Buckets
from shardpipe.plan.draws import Ints, derive
from shardpipe.plan.population import Population


class Borders:
    """The size of each bucket, the same in every epoch, and the rule that fills it."""

    def __init__(self, population: Population, global_batch_size: int) -> None:
        self.sizes = population.bucket_sizes()
        self._nearest_ends = np.cumsum(self.sizes)
        # A ratio is split when a border runs through the pictures that share it.
        self._splits: list[tuple[int, int]] = []  # (start on the line, pictures)
        labels = population.nearest
        if population.ratios is not None:
            self.sizes = _whole_batches(self.sizes, global_batch_size)
            self._ratios, ratio_of = np.unique(population.ratios, return_inverse=True)
            counts = np.zeros(len(self._ratios), np.int64)
            np.add.at(counts, ratio_of, population.counts)
            self._starts = np.cumsum(counts) - counts
            first = self._bucket_at(self._starts)
            split = np.flatnonzero(first < self._bucket_at(self._starts + counts - 1))
            self._splits = [(int(self._starts[i]), int(counts[i])) for i in split]
            first[split] = len(self.sizes) + np.arange(len(split))
            labels = first[ratio_of]
        self.dtype = np.min_scalar_type(len(self.sizes) + len(self._splits))
        self._labels = labels.astype(self.dtype)  # [shape]: a bucket or, past those, a split

    def assign(self, chunks: Iterable[Ints], key: int) -> Iterator[Ints]:
        """The bucket of every sample, given their shapes in the epoch's order, chunk by chunk.

        The pictures of a split ratio take their places on the line in golden-ratio strides, which
        spreads those that cross the border evenly through the epoch.
        """
        strides = [_golden_stride(count) for _, count in self._splits]
        turns = [derive(key, "split", i) % count for i, (_, count) in enumerate(self._splits)]
        for shapes in chunks:
            labels = self._labels.take(shapes)
            for i, (start, count) in enumerate(self._splits):
                at = np.flatnonzero(labels == len(self.sizes) + i)
                places = (turns[i] + np.arange(len(at)) * strides[i]) % count
                labels[at] = self._bucket_at(start + places)
                turns[i] = (turns[i] + len(at) * strides[i]) % count
            yield labels

    def badly_cropped(self, buckets: Buckets) -> int:
        """How many pictures were moved to a bucket where they lose over a quarter of their area."""
        cuts = np.unique(np.concatenate([self._starts, np.cumsum(self.sizes)]))
        starts, counts = cuts[:-1], np.diff(cuts)
        bucket = self._bucket_at(starts)
        moved = bucket != np.searchsorted(self._nearest_ends, starts, "right")
        ratio = self._ratios[np.searchsorted(self._starts, starts, "right") - 1] / 2**RATIO_BITS
        target = np.array([width / height for height, width in buckets.sizes])[bucket]
        kept = np.minimum(ratio, target) / np.maximum(ratio, target)
        return int(counts[moved & (kept < 0.75)].sum())

    def _bucket_at(self, places: Ints) -> Ints:
        return np.searchsorted(np.cumsum(self.sizes), places, "right")


def _whole_batches(sizes: Ints, batch: int) -> Ints:
    """Round the borders, with the fillers in the bucket where they save the most moves."""
    ends = np.cumsum(sizes)
    fillers = -int(ends[-1]) % batch
    shift = fillers * np.triu(np.ones((len(sizes), len(sizes)), np.int64))  # [host, border]
    rounded = (ends + shift + batch // 2) // batch * batch - shift
    options = np.diff(rounded, prepend=0)
    moves = np.abs(rounded - ends).sum(axis=1)
    # A host that rounds to no batch at all has no place for the fillers. Some host always has.
    moves[options.min(axis=1) < 0] = np.iinfo(np.int64).max
    best: Ints = options[np.argmin(moves)]
    return best


def _golden_stride(count: int) -> int:
    stride = count * 618_034 // 1_000_000
    while math.gcd(stride, count) != 1:
        stride += 1
    return stride
