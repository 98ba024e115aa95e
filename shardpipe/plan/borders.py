"""Moves the borders between buckets until each holds whole batches.

Line up the pictures of a tier by aspect ratio: a bucket is a stretch of that line. Rounding each
border to a multiple of the batch moves only the pictures closest to it, and absorbs remainders and
tiny buckets alike. One bucket keeps the tier's own remainder, to be topped up with fillers.

Buckets by length are one line too, but nothing may be cut, so their borders only move down.
"""

from collections.abc import Iterable, Iterator

import numpy as np

from shardpipe.arrays import Ints, occurring
from shardpipe.plan.buckets import (
    Buckets,
    area_lost,
    fixed_ratios,
    refusals,
    tier_numbers,
    tier_spans,
)
from shardpipe.plan.draws import derive, golden_stride
from shardpipe.plan.lengths import moved_up
from shardpipe.plan.population import Population
from shardpipe.plan.position import StepSize

_TIER_SHIFT = 48  # above every ratio that a bucket can have


class Borders:
    """The size of each bucket in one segment, and the rule that fills it.

    `counts` is the number of visits to each shape.
    """

    def __init__(self, population: Population, counts: Ints, step_size: StepSize) -> None:
        self._population, self._counts = population, counts
        self.batch = batch = population.per_bucket(step_size.sizes)  # rows
        self.sizes: Ints = np.zeros(population.bucket_count, np.int64)
        np.add.at(self.sizes, population.nearest, counts)
        # A ratio is split when a border runs through the pictures that have it.
        self._splits: list[tuple[int, int]] = []  # (start on the line, pictures)
        labels = population.nearest
        if population.buckets:
            labels = self._move_by_ratio(population.buckets, batch)
        elif population.edges:
            self._line_up(population.nearest)
            self.sizes = moved_up(self.sizes, batch, population.edges)
            labels = self._label_shapes()
        batches = int((-(-self.sizes // batch)).sum())
        self.steps = -(-batches // step_size.lanes)
        self.dtype = np.min_scalar_type(len(self.sizes) + len(self._splits))
        self._labels = labels.astype(self.dtype)  # [shape]: a bucket or, past those, a split

    def assign(self, chunks: Iterable[Ints], key: int) -> Iterator[Ints]:
        """The bucket of every visit, given their shapes in the epoch's order, chunk by chunk.

        The pictures of a split ratio take their points on the line in golden-ratio strides, which
        spreads those that cross the border evenly through the epoch.
        """
        strides = [golden_stride(count) for _, count in self._splits]
        turns = [derive(key, "split", i) % count for i, (_, count) in enumerate(self._splits)]
        ends = np.cumsum(self.sizes)
        for shapes in chunks:
            labels = self._labels.take(shapes)
            undecided = np.flatnonzero(labels >= len(self.sizes))
            splits = labels[undecided] - len(self.sizes)
            undecided = undecided[np.argsort(splits, kind="stable")]
            found, visits = occurring(splits, len(self._splits))
            for split, own in zip(found, np.split(undecided, np.cumsum(visits)), strict=False):
                (start, count), turn, stride = self._splits[split], turns[split], strides[split]
                points = start + (turn + np.arange(len(own)) * stride) % count
                labels[own] = np.searchsorted(ends, points, "right")
                turns[split] = (turn + len(own) * stride) % count
            yield labels

    def placements(self) -> tuple[Ints, Ints, Ints]:
        """(shape, bucket, visits) for resized pictures. Shapes of one ratio are interchangeable."""
        shapes = np.argsort(self._place_of, kind="stable")
        ends = np.cumsum(self._counts[shapes])
        cuts = np.union1d(np.append(0, ends), np.cumsum(self.sizes))
        starts = cuts[:-1]
        return (
            shapes[np.searchsorted(ends, starts, "right")],
            self._bucket_at(starts),
            np.diff(cuts),
        )

    def badly_cropped(self) -> Ints:
        """For each bucket, the pictures that were moved to it and lose over a quarter there."""
        population = self._population
        assert population.buckets
        shapes, buckets, visits = self.placements()
        lost = area_lost(population.buckets, population.shapes[shapes], buckets)
        bad = (buckets != population.nearest[shapes]) & (lost > 0.25)
        return np.bincount(buckets[bad], visits[bad], len(self.sizes)).astype(np.int64)

    def _move_by_ratio(self, buckets: Buckets, batch: Ints) -> Ints:
        """Round the sizes to whole batches, and return the label of each shape."""
        population = self._population
        tier = tier_numbers(buckets)[population.nearest]
        ratio = np.minimum(fixed_ratios(population.shapes), (1 << _TIER_SHIFT) - 1)
        self._line_up(tier << _TIER_SHIFT | ratio)
        limited = buckets.min_side or not buckets.upscale or buckets.max_crop < 1
        for span in () if population.pinned else tier_spans(buckets):
            before = self.sizes[span].copy()
            self.sizes[span] = _whole_batches(before, batch[span.start])
            if limited and self._breaks_a_limit(buckets, *self._reach()):
                self.sizes[span] = before  # and each of its buckets gets fillers instead
        return self._label_shapes()

    def _line_up(self, places: Ints) -> None:
        """`places` orders the shapes. Those of one place, such as a ratio, are interchangeable."""
        line, self._place_of = np.unique(places, return_inverse=True)
        self._visits = np.zeros(len(line), np.int64)  # [place]
        np.add.at(self._visits, self._place_of, self._counts)
        self._starts = np.cumsum(self._visits) - self._visits

    def _reach(self) -> tuple[Ints, Ints]:
        """The buckets of each place's first visit and of its last."""
        return self._bucket_at(self._starts), self._bucket_at(self._starts + self._visits - 1)

    def _label_shapes(self) -> Ints:
        first, last = self._reach()
        split = np.flatnonzero(first < last)
        self._splits = [(int(self._starts[i]), int(self._visits[i])) for i in split]
        first[split] = len(self.sizes) + np.arange(len(split))
        return first[self._place_of]

    def _breaks_a_limit(self, buckets: Buckets, first: Ints, last: Ints) -> bool:
        used = self._counts > 0
        sizes, ratios = self._population.shapes[used], self._place_of[used]
        return any(
            broken.any()
            for offset in range(int((last - first).max()) + 1)
            for broken in refusals(
                buckets, sizes, np.minimum(first + offset, last)[ratios]
            ).values()
        )

    def _bucket_at(self, points: Ints) -> Ints:
        return np.searchsorted(np.cumsum(self.sizes), points, "right")


def _whole_batches(sizes: Ints, batch: int) -> Ints:
    """Round the borders, with the fillers in the bucket where they save the most moves."""
    ends = np.cumsum(sizes)
    fillers = -int(ends[-1]) % batch
    # The borders before the host of the fillers are rounded as they are, and the others with them.
    without = (ends + batch // 2) // batch * batch
    with_fillers = (ends + fillers + batch // 2) // batch * batch - fillers
    moves_without, moves_with = np.abs(without - ends), np.abs(with_fillers - ends)
    moves = np.cumsum(moves_without) - moves_without + np.cumsum(moves_with[::-1])[::-1]  # [host]
    # A host that rounds to no batch at all has no room for the fillers. Some host always has.
    moves[with_fillers < np.append(0, without[:-1])] = np.iinfo(np.int64).max
    host = np.argmin(moves)
    return np.diff(np.append(without[:host], with_fillers[host:]), prepend=0)
