"""Plans over made-up populations, run through the real schedule with no file and no process."""

from dataclasses import dataclass
from itertools import islice

import numpy as np

from shardpipe.plan.buckets import Buckets
from shardpipe.plan.population import Population
from shardpipe.plan.sequence import Source
from shardpipe.plan.state import Position
from shardpipe.plan.train import TrainPlan
from shardpipe.stream.pace import pace_of
from shardpipe.stream.schedule import TrainSchedule
from shardpipe.stream.topology import Topology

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

    def __post_init__(self):
        count = len(self.population)
        self.sources = self.sources or (Source("", count, count, self.block),)
        whole = tuple(size * self.world_size * self.per_step for size in self.batch_size)
        pace, _ = pace_of(self.batch_size, whole, self.world_size, self.sync)
        self.plan = TrainPlan(self.population, self.sources, seed=self.seed, pace=pace)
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
            turns.append([rank.step(position) for rank in self.ranks])
        return turns, self.ranks[0].after(start, len(turns))

    def epoch(self, number=0):
        return self.batches(Position(number))[0]


def rows(turns):
    return [int(visit) for turn in turns for batch in turn for visit in batch.samples]


def valid_rows(turns):
    return [int(visit) for turn in turns for batch in turn for visit in batch.samples[batch.valid]]
