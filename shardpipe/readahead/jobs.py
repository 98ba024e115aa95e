"""A schedule's jobs, read ahead for as long as their shards are slow to reach."""

from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from functools import partial

from shardpipe.job import Job
from shardpipe.plan.position import Position
from shardpipe.readahead.foresight import Foresight
from shardpipe.readahead.gauge import DiskGauge
from shardpipe.readahead.prefetcher import Limits, Prefetcher, Upcoming
from shardpipe.readahead.ranges import RangeReader, ShardNumbers
from shardpipe.readahead.spool import Spool
from shardpipe.runtime.jobs import Counters, ScheduledJobs
from shardpipe.schedule.schedule import Schedule
from shardpipe.storage.shard import Shard

# Gets a job that has come into view, and the shards that are slow. It may point members elsewhere,
# so that they are not fetched.
BeforeFetch = Callable[[Position, Job, Container[Shard]], Job]


class PrefetchedJobs(ScheduledJobs):
    """The jobs of a schedule, with the members that are slow to reach fetched by a `Prefetcher`.

    With remote shards one runs throughout. Otherwise there is one only while the disk is slow.
    A caller may replace `before_fetch` before the first job.
    """

    def __init__(
        self,
        schedule: Schedule,
        positions: Iterable[Position],
        counters: Counters,
        ranges: RangeReader,
        spool: Spool,
        limits: Limits,
        on_short: Callable[[int], None],
        foresight: Foresight,
    ) -> None:
        super().__init__(schedule, positions, counters)
        self.stride, self.in_stores = limits.stride, ranges.in_stores
        self.before_fetch: BeforeFetch = lambda position, job, shards: job
        self._ranges, self._gauge, self._foresight = ranges, DiskGauge(), foresight
        self._new_prefetcher = partial(Prefetcher, ranges, spool, limits, on_short)
        self._prefetcher: Prefetcher | None = None
        self._earlier = 0  # jobs under way that are older than the prefetcher
        self._retries = 0  # that are in the counters

    def ready(self) -> bool:
        return not self._prefetcher or self._prefetcher.ready(self._under_way[0].epoch)

    def spare_job(self, job: Job, spares: Mapping[int, int]) -> Job:
        return self.fetch_now(super().spare_job(job, spares))

    def finished(self, job: Job) -> None:
        super().finished(job)
        if self._earlier:
            self._earlier -= 1
        elif self._prefetcher:
            self._prefetcher.release_oldest()

    def close(self) -> None:
        self._ranges.retrier.stopped.set()
        self._gauge.close()
        self._foresight.close()
        self._stop_prefetcher()
        self._count_retries()

    def fetch_now(self, job: Job) -> Job:
        """For a job that no plan foresaw, which stands in for the oldest under way."""
        if self._prefetcher and self.in_stores:  # a disk's few are read where they are
            job = self._foresight.start(job, self.in_stores)()
            return self._prefetcher.with_spares(job, self.in_stores)
        return job

    def _jobs(self) -> Iterator[tuple[Position, Job]]:
        if self.stride > 1 and (first := next(self._positions, None)):
            self._positions = self._schedule.positions(first)  # the other workers' batches too
        coming = super()._jobs()
        for position, job in coming:
            if shards := self._slow_shards(job):
                yield from self._prefetched(self._upcoming(position, job, shards), coming)
            else:
                yield position, job

    def _prefetched(
        self, first: Upcoming, coming: Iterator[tuple[Position, Job]]
    ) -> Iterator[tuple[Position, Job]]:
        """From one job on, until no shard is slow any more."""

        def upcoming() -> Iterator[Upcoming]:
            yield first
            for position, job in coming:
                yield self._upcoming(position, job, shards := self._slow_shards(job))
                if not shards:
                    return

        self._prefetcher, self._earlier = self._new_prefetcher(), len(self._under_way)
        for position, job in self._prefetcher.jobs(self._foresight.each(upcoming())):
            self._count_retries()
            yield position, job
        if not self._under_way:  # as in a pipeline, since `ready` says no after the last job
            self._stop_prefetcher()

    def _slow_shards(self, job: Job) -> ShardNumbers:
        ranges = self._ranges
        slow = ranges.has_disks and self._gauge.is_slow(job.rows)
        return ranges.everywhere if slow else ranges.in_stores

    def _upcoming(self, position: Position, job: Job, shards: ShardNumbers) -> Upcoming:
        if shards:
            job = self.before_fetch(position, job, shards)
        lengths = self._schedule.span(position), self._schedule.length(position)
        return Upcoming(position, job, shards, *lengths)

    def _stop_prefetcher(self) -> None:
        prefetcher, self._prefetcher = self._prefetcher, None
        if prefetcher:
            prefetcher.close()

    def _count_retries(self) -> None:
        retries = self._ranges.retrier.retries
        self.counters.retries += retries - self._retries
        self._retries = retries
