"""How a stream's members reach those who decode them.

A local member is read by whoever decodes it. A remote one is fetched by the process that plans,
which sees all of the rank's jobs, and so can read long ranges. It then waits in the spool, and is
read from there like a local one.
"""

import math
import warnings
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from itertools import compress, repeat
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray
from torch.utils.data import get_worker_info

from shardpipe.errors import log
from shardpipe.manifest.read import Manifest
from shardpipe.plan.state import Position
from shardpipe.prefetch.planner import Members
from shardpipe.prefetch.prefetcher import Limits, Prefetcher, Upcoming
from shardpipe.runtime.counters import Counters
from shardpipe.runtime.jobs import ScheduledJobs
from shardpipe.schedule.job import Job
from shardpipe.schedule.schedule import Schedule
from shardpipe.storage.access import Remote
from shardpipe.storage.address import is_remote
from shardpipe.storage.cache.unpacked import UnpackedShards
from shardpipe.storage.locations.expand import Location
from shardpipe.storage.reader import Reader
from shardpipe.storage.retry import Retrier
from shardpipe.storage.shard import Data, Extent
from shardpipe.storage.spool import Spool

if TYPE_CHECKING:
    from shardpipe.storage.remote.shards import RemoteShards

MAX_CHECKED_SHARDS = 10_000  # of a manifest, at the start; every other is checked when it is opened
CACHE_SHARE = 16  # read-ahead takes this fraction of the disk cache at most: 8 ranks, half each


class StreamShards:
    """The shards of a stream, local and remote. Making one checks that they are still there."""

    def __init__(
        self,
        manifests: Sequence[Manifest],
        cache_dir: Location | None,
        cache_size: int | None,
        settings: Remote,
    ) -> None:
        for manifest in manifests:
            used = list(compress(manifest.shards, manifest.shard_used))
            for shard in used[:: -(-len(used) // MAX_CHECKED_SHARDS)]:
                shard.check()
        shards = [shard for manifest in manifests for shard in manifest.shards]
        self._warned = False
        self._memory = settings.read_ahead
        self._remote: RemoteShards | None = None
        if any(is_remote(shard.url) for shard in shards):
            from shardpipe.storage.remote import shards as remote  # it loads an HTTP client

            self._remote = remote.RemoteShards(shards, cache_dir, cache_size)
            self._unpacked = self._remote.unpacked
        else:
            self._unpacked = UnpackedShards.reserve(shards, cache_dir, cache_size)

    def new_reader(self) -> Reader:
        """For one pipeline. If any shard is remote, it has a spool of its own."""
        return Reader(self._unpacked, Spool() if self._remote else None)

    def jobs(
        self,
        schedule: Schedule,
        positions: Iterable[Position],
        reader: Reader,
        counters: Counters,
        workers: int = 1,
    ) -> ScheduledJobs:
        """`workers` is how many processes of a stock DataLoader each ask this for themselves."""
        if self._remote is None or reader.spool is None:
            return ScheduledJobs(schedule, positions, counters)
        worker = get_worker_info()
        if workers > 1 and worker and worker.id == 0 and not self._remote.shared:
            warnings.warn(
                "A DataLoader's workers cannot share what they fetch, so remote shards are read a "
                "sample or two at a time. Use shardpipe.Loader, or give the stream a cache_dir.",
                stacklevel=1,
            )
        limits = Limits(self._memory // workers)
        if cache := self._remote.cache:
            limits = limits._replace(disk=cache.quota.limit // CACHE_SHARE, stride=workers)
        retrier = Retrier()
        read = partial(_read_range, self._remote, retrier)
        prefetcher = Prefetcher(
            self._remote.shards, read, reader.spool, limits, self._warn_of_short_reads
        )
        return PrefetchedJobs(schedule, positions, counters, prefetcher, retrier)

    def _warn_of_short_reads(self, needed: int) -> None:
        if not self._warned:
            self._warned = True
            needed = math.ceil(needed / 10**6) * 10**6
            log.warning(
                "shardpipe: remote reads are short, because there is little room to read ahead. "
                f"remote=Remote(read_ahead={needed:_}), or a disk cache with "
                f"cache_size={CACHE_SHARE * needed:_}, would take far fewer requests."
            )


class PrefetchedJobs(ScheduledJobs):
    """The jobs of a schedule, with their remote members fetched by a `Prefetcher`."""

    def __init__(
        self,
        schedule: Schedule,
        positions: Iterable[Position],
        counters: Counters,
        prefetcher: Prefetcher,
        retrier: Retrier,
    ) -> None:
        super().__init__(schedule, positions, counters)
        self._prefetcher, self._retrier = prefetcher, retrier
        self._retries = 0  # that are in the counters

    def ready(self) -> bool:
        return self._prefetcher.ready(self._under_way[0].epoch)

    def spare_job(self, job: Job, spares: Mapping[int, int]) -> Job:
        return self._prefetcher.with_spares(super().spare_job(job, spares))

    def finished(self, job: Job) -> None:
        super().finished(job)
        self._prefetcher.release_oldest()

    def close(self) -> None:
        self._retrier.stopped.set()
        self._prefetcher.close()
        self._count_retries()

    def _jobs(self) -> Iterator[tuple[Position, Job]]:
        positions = self._positions
        if self._prefetcher.limits.stride > 1 and (first := next(positions, None)):
            positions = self._schedule.positions(first)  # the other workers' steps too
        for position, job in self._prefetcher.jobs(_upcoming(self._schedule, positions)):
            self._count_retries()
            yield position, job

    def _count_retries(self) -> None:
        retries = self._retrier.retries
        self.counters.retries += retries - self._retries
        self._retries = retries


def _upcoming(schedule: Schedule, positions: Iterable[Position]) -> Iterator[Upcoming]:
    for position in positions:
        job = schedule.job(position)
        yield Upcoming(position, job, schedule.window(position), schedule.length(position))


def _read_range(
    remote: "RemoteShards", retrier: Retrier, members: Members, wanted: NDArray[np.bool_]
) -> Iterator[tuple[int, Data]]:
    offsets, sizes, crcs = (members[name].tolist() for name in ("offset", "size", "crc"))
    extents = list(map(Extent, repeat(remote.shards[members["shard"][0]]), offsets, sizes, crcs))
    once_each, kept = list(dict.fromkeys(extents)), set(compress(extents, wanted))
    for extent, data in remote.read(once_each, kept, retrier):
        # Two steps may want the same member.
        for i in range(bisect_left(offsets, extent.offset), bisect_right(offsets, extent.offset)):
            if wanted[i] and extents[i] == extent:
                yield i, data
