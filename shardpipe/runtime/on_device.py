"""Keeps one batch on its way to the device while the consumer works on the one before."""

from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any

from shardpipe.codecs.picture.gpu import Undecodable
from shardpipe.decode.cached import Gone
from shardpipe.decode.draft import BatchResult
from shardpipe.decode.seeding import borrowed_generators
from shardpipe.decode.transforms import transform_batch
from shardpipe.errors import describe, log
from shardpipe.runtime.bulk import WorkersOrThreads
from shardpipe.runtime.maker import BatchMaker, Finish
from shardpipe.runtime.transfer import Transfer
from shardpipe.schedule.job import Job
from shardpipe.waiting import Task, Threads, WaitReason, wait_for

_COPY = WaitReason("its copy to the device", "Check that the GPU is not stuck.")


class Remake(Exception):
    """The GPU cannot decode a batch. `start` makes it again on the CPU, which finds the fault."""

    def __init__(self, start: Callable[[Job], Finish]) -> None:
        self.start = start


class _Upload:
    """A job, and its batch once that has been sent off."""

    def __init__(self, job: Job, finish: Finish) -> None:
        self.job, self.finish = job, finish
        self.task: Task[BatchResult] | None = None


class OnDevice:
    """An executor that hands over another's batches on a device.

    Args:
        executor: Makes the batches.
        on_cpu: Makes again those whose pictures the GPU refuses to decode.
        batch_transform: One that must wait until the GPU has decoded the pictures.
    """

    def __init__(
        self,
        executor: BatchMaker | WorkersOrThreads,
        transfer: Transfer,
        on_cpu: BatchMaker,
        batch_transform: Callable[[Any], Any] | None,
    ) -> None:
        self._executor, self._transfer, self._on_cpu = executor, transfer, on_cpu
        self._batch_transform = batch_transform
        self._thread = Threads(1, "shardpipe-copy", _COPY)
        self._coming: deque[_Upload] = deque()
        self._oldest: Job
        self._warned = False

    def start(self, job: Job, draft: Any = None) -> Finish:
        upload = _Upload(job, self._executor.start(job, draft))
        if not draft:
            self._coming.append(upload)
        return partial(self._finish, upload)

    def rest(self) -> None:
        self._coming.clear()
        self._executor.rest()
        self._on_cpu.rest()

    def close(self) -> None:
        self._executor.close()
        self._on_cpu.close()
        self._thread.close()
        self._coming.clear()

    def _finish(self, upload: _Upload) -> BatchResult:
        """The upload is of the oldest job, of spares for it, or of its remaking."""
        if upload in self._coming:
            self._coming.remove(upload)
            self._oldest = upload.job
        job = self._oldest
        try:
            result = self._begin(upload).result()
        except Undecodable as error:
            self._warn(job, error)
            raise Remake(self._start_on_cpu) from None
        if not _is_complete(result):
            return result
        if self._coming:
            self._begin(self._coming[0])
        batch = self._transfer.receive(result.batch)
        if self._batch_transform:
            with borrowed_generators():
                batch = transform_batch(self._batch_transform, job, batch)
        return result._replace(batch=batch)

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

    def _start_on_cpu(self, job: Job) -> Finish:
        return partial(self._finish, _Upload(job, self._on_cpu.start(job)))

    def _warn(self, job: Job, error: Undecodable) -> None:
        if not self._warned:
            self._warned = True
            cause = f"the GPU refused the batch that starts here ({error}), so the CPU decodes it."
            log.warning(f"shardpipe: {describe(job.rows.urls[0], job.rows.keys[0], cause)}")


def _send(transfer: Transfer, result: BatchResult) -> BatchResult:
    return result._replace(batch=transfer.send(result.batch)) if _is_complete(result) else result


def _is_complete(result: BatchResult) -> bool:
    return not (result.failures or isinstance(result.batch, Gone))
