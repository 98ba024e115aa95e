"""A real training stream that opens no shard. Only this file knows how its plan is laid out."""

import warnings
from collections.abc import Iterator
from functools import cached_property
from typing import Any, NamedTuple, cast

import numpy as np
from numpy.typing import NDArray

from shardpipe.formats.names import kind_of
from shardpipe.manifest.read import Manifest
from shardpipe.plan.buckets import cropped, fills
from shardpipe.plan.draws import Ints
from shardpipe.plan.population import tally
from shardpipe.plan.segment import PlannedBatch, Segment
from shardpipe.plan.state import Position
from shardpipe.schedule.job import Row
from shardpipe.schedule.schedule import TrainSchedule
from shardpipe.schedule.selection import Selection
from shardpipe.storage.cache.unpacked import UnpackedShards
from shardpipe.storage.reader import Reader
from shardpipe.stream.train import TrainStream

NEARBY = 16  # steps at a time in the search for a sample


class Fates(NamedTuple):
    """What an epoch does with each of the selection's samples."""

    bucket: Ints
    moved: NDArray[np.bool_]  # from its nearest bucket
    crop: NDArray[np.float32]  # the share of its area that is lost
    enlarged: NDArray[np.bool_]


class _Unchecked(Selection):
    @cached_property
    def refused(self) -> list[tuple[str, Ints]]:
        """Each reason, with the manifest's numbers of all the samples that it leaves out."""
        return []

    def _leave_out(self, samples: Ints, reason: str) -> None:
        super()._leave_out(samples, reason)
        self.refused.append((reason, samples))

    def check(self) -> None:
        """The shards may be on another machine, and need no room in this one's cache."""
        self.shards = []


class _Stream(TrainStream):
    def _select(self, source: Any) -> Selection:
        return _Unchecked(Manifest(source), self.fields, True, self._grouping)


class DryRun:
    """One epoch, seen from all ranks. Samples have the selection's numbers, not the manifest's."""

    def __init__(self, epoch: int, world_size: int, **arguments: Any) -> None:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # the report says the same
            self._stream = _Stream(**arguments, rank=0, world_size=world_size)
        self._schedule = cast(TrainSchedule, self._stream._schedule())
        self.selection = cast(_Unchecked, self._schedule.selection)
        self.manifest, self.population = self.selection.manifest, self.selection.population
        self.plan, self.epoch, self.world_size = self._schedule.plan, epoch, world_size
        self.batch_sizes = self._stream._batch_sizes
        self.borders = self.plan.first_borders()
        self.steps = self._stream.steps_per_epoch
        self.batches_per_step = self._stream.batches_per_step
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
        for visits in self._segment()._sequence.chunks():
            if len(found := np.flatnonzero(visits == sample)):
                break
            before += len(visits)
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
        for visits in segment._sequence.chunks():
            bucket[visits] = labels[done : done + len(visits)]
            done += len(visits)
        shape_of, shapes, nearest = population.shape_of, population.shapes, population.nearest
        moved = bucket != nearest.astype(bucket.dtype)[shape_of]
        if not (buckets := population.buckets):
            return Fates(bucket, moved, np.zeros(len(bucket), np.float32), np.zeros_like(moved))
        # Few pictures move, so all the others are worked out once for each shape.
        crop = cropped(buckets, shapes, nearest).astype(np.float32)[shape_of]
        enlarged = (~fills(buckets, shapes, nearest))[shape_of]
        crop[moved] = cropped(buckets, shapes[shape_of[moved]], bucket[moved])
        enlarged[moved] = ~fills(buckets, shapes[shape_of[moved]], bucket[moved])
        return Fates(bucket, moved, crop, enlarged)

    @cached_property
    def shapes(self) -> list[list[int] | None]:
        """Of each bucket: (height, width) or an array's shape, or None if there are no buckets."""
        population = self.population
        if population.buckets:
            return [list(size) for size in population.buckets.sizes]
        if not self._stream.buckets:
            return [None]
        used = np.flatnonzero(population.counts)
        firsts = used[np.unique(population.nearest[used], return_index=True)[1]]
        return [list(self.manifest.shape(number)) for number in firsts]

    def bucket_name(self, bucket: int) -> str:
        shape = self.shapes[bucket]
        if shape is None:
            return "all"
        return f"{shape[1]}x{shape[0]}" if self.has_pictures else str(tuple(shape))

    @property
    def has_pictures(self) -> bool:
        return "picture" in map(kind_of, self.selection._shaped)

    @property
    def picture_name(self) -> str | None:
        """The batch key of the picture that picks the bucket."""
        members, shaped = self.selection.members, self.selection._shaped
        return next((name for name in members if members[name] == shaped), None)

    def picture_counts(self) -> Ints:
        """How many samples have each of the manifest's shapes, as their main picture's."""
        assert self.selection._shape_of is not None
        return tally(self.selection._shape_of, len(self.manifest.shape_sides))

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
        return list(self.selection.rows(samples, [0] * len(samples)))

    def reader(self) -> Reader:
        return Reader(UnpackedShards.reserve(self.manifest.shards, None, None))

    def _segment(self) -> Segment:
        return self.plan.segment(Position(self.epoch))

    def _lanes(self, step: int) -> Iterator[PlannedBatch]:
        epoch, step = divmod(step, self.steps)
        return iter(self.plan.whole_step(Position(epoch), step))
