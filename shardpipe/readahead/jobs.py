"""A schedule's jobs, read ahead for as long as their shards are slow to reach."""

from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from functools import cached_property, partial
from itertools import compress, repeat
from typing import TYPE_CHECKING, Protocol

import numpy as np
from numpy.typing import NDArray

from shardpipe.job import Job
from shardpipe.plan.position import Position
from shardpipe.readahead.gauge import DiskGauge, is_on_disk
from shardpipe.readahead.planner import Members
from shardpipe.readahead.prefetcher import Limits, Numbers, Prefetcher, Upcoming
from shardpipe.readahead.ranges import LocalShards
from shardpipe.readahead.spool import Spool
from shardpipe.runtime.jobs import Counters, ScheduledJobs
from shardpipe.schedule.schedule import Schedule
from shardpipe.storage.retry import Retrier
from shardpipe.storage.shard import Data, Extent, Shard

if TYPE_CHECKING:
    from shardpipe.storage.remote_shards import RemoteShards


BeforeFetch = Callable[[Position, Job, Container[Shard]], Job]


class Ranges:
    """Long reads for one run, from paths and URLs alike. It knows shards by number."""

    def __init__(self, shards: Sequence[Shard], remote: "RemoteShards | None") -> None:
        self._shards, self._remote = shards, remote
        self.retrier = Retrier()
        self._local = LocalShards(self.retrier.stopped)
        self.in_stores: Numbers = {s: n for n, s in enumerate(remote.shards if remote else ())}
        self.has_disks = any(map(is_on_disk, shards))

    @cached_property
    def everywhere(self) -> Numbers:
        """The shards on disks too. A run from the page cache never needs this table."""
        return {shard: number for number, shard in enumerate(self._numbered)}

    def read(self, members: Members, wanted: NDArray[np.bool_]) -> Iterator[tuple[int, int, Data]]:
        """A `ReadRange`."""
        number = int(members["shard"][0])
        columns = (members[name].tolist() for name in ("offset", "size", "crc"))
        extents = list(map(Extent, repeat(self._numbered[number]), *columns))
        indexes = defaultdict(list)  # two batches may want the same member
        for index, extent in compress(enumerate(extents), wanted.tolist()):
            indexes[extent].append(index)
        if self._remote and number < len(self.in_stores):
            pieces = self._remote.pieces(list(dict.fromkeys(extents)), indexes, self.retrier)
        else:
            pieces = self._local.pieces(list(indexes)) if indexes else iter(())
        for extent, start, data in pieces:
            for index in indexes[extent]:
                yield index, start, data

    @cached_property
    def _numbered(self) -> list[Shard]:
        return [*self.in_stores, *filter(is_on_disk, self._shards)]


class FetchFilter(Protocol):
    """OLD NAMES."""

    def coming(self, position: Position, job: Job, shards: Container[Shard]) -> Job:
        """A job that has just come into view."""

    def again(self, job: Job, shards: Container[Shard]) -> Job:
        """A job that is made again, now that all before it are finished."""

    def finished(self, position: Position) -> None:
        """A job's batch has been made."""


class PrefetchedJobs(ScheduledJobs):
    """The jobs of a schedule, with the members that are slow to reach fetched by a `Prefetcher`.

    With remote shards one runs throughout. Otherwise there is one only while the disk is slow.
    """

    def __init__(
        self,
        schedule: Schedule,
        positions: Iterable[Position],
        counters: Counters,
        ranges: Ranges,
        spool: Spool,
        limits: Limits,
        on_short: Callable[[int], None],
        fetch_filter: FetchFilter | None = None,
    ) -> None:
        super().__init__(schedule, positions, counters)
        self._filter = fetch_filter
        self.stride, self.in_stores = limits.stride, ranges.in_stores
        self.before_fetch: BeforeFetch = lambda position, job, shards: job
        self._ranges, self._gauge = ranges, DiskGauge()
        self._new_prefetcher = partial(Prefetcher, ranges.read, spool, limits, on_short)
        self._prefetcher: Prefetcher | None = None
        self._earlier = 0  # jobs under way that are older than the prefetcher
        self._retries = 0  # that are in the counters

    def ready(self) -> bool:
        return not self._prefetcher or self._prefetcher.ready(self._under_way[0].epoch)

    def spare_job(self, job: Job, spares: Mapping[int, int]) -> Job:
        return self.fetch_now(super().spare_job(job, spares))

    def again(self, job: Job, filtered: bool) -> Job:
        """The oldest job under way once more, with its members fetched anew."""
        job = self._schedule.job(self._under_way[0])
        if self._filter and filtered:
            job = self._filter.again(job, self.in_stores)
        return self.fetch_now(job)

    def finished(self, job: Job) -> None:
        if self._filter:
            self._filter.finished(self._under_way[0])
        super().finished(job)
        if self._earlier:
            self._earlier -= 1
        elif self._prefetcher:
            self._prefetcher.release_oldest()

    def close(self) -> None:
        self._ranges.retrier.stopped.set()
        self._gauge.close()
        self._stop_prefetcher()
        self._count_retries()

    def fetch_now(self, job: Job) -> Job:
        if self._prefetcher and self.in_stores:  # a disk's few are read where they are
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
        for position, job in self._prefetcher.jobs(upcoming()):
            self._count_retries()
            yield position, job
        if not self._under_way:  # as in a pipeline, since `ready` says no after the last job
            self._stop_prefetcher()

    def _slow_shards(self, job: Job) -> Numbers:
        ranges = self._ranges
        slow = ranges.has_disks and self._gauge.is_slow(job.rows)
        return ranges.everywhere if slow else ranges.in_stores

    def _upcoming(self, position: Position, job: Job, shards: Numbers) -> Upcoming:
        if self._filter and shards:
            job = self._filter.coming(position, job, shards)
        if shards:
            job = self.before_fetch(position, job, shards)
        lengths = self._schedule.window(position), self._schedule.length(position)
        return Upcoming(position, job, shards, *lengths)

    def _stop_prefetcher(self) -> None:
        prefetcher, self._prefetcher = self._prefetcher, None
        if prefetcher:
            prefetcher.close()

    def _count_retries(self) -> None:
        retries = self._ranges.retrier.retries
        self.counters.retries += retries - self._retries
        self._retries = retries
