"""A list of visits to samples, as runs of neighbours. `cycles` says how a visit is numbered."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from fractions import Fraction
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardpipe.plan.counting import CHUNK
from shardpipe.plan.draws import Ints, narrowest
from shardpipe.plan.repeats import Repeats

Runs = tuple[Ints, Ints]  # the first visit of each, and its length


class Share(NamedTuple):
    """One source's part of an epoch."""

    name: str
    samples: int  # numbered on from those of the source before
    quota: int  # visits in an epoch
    block: int  # neighbours that stay together; 1 is a full shuffle
    repeats: Repeats | None = None
    alone: bool = False  # in no mix, so that an epoch is one cycle, and `quota` only their mean


@dataclass(frozen=True)
class Sequence:
    """A list of visits, kept as runs of consecutive numbers. An index counts along the list."""

    edges: Ints  # [run + 1]: the index at which each run starts
    shifts: Ints  # [run]: what to add to an index to get its visit

    @classmethod
    def of_runs(cls, starts: Ints, lengths: Ints) -> "Sequence":
        edges = _edges(lengths, narrowest(int(starts.max()) + int(lengths.sum())))
        return cls(edges, np.subtract(starts, edges[:-1], dtype=edges.dtype))

    def __len__(self) -> int:
        return int(self.edges[-1])

    def at(self, indexes: Ints) -> Ints:
        """The visits at some indexes."""
        return np.add(indexes, self.shifts[self._runs_at(indexes)], dtype=np.int64)

    def runs(self) -> Runs:
        return self.edges[:-1] + self.shifts, np.diff(self.edges)

    def visits(self) -> Iterator[Ints]:
        """Every visit, chunk by chunk."""
        for start, stop, runs, lengths in self._chunks():
            yield np.arange(start, stop) + np.repeat(self.shifts[runs], lengths)

    def samples(self, total: int) -> Iterator[Ints]:
        """The sample of every visit, chunk by chunk. `total` is the samples of all sources."""
        for start, stop, runs, lengths in self._chunks():
            shifts = self.shifts[runs].astype(np.int64)
            cycles = (self.edges[runs] + shifts) // total  # a run lies within one
            yield np.arange(start, stop) + np.repeat(shifts - cycles * total, lengths)

    def counts(self, total: int) -> Ints:
        """[sample]: its visits."""
        counts = np.zeros(total, np.uint32)
        for samples in self.samples(total):
            np.add.at(counts, samples, np.uint32(1))
        return narrowed(counts)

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
        return Sequence.of_runs(np.concatenate(starts), np.concatenate(lengths))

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


def clipped(starts: Ints, lengths: Ints, skip: int, count: int) -> Runs:
    """The `count` visits of some runs that come after the first `skip`."""
    edges = _edges(lengths, narrowest(int(lengths.sum(dtype=np.int64))))
    within = edges.clip(skip, skip + count)
    starts, lengths = starts + (within - edges)[:-1], np.diff(within)
    return starts[lengths > 0], lengths[lengths > 0]


def narrowed(counts: Ints) -> Ints:
    """In the narrowest type, since there may be one for each sample."""
    return counts.astype(np.min_scalar_type(int(counts.max(initial=0))))


def _edges(lengths: Ints, dtype: type[np.int32] | type[np.int64]) -> Ints:
    edges = np.zeros(len(lengths) + 1, dtype)
    np.cumsum(lengths, dtype=dtype, out=edges[1:])
    return edges
