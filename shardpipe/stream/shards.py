"""How a stream's members reach those who decode them.

A member that is quick to reach is read by whoever decodes it. One in a store or on a slow disk is
fetched by the process that plans, which sees all of the rank's jobs, and so can read long ranges.
It then waits in the spool, and is read from there like a local one.
"""

import math
from collections.abc import Iterable, Sequence
from itertools import chain, compress
from typing import TYPE_CHECKING

from torch.utils.data import get_worker_info

from shardpipe.errors import log, warn
from shardpipe.manifest.format import PRECOMPUTED
from shardpipe.manifest.view import View
from shardpipe.pixelcache.entries import Entries
from shardpipe.pixelcache.rows import PixelCache
from shardpipe.plan.position import Position
from shardpipe.readahead.jobs import PrefetchedJobs, Ranges
from shardpipe.readahead.prefetcher import Limits
from shardpipe.runtime.jobs import Counters
from shardpipe.schedule.schedule import Schedule
from shardpipe.storage.access import Remote
from shardpipe.storage.address import is_remote
from shardpipe.storage.cache.quota import Quota
from shardpipe.storage.cache.unpacked import UnpackedShards
from shardpipe.storage.locations.expand import Location
from shardpipe.storage.reader import Reader
from shardpipe.storage.shard import Shard
from shardpipe.storage.spool import Spool

if TYPE_CHECKING:
    from shardpipe.storage.remote.shards import RemoteShards

MAX_CHECKED_SHARDS = 10_000  # of a manifest, at the start; every other is checked when it is opened
CACHE_SHARE = 16  # read-ahead takes this fraction of the disk cache at most: 8 ranks, half each


class StreamShards:
    """The shards of a stream, local and remote. Making one checks that they are still there.

    `entries` has the views of each entry of a timeline. Only the last one's shards are checked,
    since those of the others may be gone.
    """

    def __init__(
        self,
        entries: Sequence[Sequence[View]],
        cache_dir: Location | None,
        cache_size: int | None,
        settings: Remote,
    ) -> None:
        latest = [_needed(view) for view in entries[-1]]
        for used in latest:
            for shard in used[:: -(-len(used) // MAX_CHECKED_SHARDS) or 1]:
                shard.check()
        views = dict.fromkeys(chain.from_iterable(entries))
        self._shards = shards = list(dict.fromkeys(chain.from_iterable(map(_shards_of, views))))
        self._warned = False
        self._cache, self._entries = (cache_dir, cache_size), dict[str, Entries]()
        self._memory = settings.read_ahead
        self._remote: RemoteShards | None = None
        if any(is_remote(shard.url) for shard in shards):
            from shardpipe.storage.remote import shards as remote  # it loads an HTTP client

            retired = set(shards).difference(*latest)
            self._remote = remote.RemoteShards(shards, cache_dir, cache_size, retired)
            self._unpacked = self._remote.unpacked
        else:
            self._unpacked = UnpackedShards.reserve(shards, cache_dir, cache_size)

    def new_reader(self) -> Reader:
        """For one pipeline. Its spool must be there before its workers, and is free while empty."""
        return Reader(self._unpacked, Spool())

    def entries(self, owner: str) -> Entries:
        """Of the pixel cache. They are kept from eviction for as long as the stream lives."""
        if owner not in self._entries:
            quota = (self._unpacked and self._unpacked.quota) or Quota.measure(*self._cache)
            reserved = sum(s.unpacked_size or s.size for s in set(self._shards) if s.digest)
            if self._remote and self._remote.cache:
                reserved += quota.limit // CACHE_SHARE
            self._entries[owner] = Entries(quota, owner, reserved)
        return self._entries[owner]

    def jobs(
        self,
        schedule: Schedule,
        positions: Iterable[Position],
        reader: Reader,
        counters: Counters,
        workers: int = 1,
        pixels: PixelCache | None = None,
    ) -> PrefetchedJobs:
        """`workers` is how many processes of a stock DataLoader each ask this for themselves."""
        assert reader.spool
        remote, worker = self._remote, get_worker_info()
        if remote and workers > 1 and worker and worker.id == 0 and not remote.shared:
            warn(
                "A DataLoader's workers cannot share what they fetch, so remote shards are read a "
                "sample or two at a time. Use shardpipe.Loader, or give the stream a cache_dir."
            )
        limits = Limits(self._memory // workers)
        if remote and (cache := remote.cache):
            limits = limits._replace(disk=cache.quota.limit // CACHE_SHARE, stride=workers)
        ranges = Ranges(self._shards, remote)
        spool, on_short = reader.spool, self._warn_of_short_reads
        return PrefetchedJobs(
            schedule, positions, counters, ranges, spool, limits, on_short, pixels
        )

    def _warn_of_short_reads(self, needed: int) -> None:
        if self._remote and not self._warned:  # a disk charges nothing for a request
            self._warned = True
            needed = math.ceil(needed / 10**6) * 10**6
            log.warning(
                "shardpipe: remote reads are short, because there is little room to read ahead. "
                f"remote=Remote(read_ahead={needed:_}), or a disk cache with "
                f"cache_size={CACHE_SHARE * needed:_}, would take far fewer requests."
            )


def _shards_of(view: View) -> list[Shard]:
    return list(compress(view.manifest.shards, view.shards_used()))


def _needed(view: View) -> list[Shard]:
    """Precomputed values can be read when the shards that they were made from are gone."""
    first = view.manifest.head.get(PRECOMPUTED, {}).get("source_shards", 0)
    return list(compress(view.manifest.shards[first:], view.shards_used()[first:]))
