"""One rank's batches over a timeline: each entry's own schedule, one after the other."""

from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

from shardpipe.arrays import Ints
from shardpipe.job import Job
from shardpipe.plan.epochs import EntryStart
from shardpipe.plan.position import Change, Position
from shardpipe.plan.segment import PlannedBatch
from shardpipe.plan.sequence import Share
from shardpipe.schedule.ledger import VisitLedger
from shardpipe.schedule.schedule import EndlessSchedule, TrainSchedule
from shardpipe.selection.samples import BaseSelection

KEPT_SAMPLES = 50_000_000  # in the plans that are kept: read-ahead may be several changes ahead


class TimelineEntry(NamedTuple):
    """An entry of a timeline, opened."""

    step: int
    selection: BaseSelection
    shares: tuple[Share, ...]
    digest: str


class _PlannedEntry(NamedTuple):
    """An entry, as one history leads to it."""

    history: tuple[tuple[Change, ...], int]  # the changes, and the phase
    schedule: TrainSchedule
    ledger: VisitLedger


class TimelineSchedule(EndlessSchedule):
    """A position's `changes` say which entry it is in, and all that its plan depends on."""

    def __init__(
        self,
        entries: Sequence[TimelineEntry],
        make: Callable[[TimelineEntry, EntryStart | None], TrainSchedule],
    ) -> None:
        self._entries, self._make = entries, make
        largest = max(len(entry.selection) for entry in entries)
        self._stages = OrderedDict[int, _PlannedEntry]()  # by entry, the latest used last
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
            _PlannedEntry(((), 0), self._make(self._entries[0], None), VisitLedger())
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

    def span(self, position: Position) -> int:
        return self.at(position).span(position)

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

    def packs(self, position: Position) -> Ints | None:
        return self.at(position).packs(position)

    def job(self, position: Position, spares: Mapping[int, int] | None = None) -> Job:
        return self.at(position).job(position, spares)

    def seed_key(self, position: Position) -> int:
        return self.at(position).seed_key(position)

    def _has_visits_left(self, position: Position) -> bool:
        entry_start = self.at(position).plan.epochs.entry_start
        return bool(entry_start and any(entry_start.left))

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

    def _kept(self, changes: tuple[Change, ...], phase: int) -> _PlannedEntry | None:
        stage = self._stages.get(len(changes))
        is_ours = stage and stage.history == (changes, phase if changes else 0)
        return self._keep(stage) if stage and is_ours else None

    def _keep(self, stage: _PlannedEntry) -> _PlannedEntry:
        number = len(stage.history[0])
        self._stages[number] = stage
        self._stages.move_to_end(number)
        if len(self._stages) > self._most_stages:
            self._stages.popitem(last=False)
        return stage

    def _next_stage(
        self, stage: _PlannedEntry, changes: tuple[Change, ...], phase: int
    ) -> _PlannedEntry:
        (_, before, ledger), entry, change = stage, self._entries[len(changes)], changes[-1]
        before.check_segments(change.segments)

        def carry_over() -> tuple[VisitLedger, EntryStart]:
            new = ledger.at_end(before.plan, before.selection.parts, change, phase)
            new = new.at_start(entry.shares, entry.selection.parts)
            return new, new.entry_start(entry.shares, seed, phase)

        seed, begun = before.plan.seed, self._entries[: len(changes) + 1]
        given = [own for each in begun for own in (*each.selection.parts, *each.shares)]
        store = entry.selection.store(
            max(len(each.selection) for each in begun),
            lambda: (seed, [(each.selection.origin(), each.shares) for each in begun]),
        )
        after, entry_start = store.get(
            ("change", len(changes)), (changes, phase), carry_over, given
        )
        return _PlannedEntry((changes, phase), self._make(entry, entry_start), after)
