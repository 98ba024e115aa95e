"""A run's plan, seen from all ranks: an epoch of training, or a validation pass.

It opens no shard. The other files ask it for steps, and for what becomes of each visit: its bucket,
and the part of its image that is cut off or the padding that is added.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from functools import cached_property
from itertools import count, starmap
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardpipe.arrays import CHUNK, Ints
from shardpipe.codecs.table import codec_for, is_spatial
from shardpipe.codecs.video.codec import VideoCodec
from shardpipe.decode.recipe import Recipe
from shardpipe.fields import Choices, has_video
from shardpipe.geometry import Geometry
from shardpipe.inspection.losses import compute_losses, is_enlarged, loss_kind
from shardpipe.job import Row
from shardpipe.plan.borders import Borders
from shardpipe.plan.packed import PackedSegment, PackedValPlan
from shardpipe.plan.population import Population, tally
from shardpipe.plan.position import Position
from shardpipe.plan.segment import PlannedBatch, Segment
from shardpipe.schedule.batch_sizes import stored_shapes
from shardpipe.schedule.schedule import EndlessSchedule, Schedule, Topology
from shardpipe.schedule.source import ValSource
from shardpipe.selection.layout import has_only_views
from shardpipe.selection.samples import Selection

SEARCH_STEPS = 16  # steps at a time in the search for a visit


class Outcomes(NamedTuple):
    """What a run does with some visits."""

    visit: Ints
    bucket: Ints
    moved: NDArray[np.bool_]  # from its nearest bucket
    loss: NDArray[np.float32]  # the share that the run's `loss` names, or 0
    enlarged: NDArray[np.bool_]

    def at(self, rows: Ints | slice) -> "Outcomes":
        visit, bucket, moved, loss, larger = self
        return Outcomes(visit[rows], bucket[rows], moved[rows], loss[rows], larger[rows])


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
        self.parts = [InspectedSource(own, recipe) for own in self.selection.parts]
        self.manifests = list({id(part.manifest): part.manifest for part in self.parts}.values())
        is_uncut = self.grouping.measured or recipe.crop.keeps_whole
        self.loss = None if is_uncut else loss_kind(recipe.crop)

    @abstractmethod
    def step(self, step: int) -> Iterator[tuple[int, PlannedBatch]]:
        """The rank and rows of each batch of one of its `steps`."""

    @abstractmethod
    def fillers(self) -> Ints:
        """Those of each bucket."""

    @abstractmethod
    def _visits(self) -> Iterator[tuple[Ints, Ints]]:
        """All of them with their buckets, chunk by chunk."""

    def packs(self, step: int) -> list[Ints]:
        """Under `Packs`: for each batch that `step` gives, the pack of each row."""
        return []

    def rows_by_rank(self, steps: range) -> tuple[Ints, Ints]:
        """The rank and visit of every row of some steps."""
        ranks, batches = zip(*(pair for step in steps for pair in self.step(step)), strict=True)
        rows = [batch.samples for batch in batches]
        return np.repeat(ranks, list(map(len, rows))), np.concatenate(rows)

    @cached_property
    def outcomes(self) -> Outcomes:
        """Those of all visits."""
        chunks = [self.outcomes_of(*chunk) for chunk in self._visits()]
        return Outcomes(*map(np.concatenate, zip(*chunks, strict=True)))

    @cached_property
    def visit_lengths(self) -> NDArray[Any]:
        """The length of each of the `outcomes`, where samples are grouped or packed by it."""
        if self.population.budget:
            return self.population.lengths(self.outcomes.visit % len(self.population))
        lengths = np.concatenate([part.lengths() for part in self.selection.parts])
        return np.asarray(lengths[self.outcomes.visit % len(lengths)])

    def outcomes_of(self, visits: Ints, bucket: Ints) -> Outcomes:
        population = self.population
        shape_of = population.shape_of[visits % len(population)]
        moved = bucket != population.nearest[shape_of]
        visits = visits.astype(np.int32) if visits.max() < 1 << 31 else visits
        if not (buckets := population.buckets):
            return Outcomes(visits, bucket, moved, np.zeros(len(moved), np.float32), moved & False)
        loss, larger = self._in_nearest[0][shape_of], self._in_nearest[1][shape_of]
        crop, movers = self.recipe.crop, population.shapes[shape_of[moved]]
        loss[moved] = compute_losses(crop, buckets, movers, bucket[moved])
        larger[moved] = is_enlarged(crop, buckets, movers, bucket[moved])
        return Outcomes(visits, bucket, moved, loss, larger)

    @cached_property
    def shapes(self) -> list[list[int] | None]:
        """Of each bucket."""
        return _bucket_shapes(self.population, self.parts[0].selection)

    def nearest_sizes(self) -> Ints:
        """The visits of each bucket, if none moved."""
        population = self.population
        shapes = population.shape_of[self.outcomes.visit % len(population)]
        return np.bincount(population.nearest[shapes], minlength=population.bucket_count)

    def bucket_name(self, bucket: int) -> str:
        return _name_bucket(self.parts[0].selection, int(bucket), self.shapes[bucket])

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
        """Each shape's loss, and whether it is enlarged. Few images move from there."""
        population = self.population
        assert population.buckets
        arguments = self.recipe.crop, population.buckets, population.shapes, population.nearest
        return compute_losses(*arguments).astype(np.float32), is_enlarged(*arguments)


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
        self.sizes, steps = self._count()
        self.steps = range(start.step, start.step + steps)
        self.first_of_epoch = start.first_step or 0
        # [lane, part]: a step's rows go to the ranks in turn, a batch at a time.
        turns = np.tile(np.arange(self.world_size), self.batches_per_step)
        self._ranks = turns.reshape(self.plan.step_size.lanes, -1)

    @cached_property
    def borders(self) -> Borders:
        return self.plan.borders(self._start)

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
        """That of one of the `outcomes`. It is about as far into the epoch, so start there."""
        visit, guess = (
            self.outcomes.visit[index],
            index * len(self.steps) // len(self.outcomes.visit),
        )
        starts = sorted(
            range(0, len(self.steps), SEARCH_STEPS), key=lambda start: abs(start - guess)
        )
        return next(
            step
            for start in starts
            for step in self.steps[start : start + SEARCH_STEPS]
            if any(visit in batch.samples[batch.valid] for batch in self.lanes(step))
        )

    def _count(self) -> tuple[Ints, int]:
        """The visits of each bucket, and the steps."""
        return self.borders.sizes, self.borders.steps

    def _visits(self) -> Iterator[tuple[Ints, Ints]]:
        segment = self.plan.segment(self._start)
        assert isinstance(segment, Segment)
        for start, visits in zip(count(0, CHUNK), segment.sequence.visits()):
            yield visits, segment.labels[start : start + len(visits)]

    def lanes(self, step: int) -> list[PlannedBatch]:
        """The batches of a step, each over all the ranks that share it."""
        return self.plan.whole_step(self._start, step - self.steps.start)


