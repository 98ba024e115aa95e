"""A sequence cut into windows and batches, for one batch size.

1. The sequence is cut into pieces a block long, which are laid in layers over the slots of the
   global batch. Ranks own neighbouring slots, so each reads its own stretches of shards, and the
   rows of one batch come from different blocks.
2. A window is a few such layers. It takes the batches of each bucket that fall due in it, and
   deals their visits back to the slots. What a bucket has left over joins its next batch.
3. The last window also takes every bucket's remainder, topped up with fillers.

A segment keeps only the bucket of each visit. Any window follows from that with no replay.
"""

from bisect import bisect_right
from collections.abc import Iterator
from fractions import Fraction
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardpipe.plan.borders import Borders
from shardpipe.plan.draws import Ints, derive, draws, golden_stride, narrowest
from shardpipe.plan.labels import Labels
from shardpipe.plan.memo import Memo
from shardpipe.plan.population import CHUNK, Population, tally
from shardpipe.plan.sequence import Sequence, Share
from shardpipe.plan.state import StepSize
from shardpipe.plan.window import Lot, deal_to_lanes, deal_together, in_turn

LAYERS = 4  # in a window
MIN_WINDOW_PIECES = 128  # over all slots, so that a small global batch mixes as well as a large one
MAX_WINDOW_VISITS = 1 << 22  # pieces of small samples shrink, down to 32, to stay under this


class PlannedBatch(NamedTuple):
    """Rows that share a bucket."""

    bucket: int
    samples: Ints  # in training these are visits: see `sequence`
    valid: NDArray[np.bool_]  # False for a filler


class _Window(NamedTuple):
    number: int
    buckets: Ints  # [batch]
    starts: Ints  # [batch]: where it begins in its bucket's list
    real: NDArray[np.bool_]  # [batch]: False for one that only completes the last step
    indexes: dict[int, Ints]  # by bucket


