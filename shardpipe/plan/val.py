"""The validation order: each rank walks one stretch of the data and emits batches as they fill."""

from itertools import pairwise

import numpy as np

from shardpipe.plan.population import Population, tally
from shardpipe.plan.segment import PlannedBatch


class ValPlan:
    """One rank's pass. `steps` is the same on every rank: those that run out take filler steps."""

    def __init__(
        self, population: Population, *, batch_sizes: tuple[int, ...], rank: int, world_size: int
    ) -> None:
        count, batch = population.bucket_count, population.per_bucket(batch_sizes)
        self._buckets = population.nearest.astype(np.min_scalar_type(count))[population.shape_of]
        edges = [r * len(population) // world_size for r in range(world_size + 1)]
        batches = [-(-tally(self._buckets[a:b], count) // batch) for a, b in pairwise(edges)]
        self.steps = int(np.sum(batches, axis=1).max())

        start, stop = edges[rank : rank + 2]
        self._own_steps = int(batches[rank].sum())
        stretch = self._buckets[start : max(stop, start + 1)]  # an empty one borrows a filler
        self._samples = start + np.argsort(stretch, kind="stable")
        bucket_edges = [0, *np.cumsum(tally(stretch, count)).tolist()]
        starts = np.concatenate(list(map(np.arange, bucket_edges[:-1], bucket_edges[1:], batch)))
        stops = np.append(starts[1:], len(stretch))
        # A full batch is due at its last sample; short ones wait for the end of the stretch.
        full = stops - starts == batch[self._buckets[self._samples[starts]]]
        due = np.where(full, self._samples[stops - 1], stop)
        self._spans = np.stack([starts, stops], axis=1)[np.argsort(due, kind="stable")]

    def step(self, step: int) -> PlannedBatch:
        """One batch of this rank. A filler step repeats the last, so it brings no new shape."""
        start, stop = self._spans[min(step, len(self._spans) - 1)]
        samples = self._samples[start:stop]
        valid = np.full(len(samples), step < self._own_steps)
        return PlannedBatch(int(self._buckets[samples[0]]), samples, valid)
