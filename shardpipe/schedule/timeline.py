"""One rank's batches over a timeline: each entry's own schedule, one after the other.

Carries over a timeline's change what the run has given so far, sample by sample.

A source is followed by its name in a mix. Its samples are looked for in its next version first,
and what the epoch has given of those that are not there, in every other source.

A change that one of the first two releases made keeps their rules. Each source of a mix then made
up its own share of the whole epoch, and samples were matched by their fingerprints alone.
"""

from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from shardpipe.arrays import Flags, Ints
from shardpipe.job import Job
from shardpipe.manifest.keys import Hashes, may_be_same, paired
from shardpipe.plan.epochs import Epochs, Handover, Progress
from shardpipe.plan.position import Change, Position
from shardpipe.plan.segment import PlannedBatch
from shardpipe.plan.sequence import Share, apportion, narrowed
from shardpipe.plan.train import TrainPlan
from shardpipe.schedule.schedule import EndlessSchedule, TrainSchedule
from shardpipe.selection.samples import Selection
from shardpipe.selection.sources import MixedSelection

SIEVE = 1 << 24  # flags that spare most samples the search among the strays


class Account(NamedTuple):
    """One source, at a change."""

    selection: Selection
    progress: Progress  # through its cycles
    given: Ints | None  # [sample]: its visits in this epoch, if there were any


class Strays(NamedTuple):
    """Samples that this epoch has visited, and that no source has now. They may come back."""

    fingerprints: Hashes = np.zeros(0, np.uint64)
    digests: Hashes = np.zeros(0, np.uint64)
    given: Ints = np.zeros(0, np.uint8)

    def plus(self, selection: Selection, given: Ints) -> "Strays":
        if not given.any():
            return self
        return Strays(
            np.append(self.fingerprints, selection.fingerprints(given > 0)),
            np.append(self.digests, selection.digests(given > 0)),
            np.append(self.given, given[given > 0]),
        )

    def without(self, rows: Ints) -> "Strays":
        fingerprints, digests, given = self
        return Strays(
            np.delete(fingerprints, rows), np.delete(digests, rows), np.delete(given, rows)
        )


class VisitLedger(NamedTuple):
    """What a run has given when an entry begins. Sources that it turns off stay in here."""

    epoch: int = 0
    accounts: dict[str | None, Account] = {}  # noqa: RUF012 (it is never changed)
    strays: Strays = Strays()
    unfinished: tuple[tuple[Share, int], ...] = ()  # the visits that the last entry had left
    first_rules: bool = False  # of the change that ended it

    def at_end(
        self, plan: TrainPlan, parts: list[Selection], change: Change, phase: int
    ) -> "VisitLedger":
        """With all that an entry gave, up to the change that ends it."""
        epoch, epochs = change.epoch, plan.epochs
        ledger = self
        if epoch != self.epoch:
            accounts = {name: own._replace(given=None) for name, own in self.accounts.items()}
            ledger = VisitLedger(epoch, accounts)
        visits: Ints = np.zeros(epochs.total, np.uint8)
        accounts, ends = dict(ledger.accounts), np.cumsum(list(map(len, parts)))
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
            before = accounts[_name(share)].given if _name(share) in accounts else None
            accounts[_name(share)] = Account(parts[number], progress, _sum(before, own))
        return ledger._replace(
            accounts=accounts, unfinished=unfinished, first_rules=change.first_rules
        )

    def at_start(self, shares: tuple[Share, ...], parts: list[Selection]) -> "VisitLedger":
        """In the terms of the next entry's samples."""
        new = dict(zip(map(_name, shares), parts, strict=True))
        accounts, strays, known = {}, self.strays, {}
        for name, old in self.accounts.items():
            if name in new:
                accounts[name], known[name], lost = _carried(old, new[name], self.first_rules)
            else:
                accounts[name], lost = old._replace(given=None), old.given
            strays = strays if lost is None else strays.plus(old.selection, lost)
        for name, selection in new.items():
            account = accounts.get(name) or Account(selection, Progress(), None)
            accounts[name], strays = _with_strays(
                account, known.get(name), strays, self.first_rules
            )
        return self._replace(accounts=accounts, strays=strays)

    def handover(self, shares: tuple[Share, ...], seed: int, phase: int) -> Handover:
        """The rest of the epoch: what is due less what has been given, shared by the weights."""
        progress, owed = [], []
        for share in shares:
            _, own, given = self.accounts[_name(share)]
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
        return Handover(self.epoch, tuple(progress), tuple(left))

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
    total = second if first is None else narrowed(np.add(first, second, dtype=np.uint32))
    return total if total.any() else None


