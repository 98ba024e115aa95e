"""What the two streams share: their arguments, and making batches in this process."""

import json
import os
import warnings
from abc import abstractmethod
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing
from dataclasses import KW_ONLY, InitVar, dataclass, replace
from functools import partial
from typing import Any, ClassVar, Literal

from torch.utils.data import IterableDataset, get_worker_info

from shardpipe.errors import ShardpipeError, whole_number
from shardpipe.machine import default_threads
from shardpipe.manifest.indexing.build import open_source
from shardpipe.plan.buckets import Buckets, as_buckets, tier_spans
from shardpipe.plan.draws import derive
from shardpipe.plan.state import Identity, Position
from shardpipe.runtime.counters import Counters
from shardpipe.runtime.maker import BatchMaker
from shardpipe.runtime.pipeline import Feed, feed
from shardpipe.runtime.shards import StreamShards
from shardpipe.schedule.batch_sizes import BatchSize, per_tier
from shardpipe.schedule.checks import rare_default, uneven_columns
from shardpipe.schedule.fields import Fields, masks_in, parse_fields
from shardpipe.schedule.job import Crop, Decode, OnError, Recipe, Sample, check_transform
from shardpipe.schedule.mix import Mix, MixedSelection
from shardpipe.schedule.schedule import Schedule
from shardpipe.schedule.selection import Grouping, Selection
from shardpipe.storage.access import Remote
from shardpipe.storage.cache.unpacked import UnpackedShards
from shardpipe.storage.locations.expand import Location, Locations
from shardpipe.storage.reader import Reader
from shardpipe.storage.spool import Spool
from shardpipe.stream.guard import TransformGuard
from shardpipe.stream.topology import Topology, TopologyFinder

_CHANGEABLE = ("transform", "batch_transform")


