"""Lays a sequence over the slots of the global batch, and finds each bucket's visits in it.

The sequence is cut into pieces a block long. A layer has one piece for each slot, and a span is a
few layers. Ranks own neighbouring slots, so each reads its own stretches of shards, and the rows of
one batch come from different blocks.
"""

from collections.abc import Iterator
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from shardpipe.arrays import CHUNK, Ints, narrowest
from shardpipe.plan.draws import derive, draws, golden_stride
from shardpipe.plan.population import RareLists
from shardpipe.plan.position import StepSize
from shardpipe.plan.sequence import Share

LAYERS = 4  # in a span
MIN_SPAN_PIECES = 128  # over all slots, so that a small global batch mixes as well as a large one
ONE_SPAN_VISITS = 1 << 14  # so few, with repeats, are one span, in which those are kept apart
MAX_SPAN_VISITS = 1 << 22  # pieces of small samples shrink, down to 32, to stay under this


class Grid:
    """The span, layer and home slot of each index into a sequence of some length."""

    def __init__(
        self, length: int, shares: tuple[Share, ...], step_size: StepSize, key: int = 0
    ) -> None:
        self.length, self._key = length, derive(key, "slots")
        self.slots = slots = max(step_size.sizes) * step_size.lanes
        largest = max(shares, key=lambda share: share.quota)
        block = largest.block
        longest = max(32, MAX_SPAN_VISITS // (LAYERS * slots))
        self.piece = max(1, min(block, longest, length // slots // LAYERS))  # visits
        self.keeps_neighbours = self.piece > 1 and not largest.scattered
        self.layer = self.piece * slots  # visits
        self.dtype = narrowest(length + 2 * self.layer)

        span_layers = max(LAYERS, MIN_SPAN_PIECES // slots)
        if self.piece == 1:  # no neighbours are kept, and a longer span is cheaper to plan
            span_layers *= 32
        self._layers = -(-length // self.layer)
        self.spans = -(-self._layers // span_layers)
        if length <= ONE_SPAN_VISITS and any(share.repeats for share in shares):
            self.spans = 1

    @cached_property
    def edges(self) -> Ints:
        """[span + 1]: the index at which each span starts."""
        layers = np.arange(self.spans + 1) * self._layers // self.spans
        return np.minimum(layers * self.layer, self.length)

    @property
    def longest_span(self) -> int:
        """In visits, with the last layer counted as full."""
        return -(-self._layers // self.spans) * self.layer

    def chunks(self, start: int, stop: int) -> Iterator[tuple[int, int]]:
        """Cut a stretch of whole layers into about a chunk at a time."""
        stride = max(1, CHUNK // self.layer) * self.layer
        return ((begin, min(begin + stride, stop)) for begin in range(start, stop, stride))

    def homes(self, indexes: Ints) -> Ints:
        """The slot that each index is laid on."""
        return self._coordinates(indexes)[1]

    def across(self, indexes: Ints) -> tuple[Ints, Ints]:
        """Indexes and their homes, in order of layer, then of depth in a piece, then of slot."""
        levels, homes = self._coordinates(indexes)
        order = np.argsort(levels * self.slots + homes)
        return indexes[order], homes[order]

    def _coordinates(self, indexes: Ints) -> tuple[Ints, Ints]:
        """How many visits lie under each index on its slot, and that slot."""
        layer, offset = np.divmod(indexes, self.layer)
        full_layers, rest = divmod(self.length, self.layer)
        short_piece = -(-rest // self.slots)  # the last layer has these, to cover all slots
        lengths = np.where(layer < full_layers, self.piece, short_piece).astype(indexes.dtype)
        piece, depth = np.divmod(offset, lengths)
        homes = (self._spread[piece] + self._rotations(layer)) % self.slots
        return layer * self.piece + depth, homes

    @cached_property
    def _spread(self) -> Ints:
        """[piece]: neighbours may be of one block or one source, so they go to distant slots."""
        return (np.arange(self.slots) * golden_stride(self.slots) % self.slots).astype(self.dtype)

    def _rotations(self, layers: Ints) -> Ints:
        """The random number of slots by which each of these layers is turned."""

        def drawn(layers: Ints) -> Ints:
            return (draws(self._key, layers) % np.uint64(self.slots)).astype(self.dtype)

        first, last = layers.min(), layers.max()
        if last - first >= len(layers):
            return drawn(layers)
        # Most layers occur many times, and each is drawn once.
        rotations: Ints = drawn(np.arange(first, last + 1))[layers - first]
        return rotations


class BucketIndex:
    """An index from buckets to their visits, which are numbered in the order of `Grid.across`.

    A rare bucket's visits are listed. A common one's are searched for in the labels, and only in
    the spans that hold them. For that, `count_span` must be told of every span in turn.
    """

    def __init__(self, labels: Ints, grid: Grid, sizes: Ints) -> None:
        self._labels, self._grid = labels, grid
        self._lists = lists = RareLists(sizes, grid.dtype)
        for start, stop in grid.chunks(0, grid.length if len(lists) else 0):
            buckets = labels[start:stop]
            if len(found := np.flatnonzero(lists.holds(buckets))):
                indexes, _ = grid.across((start + found).astype(grid.dtype))
                lists.extend(indexes, buckets[indexes - start])

        self._common = np.flatnonzero(~lists.is_rare)
        self._seen = np.zeros_like(sizes)  # [bucket]: visits in the spans counted so far
        # [common bucket, span + 1]: its visits before each span
        self._before = np.zeros((len(self._common), grid.spans + 1), grid.dtype)

    def count_span(self, span: int, buckets: Ints, counts: Ints) -> None:
        self._seen[buckets] += counts
        self._before[:, span + 1] = self._seen[self._common]

    def indexes(self, bucket: int, first: int, last: int) -> Ints:
        """Where a bucket's visits number `first` up to `last` are in the sequence."""
        if self._lists.is_rare[bucket]:
            return self._lists[bucket][first:last]
        return self._search(bucket, first, last)[0]

    def with_homes(self, bucket: int, first: int, last: int) -> tuple[Ints, Ints]:
        """The same, and the home slot of each."""
        if self._lists.is_rare[bucket]:
            indexes = self._lists[bucket][first:last]
            return indexes, self._grid.homes(indexes)
        return self._search(bucket, first, last)

    def after(self, used: Ints) -> NDArray[np.bool_]:
        """For each index: whether it is left once each bucket's first `used` visits are gone."""
        grid = self._grid
        # A common bucket's visits are all gone up to some span, and then a few more.
        spans = (self._before[:, 1:] <= used[self._common, None]).sum(axis=1)
        gone_up_to = np.zeros(len(used), grid.dtype)
        gone_up_to[self._common] = grid.edges[spans]
        left = np.ones(grid.length, np.bool_)
        for start, stop in grid.chunks(0, int(gone_up_to.max())):
            indexes: Ints = np.arange(start, stop, dtype=grid.dtype)
            left[start:stop] = indexes >= gone_up_to.take(self._labels[start:stop])
        for row, bucket in enumerate(self._common.tolist()):
            gone = int(self._before[row, spans[row]])
            if gone < used[bucket]:
                left[self.indexes(bucket, gone, int(used[bucket]))] = False
        left[self._lists.heads(used)] = False
        return left

    def _search(self, bucket: int, first: int, last: int) -> tuple[Ints, Ints]:
        grid, before = self._grid, self._before[self._common.searchsorted(bucket)]
        # In the table's own type: any other would make NumPy convert the whole row.
        spans = before.searchsorted(np.array([first, last - 1], before.dtype), "right") - 1
        indexes, homes = np.empty((2, last - first), grid.dtype)
        number = int(before[spans[0]])  # of the next visit to be found
        for start, stop in grid.chunks(grid.edges[spans[0]], grid.edges[spans[1] + 1]):
            found = np.flatnonzero(self._labels[start:stop] == bucket)
            low, high = max(first, number), min(last, number + len(found))
            if low < high:
                wanted, out = slice(low - number, high - number), slice(low - first, high - first)
                in_order, slots = grid.across((start + found).astype(grid.dtype))
                indexes[out], homes[out] = in_order[wanted], slots[wanted]
            number += len(found)
            if number >= last:
                break
        return indexes, homes
