"""A position gives this rank's job: the plan joined to the selection, on one topology."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from fractions import Fraction
from itertools import chain
from typing import NamedTuple

import numpy as np

from shardpipe.errors import ShardpipeError
from shardpipe.plan.draws import Ints, derive, draws
from shardpipe.plan.fillers import Spares, any_sample
from shardpipe.plan.segment import PlannedBatch
from shardpipe.plan.state import Position
from shardpipe.plan.train import TrainPlan
from shardpipe.plan.val import ValPlan
from shardpipe.schedule.job import Job
from shardpipe.schedule.limits import check_epoch, check_step, check_validation
from shardpipe.schedule.mix import MixedSelection
from shardpipe.schedule.selection import Selection

# In validation, a bucket with an eighth of an even share of the samples still fills in a window.
STEPS_FOR_A_BUCKET, MAX_WAITING_BUCKETS = 8, 16


class Topology(NamedTuple):
    """Which rank this is, and of how many."""

    rank: int
    world_size: int


class Schedule(ABC):
    """One rank's batches, by position."""

    def __init__(self, selection: Selection | MixedSelection, topology: Topology) -> None:
        self.selection = selection
        self.topology = topology

    @abstractmethod
    def length(self, position: Position) -> int:
        """The batches on this rank in the whole of a position's epoch."""

    @abstractmethod
    def window(self, position: Position) -> int:
        """The batches on this rank over which neighbouring samples are spread, about there."""

    @abstractmethod
    def after(self, position: Position, batches: int = 1) -> Position: ...

    @abstractmethod
    def positions(self, start: Position, stride: int = 1) -> Iterator[Position]: ...

    @abstractmethod
    def planned(self, position: Position) -> PlannedBatch:
        """This rank's batch as planned, in which a filler repeats a valid row."""

    @abstractmethod
    def spares(self, position: Position, rows: list[int]) -> dict[int, Iterator[int]]:
        """For some rows of a batch: the visits that may replace a failure there, best first."""

    @abstractmethod
    def _seed_key(self, position: Position) -> int: ...

    def visits(self, position: Position, planned: PlannedBatch) -> Ints:
        """What the rows of a planned batch hold in the end."""
        return planned.samples

    def seeds(self, position: Position, visits: Ints) -> list[int]:
        """Those of some visits in a position's epoch."""
        return list(draws(self._seed_key(position), visits).tolist())

    def job(self, position: Position, spares: Mapping[int, int] | None = None) -> Job:
        """A batch's job or, given the visit that is to replace each failed row, that of those."""
        planned = self.planned(position)
        visits = np.array([*spares.values()]) if spares else self.visits(position, planned)
        bucket = self.selection.grouping.bucket(planned.bucket)
        return Job(
            self.selection.rows(visits % len(self.selection), self.seeds(position, visits)),
            valid=[False] * len(spares) if spares else planned.valid.tolist(),
            target=bucket.target,
            seed=self.seeds(position, planned.samples[:1])[0],
            replaces=list(spares or ()),
            frames=bucket.frames,
            edge=bucket.edge,
        )