class Segment:
    """The part of an epoch that is run at one step size.

    Its batches are numbered step by step and, within a step, lane by lane.
    """

    def __init__(
        self,
        population: Population,
        shares: tuple[Share, ...],
        sequence: Sequence,
        borders: Borders,
        step_size: StepSize,
        key: int,
        windows: Memo[int, _Window],
    ) -> None:
        self.steps = borders.steps
        self.sequence, self._key, self._lanes = sequence, key, step_size.lanes
        self._sizes, self._batch = borders.sizes, borders.batch
        self._source_ends = np.cumsum([share.samples for share in shares])
        self._repeats = any(share.quota != share.samples for share in shares)
        self._slots = slots = max(step_size.sizes) * step_size.lanes
        length = len(sequence)

        block = max(shares, key=lambda share: share.quota).block
        longest = max(32, MAX_WINDOW_VISITS // (LAYERS * slots))
        self._piece = piece = max(1, min(block, longest, length // slots // LAYERS))
        # With no neighbours to keep together, a window's length only spreads the cost of planning.
        depth = max(LAYERS, MIN_WINDOW_PIECES // slots) * (32 if piece == 1 else 1)
        layers = -(-length // (piece * slots))
        count = -(-layers // depth)
        self._edges = np.minimum(np.arange(count + 1) * layers // count * piece * slots, length)

        self.labels = Labels(borders.assign(shapes_in(population, sequence), key), borders.dtype)

        # [edge, bucket]: the visits, and the whole batches, that come before each window.
        spans = pairwise([0, *self._edges.tolist()])
        counts = [tally(self.labels.between(*span), len(self._sizes)) for span in spans]
        self._visits_before = np.cumsum(counts, axis=0)
        self._batches_before = self._due()
        self._numbers_before: list[int] = self._batches_before[:-1].sum(axis=1).tolist()
        self._windows = windows

    def batch(self, number: int, part: int = 0, parts: int = 1) -> PlannedBatch:
        """A batch, or one of several equal parts of it."""
        window, row = self._locate(number)
        bucket, rows, valid = self._rows(window, row, part, parts)
        return PlannedBatch(bucket, self.sequence.at(window.indexes[bucket][rows]), valid)

    def window_steps(self) -> int:
        """The most steps over which a block's samples are spread: 1 if no neighbours are kept."""
        if self._piece == 1:
            return 1
        windows = len(self._edges) - 1
        layer = self._piece * self._slots
        longest = -(-len(self.sequence) // (layer * windows)) * layer
        return min(self.steps, -(-self.steps * longest // len(self.sequence)))

    def prepare_after(self, number: int) -> None:
        following = self._locate(number)[0].number + 1
        if following < len(self._numbers_before):
            self._windows.prepare(following, self._plan)

    def rest(self, steps: Fraction) -> Sequence:
        """The visits that are still to come after some steps, in the order of the sequence."""
        number, share = divmod(steps * self._lanes, 1)
        window, row = self._locate(number)
        unseen = np.empty(len(self.sequence), np.bool_)
        used = self._batches_before[window.number] * self._batch
        used_up = (self._visits_before[1:] <= used).sum(axis=0)  # [bucket]: windows
        for w, (start, stop) in enumerate(pairwise(self._edges)):
            unseen[start:stop] = (used_up <= w)[self.labels.between(start, stop)]
        for bucket, count in enumerate(used.tolist()):
            first = self._visits_before[used_up[bucket], bucket]
            if first < count:
                unseen[self._lot(bucket, first, count).indexes] = False
        for done in range(row + 1):
            bucket, rows, valid = self._rows(window, done)
            handed = len(rows) if done < row else int(len(rows) * share)
            unseen[window.indexes[bucket][rows[:handed][valid[:handed]]]] = False
        return self.sequence.only(unseen)

    def _due(self) -> Ints:
        # A random phase lets a batch fall due before all its visits have, or rare buckets would
        # come last.
        phases = draws(derive(self._key, "phases"), np.arange(len(self._sizes)))
        early = self._visits_before + (phases % self._batch.astype(np.uint64)).astype(np.int64)
        due: Ints = np.minimum(early, self._sizes) // self._batch
        if self._lanes > 1:  # a window holds whole steps, and every bucket gives up a little
            for edge in range(1, len(due)):
                waiting = np.cumsum(due[edge] - due[edge - 1])
                taken = waiting * (waiting[-1] - waiting[-1] % self._lanes) // max(waiting[-1], 1)
                due[edge] = due[edge - 1] + np.diff(taken, prepend=0)
        return due

    def _locate(self, number: int) -> tuple[_Window, int]:
        window = bisect_right(self._numbers_before, number) - 1
        return self._windows.get(window, self._plan), number - self._numbers_before[window]

    def _rows(
        self, window: _Window, row: int, part: int = 0, parts: int = 1
    ) -> tuple[int, Ints, NDArray[np.bool_]]:
        """A batch's bucket, its places in that bucket's list, and which of them are valid.

        Fillers are spread evenly over the slots, so over the ranks. The last row is never one: a
        segment that is cut short always has something left.
        """
        bucket, start = int(window.buckets[row]), int(window.starts[row])
        batch = int(self._batch[bucket])
        size, left = batch // parts, len(window.indexes[bucket]) - start
        places = np.arange(part * size, (part + 1) * size + 1)
        if left < batch:
            places = places * left // batch
        return bucket, start + places[:-1], (places[1:] > places[:-1]) & window.real[row]

    def _plan(self, number: int) -> _Window:
        first, last = self._batches_before[number : number + 2] * self._batch
        lots = ((b, self._lot(b, first[b], last[b])) for b in np.flatnonzero(last > first).tolist())
        key = derive(self._key, "window", number)
        if self._lanes == 1:
            buckets, indexes = deal_together(lots, self._slots, key)
        else:
            buckets, indexes = deal_to_lanes(dict(lots), self._lanes, key)

        if number == len(self._edges) - 2:
            for bucket in np.flatnonzero(last < self._sizes).tolist():
                left, homes, batch = self._lot(bucket, last[bucket], self._sizes[bucket])
                left = left[np.argsort(homes, kind="stable")]
                indexes[bucket] = np.append(indexes.get(bucket, left[:0]), left)
                buckets = np.append(buckets, [bucket] * -(-len(left) // batch))

        starts = np.empty_like(buckets)
        for bucket in indexes:
            own = np.flatnonzero(buckets == bucket)
            starts[own] = np.arange(len(own)) * self._batch[bucket]
            if self._repeats:
                indexes[bucket] = self._cycles_in_turn(indexes[bucket])
        # Lanes that the last step leaves idle repeat its last batch, as fillers.
        rows = np.minimum(np.arange(len(buckets) + -len(buckets) % self._lanes), len(buckets) - 1)
        real = np.diff(rows, append=len(buckets)) > 0
        return _Window(number, buckets[rows], starts[rows], real, indexes)

    def _cycles_in_turn(self, indexes: Ints) -> Ints:
        rounds, samples = np.divmod(self.sequence.at(indexes), self._source_ends[-1])
        return indexes[in_turn(np.searchsorted(self._source_ends, samples, "right"), rounds)]

    def _lot(self, bucket: int, first: int, last: int) -> Lot:
        """A bucket's visits number `first` up to `last`, counted across the slots of each layer."""
        before = self._visits_before[:, bucket]
        window = np.searchsorted(before, first, "right") - 1
        start, stop = self._edges[window], self._edges[np.searchsorted(before, last)]
        layer = self._piece * self._slots
        stride = max(1, CHUNK // layer) * layer
        lot = np.empty((2, last - first), narrowest(len(self.sequence) + 2 * layer))
        done = before[window] - first  # negative while passing the visits of earlier batches
        for begin in range(start, stop, stride):
            labels = self.labels.between(begin, min(begin + stride, stop))
            found = (begin + np.flatnonzero(labels == bucket)).astype(lot.dtype)
            skip, end = max(0, -done), min(len(found), last - first - done)
            if skip < end:
                lot[:, done + skip : done + end] = self._across(found)[:, skip:end]
            done += len(found)
        return Lot(lot[0], lot[1], int(self._batch[bucket]))

    def _across(self, indexes: Ints) -> Ints:
        """Indexes and their home slots, in order of layer, then of depth in a piece, then slot."""
        slots = self._slots
        layer, offset = np.divmod(indexes, self._piece * slots)
        whole, rest = divmod(len(self.sequence), self._piece * slots)
        lengths = np.where(layer < whole, self._piece, -(-rest // slots)).astype(indexes.dtype)
        piece, depth = np.divmod(offset, lengths)
        # Neighbours in the sequence may share a block or a source, so they go to distant slots.
        turns = draws(derive(self._key, "slots"), np.arange(layer[0], layer[-1] + 1))
        turns = (turns % np.uint64(slots)).astype(indexes.dtype)[layer - layer[0]]
        spread = np.arange(slots) * golden_stride(slots) % slots
        homes = (spread.astype(indexes.dtype)[piece] + turns) % slots
        order = np.argsort((layer * self._piece + depth) * slots + homes)
        return np.stack([indexes[order], homes[order]])


def shapes_in(population: Population, sequence: Sequence) -> Iterator[Ints]:
    total = len(population)
    for visits in sequence.chunks():
        yield population.shape_of[visits if visits.max() < total else visits % total]
