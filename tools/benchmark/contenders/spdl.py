# mypy: disable-error-code="import-not-found, import-untyped"
"""SPDL: its own tar parser as the source, and threads that run torchvision."""

import random
from collections.abc import Iterator

import torch
from spdl.io import iter_tarfile
from spdl.pipeline import PipelineBuilder
from webdataset.filters import shuffle

from tools.benchmark.comparison.fitting import Sample, queued
from tools.benchmark.comparison.job import Job
from tools.benchmark.contenders import Batches
from tools.benchmark.contenders.batching import make_batch
from tools.benchmark.contenders.torchvision import fit_with_torchvision


def with_torchvision(job: Job, threads: int) -> Batches:
    torch.set_num_threads(1)  # the pipeline's threads already fill the cores
    # A task for each batch, not each sample, keeps the event loop's share of the time small.
    pipeline = (
        PipelineBuilder()
        .add_source(queued(shuffle(job.shuffle_buffer)(_samples(job)), job))
        .pipe(
            lambda queue: make_batch(job, queue[0], queue[1], fit_with_torchvision),
            concurrency=threads,
        )
        .add_sink(2)
        .build(num_threads=threads, max_failures=0)
    )
    with pipeline.auto_stop():
        yield from pipeline


def _samples(job: Job) -> Iterator[Sample]:
    shards = job.data.shards
    while True:
        for shard in random.sample(shards, len(shards)):
            with open(shard, "rb") as file:
                members = iter_tarfile(file)
                for (name, data), (_, text) in zip(members, members, strict=True):
                    yield {name[-3:]: data, "txt": text}
