"""The training order: (population, seed, global batch size, step) gives a global batch.

1. Blocks of neighbouring samples are shuffled into one long sequence.
2. The sequence is cut into one tape for each slot of the global batch. Ranks own neighbouring
   slots, so each reads its own blocks, and the rows of one batch come from different blocks.
3. Read across the tapes, moment by moment, every sample has a position. A bucket's samples, in
   order of position, are cut into global batches.
4. A window is a few blocks' length of all tapes. It takes each bucket's batches that fall due in
   it, deals their samples back to the slots, shuffles each slot's column, then shuffles the rows.

An epoch keeps one byte a sample, its bucket. Any window follows from that with no replay.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardpipe.plan.borders import Borders
from shardpipe.plan.columns import deal
from shardpipe.plan.draws import Ints, derive, draws, permutation
from shardpipe.plan.population import CHUNK, Population, tally

BLOCKS_PER_SLOT = 4  # in a window
MIN_WINDOW_BLOCKS = 128  # over all slots, so that a small global batch mixes as well as a large one
MAX_WINDOW_SAMPLES = 1 << 22  # blocks of small samples shrink, down to 32, to stay under this


class Step(NamedTuple):
    """Samples that share a bucket and go through the model together."""

    bucket: int
    samples: Ints
    valid: NDArray[np.bool_]  # False for a filler


class TrainPlan:
    """The endless training order. `block` is the manifest's block length; 1 is a full shuffle."""

    def __init__(
        self, population: Population, *, seed: int, global_batch_size: int, block: int
    ) -> None:
        self.population = population
        self.seed = seed
        self.slots = slots = global_batch_size
        self.borders = Borders(population, slots)
        self.steps_per_epoch = int((-(-self.borders.sizes // slots)).sum())

        tape = -(-len(population) // slots)
        longest = max(32, MAX_WINDOW_SAMPLES // (BLOCKS_PER_SLOT * slots))
        self.block = max(1, min(block, longest, tape // BLOCKS_PER_SLOT))
        # With no neighbours to keep together, a window's length only spreads the cost of planning.
        window = (self.block if self.block > 1 else 32) * max(
            BLOCKS_PER_SLOT, MIN_WINDOW_BLOCKS // slots
        )
        windows = -(-tape // window)
        moments = np.arange(windows + 1) * tape // windows
        self.edges = np.minimum(moments * slots, len(population))  # of the windows, as positions
        self._epoch: _Epoch | None = None

    def step(self, epoch: int, step: int) -> Step:
        """One global batch. Consecutive steps are cheap: the last epoch and window are kept."""
        return self._planned(epoch).step(step)

    def successors(self, epoch: int, step: int, slot: int) -> Iterator[int]:
        """The samples of a step's bucket from `slot` on, in plan order, once round the epoch."""
        planned = self._planned(epoch)
        first = planned.step(step)
        yield from first.samples[slot:].tolist()
        for later in planned.steps_of(first.bucket, after=step):
            yield from planned.step(later).samples.tolist()

    def _planned(self, number: int) -> "_Epoch":
        if self._epoch is None or self._epoch.number != number:
            self._epoch = None  # so that two are never in memory together
            self._epoch = _Epoch(self, number)
        return self._epoch


class _Epoch:
    def __init__(self, plan: TrainPlan, number: int) -> None:
        self.number = number
        self._key = derive("train", plan.seed, number)
        self._slots, self._block, self._edges = plan.slots, plan.block, plan.edges
        self._length = length = len(plan.population)
        self._sizes = sizes = plan.borders.sizes

        # The short block stays last. Rotating the data first moves it, and every cut, each epoch.
        whole = length // self._block
        blocks = np.append(permutation(derive(self._key, "blocks"), whole), whole)
        self._block_starts = blocks * self._block + derive(self._key, "rotation") % length

        starts = range(0, length, CHUNK)
        shapes = (
            plan.population.shape_of[self._samples_at(np.arange(start, min(start + CHUNK, length)))]
            for start in starts
        )
        self._buckets = np.empty(length, plan.borders.dtype)  # [position]
        for start, labels in zip(starts, plan.borders.assign(shapes, self._key), strict=True):
            self._buckets[start : start + CHUNK] = labels

        # [edge, bucket]: the samples, and the batches, that come before each window. A random
        # phase lets a batch fall due before all its samples have, or rare buckets would come last.
        counts = [tally(part, len(sizes)) for part in np.split(self._buckets, self._edges[:-1])]
        self._samples_before = np.cumsum(counts, axis=0)
        phases = draws(derive(self._key, "phases"), np.arange(len(sizes))) % np.uint64(self._slots)
        due = (self._samples_before + phases.astype(np.int64)) // self._slots
        self._batches_before = np.minimum(due, sizes // self._slots)
        self._steps_before = self._batches_before.sum(axis=1)
        self._remainders = np.flatnonzero(sizes % self._slots)  # buckets; their steps come last
        self._window: tuple[int, Ints, Ints] | None = None

    def step(self, step: int) -> Step:
        if step >= self._steps_before[-1]:
            return self._topped_up(int(self._remainders[step - self._steps_before[-1]]))
        window = int(np.searchsorted(self._steps_before, step, "right")) - 1
        if self._window is None or self._window[0] != window:
            self._window = window, *self._plan_window(window)
        _, buckets, samples = self._window
        row = step - self._steps_before[window]
        return Step(int(buckets[row]), samples[row], np.ones(self._slots, np.bool_))

    def steps_of(self, bucket: int, after: int) -> list[int]:
        """A bucket's steps, starting behind `after` and wrapping round to end with it."""
        windows = np.flatnonzero(np.diff(self._batches_before[:, bucket])).tolist()
        found = [
            self._steps_before[w] + np.flatnonzero(self._rows(w)[0] == bucket) for w in windows
        ]
        found.append(self._steps_before[-1] + np.flatnonzero(self._remainders == bucket))
        steps = np.concatenate(found)
        return [*steps[steps > after].tolist(), *steps[steps <= after].tolist()]

    def _rows(self, window: int) -> tuple[Ints, Ints]:
        """The bucket of each row of a window, and the rows listed bucket by bucket."""
        counts = self._batches_before[window + 1] - self._batches_before[window]
        rows = permutation(derive(self._key, "rows", window), int(counts.sum()))
        buckets = np.empty_like(rows)
        buckets[rows] = np.repeat(np.arange(len(counts)), counts)
        return buckets, rows

    def _plan_window(self, window: int) -> tuple[Ints, Ints]:
        buckets, rows = self._rows(window)
        samples = np.empty((len(rows), self._slots), np.int64)
        key = derive(self._key, "columns")
        for bucket in np.unique(buckets).tolist():
            first, last = self._batches_before[window : window + 2, bucket] * self._slots
            positions = self._positions(bucket, first, last)
            columns = positions[deal(positions % self._slots, self._slots)]
            columns = np.take_along_axis(columns, np.argsort(draws(key, columns), axis=1), axis=1)
            samples[rows[buckets[rows] == bucket]] = self._samples_at(columns).T
        return buckets, samples

    def _topped_up(self, bucket: int) -> Step:
        """A bucket's remainder as a full batch. Fillers are spread evenly over slots, so ranks."""
        size = self._sizes[bucket]
        positions = self._positions(bucket, size - size % self._slots, size)
        positions = positions[np.argsort(positions % self._slots, kind="stable")]
        source = np.arange(self._slots) * len(positions) // self._slots
        return Step(bucket, self._samples_at(positions)[source], np.diff(source, prepend=-1) > 0)

    def _positions(self, bucket: int, first: int, last: int) -> Ints:
        """Where a bucket's samples number `first` up to `last` are."""
        before = self._samples_before[:, bucket]
        window = np.searchsorted(before, first, "right") - 1
        start, stop = self._edges[window], self._edges[np.searchsorted(before, last)]
        found = np.flatnonzero(self._buckets[start:stop] == bucket)
        positions: Ints = start + found[first - before[window] : last - before[window]]
        return positions

    def _samples_at(self, positions: Ints) -> Ints:
        tape, longer = divmod(self._length, self._slots)  # the first few tapes have one more
        moment = positions // self._slots
        slot = positions - moment * self._slots
        index = slot * tape + np.minimum(slot, longer) + moment
        block = index // self._block
        samples: Ints = self._block_starts[block] + (index - block * self._block)
        samples[samples >= self._length] -= self._length
        return samples
