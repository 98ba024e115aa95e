"""An epoch's visits to samples, as shuffled runs of neighbours. No batch size has a say in it.

Each source goes through its samples in cycles, and each cycle is a new shuffle of its blocks. An
epoch takes the next `quota` visits from every source, and interleaves them evenly. A plain dataset
is the case of one source whose quota is one cycle.

A visit is a number: the sample's, plus the total of samples for each earlier cycle of its source in
this epoch. So a repeat differs from the first visit, and `visit % total` is the sample.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardpipe.plan.counting import CHUNK
from shardpipe.plan.draws import Ints, derive, draws, narrowest


class Share(NamedTuple):
    """One source's part of an epoch."""

    name: str
    samples: int  # numbered on from those of the source before
    quota: int  # visits in an epoch
    block: int  # neighbours that stay together; 1 is a full shuffle


@dataclass(frozen=True)
class Sequence:
    """A list of visits, kept as runs of consecutive numbers. An index counts along the list."""

    edges: Ints  # [run + 1]: the index at which each run starts
    shifts: Ints  # [run]: what to add to an index to get its visit

    @classmethod
    def of_runs(cls, starts: Ints, lengths: Ints) -> "Sequence":
        edges = _edges(lengths, narrowest(int(starts.max()) + int(lengths.sum())))
        return cls(edges, np.subtract(starts, edges[:-1], dtype=edges.dtype))

    @classmethod
    def of_epoch(cls, shares: tuple[Share, ...], key: int, epoch: int) -> "Sequence":
        total, length = sum(s.samples for s in shares), sum(s.quota for s in shares)
        if len(shares) == 1:
            return cls.of_runs(*_runs(shares[0], key, epoch, total))
        parts, first = [], 0
        for share in shares:
            starts, lengths = _runs(share, key, epoch, total)
            # A run's time is how far its middle is through the source's quota, scaled to the epoch.
            middles = np.cumsum(lengths, dtype=np.int64) - (lengths + 1) // 2
            times = (2 * middles + 1) * length // share.quota
            parts.append((first + starts.astype(np.int64), lengths, times))
            first += share.samples
        starts, lengths, times = map(np.concatenate, zip(*parts, strict=True))
        del parts, middles
        order = np.argsort(times, kind="stable")
        return cls.of_runs(starts[order], lengths[order])

    def __len__(self) -> int:
        return int(self.edges[-1])

    def at(self, indexes: Ints) -> Ints:
        """The visits at some indexes."""
        return np.add(indexes, self.shifts[self._runs_at(indexes)], dtype=np.int64)

    def samples(self, total: int) -> Iterator[Ints]:
        """The sample of every visit, chunk by chunk. `total` is the samples of all sources."""
        for start in range(0, len(self), CHUNK):
            stop = min(start + CHUNK, len(self))
            first, last = self._runs_at(np.array([start, stop - 1]))
            lengths: Ints = np.diff(self.edges[first : last + 2].clip(start, stop))
            shifts = self.shifts[first : last + 1].astype(np.int64)
            cycles = (self.edges[first : last + 1] + shifts) // total  # a run lies within one
            yield np.arange(start, stop) + np.repeat(shifts - cycles * total, lengths)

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

    def _runs_at(self, indexes: Ints) -> Ints:
        # In the edges' own type: any other would make NumPy convert all of them.
        return self.edges.searchsorted(indexes.astype(self.edges.dtype), "right") - 1


def _runs(share: Share, key: int, epoch: int, total: int) -> tuple[Ints, Ints]:
    """The first visit and the length of each run that a source gives to an epoch."""
    name, samples, quota, block = share
    first, used = divmod(epoch * quota, samples)  # the cycle at which the epoch starts, and where
    cycles = np.arange(-(-(used + quota) // samples))[:, None]
    keys = draws(derive(key, name), first + cycles)

    # [cycle, block]. The short block stays last; a rotation moves it, and every cut, each cycle.
    whole, rest = divmod(samples, block)
    dtype = narrowest((len(cycles) + 2) * total)
    starts: Ints = np.full((len(cycles), whole + 1), whole, dtype)
    starts[:, :whole] = np.argsort(draws(keys, np.arange(1, whole + 1, dtype=dtype)), axis=1)
    starts = (starts * block + (keys % np.uint64(samples)).astype(dtype)) % samples
    lengths = np.full_like(starts, block)
    lengths[:, whole] = rest

    wraps = np.flatnonzero(starts + lengths > samples)  # a block that runs over the end is two runs
    overhang = starts.flat[wraps] + lengths.flat[wraps] - samples
    lengths.flat[wraps] -= overhang
    starts += (cycles * total).astype(dtype)
    starts = np.insert(starts, wraps + 1, wraps // (whole + 1) * total)
    edges = _edges(np.insert(lengths, wraps + 1, overhang), dtype)

    # Keep what this epoch takes of its first and last cycles.
    within = edges.clip(used, used + quota)
    starts += (within - edges)[:-1]
    lengths = np.diff(within)
    return starts[lengths > 0], lengths[lengths > 0]


def _edges(lengths: Ints, dtype: type[np.int32] | type[np.int64]) -> Ints:
    edges = np.zeros(len(lengths) + 1, dtype)
    np.cumsum(lengths, dtype=dtype, out=edges[1:])
    return edges
