"""A position gives this rank's job: the plan joined to the selection, on one topology."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from fractions import Fraction
from itertools import chain
from typing import NamedTuple

import numpy as np

from shardpipe.arrays import Ints
from shardpipe.errors import ShardpipeError
from shardpipe.job import Job, Packing, Rows
from shardpipe.plan.draws import derive, draws
from shardpipe.plan.fillers import Spares, any_sample, spares_in_pack
from shardpipe.plan.packed import PackedPlan, PackedValPlan
from shardpipe.plan.population import Population
from shardpipe.plan.position import Position, Segments
from shardpipe.plan.segment import PlannedBatch
from shardpipe.plan.store import NO_STORE
from shardpipe.plan.train import TrainPlan
from shardpipe.plan.val import ValPlan
from shardpipe.schedule.memory import check_epoch, check_packs, check_step, check_validation
from shardpipe.selection.samples import BaseSelection

# Of uneven epochs, so many are planned to count a run's steps. Later ones count as their mean.
MAX_COUNTED_EPOCHS, MAX_COUNTED_VISITS = 1000, 20_000_000


class Topology(NamedTuple):
    """Which rank this is, and of how many."""

    rank: int
    world_size: int


class Schedule(ABC):
    """One rank's batches, by position."""

    def __init__(self, selection: BaseSelection, topology: Topology) -> None:
        self.selection = selection
        self.topology = topology

    @abstractmethod
    def length(self, position: Position) -> int:
        """The batches on this rank in a whole epoch of a position's source."""

    def epoch_length(self, position: Position) -> int:
        """The same for the position's own epoch, in which the source may change."""
        return self.length(position)

    @abstractmethod
    def span(self, position: Position) -> int:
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
    def seed_key(self, position: Position) -> int: ...

    def visits(self, position: Position, planned: PlannedBatch) -> Ints:
        """What the rows of a planned batch hold in the end."""
        return planned.samples

    def packs(self, position: Position) -> Ints | None:
        """Under `Packs`, the pack of each row of the planned batch, counted from 0."""
        return None

    def seeds(self, position: Position, visits: Ints) -> list[int]:
        """Those of some visits in a position's epoch."""
        return list(draws(self.seed_key(position), visits).tolist())

    def rows(self, numbers: Ints, seeds: list[int]) -> Rows:
        """What is read of some samples."""
        return self.selection.rows(numbers, seeds)

    def job(self, position: Position, spares: Mapping[int, int] | None = None) -> Job:
        """A batch's job or, given the visit that is to replace each failed row, that of those."""
        planned = self.planned(position)
        visits = np.array([*spares.values()]) if spares else self.visits(position, planned)
        bucket = self.selection.grouping.bucket(planned.bucket)
        numbers, packing = visits % len(self.selection), None
        if (packs := self.packs(position)) is not None:
            lengths = self.selection.population.lengths(numbers).tolist()
            packing = Packing([] if spares else packs.tolist(), lengths)
        return Job(
            self.rows(numbers, self.seeds(position, visits)),
            valid=[False] * len(spares) if spares else planned.valid.tolist(),
            target=bucket.target,
            seed=self.seeds(position, planned.samples[:1])[0],
            replaces=list(spares or ()),
            frames=bucket.frames,
            edge=bucket.edge,
            packing=packing,
        )