class PackedRun(TrainRun):
    """The same under `Packs`, where the batches of a step differ in their number of rows."""

    rows_by_rank = DryRun.rows_by_rank

    def step(self, step: int) -> Iterator[tuple[int, PlannedBatch]]:
        batches = starmap(self._segment.batch, self._places(step))
        return zip(self._ranks.ravel().tolist(), batches, strict=True)

    def packs(self, step: int) -> list[Ints]:
        return list(starmap(self._segment.packs, self._places(step)))

    def fillers(self) -> Ints:
        return np.array([sum((~batch.valid).sum() for batch in self.lanes(self.steps[-1]))])

    @cached_property
    def _segment(self) -> PackedSegment:
        segment = self.plan.segment(self._start)
        assert isinstance(segment, PackedSegment)
        return segment

    def _places(self, step: int) -> list[tuple[int, int, int]]:
        """For each batch of a step: the plan's batch, which part of that it is, and of how many."""
        lanes, parts = self._ranks.shape
        first = (step - self.steps.start) * lanes
        return [(first + lane, part, parts) for lane, part in np.ndindex(lanes, parts)]

    def _count(self) -> tuple[Ints, int]:
        return np.array([len(self._segment.sequence)]), self._segment.steps

    def _visits(self) -> Iterator[tuple[Ints, Ints]]:
        chunks = self._segment.sequence.visits()
        return ((visits, np.zeros(len(visits), np.uint8)) for visits in chunks)


