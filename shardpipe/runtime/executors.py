"""Who makes a pipeline's batches, and where they go: threads or workers, then perhaps a GPU.

Batches that are mostly large members left as bytes, such as videos.

There is nothing for a worker to do to those, and each trip between processes is one more copy.
"""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch.utils.data import get_worker_info

from shardpipe.codecs.table import BYTES
from shardpipe.decode.draft import BatchResult, Draft
from shardpipe.decode.recipe import Recipe
from shardpipe.job import Job
from shardpipe.machine import default_threads
from shardpipe.pixelcache.rows import Gone, PixelCache
from shardpipe.runtime.maker import BatchMaker, Finish
from shardpipe.runtime.transfer import Step, Transfer, pinners, transfer_to, unchanged, with_index
from shardpipe.runtime.workers.pool import Workers
from shardpipe.storage.reader import Reader
from shardpipe.storage.shard import Extents
from shardpipe.waiting import Task, Threads, WaitReason, wait_for

MIN_ROW_BYTES = 4 << 20  # on average; copying these takes as long as decoding a picture
MIN_SHARE = 0.9  # of a job's bytes


def is_bulk(job: Job, recipe: Recipe) -> bool:
    """Whether nearly all of a job is large members that reach the trainer as they are stored."""
    rows = job.rows
    if recipe.transform or recipe.batch_transform:
        return False
    if (total := rows.stored_bytes()) < MIN_ROW_BYTES * len(rows):
        return False
    bare = sum(
        size
        for name, (extensions, contents) in rows.columns.items()
        if isinstance(contents, Extents)
        for extension, size in zip(extensions, contents.sizes, strict=True)
        if extension and (not recipe.decode or recipe.codec(name, extension) is BYTES)
    )
    return bare >= MIN_SHARE * total


class WorkersOrThreads:
    """An executor that gives jobs to `workers`, but bulk ones to threads of this process."""

    def __init__(
        self, workers: Workers, threads: BatchMaker, recipe: Recipe, arrive: Callable[[Any], Any]
    ) -> None:
        self.workers, self._threads, self._recipe, self._arrive = workers, threads, recipe, arrive

    def start(self, job: Job, draft: Any = None) -> Finish:
        """Spares go to whoever holds their draft."""
        if not (isinstance(draft, Draft) if draft else is_bulk(job, self._recipe)):
            return self.workers.start(job, draft)
        finish = self._threads.start(job, draft)

        def arrived() -> BatchResult:
            result = finish()
            return result._replace(batch=self._arrive(result.batch))

        return arrived

    def rest(self) -> None:
        self.workers.rest()
        self._threads.rest()

    def close(self) -> None:
        self.workers.close()
        self._threads.close()


_COPY = WaitReason("its copy to the device", "Check that the GPU is not stuck.")


class _Upload:
    """A job, and its batch once that has been sent off."""

    def __init__(self, job: Job, finish: Finish) -> None:
        self.job, self.finish = job, finish
        self.task: Task[BatchResult] | None = None


class OnDevice:
    """An executor that hands over another's batches on a device."""

    def __init__(self, executor: BatchMaker | WorkersOrThreads, transfer: Transfer) -> None:
        self._executor, self._transfer = executor, transfer
        self._thread = Threads(1, "shardpipe-copy", _COPY)
        self._coming: deque[_Upload] = deque()

    def start(self, job: Job, draft: Any = None) -> Finish:
        upload = _Upload(job, self._executor.start(job, draft))
        if not draft:
            self._coming.append(upload)
        return partial(self._finish, upload)

    def rest(self) -> None:
        self._coming.clear()
        self._executor.rest()

    def close(self) -> None:
        self._executor.close()
        self._thread.close()
        self._coming.clear()

    def _finish(self, upload: _Upload) -> BatchResult:
        if upload in self._coming:  # spares are not
            self._coming.remove(upload)
        if not _is_complete(result := self._begin(upload).result()):
            return result
        if self._coming:
            self._begin(self._coming[0])
        return result._replace(batch=self._transfer.receive(result.batch))

    def _begin(self, upload: _Upload) -> Task[BatchResult]:
        """Finishing may run transforms, so it stays on this thread. An error waits for its turn."""
        if upload.task is None:
            try:
                wait_for(lambda _: True, _COPY, upload.job.rows.keys)  # a warning names these keys
                upload.task = self._thread.submit(_send, self._transfer, upload.finish())
            except Exception as error:
                upload.task = Task(_COPY)
                upload.task.set_exception(error)
            del upload.finish  # which holds the batch's memory on the CPU
        return upload.task


def _send(transfer: Transfer, result: BatchResult) -> BatchResult:
    return result._replace(batch=transfer.send(result.batch)) if _is_complete(result) else result


def _is_complete(result: BatchResult) -> bool:
    return not (result.failures or isinstance(result.batch, Gone))


Executor = BatchMaker | WorkersOrThreads | OnDevice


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


def new_executor(
    recipe: Recipe, settings: RunSettings, reader: Reader, pixels: PixelCache | None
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
    settings: RunSettings,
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
