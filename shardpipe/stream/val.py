"""The finite, unshuffled stream."""

from collections.abc import Iterator, Mapping
from dataclasses import KW_ONLY
from functools import partial
from typing import Any, ClassVar, cast

from torch.utils.data import get_worker_info

from shardpipe.decode.recipe import Recipe
from shardpipe.errors import ShardpipeError, one_of
from shardpipe.schedule.source import ValSource
from shardpipe.selection.samples import Selection
from shardpipe.selection.sources import MixedSelection, Timeline
from shardpipe.stream.base import Stream, with_arguments
from shardpipe.stream.cursor import ValCursor
from shardpipe.stream.guard import refuse_batching
from shardpipe.stream.shards import StreamShards
from shardpipe.stream.topology import TopologyFinder


@with_arguments
class ValStream(Stream):
    """One pass over this rank's stretch of the data, in stored order.

        for batch in Loader(ValStream("val.json", batch_size=32, buckets=512)):
            total += losses(batch["image"])[batch["valid"]].sum()

    Over all ranks, the valid rows hold every sample once, in its nearest bucket. A bucket's last
    batch may be short. All ranks get the same number of batches, since one that runs out gets
    batches with no valid row. `Means` averages over the valid rows of all ranks.

    The batches are those of `TrainStream`, and so are the arguments from `source` to `remote`: see
    `help(TrainStream)`.

    Args:
        resume: By default every loop, and every loaded state, starts a pass at its beginning. With
            True, both go on where the pass stopped. That needs the same batch size and world size.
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
        """The batches in a pass, on each rank."""
        return len(self)

    @property
    def batches_per_step(self) -> int:
        """Always 1."""
        return 1

    def __len__(self) -> int:
        return self._cursor.epoch_length()

    def __iter__(self) -> Iterator[Any]:
        refuse_batching()
        cursor, worker = cast(ValCursor, self._cursor), get_worker_info()
        return self._batches(
            partial(cursor.workers_loop, worker.id) if worker else partial(cursor.loop, None)
        )

    def _plan(self, selections: Mapping[int, Selection | MixedSelection]) -> ValSource:
        return ValSource(selections[0], self.batch_size)

    def _new_cursor(
        self, source: ValSource, shards: StreamShards, recipe: Recipe, ranks: TopologyFinder
    ) -> ValCursor:
        return ValCursor(source, shards, recipe, ranks, bool(self.resume))