@dataclass(eq=False, repr=False)
class Stream(IterableDataset[Any]):
    """Members with an underscore are shared within this package, and hidden from users."""

    _moves_pictures: ClassVar[bool] = False  # from their nearest bucket

    source: Locations | Mix
    _: KW_ONLY
    batch_size: BatchSize
    buckets: int | list[int] | list[str] | Buckets | Literal["stored"] | None = None
    crop: Crop = "center"
    flip: bool = False
    fields: Fields | None = None
    decode: bool | Decode = True
    transform: Callable[[Sample], Sample] | None = None
    batch_transform: Callable[[Sample], Any] | None = None
    on_error: OnError = "raise"
    rank: int | None = None
    world_size: int | None = None
    group: InitVar[Any] = None
    cache_dir: Location | None = None
    cache_size: int | None = None
    remote: Remote = Remote()  # noqa: RUF009 (it is frozen)

    def __post_init__(self, group: Any) -> None:
        self._grouping = _grouping(self.buckets)
        self._batch_sizes = per_tier("batch_size", self.batch_size, self._grouping)
        if self.fields is not None:
            parse_fields(self.fields)
        if self.cache_size is not None:
            whole_number("cache_size", self.cache_size, least=0)
        if not isinstance(self.remote, Remote):
            raise ShardpipeError(f"remote must be a Remote, not a {type(self.remote).__name__}.")
        if not isinstance(self.cache_dir, str | os.PathLike | None):
            raise ShardpipeError(f"cache_dir must be a path, not {self.cache_dir!r}.")
        self._revision, self._transform_guard = 0, TransformGuard()
        self._recipe()
        self._placement = TopologyFinder(self.rank, self.world_size, group)

        self._selection = self._select(self.source)
        self._selection.check()
        for line in self._column_warnings():
            warnings.warn(line, stacklevel=4)
        self._supply = StreamShards(
            self._selection.shards, self.cache_dir, self.cache_size, self.remote
        )
        self._position = Position()
        self._scheduled: Schedule | None = None

    def __setattr__(self, name: str, value: object) -> None:
        settled = "_scheduled" in vars(self) and name in self.__dataclass_fields__
        if settled and name not in _CHANGEABLE:
            raise ShardpipeError(f"A stream's {name} cannot change. Make a new stream.")
        if settled:  # the same object counts too: workers hold a copy of how it was
            check_transform(name, value)
            self._revision += 1
            self._transform_guard.announce(self._revision)
        super().__setattr__(name, value)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_scheduled": None}

    def __repr__(self) -> str:
        return f"<{type(self).__name__} of {len(self._selection):,} samples>"

    @abstractmethod
    def state_dict(self) -> dict[str, Any]: ...

    @abstractmethod
    def load_state_dict(
        self, state_dict: Mapping[str, Any], *, new_phase: bool = False
    ) -> None: ...

    @abstractmethod
    def _new_schedule(self, topology: Topology) -> Schedule: ...

    def _select(self, source: Locations | Mix) -> Selection | MixedSelection:
        def select(one: Locations) -> Selection:
            manifest = open_source(one, self.cache_dir, self.remote.urls, self.on_error != "raise")
            return Selection(manifest, self.fields, bool(self.decode), self._grouping)

        if not isinstance(source, Mix):
            return select(source)
        return MixedSelection(
            source, {name: select(one) for name, (one, _) in source.sources.items()}
        )

    def _schedule(self) -> Schedule:
        topology = self._placement.topology()
        if self._scheduled is None or self._scheduled.topology != topology:
            self._scheduled = self._new_schedule(topology)
        return self._scheduled

    def _current(self) -> Position:
        """Where the next batch is."""
        return self._position

    def _recipe(self) -> Recipe:
        transforms = self.transform, self.batch_transform
        recipe = Recipe.from_arguments(
            self.decode, self.crop, *transforms, self.on_error, self.flip, masks_in(self.fields)
        )
        return replace(recipe, revision=self._revision)

    def _column_warnings(self) -> Iterator[str]:
        parts, population = self._selection.parts, self._selection.population
        yield from filter(None, map(rare_default, parts))
        if self.decode:
            moves = self._moves_pictures and bool(population.buckets)
            yield from uneven_columns(parts, population, masks_in(self.fields), moves)

    def _identity(self) -> Identity:
        buckets = self._grouping
        if isinstance(buckets, Buckets):
            sizes = [buckets.sizes[span] for span in tier_spans(buckets)]
            digest = derive(json.dumps([sizes, buckets.upscale, buckets.max_crop]))
            name = f"{len(buckets)} sizes, {digest:016x}"
        else:
            name = buckets or "none"
        return {
            "dataset": self._selection.dataset,
            "samples": len(self._selection),
            "selection": self._selection.digest,
            "buckets": name,
        }

    def _make(self, positions: Iterator[Position]) -> Feed:
        """Batches without a `Loader`: in the caller's process, or a stock DataLoader's worker."""
        worker = get_worker_info()
        workers, counters = worker.num_workers if worker else 1, Counters()
        threads, spool = default_threads(workers), self._supply.new_spool()
        with closing(self._makers(threads, spool)(self._recipe())) as maker:
            jobs = self._supply.jobs(self._schedule(), spool, counters, workers)
            with closing(feed(jobs, positions, maker, 1, counters)) as batches:
                for batch in batches:
                    if worker:
                        self._transform_guard.check(self._revision)
                    yield batch
                    del batch

    def _makers(self, threads: int, spool: Spool | None) -> Callable[[Recipe], BatchMaker]:
        """A factory that can be sent to another process."""
        return partial(_new_maker, self._supply.unpacked, spool, threads)


def _new_maker(
    unpacked: UnpackedShards | None, spool: Spool | None, threads: int, recipe: Recipe
) -> BatchMaker:
    return BatchMaker(recipe, Reader(unpacked, spool), threads)


def _grouping(buckets: object) -> Grouping:
    if buckets is None:
        return None
    return "stored" if isinstance(buckets, str) and buckets == "stored" else as_buckets(buckets)
