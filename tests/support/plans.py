"""Plans over made-up populations, run through the real schedule with no file and no process."""

from dataclasses import dataclass
from itertools import islice

import numpy as np

from shardpipe.plan.buckets import Buckets, nearest, refusals
from shardpipe.plan.population import Population
from shardpipe.plan.position import Position
from shardpipe.plan.sequence import Share
from shardpipe.plan.store import NO_STORE, Store
from shardpipe.plan.train import TrainPlan
from shardpipe.schedule.batch_sizes import step_size_of
from shardpipe.schedule.schedule import Topology, TrainSchedule

BUCKETS = Buckets.for_resolution(512)


def photo_sizes(rng, count):
    """(height, width) as in real photos: a few common ratios, and a spread of others."""
    ratios = np.exp(rng.normal(0.15, 0.3, count))
    common = rng.choice([4 / 3, 3 / 2, 3 / 4, 1], count, p=[0.55, 0.2, 0.15, 0.1])
    heights = rng.choice([240, 600, 1200], count)
    widths = heights * np.where(rng.random(count) < 0.5, common, ratios)
    return np.stack([heights, widths.astype(int)], axis=1)


def population_of(sizes, buckets=BUCKETS):
    if buckets is None:
        return Population.ungrouped(len(sizes))
    shapes, shape_of = np.unique(sizes, axis=0, return_inverse=True)
    if buckets == "stored":
        return Population.stored(shape_of.ravel(), shapes)
    return Population.resized(shape_of.ravel(), shapes, buckets)


@dataclass
class World:
    """All ranks of a run. They share one plan, which is what each would work out for itself."""

    population: Population
    batch_size: tuple = (4,)
    world_size: int = 1
    per_step: int = 1
    sync: bool = True
    block: int = 8
    seed: int = 0
    sources: tuple = ()
    store: Store = NO_STORE

    def __post_init__(self):
        count = len(self.population)
        self.sources = self.sources or (Share("", count, count, self.block),)
        whole = tuple(size * self.world_size * self.per_step for size in self.batch_size)
        step_size, _ = step_size_of(self.batch_size, whole, self.world_size, self.sync)
        self.plan = TrainPlan(
            self.population, self.sources, seed=self.seed, step_size=step_size, store=self.store
        )
        self.ranks = [
            TrainSchedule(None, Topology(rank, self.world_size), self.plan, self.per_step)
            for rank in range(self.world_size)
        ]

    def batches(self, start, most=None):
        """Every rank's batch, turn by turn to the end of the epoch, and the position after."""
        turns = []
        for position in islice(self.ranks[0].positions(start), most):
            if position.epoch != start.epoch:
                break
            turns.append([rank.planned(position) for rank in self.ranks])
        return turns, self.ranks[0].after(start, len(turns))

    def epoch(self, number=0):
        return self.batches(Position(number))[0]


def rows(turns):
    return [int(visit) for turn in turns for batch in turn for visit in batch.samples]


def valid_rows(turns):
    return [int(visit) for turn in turns for batch in turn for visit in batch.samples[batch.valid]]


TIERS = Buckets.for_resolution([256, 512, 1024])
LIMITED = Buckets.for_resolution([128, 512], upscale=False, max_crop=0.3)


def random_data(rng):
    """A population and its sources: one dataset, or a mix that repeats and thins."""
    buckets = [BUCKETS, BUCKETS, TIERS, LIMITED, "stored", None][rng.integers(6)]
    sizes = photo_sizes(rng, int(rng.choice([1, 2, 7, 64, 300, 1500])))
    if buckets == "stored":
        sizes = sizes // 400 + 1
    if buckets is LIMITED:
        sizes[np.any([*refusals(buckets, sizes, nearest(buckets, sizes)).values()], axis=0)] = 600
    counts = np.unique([0, len(sizes), *rng.integers(0, len(sizes), rng.choice([0, 2]))])
    sources = tuple(
        Share(str(i), n, n if len(counts) == 2 else int(rng.integers(1, 3 * n + 1)), block)
        for i, n in enumerate(np.diff(counts).tolist())
        for block in [int(rng.choice([1, 3, 32]))]
    )
    return population_of(sizes, buckets), sources


def random_world(rng, population, sources):
    tiers = len(set(population.buckets.tiers)) if population.buckets else 1
    return World(
        population,
        batch_size=tuple(rng.choice([1, 2, 5, 16], rng.choice([1, tiers])).tolist()),
        world_size=int(rng.choice([1, 2, 3, 8, 64], p=[0.3, 0.25, 0.2, 0.2, 0.05])),
        per_step=int(rng.choice([1, 1, 3])),
        sync=bool(rng.random() < 0.6),
        sources=sources,
    )


def assert_may_be_in(population, samples, bucket):
    shapes, buckets = population.shape_of[samples], population.buckets
    if buckets is None:
        assert (population.nearest[shapes] == bucket).all()
        return
    assert {buckets.tiers[b] for b in population.nearest[shapes]} == {buckets.tiers[bucket]}
    broken = refusals(buckets, population.shapes[shapes], np.full(len(shapes), bucket))
    assert not any(pictures.any() for pictures in broken.values())
