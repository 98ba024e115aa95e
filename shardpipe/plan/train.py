"""The training order: (population, shares, seed, position) gives a batch.

An epoch is one segment. A run that comes back with another batch size starts a new segment, over
the visits that the earlier ones left.
"""

from typing import Any

import numpy as np

from shardpipe.errors import ShardpipeError
from shardpipe.plan.borders import Borders
from shardpipe.plan.draws import derive
from shardpipe.plan.fillers import with_distinct_fillers
from shardpipe.plan.memo import Memo
from shardpipe.plan.population import Population, tally
from shardpipe.plan.segment import PlannedBatch, Segment, shapes_in
from shardpipe.plan.sequence import Sequence, Share
from shardpipe.plan.state import Position, StepSize

MIN_SLOW_SAMPLES = 200_000  # fewer are planned in a few milliseconds
MAX_VISITS = 1 << 62  # over all epochs, so that they can be counted in 64 bits
EPOCH_LEAD = 1000  # steps before an epoch's end at which the next is begun


class TrainPlan:
    """The batches of all ranks, at any position. A `memo` keeps the latest segment and window."""

    def __init__(
        self,
        population: Population,
        shares: tuple[Share, ...],
        *,
        seed: int,
        step_size: StepSize,
        memo: type[Memo[Any, Any]] = Memo,
    ) -> None:
        self.population, self.shares = population, shares
        self.seed, self.step_size, self._memo = seed, step_size, memo
        self._once_each = all(share.quota == share.samples for share in shares)
        # Otherwise, each epoch's draw of samples decides how many remainders need fillers.
        self.even_epochs = self._once_each or population.has_one_remainder
        self._lengths: dict[Position, int] = {}
        self._segments: Memo[Position, Segment] = memo()

    def first_borders(self) -> Borders:
        """Those of epoch 0, for advice before a run."""
        sequence = None if self._once_each else self._sequence(Position())
        return self._borders(sequence, self.step_size)

    def steps(self, position: Position) -> int:
        """The length of a position's segment."""
        usual = self.even_epochs and not position.earlier
        start = Position() if usual else position.segment_start()
        if start not in self._lengths:
            sequence = None if usual and self._once_each else self._sequence(start)
            self._lengths[start] = self._borders(sequence, self.step_size).steps
        return self._lengths[start]

    def segment(self, position: Position) -> Segment:
        return self._segments.get(position.segment_start(), self._new_segment)

    def whole_step(self, position: Position, step: int) -> list[PlannedBatch]:
        """The batch of each lane in a step of a position's segment, with its fillers picked."""
        segment, lanes = self.segment(position), self.step_size.lanes
        batches = [segment.batch(number) for number in range(step * lanes, (step + 1) * lanes)]
        key = derive("fillers", self.seed, position.epoch, step)
        return with_distinct_fillers(self.population, batches, key)

    def look_ahead(self, position: Position) -> None:
        """In a large dataset, tell the memos which window and epoch come next."""
        if len(self.population) < MIN_SLOW_SAMPLES:
            return
        segment = self.segment(position)
        segment.prepare_after(int(position.steps * self.step_size.lanes))
        if segment.steps - position.steps <= EPOCH_LEAD:
            self._segments.prepare(
                Position(position.epoch + 1, phase=position.phase), self._ready_segment
            )

    def _ready_segment(self, start: Position) -> Segment:
        segment = self._new_segment(start)
        segment.batch(0)
        return segment

    def _new_segment(self, start: Position) -> Segment:
        segment = self._segment(
            self._sequence(start), start.epoch, len(start.earlier), self.step_size
        )
        self._lengths[start] = segment.steps
        return segment

    def _sequence(self, start: Position) -> Sequence:
        if start.epoch * max(share.quota for share in self.shares) >= MAX_VISITS:
            raise ShardpipeError(f"Epoch {start.epoch:,} is past the last that can be planned.")
        key = derive("sequence", self.seed, start.phase)
        sequence = Sequence.of_epoch(self.shares, key, start.epoch - start.phase)
        for number, (steps, step_size) in enumerate(start.earlier):
            segment = self._segment(sequence, start.epoch, number, step_size)
            if steps >= segment.steps:
                raise ShardpipeError(f"The state is damaged: its epoch has no step {steps}.")
            sequence = segment.rest(steps)
        return sequence

    def _segment(self, sequence: Sequence, epoch: int, number: int, step_size: StepSize) -> Segment:
        borders = self._borders(None if self._once_each and not number else sequence, step_size)
        key = derive("leg", self.seed, epoch, number)  # the word is part of the stored order
        return Segment(
            self.population, self.shares, sequence, borders, step_size, key, self._memo()
        )

    def _borders(self, sequence: Sequence | None, step_size: StepSize) -> Borders:
        """With no sequence, for one visit to every sample."""
        population, counts = self.population, self.population.counts
        if sequence is not None:
            chunks = shapes_in(population, sequence)
            counts = sum((tally(shapes, len(counts)) for shapes in chunks), np.zeros_like(counts))
        return Borders(population, counts, step_size)
