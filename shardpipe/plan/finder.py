"""Finds the visits of one bucket in a segment's sequence."""

import numpy as np
from numpy.typing import NDArray

from shardpipe.plan.draws import Ints
from shardpipe.plan.grid import Grid
from shardpipe.plan.labels import Labels
from shardpipe.plan.rare import RareLists


class Finder:
    """An index from buckets to their visits, which are numbered in the order of `Grid.across`.

    A rare bucket's visits are listed. A common one's are searched for in the labels, and only in
    the windows that hold them. For that, `count_window` must be told of every window in turn.
    """

    def __init__(self, labels: Labels, grid: Grid, sizes: Ints) -> None:
        self._labels, self._grid = labels, grid
        self._lists = lists = RareLists(sizes, grid.dtype)
        for start, stop in grid.spans(0, grid.length if len(lists) else 0):
            buckets = labels.between(start, stop)
            if len(found := np.flatnonzero(lists.is_rare.take(buckets))):
                indexes, _ = grid.across((start + found).astype(grid.dtype))
                lists.extend(indexes, buckets[indexes - start])

        self._common = np.flatnonzero(~lists.is_rare)
        self._seen = np.zeros_like(sizes)  # [bucket]: visits in the windows counted so far
        # [common bucket, window + 1]: its visits before each window
        self._before = np.zeros((len(self._common), grid.windows + 1), grid.dtype)

    def count_window(self, window: int, buckets: Ints, counts: Ints) -> None:
        self._seen[buckets] += counts
        self._before[:, window + 1] = self._seen[self._common]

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
        # A common bucket's visits are all gone up to some window, and then a few more.
        windows = (self._before[:, 1:] <= used[self._common, None]).sum(axis=1)
        gone_up_to = np.zeros(len(used), grid.dtype)
        gone_up_to[self._common] = grid.edges[windows]
        left = np.ones(grid.length, np.bool_)
        for start, stop in grid.spans(0, int(gone_up_to.max())):
            indexes: Ints = np.arange(start, stop, dtype=grid.dtype)
            left[start:stop] = indexes >= gone_up_to.take(self._labels.between(start, stop))
        for row, bucket in enumerate(self._common.tolist()):
            gone = int(self._before[row, windows[row]])
            if gone < used[bucket]:
                left[self.indexes(bucket, gone, int(used[bucket]))] = False
        left[self._lists.heads(used)] = False
        return left

    def _search(self, bucket: int, first: int, last: int) -> tuple[Ints, Ints]:
        grid, before = self._grid, self._before[self._common.searchsorted(bucket)]
        # In the table's own type: any other would make NumPy convert the whole row.
        windows = before.searchsorted(np.array([first, last - 1], before.dtype), "right") - 1
        indexes, homes = np.empty((2, last - first), grid.dtype)
        number = int(before[windows[0]])  # of the next visit to be found
        for start, stop in grid.spans(grid.edges[windows[0]], grid.edges[windows[1] + 1]):
            found = np.flatnonzero(self._labels.between(start, stop) == bucket)
            low, high = max(first, number), min(last, number + len(found))
            if low < high:
                wanted, out = slice(low - number, high - number), slice(low - first, high - first)
                in_order, slots = grid.across((start + found).astype(grid.dtype))
                indexes[out], homes[out] = in_order[wanted], slots[wanted]
            number += len(found)
            if number >= last:
                break
        return indexes, homes
