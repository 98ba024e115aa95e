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

from shardpipe.plan.draws import Ints, derive, draws
from shardpipe.plan.population import CHUNK


class Source(NamedTuple):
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
        edges = np.append(0, np.cumsum(lengths))
        return cls(edges, starts - edges[:-1])

    @classmethod
    def of_epoch(cls, sources: tuple[Source, ...], key: int, epoch: int) -> "Sequence":
        total, length = sum(s.samples for s in sources), sum(s.quota for s in sources)
        parts, first = [], 0
        for source in sources:
            starts, lengths = _runs(source, derive(key, source.name), epoch, total)
            if len(sources) == 1:
                return cls.of_runs(starts, lengths)
            middles = np.cumsum(lengths) - (lengths + 1) // 2
            parts.append((first + starts, lengths, (2 * middles + 1) * length // source.quota))
            first += source.samples
        starts, lengths, times = map(np.concatenate, zip(*parts, strict=True))
        order = np.argsort(times, kind="stable")
        return cls.of_runs(starts[order], lengths[order])

    def __len__(self) -> int:
        return int(self.edges[-1])

    def at(self, indexes: Ints) -> Ints:
        visits: Ints = indexes + self.shifts[self.edges.searchsorted(indexes, "right") - 1]
        return visits

    def chunks(self) -> Iterator[Ints]:
        """All visits, in order."""
        for start in range(0, len(self), CHUNK):
            stop = min(start + CHUNK, len(self))
            first, last = np.searchsorted(self.edges, [start + 1, stop])
            lengths: Ints = np.diff(self.edges[first - 1 : last + 1].clip(start, stop))
            yield np.arange(start, stop) + np.repeat(self.shifts[first - 1 : last], lengths)

    def only(self, kept: NDArray[np.bool_]) -> "Sequence":
        cuts = np.union1d(self.edges, np.flatnonzero(kept[1:] != kept[:-1]) + 1)
        stays = kept[cuts[:-1]]
        return Sequence.of_runs(self.at(cuts[:-1][stays]), np.diff(cuts)[stays])


def _runs(source: Source, key: int, epoch: int, total: int) -> tuple[Ints, Ints]:
    """The first visit and the length of each run that a source gives to an epoch."""
    _, samples, quota, block = source
    first, used = divmod(epoch * quota, samples)
    rounds = np.arange(-(-(used + quota) // samples))[:, None]
    keys = draws(key, first + rounds)

    # [round, block]. The short block stays last; a rotation moves it, and every cut, each cycle.
    whole, rest = divmod(samples, block)
    order = np.argsort(draws(keys, 1 + np.arange(whole)), axis=1)
    rotations = (keys % np.uint64(samples)).astype(np.int64)
    starts = (np.insert(order, whole, whole, axis=1) * block + rotations) % samples
    lengths = np.tile(np.append(np.full(whole, block), rest), len(rounds))

    overhang = starts.ravel() + lengths - samples  # a block that runs over the end is two runs
    wraps = np.flatnonzero(overhang > 0)
    lengths[wraps] -= overhang[wraps]
    starts = np.insert((starts + rounds * total).ravel(), wraps + 1, wraps // (whole + 1) * total)
    lengths = np.insert(lengths, wraps + 1, overhang[wraps])

    edges = np.append(0, np.cumsum(lengths))
    within = np.clip(edges, used, used + quota)
    lengths = np.diff(within)
    return (starts + (within - edges)[:-1])[lengths > 0], lengths[lengths > 0]