class TrainSchedule(Schedule):
    """One rank's part of every global batch of a training plan."""

    def __init__(
        self,
        selection: Selection | MixedSelection,
        topology: Topology,
        plan: TrainPlan,
        batches_per_step: int,
    ) -> None:
        super().__init__(selection, topology)
        check_epoch(plan.shares)
        check_step(plan.shares, plan.step_size)
        self.plan = plan
        self.batches_per_step = batches_per_step
        self._checked = Position().earlier  # segments whose windows are known to fit

    def length(self, position: Position) -> int:
        return self.plan.steps(position._replace(earlier=())) * self.batches_per_step

    def window(self, position: Position) -> int:
        steps = self.plan.segment(position).window_steps()
        return steps * self.batches_per_step if steps > 1 else 1

    def after(self, position: Position, batches: int = 1) -> Position:
        plan, per_step = self.plan, self.batches_per_step
        epoch, steps, step_size, earlier, phase = position
        if steps and step_size and (step_size != plan.step_size or per_step % steps.denominator):
            steps, earlier = Fraction(0), (*earlier, (steps, step_size))
        if earlier != self._checked:  # those of a loaded state are planned again
            for _, earlier_size in earlier:
                check_step(plan.shares, earlier_size)
            self._checked = earlier
        start = Position(epoch, earlier=earlier, phase=phase)
        if steps >= plan.steps(start):
            raise ShardpipeError(f"The state is damaged: its epoch has no step {steps}.")

        done = steps.numerator * per_step // steps.denominator + batches
        while done >= (length := plan.steps(start) * per_step):
            epochs = done // length if plan.even_epochs and not start.earlier else 1
            start, done = Position(start.epoch + epochs, phase=phase), done - epochs * length
        if not (done or start.earlier):
            return start
        return start._replace(steps=Fraction(done, per_step), step_size=plan.step_size)

    def positions(self, start: Position, stride: int = 1) -> Iterator[Position]:
        position = self.after(start, 0)
        while True:
            yield position
            position = self.after(position, stride)

    def job(self, position: Position, spares: Mapping[int, int] | None = None) -> Job:
        job = super().job(position, spares)
        self.plan.look_ahead(position)
        return job

    def planned(self, position: Position) -> PlannedBatch:
        return self.plan.segment(position).batch(*self._locate(position))

    def visits(self, position: Position, planned: PlannedBatch) -> Ints:
        if planned.valid.all():
            return planned.samples
        batches, lane, rows = self._whole_step(position)
        return batches[lane].samples[rows]

    def spares(self, position: Position, rows: list[int]) -> dict[int, Iterator[int]]:
        batches, lane, own = self._whole_step(position)
        key = derive("spares", self.plan.seed, position.epoch, int(position.steps))
        spares = Spares(self.plan.population, batches, key)
        return {row: spares.for_row(lane, own.start + row) for row in rows}

    def _whole_step(self, position: Position) -> tuple[list[PlannedBatch], int, slice]:
        """The batch of each lane over all ranks, and the lane and rows that are this rank's."""
        number, part, parts = self._locate(position)
        step, lane = divmod(number, self.plan.step_size.lanes)
        batches = self.plan.whole_step(position, step)
        size = len(batches[lane].samples) // parts
        return batches, lane, slice(part * size, (part + 1) * size)

    def _seed_key(self, position: Position) -> int:
        return derive("visit", self.plan.seed, position.epoch)

    def _locate(self, position: Position) -> tuple[int, int, int]:
        """The plan's batch that holds this rank's, which part of it that is, and of how many."""
        (rank, world_size), steps = self.topology, position.steps
        done = steps.numerator * self.batches_per_step // steps.denominator
        parts = self.batches_per_step * world_size // self.plan.step_size.lanes
        return *divmod(done * world_size + rank, parts), parts


class ValSchedule(Schedule):
    """One rank's validation pass, which ends with epoch 0."""

    def __init__(
        self,
        selection: Selection | MixedSelection,
        topology: Topology,
        batch_sizes: tuple[int, ...],
    ) -> None:
        super().__init__(selection, topology)
        most = len(selection.population) + 1  # a larger batch size would act the same
        batch_sizes = tuple(min(size, most) for size in batch_sizes)
        check_validation(len(selection.population) // topology.world_size, max(batch_sizes))
        self.plan = ValPlan(selection.population, batch_sizes=batch_sizes, **topology._asdict())

    def length(self, position: Position) -> int:
        return self.plan.steps

    def window(self, position: Position) -> int:
        """A sample waits until its bucket has a full batch. The rarest buckets take longer yet."""
        buckets = min(self.selection.population.bucket_count, MAX_WAITING_BUCKETS)
        return min(STEPS_FOR_A_BUCKET * buckets, self.plan.steps)

    def after(self, position: Position, batches: int = 1) -> Position:
        return Position(*divmod(position.steps + batches, self.plan.steps))

    def positions(self, start: Position, stride: int = 1) -> Iterator[Position]:
        first = start.epoch * self.plan.steps + int(start.steps)
        return (Position(0, Fraction(step)) for step in range(first, self.plan.steps, stride))

    def planned(self, position: Position) -> PlannedBatch:
        return self.plan.step(int(position.steps))

    def spares(self, position: Position, rows: list[int]) -> dict[int, Iterator[int]]:
        """The batch's own samples come first, since they have just been read."""
        bucket, samples, _ = self.planned(position)
        population = self.selection.population
        return {
            row: chain(np.roll(samples, -row).tolist()[1:], any_sample(population, bucket, 0, row))
            for row in rows
        }

    def _seed_key(self, position: Position) -> int:
        return derive("validation")
