"""Where a pipeline's jobs come from."""

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Iterable, Iterator, Mapping

from shardpipe.errors import ShardpipeError
from shardpipe.plan.position import Position
from shardpipe.runtime.counters import Counters
from shardpipe.schedule.job import Job
from shardpipe.schedule.schedule import Schedule


class Jobs(ABC):
    """Jobs in order. They are finished in that order, so "the job" below is the oldest under way.

    A spare is named by a number, whose meaning is the subclass's own.
    """

    def __init__(self, counters: Counters) -> None:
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

    def again(self, job: Job, trust_cache: bool) -> Job:
        """The job once more, after the pixel cache has lacked a member that was not fetched."""
        return job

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
        self, schedule: Schedule, positions: Iterable[Position], counters: Counters
    ) -> None:
        super().__init__(counters)
        self._schedule, self._positions = schedule, iter(positions)
        self._under_way: deque[Position] = deque()

    def __iter__(self) -> Iterator[Job]:
        for position, job in self._jobs():
            self._under_way.append(position)
            yield job

    def spares(self, job: Job, rows: list[int]) -> Mapping[int, Iterator[int]]:
        return self._schedule.spares(self._under_way[0], rows)

    def spare_job(self, job: Job, spares: Mapping[int, int]) -> Job:
        return self._schedule.job(self._under_way[0], spares)

    def finished(self, job: Job) -> None:
        self._under_way.popleft()
        self.counters.rows += sum(job.valid)
        self.counters.fillers += job.valid.count(False)
        self.counters.bytes_read += job.rows.stored_bytes()

    def _jobs(self) -> Iterator[tuple[Position, Job]]:
        return ((position, self._schedule.job(position)) for position in self._positions)
