"""A stream's position, and the loops that move it."""

from abc import ABC, abstractmethod
from bisect import bisect_left
from collections.abc import Callable, Iterator, Mapping
from fractions import Fraction
from typing import Any, cast

from torch.utils.data import get_worker_info

from shardpipe.decode.recipe import Recipe
from shardpipe.errors import ShardpipeError, warn
from shardpipe.plan import state
from shardpipe.plan.position import Position, StepSize
from shardpipe.readahead.shards import StreamShards
from shardpipe.schedule.batch_sizes import advice
from shardpipe.schedule.resuming import resume_position, source_for
from shardpipe.schedule.schedule import EndlessSchedule, Schedule, Topology
from shardpipe.schedule.source import PlannedSource, TrainSource
from shardpipe.stream.guard import ReplayGuard
from shardpipe.stream.parts import PipelineOpener
from shardpipe.stream.topology import TopologyFinder

# Makes the batch at a position, and gives the position after it. The number is the most batches
# that the loop will ask for, this one included, or None if it knows no end.
Take = Callable[[Position, int | None], tuple[Any, Position]]


class Loop(ABC):
    """One `for` over a stream or a loader."""

    ended = False  # set as its last batch is handed over: a trainer may never ask for another

    @abstractmethod
    def next_batch(self, take: Take) -> Any: ...


class Cursor(ABC):
    """A stream without its arguments: what to make batches from, and where the next one is."""

    endless: bool  # if so, batches are made ahead past the end of a loop

    def __init__(
        self, source: PlannedSource, shards: StreamShards, recipe: Recipe, ranks: TopologyFinder
    ) -> None:
        self.source, self.shards, self.recipe, self.ranks = source, shards, recipe, ranks
        self.pipelines = PipelineOpener(shards)
        self._position = Position()
        self._schedule: Schedule | None = None
        self._batches = 0  # that this process has asked for

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_schedule": None}

    def schedule(self) -> Schedule:
        """That of the present topology, which changes when a process group is made."""
        topology = self.ranks.topology()
        if self._schedule is None or self._schedule.topology != topology:
            self._schedule = self._new_schedule(topology)
        return self._schedule

    def position(self) -> Position:
        return self._position

    def topology(self) -> Topology:
        return self.ranks.topology()

    def epoch_length(self) -> int:
        """In this rank's batches."""
        return self.schedule().epoch_length(self._position)

    def count_batch(self) -> None:
        """Ranks compare their arguments at the second, so that one alone may look at a first."""
        if self._batches == 1:
            facts: dict[str, Any] = {
                **self.source.identity(),
                "batch_size": self.source.batch_sizes,
            }
            if len(self.source.selections) > 1:
                facts["timeline"] = [(s, own.dataset) for s, own in self.source.selections.items()]
            self.ranks.check_agreement(self.source.kind, facts)
        self._batches += 1

    def state_dict(self) -> dict[str, Any]:
        return state.save(self.source.identity(), self.position())

    @abstractmethod
    def load_state_dict(self, saved: Mapping[str, Any], new_phase: bool) -> None: ...

    @abstractmethod
    def loop(self, count: int | None) -> Loop:
        """A loop of `count` batches at most or, with None, to the end of an epoch or pass."""

    def _new_schedule(self, topology: Topology) -> Schedule:
        return self.source.schedule(topology)


