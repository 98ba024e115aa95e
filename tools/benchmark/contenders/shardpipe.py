"""A TrainStream, in its own Loader or in a stock DataLoader."""

from torch.utils.data import DataLoader

import shardpipe as sp
from tools.benchmark.comparison.job import Job
from tools.benchmark.contenders import Batches


def loader(job: Job, workers: int | None) -> Batches:
    stream = _stream(job)
    with sp.Loader(stream) if workers is None else sp.Loader(stream, num_workers=workers) as train:
        while True:
            yield from train


def stock_dataloader(job: Job, workers: int) -> Batches:
    yield from DataLoader(_stream(job), batch_size=None, num_workers=workers)


def to_device(job: Job, device: str, decodes_there: bool) -> Batches:
    decode = sp.Decode(device=device if decodes_there else None)
    with sp.Loader(_stream(job, decode), device=device) as train:
        while True:
            yield from train


def _stream(job: Job, decode: bool | sp.Decode = True) -> sp.TrainStream:
    if job.random_crop:
        return sp.TrainStream(
            job.data.manifest,
            batch_size=job.batch_size,
            buckets=[f"{job.resolution}x{job.resolution}"],
            crop=sp.RandomResizedCrop(),
            flip=True,
            decode=decode,
        )
    return sp.TrainStream(
        job.data.manifest,
        batch_size=job.batch_size,
        buckets=job.resolution,
        decode=job.resolution is not None and decode,
    )
