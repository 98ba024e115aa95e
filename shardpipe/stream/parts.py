"""The one way from a stream's arguments to its parts: selection, recipe, shards and pipeline.

The streams, `bucket_batches`, `Dataset` and the commands all come through here, so that they agree
on what an argument means. This is also the only place that knows of the pixel cache, and of
decoding on a device.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from itertools import compress
from typing import TYPE_CHECKING, Any

from shardpipe.crops import CropArgument, crop_of
from shardpipe.crops.mosaic import Mosaic
from shardpipe.decode.mosaic import check_mosaic
from shardpipe.decode.recipe import Decode, OnError, Recipe
from shardpipe.fields import Fields, ParsedFields, parse_fields
from shardpipe.job import Sample
from shardpipe.manifest.view import View
from shardpipe.plan.packs import Packs
from shardpipe.schedule.source import PlannedSource
from shardpipe.selection.filters import OnLeftOut
from shardpipe.selection.grouping import BucketsArgument, Grouping, grouping_of
from shardpipe.selection.packs import InPacks
from shardpipe.selection.samples import Selection
from shardpipe.storage.cache.folder import Cache
from shardpipe.storage.options import StorageOptions
from shardpipe.storage.reader import Reader
from shardpipe.storage.shard import Shard

if TYPE_CHECKING:  # these bring in torch, which `shardpipe inspect` does without
    from shardpipe.pixelcache.entries import Entries
    from shardpipe.readahead.shards import StreamShards
    from shardpipe.runtime.executors import RunSettings
    from shardpipe.runtime.pipeline import Pipeline


@dataclass(frozen=True, kw_only=True)
class StreamParts:
    """The arguments that shape a batch, as `TrainStream` describes them, and what is made of them.

    Each part checks its arguments when it is first asked for.
    """

    buckets: BucketsArgument = None
    crop: CropArgument = "center"
    flip: bool = False
    fields: Fields | ParsedFields | None = None
    decode: bool | Decode = True
    transform: Callable[[Sample], Sample] | None = None
    batch_transform: Callable[[Sample], Any] | None = None
    on_error: OnError = "raise"
    training: bool = True

    @cached_property
    def grouping(self) -> Grouping:
        """Which samples may share a batch."""
        if not isinstance(self.buckets, Packs):
            return grouping_of(self.buckets, self.fields)
        fields = {} if self.fields is None else parse_fields(self.fields)
        return InPacks(fields, self.buckets, crop_of(self.crop))

    @cached_property
    def recipe(self) -> Recipe:
        """How rows become a batch, as far as the arguments alone say."""
        return self._new_recipe(self.fields)

    def select(
        self, view: View, on_left_out: OnLeftOut | None = None, cache: Cache | None = None
    ) -> Selection:
        """The samples of a view that can be used. `on_left_out` is told of the others.

        If they are many, they and their plans are kept in the `cache`.
        """
        decode, skip = bool(self.decode), self.on_error != "raise"
        return Selection(
            view, self.fields, decode, self.grouping, on_left_out, self.training, skip, cache=cache
        )

    def recipe_for(self, source: PlannedSource) -> Recipe:
        """The recipe, with what the manifests of a source say of its members."""
        recipe, fields = self.recipe, source.decoded_as()
        return (recipe if fields == recipe.fields else self._new_recipe(fields)).for_source(source)

    def _new_recipe(self, fields: Fields | ParsedFields | None) -> Recipe:
        recipe = Recipe.from_arguments(
            self.grouping,
            decode=self.decode,
            crop=self.crop,
            flip=self.flip,
            fields=fields,
            transform=self.transform,
            batch_transform=self.batch_transform,
            on_error=self.on_error,
            training=self.training,
        )
        check_mosaic(recipe)
        return recipe


def open_shards(source: PlannedSource, options: StorageOptions) -> "StreamShards":
    """All that a source reads. Those of a timeline's earlier entries may be gone.

    So may a manifest's optional shards, such as those that precomputed values were made from.
    """
    from shardpipe.readahead.shards import StreamShards

    def used(part: Selection, first: int = 0) -> list[Shard]:
        return list(compress(part.manifest.shards[first:], part.view.shards_used()[first:]))

    *_, latest = source.selections.values()
    required = [used(part, part.catalog.optional_shards) for part in latest.parts]
    return StreamShards((shard for part in source.parts for shard in used(part)), required, options)


class PipelineOpener:
    """Opens pipelines on a stream's shards or, with none, for rows that hold their own bytes."""

    def __init__(self, shards: "StreamShards | None" = None) -> None:
        self._shards = shards
        # By owner. They are kept from eviction for as long as the stream lives.
        self._entries: dict[str, Entries] = {}

    def open(
        self, recipe: Recipe, settings: "RunSettings", source: PlannedSource | None = None
    ) -> "Pipeline":
        from shardpipe.runtime.maker import BatchMaker
        from shardpipe.runtime.mosaic import MosaicMaker
        from shardpipe.runtime.pipeline import Pipeline

        maker = MosaicMaker if isinstance(recipe.crop, Mosaic) else BatchMaker
        reader = self._shards.new_reader() if self._shards else Reader(None)
        if recipe.decode and recipe.decode.device:
            from shardpipe.gpu.pipeline import DevicePipeline

            return DevicePipeline(recipe, settings, reader, str(recipe.decode.device), maker)
        if not _uses_pixel_cache(recipe):
            return Pipeline(recipe, settings, reader, maker)
        from shardpipe.pixelcache.entries import Entries
        from shardpipe.pixelcache.executor import CachedPipeline
        from shardpipe.pixelcache.keys import Keys

        keys = Keys(recipe, _describe_data(source) if source is not None else ())
        if keys.owner not in self._entries:
            shards = self._shards
            quota, reserved = shards.cache_room() if shards else (Cache().quota(), 0)
            self._entries[keys.owner] = Entries(quota, keys.owner, reserved)
        return CachedPipeline(recipe, settings, reader, self._entries[keys.owner], keys)


def extra_statistics(recipe: Recipe) -> tuple[str, ...]:
    """The names under which a recipe's pipelines add to `Counters.extra`."""
    if not _uses_pixel_cache(recipe):
        return ()
    from shardpipe.pixelcache.maker import HITS, MISSES

    return HITS, MISSES


def _uses_pixel_cache(recipe: Recipe) -> bool:
    return bool(recipe.decode and recipe.decode.cache)


def _describe_data(source: PlannedSource) -> object:
    """A source's samples and buckets, whatever their order."""
    return [fact for fact in source.identity().items() if fact[0] not in ("seed", "shuffle")]