class TrainCursor(Cursor):
    """The position of a training stream, which every loop takes up where the last one left it."""

    endless = True
    source: TrainSource

    def __init__(
        self,
        source: TrainSource,
        shards: StreamShards,
        recipe: Recipe,
        ranks: TopologyFinder,
        source_code: str,
    ) -> None:
        super().__init__(source, shards, recipe, ranks)
        self._position, self._source_code = Position(first_step=0), source_code
        self._guard = ReplayGuard()
        self._worker: list[int] | None = None  # [id, count], once the position is one worker's

    def schedule(self) -> EndlessSchedule:
        return cast(EndlessSchedule, super().schedule())

    def position(self) -> Position:
        if get_worker_info() is None:
            self._guard.check(self.ranks.topology().rank)
        return self._position

    def step(self) -> int:
        """For a state of the first release it is worked out late, once the ranks are known."""
        return self.schedule().counted(self.position()).step

    def state_dict(self) -> dict[str, Any]:
        saved = super().state_dict()
        return saved if self._worker is None else {**saved, "worker": list(self._worker)}

    def load_state_dict(self, saved: Mapping[str, Any], new_phase: bool) -> None:
        source = source_for(saved, self.source)
        schedule = self.schedule() if source is self.source else source.schedule(self.topology())
        identity, entries = source.identity(), source.entries
        position = resume_position(saved, new_phase, identity, entries, schedule, self._source_code)
        worker, owner = get_worker_info(), saved.get("worker")
        ours = worker and [worker.id, worker.num_workers]
        if owner is not None and not (isinstance(owner, list | tuple) and list(owner) == ours):
            raise ShardpipeError(
                "This is the state of one DataLoader worker. Load it through the "
                "StatefulDataLoader that saved it, with the same num_workers."
            )
        self.source, self._schedule = source, schedule
        self._position, self._worker = position, None if owner is None else list(owner)
        self._guard.clear(self.ranks.topology().rank, worker.id if worker else None)

    def epoch_lengths(self) -> Iterator[int]:
        """In this rank's batches: what is left of the present epoch, and then each later one."""
        schedule = self.schedule()
        position = schedule.after(schedule.counted(self.position()), 0)
        while True:
            yield (left := _left_of_epoch(schedule, position))
            position = schedule.after(position, left)

    def skip(self, batches: int) -> None:
        schedule = self.schedule()
        self._position = schedule.after(schedule.counted(self.position()), batches)

    def join_workers(self, worker: int, workers: int) -> None:
        """In a stock DataLoader's worker, which makes one in so many of the rank's batches."""
        self._guard.start(self.ranks.topology().rank, worker)
        if self._worker is None:
            self.skip(worker)
            self._worker = [worker, workers]

    def loop(self, count: int | None) -> Loop:
        self.source.check()
        return _TrainLoop(self, count)

    def advance(self, take: Take) -> Any:
        """The next batch. A loaded state or another loop may have moved the position."""
        batch, self._position = take(self.schedule().counted(self._position), None)
        return batch

    def _new_schedule(self, topology: Topology) -> EndlessSchedule:
        schedule = self.source.schedule(topology)
        if topology.rank == 0 and get_worker_info() is None:
            plan = schedule.at(Position()).plan
            sizes, crop = self.source.batch_sizes, self.recipe.crop
            for line in advice(plan, plan.first_borders(), sizes, crop):
                warn(line)
        return schedule


def _left_of_epoch(schedule: EndlessSchedule, position: Position) -> int:
    """It is the epoch's length less the batches so far, unless the batch size has changed."""

    def ends(batches: int) -> bool:
        return schedule.after(position, batches).epoch > position.epoch

    most = schedule.epoch_length(position)
    while not ends(most):
        most *= 2
    return bisect_left(range(most), True, key=ends) if ends(most - 1) else most


class _TrainLoop(Loop):
    def __init__(self, cursor: TrainCursor, count: int | None) -> None:
        self._cursor, self._left, self._epoch = cursor, count, cursor.position().epoch
        self.ended = count == 0

    def next_batch(self, take: Take) -> Any:
        batch = self._cursor.advance(take)
        if self._left is None:
            self.ended = self._cursor.position().epoch != self._epoch
        else:
            self._left -= 1
            self.ended = not self._left
        return batch


