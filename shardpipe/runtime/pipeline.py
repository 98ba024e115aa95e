"""Jobs started ahead, and finished in order."""

from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from contextlib import closing
from typing import Any, Protocol, TypeVar

from shardpipe.errors import ShardpipeError
from shardpipe.plan.state import Position
from shardpipe.runtime.counters import Counters
from shardpipe.schedule.job import BatchResult, Job, Recipe
from shardpipe.schedule.schedule import Schedule
from shardpipe.waiting import Threads, WaitReason, Watch

MAX_FAILED_SPARES = 4096  # for one batch, before the search for a sound sample is given up

_SUPPLY = WaitReason(
    "its samples to be fetched", "Check the store or the disk that holds the data."
)
_TRANSFORM = WaitReason(
    "a transform in the trainer's own thread", "Only in a worker can that be interrupted."
)

T = TypeVar("T")
Feed = Generator[Any, None, None]


class Crew(Protocol):
    """Whatever makes batches: threads of this process, or worker processes."""

    recipe: Recipe

    def start(self, job: Job) -> Callable[[], BatchResult]: ...
    def rest(self) -> None: ...
    def close(self) -> None: ...


class Jobs:
    """The jobs of a schedule, as they are for local shards: there as soon as they are asked for."""

    def __init__(self, schedule: Schedule) -> None:
        self.schedule = schedule

    def at(self, positions: Iterable[Position]) -> Iterator[tuple[Position, Job]]:
        return ((position, self.schedule.job(position)) for position in positions)

    def ready(self, due: Position) -> bool:
        """Whether the next job of `at` would come at once, while the consumer waits for `due`."""
        return True

    def with_spares(self, position: Position, spares: Mapping[int, int]) -> Job:
        return self.schedule.job(position, spares)

    def release_oldest(self) -> None:
        """The batch of the oldest job under way has been made."""

    def close(self) -> None:
        """Stop whatever runs ahead."""


def feed(
    jobs: Jobs,
    positions: Iterable[Position],
    crew: Crew,
    ahead: int,
    counters: Counters,
    timeout: float | None = None,
) -> Feed:
    """The batch of each position, with `ahead` more under way and `timeout` seconds for each."""
    under_way: deque[tuple[Position, Job, Callable[[], BatchResult]]] = deque()

    def supplied(function: Callable[..., T], *arguments: Any) -> T:
        """A wait on the network can be given up only if another thread does the waiting."""
        with watch.during(_SUPPLY):
            return (
                supplier.submit(function, *arguments).result() if timeout else function(*arguments)
            )

    def finished(job: Job, finish: Callable[[], BatchResult]) -> BatchResult:
        with watch.during(_TRANSFORM, job):  # the crew's own waits say who holds them up
            return finish()

    def finish_oldest() -> Any:
        position, job, finish = under_way.popleft()
        made = finished(job, finish)
        failures = [line for row, line in made.failures.items() if job.valid[row]]
        if made.failures:
            made = replace_failures(position, job, made)
        jobs.release_oldest()
        counters.add(job)
        counters.add_rejected(job, made.rejected)
        counters.add_failures(failures, crew.recipe.skip)
        watch.reset()
        return made.batch

    def replace_failures(position: Position, job: Job, made: BatchResult) -> BatchResult:
        choices = jobs.schedule.spares(position, list(made.failures))
        first, bad = next(iter(made.failures.values())), set[int]()
        while made.failures:
            spares = {r: next((v for v in choices[r] if v not in bad), -1) for r in made.failures}
            if -1 in spares.values() or len(bad) > MAX_FAILED_SPARES:
                raise ShardpipeError(f"{first} No sound sample was found to take its row.")
            second = supplied(jobs.with_spares, position, spares)._replace(number=job.number)
            made = finished(second, crew.start(second))
            bad.update(spares[row] for row in made.failures)
        return made

    watch, supplier = Watch(timeout), Threads(1, "shardpipe-supply", _SUPPLY)
    with closing(supplier), closing(jobs), watch.warning():
        coming = enumerate(jobs.at(positions))
        while found := supplied(next, coming, None):
            number, (position, job) = found
            job = job._replace(number=number)
            under_way.append((position, job, crew.start(job)))
            while under_way and (not jobs.ready(under_way[0][0]) or len(under_way) > ahead):
                yield finish_oldest()
        while under_way:
            yield finish_oldest()
