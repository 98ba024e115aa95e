"""Who makes a pipeline's batches, and where they go: threads or workers, then perhaps a GPU."""

from dataclasses import dataclass
from functools import partial

import torch
from torch.utils.data import get_worker_info

from shardpipe.decode.cached import PixelCache
from shardpipe.decode.device import with_index
from shardpipe.decode.recipe import Recipe
from shardpipe.machine import default_threads
from shardpipe.runtime.bulk import WorkersOrThreads
from shardpipe.runtime.maker import BatchMaker
from shardpipe.runtime.on_device import OnDevice
from shardpipe.runtime.pinning import Step, pinners, unchanged
from shardpipe.runtime.transfer import transfer_to
from shardpipe.runtime.workers.pool import Workers
from shardpipe.storage.reader import Reader

Executor = BatchMaker | WorkersOrThreads | OnDevice


@dataclass(frozen=True, kw_only=True)
class Settings:
    """How a pipeline runs. None of it changes a batch. `Loader` describes each."""

    workers: int = 0
    threads: int | None = None
    prefetch: int = 1
    pin_memory: bool = False
    device: torch.device | None = None
    start_method: str | None = None
    timeout: float | None = None


def new_executor(
    recipe: Recipe, settings: Settings, reader: Reader, pixels: PixelCache | None
) -> tuple[Executor, Step]:
    """An executor, and what is left to do to each of its batches as that is handed over."""
    if settings.device and settings.device.type != "cpu":
        transfer = transfer_to(with_index(settings.device))
        executor = _executor(recipe, settings, reader, pixels, transfer.stage, unchanged)
        return OnDevice(executor, transfer), unchanged
    pin, pin_on_thread = pinners(settings.pin_memory)
    executor = _executor(recipe, settings, reader, pixels, pin_on_thread, pin)
    return executor, unchanged if settings.workers else pin


def _executor(
    recipe: Recipe,
    settings: Settings,
    reader: Reader,
    pixels: PixelCache | None,
    arrive: Step,
    finish: Step,
) -> BatchMaker | WorkersOrThreads:
    """Given workers, a thread of ours applies `arrive` to their batches.

    The consumer's applies `finish` to those that this process makes itself.
    """
    stock_worker = get_worker_info()
    processes = settings.workers or (stock_worker.num_workers if stock_worker else 1)
    threads = settings.threads or default_threads(processes)
    new_maker = partial(BatchMaker, recipe, reader, threads, pixels)
    if not settings.workers:
        return new_maker()
    workers = Workers(
        new_maker,
        count=settings.workers,
        prefetch=settings.prefetch,
        start_method=settings.start_method,
        arrive=arrive,
        timeout=settings.timeout,
    )
    return WorkersOrThreads(workers, new_maker(), recipe, finish)