class ValCursor(Cursor):
    """The position of a validation stream. Unless it may `resume`, each loop keeps its own."""

    endless = False

    def __init__(
        self,
        source: PlannedSource,
        shards: StreamShards,
        recipe: Recipe,
        ranks: TopologyFinder,
        resume: bool,
    ) -> None:
        super().__init__(source, shards, recipe, ranks)
        self._resume = resume
        self._moves = 0  # loops begun and states loaded; only the latest loop may go on

    def load_state_dict(self, saved: Mapping[str, Any], new_phase: bool) -> None:
        theirs, position = state.read(saved)
        source = source_for(saved, self.source)
        names = state.differing_keys(theirs, ours := source.identity())
        if names and (not new_phase or position.step_size or names == ["stream"]):
            raise ShardpipeError(state.explain_mismatch(theirs, ours))
        if source is not self.source:
            self.source, self._schedule = source, None
        if self._resume:
            self._check(position)
            self._position = Position(position.epoch, position.steps, position.step_size)
            self._moves += 1
        elif position.steps:
            warn(
                "The state is from the middle of a validation pass, which starts over because this "
                "stream has no resume=True."
            )

    def loop(self, count: int | None) -> Loop:
        worker = get_worker_info()
        if self._resume and worker:
            raise ShardpipeError(
                "A DataLoader's workers cannot tell their parent how far they got, so resume=True "
                "cannot work in them. Use shardpipe.Loader(stream, num_workers=...)."
            )
        self.source.check()
        self._check(self._position)  # again: the process group may be new
        self._moves += self._resume
        start = int(self._position.steps)
        if count is not None and start >= count:  # what is to be resumed is a longer pass
            start = 0
        return _ValLoop(self, start, count, self._moves)

    def workers_loop(self, worker: int) -> Loop:
        """The share of a stock DataLoader's worker, which begins with the batch of its number."""
        return self.loop(None) if self._resume else _ValLoop(self, worker, None, self._moves)

    def check_turn(self, moves: int) -> None:
        if moves != self._moves:
            raise ShardpipeError(
                "Another loop, or a loaded state, has moved this validation pass while a loop over "
                "it was under way. With resume=True, give a nested loop a stream of its own."
            )

    def record(self, steps: Fraction, completed: bool) -> None:
        """After each batch: how far the pass has come, and whether that batch completed it."""
        if self._resume:
            step_size = self._step_size() if steps else None
            self._position = Position(self._position.epoch + completed, steps, step_size)

    def _check(self, position: Position) -> None:
        steps, step_size, earlier = position.steps, position.step_size, position.earlier
        if steps and step_size and step_size != self._step_size():
            raise ShardpipeError(
                f"The state is part-way through a pass with {_format_step_size(step_size)}, and "
                f"this run has {_format_step_size(self._step_size())}. Each rank reads a stretch "
                "of its own, so a pass resumes only as it began. To start it over, load no state."
            )
        if earlier or steps.denominator > 1 or steps >= self.epoch_length():
            raise ShardpipeError(f"The state is damaged: its pass has no step {steps}.")

    def _step_size(self) -> StepSize:
        return StepSize(self.source.batch_sizes, self.ranks.topology().world_size)


class _ValLoop(Loop):
    def __init__(self, cursor: ValCursor, start: int, stop: int | None, moves: int) -> None:
        self._cursor, self._stop, self._moves = cursor, stop, moves
        self._position = Position(0, Fraction(start))
        self.ended = start == stop or start >= cursor.epoch_length()

    def next_batch(self, take: Take) -> Any:
        self._cursor.check_turn(self._moves)
        most = None if self._stop is None else self._stop - int(self._position.steps)
        batch, self._position = take(self._position, most)
        completed = self._position.epoch > 0
        self.ended = completed or most == 1
        self._cursor.record(Fraction(0) if self.ended else self._position.steps, completed)
        return batch


def _format_step_size(step_size: StepSize) -> str:
    return f"batch_size={','.join(map(str, step_size.sizes))} and world_size={step_size.lanes}"
