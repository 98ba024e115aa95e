"""Undecoded samples to the batches that `TrainStream` makes."""

import warnings
from bisect import bisect
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass
from itertools import cycle, islice
from typing import Any, Literal

from torch.utils.data import get_worker_info

from shardpipe.errors import ShardpipeError, describe, whole_number
from shardpipe.machine import default_threads
from shardpipe.plan.buckets import Buckets, as_buckets
from shardpipe.plan.draws import derive
from shardpipe.runtime.counters import Counters
from shardpipe.runtime.maker import BatchMaker
from shardpipe.schedule.batch_sizes import BatchSize, per_tier
from shardpipe.schedule.fields import Choices, Fields, masks_in, parse_fields
from shardpipe.schedule.job import BatchResult, Crop, Decode, Job, OnError, Recipe, Row, Sample
from shardpipe.shardlist.queues import Sorted, batched, shuffled
from shardpipe.shardlist.rows import Grouping, Shape, Sorter, name_of
from shardpipe.shardlist.url import DealtURL
from shardpipe.storage.reader import Reader
from shardpipe.stream.guard import is_batched_again
from shardpipe.stream.topology import TopologyFinder


def bucket_batches(
    buckets: int | list[str] | Buckets | Literal["stored"] | None,
    batch_size: BatchSize,
    *,
    shuffle: int = 0,
    seed: int = 0,
    crop: Crop = "center",
    flip: bool = False,
    fields: Fields | None = None,
    decode: bool | Decode = True,
    transform: Callable[[Sample], Sample] | None = None,
    batch_transform: Callable[[Sample], Any] | None = None,
    on_error: OnError = "raise",
    queue_bytes: int = 512 << 20,
) -> Callable[[Iterable[Sample]], Iterator[Any]]:
    """A pipeline stage that sorts undecoded samples into buckets, and yields each as it fills.

    At the end of a finite stream, each bucket's last batch may be short. The arguments that are not
    listed here are those of `TrainStream`. docs/webdataset.md has the details.

    Args:
        shuffle: Samples in each worker's shuffle buffer. 0 keeps their order.
        seed: For the shuffle, random crops and transforms. Each worker draws its own from it.
        queue_bytes: The most that waits in a worker's buckets, beside the fullest. Past it, the
            fullest leaves early, made up with fillers.
    """
    stored = isinstance(buckets, str) and buckets == "stored"
    grouping: Grouping = "stored" if stored else None if buckets is None else as_buckets(buckets)
    return _Stage(
        buckets=grouping,
        batch_sizes=per_tier("batch_size", batch_size, grouping),
        shuffle=whole_number("shuffle, a number of samples,", shuffle or 0, least=0),
        seed=whole_number("seed", seed),
        fields=None if fields is None else parse_fields(fields),
        recipe=Recipe.from_arguments(
            decode=decode,
            crop=crop,
            transform=transform,
            batch_transform=batch_transform,
            on_error=on_error,
            flip=flip,
            masks=masks_in(fields),
        ),
        queue_bytes=whole_number("queue_bytes", queue_bytes, least=0),
        placement=TopologyFinder(None, None),
    )


@dataclass(frozen=True, kw_only=True)
class _Stage:
    buckets: Grouping
    batch_sizes: tuple[int, ...]  # one, or one for each tier
    shuffle: int
    seed: int
    fields: dict[str, Choices] | None
    recipe: Recipe
    queue_bytes: int
    placement: TopologyFinder

    def __call__(self, samples: Iterable[Sample]) -> Iterator[Any]:
        if is_batched_again():  # no error: a later stage may take our batches apart
            warnings.warn(
                "bucket_batches yields whole batches, and this DataLoader batches them again. "
                "Write DataLoader(pipeline, batch_size=None).",
                stacklevel=1,
            )
        counters = Counters()
        rows = self._rows(samples, counters)
        if self.shuffle:
            rows = shuffled(rows, self.shuffle)
        batches = batched(rows, self._batch_size, self.queue_bytes)
        yield from self._make((self._job(*batch, n) for n, batch in enumerate(batches)), counters)

    def _rows(self, samples: Iterable[Sample], counters: Counters) -> Iterator[Sorted]:
        sorter = Sorter(self.buckets, self.fields, self.recipe)
        worker = get_worker_info()
        here = derive(self.placement.topology().rank, worker.id if worker else 0)
        for number, sample in enumerate(samples):
            key, url = name_of(sample)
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

    def _batch_size(self, bucket: Shape) -> int:
        if len(self.batch_sizes) == 1 or not isinstance(self.buckets, Buckets):
            return self.batch_sizes[0]
        tiers = self.buckets.tiers
        return self.batch_sizes[sorted(set(tiers)).index(tiers[self.buckets.sizes.index(bucket)])]

    def _job(self, bucket: Shape, rows: list[Row], fillers: int, number: int) -> Job:
        return Job(
            rows=list(islice(cycle(rows), len(rows) + fillers)),
            valid=[True] * len(rows) + [False] * fillers,
            target=(bucket[0], bucket[1]) if isinstance(self.buckets, Buckets) else None,
            number=number,
        )

    def _make(self, jobs: Iterator[Job], counters: Counters) -> Iterator[Any]:
        """One job is decoded on threads while the samples of the next are read."""
        worker = get_worker_info()
        threads = default_threads(worker.num_workers if worker else 1)
        with closing(BatchMaker(self.recipe, Reader(None), threads)) as maker:
            previous = None
            for job in jobs:
                started = job, maker.start(job)
                if previous:
                    yield from self._finish(maker, *previous, counters)
                previous = started
            if previous:
                yield from self._finish(maker, *previous, counters)

    def _finish(
        self, maker: BatchMaker, job: Job, finish: Callable[[], BatchResult], counters: Counters
    ) -> Iterator[Any]:
        """The job's batch, unless none of its rows is sound. Those are the only spares at hand."""
        made = finish()
        failures = [line for row, line in made.failures.items() if job.valid[row]]
        counters.add_failures(failures, self.recipe.skip)
        sound = [row for row in range(len(job.rows)) if row not in made.failures]
        while made.failures and sound:
            spares = {row: sound[bisect(sound, row) % len(sound)] for row in made.failures}
            rows = [job.rows[spare] for spare in spares.values()]
            made = maker.start(job._replace(rows=rows, replaces=list(spares)))()
            sound = sorted(set(sound) - {spares[row] for row in made.failures})
        if made.failures:
            maker.discard(job)
        else:
            counters.add_rejected(job, made.rejected)
            yield made.batch
