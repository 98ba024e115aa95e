"""The training order: (population, shares, seed, position) gives a batch.

An epoch is one segment. A run that comes back with another batch size starts a new segment, over
the visits that the earlier ones left. Each entry of a timeline has a plan of its own, which begins
with a `EntryStart` from the one before.
"""

from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from shardpipe.arrays import occurring
from shardpipe.errors import ShardpipeError
from shardpipe.plan.borders import Borders
from shardpipe.plan.draws import derive
from shardpipe.plan.epochs import EntryStart, Epochs
from shardpipe.plan.fillers import with_distinct_fillers
from shardpipe.plan.population import Population
from shardpipe.plan.position import Position, StepSize
from shardpipe.plan.segment import BaseSegment, Memo, PlannedBatch, Segment, shapes_in
from shardpipe.plan.sequence import Sequence, Share

MIN_SLOW_SAMPLES = 200_000  # fewer are planned in a few milliseconds
EPOCH_LEAD = 1000  # steps before an epoch's end at which the next is begun


class SegmentInputs(NamedTuple):
    """What a segment is made from. With buckets, it is enough to tell its length."""

    sequence: Sequence
    borders: Borders


class TrainPlan:
    """The batches of all ranks, at any position. A `memo` keeps the latest segment and span."""

    def __init__(
        self,
        population: Population,
        shares: tuple[Share, ...],
        *,
        seed: int,
        step_size: StepSize,
        memo: type[Memo[Any, Any]] = Memo,
        entry_start: EntryStart | None = None,
    ) -> None:
        self.population, self.shares = population, shares
        self.seed, self.step_size, self._memo = seed, step_size, memo
        self._visits = sum(share.quota for share in shares)  # in an epoch
        self.epochs = Epochs(shares, seed, entry_start)
        self._once_each = self.epochs.once_each
        same_length = all(s.repeats.are_even for s in shares if s.alone and s.repeats)
        # Otherwise, each epoch's draw of samples decides how many remainders need fillers.
        self.even_epochs = self._once_each or (population.has_one_remainder and same_length)
        self._lengths: dict[Position, int] = {}
        # Two, or a question about the whole epoch's length would have its rescales planned again.
        self._first_inputs: Memo[Position, SegmentInputs] = Memo()
        self._later_inputs: Memo[Position, SegmentInputs] = Memo()
        self._segments: Memo[Position, BaseSegment] = memo()

    def first_borders(self) -> Borders:
        """Those of epoch 0, for advice before a run."""
        return self.borders(Position())

    def borders(self, position: Position) -> Borders:
        """Those of a position's segment."""
        if self._once_each and self.is_regular(position):
            return Borders(self.population, self.population.counts, self.step_size)
        return self._inputs(position.segment_start()).borders

    def is_regular(self, position: Position) -> bool:
        """Whether a position's segment is a whole epoch, as long as every later one."""
        return self.even_epochs and not position.earlier and self.epochs.is_whole(position.epoch)

    def steps(self, position: Position) -> int:
        """The length of a position's segment."""
        if self.is_regular(position):
            return self._epoch_steps
        start = position.segment_start()
        if start not in self._lengths:
            self._lengths[start] = self._inputs(start).borders.steps
        return self._lengths[start]

    def segment(self, position: Position) -> BaseSegment:
        """The segment that a position is in."""
        return self._segments.get(position.segment_start(), self._new_segment)

    def left(self, start: Position) -> Sequence:
        """The visits of an epoch that its `earlier` segments leave."""
        sequence = self.epochs.sequence(start.epoch, start.phase)
        for number, (steps, step_size) in enumerate(start.earlier):
            inputs = self._with_borders(sequence, start.epoch, number, step_size)
            segment = self._segment(inputs, start.epoch, number, step_size)
            if steps >= segment.steps:
                raise ShardpipeError(f"The state is damaged: its epoch has no step {steps}.")
            sequence = segment.rest(steps)
            del segment  # or it would be in memory beside the next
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
        segment = self._new_segment(start)
        segment.batch(0)
        return segment

    def _new_segment(self, start: Position) -> BaseSegment:
        inputs = self._inputs(start)
        self._later_inputs = Memo()  # from here on, it lasts as long as its segment
        segment = self._segment(inputs, start.epoch, len(start.earlier), self.step_size)
        self._lengths[start] = segment.steps
        return segment

    def _inputs(self, start: Position) -> SegmentInputs:
        """The latest is kept, since a segment's length is asked for before its batches are."""
        memo = self._later_inputs if start.earlier else self._first_inputs
        return memo.get(start, self._new_inputs)

    def _new_inputs(self, start: Position) -> SegmentInputs:
        return self._with_borders(self.left(start), start.epoch, len(start.earlier), self.step_size)

    def _with_borders(
        self, sequence: Sequence, epoch: int, number: int, step_size: StepSize
    ) -> SegmentInputs:
        """`number` counts the segments of the epoch."""
        counts = self.population.counts
        if number or not (self._once_each and self.epochs.is_whole(epoch)):
            counts = np.zeros_like(counts)
            for shapes in shapes_in(self.population, sequence):
                found, visits = occurring(shapes, len(counts))
                counts[found] += visits
        return SegmentInputs(sequence, Borders(self.population, counts, step_size))

    def _segment(
        self, inputs: SegmentInputs, epoch: int, number: int, step_size: StepSize
    ) -> BaseSegment:
        key = derive("leg", self.seed, epoch, number)  # the word is part of the stored order
        return Segment(self.population, self.epochs, *inputs, step_size, key, self._memo())
