"""A pipeline whose JPEGs are decoded on a device, on the thread that copies its batches there."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext
from dataclasses import replace
from functools import cache, partial
from typing import Any

import torch
from torch.utils.data import get_worker_info

from shardpipe.decode.draft import BatchResult
from shardpipe.decode.recipe import Recipe
from shardpipe.decode.transforms import borrowed_generators, transform_batch
from shardpipe.errors import ShardpipeError
from shardpipe.gpu.codec import DeferringRecipe
from shardpipe.gpu.decoder import BatchDecoder
from shardpipe.gpu.orders import Orders, write_orders
from shardpipe.job import Job
from shardpipe.plan.draws import derive
from shardpipe.runtime.executors import NewMaker, RunSettings, new_executor, parse_device
from shardpipe.runtime.maker import Executor, Finish
from shardpipe.runtime.pipeline import Pipeline
from shardpipe.runtime.transfer import CudaTransfer, OnDevice, Transfer, with_index
from shardpipe.stopwatch import Stage
from shardpipe.storage.reader import Reader


class DevicePipeline(Pipeline):
    """The pipeline of a recipe with `Decode(device=)`."""

    def __init__(
        self, recipe: Recipe, settings: RunSettings, reader: Reader, name: str, new_maker: NewMaker
    ) -> None:
        if get_worker_info() and name != "cpu":
            raise ShardpipeError(
                f'Decode(device="{name}") cannot run in the workers of a DataLoader, which must '
                "not start CUDA. Use shardpipe's Loader, or give the DataLoader num_workers=0."
            )
        self._device = device = with_index(parse_device(name))
        if settings.device and with_index(settings.device) != device:
            raise ShardpipeError(
                f'Batches arrive on "{device}", where the stream decodes, and the Loader has '
                f'device="{settings.device}". Give both the same, or the Loader none.'
            )
        super().__init__(recipe, replace(settings, device=device), reader, new_maker)

    def _new_executor(self, new_maker: NewMaker) -> Executor:
        """The workers come first, so that they are not forked beside the decoder's threads."""
        recipe = DeferringRecipe.like(self.recipe, batch_transform=write_orders)
        settings = replace(self._settings, device=None, pin_memory=False)
        executor = new_executor(recipe, settings, self.reader, new_maker)
        try:
            transfer = decoding_transfer(self._device)
        except BaseException:
            with closing(executor):
                raise
        return _Transforming(OnDevice(executor, transfer), transfer, self.recipe)


def decoding_transfer(device: torch.device) -> "CpuDecoding | CudaDecoding":
    return CudaDecoding(device) if device.type == "cuda" else CpuDecoding(device)


class CpuDecoding(Transfer):
    """The same work as on a GPU, with nothing to copy and no stream."""

    counts_as = Stage.LOADING

    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        self.decoder = BatchDecoder(device)

    def send(self, batch: Orders) -> Any:
        return self.decoder.complete(batch)[0]

    def on_stream(self) -> AbstractContextManager[object]:
        return nullcontext()


class CudaDecoding(CudaTransfer):
    """Copies a batch on a side stream, and then decodes its JPEGs there."""

    counts_as = Stage.LOADING

    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        self._stream = _decoding_stream(device)
        self.decoder = BatchDecoder(device)

    def send(self, batch: Orders) -> Any:
        sent = super().send(batch)
        with self.on_stream():
            complete, made = self.decoder.complete(sent.batch)
        arrived = self._stream.record_event()
        return sent._replace(batch=complete, tensors=sent.tensors + made, arrived=arrived)

    def on_stream(self) -> AbstractContextManager[object]:
        return torch.cuda.stream(self._stream)


@cache
def _decoding_stream(device: torch.device) -> torch.cuda.Stream:
    """One for all loaders, since torch keeps freed memory apart for each stream.

    It has priority, or its small kernels would wait behind the model's.
    """
    return torch.cuda.Stream(device, priority=-1)


class _Transforming:
    """An executor that applies the `batch_transform` to another's batches, on their device."""

    def __init__(
        self, executor: Executor, transfer: CpuDecoding | CudaDecoding, recipe: Recipe
    ) -> None:
        self._executor, self._transfer, self._recipe = executor, transfer, recipe
        self._due: list[Job] = []  # the one job whose batch may be waiting for spares

    def start(self, job: Job, draft: Any = None) -> Finish:
        finish = self._executor.start(job, draft)
        return partial(self._finish, self._due.pop() if draft else job, finish)

    def rest(self) -> None:
        self._executor.rest()
        with self._transfer.on_stream():
            self._transfer.decoder.release()

    def close(self) -> None:
        self._executor.close()
        with self._transfer.on_stream():
            self._transfer.decoder.close()

    def _finish(self, job: Job, finish: Finish) -> BatchResult:
        result, transform = finish(), self._recipe.batch_transform
        self._due = [job] if result.failures else []
        if result.failures or not transform:
            return result
        with borrowed_generators(), _seed_gpu(self._transfer.device, derive("batch", job.seed)):
            batch = transform_batch(transform, job, result.batch, self._recipe)
        return result._replace(batch=batch)


@contextmanager
def _seed_gpu(device: torch.device, seed: int) -> Iterator[None]:
    """What a transform draws there follows from the batch too, and the model's draws are spared."""
    gpus = [device.index] if device.type == "cuda" else []
    with torch.random.fork_rng(gpus, enabled=bool(gpus)):
        for gpu in gpus:
            torch.cuda.default_generators[gpu].manual_seed(seed)
        yield
