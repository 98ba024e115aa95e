"""webdataset as its docs have it for training: resampled shards, batched in the workers."""

from collections.abc import Iterable, Iterator
from functools import partial

import webdataset as wds
from torch.utils.data import DataLoader

from tools.benchmark.comparison.fitting import Sample, fit_with_pillow, queued
from tools.benchmark.comparison.job import Batch, Job
from tools.benchmark.contenders import Batches
from tools.benchmark.contenders.batching import Fit, make_batch


def with_pillow(job: Job, workers: int) -> Batches:
    return _batches(job, workers, fit_with_pillow)


def with_pillow_draft(job: Job, workers: int) -> Batches:
    return _batches(job, workers, partial(fit_with_pillow, draft=True))


def with_torchvision(job: Job, workers: int) -> Batches:
    from tools.benchmark.contenders.torchvision import fit_with_torchvision

    return _batches(job, workers, fit_with_torchvision)


def _batches(job: Job, workers: int, fit: Fit) -> Batches:
    dataset = wds.WebDataset(job.data.shards, resampled=True, shardshuffle=False)
    dataset = dataset.shuffle(job.shuffle_buffer).compose(partial(_batched, job=job, fit=fit))
    # The default would walk every batch, looking for arrays to turn into tensors.
    yield from DataLoader(dataset, batch_size=None, num_workers=workers, collate_fn=dict)


def _batched(samples: Iterable[Sample], job: Job, fit: Fit) -> Iterator[Batch]:
    for bucket, group in queued(samples, job):
        yield make_batch(job, bucket, group, fit)
