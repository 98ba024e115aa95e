"""The two kinds of dry run: an epoch of training, and a validation pass."""

from collections.abc import Iterator
from itertools import count

import numpy as np

from shardpipe.decode.recipe import Recipe
from shardpipe.inspection.dry_run import DryRun
from shardpipe.plan.counting import CHUNK
from shardpipe.plan.draws import Ints
from shardpipe.plan.position import Position
from shardpipe.plan.segment import PlannedBatch
from shardpipe.schedule.schedule import EndlessSchedule, Topology
from shardpipe.schedule.source import ValSource

NEARBY = 16  # steps at a time in the search for a visit


class TrainRun(DryRun):
    """The segment that a position is in. As a rule, that is a whole epoch."""

    def __init__(
        self,
        schedule: EndlessSchedule,
        position: Position,
        recipe: Recipe,
        batch_sizes: tuple[int, ...],
    ) -> None:
        start = position._replace(steps=Position().steps, step_size=None)
        own = schedule.at(start)
        super().__init__(own, start, recipe, batch_sizes)
        self.plan, self.batches_per_step = own.plan, own.batches_per_step
        self.borders = self.plan.borders(start)
        self.sizes, self.steps = (
            self.borders.sizes,
            range(start.step, start.step + self.borders.steps),
        )
        self.first_of_epoch = start.first_step or 0
        # [lane, part]: a step's rows go to the ranks in turn, a batch at a time.
        turns = np.tile(np.arange(self.world_size), self.batches_per_step)
        self._ranks = turns.reshape(self.plan.step_size.lanes, -1)

    def step(self, step: int) -> Iterator[tuple[int, PlannedBatch]]:
        for ranks, (bucket, samples, valid) in zip(self._ranks, self.lanes(step), strict=True):
            samples, valid = samples.reshape(len(ranks), -1), valid.reshape(len(ranks), -1)
            for part, rank in enumerate(ranks.tolist()):
                yield rank, PlannedBatch(bucket, samples[part], valid[part])

    def rows_by_rank(self, steps: range) -> tuple[Ints, Ints]:
        """With no object for each rank's batch, of which there may be millions."""
        batches = [batch.samples for step in steps for batch in self.lanes(step)]
        parts = self._ranks.shape[1]
        lengths = np.repeat([len(batch) // parts for batch in batches], parts)
        return np.tile(self._ranks.ravel(), len(steps)).repeat(lengths), np.concatenate(batches)

    def fillers(self) -> Ints:
        fillers: Ints = -self.sizes % self.borders.batch
        for _, (number, _, valid) in self.step(self.steps[-1]):
            # With a bucket for each rank, the last step may have more ranks than batches.
            if self.plan.step_size.lanes > 1 and not valid.any():
                fillers[number] += len(valid)
        return fillers

    def step_of(self, index: int) -> int:
        """That of one of the `fates`. It is about as far into the epoch, so start there."""
        visit, guess = self.fates.visit[index], index * len(self.steps) // len(self.fates.visit)
        starts = sorted(range(0, len(self.steps), NEARBY), key=lambda start: abs(start - guess))
        return next(
            step
            for start in starts
            for step in self.steps[start : start + NEARBY]
            if any(visit in batch.samples[batch.valid] for batch in self.lanes(step))
        )

    def _visits(self) -> Iterator[tuple[Ints, Ints]]:
        segment = self.plan.segment(self._start)
        for start, visits in zip(count(0, CHUNK), segment.sequence.visits()):
            yield visits, segment.labels.between(start, start + len(visits))

    def lanes(self, step: int) -> list[PlannedBatch]:
        """The batches of a step, each over all the ranks that share it."""
        return self.plan.whole_step(self._start, step - self.steps.start)


class ValRun(DryRun):
    """A pass, with the plan of every rank."""

    def __init__(self, source: ValSource, world_size: int, recipe: Recipe) -> None:
        schedules = [source.schedule(Topology(rank, world_size)) for rank in range(world_size)]
        super().__init__(schedules[0], Position(), recipe, source.batch_sizes)
        self._plans = [schedule.plan for schedule in schedules]
        self.sizes, self.steps = self.population.bucket_sizes, range(self._plans[0].steps)

    def step(self, step: int) -> Iterator[tuple[int, PlannedBatch]]:
        return enumerate(plan.step(step) for plan in self._plans)

    def fillers(self) -> Ints:
        fillers = np.zeros_like(self.sizes)
        for plan in self._plans:
            for bucket, _, valid in map(plan.step, reversed(self.steps)):
                if valid.any():
                    break
                fillers[bucket] += len(valid)
        return fillers

    def _visits(self) -> Iterator[tuple[Ints, Ints]]:
        population = self.population
        for start in range(0, len(population), CHUNK):
            buckets = population.nearest[population.shape_of[start : start + CHUNK]]
            yield np.arange(start, start + len(buckets)), buckets.astype(np.int32)
