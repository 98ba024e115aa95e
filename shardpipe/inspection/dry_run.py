"""A run's plan, seen from all ranks. Only this file and the next know how a plan is laid out."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardpipe.decode.recipe import Recipe
from shardpipe.inspection.losses import enlarged, loss_of, losses
from shardpipe.inspection.names import bucket_name, bucket_shapes
from shardpipe.inspection.part import Part
from shardpipe.plan.draws import Ints
from shardpipe.plan.position import Position
from shardpipe.plan.segment import PlannedBatch
from shardpipe.schedule.rows import Row
from shardpipe.schedule.schedule import Schedule


class Fates(NamedTuple):
    """What a run does with some visits."""

    visit: Ints
    bucket: Ints
    moved: NDArray[np.bool_]  # from its nearest bucket
    loss: NDArray[np.float32]  # the share that the run's `loss` names, or 0
    enlarged: NDArray[np.bool_]

    def at(self, rows: Ints | slice) -> "Fates":
        visit, bucket, moved, loss, larger = self
        return Fates(visit[rows], bucket[rows], moved[rows], loss[rows], larger[rows])


class DryRun(ABC):
    """An epoch or a pass. Samples have the selection's numbers, not a manifest's.

    Attributes:
        steps: Their numbers in the run.
        sizes: The visits of each bucket.
    """

    steps: range
    sizes: Ints
    batches_per_step, first_of_epoch = 1, 0  # the second is a step

    def __init__(
        self, schedule: Schedule, start: Position, recipe: Recipe, batch_sizes: tuple[int, ...]
    ) -> None:
        self._schedule, self._start, self.epoch = schedule, start, start.epoch
        self.recipe, self.batch_sizes = recipe, batch_sizes
        self.selection, self.world_size = schedule.selection, schedule.topology.world_size
        self.population, self.grouping = self.selection.population, self.selection.grouping
        self.parts = [Part(own, recipe) for own in self.selection.parts]
        self.manifests = list({id(part.manifest): part.manifest for part in self.parts}.values())
        self.loss = None if self.grouping.measured else loss_of(recipe.crop)

    @abstractmethod
    def step(self, step: int) -> Iterator[tuple[int, PlannedBatch]]:
        """The rank and rows of each batch of one of its `steps`."""

    @abstractmethod
    def fillers(self) -> Ints:
        """Those of each bucket."""

    @abstractmethod
    def _visits(self) -> Iterator[tuple[Ints, Ints]]:
        """All of them with their buckets, chunk by chunk."""

    def rows_by_rank(self, steps: range) -> tuple[Ints, Ints]:
        """The rank and visit of every row of some steps."""
        ranks, batches = zip(*(pair for step in steps for pair in self.step(step)), strict=True)
        rows = [batch.samples for batch in batches]
        return np.repeat(ranks, list(map(len, rows))), np.concatenate(rows)

    @cached_property
    def fates(self) -> Fates:
        """Those of all visits."""
        chunks = [self.fates_of(*chunk) for chunk in self._visits()]
        return Fates(*map(np.concatenate, zip(*chunks, strict=True)))

    def fates_of(self, visits: Ints, bucket: Ints) -> Fates:
        population = self.population
        shape_of = population.shape_of[visits % len(population)]
        moved = bucket != population.nearest[shape_of]
        visits = visits.astype(np.int32) if visits.max() < 1 << 31 else visits
        if not (buckets := population.buckets):
            return Fates(visits, bucket, moved, np.zeros(len(moved), np.float32), moved & False)
        loss, larger = self._in_nearest[0][shape_of], self._in_nearest[1][shape_of]
        crop, movers = self.recipe.crop, population.shapes[shape_of[moved]]
        loss[moved] = losses(crop, buckets, movers, bucket[moved])
        larger[moved] = enlarged(crop, buckets, movers, bucket[moved])
        return Fates(visits, bucket, moved, loss, larger)

    @cached_property
    def shapes(self) -> list[list[int] | None]:
        """Of each bucket."""
        return bucket_shapes(self.population, self.parts[0].selection)

    def bucket_name(self, bucket: int) -> str:
        return bucket_name(self.parts[0].selection, int(bucket), self.shapes[bucket])

    def owners(self, visits: Ints) -> tuple[Ints, Ints]:
        """The part that each visit is to, and its sample there."""
        return self.selection.owners(visits.astype(np.int64) % len(self.population))

    def rows(self, visits: Ints) -> list[Row]:
        """With the seeds that they have in this epoch."""
        samples = visits.astype(np.int64) % len(self.population)
        return list(self.selection.rows(samples, self._schedule.seeds(self._start, visits)))

    def shard_numbers(self, visits: Ints) -> Ints:
        """Counted along the shards of all `manifests`."""
        firsts = np.cumsum([0, *(len(manifest.shards) for manifest in self.manifests)])
        owners, samples = self.owners(visits)
        numbers = np.empty(len(visits), np.int64)
        for owner, part in enumerate(self.parts):
            own, first = owners == owner, firsts[self.manifests.index(part.manifest)]
            numbers[own] = first + part.manifest.shard_numbers(part.stored(samples[own]))
        return numbers

    @cached_property
    def _in_nearest(self) -> tuple[NDArray[np.float32], NDArray[np.bool_]]:
        """Each shape's loss, and whether it is enlarged. Few pictures move from there."""
        population = self.population
        assert population.buckets
        arguments = self.recipe.crop, population.buckets, population.shapes, population.nearest
        return losses(*arguments).astype(np.float32), enlarged(*arguments)
