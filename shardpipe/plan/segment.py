"""A sequence cut into spans and batches, for one step size.

1. The `Grid` lays the sequence over the slots of the global batch, and cuts it into spans.
2. A span takes the batches of each bucket that fall due in it, and deals their visits back to the
   slots. What a bucket has left over joins its next batch.
3. The last span also takes every bucket's remainder, topped up with fillers.

A segment keeps little but the bucket of each visit. Any span follows from that with no replay.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from fractions import Fraction
from itertools import pairwise
from typing import Generic, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from shardpipe.arrays import Ints, join_chunks, number_within, occurring
from shardpipe.plan.borders import Borders
from shardpipe.plan.draws import derive
from shardpipe.plan.epochs import Epochs
from shardpipe.plan.grid import BucketIndex, Grid
from shardpipe.plan.population import Population
from shardpipe.plan.position import StepSize
from shardpipe.plan.sequence import Sequence
from shardpipe.plan.span import (
    BucketVisits,
    Timetable,
    deal_to_lanes,
    deal_together,
    order_by_cycle,
    separate_repeats,
)

Key = TypeVar("Key")
Value = TypeVar("Value")


class Memo(Generic[Key, Value]):
    """The latest result of a pure function."""

    def __init__(self) -> None:
        self._latest: dict[Key, Value] = {}

    def get(self, key: Key, make: Callable[[Key], Value]) -> Value:
        if (value := self._latest.get(key)) is None:
            self._latest = {}  # first, so that the old result is not in memory beside the new
            value = make(key)
            self._latest = {key: value}
        return value

    def prepare(self, key: Key, make: Callable[[Key], Value]) -> None:
        """A hint that `key` will be asked for next. A subclass may start on it."""


class PlannedBatch(NamedTuple):
    """Rows that are all of one bucket."""

    bucket: int
    samples: Ints  # in training these are visits: see epochs.py
    valid: NDArray[np.bool_]  # False for a filler


class _Span(NamedTuple):
    """The batches of one span, dealt."""

    number: int
    buckets: Ints  # [batch]
    starts: Ints  # [batch]: where it begins in its bucket's list
    real: NDArray[np.bool_]  # [batch]: False for one that only completes the last step
    indexes: dict[int, Ints]  # each bucket's list of indexes into the sequence


class BaseSegment(ABC):
    """The part of an epoch that is run at one step size.

    Its batches are numbered step by step and, within a step, lane by lane.
    """

    steps: int
    sequence: Sequence

    @abstractmethod
    def batch(self, number: int, part: int = 0, parts: int = 1) -> PlannedBatch:
        """A batch, or one of several equal parts of it."""

    @abstractmethod
    def span_steps(self) -> int:
        """The most steps over which a block's samples are spread: 1 if no neighbours are kept."""

    @abstractmethod
    def rest(self, steps: Fraction) -> Sequence:
        """The visits that are still to come after some steps, in the order of the sequence."""

    def prepare_after(self, number: int) -> None:  # noqa: B027 (not every subclass needs it)
        """A hint that the batches after this one will be asked for."""


