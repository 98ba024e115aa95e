"""Says in which window each bucket's whole batches fall due."""

from bisect import bisect_right

import numpy as np

from shardpipe.plan.draws import Ints, derive, draws, narrowest


class Timetable:
    """The whole batches of every window, worked out as `add_window` is told of each in turn.

    A window lists only the buckets that have a batch in it, so the table is no larger than the
    number of batches, however many buckets there are.
    """

    def __init__(self, sizes: Ints, batch: Ints, lanes: int, key: int) -> None:
        self._sizes, self._batch, self._lanes = sizes, batch, lanes
        # A random head start lets a batch fall due before all its visits have, or rare buckets
        # would come last.
        head_starts = draws(derive(key, "phases"), np.arange(len(sizes))) % batch.astype(np.uint64)
        self._arrived = head_starts.astype(np.int64)  # [bucket]: visits
        self._held_back: Ints = np.empty(0, np.int64)  # buckets with a batch that is overdue
        self._dtype = narrowest(int(sizes.sum()) + len(sizes))
        self._windows: list[Ints] = []  # each has the rows that `due_in` gives
        self._numbers = [0]  # of each window's first batch
        self.taken = np.zeros_like(sizes)  # [bucket]: the visits that the windows take

    def add_window(self, buckets: Ints, counts: Ints) -> None:
        """`counts` are the next window's visits to `buckets`, which are in order."""
        self._arrived[buckets] += counts
        if len(self._held_back):
            buckets = np.union1d(buckets, self._held_back)
        batch, first = self._batch[buckets], self.taken[buckets]
        due = (np.minimum(self._arrived[buckets], self._sizes[buckets]) - first) // batch
        batches = due if self._lanes == 1 else _in_whole_steps(due, self._lanes)
        self._held_back = buckets[batches < due]
        self.taken[buckets] = last = first + batches * batch
        entries: Ints = np.stack([buckets, first, last], axis=1).astype(self._dtype)
        self._windows.append(entries[batches > 0])
        self._numbers.append(self._numbers[-1] + int(batches.sum()))

    def locate(self, batch: int) -> tuple[int, int]:
        """A batch's window, and its number there. The last window has the remainders too."""
        window = bisect_right(self._numbers, batch, hi=len(self._windows)) - 1
        return window, batch - self._numbers[window]

    def due_in(self, window: int) -> list[list[int]]:
        """[bucket, first, last] for each bucket of which a window takes visits."""
        return list(self._windows[window].tolist())

    def taken_before(self, window: int) -> Ints:
        """[bucket]: the visits that the earlier windows take."""
        taken = np.zeros_like(self.taken)
        for entries in self._windows[:window]:
            taken[entries[:, 0]] = entries[:, 2]
        return taken


def _in_whole_steps(due: Ints, lanes: int) -> Ints:
    """Round the sum of the buckets' batches down to whole steps. Each gives up a little."""
    ends = np.cumsum(due)
    total = int(ends[-1])
    return np.diff(ends * (total - total % lanes) // max(total, 1), prepend=0)
