"""Chooses who makes a pipeline's batches: threads or workers, then perhaps a copy to a device.

The workers and the devices are imported only by a pipeline that uses them.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch.utils.data import get_worker_info

from shardpipe.codecs.table import BYTES
from shardpipe.decode.draft import Draft
from shardpipe.decode.recipe import Recipe
from shardpipe.errors import ShardpipeError, warn
from shardpipe.job import Job
from shardpipe.machine import default_threads
from shardpipe.runtime.maker import BatchMaker, Executor, Finish
from shardpipe.storage.reader import Reader
from shardpipe.storage.shard import Extents

if TYPE_CHECKING:
    from shardpipe.runtime.workers.snapshot import Snapshot

MIN_ROW_BYTES = 4 << 20  # of a bulk job, on average; copying these takes as long as decoding does
MIN_SHARE = 0.9  # of a bulk job's bytes, that stay as they are stored

NewMaker = Callable[[Recipe, Reader, int], BatchMaker]  # given the number of threads


@dataclass(frozen=True, kw_only=True)
class RunSettings:
    """How a pipeline runs. None of it changes a batch. `Loader` describes each."""

    workers: int = 0
    threads: int | None = None
    prefetch: int = 1
    pin_memory: bool = False
    device: torch.device | None = None
    start_method: str | None = None
    timeout: float | None = None
    memory: int | None = None  # bytes, for the batches in progress in workers
    snapshot: "Snapshot | None" = None  # a forked worker fails if it has changed what is in this

    @property
    def copies_batches(self) -> bool:
        """Whether the device is another than the CPU, where batches are made."""
        return self.device is not None and self.device.type != "cpu"


def new_executor(
    recipe: Recipe, settings: RunSettings, reader: Reader, new_maker: NewMaker
) -> Executor:
    stock_worker = get_worker_info()
    processes = settings.workers or (stock_worker.num_workers if stock_worker else 1)
    make = partial(new_maker, recipe, reader, settings.threads or default_threads(processes))

    def with_workers(own: Executor, arrive: Callable[[Any], Any]) -> Executor:
        """`own` makes batches in this process. A thread applies `arrive` to those of workers."""
        if not settings.workers:
            return own
        from shardpipe.runtime.workers.pool import Workers

        workers = Workers(
            make,
            count=settings.workers,
            prefetch=settings.prefetch,
            start_method=settings.start_method,
            arrive=arrive,
            timeout=settings.timeout,
            snapshot=settings.snapshot,
        )
        return _WorkersOrThreads(workers, own, recipe)

    if settings.device and settings.copies_batches:
        from shardpipe.runtime.transfer import OnDevice, transfer_to

        transfer = transfer_to(settings.device)
        return OnDevice(with_workers(make(), transfer.stage), transfer)
    if settings.pin_memory and torch.cuda.is_available():
        from shardpipe.runtime.transfer import Pinning

        pinning = Pinning(make())
        return with_workers(pinning, pinning.stage)
    if settings.pin_memory:
        warn("pin_memory=True has no effect: there is no CUDA device.")
    return with_workers(make(), lambda batch: batch)


class _WorkersOrThreads:
    """An executor that gives jobs to `workers`, but bulk ones to threads of this process.

    A worker has nothing to do to those, and each trip between processes is one more copy.
    """

    def __init__(self, workers: Executor, threads: Executor, recipe: Recipe) -> None:
        self._workers, self._threads, self._recipe = workers, threads, recipe

    def start(self, job: Job, draft: Any = None) -> Finish:
        """Spares go to whoever holds their draft."""
        stays_here = isinstance(draft, Draft) if draft else is_bulk(job, self._recipe)
        return (self._threads if stays_here else self._workers).start(job, draft)

    def rest(self) -> None:
        self._workers.rest()
        self._threads.rest()

    def close(self) -> None:
        self._workers.close()
        self._threads.close()


def is_bulk(job: Job, recipe: Recipe) -> bool:
    """Whether nearly all of a job is large members that stay bytes, such as videos."""
    rows = job.rows
    if recipe.transform or recipe.batch_transform:
        return False
    if (total := rows.stored_bytes()) < MIN_ROW_BYTES * len(rows):
        return False
    bare = sum(
        size
        for column, (extensions, contents) in rows.columns.items()
        if isinstance(contents, Extents)
        for extension, size in zip(extensions, contents.sizes, strict=True)
        if extension and (not recipe.decode or recipe.codec(column.name, extension) is BYTES)
    )
    return bare >= MIN_SHARE * total


def parse_device(device: str | int | torch.device) -> torch.device:
    """Read a `device` argument. This does not start CUDA, which a later fork would not survive."""
    try:
        parsed = torch.device("cuda", device) if type(device) is int else torch.device(device)
    except (RuntimeError, TypeError):
        raise ShardpipeError(
            f'device must be a name such as "cuda" or "cuda:1", a GPU\'s number or a torch.device, '
            f"not {device!r}."
        ) from None
    if lack := _why_missing(parsed):
        raise ShardpipeError(f'device is "{parsed}", and {lack}, or leave device out.')
    return parsed


def _why_missing(device: torch.device) -> str | None:
    this = f"this torch ({torch.__version__})"
    if device.type != "cuda":
        try:
            torch.empty(0, device=device)
        except (RuntimeError, AssertionError, ImportError):  # each backend fails in its own way
            return f"{this} cannot use such a device here. Name one that this machine has"
    elif (device.index or 0) >= (count := torch.cuda.device_count()):
        if not torch.backends.cuda.is_built():
            return f"{this} is built without CUDA. Install a build that has it"
        return f"{this} sees {count} CUDA device(s). Check the driver and CUDA_VISIBLE_DEVICES"
    return None
