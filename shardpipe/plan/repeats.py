"""How often each sample is visited in a cycle, where that is not once.

Samples with equal counts are a group. A group is due a number of visits that need not be whole, so
each cycle gives it what is due so far, rounded down, less what it has had. Those visits go round
the group's samples in a fixed order. A sample is thus never a whole visit from its due, and nor is
a group, which for `balance` is a class.
"""

import hashlib
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from shardpipe.plan.counting import CHUNK, tally
from shardpipe.plan.draws import Ints, derive, draws

MAX_EPOCH_SIZE = 2_000_000_000
MIN_BLOCKS = 64  # in a group, so that a part of it comes from all over the data


class Repeats:
    """The counts of all samples. Equal counts give equal objects, however they were grouped.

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
