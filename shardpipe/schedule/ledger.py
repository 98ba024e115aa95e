"""Carries over a timeline's change what the run has given so far, sample by sample.

A source is followed by its name in a mix. Its samples are looked for in its next version first,
and what the epoch has given of those that are not there, in every other source.

A change that one of the first two releases made keeps their rules. Each source of a mix then made
up its own share of the whole epoch, and samples were matched by their fingerprints alone.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from shardpipe.arrays import Flags, Ints
from shardpipe.manifest.fingerprints import match_indices, may_be_same
from shardpipe.manifest.keys import Hashes
from shardpipe.plan.epochs import EntryStart, Epochs, Progress
from shardpipe.plan.position import Change, Position
from shardpipe.plan.sequence import Share, apportion, to_narrowest
from shardpipe.plan.train import TrainPlan
from shardpipe.selection.samples import Selection

SIEVE = 1 << 24  # flags that spare most samples the search among the removed ones


class SourceVisits(NamedTuple):
    """One source, at a change."""

    selection: Selection
    progress: Progress  # through its cycles
    given: Ints | None  # [sample]: its visits in this epoch, if there were any


class RemovedSamples(NamedTuple):
    """Samples that this epoch has visited, and that no source has now. They may come back."""

    fingerprints: Hashes = np.zeros(0, np.uint64)
    digests: Hashes = np.zeros(0, np.uint64)
    given: Ints = np.zeros(0, np.uint8)

    def plus(self, selection: Selection, given: Ints) -> "RemovedSamples":
        if not given.any():
            return self
        return RemovedSamples(
            np.append(self.fingerprints, selection.fingerprints(given > 0)),
            np.append(self.digests, selection.digests(given > 0)),
            np.append(self.given, given[given > 0]),
        )

    def without(self, rows: Ints) -> "RemovedSamples":
        fingerprints, digests, given = self
        return RemovedSamples(
            np.delete(fingerprints, rows), np.delete(digests, rows), np.delete(given, rows)
        )


class VisitLedger(NamedTuple):
    """What a run has given when an entry begins. Sources that it turns off stay in here."""

    epoch: int = 0
    sources: dict[str | None, SourceVisits] = {}  # noqa: RUF012 (it is never changed)
    removed: RemovedSamples = RemovedSamples()
    unfinished: tuple[tuple[Share, int], ...] = ()  # the visits that the last entry had left
    first_rules: bool = False  # of the change that ended it

    def at_end(
        self, plan: TrainPlan, parts: list[Selection], change: Change, phase: int
    ) -> "VisitLedger":
        """With all that an entry gave, up to the change that ends it."""
        epoch, epochs = change.epoch, plan.epochs
        ledger = self
        if epoch != self.epoch:
            sources = {name: own._replace(given=None) for name, own in self.sources.items()}
            ledger = VisitLedger(epoch, sources)
        visits: Ints = np.zeros(epochs.total, np.uint8)
        sources, ends = dict(ledger.sources), np.cumsum(list(map(len, parts)))
        unfinished: tuple[tuple[Share, int], ...] = ()
        if change.segments:
            start = Position(epoch, earlier=change.segments, phase=phase)
            left = plan.left(start).counts(epochs.total)
            visits = epochs.sequence(epoch, phase).counts(epochs.total) - left
            totals = (int(own.sum(dtype=np.int64)) for own in np.split(left, ends))
            unfinished = tuple(zip(plan.shares, totals, strict=False))
        for number, (share, own) in enumerate(
            zip(plan.shares, np.split(visits, ends), strict=False)
        ):
            progress = (
                Progress() if share.alone else epochs.progress(number, epoch, phase).plus(own)
            )
            before = sources[_name(share)].given if _name(share) in sources else None
            sources[_name(share)] = SourceVisits(parts[number], progress, _sum(before, own))
        return ledger._replace(
            sources=sources, unfinished=unfinished, first_rules=change.first_rules
        )

    def at_start(self, shares: tuple[Share, ...], parts: list[Selection]) -> "VisitLedger":
        """In the terms of the next entry's samples."""
        new = dict(zip(map(_name, shares), parts, strict=True))
        sources, removed, known = {}, self.removed, {}
        for name, old in self.sources.items():
            if name in new:
                sources[name], known[name], lost = _carry_over(old, new[name], self.first_rules)
            else:
                sources[name], lost = old._replace(given=None), old.given
            removed = removed if lost is None else removed.plus(old.selection, lost)
        for name, selection in new.items():
            source = sources.get(name) or SourceVisits(selection, Progress(), None)
            sources[name], removed = _count_returned(
                source, known.get(name), removed, self.first_rules
            )
        return self._replace(sources=sources, removed=removed)

    def entry_start(self, shares: tuple[Share, ...], seed: int, phase: int) -> EntryStart:
        """The rest of the epoch: what is due less what has been given, shared by the weights."""
        progress, owed = [], []
        for share in shares:
            _, own, given = self.sources[_name(share)]
            due = share.quota
            if share.alone:
                cycles, cycle = Epochs(shares, seed, None).cycles(0, phase), self.epoch - phase
                due, own = cycles.before(cycle + 1) - cycles.before(cycle), Progress(cycle)
                if given is not None:
                    given = np.minimum(given, cycles.visits(cycle, cycle + 1))
                    own = own.plus(given)
            progress.append(own)
            owed.append(due - (0 if given is None else int(given.sum(dtype=np.int64))))
        left = [max(0, visits) for visits in owed]
        if not self.first_rules:
            left = self._shared(max(0, sum(owed)), shares)
        return EntryStart(self.epoch, tuple(progress), tuple(left))

    def _shared(self, visits: int, shares: tuple[Share, ...]) -> list[int]:
        """Under the same weights as before, sources first give what they had left. That keeps the
        shares of the whole epoch exact."""
        quotas, carried = [share.quota for share in shares], [0] * len(shares)
        if _same_weights([share for share, _ in self.unfinished], shares):
            carried = [left for _, left in self.unfinished]
        if visits < sum(carried):
            return apportion(visits, carried)
        more = apportion(visits - sum(carried), quotas)
        return [first + second for first, second in zip(carried, more, strict=True)]


