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

from shardpipe.plan.draws import Ints, derive, draws, narrowest
from shardpipe.plan.population import CHUNK


class Share(NamedTuple):
    name: str
    samples: int  # numbered on from those of the source before
    quota: int  # visits in an epoch
    block: int  # neighbours that stay together; 1 is a full shuffle


@dataclass(frozen=True)
class Sequence:
    edges: Ints  # [run + 1]: the index at which each run starts
    shifts: Ints  # [run]: what to add to an index to get its visit

    @classmethod
    def of_runs(cls, starts: Ints, lengths: Ints) -> "Sequence":
        edges = _edges(lengths, narrowest(int(starts.max()) + int(lengths.sum())))
        return cls(edges, np.subtract(starts, edges[:-1], dtype=edges.dtype))

    @classmethod
    def of_epoch(cls, shares: tuple[Share, ...], key: int, epoch: int) -> "Sequence":
        total, length = sum(s.samples for s in shares), sum(s.quota for s in shares)
        parts, first = [], 0
        for share in shares:
            starts, lengths = _runs(share, derive(key, share.name), epoch, total)
            if len(shares) == 1:
                return cls.of_runs(starts, lengths)
            middles = np.cumsum(lengths, dtype=np.int64) - (lengths + 1) // 2
            parts.append(
                (
                    first + starts.astype(np.int64),
                    lengths,
                    (2 * middles + 1) * length // share.quota,
                )
            )
            first += share.samples
        starts, lengths, times = map(np.concatenate, zip(*parts, strict=True))
        order = np.argsort(times, kind="stable")
        return cls.of_runs(starts[order], lengths[order])

    def __len__(self) -> int:
        return int(self.edges[-1])

    def at(self, indexes: Ints) -> Ints:
        return np.add(indexes, self.shifts[self._runs_at(indexes)], dtype=np.int64)

    def chunks(self) -> Iterator[Ints]:
        """All visits, in order."""
        for start in range(0, len(self), CHUNK):
            stop = min(start + CHUNK, len(self))
            first, last = self._runs_at(np.array([start, stop - 1]))
            lengths: Ints = np.diff(self.edges[first : last + 2].clip(start, stop))
            yield np.arange(start, stop) + np.repeat(self.shifts[first : last + 1], lengths)

    def only(self, kept: NDArray[np.bool_]) -> "Sequence":
        cuts = np.union1d(self.edges, np.flatnonzero(kept[1:] != kept[:-1]) + 1)
        stays = kept[cuts[:-1]]
        return Sequence.of_runs(self.at(cuts[:-1][stays]), np.diff(cuts)[stays])

    def _runs_at(self, indexes: Ints) -> Ints:
        # In the edges' own type: any other would make NumPy convert all of them.
        return self.edges.searchsorted(indexes.astype(self.edges.dtype), "right") - 1


def _runs(share: Share, key: int, epoch: int, total: int) -> tuple[Ints, Ints]:
    """The first visit and the length of each run that a source gives to an epoch."""
    _, samples, quota, block = share
    first, used = divmod(epoch * quota, samples)
    rounds = np.arange(-(-(used + quota) // samples))[:, None]
    keys = draws(key, first + rounds)

    # [round, block]. The short block stays last; a rotation moves it, and every cut, each cycle.
    whole, rest = divmod(samples, block)
    dtype = narrowest((len(rounds) + 2) * total)
    starts: Ints = np.full((len(rounds), whole + 1), whole, dtype)
    starts[:, :whole] = np.argsort(draws(keys, np.arange(1, whole + 1, dtype=dtype)), axis=1)
    starts = (starts * block + (keys % np.uint64(samples)).astype(dtype)) % samples
    lengths = np.full_like(starts, block)
    lengths[:, whole] = rest

    wraps = np.flatnonzero(starts + lengths > samples)  # a block that runs over the end is two runs
    overhang = starts.flat[wraps] + lengths.flat[wraps] - samples
    lengths.flat[wraps] -= overhang
    starts += (rounds * total).astype(dtype)
    starts = np.insert(starts, wraps + 1, wraps // (whole + 1) * total)
    edges = _edges(np.insert(lengths, wraps + 1, overhang), dtype)

    within = edges.clip(used, used + quota)
    starts += (within - edges)[:-1]
    lengths = np.diff(within)
    return starts[lengths > 0], lengths[lengths > 0]


def _edges(lengths: Ints, dtype: type[np.int32] | type[np.int64]) -> Ints:
    edges = np.zeros(len(lengths) + 1, dtype)
    np.cumsum(lengths, dtype=dtype, out=edges[1:])
    return edges
