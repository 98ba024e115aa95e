"""Undecoded samples to the batches that `TrainStream` makes."""

import math
from bisect import bisect
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from contextlib import closing
from dataclasses import dataclass
from itertools import chain, cycle, islice
from typing import Any, cast

from torch.utils.data import get_worker_info

from shardpipe.codecs.base import Shape
from shardpipe.crops import CropArgument
from shardpipe.crops.mosaic import Mosaic, groups_within
from shardpipe.decode.recipe import Decode, OnError, Recipe
from shardpipe.errors import ShardpipeError, describe, warn, whole_number
from shardpipe.fields import Fields, ParsedFields, parse_fields
from shardpipe.job import Job, Row, Rows, Sample
from shardpipe.plan.draws import derive
from shardpipe.runtime.executors import RunSettings
from shardpipe.runtime.jobs import Counters, Jobs
from shardpipe.schedule.batch_sizes import BatchSize, per_tier, size_for_shape
from shardpipe.selection.grouping import Bucket, BucketsArgument, Grouping
from shardpipe.selection.layout import lay_out
from shardpipe.shardlist.reading import DealtURL
from shardpipe.shardlist.rows import Sorter, key_and_url
from shardpipe.stream.guard import is_batched_again
from shardpipe.stream.parts import PipelineOpener, StreamParts
from shardpipe.stream.topology import TopologyFinder

BUFFER, BUFFER_BYTES = 1000, 512 << 20  # the most samples and bytes that are shuffled by default
ROW_BYTES = 1024  # about what Python spends on a row, apart from its members

SortedRow = tuple[Bucket, Row]


def bucket_batches(
    buckets: BucketsArgument,
    batch_size: BatchSize,
    *,
    shuffle: int | None = None,
    seed: int = 0,
    crop: CropArgument = "center",
    flip: bool = False,
    fields: Fields | None = None,
    decode: bool | Decode = True,
    transform: Callable[[Sample], Sample] | None = None,
    batch_transform: Callable[[Sample], Any] | None = None,
    on_error: OnError = "raise",
    queue_bytes: int = 512 << 20,
) -> Callable[[Iterable[Sample]], Iterator[Any]]:
    """Return a webdataset stage that batches undecoded samples by aspect ratio.

    It replaces the sample shuffle, decoding, resizing and batching. Each image's own size decides
    its bucket, and a bucket is yielded when it is full, so a shard may hold any mix of ratios.

    ```python
    data = wds.DataPipeline(ShardList(urls), read_shards(), bucket_batches(512, batch_size=32))
    loader = DataLoader(data, batch_size=None, num_workers=2)  # endless
    ```

    The batches are like those of `TrainStream`, which describes the shared arguments in full. When
    a finite source ends, each bucket yields a last batch, which may be short.

    Args:
        buckets: Which samples share a batch, and the sizes that images are fitted to. `Buckets.by`
            takes an array field here, but no column, since columns are in the index.
        batch_size: The number of samples in a batch, or a dict of such numbers by resolution.
        shuffle: The number of samples in each worker's shuffle buffer, which fills before the first
            batch. 0 keeps their order. The default is 1,000, within 512 MiB, but 0 after
            `ShardList(infinite=False)` and for a list of samples.
        seed: The seed for the shuffle, crops and transforms. Each rank and worker derives its own,
            and after a `ShardList` so does each epoch.
        crop: How an image is made to fit its bucket.
        flip: Whether to mirror a random half of the samples.
        fields: Which members to read and how to name them. By default, all members are read.
        decode: False gives each member as bytes. A `Decode` holds further settings.
        transform: A function that takes a decoded sample's dict and returns one.
        batch_transform: A function that takes the batch and returns anything.
        on_error: "raise" stops at a bad sample. "skip" or a `Skip` logs it and continues.
        queue_bytes: The most bytes that may wait in a worker's buckets, not counting the fullest.
            Past that, the fullest is yielded early with a warning, completed with padding rows.

    **Without an index.** No sample moves to another bucket. A sample that lacks a required field is
    not left out beforehand, but is an error for `on_error`. Samples that break a limit of the
    `Buckets`, such as videos that are too short, are left out and counted in the log, and 100,000
    of them in a row are an error. Videos start at a random time, as in training.

    **Skipping.** A sample that lacks a field or has an unreadable image header is dropped, and one
    that fails later becomes a padding row. The run stops when more than 10% of a worker's samples,
    and more than 100, have failed. `Skip(limit=...)` sets another share.

    **Memory.** A worker holds the shuffle buffer, `queue_bytes` and the fullest bucket, all still
    encoded, and two batches in progress.
    """
    parts = StreamParts(
        buckets=buckets,
        crop=crop,
        flip=flip,
        fields=fields,
        decode=decode,
        transform=transform,
        batch_transform=batch_transform,
        on_error=on_error,
    )
    if (grouping := parts.grouping).budget:
        raise ShardpipeError(
            "Packs are planned from an index, and bucket_batches has none. Give the tars to "
            "TrainStream, or group by length with Buckets.by(name, edges)."
        )
    if isinstance(crop, Mosaic) and crop.until is not None:
        raise ShardpipeError(
            "bucket_batches counts no epochs, so it cannot take Mosaic(until=). For the last "
            "epochs, make a pipeline with Mosaic(share=0), or use TrainStream."
        )
    if fields is not None:
        _check_measured(grouping, parse_fields(fields))
    if shuffle is not None:
        shuffle = whole_number("shuffle, a number of samples,", shuffle or 0, least=0)
    return _BatchingStage(
        grouping=grouping,
        batch_sizes=per_tier("batch_size", batch_size, grouping),
        by_shape=batch_size if callable(batch_size) else None,
        shuffle=shuffle,
        seed=whole_number("seed", seed),
        fields=fields,
        recipe=parts.recipe,
        queue_bytes=whole_number("queue_bytes", queue_bytes, least=0),
        ranks=TopologyFinder(None, None),
    )


