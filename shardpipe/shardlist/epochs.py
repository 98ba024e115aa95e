"""Counts a DataLoader's iterators from inside its workers, which may last for only one."""

import os
from multiprocessing import RawArray, current_process
from multiprocessing.context import get_spawning_popen
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch.utils.data import get_worker_info

_RANKS = 256  # ranks started by one parent share the memory, so each has a row
# A row: the first unused epoch, the epoch of the newest iterator's workers, and who those are.
_NEXT, _EPOCH, _WORKERS = range(3)


class Epochs:
    """One count for each rank, in memory that its workers share.

    A count for each worker would not do: when a loop takes one batch and drops the iterator, some
    workers have started and some have not, and they would never agree again.
    """

    def __init__(self) -> None:
        self._shared = RawArray("q", _RANKS * 3)
        self._last: int | None = None  # set only in a worker's own copy

    def __getstate__(self) -> dict[str, Any]:
        return {"shared": self._shared if get_spawning_popen() else list(self._shared)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        shared = state["shared"]
        self._shared = RawArray("q", shared) if isinstance(shared, list) else shared
        self._last = None

    def begin(self, rank: int) -> int:
        """The number of the iterator that starts now: the same in each of its workers."""
        row = np.frombuffer(memoryview(self._shared), np.int64).reshape(_RANKS, 3)[rank % _RANKS]
        worker = get_worker_info()
        if worker is None:
            epoch = int(row[_NEXT])
        elif self._last is None:
            epoch = self._last = _join(row, worker.id, worker.num_workers)
        else:
            epoch = self._last = self._last + 1
        row[_NEXT] = max(row[_NEXT], epoch + 1)
        return epoch


def _join(row: NDArray[np.int64], worker: int, workers: int) -> int:
    """The epoch of a new worker, and of the others that were started with it.

    A process numbers its children as it makes them, so one iterator's workers have numbers in a
    row. No lock is needed, since racing workers write the same values, and read them in the
    opposite order.
    """
    parent, first = os.getppid(), current_process()._identity[-1] - worker
    unused = int(row[_NEXT])
    newest_parent, newest_end = divmod(int(row[_WORKERS]), 1 << 32)
    if parent != newest_parent or first >= newest_end:
        row[_EPOCH] = unused
        row[_WORKERS] = (parent << 32) + first + workers
    return int(row[_EPOCH])