def _carried(
    old: Account, selection: Selection, first_rules: bool
) -> tuple[Account, Flags, Ints | None]:
    """A source's account for its next version, which samples it had before, and what is lost."""
    (cycle, seen), given = old.progress, old.given
    known = np.zeros(len(selection), np.bool_)
    if seen is None and given is None:
        return Account(selection, old.progress, None), known, None
    before, after = _matches(old.selection, selection, first_rules)
    known[after] = True

    def moved(counts: Ints) -> Ints:
        new = np.zeros(len(selection), counts.dtype)
        new[after] = counts[before]
        return new

    progress = Progress(cycle) if seen is None else Progress(cycle).plus(moved(seen))
    if given is None:
        return Account(selection, progress, None), known, None
    lost = given.copy()
    lost[before] = 0
    return Account(selection, progress, moved(given)), known, lost


def _matches(
    old: Selection, new: Selection, first_rules: bool
) -> tuple[Ints | Flags, Ints | Flags]:
    """The samples that both have, as an index into each."""
    if old.dataset != new.dataset:
        before, after = paired(old.fingerprints(), new.fingerprints())
    else:
        ours, theirs = old.in_dataset(), new.in_dataset()
        if old.manifest.path == new.manifest.path:
            return theirs[ours], ours[theirs]
        before, after = np.flatnonzero(theirs[ours]), np.flatnonzero(ours[theirs])
    if first_rules:
        return before, after
    same = may_be_same(old.digests()[before], new.digests()[after])
    return before[same], after[same]


def _with_strays(
    account: Account, known: Flags | None, strays: Strays, first_rules: bool
) -> tuple[Account, Strays]:
    """Count strays as given, where the source has them. Its cycle has counted the `known`."""
    selection, progress, given = account
    if not len(strays.given):
        return account, strays
    sieve, mask = np.zeros(SIEVE, np.bool_), np.uint64(SIEVE - 1)
    sieve[strays.fingerprints & mask] = True
    likely = np.concatenate([sieve[some & mask] for some in selection.fingerprint_chunks()])
    if given is not None:
        likely &= given == 0
    if not likely.any():
        return account, strays
    found, places = paired(strays.fingerprints, selection.fingerprints(likely))
    if not first_rules:
        same = may_be_same(strays.digests[found], selection.digests(likely)[places])
        found, places = found[same], places[same]
    visits = np.zeros(len(selection), strays.given.dtype)
    visits[np.flatnonzero(likely)[places]] = strays.given[found]
    # In a cycle that is under way, a newcomer sits out this one at most.
    seen = visits if known is None else (np.minimum(visits, 1) * ~known)
    return Account(selection, progress.plus(seen), _sum(given, visits)), strays.without(found)


KEPT_SAMPLES = 50_000_000  # in the plans that are kept: read-ahead may be several changes ahead


class TimelineEntry(NamedTuple):
    """An entry of a timeline, opened."""

    step: int
    selection: Selection | MixedSelection
    shares: tuple[Share, ...]
    digest: str


class _Stage(NamedTuple):
    """An entry, as one history leads to it."""

    history: tuple[tuple[Change, ...], int]  # the changes, and the phase
    schedule: TrainSchedule
    ledger: VisitLedger