@dataclass(frozen=True, kw_only=True)
class _BatchingStage:
    """What `bucket_batches` returns."""

    grouping: Grouping
    batch_sizes: tuple[int, ...]  # one, or one for each tier
    by_shape: Callable[[Shape], int] | None  # in their place
    shuffle: int | None
    seed: int
    fields: Fields | None
    recipe: Recipe
    queue_bytes: int
    ranks: TopologyFinder

    def __call__(self, samples: Iterable[Sample]) -> Iterator[Any]:
        if is_batched_again():
            raise ShardpipeError(
                "bucket_batches yields whole batches, and this DataLoader would batch them again. "
                "Write DataLoader(pipeline, batch_size=None)."
            )
        counters = Counters()
        rest = iter(samples)
        first = list(islice(rest, 1))
        rows = self._rows(chain(first, rest), counters)
        if self.shuffle:
            rows = _shuffle(rows, self.shuffle, math.inf)
        elif self.shuffle is None and not isinstance(samples, Sized) and _may_be_endless(first):
            rows = _shuffle(rows, BUFFER, BUFFER_BYTES)
        batches = _fill_buckets(rows, self._batch_size, self.queue_bytes)
        jobs = _QueuedJobs(batches, counters, isinstance(self.recipe.crop, Mosaic))
        with closing(PipelineOpener().open(self.recipe, RunSettings())) as pipeline:
            pipeline.start(jobs)
            yield from pipeline

    def _rows(self, samples: Iterable[Sample], counters: Counters) -> Iterator[SortedRow]:
        sorter = Sorter(self.grouping, self.fields, bool(self.recipe.decode), self.recipe.flip)
        worker = get_worker_info()
        here = derive(self.ranks.topology().rank, worker.id if worker else 0)
        for number, sample in enumerate(samples):
            key, url = key_and_url(sample)
            # A ShardList has said who reads, and in which pass. Ranks that it gave one `rank`,
            # as those of a tensor-parallel group, must go on to get the same batches.
            dealt = sample.get("__url__")
            visit = dealt.visit if isinstance(dealt, DealtURL) else here
            counters.rows += 1
            try:
                row = sorter.sort(sample, derive("row", self.seed, visit, number, key))
            except ValueError as error:
                failure = describe(url, key, f"{str(error).rstrip('.')}.")
                if not self.recipe.skip:
                    way_out = 'Pass on_error="skip" to go on without it.'
                    raise ShardpipeError(f"{failure} {way_out}") from None
                counters.add_failures([failure], self.recipe.skip)
                continue
            if row:
                yield row

    def _batch_size(self, bucket: Bucket) -> int:
        if self.by_shape:
            shape = cast(Shape, bucket.name)[:-2]  # the sorter has padded it with two zeros
            return size_for_shape("batch_size", self.by_shape, shape)
        return self.batch_sizes[bucket.tier if len(self.batch_sizes) > 1 else 0]