class Segment(BaseSegment):
    """That of buckets, in which each row of a batch is one slot."""

    def __init__(
        self,
        population: Population,
        epochs: Epochs,
        sequence: Sequence,
        borders: Borders,
        step_size: StepSize,
        key: int,
        spans: Memo[int, _Span],
    ) -> None:
        self.steps, self.sequence = borders.steps, sequence
        self._key, self._lanes, self._spans = key, step_size.lanes, spans
        self._sizes, self._batch = borders.sizes, borders.batch
        self._epochs = epochs

        self.grid = Grid(len(sequence), epochs.shares, step_size, key)
        self.labels: Ints = np.broadcast_to(np.uint8(0), len(sequence))  # [index]: its bucket
        if len(self._sizes) > 1:
            chunks = borders.assign(sequence.values(population.shape_of), key)
            self.labels = join_chunks(chunks, len(sequence), borders.dtype)
        self._index = BucketIndex(self.labels, self.grid, self._sizes)
        self.timetable = Timetable(self._sizes, self._batch, self._lanes, key, self._count_spans())

    def batch(self, number: int, part: int = 0, parts: int = 1) -> PlannedBatch:
        span, within = self._locate(number)
        bucket, indexes, valid = self._rows(span, within, part, parts)
        return PlannedBatch(bucket, self.sequence.at(indexes), valid)

    def span_steps(self) -> int:
        grid = self.grid
        if not grid.keeps_neighbours:
            return 1
        return min(self.steps, -(-self.steps * grid.longest_span // grid.length))

    def prepare_after(self, number: int) -> None:
        """Tell the memo which span follows that of a batch."""
        following = self.timetable.locate(number)[0] + 1
        if following < self.grid.spans:
            self._spans.prepare(following, self._plan)

    def rest(self, steps: Fraction) -> Sequence:
        number, fraction = divmod(steps * self._lanes, 1)
        span, within = self._locate(number)
        unseen = self._index.after(self.timetable.taken_before(span.number))
        for earlier in range(within + 1):
            _, indexes, valid = self._rows(span, earlier)
            handed = len(indexes) if earlier < within else int(len(indexes) * fraction)
            unseen[indexes[:handed][valid[:handed]]] = False
        return self.sequence.only(unseen)

    def _count_spans(self) -> Iterator[tuple[Ints, Ints]]:
        """The buckets that occur in each span, and their visits. The index is told of them too."""
        for span, (start, stop) in enumerate(pairwise(self.grid.edges.tolist())):
            if len(self._sizes) > 1:
                buckets, counts = occurring(self.labels[start:stop], len(self._sizes))
            else:
                buckets, counts = np.array([0]), np.array([stop - start])
            self._index.count_span(span, buckets, counts)
            yield buckets, counts

    def _locate(self, number: int) -> tuple[_Span, int]:
        """A batch's span, and its number there."""
        span, within = self.timetable.locate(number)
        return self._spans.get(span, self._plan), within

    def _rows(
        self, span: _Span, within: int, part: int = 0, parts: int = 1
    ) -> tuple[int, Ints, NDArray[np.bool_]]:
        """A batch's bucket, its rows' indexes into the sequence, and which rows are valid.

        Fillers are spread evenly over the slots, so over the ranks. The last row is never one: a
        segment that is cut short always has something left.
        """
        bucket = int(span.buckets[within])
        left, batch = span.indexes[bucket][span.starts[within] :], int(self._batch[bucket])
        size = batch // parts
        used = np.arange(part * size, (part + 1) * size + 1)  # [row + 1]: the visits before it
        if len(left) < batch:  # they are stretched over all rows, and a repeat is a filler
            used = used * len(left) // batch
        return bucket, left[used[:-1]], (used[1:] > used[:-1]) & span.real[within]

    def _plan(self, number: int) -> _Span:
        lots = (
            (
                bucket,
                BucketVisits(
                    *self._index.with_homes(bucket, first, last), int(self._batch[bucket])
                ),
            )
            for bucket, first, last in self.timetable.due_in(number)
        )
        key = derive(self._key, "window", number)  # this word is part of every saved order
        if self._lanes == 1:
            buckets, indexes = deal_together(lots, self.grid.slots, key)
        else:
            buckets, indexes = deal_to_lanes(dict(lots), self._lanes, key)

        if number == self.grid.spans - 1:
            batches = -(-(self._sizes - self.timetable.taken) // self._batch)
            buckets = np.append(buckets, np.repeat(np.arange(len(batches)), batches))
            for bucket, left in self._remainders():
                indexes[bucket] = np.append(indexes[bucket], left) if bucket in indexes else left
        if not self._epochs.once_each:
            for bucket in indexes:
                indexes[bucket] = self._repeats_in_place(indexes[bucket], int(self._batch[bucket]))

        by_bucket = np.argsort(buckets, kind="stable")
        distinct, groups = np.unique(buckets[by_bucket], return_inverse=True)
        starts = np.empty_like(buckets)
        starts[by_bucket] = number_within(groups, len(distinct))[0]
        starts *= self._batch[buckets]
        # Lanes that the last step leaves idle repeat its last batch, as fillers.
        numbers = np.arange(len(buckets) + -len(buckets) % self._lanes)
        repeated = np.minimum(numbers, len(buckets) - 1)
        real = np.diff(repeated, append=len(buckets)) > 0
        return _Span(number, buckets[repeated], starts[repeated], real, indexes)

    def _remainders(self) -> Iterator[tuple[int, Ints]]:
        """Each bucket's visits that no span takes, in the order of their home slots."""
        taken, sizes = self.timetable.taken, self._sizes
        buckets = np.flatnonzero(taken < sizes)
        if not len(buckets):
            return
        left = np.stack([buckets, taken[buckets], sizes[buckets]], axis=1).tolist()
        indexes = np.concatenate([self._index.indexes(*visits) for visits in left])
        counts = (sizes - taken)[buckets]
        indexes = indexes[np.lexsort((self.grid.homes(indexes), np.repeat(buckets, counts)))]
        yield from zip(buckets.tolist(), np.split(indexes, np.cumsum(counts[:-1])), strict=True)

    def _repeats_in_place(self, indexes: Ints, batch: int) -> Ints:
        """One bucket's indexes, with each source's cycles in turn, and with `Repeats` apart."""
        shares = self._epochs.shares
        earlier, samples = np.divmod(self.sequence.at(indexes), self._epochs.total)
        sources = np.cumsum([share.samples for share in shares]).searchsorted(samples, "right")
        is_plain = np.array([not share.repeats for share in shares])  # so `earlier` counts cycles
        order = order_by_cycle(sources, earlier * is_plain[sources])
        if self._epochs.has_repeats:
            order = order[separate_repeats(samples[order], batch)]
        return indexes[order]
