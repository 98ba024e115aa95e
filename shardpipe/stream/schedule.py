"""A position gives this rank's job: the plan joined to the selection, on one topology."""

import warnings
from abc import ABC, abstractmethod
from collections.abc import Iterator
from itertools import chain, islice

import numpy as np

from shardpipe.decode.job import Job
from shardpipe.errors import ShardpipeError
from shardpipe.plan.buckets import Buckets
from shardpipe.plan.draws import derive, draws
from shardpipe.plan.state import Position
from shardpipe.plan.train import Step, TrainPlan
from shardpipe.plan.val import ValPlan
from shardpipe.stream.selection import Grouping, Selection
from shardpipe.stream.topology import Topology

MAX_BADLY_CROPPED = 0.01  # share of the pictures, before a warning


class Schedule(ABC):
    def __init__(self, selection: Selection, buckets: Grouping, topology: Topology) -> None:
        self.selection = selection
        self.topology = topology
        self._targets = buckets.sizes if isinstance(buckets, Buckets) else None

    @abstractmethod
    def length(self, position: Position) -> int:
        """The batches in the epoch of a position, on this rank."""

    @abstractmethod
    def after(self, position: Position, batches: int = 1) -> Position: ...

    @abstractmethod
    def positions(self, start: Position, stride: int = 1) -> Iterator[Position]: ...

    @abstractmethod
    def step(self, position: Position) -> Step:
        """This rank's batch."""

    @abstractmethod
    def _successors(self, position: Position) -> Iterator[int]:
        """The samples of the batch's bucket that follow its last row."""

    @abstractmethod
    def _seed_key(self, position: Position) -> int: ...

    def job(self, position: Position, spares: int = 0) -> Job:
        """`spares` are extra rows, which stand in if the batch's last sample fails."""
        bucket, samples, valid = self.step(position)
        if spares:
            # Where a whole bucket is damaged, any picture can still be fitted to its size.
            others = range(len(self.selection) if self._targets else 0)
            extra = islice(chain(self._successors(position), others), spares)
            samples = np.append(samples, np.fromiter(extra, np.int64))
        rows = self.selection.rows(samples, draws(self._seed_key(position), samples).tolist())
        return Job(rows, valid.tolist(), self._targets[bucket] if self._targets else None)


class TrainSchedule(Schedule):
    def __init__(
        self,
        selection: Selection,
        buckets: Grouping,
        topology: Topology,
        *,
        batch_size: int,
        global_batch_size: int | None,
        seed: int,
        block: int,
    ) -> None:
        super().__init__(selection, buckets, topology)
        self._batch_size = batch_size
        self._rows = batch_size * topology.world_size  # that one batch on every rank hands over
        slots = global_batch_size or self._rows
        if slots % self._rows:
            raise ShardpipeError(
                f"global_batch_size={slots} is not a multiple of batch_size x world_size = "
                f"{batch_size} x {topology.world_size} = {self._rows}."
            )
        self.batches_per_step = slots // self._rows
        self.plan = TrainPlan(selection.population, seed=seed, global_batch_size=slots, block=block)
        if isinstance(buckets, Buckets) and topology.rank == 0:
            self._check_crops(buckets)

    def length(self, position: Position) -> int:
        return self.plan.steps_per_epoch * self.batches_per_step

    def after(self, position: Position, batches: int = 1) -> Position:
        length = self.length(position)
        number = position.batch_number(self.plan.slots, self._rows, length) + batches
        epoch, batch = divmod(number, length)
        return Position(epoch, batch * self._rows, self.plan.slots if batch else 0)

    def positions(self, start: Position, stride: int = 1) -> Iterator[Position]:
        position = self.after(start, 0)
        while True:
            yield position
            position = self.after(position, stride)

    def step(self, position: Position) -> Step:
        step, slots = self._place(position)
        bucket, samples, valid = self.plan.step(position.epoch, step)
        return Step(bucket, samples[slots], valid[slots])

    def _successors(self, position: Position) -> Iterator[int]:
        step, slots = self._place(position)
        return self.plan.successors(position.epoch, step, slots.stop)

    def _seed_key(self, position: Position) -> int:
        return derive("visit", self.plan.seed, position.epoch)

    def _place(self, position: Position) -> tuple[int, slice]:
        step, done = divmod(position.rows, self.plan.slots)
        first = done + self.topology.rank * self._batch_size
        return step, slice(first, first + self._batch_size)

    def _check_crops(self, buckets: Buckets) -> None:
        count, total = self.plan.borders.badly_cropped(buckets), len(self.selection)
        if count > MAX_BADLY_CROPPED * total:
            warnings.warn(
                f"{count:,} of {total:,} pictures lose over a quarter of their area, because every "
                f"bucket must hold whole global batches of {self.plan.slots:,}. Use a smaller "
                "global batch or more data.",
                stacklevel=5,
            )


class ValSchedule(Schedule):
    """A position's `rows` counts this rank's batches, and the pass ends with epoch 0."""

    def __init__(
        self, selection: Selection, buckets: Grouping, topology: Topology, *, batch_size: int
    ) -> None:
        super().__init__(selection, buckets, topology)
        self.plan = ValPlan(selection.population, batch_size=batch_size, **topology._asdict())

    def length(self, position: Position) -> int:
        return self.plan.steps

    def after(self, position: Position, batches: int = 1) -> Position:
        return Position(*divmod(position.rows + batches, self.plan.steps))

    def positions(self, start: Position, stride: int = 1) -> Iterator[Position]:
        first = start.epoch * self.plan.steps + start.rows
        return (Position(0, batch) for batch in range(first, self.plan.steps, stride))

    def step(self, position: Position) -> Step:
        return self.plan.step(position.rows)

    def _successors(self, position: Position) -> Iterator[int]:
        return self.plan.successors(int(self.step(position).samples[-1]))

    def _seed_key(self, position: Position) -> int:
        return derive("validation")
