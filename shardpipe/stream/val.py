"""The finite, unshuffled stream."""

from collections.abc import Iterator, Mapping
from dataclasses import KW_ONLY
from functools import partial
from typing import Any, ClassVar, cast

from torch.utils.data import get_worker_info

from shardpipe.decode.recipe import Recipe
from shardpipe.errors import ShardpipeError, one_of
from shardpipe.readahead.shards import StreamShards
from shardpipe.schedule.source import ValSource
from shardpipe.selection.samples import BaseSelection
from shardpipe.selection.sources import Timeline
from shardpipe.stream.base import Stream, with_arguments
from shardpipe.stream.cursor import ValCursor
from shardpipe.stream.guard import refuse_batching
from shardpipe.stream.topology import TopologyFinder


@with_arguments
class ValStream(Stream):
    """A stream of one rank's validation batches: one pass over its part of the data, unshuffled.

    ```python
    for batch in Loader(ValStream("val.json", batch_size=32, buckets=512)):
        total += losses(batch["image"])[batch["valid"]].sum()
    ```

    Over all ranks, the valid rows hold every sample once, in its nearest bucket, at any world size.
    Each rank reads a contiguous part of the data, and yields a bucket's batch when it is full, so a
    bucket's last batch may be short. All ranks get the same number of batches: one that finishes
    early gets batches of padding rows. `Means` averages over the valid rows of all ranks. Under
    `Packs`, the ranks' parts have equally many tokens, and `batch_size` counts packs.

    The batches are like those of `TrainStream`, which describes the shared arguments in full.

    Args:
        source: A manifest, a `Dataset`, a `Mix` or tars. Weights and repeats are ignored, and a
            `Timeline` is refused.
        batch_size: The most samples in one rank's batch, or a dict or a function that gives it
            for each bucket, as in `TrainStream`.
        buckets: Which samples share a batch, and the sizes that images are fitted to.
        crop: How an image is made to fit its bucket.
        flip: Whether to mirror a random half of the samples.
        fields: Which members to read and how to name them. By default, all members are read.
        decode: False gives each member as bytes. A `Decode` holds further settings.
        transform: A function that takes a decoded sample's dict and returns one.
        batch_transform: A function that takes the batch and returns anything.
        on_error: "raise", or "skip" or a `Skip` to put a padding row in place of a bad sample.
        rank: This process's data-parallel rank. By default it is detected.
        world_size: The number of data-parallel ranks. Pass it together with `rank`.
        group: The data-parallel process group, in place of `rank` and `world_size`.
        cache_dir: A folder for the disk cache.
        cache_size: The most bytes that the disk cache may take.
        remote: A `Remote`, with settings for shards in an object store or on a web server.
        resume: Whether a pass goes on where it stopped. By default, every loop starts a pass at
            its beginning, even after `load_state_dict`.

    Raises:
        ShardpipeError: If an argument is wrong, or the data cannot be used.

    **Resuming a pass.** To let a long inference job continue in the middle, pass `resume=True` both
    when you save and when you load. A loop then also continues after a `break`. A state that was
    saved between passes, or after `Loader.batches(n)`, starts a whole pass. `Loader.epoch` counts
    completed passes, so a restarted job can tell whether it had finished. The batch size and world
    size cannot change within a pass, and the option does not work in a `DataLoader`'s workers.
    """

    _: KW_ONLY
    resume: bool = False
    _training: ClassVar[bool] = False

    def __post_init__(self, group: Any) -> None:
        one_of("resume", self.resume, True, False)
        if isinstance(self.source, Timeline):
            raise ShardpipeError("A Timeline is for training. Give a ValStream one of its entries.")
        super().__post_init__(group)
        if not self.resume:  # or an earlier release's pass may yet be resumed
            self._cursor.source.check()

    @property
    def steps_per_epoch(self) -> int:
        """The number of batches in a pass, which is the same on every rank."""
        return len(self)

    @property
    def batches_per_step(self) -> int:
        """Always 1, since validation accumulates no gradients."""
        return 1

    def __len__(self) -> int:
        return self._cursor.epoch_length()

    def __iter__(self) -> Iterator[Any]:
        refuse_batching()
        cursor, worker = cast(ValCursor, self._cursor), get_worker_info()
        return self._batches(
            partial(cursor.workers_loop, worker.id) if worker else partial(cursor.loop, None)
        )

    def _plan(self, selections: Mapping[int, BaseSelection]) -> ValSource:
        return ValSource(selections[0], self.batch_size)

    def _new_cursor(
        self, source: ValSource, shards: StreamShards, recipe: Recipe, ranks: TopologyFinder
    ) -> ValCursor:
        return ValCursor(source, shards, recipe, ranks, bool(self.resume))