class ValRun(DryRun):
    """A pass, with the plan of every rank."""

    def __init__(self, source: ValSource, world_size: int, recipe: Recipe) -> None:
        schedules = [source.schedule(Topology(rank, world_size)) for rank in range(world_size)]
        super().__init__(schedules[0], Position(), recipe, source.batch_sizes)
        self._plans = [schedule.plan for schedule in schedules]
        self.sizes, self.steps = self.population.bucket_sizes, range(self._plans[0].steps)

    def step(self, step: int) -> Iterator[tuple[int, PlannedBatch]]:
        return enumerate(plan.step(step) for plan in self._plans)

    def packs(self, step: int) -> list[Ints]:
        return [plan.packs(step) for plan in self._plans if isinstance(plan, PackedValPlan)]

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


class InspectedSource:
    """The samples of one manifest. They have the selection's numbers."""

    def __init__(self, selection: Selection, recipe: Recipe) -> None:
        self.selection, self.manifest, self.recipe = selection, selection.manifest, recipe

    @cached_property
    def picture(self) -> Choices:
        """The one to show: the main image or, without one, that of the first `Picture` field."""
        if self.crops_picture:
            return self.selection.shaped
        own = (name for name, field in self.recipe.fields.items() if field.own_crop)
        return next(filter(None, map(self.selection.members.get, own)), ())

    @cached_property
    def crops_picture(self) -> bool:
        """Whether there is a main image, which gets the stream's crop and flip."""
        shaped, fields = self.selection.shaped, self.recipe.fields
        is_picture = any(map(is_spatial, shaped)) or bool(shaped and has_video(fields))
        return (is_picture or bool(shaped and self.recipe.main_array)) and not has_only_views(
            fields
        )

    def picture_counts(self) -> Ints:
        """How many samples have each of the manifest's shapes, as their `picture`'s."""
        sizes = self.selection.picture_sizes
        counts: Ints = tally(self._picture_shapes, len(sizes)) * sizes.all(axis=1)
        return counts  # without the samples that lack one

    def stored(self, samples: Ints) -> Ints:
        """The manifest's numbers for samples."""
        return self.selection.view.numbers(samples)

    def geometry(self, sample: int, bucket: int, seed: int) -> Geometry:
        """Of a sample's `picture`, as the stream would crop and flip it on one visit."""
        height, width = self.selection.picture_sizes[self._picture_shapes[sample]].tolist()
        size = max(1, height), max(1, width)
        if not self.crops_picture:
            return Geometry.whole(size, size)
        target = self.selection.grouping.bucket(bucket).target or size
        return self.recipe.crop(size, target, seed, self.recipe.flips(seed))

    @cached_property
    def _picture_shapes(self) -> Ints:
        selection = self.selection
        if self.picture == selection.shaped and selection.shape_of is not None:
            return selection.shape_of
        return selection.shapes_of(self.picture)


def _bucket_shapes(population: Population, selection: Selection) -> list[list[int] | None]:
    """(height, width) or a stored shape, or None where samples of any shape may meet."""
    if population.buckets:
        return [list(size) for size in population.buckets.sizes]
    by_length, grouping = population.edges or population.budget, selection.grouping
    if by_length or not (grouping.splits or grouping.measured):
        return [None] * population.bucket_count
    return list(map(list, stored_shapes(population)))


def _name_bucket(selection: Selection, number: int, shape: list[int] | None) -> str:
    """Such as "448x256", "448x256x33" for 33 frames, "(4, 32, 56)" or "up to 512"."""
    grouping = selection.grouping
    bucket = grouping.bucket(number)
    if grouping.budget:
        return f"packs of {grouping.budget:,}"
    if shape is None:
        return "all" if bucket.edge is None else f"up to {bucket.edge:,}"
    if bucket.frames:
        return f"{shape[1]}x{shape[0]}x{bucket.frames}"
    if grouping.measured:
        return codec_for(selection.members[grouping.measured][0]).describe(tuple(shape))
    codec = VideoCodec() if grouping.videos else codec_for(selection.shaped[0])
    return codec.describe(tuple(shape))
