"""OLD NAMES."""

from collections.abc import Sequence
from itertools import chain, compress
from typing import Any

from shardpipe.manifest.format import PRECOMPUTED
from shardpipe.manifest.view import View
from shardpipe.pixelcache.entries import Entries
from shardpipe.readahead import shards as new
from shardpipe.storage.options import StorageOptions
from shardpipe.storage.shard import Shard


class StreamShards(new.StreamShards):
    def __init__(self, entries: Sequence[Sequence[View]], *options: Any) -> None:
        views = dict.fromkeys(chain.from_iterable(entries))
        shards = chain.from_iterable(map(_shards_of, views))
        super().__init__(shards, [_needed(view) for view in entries[-1]], StorageOptions(*options))
        self._entries = dict[str, Entries]()

    def entries(self, owner: str) -> Entries:
        """Of the pixel cache. They are kept from eviction for as long as the stream lives."""
        if owner not in self._entries:
            quota, reserved = self.cache_room()
            self._entries[owner] = Entries(quota, owner, reserved)
        return self._entries[owner]

    def jobs(
        self,
        schedule: Any,
        positions: Any,
        reader: Any,
        counters: Any,
        workers: int = 1,
        pixels: Any = None,
    ) -> Any:
        # With a stride, other processes finish some of the jobs that come into view here.
        unfetched = pixels and __import__("importlib").import_module(
            "shardpipe.pixelcache.executor"
        ).Unfetched(pixels, expects=self.stride(workers) == 1)
        return super().jobs(schedule, positions, reader, counters, workers, unfetched)


def _shards_of(view: View) -> list[Shard]:
    return list(compress(view.manifest.shards, view.shards_used()))


def _needed(view: View) -> list[Shard]:
    """Precomputed values can be read when the shards that they were made from are gone."""
    first = view.manifest.head.get(PRECOMPUTED, {}).get("source_shards", 0)
    return list(compress(view.manifest.shards[first:], view.shards_used()[first:]))
