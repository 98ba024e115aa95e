"""The validation order: each rank walks one stretch of the data and emits batches as they fill."""

from itertools import pairwise

import numpy as np

from shardpipe.plan.counting import occurring, ranges
from shardpipe.plan.draws import Ints
from shardpipe.plan.population import Population
from shardpipe.plan.segment import PlannedBatch


class ValPlan:
    """One rank's pass. `steps` is the same on every rank: those that run out take filler steps."""

    def __init__(
        self, population: Population, *, batch_sizes: tuple[int, ...], rank: int, world_size: int
    ) -> None:
        count, batch = population.bucket_count, population.per_bucket(batch_sizes)
        nearest = population.nearest.astype(np.min_scalar_type(count))

        def buckets_of(start: int, stop: int) -> Ints:
            return nearest[population.shape_of[start:stop]]

        def batches_of(buckets: Ints) -> tuple[Ints, Ints, Ints]:
            """The buckets that occur, with the samples and the batches of each."""
            found, sizes = occurring(buckets, count)
            return found, sizes, -(-sizes // batch[found])

        edges = [r * len(population) // world_size for r in range(world_size + 1)]
        steps = [int(batches_of(buckets_of(*span))[2].sum()) for span in pairwise(edges)]
        self.steps, self._own_steps = max(steps), steps[rank]

        start, stop = edges[rank : rank + 2]
        stretch = buckets_of(start, max(stop, start + 1))  # an empty one borrows a filler
        self._samples = start + np.argsort(stretch, kind="stable")
        found, sizes, batches = batches_of(stretch)
        buckets = np.repeat(found, batches)  # [batch], and so are the arrays below
        within = ranges(np.zeros_like(batches), batches)
        starts = np.repeat(np.cumsum(sizes) - sizes, batches) + within * batch[buckets]
        stops = np.append(starts[1:], len(stretch))
        # A full batch is due at its last sample; short ones wait for the end of the stretch.
        full = stops - starts == batch[buckets]
        due = np.where(full, self._samples[stops - 1], stop)
        self._batches = np.stack([buckets, starts, stops], axis=1)[np.argsort(due, kind="stable")]

    def step(self, step: int) -> PlannedBatch:
        """One batch of this rank. A filler step repeats the last, so it brings no new shape."""
        bucket, start, stop = self._batches[min(step, len(self._batches) - 1)]
        samples = self._samples[start:stop]
        valid = np.full(len(samples), step < self._own_steps)
        return PlannedBatch(int(bucket), samples, valid)
