"""How a stream's members reach those who decode them.

A member that is quick to reach is read by whoever decodes it. One in a store or on a slow disk is
fetched by the process that plans, which sees all of the rank's jobs, and so can read long ranges.
It then waits in the spool, and is read from there like a local one.
"""

import math
from collections.abc import Iterable, Sequence

from torch.utils.data import get_worker_info

from shardpipe.decode.recipe import Recipe
from shardpipe.errors import log, warn
from shardpipe.plan.position import Position
from shardpipe.readahead.foresight import Foresight
from shardpipe.readahead.jobs import PrefetchedJobs
from shardpipe.readahead.prefetcher import Limits
from shardpipe.readahead.ranges import RangeReader
from shardpipe.readahead.spool import Spool, SpoolReader
from shardpipe.runtime.jobs import Counters
from shardpipe.schedule.schedule import Schedule
from shardpipe.storage.cache.folder import Quota
from shardpipe.storage.options import StorageOptions
from shardpipe.storage.reader import Reader, open_remote
from shardpipe.storage.shard import Shard
from shardpipe.storage.unpacked import UnpackedShards

MAX_CHECKED_SHARDS = 10_000  # of a manifest, at the start; every other is checked when it is opened
CACHE_SHARE = 16  # read-ahead takes this fraction of the disk cache at most: 8 ranks, half each


class StreamShards:
    """The shards of a stream, local and remote. Making one checks that they are still there.

    `shards` are all that its jobs may name. Only those in `required`, which has a list for each
    manifest, must exist: those of a timeline's earlier entries, for one, may be gone.
    """

    def __init__(
        self, shards: Iterable[Shard], required: Sequence[Sequence[Shard]], options: StorageOptions
    ) -> None:
        for own in required:
            for shard in own[:: -(-len(own) // MAX_CHECKED_SHARDS) or 1]:
                shard.check()
        self._shards = list(dict.fromkeys(shards))
        self._cache, self._memory = options.cache, options.remote.read_ahead
        self._warned = False
        retired = set(self._shards).difference(*required)
        self._remote = open_remote(self._shards, self._cache, retired)
        if self._remote:
            self._unpacked = self._remote.unpacked
        else:
            self._unpacked = UnpackedShards.reserve(self._shards, self._cache)

    def new_reader(self) -> SpoolReader:
        """For one pipeline. Its spool must be there before its workers, and is free while empty."""
        signed = (shard for shard in self._shards if getattr(shard.url, "secret", None))
        return SpoolReader(self._unpacked, Spool(), signed if self._remote else ())

    def cache_room(self) -> tuple[Quota, int]:
        """The cache's quota, and the bytes of it that copies of shards and read-ahead need."""
        quota = (self._unpacked and self._unpacked.quota) or self._cache.quota()
        reserved = sum(shard.unpacked_size or shard.size for shard in self._shards if shard.digest)
        if self._remote and self._remote.cache:
            reserved += quota.limit // CACHE_SHARE
        return quota, reserved

    def jobs(
        self,
        schedule: Schedule,
        positions: Iterable[Position],
        reader: Reader,
        counters: Counters,
        workers: int = 1,
        recipe: Recipe | None = None,
    ) -> PrefetchedJobs:
        """`workers` is how many processes of a stock DataLoader each ask this for themselves.

        With the `recipe`, only those parts of large members are fetched that the rows will read.
        """
        assert isinstance(reader, SpoolReader)
        remote, worker = self._remote, get_worker_info()
        if remote and workers > 1 and worker and worker.id == 0 and not remote.shared:
            warn(
                "A DataLoader's workers cannot share what they fetch, so remote shards are read a "
                "sample or two at a time. Use shardpipe.Loader, or give the stream a cache_dir."
            )
        limits = Limits(self._memory // workers)
        if remote and remote.cache:
            limits = limits._replace(disk=remote.cache.quota.limit // CACHE_SHARE, stride=workers)
        ranges = RangeReader(self._shards, remote)
        parts = ranges, reader.spool, limits, self._warn_of_short_reads, Foresight(recipe, reader)
        return PrefetchedJobs(schedule, positions, counters, *parts)

    def _warn_of_short_reads(self, needed: int) -> None:
        if self._remote and not self._warned:  # a disk charges nothing for a request
            self._warned = True
            needed = math.ceil(needed / 10**6) * 10**6
            log.warning(
                "shardpipe: remote reads are short, because there is little room to read ahead. "
                f"remote=Remote(read_ahead={needed:_}), or a disk cache with "
                f"cache_size={CACHE_SHARE * needed:_}, would take far fewer requests."
            )
