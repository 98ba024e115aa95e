"""The steps to come and their reads. It keeps the counts that the planner's functions ask for.

handed over | planned: its reads have started, or wait here | in view: not yet planned | unseen
"""

from collections import Counter, deque
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from shardpipe.readahead import planner
from shardpipe.readahead.planner import MEMBER, Members, Reads

JOB_BYTES = 600  # set aside for each row and member of a job, so that tiny samples count too
STEPS_AT_ONCE = 8  # that come into view for each one handed over, so that none takes long


class Step(NamedTuple):
    """One batch of this rank, and what the schedule says of it."""

    members: Members  # those to be fetched; the queue fills in their step and epoch
    rows: int
    epoch: int
    span: int  # the steps over which the neighbours of its samples are spread
    epoch_length: int  # in steps


class Queued(NamedTuple):
    """A batch that has come into view."""

    number: int  # counted from 0, as in the members' field "step"
    step: Step
    size: int  # of its members, in bytes
    weight: int  # the same, with the job itself


class ReadQueue:
    """The reads to come. It picks those to start for each batch, so at most `memory` bytes wait.

    `on_short` is told how much memory long reads would take, when there is far less than that.
    """

    def __init__(self, memory: int, on_short: Callable[[int], None]) -> None:
        self._memory, self._on_short = memory, on_short
        self._steps: Iterator[Step] = iter(())
        self._ended = False
        self._planned: deque[Queued] = deque()
        self._in_view: deque[Queued] = deque()
        self._planned_weight = self._view_weight = 0
        self._seen = self._seen_weight = self._seen_size = 0  # of all steps so far
        self._horizon = 0
        self._unplanned = [np.empty(0, MEMBER)]  # members that are in no read yet
        self._reads = planner.join(self._unplanned[0])  # not yet started
        self._buffered = 0  # bytes whose read has started, and whose step is still to come
        self._started: Counter[int] = Counter()  # bytes, by epoch
        self._epoch_starts: dict[int, int] = {}  # the number of each epoch's first step

    def follow(self, steps: Iterator[Step]) -> None:
        self._steps = steps

    def peek(self, index: int = 0) -> Queued | None:
        """The next step to be handed over, or a later one. None is past the end."""
        while len(self._planned) <= index:
            while self._look():
                pass
            if not self._in_view:
                return None
            self._plan()
        return self._planned[index]

    def pop(self) -> None:
        """The next step is handed over, so its members no longer count."""
        queued = self._planned.popleft()
        self._planned_weight -= queued.weight
        self._buffered -= queued.size

    def lacks(self, number: int) -> bool:
        """Whether a planned step has reads that have not started."""
        return bool(len(self._reads.steps) and self._reads.steps[0] <= number)

    def take_due(self) -> list[Members]:
        """The reads that the next step cannot do without."""
        number, _, size, _ = self._planned[0]
        due = int(self._reads.steps.searchsorted(number, "right"))
        if number == 0 and planner.delays_start(self._reads.sizes[:due], size):
            taken, self._reads = planner.opening(self._reads, 0, size, steps=1)
            return self._count(taken)
        return self._take(due)

    def take_early(self, epoch: int) -> list[Members]:
        """The reads to start before they are due, while the trainer is in `epoch`."""
        for _ in range(STEPS_AT_ONCE):
            if not self._look() and self._in_view and self._planned_weight <= self._horizon:
                self._plan()
        if not (queued := self.peek()) or not len(self._reads.steps):
            return []

        step_bytes = self._seen_size / self._seen
        risked = sum(size for later, size in self._started.items() if later > epoch)
        used = max(self._started.total() - risked, step_bytes * queued.step.epoch_length)
        worthwhile = planner.worth_risking(self._reads, epoch, used, risked)
        paced = planner.paced(self._reads, queued.number, step_bytes, self._room())
        reads = self._take(min(paced, worthwhile))
        if paced > worthwhile and (start := self._epoch_starts.get(epoch + 1)) is not None:
            reads += self._take_opening(start)
        return reads

    def _room(self) -> int:
        return self._horizon - self._buffered

    def _look(self) -> bool:
        """Bring one more step into view, unless the horizon or the end has been reached."""
        if self._ended or self._view_weight > self._horizon:
            return False
        if (step := next(self._steps, None)) is None:
            self._ended = True
            return False
        members = step.members
        members["step"], members["epoch"] = self._seen, step.epoch
        size = int(members["size"].sum())
        weight = size + JOB_BYTES * (step.rows + len(members))
        self._in_view.append(Queued(self._seen, step, size, weight))
        self._unplanned.append(members)
        self._epoch_starts.setdefault(step.epoch, self._seen)
        self._view_weight += weight
        self._seen += 1
        self._seen_size += size
        self._seen_weight += weight
        mean = self._seen_weight / self._seen
        self._horizon = planner.horizon(mean, step.span, step.epoch_length, self._memory)
        return True

    def _plan(self) -> None:
        view, first = self._in_view, self._in_view[0]
        weights = np.cumsum([queued.weight for queued in view])
        count = max(1, int(weights.searchsorted(self._horizon, "right")))
        reads, rest, until = planner.plan(
            np.concatenate(self._unplanned),
            first.number,
            first.number + count,
            last=self._ended and count == len(view),
        )
        self._reads, self._unplanned = self._reads.then(reads), [rest]
        for _ in range(until - first.number):
            self._planned.append(queued := view.popleft())
            self._planned_weight += queued.weight
            self._view_weight -= queued.weight
        mean = self._seen_weight / self._seen
        if memory := planner.memory_wanted(reads, mean, first.step.span, self._memory):
            self._on_short(memory)

    def _take(self, count: int) -> list[Members]:
        if not count:
            return []
        taken, self._reads = self._reads.split(count)
        return self._count(taken)

    def _take_opening(self, start: int) -> list[Members]:
        if not self.lacks(start + planner.OPENING_STEPS - 1):
            return []
        taken, self._reads = planner.opening(self._reads, start, self._room())
        return self._count(taken)

    def _count(self, reads: Reads) -> list[Members]:
        self._buffered += int(reads.sizes.sum())
        for epoch in set(reads.epochs.tolist()):
            self._started[epoch] += int(reads.sizes[reads.epochs == epoch].sum())
        return reads.each()
