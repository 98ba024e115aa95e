"""The training order: (population, shares, seed, position) gives a batch.

An epoch is one segment. A run that comes back with another batch size starts a new segment, over
the visits that the earlier ones left. Each entry of a timeline has a plan of its own, which begins
with a `EntryStart` from the one before.
"""

from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np

from shardpipe.arrays import Ints, occurring
from shardpipe.errors import ShardpipeError
from shardpipe.plan.borders import Borders
from shardpipe.plan.draws import derive
from shardpipe.plan.epochs import EntryStart, Epochs
from shardpipe.plan.fillers import with_distinct_fillers
from shardpipe.plan.population import Population
from shardpipe.plan.position import Position, StepSize
from shardpipe.plan.segment import BaseSegment, Memo, PlannedBatch, Segment
from shardpipe.plan.sequence import Sequence, Share
from shardpipe.plan.store import NO_STORE, Store

MIN_SLOW_SAMPLES = 200_000  # fewer are planned in a few milliseconds
EPOCH_LEAD = 1000  # steps before an epoch's end at which the next is begun


class _Visits(NamedTuple):
    """Those of a segment, whatever its step size. With buckets, the counts tell its length."""

    sequence: Sequence
    counts: Ints  # [shape]


class SegmentInputs(NamedTuple):
    """What a segment is made from."""

    sequence: Sequence
    borders: Borders


