"""Where a pipeline's jobs come from, and the counts of what became of their rows."""

from abc import ABC, abstractmethod
from collections import Counter, defaultdict, deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import islice

from shardpipe.decode.recipe import Skip
from shardpipe.errors import ShardpipeError, describe, log
from shardpipe.job import Job
from shardpipe.plan.position import Position
from shardpipe.schedule.schedule import Schedule
from shardpipe.stopwatch import Stage

MIN_ROWS = 1000  # that a share is taken of, so that one early failure does not end a run
JOBS_AT_ONCE, ROWS_AT_ONCE = 8, 1024  # the most that are planned together


class Jobs(ABC):
    """Jobs in order. They are finished in that order, so "the job" below is the oldest under way.

    A spare is named by a number, whose meaning is the subclass's own.
    """

    def __init__(self, counters: "Counters") -> None:
        self.counters = counters

    @abstractmethod
    def __iter__(self) -> Iterator[Job]: ...

    def ready(self) -> bool:
        """Whether another job would come at once. If not, the job is finished first."""
        return True

    @abstractmethod
    def spares(self, job: Job, rows: list[int]) -> Mapping[int, Iterator[int]]:
        """For each of the job's rows that failed: what may take its place, best first."""

    @abstractmethod
    def spare_job(self, job: Job, spares: Mapping[int, int]) -> Job:
        """The job that makes the chosen spare of each row."""

    def give_up(self, failure: str) -> None:
        """No spare is sound. If this returns, the batch is left out."""
        raise ShardpipeError(f"{failure} No sound sample was found to take its row.")

    def finished(self, job: Job) -> None:  # noqa: B027 (not every subclass needs it)
        """The job's batch has been made."""

    def close(self) -> None:  # noqa: B027
        """Stop whatever runs ahead."""


class ScheduledJobs(Jobs):
    """The jobs at some positions of a schedule, whose members are read where they are decoded."""

    def __init__(
        self, schedule: Schedule, positions: Iterable[Position], counters: "Counters"
    ) -> None:
        super().__init__(counters)
        self._schedule, self._positions = schedule, iter(positions)
        self._under_way: deque[Position] = deque()

    def __iter__(self) -> Iterator[Job]:
        for position, job in self._jobs():
            self._under_way.append(position)
            yield job

    @property
    def position(self) -> Position:
        """That of the job."""
        return self._under_way[0]

    def planned_job(self) -> Job:
        """The job as the schedule gives it, with its members in their shards."""
        return self._schedule.job(self.position)

    def spares(self, job: Job, rows: list[int]) -> Mapping[int, Iterator[int]]:
        return self._schedule.spares(self.position, rows)

    def spare_job(self, job: Job, spares: Mapping[int, int]) -> Job:
        return self._schedule.job(self.position, spares)

    def finished(self, job: Job) -> None:
        self._under_way.popleft()
        self.counters.rows += sum(job.valid)
        self.counters.fillers += job.valid.count(False)
        self.counters.bytes_read += job.rows.stored_bytes()

    def _jobs(self) -> Iterator[tuple[Position, Job]]:
        """Made several at a time: the first is slow, since other work has emptied the caches."""
        count = 1
        while made := [(p, self._schedule.job(p)) for p in islice(self._positions, count)]:
            yield from made
            count = min(2 * count, max(1, ROWS_AT_ONCE // len(made[0][1].rows)), JOBS_AT_ONCE)


@dataclass
class Counters:
    """One rank's totals."""

    rows: int = 0  # padding rows aside
    fillers: int = 0  # padding rows that were planned
    skipped: int = 0  # that failed
    rejected: int = 0  # by the transform
    bytes_read: int = 0
    retries: int = 0
    extra: Counter[str] = field(default_factory=Counter)  # the `counts` of the batches' results
    seconds: defaultdict[Stage, float] = field(default_factory=lambda: defaultdict(float))
    largest_sent: int = 0  # in bytes, of the batches that workers have sent

    @property
    def work_seconds(self) -> float:
        """Those that workers can share."""
        return sum(self.seconds[s] for s in (Stage.LOADING, Stage.TRANSFORMS, Stage.COPYING))

    @property
    def samples(self) -> int:
        return self.rows - self.skipped - self.rejected

    def add_costs(self, seconds: Mapping[Stage, float], sent: int) -> None:
        for stage, own in seconds.items():
            self.seconds[stage] += own
        self.largest_sent = max(self.largest_sent, sent)

    def add_rejected(self, job: Job, numbers: Sequence[int]) -> None:
        if numbers and not self.rejected:
            first = job.rows[numbers[0]]
            cause = 'the transform set "valid" to False. Later ones are only counted.'
            log.warning(f"shardpipe left out {describe(first.url, first.key, cause)}")
        self.rejected += len(numbers)

    def add_failures(self, failures: list[str], skip: Skip | None) -> None:
        self.skipped += len(failures)
        for failure in failures:
            log.warning(f"shardpipe skipped {failure}")
        if skip and failures and self.skipped > skip.limit * max(self.rows, MIN_ROWS):
            raise ShardpipeError(
                f"{self.skipped:,} of {self.rows:,} samples have failed, past the limit of "
                f"{skip.limit:.0%}. The last was {failures[-1]} `shardpipe verify --decode` lists "
                "the damage; on_error=Skip(limit=...) allows more."
            )
