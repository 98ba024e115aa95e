"""The visits of each epoch, before any batch size has a say.

Each source is an endless list of visits: cycle after cycle, each a new shuffle of its blocks. A
cycle visits every sample once, or as often as its `Repeats` say. An epoch takes the next visits
from every source, and interleaves them evenly. A source of a mix gives its quota, and a dataset on
its own gives one whole cycle.

A visit is a number: the sample's, plus the total of samples for each of its earlier visits since
the start of the first cycle that is looked at. So a sample's visits all differ, and `visit % total`
is the sample.
"""

from bisect import bisect_right
from typing import NamedTuple

import numpy as np

from shardpipe.arrays import Ints, narrowest, ranges
from shardpipe.errors import ShardpipeError
from shardpipe.plan.draws import derive, draws, in_order_of_draws
from shardpipe.plan.sequence import Runs, Scatter, Sequence, Share, slice_runs, to_narrowest

MAX_VISITS = 1 << 62  # over all epochs, so that they can be counted in 64 bits


class Progress(NamedTuple):
    """How far a source has come. Only after a change of a timeline is there anything `seen`."""

    cycle: int = 0
    seen: Ints | None = None  # [sample]: its visits from that cycle on that are over already

    def plus(self, visits: Ints) -> "Progress":
        seen = visits if self.seen is None else np.add(self.seen, visits, dtype=np.uint32)
        return Progress(self.cycle, to_narrowest(seen) if seen.any() else None)


