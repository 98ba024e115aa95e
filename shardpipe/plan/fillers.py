"""Picks the samples of filler rows: those that top up a step, and those that replace a failure.

`valid` keeps a filler out of the loss, but not out of batch norm, mixup or a contrastive loss's
negatives. So the fillers of a step differ from each other and from its valid rows, as far as there
are samples. They depend on the whole step and not on a rank, so every topology gets the same.
"""

from collections.abc import Iterator
from itertools import chain, cycle, islice

import numpy as np
from numpy.typing import NDArray

from shardpipe.arrays import CHUNK, Ints
from shardpipe.plan.buckets import refusals
from shardpipe.plan.draws import derive, golden_stride
from shardpipe.plan.population import Population, is_rare
from shardpipe.plan.segment import PlannedBatch

OWN_SPARES = 4  # tried for a row before it turns to samples that other rows may take too


def with_distinct_fillers(
    population: Population, batches: list[PlannedBatch], key: int
) -> list[PlannedBatch]:
    """The batches of one step, with new samples in the rows that are not valid."""
    if all(batch.valid.all() for batch in batches):
        return batches
    taken = _samples_in(population, [batch.samples[batch.valid] for batch in batches])
    filled = [batch._replace(samples=batch.samples.copy()) for batch in batches]
    for bucket in dict.fromkeys(batch.bucket for batch in batches if not batch.valid.all()):
        group = [batch for batch in filled if batch.bucket == bucket]
        count = sum(np.count_nonzero(~batch.valid) for batch in group)
        fresh = _unused(population, bucket, key, taken, int(count))
        taken.update(fresh)
        # Where the samples run out, each is repeated about equally often.
        used = [visit for batch in group for visit in batch.samples[batch.valid].tolist()]
        fillers = cycle(fresh + used or group[0].samples.tolist())
        for batch in group:
            batch.samples[~batch.valid] = [next(fillers) for _ in batch.samples[~batch.valid]]
    return filled


class Spares:
    """The samples that may replace a failure in each row of a step, best first.

    No rank knows which rows failed on another, so every row has first choices of its own.
    """

    def __init__(self, population: Population, batches: list[PlannedBatch], key: int) -> None:
        self._population, self._batches, self._key = population, batches, key
        self._starts = np.cumsum([0, *(len(batch.samples) for batch in batches)]).tolist()
        self._taken = _samples_in(population, [batch.samples for batch in batches])
        self._fresh: dict[int, list[int]] = {}  # by bucket

    def for_row(self, lane: int, row: int) -> Iterator[int]:
        batch, rows = self._batches[lane], self._starts[-1]
        if batch.bucket not in self._fresh:
            self._fresh[batch.bucket] = _unused(
                self._population, batch.bucket, self._key, self._taken, OWN_SPARES * rows
            )
        fresh, slot = self._fresh[batch.bucket], self._starts[lane] + row
        turn = slot % max(1, len(fresh))
        yield from chain(fresh[slot::rows], fresh[turn:], fresh[:turn])
        yield from np.roll(batch.samples, -row).tolist()
        yield from any_sample(self._population, batch.bucket, self._key, slot)


def any_sample(population: Population, bucket: int, key: int, turn: int = 0) -> Iterator[int]:
    """Every sample, bucket by bucket, starting with those that suit this one.

    A row comes to another stored shape only when no sample of its own is sound. All rows of its
    batch then come to the same one, so they still stack, and each begins `turn` samples into it.
    Clips that are too short for the bucket come last, the longest of them first.
    """
    yield from _suitable(population, bucket, key)
    sizes = population.bucket_sizes
    others = np.argsort(-sizes, kind="stable").tolist()
    if population.buckets and (frames := population.buckets.frames):
        others.sort(key=lambda other: -min(frames[other], frames[bucket]))
    for other in others:
        samples = _nearest_to(population, other, key)
        passed = list(islice(samples, turn % max(1, int(sizes[other]))))
        yield from chain(samples, passed)


def spares_in_pack(population: Population, visit: int, step: Ints, key: int) -> Iterator[int]:
    """What may replace a failure in a pack, best first. `step` has the visits of all its rows.

    Those that are longer come last. They are kept only in a pack that would otherwise be empty.
    """
    key, taken = derive(key, visit), _samples_in(population, [step])
    fits = population.shapes[:, 0] <= population.lengths(np.array([visit % len(population)]))
    yield from (sample for sample in _search(population, fits, key) if sample not in taken)
    yield from (sample for sample in sorted(taken) if fits[population.shape_of[sample]])
    yield from _search(population, ~fits, key)


def _samples_in(population: Population, visits: list[Ints]) -> set[int]:
    return set((np.concatenate(visits) % len(population)).tolist())


def _unused(
    population: Population, bucket: int, key: int, taken: set[int], count: int
) -> list[int]:
    return list(islice((s for s in _suitable(population, bucket, key) if s not in taken), count))


def _suitable(population: Population, bucket: int, key: int) -> Iterator[int]:
    """A bucket's samples, and then those that fit it too: its tier's pictures, or shorter ones."""
    buckets, nearest = population.buckets, population.nearest
    if buckets is None or population.pinned:
        for other in range(bucket, -1, -1) if population.edges else [bucket]:
            yield from _nearest_to(population, other, key)
        return
    allowed = np.ones(len(nearest), np.bool_)
    for broken in refusals(buckets, population.shapes, np.full(len(nearest), bucket)).values():
        allowed &= ~broken
    tier = [other for other in range(len(buckets)) if buckets.tiers[other] == buckets.tiers[bucket]]
    for other in sorted(tier, key=lambda other: abs(other - bucket)):
        yield from _nearest_to(population, other, key, allowed)


def _nearest_to(
    population: Population, bucket: int, key: int, allowed: NDArray[np.bool_] | None = None
) -> Iterator[int]:
    """A bucket's samples, shuffled. `allowed` says for each shape whether to take those of it."""
    if not population.bucket_sizes[bucket]:
        return
    if is_rare(population.bucket_sizes[bucket], len(population)):
        found = population.rare_samples[bucket]
        if allowed is not None:
            found = found[allowed[population.shape_of[found]]]
        yield from _shuffled(found, key)
    else:
        shapes = population.nearest == bucket
        yield from _search(population, shapes if allowed is None else shapes & allowed, key)


def _search(population: Population, shapes: NDArray[np.bool_], key: int) -> Iterator[int]:
    """The samples of some shapes, from a random chunk on. It goes only as far as it is read."""
    left, chunks = int(population.counts[shapes].sum()), -(-len(population) // CHUNK)
    for turn in range(chunks):
        if not left:
            return
        start = (key + turn) % chunks * CHUNK
        found = start + np.flatnonzero(shapes[population.shape_of[start : start + CHUNK]])
        left -= len(found)
        yield from _shuffled(found, key // chunks)


def _shuffled(samples: Ints, key: int) -> Iterator[int]:
    """In strides, since neighbours are often of one class."""
    count, stride = len(samples), golden_stride(len(samples) or 1)
    return (int(samples[(key + turn * stride) % count]) for turn in range(count))
