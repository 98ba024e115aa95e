"""A training run's plan, seen from all ranks. Only this file knows how a plan is laid out."""

from collections.abc import Iterator
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardpipe.codecs.table import is_spatial
from shardpipe.crops import CropArgument
from shardpipe.decode.recipe import Recipe
from shardpipe.fields import Choices, Fields, Picture, has_video
from shardpipe.geometry import Geometry
from shardpipe.inspection.losses import enlarged, loss_of, losses
from shardpipe.inspection.names import bucket_name, bucket_shapes
from shardpipe.manifest.read import Manifest
from shardpipe.plan.draws import Ints
from shardpipe.plan.population import tally
from shardpipe.plan.position import Position
from shardpipe.plan.segment import PlannedBatch, Segment
from shardpipe.schedule.grouping import grouping_of
from shardpipe.schedule.layout import has_only_views
from shardpipe.schedule.rows import Row
from shardpipe.schedule.schedule import Topology
from shardpipe.schedule.selection import Selection
from shardpipe.schedule.source import TrainSource
from shardpipe.storage.cache.unpacked import UnpackedShards
from shardpipe.storage.reader import Reader
from shardpipe.views.view import View

NEARBY = 16  # steps at a time in the search for a sample


class Fates(NamedTuple):
    """What an epoch does with each of the selection's samples."""

    bucket: Ints
    moved: NDArray[np.bool_]  # from its nearest bucket
    loss: NDArray[np.float32]  # the share that the run's `loss` names, or 0
    enlarged: NDArray[np.bool_]


