"""Counts and numbers the items of groups, in time that does not depend on the empty groups."""

import numpy as np

from shardpipe.plan.draws import Ints

CHUNK = 1 << 17  # samples at a time in a pass over all of them, so that temporaries stay in cache


def tally(values: Ints, length: int) -> Ints:
    """`np.bincount`, without the 8-byte copy of its whole input."""
    counts = np.zeros(length, np.int64)
    stride = max(CHUNK, length)
    for start in range(0, len(values), stride):
        counts += np.bincount(values[start : start + stride].astype(np.intp), minlength=length)
    return counts


def occurring(values: Ints, length: int) -> tuple[Ints, Ints]:
    """Which of the numbers below `length` occur, in order, and how often each does."""
    if length > len(values):
        return np.unique(values, return_counts=True)
    counts = tally(values, length)
    found = np.flatnonzero(counts)
    return found, counts[found]


def ranges(starts: Ints, lengths: Ints) -> Ints:
    """Several `np.arange(start, start + length)`, one after the other."""
    before = np.cumsum(lengths) - lengths
    numbers: Ints = np.arange(lengths.sum()) + np.repeat(starts - before, lengths)
    return numbers


def number_within(groups: Ints, group_count: int) -> tuple[Ints, Ints]:
    """For sorted group numbers: each item's number within its group, and each group's size."""
    sizes = np.bincount(groups, minlength=group_count)
    return np.arange(len(groups)) - (np.cumsum(sizes) - sizes)[groups], sizes
