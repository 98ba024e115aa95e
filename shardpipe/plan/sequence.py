"""A list of visits to samples, kept as runs of neighbours, and how often a sample is visited."""

import hashlib
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from fractions import Fraction
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardpipe.arrays import CHUNK, Ints, narrowest, tally
from shardpipe.plan.draws import derive, draws, golden_stride

MAX_EPOCH_SIZE = 2_000_000_000
MIN_BLOCKS = 64  # in a group, so that a part of it comes from all over the data
MIN_COPIED_RUN = 8  # visits: a shorter run is quicker to look up one by one


class Repeats:
    """How often each sample is visited in a cycle, where that is not once.

    Samples with equal counts are a group. A group is due a number of visits that need not be whole,
    so each cycle gives it what is due so far, rounded down, less what it has had. Those visits go
    round the group's samples in a fixed order. A sample is thus never a whole visit from its due,
    and nor is a group, which for `balance` is a class. Equal counts give equal objects, however
    they were grouped.

    `rates` are each group's visits to one sample, and are met to one part in `unit` of a visit.
    """

    def __init__(self, group_of: Ints, rates: NDArray[np.float64], unit: int) -> None:
        self._group_of, rates = _canonical(group_of, rates)
        self._sizes = tally(self._group_of, len(rates))
        due = self._sizes * rates
        carry, parts = np.divmod(np.rint(due % 1 * unit).astype(np.int64), unit)
        self._whole = due.astype(np.int64) + carry
        common = int(np.gcd.reduce(parts, initial=unit))
        self._parts, self._unit = parts // common, unit // common
        # Each group begins where the last left off, so that they do not all round up at once.
        self._head_starts = (self._parts.cumsum() - self._parts) % self._unit
        self.mean = int(self._whole.sum()) + int(self._parts.sum()) / self._unit  # in a cycle

    @property
    def are_all_one(self) -> bool:
        return self._unit == 1 and bool((self._whole == self._sizes).all())

    @property
    def are_even(self) -> bool:
        """Whether all cycles are equally long."""
        return self.mean.is_integer() and len(set(self._parts.tolist()) - {0}) <= 1

    def digest(self) -> bytes:
        digest = hashlib.sha256(b"%d" % self._unit)
        for numbers in self._whole, self._parts, self._group_of:
            for start in range(0, len(numbers), CHUNK):
                digest.update(numbers[start : start + CHUNK].astype("<u4").data)
        return digest.digest()

    def total_before(self, key: int, cycle: int) -> int:
        """The visits of all earlier cycles."""
        return int(self._group_visits(key, np.array([cycle]), slice(None)).sum())

    def before(self, key: int, block: int, cycles: Ints) -> Iterator[tuple[int, Ints]]:
        """[cycle, sample]: its visits in all earlier cycles, for one stretch of samples at a time.

        Each stretch comes with its first sample. Neighbours take their turns in blocks.
        """
        stride, counted = max(block, CHUNK // len(cycles)), np.zeros_like(self._sizes)
        is_whole = self._unit == 1 and not (self._whole % self._sizes).any()
        for start in range(0, len(self._group_of), stride):
            group_of = self._group_of[start : start + stride]
            groups, own, counts = np.unique(group_of, return_inverse=True, return_counts=True)
            sizes, visits = self._sizes[groups], self._group_visits(key, cycles, groups)
            if is_whole:
                yield start, (visits // sizes)[:, own]
                continue
            order = np.argsort(group_of, kind="stable")
            ranks = np.empty(len(order), np.int64)  # of each sample within its group
            firsts = counted[groups] - counts.cumsum() + counts
            ranks[order] = np.arange(len(order)) + np.repeat(firsts, counts)
            counted[groups] += counts
            turns = _turns(ranks, own, sizes, block, draws(derive(key, "turns"), groups))
            rounds, extra = np.divmod(visits, sizes)
            yield start, rounds[:, own] + (turns < extra[:, own])

    def _group_visits(self, key: int, cycles: Ints, groups: Ints | slice) -> Ints:
        """[cycle, group]: its visits in all earlier cycles."""
        cycles, parts = cycles.astype(np.int64)[:, None], self._parts[groups]
        periods, rest = np.divmod(cycles, self._unit)  # or a product could overflow
        head_starts = (self._head_starts[groups] + key % self._unit) % self._unit
        fractions = periods * parts + (rest * parts + head_starts) // self._unit
        visits: Ints = cycles * self._whole[groups] + fractions
        return visits


def _canonical(group_of: Ints, rates: NDArray[np.float64]) -> tuple[Ints, NDArray[np.float64]]:
    """Merge the groups of one whole count, and number all by their first sample."""
    firsts = np.full(len(rates), len(group_of))
    for start in range(0, len(group_of), CHUNK):
        groups = group_of[start : start + CHUNK]
        np.minimum.at(firsts, groups, np.arange(start, start + len(groups)))
    is_whole = np.abs(rates - np.rint(rates)) < 1e-12 * rates
    rates = np.where(is_whole, np.rint(rates), rates)
    distinct, merged = np.unique(rates[is_whole], return_inverse=True)
    earliest = np.full(len(distinct), len(group_of))
    np.minimum.at(earliest, merged, firsts[is_whole])
    firsts[is_whole] = earliest[merged]
    starts, one_of_each, numbers = np.unique(firsts, return_index=True, return_inverse=True)
    used = one_of_each[starts < len(group_of)]
    return numbers.astype(np.min_scalar_type(len(starts)))[group_of], rates[used]


def _turns(ranks: Ints, own: Ints, sizes: Ints, block: int, keys: Ints) -> Ints:
    """Each sample's place in its group's round. `own` is its group, into `sizes` and `keys`."""
    lengths = (sizes // MIN_BLOCKS).clip(1, block)
    blocks = sizes // lengths
    strides = blocks * 618_034 // 1_000_000  # the golden ratio spreads any stretch of turns evenly
    while (shared := np.gcd(strides, blocks) != 1).any():
        strides += shared
    number, within = np.divmod(ranks, lengths[own])
    number = np.where(number < blocks[own], number * strides[own] % blocks[own], number)
    shifts = (keys % sizes.astype(np.uint64)).astype(np.int64)
    turns: Ints = (number * lengths[own] + within + shifts[own]) % sizes[own]
    return turns


Runs = tuple[Ints, Ints]  # the first visit of each, and its length


class Share(NamedTuple):
    """One source's part of an epoch."""

    name: str
    samples: int  # numbered on from those of the source before
    quota: int  # visits in an epoch
    block: int  # neighbours that stay together; 1 is a full shuffle
    repeats: Repeats | None = None
    alone: bool = False  # in no mix, so that an epoch is one cycle, and `quota` only their mean
    scattered: bool = False  # a block is no neighbours, but samples from all over: see `Scatter`


class Scatter(NamedTuple):
    """Puts the samples of some shares in another order, so that their blocks hold no neighbours.

    Place p of a share of n samples has sample p * `golden_stride(n)` % n, so the samples of a
    block lie evenly over the share. Neighbours part as in a full shuffle, at the cost of blocks.
    """

    total: int = 0  # the samples of all shares
    shares: tuple[tuple[int, int], ...] = ()  # the first sample of each, and their number

    @classmethod
    def of(cls, shares: Iterable[Share], total: int) -> "Scatter":
        found, first = [], 0
        for share in shares:
            found += [(first, share.samples)] * share.scattered
            first += share.samples
        return cls(total, tuple(found))

    def __call__(self, visits: Ints) -> Ints:
        """From visits to places to visits to samples. The array is changed."""
        for first, count in self.shares:
            places = visits - visits // self.total * self.total - first  # `%` is much slower
            moved = places * golden_stride(count)
            moved -= moved // count * count + places
            visits += moved if count == self.total else moved * ((places >= 0) & (places < count))
        return visits


_IN_ORDER = Scatter()


@dataclass(frozen=True)
class Sequence:
    """A list of visits, kept as runs of consecutive numbers. An index counts along the list."""

    edges: Ints  # [run + 1]: the index at which each run starts
    shifts: Ints  # [run]: what to add to an index to get its visit
    scatter: Scatter = _IN_ORDER  # which is applied to that, but not to the `runs`

    @classmethod
    def of_runs(cls, starts: Ints, lengths: Ints, scatter: Scatter = _IN_ORDER) -> "Sequence":
        edges = _edges(lengths, narrowest(int(starts.max()) + int(lengths.sum())))
        return cls(edges, np.subtract(starts, edges[:-1], dtype=edges.dtype), scatter)

    def __len__(self) -> int:
        return int(self.edges[-1])

    def at(self, indexes: Ints) -> Ints:
        """The visits at some indexes."""
        return self.scatter(np.add(indexes, self.shifts[self._runs_at(indexes)], dtype=np.int64))

    def runs(self) -> Runs:
        return self.edges[:-1] + self.shifts, np.diff(self.edges)

    def visits(self) -> Iterator[Ints]:
        """Every visit, chunk by chunk."""
        for start, stop, runs, lengths in self._chunks():
            yield self.scatter(np.arange(start, stop) + np.repeat(self.shifts[runs], lengths))

    def samples(self, total: int) -> Iterator[Ints]:
        """The sample of every visit, chunk by chunk. `total` is the samples of all sources."""
        for start, stop, runs, lengths in self._chunks():
            shifts = self._sample_shifts(runs, total)
            yield self.scatter(np.arange(start, stop) + np.repeat(shifts, lengths))

    def values(self, column: Ints) -> Iterator[Ints]:
        """A column's value for every visit, chunk by chunk. It has one for each sample."""
        can_copy = column.flags.c_contiguous and not self.scatter.shares
        for start, stop, runs, lengths in self._chunks():
            shifts = self._sample_shifts(runs, len(column))
            firsts, longest = start + lengths.cumsum() - lengths + shifts, int(lengths.max())
            is_even = MIN_COPIED_RUN <= longest <= 2 * (stop - start) // len(lengths)
            if can_copy and is_even and firsts.max() + longest <= len(column):
                yield _copy_runs(column, firsts, lengths)
            else:
                yield column[self.scatter(np.arange(start, stop) + np.repeat(shifts, lengths))]

    def counts(self, total: int) -> Ints:
        """[sample]: its visits."""
        counts = np.zeros(total, np.uint32)
        for samples in self.samples(total):
            np.add.at(counts, samples, np.uint32(1))
        return to_narrowest(counts)

    def only(self, kept: NDArray[np.bool_]) -> "Sequence":
        """The visits at the indexes where `kept` is True."""
        starts, lengths = [], []
        for start in range(0, len(self), CHUNK):
            flags = kept[start : start + CHUNK]
            if not flags.any():
                continue
            stop = start + len(flags)
            first, last = self._runs_at(np.array([start, stop - 1]))
            is_cut = np.append(True, flags[1:] != flags[:-1])
            is_cut[self.edges[first + 1 : last + 1] - start] = True
            cuts = np.flatnonzero(is_cut)
            stays = flags[cuts]
            runs = first + self.edges[first + 1 : last + 1].searchsorted(start + cuts, "right")
            starts.append((start + cuts + self.shifts[runs])[stays].astype(self.edges.dtype))
            lengths.append(np.diff(cuts, append=len(flags))[stays].astype(self.edges.dtype))
        return Sequence.of_runs(np.concatenate(starts), np.concatenate(lengths), self.scatter)

    def _sample_shifts(self, runs: slice, total: int) -> Ints:
        """What to add to an index to get its sample, before any scatter."""
        shifts = self.shifts[runs].astype(np.int64)
        cycles: Ints = (self.edges[runs] + shifts) // total  # a run lies within one
        return shifts - cycles * total

    def _chunks(self) -> Iterator[tuple[int, int, slice, Ints]]:
        """Each chunk's first and last index, its runs, and how much of each run is in it."""
        for start in range(0, len(self), CHUNK):
            stop = min(start + CHUNK, len(self))
            first, last = self._runs_at(np.array([start, stop - 1]))
            lengths = np.diff(self.edges[first : last + 2].clip(start, stop))
            yield start, stop, slice(first, last + 1), lengths

    def _runs_at(self, indexes: Ints) -> Ints:
        # In the edges' own type: any other would make NumPy convert all of them.
        return self.edges.searchsorted(indexes.astype(self.edges.dtype), "right") - 1


def _copy_runs(column: Ints, firsts: Ints, lengths: Ints) -> Ints:
    """Each is copied in one piece, as long as the longest. Then the short ones lose their ends."""
    longest, width = int(lengths.max()), column.itemsize
    # Single values are fetched from memory side by side, and runs would be one after the other.
    column.take(np.append(firsts, firsts + longest - 1))
    pieces = np.ndarray(len(column) - longest + 1, f"V{longest * width}", column, strides=[width])
    rows: Ints = pieces[firsts].view(column.dtype).reshape(-1, longest)
    if (lengths[1:-1] == longest).all():  # as a rule, only the chunk's own ends cut a run
        return np.concatenate([rows[0, : lengths[0]], rows[1:].ravel()])[: lengths.sum()]
    return rows[np.arange(longest, dtype=lengths.dtype) < lengths[:, None]]


def apportion(visits: int, weights: Iterable[int | Fraction]) -> list[int]:
    """Whole numbers in the proportions of the weights, by largest remainder."""
    fractions = list(map(Fraction, weights))
    total = sum(fractions)
    exact = [visits * weight / total for weight in fractions]
    counts = list(map(math.floor, exact))
    by_remainder = sorted(range(len(exact)), key=lambda i: counts[i] - exact[i])
    for i in by_remainder[: visits - sum(counts)]:
        counts[i] += 1
    return counts


def slice_runs(starts: Ints, lengths: Ints, skip: int, count: int) -> Runs:
    """The `count` visits of some runs that come after the first `skip`."""
    total = int(lengths.sum(dtype=np.int64))
    if count >= total and not skip:  # as in an epoch that is one cycle
        return starts[lengths > 0], lengths[lengths > 0]
    edges = _edges(lengths, narrowest(total))
    within = edges.clip(skip, skip + count)
    starts, lengths = starts + (within - edges)[:-1], np.diff(within)
    return starts[lengths > 0], lengths[lengths > 0]


def to_narrowest(counts: Ints) -> Ints:
    """In the narrowest type, since there may be one for each sample."""
    return counts.astype(np.min_scalar_type(int(counts.max(initial=0))))


def _edges(lengths: Ints, dtype: type[np.int32] | type[np.int64]) -> Ints:
    edges = np.zeros(len(lengths) + 1, dtype)
    np.cumsum(lengths, dtype=dtype, out=edges[1:])
    return edges
