"""The visits of each epoch, before any batch size has a say.

An epoch takes the next visits from every source's cycles, and interleaves them evenly. A source of
a mix gives its quota, and a dataset on its own gives one whole cycle.
"""

from typing import NamedTuple

import numpy as np

from shardpipe.errors import ShardpipeError
from shardpipe.plan.cycles import Cycles, Progress
from shardpipe.plan.draws import derive
from shardpipe.plan.sequence import Runs, Sequence, Share

MAX_VISITS = 1 << 62  # over all epochs, so that they can be counted in 64 bits


class Handover(NamedTuple):
    """Where the sources of a timeline's entry take up, in the epoch in which it begins."""

    epoch: int
    progress: tuple[Progress, ...]  # of each share
    left: tuple[int, ...]  # its visits in the rest of that epoch


class Epochs:
    """The sequence of any epoch. `phase` is the epoch at which the sources' cycles began."""

    def __init__(self, shares: tuple[Share, ...], seed: int, handover: Handover | None) -> None:
        self.shares, self._seed, self.handover = shares, seed, handover
        self.total = sum(share.samples for share in shares)
        self.has_repeats = any(share.repeats for share in shares)
        in_step = not handover or shares[0].alone  # or its cycles no longer begin with an epoch
        same = all(share.quota == share.samples for share in shares)
        self.once_each = in_step and same and not self.has_repeats

    def is_whole(self, epoch: int) -> bool:
        """Whether all of an epoch is ours."""
        return not self.handover or self.handover.epoch != epoch

    def cycles(self, number: int, phase: int) -> Cycles:
        return Cycles(self.shares[number], derive("sequence", self._seed, phase), self.total)

    def sequence(self, epoch: int, phase: int) -> Sequence:
        if epoch * max(share.quota for share in self.shares) >= MAX_VISITS:
            raise ShardpipeError(f"Epoch {epoch:,} is past the last that can be planned.")
        stretches = [self._stretch(number, epoch, phase) for number in range(len(self.shares))]
        if not (length := sum(count for _, _, count in stretches)):
            raise ShardpipeError(f"The repeats leave no visit for epoch {epoch:,}. Raise them.")
        if len(stretches) == 1:
            return Sequence.of_runs(*self.cycles(0, phase).upcoming(*stretches[0]))
        parts, first = [], 0
        for number, (progress, skip, count) in enumerate(stretches):
            if count:
                runs = self.cycles(number, phase).upcoming(progress, skip, count)
                parts.append(_timed(runs, first, count, length))
            first += self.shares[number].samples
        starts, lengths, times = map(np.concatenate, zip(*parts, strict=True))
        del parts, runs
        order = np.argsort(times, kind="stable")
        return Sequence.of_runs(starts[order], lengths[order])

    def progress(self, number: int, epoch: int, phase: int) -> Progress:
        """That of a share, where an epoch's sequence begins."""
        progress, skip, _ = self._stretch(number, epoch, phase)
        return self.cycles(number, phase).after(progress, skip)

    def _stretch(self, number: int, epoch: int, phase: int) -> tuple[Progress, int, int]:
        """A share's part of an epoch: from where, past how many visits, and how many."""
        share, handover = self.shares[number], self.handover
        if handover and handover.epoch == epoch:
            return handover.progress[number], 0, handover.left[number]
        if share.alone:
            cycles, cycle = self.cycles(number, phase), epoch - phase
            return Progress(cycle), 0, cycles.before(cycle + 1) - cycles.before(cycle)
        if handover:
            skip = handover.left[number] + (epoch - handover.epoch - 1) * share.quota
            return handover.progress[number], skip, share.quota
        return Progress(), (epoch - phase) * share.quota, share.quota


def _timed(runs: Runs, first: int, count: int, length: int) -> tuple[np.ndarray, ...]:
    """A run's time is how far its middle is through its source's `count`, scaled to the epoch."""
    starts, lengths = runs
    middles = np.cumsum(lengths, dtype=np.int64) - (lengths + 1) // 2
    return first + starts.astype(np.int64), lengths, (2 * middles + 1) * length // count
