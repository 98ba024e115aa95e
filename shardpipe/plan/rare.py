"""Lists what is in rare buckets, so that nothing has to search for it.

A search for one bucket's items passes over those of all others. That takes no memory, and is quick
for the few buckets that can be common. With thousands of buckets, it would take buckets x items.
"""

import numpy as np
from numpy.typing import NDArray

from shardpipe.plan.counting import occurring, ranges
from shardpipe.plan.draws import Ints

MAX_COMMON = 256  # buckets: one is rare if it holds less than one in so many of all items


class RareLists:
    """A list of numbers for each rare bucket, all in one array. `sizes` has every bucket's size."""

    def __init__(self, sizes: Ints, dtype: type[np.int32] | type[np.int64]) -> None:
        self.is_rare = is_rare(sizes, int(sizes.sum()))
        lengths = np.where(self.is_rare, sizes, 0)
        self._starts = np.cumsum(lengths) - lengths
        self._ends = self._starts.copy()
        self._items: Ints = np.empty(lengths.sum(), dtype)

    def __len__(self) -> int:
        """The items of all lists, once they are full."""
        return len(self._items)

    def __getitem__(self, bucket: int) -> Ints:
        return self._items[self._starts[bucket] : self._ends[bucket]]

    def extend(self, items: Ints, buckets: Ints) -> None:
        """Append each item to the list of its bucket."""
        found, counts = occurring(buckets, len(self._starts))
        self._items[ranges(self._ends[found], counts)] = items[np.argsort(buckets, kind="stable")]
        self._ends[found] += counts

    def heads(self, counts: Ints) -> Ints:
        """The first items of all lists, given how many for each bucket."""
        return self._items[ranges(self._starts, np.where(self.is_rare, counts, 0))]


def is_rare(sizes: Ints, total: int) -> NDArray[np.bool_]:
    """Whether buckets of these sizes are rare among `total` items."""
    return np.asarray(sizes * MAX_COMMON < total)
