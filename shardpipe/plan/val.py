"""The validation order: each rank walks one stretch of the data and emits batches as they fill."""

from collections.abc import Iterator
from itertools import pairwise

import numpy as np

from shardpipe.plan.population import Population, tally
from shardpipe.plan.train import Step


class ValPlan:
    """One rank's pass. `steps` is the same on every rank: those that run out take filler steps."""

    def __init__(
        self, population: Population, *, batch_size: int, rank: int, world_size: int
    ) -> None:
        count = population.bucket_count
        self._buckets = population.nearest.astype(np.min_scalar_type(count))[population.shape_of]
        edges = [r * len(population) // world_size for r in range(world_size + 1)]
        batches = [-(-tally(self._buckets[a:b], count) // batch_size) for a, b in pairwise(edges)]
        self.steps = int(np.sum(batches, axis=1).max())

        start, stop = edges[rank : rank + 2]
        self._own_steps = int(batches[rank].sum())
        stretch = self._buckets[start : max(stop, start + 1)]  # an empty one borrows a filler
        self._samples = start + np.argsort(stretch, kind="stable")
        bucket_edges = [0, *np.cumsum(tally(stretch, count)).tolist()]
        starts = np.concatenate([np.arange(a, b, batch_size) for a, b in pairwise(bucket_edges)])
        stops = np.append(starts[1:], len(stretch))
        # A full batch is due at its last sample; short ones wait for the end of the stretch.
        due = np.where(stops - starts == batch_size, self._samples[stops - 1], stop)
        self._spans = np.stack([starts, stops], axis=1)[np.argsort(due, kind="stable")]

    def step(self, step: int) -> Step:
        """One batch of this rank. A filler step repeats the last, so it brings no new shape."""
        start, stop = self._spans[min(step, len(self._spans) - 1)]
        samples = self._samples[start:stop]
        valid = np.full(len(samples), step < self._own_steps)
        return Step(int(self._buckets[samples[0]]), samples, valid)

    def successors(self, sample: int) -> Iterator[int]:
        """The samples of the same bucket that follow one, once round the whole dataset."""
        members = np.flatnonzero(self._buckets == self._buckets[sample])
        return map(int, np.roll(members, -np.searchsorted(members, sample, "right")))