def _same_weights(before: Sequence[Share], after: Sequence[Share]) -> bool:
    """As far as quotas tell, which are rounded: to within one visit of the shorter epoch."""
    old, new = (sum(share.quota for share in shares) for shares in (before, after))
    return list(map(_name, before)) == list(map(_name, after)) and all(
        abs(a.quota * new - b.quota * old) < max(old, new)
        for a, b in zip(before, after, strict=True)
    )


def _name(share: Share) -> str | None:
    return None if share.alone else share.name


def _sum(first: Ints | None, second: Ints) -> Ints | None:
    total = second if first is None else to_narrowest(np.add(first, second, dtype=np.uint32))
    return total if total.any() else None


def _carry_over(
    old: SourceVisits, selection: Selection, first_rules: bool
) -> tuple[SourceVisits, Flags, Ints | None]:
    """A source's visits for its next version, which samples it had before, and what is lost."""
    (cycle, seen), given = old.progress, old.given
    known = np.zeros(len(selection), np.bool_)
    if seen is None and given is None:
        return SourceVisits(selection, old.progress, None), known, None
    before, after = _matches(old.selection, selection, first_rules)
    known[after] = True

    def moved(counts: Ints) -> Ints:
        new = np.zeros(len(selection), counts.dtype)
        new[after] = counts[before]
        return new

    progress = Progress(cycle) if seen is None else Progress(cycle).plus(moved(seen))
    if given is None:
        return SourceVisits(selection, progress, None), known, None
    lost = given.copy()
    lost[before] = 0
    return SourceVisits(selection, progress, moved(given)), known, lost


def _matches(
    old: Selection, new: Selection, first_rules: bool
) -> tuple[Ints | Flags, Ints | Flags]:
    """The samples that both have, as an index into each."""
    if old.dataset != new.dataset:
        before, after = match_indices(old.fingerprints(), new.fingerprints())
    else:
        ours, theirs = old.in_dataset(), new.in_dataset()
        if old.manifest.path == new.manifest.path:
            return theirs[ours], ours[theirs]
        before, after = np.flatnonzero(theirs[ours]), np.flatnonzero(ours[theirs])
    if first_rules:
        return before, after
    same = may_be_same(old.digests()[before], new.digests()[after])
    return before[same], after[same]


def _count_returned(
    source: SourceVisits, known: Flags | None, removed: RemovedSamples, first_rules: bool
) -> tuple[SourceVisits, RemovedSamples]:
    """Count removed samples that a source has again as given. Its cycle has counted the `known`."""
    selection, progress, given = source
    if not len(removed.given):
        return source, removed
    sieve, mask = np.zeros(SIEVE, np.bool_), np.uint64(SIEVE - 1)
    sieve[removed.fingerprints & mask] = True
    likely = np.concatenate([sieve[some & mask] for some in selection.fingerprint_chunks()])
    if given is not None:
        likely &= given == 0
    if not likely.any():
        return source, removed
    found, places = match_indices(removed.fingerprints, selection.fingerprints(likely))
    if not first_rules:
        same = may_be_same(removed.digests[found], selection.digests(likely)[places])
        found, places = found[same], places[same]
    visits = np.zeros(len(selection), removed.given.dtype)
    visits[np.flatnonzero(likely)[places]] = removed.given[found]
    # In a cycle that is under way, a newcomer sits out this one at most.
    seen = visits if known is None else (np.minimum(visits, 1) * ~known)
    return SourceVisits(selection, progress.plus(seen), _sum(given, visits)), removed.without(found)