class EndlessSchedule(Schedule):
    """One rank's training batches: of one source, or of a timeline."""

    def __init__(self, selection: BaseSelection, topology: Topology, batches_per_step: int) -> None:
        super().__init__(selection, topology)
        self.batches_per_step = batches_per_step

    @abstractmethod
    def at(self, position: Position) -> "TrainSchedule":
        """That of the source which a position is in."""

    def entered(self, position: Position) -> Position:
        """The same place, in whichever source begins there."""
        return position

    def positions(self, start: Position, stride: int = 1) -> Iterator[Position]:
        position = self.after(start, 0)
        while True:
            yield position
            position = self.after(position, stride)

    def counted(self, position: Position) -> Position:
        """With its step. The first release saved none, so earlier epochs count at today's size."""
        if position.first_step is not None:
            return position
        plan, epochs = self.at(Position()).plan, position.epoch
        if position.step_size and position.step_size != plan.step_size:
            check_step(plan.shares, position.step_size)
            plan = type(plan)(
                plan.population, plan.shares, seed=plan.seed, step_size=position.step_size
            )
        most = MAX_COUNTED_VISITS // sum(share.quota for share in plan.shares)
        count = 1 if plan.even_epochs else max(1, min(epochs, most, MAX_COUNTED_EPOCHS))
        steps = sum(plan.steps(Position(epoch)) for epoch in range(count))
        return position._replace(first_step=steps * epochs // count)


class TrainSchedule(EndlessSchedule):
    """One rank's part of every global batch of a training plan."""

    def __init__(
        self,
        selection: BaseSelection,
        topology: Topology,
        plan: TrainPlan,
        batches_per_step: int,
    ) -> None:
        super().__init__(selection, topology, batches_per_step)
        check_epoch(plan.shares)
        check_step(plan.shares, plan.step_size)
        self.plan = plan
        self._checked: Segments = ()  # whose spans are known to fit

    def at(self, position: Position) -> "TrainSchedule":
        return self

    def check_segments(self, segments: Segments) -> None:
        """Those of a loaded state are planned again, so they too must fit in memory."""
        if segments != self._checked:
            for _, step_size in segments:
                check_step(self.plan.shares, step_size)
            self._checked = segments

    def length(self, position: Position) -> int:
        return self.plan.steps(position._replace(earlier=())) * self.batches_per_step

    def span(self, position: Position) -> int:
        steps = self.plan.segment(position).span_steps()
        return steps * self.batches_per_step if steps > 1 else 1

    def after(self, position: Position, batches: int = 1) -> Position:
        plan, per_step = self.plan, self.batches_per_step
        steps, step_size, earlier = position.steps, position.step_size, position.earlier
        if steps and step_size and (step_size != plan.step_size or per_step % steps.denominator):
            steps, earlier = Fraction(0), (*earlier, (steps, step_size))
        self.check_segments(earlier)
        start = position._replace(steps=Fraction(0), step_size=None, earlier=earlier)
        if steps >= plan.steps(start):
            raise ShardpipeError(f"The state is damaged: its epoch has no step {steps}.")

        done = steps.numerator * per_step // steps.denominator + batches
        while done >= (length := plan.steps(start) * per_step):
            epochs = done // length if plan.is_regular(start) else 1
            first_step = (
                None if start.first_step is None else start.step + epochs * plan.steps(start)
            )
            start, done = start.at_start(start.epoch + epochs, first_step), done - epochs * length
        if not (done or start.earlier):
            return start
        return start._replace(steps=Fraction(done, per_step), step_size=plan.step_size)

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

    def seed_key(self, position: Position) -> int:
        entry = [len(position.changes)] if position.changes else []  # it numbers its visits anew
        return derive("visit", self.plan.seed, position.epoch, *entry)

    def _locate(self, position: Position) -> tuple[int, int, int]:
        """The plan's batch that holds this rank's, which part of it that is, and of how many."""
        (rank, world_size), steps = self.topology, position.steps
        done = steps.numerator * self.batches_per_step // steps.denominator
        parts = self.batches_per_step * world_size // self.plan.step_size.lanes
        return *divmod(done * world_size + rank, parts), parts


class PackedSchedule(TrainSchedule):
    """One rank's packs. Their fillers are in the plan, and a spare must fit where it goes."""

    plan: PackedPlan

    def __init__(
        self, selection: BaseSelection, topology: Topology, plan: TrainPlan, batches_per_step: int
    ) -> None:
        super().__init__(selection, topology, plan, batches_per_step)
        check_packs(sum(share.quota for share in plan.shares))

    def visits(self, position: Position, planned: PlannedBatch) -> Ints:
        return planned.samples

    def packs(self, position: Position) -> Ints:
        return self.plan.segment(position).packs(*self._locate(position))

    def spares(self, position: Position, rows: list[int]) -> dict[int, Iterator[int]]:
        plan, step = self.plan, int(position.steps)
        everyone = np.concatenate([batch.samples for batch in plan.whole_step(position, step)])
        key, own = derive("spares", plan.seed, position.epoch, step), self.planned(position).samples
        return {row: spares_in_pack(plan.population, int(own[row]), everyone, key) for row in rows}


class ValSchedule(Schedule):
    """One rank's validation pass, which ends with epoch 0.

    `population` is that of the samples to plan, if they are not all of the selection's.
    """

    def __init__(
        self,
        selection: BaseSelection,
        topology: Topology,
        batch_sizes: tuple[int, ...],
        population: Population | None = None,
    ) -> None:
        super().__init__(selection, topology)
        store = selection.store(len(selection)) if population is None else NO_STORE
        population = selection.population if population is None else population
        most = len(population) + 1  # a larger batch size would act the same
        batch_sizes = tuple(min(size, most) for size in batch_sizes)
        check_validation(len(population) // topology.world_size, max(batch_sizes))
        check_packs(len(population) if population.budget else 0)
        new_plan = PackedValPlan if population.budget else ValPlan
        self.plan = new_plan(population, batch_sizes=batch_sizes, store=store, **topology._asdict())

    def length(self, position: Position) -> int:
        return self.plan.steps

    def span(self, position: Position) -> int:
        return self.plan.span_steps()

    def after(self, position: Position, batches: int = 1) -> Position:
        return Position(*divmod(position.steps + batches, self.plan.steps))

    def positions(self, start: Position, stride: int = 1) -> Iterator[Position]:
        first = start.epoch * self.plan.steps + int(start.steps)
        return (Position(0, Fraction(step)) for step in range(first, self.plan.steps, stride))

    def planned(self, position: Position) -> PlannedBatch:
        return self.plan.step(int(position.steps))

    def packs(self, position: Position) -> Ints | None:
        plan = self.plan
        return plan.packs(int(position.steps)) if isinstance(plan, PackedValPlan) else None

    def spares(self, position: Position, rows: list[int]) -> dict[int, Iterator[int]]:
        """In a bucket, the batch's own samples come first, since they have just been read."""
        bucket, samples, _ = self.planned(position)
        population = self.selection.population
        if population.budget:
            return {row: spares_in_pack(population, int(samples[row]), samples, 0) for row in rows}
        return {
            row: chain(np.roll(samples, -row).tolist()[1:], any_sample(population, bucket, 0, row))
            for row in rows
        }

    def seed_key(self, position: Position) -> int:
        return derive("validation")