class TrainPlan:
    """The batches of all ranks, at any position. A `memo` keeps the latest segment and span.

    The `store` must be that of the population, the shares, the seed and the entry's start.
    """

    def __init__(
        self,
        population: Population,
        shares: tuple[Share, ...],
        *,
        seed: int,
        step_size: StepSize,
        memo: type[Memo[Any, Any]] = Memo,
        entry_start: EntryStart | None = None,
        store: Store = NO_STORE,
    ) -> None:
        self.population, self.shares = population, shares
        self.seed, self.step_size, self._memo, self._store = seed, step_size, memo, store
        self._visits = sum(share.quota for share in shares)  # in an epoch
        self.epochs = Epochs(shares, seed, entry_start)
        self._once_each = self.epochs.once_each
        same_length = all(s.repeats.are_even for s in shares if s.alone and s.repeats)
        # Otherwise, each epoch's draw of samples decides how many remainders need fillers.
        self.even_epochs = self._once_each or (population.has_one_remainder and same_length)
        self._lengths: dict[Position, int] = {}
        # Two, or a question about the whole epoch's length would have its rescales planned again.
        self._first_visits: Memo[Position, _Visits] = Memo()
        self._later_visits: Memo[Position, _Visits] = Memo()
        self._segments: Memo[Position, BaseSegment] = memo()

    def first_borders(self) -> Borders:
        """Those of epoch 0, for advice before a run."""
        return self.borders(Position())

    def borders(self, position: Position) -> Borders:
        """Those of a position's segment."""
        counts, start = self.population.counts, position.segment_start()
        if not (self._once_each and self.is_regular(position)):
            # A series of its own, since advice asks for those of epoch 0 in whichever epoch.
            series = "counts" if start.epoch else "first counts"
            counts = self._store.get(series, start, lambda: self._visits_in(start).counts)
        return Borders(self.population, counts, self.step_size)

    def is_regular(self, position: Position) -> bool:
        """Whether a position's segment is a whole epoch, as long as every later one."""
        return self.even_epochs and not position.earlier and self.epochs.is_whole(position.epoch)

    def steps(self, position: Position) -> int:
        """The length of a position's segment."""
        if self.is_regular(position):
            return self._epoch_steps
        start = position.segment_start()
        if start not in self._lengths:
            self._lengths[start] = self.borders(start).steps
        return self._lengths[start]

    def segment(self, position: Position) -> BaseSegment:
        """The segment that a position is in."""
        return self._segments.get(position.segment_start(), self._new_segment)

    def left(self, start: Position) -> Sequence:
        """The visits of an epoch that its `earlier` segments leave."""
        if not start.earlier:
            return self.epochs.sequence(start.epoch, start.phase)
        begun, segment = self._latest_stored(start)
        for number, (steps, step_size) in enumerate(start.earlier[begun:], begun):
            if segment is None:
                if number == 0:
                    sequence = self.epochs.sequence(start.epoch, start.phase)
                visits = self._counted(sequence, start.epoch, number)
                segment = self._planned(visits, start.epoch, number, step_size)
            if steps >= segment.steps:
                raise ShardpipeError(f"The state is damaged: its epoch has no step {steps}.")
            sequence, segment = segment.rest(steps), None  # or it would be beside the next
        return sequence

    def whole_step(self, position: Position, step: int) -> list[PlannedBatch]:
        """The batch of each lane in a step of a position's segment, with its fillers picked."""
        segment, lanes = self.segment(position), self.step_size.lanes
        batches = [segment.batch(number) for number in range(step * lanes, (step + 1) * lanes)]
        key = derive("fillers", self.seed, position.epoch, step)
        return with_distinct_fillers(self.population, batches, key)

    def look_ahead(self, position: Position) -> None:
        """In a large dataset or a long epoch, tell the memos which span and epoch come next."""
        if max(len(self.population), self._visits) < MIN_SLOW_SAMPLES:
            return
        segment = self.segment(position)
        segment.prepare_after(int(position.steps * self.step_size.lanes))
        if segment.steps - position.steps <= EPOCH_LEAD:
            self._segments.prepare(
                Position(position.epoch + 1, phase=position.phase), self._ready_segment
            )

    @cached_property
    def _epoch_steps(self) -> int:
        """The length of every epoch, where `even_epochs` holds."""
        if self._once_each:
            return Borders(self.population, self.population.counts, self.step_size).steps
        # There is one remainder, so it does not matter which samples the epoch visits.
        return -(-self._visits // (self.step_size.sizes[0] * self.step_size.lanes))

    def _ready_segment(self, start: Position) -> BaseSegment:
        self.population.prepare_rare_samples(self._store)  # for the fillers that end an epoch
        segment = self._new_segment(start)
        segment.batch(0)
        return segment

    def _new_segment(self, start: Position) -> BaseSegment:
        visits = self._visits_in(start)
        self._later_visits = Memo()  # from here on, they last as long as their segment
        make = partial(self._planned, visits, start.epoch, len(start.earlier), self.step_size)
        segment = self._store.get("segment", (start, self.step_size), make, self._given(visits))
        self._lengths[start] = segment.steps
        return segment

    def _latest_stored(self, start: Position) -> tuple[int, BaseSegment | None]:
        """The last of the `earlier` segments that the store still has, and its number."""
        for number, (_, step_size) in reversed(list(enumerate(start.earlier))):
            own = start._replace(earlier=start.earlier[:number])
            if (visits := self._store.find("visits", own)) and (
                segment := self._store.find("segment", (own, step_size), self._given(visits))
            ):
                return number, segment
        return 0, None

    def _given(self, visits: _Visits) -> list[object]:
        """What a segment may hold, and is not stored with it."""
        return [visits.sequence, self.population, self.epochs, self.shares]

    def _visits_in(self, start: Position) -> _Visits:
        """The latest are kept, since a segment's length is asked for before its batches are."""

        def make() -> _Visits:
            return self._counted(self.left(start), start.epoch, len(start.earlier))

        memo = self._later_visits if start.earlier else self._first_visits
        return memo.get(start, lambda start: self._store.get("visits", start, make))

    def _counted(self, sequence: Sequence, epoch: int, number: int) -> _Visits:
        """`number` counts the segments of the epoch."""
        counts = self.population.counts
        if number or not (self._once_each and self.epochs.is_whole(epoch)):
            counts = np.zeros_like(counts)
            for shapes in sequence.values(self.population.shape_of):
                found, visits = occurring(shapes, len(counts))
                counts[found] += visits
        return _Visits(sequence, counts)

    def _planned(
        self, visits: _Visits, epoch: int, number: int, step_size: StepSize
    ) -> BaseSegment:
        inputs = SegmentInputs(visits.sequence, Borders(self.population, visits.counts, step_size))
        return self._segment(inputs, epoch, number, step_size)

    def _segment(
        self, inputs: SegmentInputs, epoch: int, number: int, step_size: StepSize
    ) -> BaseSegment:
        key = derive("leg", self.seed, epoch, number)  # the word is part of the stored order
        return Segment(self.population, self.epochs, *inputs, step_size, key, self._memo())
