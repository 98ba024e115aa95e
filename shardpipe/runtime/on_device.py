"""Keeps one batch on its way to the device while the consumer works on the one before."""

from collections import deque
from functools import partial
from typing import Any

from shardpipe.decode.cached import Gone
from shardpipe.decode.draft import BatchResult
from shardpipe.runtime.bulk import WorkersOrThreads
from shardpipe.runtime.maker import BatchMaker, Finish
from shardpipe.runtime.transfer import Transfer
from shardpipe.schedule.job import Job
from shardpipe.waiting import Task, Threads, WaitReason, wait_for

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
