"""The samples as a plan sees them: a shape and a nearest bucket each."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from shardpipe.arrays import CHUNK as CHUNK
from shardpipe.arrays import Ints, narrowest, occurring, ranges
from shardpipe.arrays import tally as tally
from shardpipe.plan.buckets import Buckets, frame_counts, nearest, tier_numbers
from shardpipe.plan.lengths import Edges
from shardpipe.plan.store import Store

MAX_COMMON = 256  # buckets: one is rare if it holds less than one in so many of all items
MAX_COMPARED = 12  # buckets: to compare with each of so few is quicker than a look-up


class RareLists:
    """A list of numbers for each rare bucket, all in one array. `sizes` has every bucket's size.

    A search for one bucket's items passes over those of all others. That takes no memory, and is
    quick for the few buckets that can be common. With thousands, it would take buckets x items.
    """

    def __init__(self, sizes: Ints, dtype: type[np.int32] | type[np.int64]) -> None:
        self.is_rare = is_rare(sizes, int(sizes.sum()))
        lengths = np.where(self.is_rare, sizes, 0)
        self._listed = np.flatnonzero(lengths)  # the rare buckets that have any items
        self._starts = np.cumsum(lengths) - lengths
        self._ends = self._starts.copy()
        self._items: Ints = np.empty(lengths.sum(), dtype)

    def __len__(self) -> int:
        """The items of all lists, once they are full."""
        return len(self._items)

    def __getitem__(self, bucket: int) -> Ints:
        return self._items[self._starts[bucket] : self._ends[bucket]]

    def holds(self, buckets: Ints) -> NDArray[np.bool_]:
        """Whether each of these buckets is rare."""
        if len(self._listed) > MAX_COMPARED:
            return self.is_rare.take(buckets)
        found = np.zeros(len(buckets), np.bool_)
        for bucket in self._listed.tolist():
            found |= buckets == bucket
        return found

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


@dataclass(frozen=True)
class Population:
    """The samples that a plan orders: numbered as stored, each with one of a few distinct shapes.

    Every rule is worked out per shape. The only array as long as the dataset is `shape_of`, which
    can be the manifest's own memory-mapped column.
    """

    shape_of: Ints  # [sample]
    shapes: Ints  # [shape, side]
    counts: Ints  # [shape]: how many samples have it
    nearest: Ints  # [shape]: its bucket before any border moves
    buckets: Buckets | None  # None where samples are not resized
    frames: Ints | None = None  # [shape]: the frame count that it gets, where `buckets` have frames
    edges: Edges = ()  # of buckets by length, where a shape's only side is its nearest bucket
    pinned: bool = False  # whether pictures stay in their nearest bucket, as beside stored latents
    budget: int = 0  # of a pack, where there is one bucket and a shape's only side is its length

    @classmethod
    def resized(
        cls, shape_of: Ints, sizes: Ints, buckets: Buckets, frames: Ints | None = None
    ) -> "Population":
        """Pictures to be fitted to `buckets`. `sizes` is the (height, width) of each shape.

        Where the buckets have frames, `frames` is the most that each shape can fill.
        """
        counts = tally(shape_of, len(sizes))
        frames = None if frames is None else frame_counts(buckets, frames)
        return cls(shape_of, sizes, counts, nearest(buckets, sizes, frames), buckets, frames)

    @classmethod
    def by_length(cls, shape_of: Ints, numbers: Ints, edges: Edges) -> "Population":
        """Samples that may move to a longer bucket. `numbers` is the first that each shape fits."""
        numbers = np.minimum(numbers, len(edges) - 1)  # no sample has a shape that fits none
        counts = tally(shape_of, len(numbers))
        return cls(shape_of, numbers[:, None], counts, numbers, None, edges=edges)

    @classmethod
    def packed(cls, shape_of: Ints, lengths: Ints, budget: int) -> "Population":
        """Samples to be packed under a budget. `lengths` is that of each shape."""
        shapes, counts = lengths.astype(np.min_scalar_type(budget)), tally(shape_of, len(lengths))
        return cls(shape_of, shapes[:, None], counts, np.zeros_like(shapes), None, budget=budget)

    @classmethod
    def stored(cls, shape_of: Ints, shapes: Ints) -> "Population":
        """One bucket for each shape that occurs, in sorted order, however they are numbered."""
        counts = tally(shape_of, len(shapes))
        buckets = np.zeros(len(shapes), np.int64)
        buckets[counts > 0] = np.unique(shapes[counts > 0], axis=0, return_inverse=True)[1].ravel()
        return cls(shape_of, shapes, counts, buckets, None)

    @classmethod
    def ungrouped(cls, length: int) -> "Population":
        """One bucket for all."""
        zero = np.zeros(1, np.uint8)
        return cls(np.broadcast_to(zero, length), zero[:, None], np.array([length]), zero, None)

    @classmethod
    def joined(cls, parts: "list[Population]") -> "Population":
        """The samples of several, one after the other. All must be grouped in the same way."""
        buckets, edges, budget = parts[0].buckets, parts[0].edges, parts[0].budget
        if not (edges or budget or any(part.shapes.any() for part in parts)):
            return cls.ungrouped(sum(map(len, parts)))
        tables = [p.shapes if p.frames is None else np.c_[p.shapes, p.frames] for p in parts]
        width = max(table.shape[1] for table in tables)
        tables = [np.pad(table, [(0, 0), (0, width - table.shape[1])]) for table in tables]
        shapes, numbers = np.unique(np.concatenate(tables), axis=0, return_inverse=True)
        ends = np.cumsum(list(map(len, tables)))
        renumbered = np.split(numbers.ravel().astype(np.min_scalar_type(len(shapes))), ends[:-1])
        shape_of, done = np.empty(sum(map(len, parts)), renumbered[0].dtype), 0
        counts = np.zeros(len(shapes), np.int64)
        for part, new_numbers in zip(parts, renumbered, strict=True):
            np.add.at(counts, new_numbers, part.counts)
            for start in range(0, len(part), CHUNK):  # or each part would be in memory twice
                chunk = new_numbers.take(part.shape_of[start : start + CHUNK])
                shape_of[done : done + len(chunk)] = chunk
                done += len(chunk)
        if buckets:
            sizes, frames = shapes[:, :2], shapes[:, 2] if buckets.frames else None
            labels, pinned = nearest(buckets, sizes, frames), any(part.pinned for part in parts)
            return cls(shape_of, sizes, counts, labels, buckets, frames, pinned=pinned)
        if edges:
            return cls(shape_of, shapes, counts, shapes[:, 0], None, edges=edges)
        return (
            cls.packed(shape_of, shapes[:, 0], budget) if budget else cls.stored(shape_of, shapes)
        )

    def __len__(self) -> int:
        return len(self.shape_of)

    @cached_property
    def bucket_count(self) -> int:
        return len(self.buckets or self.edges) or int(self.nearest.max()) + 1

    @cached_property
    def bucket_sizes(self) -> Ints:
        """[bucket]: the samples to which it is nearest."""
        return np.bincount(self.nearest, self.counts, self.bucket_count).astype(np.int64)

    @cached_property
    def rare_samples(self) -> RareLists:
        """The samples of each rare bucket. The first use takes a pass over all samples."""
        return self._list_rare_samples()

    def prepare_rare_samples(self, store: Store) -> None:
        """Spare their first use that pass."""
        if "rare_samples" not in vars(self):
            vars(self)["rare_samples"] = store.get("rare samples", (), self._list_rare_samples)

    def _list_rare_samples(self) -> RareLists:
        lists = RareLists(self.bucket_sizes, narrowest(len(self)))
        rare_shapes = lists.is_rare[self.nearest]
        buckets = self.nearest.astype(np.min_scalar_type(self.bucket_count))
        for start in range(0, len(self) if len(lists) else 0, CHUNK):
            shapes = self.shape_of[start : start + CHUNK]
            found = np.flatnonzero(rare_shapes.take(shapes))
            lists.extend(start + found, buckets[shapes[found]])
        return lists

    @property
    def has_one_remainder(self) -> bool:
        """Whether all remainders merge into one, whichever of the samples an epoch visits."""
        if not self.buckets or self.pinned:
            return self.bucket_count == 1
        free = self.buckets.upscale and self.buckets.max_crop == 1
        return free and len(set(self.buckets.tiers)) == 1

    def lengths(self, samples: Ints | slice) -> Ints:
        """Those of some samples, where there is a budget."""
        return self.shapes[:, 0][self.shape_of[samples]]

    def per_bucket(self, per_tier: tuple[int, ...]) -> Ints:
        """Spread a batch size, or one for each tier, over the buckets."""
        if len(per_tier) == 1:
            return np.full(self.bucket_count, per_tier[0])
        return np.array(per_tier)[tier_numbers(self.buckets) if self.buckets else slice(None)]
