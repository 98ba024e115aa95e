"""The endless, shuffled stream."""

import os
import sys
from collections.abc import Iterator, Mapping
from dataclasses import KW_ONLY
from functools import partial
from typing import Any, Literal, cast

from torch.utils.data import get_worker_info

from shardpipe.decode.recipe import Recipe
from shardpipe.errors import one_of, whole_number
from shardpipe.schedule.batch_sizes import BatchSize
from shardpipe.schedule.source import TrainSource
from shardpipe.selection.samples import Selection
from shardpipe.selection.sources import MixedSelection, spelt
from shardpipe.stream.base import Stream, with_arguments
from shardpipe.stream.cursor import TrainCursor
from shardpipe.stream.guard import RepeatingErrors, refuse_batching
from shardpipe.stream.shards import StreamShards
from shardpipe.stream.topology import TopologyFinder


@with_arguments
class TrainStream(Stream):
    """This rank's training batches, epoch after epoch, each epoch in an order of its own.

    Run it with a `Loader`:

        loader = Loader(TrainStream("train.json", batch_size=32, buckets=512))
        for batch in loader:  # one epoch
            loss = (losses(batch["image"], batch["txt"]) * batch["valid"]).mean()

    Over all ranks, the valid rows of an epoch hold every sample once, and all ranks take the same
    steps. The order depends only on the data, the buckets, `seed`, `shuffle` and the global batch
    size.

    A batch is a dict. "image" is `uint8[B, 3, H, W]`. "valid" is `bool[B]`, and False for a row
    that only fills the batch. "__key__" and "__url__" name each sample and its shard.
    "original_size", "target_size" and "crop_top_left" are `int64[B, 2]`, height first. Every other
    member is under its extension: "txt" as a list of strings, "cls" as `int64[B]`, "json" as a
    list, "npy" as a tensor where the shapes agree, and an unknown kind as a list of bytes.

    Args:
        source: A manifest from `shardpipe index`, a `Dataset`, a `Mix`, a `Timeline`, or tars:
            paths, URLs, a folder, a glob or a pattern such as "train-{000..127}.tar". Tars are
            indexed once, into the cache.
        batch_size: The samples in a batch on one rank, or a dict of that for each resolution.
        buckets: Which samples share a batch. A resolution such as 512, a list of resolutions or of
            "WIDTHxHEIGHT", or a `Buckets` fits each picture to the size nearest in aspect ratio.
            "stored" groups by the stored shape of the picture, or else of the first array. None
            does not group. Neither resizes.
        crop: How a picture meets its bucket. "center" and "random" scale it to cover the bucket,
            and cut off what is left over. There are also `RandomResizedCrop`, `CenterCrop` and
            `Letterbox`. The batch's "affine" maps points of the original to its pixels.
        flip: Mirror half of the samples, and add "flipped" to the batch.
        fields: What to read and how to name it, as `{"image": "jpg;png", "caption": "txt"}`. A
            value may be a `Field`, `Mask`, `Picture` or `Boxes`. Samples that lack a field are left
            out, unless it says otherwise. Default: all members.
        decode: False gives each member's bytes. A `Decode` holds further settings.
        transform: Takes a decoded sample's dict and returns one. It may set "valid" to False. The
            global generators of `random`, NumPy and torch are seeded for each visit to a sample.
        batch_transform: Takes the batch and returns anything. Both can be assigned later.
        on_error: "raise", or "skip" or a `Skip`, which make a filler of a sample that fails.
        rank, world_size: Default: those of `torch.distributed`, or else of the launcher.
        group: In their place, the data-parallel group, or that dimension of a device mesh.
        cache_dir, cache_size: A folder, and a limit in bytes, for a disk cache of remote shards.
            Compressed shards are unpacked there too.
        remote: A `Remote`, with settings for shards in a store.
        seed: The same on all ranks, or the stream refuses.
        shuffle: "blocks" keeps neighbours together, so that reads are long. "full" does not.
        sync_buckets: False lets each rank's batch have a bucket of its own.
        global_batch_size: A multiple of `batch_size` x ranks, for gradient accumulation.

    Raises:
        ShardpipeError: For any fault of the arguments or the data.
    """

    _: KW_ONLY
    seed: int = 0
    shuffle: Literal["blocks", "full"] = "blocks"
    sync_buckets: bool = True
    global_batch_size: BatchSize | None = None

    def __post_init__(self, group: Any) -> None:
        self.seed = whole_number("seed", self.seed)
        one_of("shuffle", self.shuffle, "blocks", "full")
        one_of("sync_buckets", self.sync_buckets, True, False)
        super().__post_init__(group)
        if self._cursor.ranks.is_known():  # a wrong global batch size fails here, not mid-run
            self._cursor.schedule()

    @property
    def steps_per_epoch(self) -> int:
        """Global batches in an epoch."""
        return self._cursor.epoch_length() // self.batches_per_step

    @property
    def batches_per_step(self) -> int:
        """This rank's batches in a global batch: over 1 for gradient accumulation."""
        return cast(TrainCursor, self._cursor).schedule().batches_per_step

    def __iter__(self) -> Iterator[Any]:
        # Not a generator: a StatefulDataLoader asks for the state before the first batch.
        refuse_batching()
        cursor, worker = cast(TrainCursor, self._cursor), get_worker_info()

        def begin() -> Iterator[Any]:
            if worker:
                cursor.join_workers(worker.id, worker.num_workers)
            return self._batches(partial(cursor.loop, sys.maxsize))

        return RepeatingErrors(begin) if worker else begin()

    def _plan(self, selections: Mapping[int, Selection | MixedSelection]) -> TrainSource:
        return TrainSource(
            selections[0],
            self.batch_size,
            later=selections,
            seed=self.seed,
            shuffle=self.shuffle,
            sync_buckets=self.sync_buckets,
            global_batch_size=self.global_batch_size,
        )

    def _new_cursor(
        self, source: TrainSource, shards: StreamShards, recipe: Recipe, ranks: TopologyFinder
    ) -> TrainCursor:
        code = spelt(self.source) if isinstance(self.source, str | os.PathLike) else "new_source"
        return TrainCursor(source, shards, recipe, ranks, code)
