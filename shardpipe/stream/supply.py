"""How a stream's members reach those who decode them.

A local member is read by whoever decodes it. A remote one is fetched by the process that plans,
which sees all of the rank's jobs, and so can read long ranges. It then waits in the spool, and is
read from there like a local one.
"""

import math
import warnings
from collections.abc import Sequence
from typing import TYPE_CHECKING

from torch.utils.data import get_worker_info

from shardpipe.decode.tally import Tally
from shardpipe.errors import log
from shardpipe.storage.access import Remote
from shardpipe.storage.address import is_remote
from shardpipe.storage.shard import Shard
from shardpipe.storage.spool import Spool
from shardpipe.storage.unpacked import UnpackedShards
from shardpipe.storage.urls import Location
from shardpipe.stream.ahead import CACHE_SHARE, ReadAhead
from shardpipe.stream.feed import Jobs
from shardpipe.stream.schedule import Schedule

if TYPE_CHECKING:
    from shardpipe.storage.remote import RemoteShards


class Supply:
    def __init__(
        self,
        shards: Sequence[Shard],
        cache_dir: Location | None,
        cache_size: int | None,
        settings: Remote,
    ) -> None:
        self._warned = False
        self._memory = settings.read_ahead
        self._remote: RemoteShards | None = None
        if any(is_remote(shard.url) for shard in shards):
            from shardpipe.storage import remote

            self._remote = remote.RemoteShards(shards, cache_dir, cache_size)
            self.unpacked = self._remote.unpacked
        else:
            self.unpacked = UnpackedShards.reserve(shards, cache_dir, cache_size)

    def new_spool(self) -> Spool | None:
        """For one crew, and the jobs that are made for it."""
        return Spool() if self._remote else None

    def jobs(self, schedule: Schedule, spool: Spool | None, tally: Tally, workers: int = 1) -> Jobs:
        """`workers` is how many processes of a stock DataLoader each ask this for themselves."""
        if self._remote is None or spool is None:
            return Jobs(schedule)
        worker = get_worker_info()
        if workers > 1 and worker and worker.id == 0 and not self._remote.shared:
            warnings.warn(
                "A DataLoader's workers cannot share what they fetch, so remote shards are read a "
                "sample or two at a time. Use shardpipe.Loader, or give the stream a cache_dir.",
                stacklevel=1,
            )
        stride = workers if self._remote.cache else 1
        memory, on_short = self._memory // workers, self._warn_of_short_reads
        return ReadAhead(schedule, self._remote, spool, memory, tally, stride, on_short)

    def _warn_of_short_reads(self, needed: int) -> None:
        if not self._warned:
            self._warned = True
            needed = math.ceil(needed / 10**6) * 10**6
            log.warning(
                "shardpipe: remote reads are short, because there is little room to read ahead. "
                f"remote=Remote(read_ahead={needed:_}), or a disk cache with "
                f"cache_size={CACHE_SHARE * needed:_}, would take far fewer requests."
            )
