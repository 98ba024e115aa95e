"""The validation order: each rank walks one stretch of the data and emits batches as they fill."""

import numpy as np

from shardpipe.arrays import Ints, occurring, ranges
from shardpipe.plan.population import Population
from shardpipe.plan.segment import PlannedBatch
from shardpipe.plan.store import NO_STORE, Store

# A bucket with an eighth of an even share of the samples still fills in a span.
STEPS_FOR_A_BUCKET, MAX_WAITING_BUCKETS = 8, 16


class ValPlan:
    """One rank's pass. `steps` is the same on every rank: those that run out take filler steps."""

    def __init__(
        self,
        population: Population,
        *,
        batch_sizes: tuple[int, ...],
        rank: int,
        world_size: int,
        store: Store = NO_STORE,
    ) -> None:
        count, batch = population.bucket_count, population.per_bucket(batch_sizes)
        self._waiting = min(count, MAX_WAITING_BUCKETS)
        nearest = population.nearest.astype(np.min_scalar_type(count))

        def buckets_of(start: int, stop: int) -> Ints:
            return nearest[population.shape_of[start:stop]]

        def batches_of(buckets: Ints) -> tuple[Ints, Ints, Ints]:
            """The buckets that occur, with the samples and the batches of each."""
            found, sizes = occurring(buckets, count)
            return found, sizes, -(-sizes // batch[found])

        def stretch_of(rank: int) -> tuple[int, int]:
            return rank * len(population) // world_size, (rank + 1) * len(population) // world_size

        def steps_of(rank: int) -> int:
            return int(batches_of(buckets_of(*stretch_of(rank)))[2].sum())

        # With a rank for each sample or more, none has a second step, however many there are.
        self.steps = 1
        if world_size < len(population):
            key = batch_sizes, world_size
            self.steps = store.get("steps", key, lambda: max(map(steps_of, range(world_size))))
        self._own_steps = steps_of(rank)

        start, stop = stretch_of(rank)
        stretch = buckets_of(start, max(stop, start + 1))  # an empty one borrows a filler
        self._samples = np.argsort(stretch, kind="stable")
        self._samples += start
        found, sizes, batches = batches_of(stretch)
        buckets = np.repeat(found.astype(nearest.dtype), batches)  # [batch], as are those below
        starts = np.repeat(np.cumsum(sizes) - sizes, batches)  # of its bucket, in `_samples`
        starts += ranges(np.zeros_like(batches), batches) * batch[buckets]
        stops = np.append(starts[1:], len(stretch))
        # A full batch is due at its last sample; short ones wait for the end of the stretch.
        full = stops - starts == batch[buckets]
        order = np.argsort(np.where(full, self._samples[stops - 1], stop), kind="stable")
        self._buckets, self._starts, self._stops = buckets[order], starts[order], stops[order]

    def span_steps(self) -> int:
        """A sample waits until its bucket has a full batch. The rarest buckets take longer yet."""
        return min(STEPS_FOR_A_BUCKET * self._waiting, self.steps)

    def step(self, step: int) -> PlannedBatch:
        """One batch of this rank. A filler step repeats the last, so it brings no new shape."""
        number = min(step, len(self._buckets) - 1)
        samples = self._samples[self._starts[number] : self._stops[number]]
        valid = np.full(len(samples), step < self._own_steps)
        return PlannedBatch(int(self._buckets[number]), samples, valid)
