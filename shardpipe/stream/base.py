"""What the two streams share: their arguments, how they print, and batches without a `Loader`."""

import copy
import inspect
from abc import abstractmethod
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing
from dataclasses import KW_ONLY, InitVar, dataclass, replace
from typing import TYPE_CHECKING, Any, ClassVar

from torch.utils.data import IterableDataset, get_worker_info

from shardpipe.crops import CropArgument
from shardpipe.decode.recipe import Decode, OnError, Recipe, check_transform
from shardpipe.errors import ShardpipeError, abridge, printable, warn
from shardpipe.fields import Fields, has_video, parse_fields
from shardpipe.job import Sample
from shardpipe.manifest.source import open_source
from shardpipe.manifest.view import HasView, View, view_of
from shardpipe.readahead.shards import StreamShards
from shardpipe.runtime.jobs import Counters
from shardpipe.schedule.batch_sizes import BatchSize, per_tier
from shardpipe.schedule.source import PlannedSource
from shardpipe.selection.grouping import BucketsArgument
from shardpipe.selection.samples import BaseSelection, Selection
from shardpipe.selection.sources import Mix, Source, Timeline, format_arg, select_entries
from shardpipe.storage.address import Location
from shardpipe.storage.options import Remote, StorageOptions
from shardpipe.stream.cursor import Cursor, Loop
from shardpipe.stream.guard import TransformGuard
from shardpipe.stream.parts import StreamParts, open_shards
from shardpipe.stream.runner import Runner
from shardpipe.stream.topology import TopologyFinder

if TYPE_CHECKING:
    from dataclasses import dataclass as with_arguments

    from shardpipe.inspection.report import Report
else:

    def with_arguments(cls):
        """Give a class the `__init__` of a dataclass, which Hydra must not take it for."""
        cls._arguments = getattr(cls, "_arguments", {}) | inspect.get_annotations(cls)
        cls.__annotations__ = cls._arguments
        del dataclass(eq=False, repr=False)(cls).__dataclass_fields__
        return cls


__all__ = ["Stream", "cursor_of", "with_arguments"]

MAX_VALUE = 200  # characters of an argument, where a stream is printed
_SHOWN = "batch_size", "buckets", "crop", "flip", "fields", "seed", "shuffle", "global_batch_size"