class _QueuedJobs(Jobs):
    """A job for each bucket as it fills. With no index, a job's own rows are its only spares."""

    def __init__(
        self, batches: Iterable[tuple[Bucket, list[Row], int]], counters: Counters, is_mosaic: bool
    ) -> None:
        super().__init__(counters)
        self._batches, self._is_mosaic = batches, is_mosaic

    def __iter__(self) -> Iterator[Job]:
        for bucket, rows, fillers in self._batches:
            filled = Rows.in_memory(list(islice(cycle(rows), len(rows) + fillers)))
            valid = [True] * len(rows) + [False] * fillers
            job = Job(filled, valid, bucket.target, rows[0].seed, (), bucket.frames, bucket.edge)
            yield job._replace(groups=groups_within(len(valid))) if self._is_mosaic else job

    def spares(self, job: Job, rows: list[int]) -> Mapping[int, Iterator[int]]:
        """For each row, the sound ones that follow it."""
        sound = sorted(set(range(len(job.rows))) - set(rows))
        starts = {row: bisect(sound, row) for row in rows}
        return {row: iter(sound[start:] + sound[:start]) for row, start in starts.items()}

    def spare_job(self, job: Job, spares: Mapping[int, int]) -> Job:
        rows = Rows.in_memory([job.rows[spare] for spare in spares.values()])
        return job._replace(rows=rows, valid=[False] * len(rows), replaces=list(spares), groups=())

    def give_up(self, failure: str) -> None:
        """Ranks need not stay in step here, so a batch with no sound row is left out."""


def _shuffle(rows: Iterable[SortedRow], size: int, most_bytes: float) -> Iterator[SortedRow]:
    """A buffer of up to `size` rows and `most_bytes`. Once it is full, rows leave at random."""
    buffer: list[SortedRow] = []
    held = 0

    def pick() -> SortedRow:
        i = derive("shuffle", buffer[-1][1].seed, len(buffer)) % len(buffer)
        buffer[i], buffer[-1] = buffer[-1], buffer[i]
        return buffer.pop()

    for row in rows:
        buffer.append(row)
        held += _bytes_of(row[1])
        while len(buffer) >= size or held > most_bytes:
            held -= _bytes_of((leaving := pick())[1])
            yield leaving
    while buffer:
        yield pick()


def _fill_buckets(
    rows: Iterable[SortedRow], batch_size: Callable[[Bucket], int], most_bytes: int
) -> Iterator[tuple[Bucket, list[Row], int]]:
    """A bucket, its rows, and the number of padding rows that the batch needs.

    At most `most_bytes` wait beside the longest queue. Past that, the longest leaves early.
    """
    queues: dict[Bucket, list[Row]] = {}
    held: Counter[Bucket] = Counter()
    total, warned = 0, False
    for bucket, row in rows:
        size = _bytes_of(row)
        queues.setdefault(bucket, []).append(row)
        held[bucket] += size
        total += size
        if len(queues[bucket]) == batch_size(bucket):
            total -= held.pop(bucket)
            yield bucket, queues.pop(bucket), 0
        while total > most_bytes:
            longest = max(queues, key=lambda other: len(queues[other]))
            if total - held[longest] <= most_bytes:
                break
            if not warned:
                warned = True
                warn(
                    f"{len(queues)} buckets hold more than queue_bytes={most_bytes:,}, so batches "
                    "leave early and are made up with padding rows: the first has "
                    f"{len(queues[longest])} valid rows of {batch_size(longest)}. Raise "
                    "queue_bytes, or use fewer buckets."
                )
            total -= held.pop(longest)
            early = queues.pop(longest)
            yield longest, early, batch_size(longest) - len(early)
    while queues:
        bucket = next(iter(queues))
        yield bucket, queues.pop(bucket), 0


def _bytes_of(row: Row) -> int:
    members = (member[1] for member in row.members.values() if member)
    return ROW_BYTES + sum(len(data) for data in members if isinstance(data, bytes))


def _check_measured(grouping: Grouping, fields: ParsedFields) -> None:
    extensions = {extension for field in fields.values() for extension in field.choices}
    layout = lay_out(fields, extensions, True)
    if grouping.measured and not grouping.sorted_by(layout, True):
        raise ShardpipeError(
            f'Buckets.by("{grouping.measured}") names no field of npy, npz or safetensors. '
            "bucket_batches has no index, and so no columns: for those, use TrainStream."
        )


def _may_be_endless(samples: list[Sample]) -> bool:
    """Only a `ShardList` says that it gives one pass. Any other source is taken for training."""
    urls = (sample.get("__url__") for sample in samples if isinstance(sample, Mapping))
    return all(url.endless for url in urls if isinstance(url, DealtURL))