class Cycles:
    """The cycles of one share. `total` is the samples of all sources."""

    def __init__(self, share: Share, key: int, total: int) -> None:
        self._samples, self._block, self._repeats = share.samples, share.block, share.repeats
        self._key, self._total = derive(key, share.name), total
        self._scatter = Scatter.of([share], total)

    def before(self, cycle: int) -> int:
        """The visits of all earlier cycles."""
        if self._repeats is None:
            return cycle * self._samples
        return self._repeats.total_before(self._key, cycle)

    def visits(self, first: int, stop: int) -> Ints:
        """[sample]: its visits in some cycles."""
        if self._repeats is None:
            return np.broadcast_to(to_narrowest(np.array(stop - first)), self._samples)
        stretches = self._repeats.before(self._key, self._block, np.array([first, stop]))
        return np.concatenate([to_narrowest(after - before) for _, (before, after) in stretches])

    def upcoming(self, progress: Progress, skip: int, count: int) -> Runs:
        """The `count` visits that come after the next `skip`."""
        (cycle, seen), skip = self._forward(progress, skip)
        if seen is None:
            return self._runs(self.before(cycle) + skip, count)
        enough = skip + count + int(seen.sum(dtype=np.int64))
        sequence = Sequence.of_runs(*self._runs(self.before(cycle), enough), self._scatter)
        pairs = (np.divmod(visits, self._total) for visits in sequence.visits())
        unseen = np.concatenate([earlier >= seen[samples] for earlier, samples in pairs])
        return slice_runs(*sequence.only(unseen).runs(), skip, count)

    def after(self, progress: Progress, count: int) -> Progress:
        """The progress once the next `count` visits are over."""
        progress, count = self._forward(progress, count)
        if not count:
            return progress
        visits = Sequence.of_runs(*self.upcoming(progress, 0, count), self._scatter)
        return progress.plus(visits.counts(self._total)[: self._samples])

    def _forward(self, progress: Progress, skip: int) -> tuple[Progress, int]:
        """Pass over the whole cycles among the next `skip` visits, and say how many that leaves."""
        first, seen = progress
        position = self.before(first) + skip
        cycle = self._cycle_at(position)
        if seen is None:
            return Progress(cycle), position - self.before(cycle)

        def unseen_before(stop: int) -> int:
            had = np.minimum(seen, self.visits(first, stop)).sum(dtype=np.int64)
            return self.before(stop) - self.before(first) - int(had)

        later = range(cycle + 1, self._cycle_at(position + int(seen.sum(dtype=np.int64))) + 1)
        cycle += bisect_right(later, skip, key=unseen_before)
        if cycle == first:
            return progress, skip
        left = seen - np.minimum(seen, self.visits(first, cycle))
        return Progress(cycle).plus(left), skip - unseen_before(cycle)

    def _cycle_at(self, position: int) -> int:
        if self._repeats is None:
            return position // self._samples
        # No sample is a whole visit from its due, which bounds the search.
        guess, slack = (int(n / self._repeats.mean) for n in (position, self._samples))
        candidates = range(max(0, guess - 2 * slack - 2), guess + 2 * slack + 3)
        return candidates[bisect_right(candidates, position, key=self.before) - 1]

    def _runs(self, position: int, count: int) -> Runs:
        first, last = self._cycle_at(position), self._cycle_at(position + count - 1)
        make = self._plain_runs if self._repeats is None else self._repeated_runs
        return slice_runs(*make(first, last - first + 1), position - self.before(first), count)

    def _plain_runs(self, first: int, count: int) -> Runs:
        samples, block, total = self._samples, self._block, self._total
        cycles = np.arange(count)[:, None]
        keys = draws(self._key, first + cycles)

        # [cycle, block]. The short block stays last; each cycle rotates it, and every cut.
        whole, rest = divmod(samples, block)
        dtype = narrowest((count + 2) * total)
        starts: Ints = np.full((count, whole + 1), whole, dtype)
        for places, counters in in_order_of_draws(keys, range(1, whole + 1)):
            starts[:, places] = counters - 1
        starts *= block
        starts += (keys % np.uint64(samples)).astype(dtype)
        np.subtract(starts, samples, out=starts, where=starts >= samples)
        lengths = np.full_like(starts, block)
        lengths[:, whole] = rest

        wraps = np.flatnonzero(starts + lengths > samples)  # a block over the end is two runs
        overhang = starts.flat[wraps] + lengths.flat[wraps] - samples
        lengths.flat[wraps] -= overhang
        starts += (cycles * total).astype(dtype)
        starts = np.insert(starts, wraps + 1, wraps // (whole + 1) * total)
        return starts, np.insert(lengths, wraps + 1, overhang)

    def _repeated_runs(self, first: int, count: int) -> Runs:
        """Each block draws a time in the cycle, and a sample's visits are evenly spaced from it."""
        assert self._repeats
        cycles = first + np.arange(count + 1)
        keys, found = draws(self._key, cycles), []
        shifts = (keys % np.uint64(self._block)).astype(np.int64)  # so that the cuts move
        for start, before in self._repeats.before(self._key, self._block, cycles):
            cycle, sample = np.nonzero(counts := np.diff(before, axis=0))
            counts, earlier = counts[cycle, sample], before[cycle, sample] - before[0, sample]
            drawn = draws(keys[cycle], (start + sample + shifts[cycle]) // self._block + 1)
            turn = ranges(np.zeros_like(counts), counts)
            times = np.repeat(drawn >> np.uint64(32), counts).astype(np.int64)
            times = (times + (turn << 32) // np.repeat(counts, counts)) & 0xFFFF_FFFF
            times |= np.repeat(cycle << 32, counts)
            visits = np.repeat(start + sample + earlier * self._total, counts) + turn * self._total
            order = np.argsort(times, kind="stable")
            times, visits = times[order], visits[order]
            goes_on = (np.diff(times, prepend=-1) == 0) & (np.diff(visits, prepend=0) == 1)
            cuts = np.flatnonzero(~goes_on | (visits % self._total == 0))
            found.append(
                (times[cuts], visits[cuts], to_narrowest(np.diff(cuts, append=len(visits))))
            )
        times, starts, lengths = map(np.concatenate, zip(*found, strict=True))
        del found
        order = np.argsort(times, kind="stable")
        return starts[order], lengths[order].astype(np.int32)


class EntryStart(NamedTuple):
    """Where the sources of a timeline's entry take up, in the epoch in which it begins."""

    epoch: int
    progress: tuple[Progress, ...]  # of each share
    left: tuple[int, ...]  # its visits in the rest of that epoch


class Epochs:
    """The sequence of any epoch. `phase` is the epoch at which the sources' cycles began."""

    def __init__(
        self, shares: tuple[Share, ...], seed: int, entry_start: EntryStart | None
    ) -> None:
        self.shares, self._seed, self.entry_start = shares, seed, entry_start
        self.total = sum(share.samples for share in shares)
        self._scatter = Scatter.of(shares, self.total)
        self.has_repeats = any(share.repeats for share in shares)
        in_step = not entry_start or shares[0].alone  # or its cycles no longer begin with an epoch
        same = all(share.quota == share.samples for share in shares)
        self.once_each = in_step and same and not self.has_repeats

    def is_whole(self, epoch: int) -> bool:
        """Whether all of an epoch is ours."""
        return not self.entry_start or self.entry_start.epoch != epoch

    def cycles(self, number: int, phase: int) -> Cycles:
        return Cycles(self.shares[number], derive("sequence", self._seed, phase), self.total)

    def sequence(self, epoch: int, phase: int) -> Sequence:
        if epoch * max(share.quota for share in self.shares) >= MAX_VISITS:
            raise ShardpipeError(f"Epoch {epoch:,} is past the last that can be planned.")
        stretches = [self._stretch(number, epoch, phase) for number in range(len(self.shares))]
        if not (length := sum(count for _, _, count in stretches)):
            raise ShardpipeError(f"The repeats leave no visit for epoch {epoch:,}. Raise them.")
        if len(stretches) == 1:
            return Sequence.of_runs(*self.cycles(0, phase).upcoming(*stretches[0]), self._scatter)
        parts, first = [], 0
        for number, (progress, skip, count) in enumerate(stretches):
            if count:
                runs = self.cycles(number, phase).upcoming(progress, skip, count)
                parts.append(_time_runs(runs, first, count, length))
            first += self.shares[number].samples
        starts, lengths, times = map(np.concatenate, zip(*parts, strict=True))
        del parts, runs
        order = np.argsort(times, kind="stable")
        return Sequence.of_runs(starts[order], lengths[order], self._scatter)

    def progress(self, number: int, epoch: int, phase: int) -> Progress:
        """That of a share, where an epoch's sequence begins."""
        progress, skip, _ = self._stretch(number, epoch, phase)
        return self.cycles(number, phase).after(progress, skip)

    def _stretch(self, number: int, epoch: int, phase: int) -> tuple[Progress, int, int]:
        """A share's part of an epoch: from where, past how many visits, and how many."""
        share, entry_start = self.shares[number], self.entry_start
        if entry_start and entry_start.epoch == epoch:
            return entry_start.progress[number], 0, entry_start.left[number]
        if share.alone:
            cycles, cycle = self.cycles(number, phase), epoch - phase
            return Progress(cycle), 0, cycles.before(cycle + 1) - cycles.before(cycle)
        if entry_start:
            skip = entry_start.left[number] + (epoch - entry_start.epoch - 1) * share.quota
            return entry_start.progress[number], skip, share.quota
        return Progress(), (epoch - phase) * share.quota, share.quota


def _time_runs(runs: Runs, first: int, count: int, length: int) -> tuple[np.ndarray, ...]:
    """A run's time is how far its middle is through its source's `count`, scaled to the epoch."""
    starts, lengths = runs
    middles = np.cumsum(lengths, dtype=np.int64) - (lengths + 1) // 2
    return first + starts.astype(np.int64), lengths, (2 * middles + 1) * length // count