class DryRun:
    """One epoch, seen from all ranks. Samples have the selection's numbers, not the manifest's.

    The arguments after `world_size` are those of `TrainStream`. No shard is opened.
    """

    def __init__(
        self,
        epoch: int,
        world_size: int,
        *,
        source: str,
        buckets: object = None,
        fields: Fields | None = None,
        crop: CropArgument = "center",
        flip: bool = False,
        **order: Any,
    ) -> None:
        self.epoch, self.world_size, self.manifest = epoch, world_size, Manifest(source)
        grouping = grouping_of(buckets, fields)
        self.recipe = Recipe.from_arguments(
            grouping,
            decode=True,
            crop=crop,
            flip=flip,
            fields=fields,
            transform=None,
            batch_transform=None,
            on_error="raise",
        )
        self.loss = None if grouping.measured else loss_of(self.recipe.crop)
        self.refused: list[tuple[str, Ints]] = []  # each reason, with the manifest's numbers
        self.selection = Selection(
            View(self.manifest), fields, True, grouping, lambda *out: self.refused.append(out)
        )
        planned = TrainSource(self.selection, **order)
        schedule = self._schedule = planned.schedule(Topology(0, world_size)).at(Position())
        self.population, self.batch_sizes = self.selection.population, planned.batch_sizes
        self.plan, self.batches_per_step = schedule.plan, schedule.batches_per_step
        self.borders = self.plan.first_borders()
        self.steps = self.plan.steps(Position())
        # [lane, part]: a step's rows go to the ranks in turn, a batch at a time.
        turns = np.tile(np.arange(world_size), self.batches_per_step)
        self._ranks = turns.reshape(self.plan.step_size.lanes, -1)

    def step(self, step: int) -> Iterator[tuple[int, PlannedBatch]]:
        """The rank and rows of each batch of one of the run's steps, counted over all epochs."""
        for ranks, (bucket, samples, valid) in zip(self._ranks, self._lanes(step), strict=True):
            samples, valid = samples.reshape(len(ranks), -1), valid.reshape(len(ranks), -1)
            for part, rank in enumerate(ranks.tolist()):
                yield rank, PlannedBatch(bucket, samples[part], valid[part])

    def rows_by_rank(self, steps: range) -> tuple[Ints, Ints]:
        """The rank and sample of every row of some steps: `step` in bulk."""
        batches = [batch.samples for step in steps for batch in self._lanes(step)]
        parts = self._ranks.shape[1]
        lengths = np.repeat([len(batch) // parts for batch in batches], parts)
        return np.tile(self._ranks.ravel(), len(steps)).repeat(lengths), np.concatenate(batches)

    def epoch_steps(self) -> range:
        return range(self.epoch * self.steps, (self.epoch + 1) * self.steps)

    def step_of(self, sample: int) -> int:
        """A sample comes about as far into the epoch as it is in the sequence, so start there."""
        before = 0
        for samples in self._segment().sequence.samples(len(self.population)):
            if len(found := np.flatnonzero(samples == sample)):
                break
            before += len(samples)
        guess = (before + int(found[0])) * self.steps // len(self.population)
        starts = sorted(range(0, self.steps, NEARBY), key=lambda start: abs(start - guess))
        return next(
            step
            for start in starts
            for step in self.epoch_steps()[start : start + NEARBY]
            if any(sample in batch.samples[batch.valid] for batch in self._lanes(step))
        )

    @cached_property
    def fates(self) -> Fates:
        population, segment = self.population, self._segment()
        labels = segment.labels.between(0, len(population))
        bucket, done = np.empty_like(labels), 0
        for samples in segment.sequence.samples(len(population)):
            bucket[samples] = labels[done : done + len(samples)]
            done += len(samples)
        shape_of, shapes, nearest = population.shape_of, population.shapes, population.nearest
        moved = bucket != nearest.astype(bucket.dtype)[shape_of]
        if not (buckets := population.buckets):
            return Fates(bucket, moved, np.zeros(len(bucket), np.float32), np.zeros_like(moved))
        # Few pictures move, so all the others are worked out once for each shape.
        crop, movers = self.recipe.crop, shapes[shape_of[moved]]
        loss = losses(crop, buckets, shapes, nearest).astype(np.float32)[shape_of]
        larger = enlarged(crop, buckets, shapes, nearest)[shape_of]
        loss[moved] = losses(crop, buckets, movers, bucket[moved])
        larger[moved] = enlarged(crop, buckets, movers, bucket[moved])
        return Fates(bucket, moved, loss, larger)

    @cached_property
    def shapes(self) -> list[list[int] | None]:
        """Of each bucket."""
        return bucket_shapes(self.population, self.selection)

    def bucket_name(self, bucket: int) -> str:
        return bucket_name(self.selection, int(bucket), self.shapes[bucket])

    @cached_property
    def picture(self) -> Choices:
        """The one to show: the main picture or, without one, that of the first `Picture` field."""
        if self.crops_picture:
            return self.selection.shaped
        own = (name for name, field in self.recipe.fields.items() if isinstance(field, Picture))
        return next(filter(None, map(self.selection.members.get, own)), ())

    @cached_property
    def crops_picture(self) -> bool:
        """Whether there is a main picture, which gets the stream's crop and flip."""
        is_picture = any(map(is_spatial, self.selection.shaped)) or has_video(self.recipe.fields)
        return is_picture and not has_only_views(self.recipe.fields)

    def picture_counts(self) -> Ints:
        """How many samples have each of the manifest's shapes, as their `picture`'s."""
        return tally(self._picture_shapes, len(self.manifest.shape_sides))

    def stored(self, samples: Ints) -> Ints:
        """The manifest's numbers for samples."""
        kept = self.selection.samples
        return samples if kept is None else kept[samples].astype(np.int64)

    def selected(self, stored: int) -> int | None:
        """The reverse, or None for a sample that is left out."""
        kept = self.selection.samples
        found = [stored] if kept is None else np.flatnonzero(kept == stored).tolist()
        return found[0] if found else None

    def rows(self, samples: Ints) -> list[Row]:
        """With the seeds that they have in this epoch."""
        seeds = self._schedule.seeds(Position(self.epoch), samples)
        return list(self.selection.rows(samples, seeds))

    def geometry(self, sample: int, row: Row) -> Geometry:
        """Of a sample's `picture`, as the stream would crop and flip it in this epoch."""
        height, width = self.manifest.shape_sides[self._picture_shapes[sample], :2].tolist()
        size = max(1, height), max(1, width)
        if not self.crops_picture:
            return Geometry.whole(size, size)
        target = self.selection.grouping.bucket(self.fates.bucket[sample]).target or size
        return self.recipe.crop(size, target, row.seed, self.recipe.flips(row.seed))

    def reader(self) -> Reader:
        return Reader(UnpackedShards.reserve(self.manifest.shards, None, None))

    @cached_property
    def _picture_shapes(self) -> Ints:
        selection = self.selection
        if self.picture == selection.shaped and selection.shape_of is not None:
            return selection.shape_of
        return selection.shapes_of(self.picture)

    def _segment(self) -> Segment:
        return self.plan.segment(Position(self.epoch))

    def _lanes(self, step: int) -> Iterator[PlannedBatch]:
        epoch, step = divmod(step, self.steps)
        return iter(self.plan.whole_step(Position(epoch), step))