class TimelineSchedule(EndlessSchedule):
    """A position's `changes` say which entry it is in, and all that its plan depends on."""

    def __init__(
        self,
        entries: Sequence[TimelineEntry],
        make: Callable[[TimelineEntry, Handover | None], TrainSchedule],
    ) -> None:
        self._entries, self._make = entries, make
        largest = max(len(entry.selection) for entry in entries)
        self._stages = OrderedDict[int, _Stage]()  # by entry, the latest used last
        self._most_stages = max(2, KEPT_SAMPLES // largest)
        self._epoch_ends: dict[Position, int] = {}
        first = self.at(Position())
        super().__init__(first.selection, first.topology, first.batches_per_step)

    def at(self, position: Position) -> TrainSchedule:
        changes, phase = position.changes, position.phase
        number = len(changes)
        while (stage := self._kept(changes[:number], phase)) is None and number:
            number -= 1
        stage = stage or self._keep(
            _Stage(((), 0), self._make(self._entries[0], None), VisitLedger())
        )
        for count in range(number + 1, len(changes) + 1):
            stage = self._keep(self._next_stage(stage, changes[:count], phase))
        return stage.schedule

    def length(self, position: Position) -> int:
        return self.at(position).length(position)

    def epoch_length(self, position: Position) -> int:
        """With a change in the epoch, it is the steps so far and those that are still to come."""
        position = self.after(position, 0)
        start = position._replace(steps=Position().steps, step_size=None)
        if start not in self._epoch_ends:
            self._epoch_ends = {start: self._end_of_epoch(position)}
        assert position.first_step is not None
        ours = range(position.first_step + 1, self._epoch_ends[start] + 1)
        if not any(entry.step in ours for entry in self._entries):
            return self.length(position)
        return len(ours) * self.batches_per_step

    def window(self, position: Position) -> int:
        return self.at(position).window(position)

    def after(self, position: Position, batches: int = 1) -> Position:
        while True:
            position = self.entered(position)
            schedule = self.at(position)
            position = schedule.after(position, 0)
            if not batches:
                return position
            taken = min(batches, self._until_change(position) or batches)
            position, batches = schedule.after(position, taken), batches - taken

    def entered(self, position: Position) -> Position:
        position = self.counted(position)
        for entry in self._entries[len(position.changes) + 1 :]:
            if entry.step > position.step:
                break
            epoch, first_step = position.epoch, position.first_step
            assert first_step is not None
            segments = tuple(segment for segment in position.segments if segment[0])
            change = Change(entry.step, entry.digest, epoch, first_step, segments)
            position = position._replace(changes=(*position.changes, change))
            position = position.at_start(epoch, first_step)
            if segments and not self._has_visits_left(position):
                position = position.at_start(epoch + 1, entry.step)
        return position

    def planned(self, position: Position) -> PlannedBatch:
        return self.at(position).planned(position)

    def spares(self, position: Position, rows: list[int]) -> dict[int, Iterator[int]]:
        return self.at(position).spares(position, rows)

    def visits(self, position: Position, planned: PlannedBatch) -> Ints:
        return self.at(position).visits(position, planned)

    def job(self, position: Position, spares: Mapping[int, int] | None = None) -> Job:
        return self.at(position).job(position, spares)

    def seed_key(self, position: Position) -> int:
        return self.at(position).seed_key(position)

    def _has_visits_left(self, position: Position) -> bool:
        handover = self.at(position).plan.epochs.handover
        return bool(handover and any(handover.left))

    def _until_change(self, position: Position) -> int | None:
        """In this rank's batches."""
        if len(position.changes) + 1 == len(self._entries):
            return None
        steps = self._entries[len(position.changes) + 1].step - position.step
        return int((steps - position.steps % 1) * self.batches_per_step)

    def _end_of_epoch(self, position: Position) -> int:
        """The step at which the next epoch begins."""
        epoch = position.epoch
        while position.epoch == epoch:
            steps = self.at(position).plan.steps(position) - position.steps
            left = int(steps * self.batches_per_step)
            position = self.after(position, min(left, self._until_change(position) or left))
        return position.step

    def _kept(self, changes: tuple[Change, ...], phase: int) -> _Stage | None:
        stage = self._stages.get(len(changes))
        is_ours = stage and stage.history == (changes, phase if changes else 0)
        return self._keep(stage) if stage and is_ours else None

    def _keep(self, stage: _Stage) -> _Stage:
        number = len(stage.history[0])
        self._stages[number] = stage
        self._stages.move_to_end(number)
        if len(self._stages) > self._most_stages:
            self._stages.popitem(last=False)
        return stage

    def _next_stage(self, stage: _Stage, changes: tuple[Change, ...], phase: int) -> _Stage:
        (_, before, ledger), entry, change = stage, self._entries[len(changes)], changes[-1]
        before.check_segments(change.segments)
        ledger = ledger.at_end(before.plan, before.selection.parts, change, phase)
        ledger = ledger.at_start(entry.shares, entry.selection.parts)
        handover = ledger.handover(entry.shares, before.plan.seed, phase)
        return _Stage((changes, phase), self._make(entry, handover), ledger)