@with_arguments
class Stream(IterableDataset[Any]):
    """The base of both streams. It checks their arguments, and leaves the rest to a `Cursor`."""

    source: Source | Mix | Timeline
    _: KW_ONLY
    batch_size: BatchSize
    buckets: BucketsArgument = None
    crop: CropArgument = "center"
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
    remote: Remote = Remote()

    _arguments: ClassVar[Mapping[str, object]]
    _training: ClassVar[bool] = True

    def __post_init__(self, group: Any) -> None:
        # All arguments are checked first, since opening a source may mean indexing it.
        parts = StreamParts(
            buckets=self.buckets,
            crop=self.crop,
            flip=self.flip,
            fields=self.fields,
            decode=self.decode,
            transform=self.transform,
            batch_transform=self.batch_transform,
            on_error=self.on_error,
            training=self._training,
        )
        per_tier("batch_size", self.batch_size, parts.grouping)
        storage = StorageOptions(self.cache_dir, self.cache_size, self.remote)
        skip = bool(parts.recipe.skip)
        ranks = TopologyFinder(self.rank, self.world_size, group)

        def select(source: Source) -> Selection:
            selection = parts.select(self._open(source, storage, skip), cache=storage.cache)
            selection.check_crop_and_flip(self.crop, self.flip)
            return selection

        source = self._plan(select_entries(self.source, select))
        recipe = parts.recipe_for(source)
        for line in source.warnings():
            warn(line)
        shards = open_shards(source, storage)
        self._transform_guard = TransformGuard()
        self._cursor = self._new_cursor(source, shards, recipe, ranks)

    def __setattr__(self, name: str, value: Any) -> None:
        if "_cursor" in vars(self) and name in self._arguments:
            if name not in ("transform", "batch_transform"):
                raise ShardpipeError(f"A stream's {name} cannot change. Make a new stream.")
            # The same object makes a new recipe too, since workers hold a copy of how it was.
            check_transform(name, value)
            self._cursor.recipe = replace(self._cursor.recipe, **{name: value})
            self._transform_guard.announce()
        super().__setattr__(name, value)

    def __copy__(self) -> "Stream":
        """A copy has a position of its own."""
        twin = object.__new__(type(self))
        vars(twin).update(vars(self), _cursor=copy.copy(self._cursor))
        vars(twin).update(_transform_guard=TransformGuard())
        return twin

    def __repr__(self) -> str:
        return _describe(self, self._cursor)

    def report(self) -> "Report":
        """Describe what this stream will do on all its ranks, from where it stands.

        This is what `shardpipe inspect` shows. Print the report for its summary, or see
        `Report.summary`, `Report.step` and `Report.html`.
        """
        from shardpipe.inspection.report import DryRuns, Report  # it lies above the streams

        cursor = self._cursor
        world_size = cursor.topology().world_size
        runs = DryRuns(cursor.source, cursor.recipe, world_size, cursor.position())
        return Report(runs, _format_call(self, world_size), cursor.shards.new_reader)

    def state_dict(self) -> dict[str, Any]:
        """Return the position after the last batch that you received, to save in a checkpoint.

        The state is a small dict of JSON values. It is the same on every rank, so save one and
        load it on all. Batches that were only prefetched do not count. The state identifies the
        dataset by its content, so you can move the data.
        """
        return self._cursor.state_dict()

    def load_state_dict(self, state_dict: Mapping[str, Any], *, new_phase: bool = False) -> None:
        """Continue from a saved position, with the very next batch.

        Training resumes on any number of ranks and with any batch size. A validation pass resumes
        in the middle only with `ValStream(resume=True)`.

        Args:
            state_dict: What `state_dict()` returned, on any rank.
            new_phase: Whether to accept a state of other data, weights or buckets. It must be from
                the end of an epoch, and only its count of epochs is kept. To change the data
                within an epoch, use a `Timeline`.

        Raises:
            ShardpipeError: If the state is from another dataset, seed, shuffle or set of buckets.
        """
        self._cursor.load_state_dict(state_dict, new_phase)

    @abstractmethod
    def _plan(self, selections: Mapping[int, BaseSelection]) -> PlannedSource: ...

    @abstractmethod
    def _new_cursor(
        self, source: Any, shards: StreamShards, recipe: Recipe, ranks: TopologyFinder
    ) -> Cursor: ...

    def _open(self, source: Source, storage: StorageOptions, skip: bool) -> View:
        if isinstance(source, HasView):
            view = view_of(source)
            if not storage.remote.urls:
                return view
            return replace(view, manifest=view.manifest.with_signer(storage.signer()))
        fields = {} if self.fields is None else parse_fields(self.fields)
        dotted = any("." in choice for field in fields.values() for choice in field.choices)
        video = has_video(self.fields)
        return View(open_source(source, storage, skip=skip, video=video, dots_start_fields=dotted))

    def _batches(self, new_loop: Callable[[], Loop]) -> Iterator[Any]:
        """Made on threads: of the caller's process, or of a stock DataLoader's worker."""
        worker, loop = get_worker_info(), new_loop()
        with closing(Runner(Counters(), worker.num_workers if worker else 1)) as runner:
            while not loop.ended:
                if worker:
                    self._transform_guard.check()
                yield runner.next_batch(self._cursor, loop)


def cursor_of(stream: Stream) -> Cursor:
    """How the rest of shardpipe reaches a stream. Users have no such attribute to rely on."""
    return stream._cursor


def _describe(stream: Any, cursor: Cursor) -> str:
    """It plans nothing, and shows no secret of a URL."""
    selections = cursor.source.selections
    first = selections[0]
    where = f"a Mix of {abridge(first.names)}" if first.names else first.parts[0].manifest
    line = f"{type(stream).__name__} of {len(first):,} samples in {where}"
    if changes := [f"{step:_}" for step in selections if step]:
        line += f", changing at step {abridge(changes)}"
    return printable(f"<{line}; {', '.join(_format_arguments(stream))}>")


def _format_call(stream: Any, world_size: int) -> str:
    """Nearly as it is written, for the head of a report."""
    source = stream.source
    if isinstance(source, Timeline):  # a table follows
        spelling = f"Timeline({{{abridge([f'{step:_}: ...' for step in source.entries])}}})"
    else:
        spelling = "Mix(...)" if isinstance(source, Mix) else _format_value(source)
    arguments = ", ".join([spelling, *_format_arguments(stream)])
    return f"{type(stream).__name__}({arguments}) on {world_size:,} rank{'s' * (world_size > 1)}"


def _format_arguments(stream: Any) -> list[str]:
    """Those that shape the batches, where they are not the default."""
    values = ((name, getattr(stream, name, None)) for name in _SHOWN)
    changed = ((name, v) for name, v in values if v != getattr(type(stream), name, None))
    return [f"{name}={_format_value(value)}" for name, value in changed]


def _format_value(value: object) -> str:
    text = format_arg(value)
    return text if len(text) <= MAX_VALUE else f"{text[:MAX_VALUE]}..."
