"""The endless, shuffled stream."""

import os
import sys
from collections.abc import Iterator, Mapping
from dataclasses import KW_ONLY
from functools import partial
from typing import Any, Literal, cast

from torch.utils.data import get_worker_info

from shardpipe.crops import crop_of
from shardpipe.decode.recipe import Recipe
from shardpipe.errors import one_of, whole_number
from shardpipe.readahead.shards import StreamShards
from shardpipe.schedule.batch_sizes import BatchSize
from shardpipe.schedule.mosaic import schedule_for
from shardpipe.schedule.source import TrainSource
from shardpipe.selection.samples import BaseSelection
from shardpipe.selection.sources import format_arg
from shardpipe.stream.base import Stream, with_arguments
from shardpipe.stream.cursor import TrainCursor
from shardpipe.stream.guard import RepeatingErrors, refuse_batching
from shardpipe.stream.topology import TopologyFinder


@with_arguments
class TrainStream(Stream):
    """An endless, shuffled stream of one rank's training batches.

    Run it with a `Loader`:

    ```python
    loader = Loader(TrainStream("train.json", batch_size=32, buckets=512))
    for batch in loader:  # one epoch
        loss = (losses(batch["image"], batch["txt"]) * batch["valid"]).mean()
    ```

    Over all ranks, the valid rows of an epoch hold every sample once, and all ranks take the same
    number of steps. Each epoch has an order of its own, with no call to `set_epoch`. That order
    depends only on the data, the buckets, `seed`, `shuffle` and the global batch size.

    Args:
        source: A manifest from `shardpipe index`, a `Dataset`, a `Mix`, a `Timeline`, or the tars
            themselves: paths, URLs, a folder, a glob or a pattern such as "train-{000..127}.tar".
            Tars are indexed into the cache once on each machine, and again when they change.
        batch_size: The number of samples in one rank's batch. It may also be a dict of such numbers
            by resolution, by resolution and frames, or by edge, as in `{256: 64, 512: 16}`. With
            `Buckets.by(name)` and no edges, it may be a function from that field's shape, a tuple,
            to a number. So may `global_batch_size`.
        buckets: Which samples share a batch, and the sizes that images are fitted to. A resolution
            such as 512, a list of resolutions or of "WIDTHxHEIGHT" sizes, or a `Buckets` fits each
            image to the size that is nearest in aspect ratio. "stored" groups samples by the stored
            shape of the image, or else of the first array, and resizes nothing. None neither groups
            nor resizes, so a batch's images must agree in size after `transform`. `Packs` joins
            samples of any size under a token budget, and both batch sizes then count packs.
        crop: How an image is made to fit its bucket. "center" and "random" scale it to cover the
            bucket, and cut off what is left over. There are also `RandomResizedCrop`, `CenterCrop`
            and `Letterbox`.
        flip: Whether to mirror a random half of the samples.
        fields: Which members to read and how to name them, as in `{"image": "jpg;png", "caption":
            "txt"}`. A value may also be a `Field`, `Picture`, `Mask`, `Boxes` or `Video`. By
            default, all members are read.
        decode: False gives each member as bytes. A `Decode` holds further settings.
        transform: A function that takes a decoded sample's dict and returns one. It may set "valid"
            to False to reject the sample. The global random generators of Python, NumPy and torch
            are seeded each time that a sample is used, and restored afterwards.
        batch_transform: A function that takes the batch and returns anything. The two transforms
            are the only arguments that can be assigned later.
        on_error: "raise" stops at a sample that cannot be read, decoded or transformed. "skip" or a
            `Skip` logs it, and puts a padding row in its place.
        rank: This process's data-parallel rank. By default it is detected, as described below.
        world_size: The number of data-parallel ranks. Pass it together with `rank`.
        group: The data-parallel process group, or that dimension of a device mesh, in place of
            `rank` and `world_size`. `batch_size` is then that of one replica of the model.
        cache_dir: A folder for a disk cache of remote shards. Compressed shards are unpacked there
            too, `Decode(cache=True)` keeps its images there, and a large dataset its plans.
        cache_size: The most bytes that the disk cache may take.
        remote: A `Remote`, with settings for shards in an object store or on a web server.
        seed: The seed of the order, the crops and the transforms. It must be the same on all ranks.
        shuffle: "blocks" shuffles blocks of neighbouring samples, which keeps reads long. "full"
            shuffles single samples, at the cost of one read and about 50 bytes of memory for each.
        sync_buckets: Whether all ranks' batches have the same shape at each step. False lets each
            batch have a bucket of its own.
        global_batch_size: The number of samples in a step, over all ranks. The default is
            `batch_size` x ranks. For gradient accumulation, pass a multiple of that: a step then
            has `batches_per_step` batches on each rank, all from one bucket.

    Raises:
        ShardpipeError: If an argument is wrong, or the data cannot be used.

    **Batches.** A batch is a dict with `image`, `valid`, `__key__` and the other members under
    their extensions. The manual's page "Batch keys" lists them all, and says which samples are
    left out.

    **Padding rows.** Training batches are always full, so an epoch's last step is completed with
    rows whose `valid` is False. They repeat other samples of the same or a neighbouring bucket. A
    rank's last batch may have no valid row. So multiply the losses by `valid`, since the mean of an
    empty selection is NaN. A padding row that fails to decode is always replaced.

    **Buckets.** Some images move to a neighbouring bucket, so that each bucket holds whole global
    batches. This crops a small dataset more when batches are large. The stream warns if over 1% of
    the images lose more than a quarter of their area that way. With `Letterbox` it warns of as much
    padding, and with `RandomResizedCrop` of neither.

    **Ranks.** A stream looks up its rank when it is used, so you can make it before the process
    group. It takes the first of these that is present:

    1. The arguments `rank` and `world_size`, or `group`.
    2. The data-parallel rank of a Lightning or transformers trainer, with shardpipe's adapter.
    3. `torch.distributed`, less any tensor or context parallelism of an `Accelerator`.
    4. `RANK` and `WORLD_SIZE`, as `torchrun` sets them.
    5. The variables of `mpirun` (Open MPI, MVAPICH, MPICH or Intel MPI).
    6. The variables of `srun`.

    Otherwise it is rank 0 of 1, as in a script that a Slurm batch job or the shell of `srun --pty
    bash` runs directly. Under torch-xla with no process group, you must pass `rank` and
    `world_size`. With a process group, ranks that differ in seed, data, buckets or batch size get
    an error at their second batch. `global_batch_size` is checked when the stream is made, against
    the ranks that are known then.

    **In a DataLoader.** A stream is an `IterableDataset` of whole batches, so it also works in
    `DataLoader(stream, batch_size=None)`. Those workers cannot report their position, so
    `state_dict()` and a second iterator then raise an error. If you need either, use a `Loader` or
    torchdata's `StatefulDataLoader`.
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
        """The number of global batches in the present epoch."""
        return self._cursor.epoch_length() // self.batches_per_step

    @property
    def batches_per_step(self) -> int:
        """The number of this rank's batches in a global batch: over 1 for gradient accumulation."""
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

    def _plan(self, selections: Mapping[int, BaseSelection]) -> TrainSource:
        return TrainSource(
            selections[0],
            self.batch_size,
            later=selections,
            seed=self.seed,
            shuffle=self.shuffle,
            sync_buckets=self.sync_buckets,
            global_batch_size=self.global_batch_size,
            new_schedule=schedule_for(crop_of(self.crop)),
        )

    def _new_cursor(
        self, source: TrainSource, shards: StreamShards, recipe: Recipe, ranks: TopologyFinder
    ) -> TrainCursor:
        code = (
            format_arg(self.source) if isinstance(self.source, str | os.PathLike) else "new_source"
        )
        return TrainCursor(source, shards, recipe, ranks, code)
