"""The training order: (population, sources, seed, position) gives a batch.

An epoch is one leg. A run that comes back with another batch size starts a new leg, over the visits
that the earlier ones left.
"""

import numpy as np

from shardpipe.errors import ShardpipeError
from shardpipe.plan.borders import Borders
from shardpipe.plan.draws import derive
from shardpipe.plan.fillers import with_distinct_fillers
from shardpipe.plan.leg import Leg, Step, shapes_in
from shardpipe.plan.population import Population, tally
from shardpipe.plan.recent import Recent
from shardpipe.plan.sequence import Sequence, Source
from shardpipe.plan.state import Pace, Position

MIN_SLOW_SAMPLES = 200_000  # fewer are planned in a few milliseconds
MAX_VISITS = 1 << 62  # over all epochs, so that they can be counted in 64 bits
EPOCH_LEAD = 1000  # steps before an epoch's end at which the next is begun


class TrainPlan:
    """Consecutive batches are cheap: the last leg, and its last window, are kept."""

    def __init__(
        self, population: Population, sources: tuple[Source, ...], *, seed: int, pace: Pace
    ) -> None:
        self.population, self.sources, self.seed, self.pace = population, sources, seed, pace
        self._once_each = all(source.quota == source.samples for source in sources)
        # Otherwise, each epoch's draw of samples decides how many remainders need fillers.
        self.even_epochs = self._once_each or population.has_one_remainder
        self._lengths: dict[Position, int] = {}
        self._legs: Recent[Position, Leg] = Recent()

    def first_borders(self) -> Borders:
        """Those of epoch 0, for advice before a run."""
        sequence = None if self._once_each else self._sequence(Position())
        return self._borders(sequence, self.pace)

    def steps(self, position: Position) -> int:
        """The length of a position's leg."""
        usual = self.even_epochs and not position.earlier
        start = Position() if usual else position.leg_start()
        if start not in self._lengths:
            sequence = None if usual and self._once_each else self._sequence(start)
            self._lengths[start] = self._borders(sequence, self.pace).steps
        return self._lengths[start]

    def leg(self, position: Position) -> Leg:
        return self._legs.get(position.leg_start(), self._new_leg)

    def whole_step(self, position: Position, step: int) -> list[Step]:
        """The batch of each lane in a step of a position's leg, with its fillers picked."""
        leg, lanes = self.leg(position), self.pace.lanes
        batches = [leg.batch(number) for number in range(step * lanes, (step + 1) * lanes)]
        key = derive("fillers", self.seed, position.epoch, step)
        return with_distinct_fillers(self.population, batches, key)

    def look_ahead(self, position: Position) -> None:
        """In a large dataset, start on the next window or epoch, so that nobody waits for it."""
        if len(self.population) < MIN_SLOW_SAMPLES:
            return
        leg = self.leg(position)
        leg.prepare_after(int(position.steps * self.pace.lanes))
        if leg.steps - position.steps <= EPOCH_LEAD:
            self._legs.prepare(Position(position.epoch + 1, phase=position.phase), self._ready_leg)

    def _ready_leg(self, start: Position) -> Leg:
        leg = self._new_leg(start)
        leg.batch(0)
        return leg

    def _new_leg(self, start: Position) -> Leg:
        leg = self._leg(self._sequence(start), start.epoch, len(start.earlier), self.pace)
        self._lengths[start] = leg.steps
        return leg

    def _sequence(self, start: Position) -> Sequence:
        if start.epoch * max(source.quota for source in self.sources) >= MAX_VISITS:
            raise ShardpipeError(f"Epoch {start.epoch:,} is past the last that can be planned.")
        key = derive("sequence", self.seed, start.phase)
        sequence = Sequence.of_epoch(self.sources, key, start.epoch - start.phase)
        for number, (steps, pace) in enumerate(start.earlier):
            leg = self._leg(sequence, start.epoch, number, pace)
            if steps >= leg.steps:
                raise ShardpipeError(f"The state is damaged: its epoch has no step {steps}.")
            sequence = leg.rest(steps)
        return sequence

    def _leg(self, sequence: Sequence, epoch: int, number: int, pace: Pace) -> Leg:
        borders = self._borders(None if self._once_each and not number else sequence, pace)
        key = derive("leg", self.seed, epoch, number)
        return Leg(self.population, self.sources, sequence, borders, pace, key)

    def _borders(self, sequence: Sequence | None, pace: Pace) -> Borders:
        """With no sequence, for one visit to every sample."""
        population, counts = self.population, self.population.counts
        if sequence is not None:
            chunks = shapes_in(population, sequence)
            counts = sum((tally(shapes, len(counts)) for shapes in chunks), np.zeros_like(counts))
        return Borders(population, counts, pace)
