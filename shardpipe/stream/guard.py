"""Stops a stock DataLoader from replaying, batching again or splitting again, in silence."""

import inspect
import os
import traceback
from collections.abc import Callable, Iterator
from multiprocessing import RawArray, parent_process
from multiprocessing.context import get_spawning_popen
from types import FrameType
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray
from torch.utils.data import get_worker_info

from shardpipe.errors import ShardpipeError

_RANKS, _WORKERS = 64, 256  # ranks forked from one parent share the marks, so each has a row


class TransformGuard:
    """Stops a DataLoader's worker from going on with a transform that has been replaced."""

    def __init__(self) -> None:
        self._shared = SharedBytes(16)
        self._assignments = 0  # of which this process knows

    def announce(self) -> None:
        self._assignments += 1
        if get_worker_info() is None:
            self._shared.array(np.int64)[:] = os.getpid(), self._assignments

    def check(self) -> None:
        """In a worker. Ranks forked from one parent share the memory, hence the process id."""
        pid, latest = self._shared.array(np.int64).tolist()
        if (parent := parent_process()) and parent.pid == pid and latest > self._assignments:
            raise ShardpipeError(
                "A transform was assigned after this DataLoader's workers had started, and cannot "
                "reach them. Use shardpipe.Loader(stream), which passes it on."
            )


class ReplayGuard:
    """Remembers which DataLoader workers have started."""

    _started_here = False  # a persistent worker never sees the parent's new position

    def __init__(self) -> None:
        self._shared = SharedBytes(_RANKS * _WORKERS)

    def start(self, rank: int, worker: int) -> None:
        if self._started_here or (worker < _WORKERS and self._marks(rank)[worker]):
            raise _lost_position_error("a second iterator would replay the same batches")
        self._started_here = True
        self._marks(rank)[worker : worker + 1] = 1

    def check(self, rank: int) -> None:
        """In the parent, before it trusts its own position."""
        if self._marks(rank).any():
            raise _lost_position_error("this process does not know the stream's position")

    def clear(self, rank: int, worker: int | None) -> None:
        """A loaded state says where the stream is: for one worker, or for all."""
        self._started_here = False
        self._marks(rank)[slice(None) if worker is None else slice(worker, worker + 1)] = 0

    def _marks(self, rank: int) -> NDArray[np.uint8]:
        return self._shared.array(np.uint8)[rank % _RANKS * _WORKERS :][:_WORKERS]


class SharedBytes:
    """Memory that a dataset shares with the DataLoader workers that it is given to.

    A copy that is pickled for any other purpose gets memory of its own.
    """

    def __init__(self, size: int) -> None:
        self._shared: Any = RawArray("B", size)

    def __getstate__(self) -> dict[str, Any]:
        return {"shared": self._shared if get_spawning_popen() else bytes(self._shared)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        shared = state["shared"]
        self._shared = RawArray("B", shared) if isinstance(shared, bytes) else shared

    def array(self, dtype: DTypeLike) -> NDArray[Any]:
        return np.frombuffer(memoryview(self._shared), dtype)


class RepeatingErrors(Iterator[Any]):
    """A worker's batches, among which an error comes from `next`, and keeps coming.

    One from `iter` would kill a persistent worker without a word, and a worker whose generator has
    ended drops out of the rotation in silence.
    """

    def __init__(self, begin: Callable[[], Iterator[Any]]) -> None:
        self._error: Exception | None = None
        try:
            self._batches = begin()
        except ShardpipeError as error:
            self._error = error

    def __next__(self) -> Any:
        if self._error:
            raise self._error
        try:
            return next(self._batches)
        except Exception as error:
            self._error = error
            raise


def refuse_batching() -> None:
    """Called from `__iter__`."""
    refuse_second_split()
    if is_batched_again():
        raise ShardpipeError(
            "The stream yields whole batches, and this DataLoader would batch them again. Write "
            "DataLoader(stream, batch_size=None), or use shardpipe.Loader(stream)."
        )


def is_batched_again() -> bool:
    """A DataLoader shows its `batch_size` only to its own fetcher, which is on the call stack."""
    fetchers = callers_in("torch.utils.data._utils.fetch")
    return bool(fetchers and getattr(fetchers[0].f_locals.get("self"), "auto_collation", False))


def refuse_second_split() -> None:
    """Accelerate tells a dataset nothing of what it does to it, so only the call stack shows it.

    A forked worker inherits that stack. For a spawned one, call this as the stream is pickled.
    """
    if callers_in("accelerate.data_loader"):
        raise ShardpipeError(
            "The stream is already split between ranks, and a DataLoader prepared by Accelerate "
            "would split it again or use rank 0's part alone. Use shardpipe.Loader(stream), which "
            "prepare() leaves as it is; with transformers, give that to "
            "shardpipe.frameworks.transformers.Trainer."
        )


def callers_in(package: str) -> list[FrameType]:
    """The frames on the call stack that run the code of a package or module, innermost first."""
    frames = (frame for frame, _ in traceback.walk_stack(inspect.currentframe()))
    return [f for f in frames if f"{f.f_globals.get('__name__')}.".startswith(f"{package}.")]


def _lost_position_error(consequence: str) -> ShardpipeError:
    return ShardpipeError(
        f"A DataLoader's workers cannot tell their parent how far they got, so {consequence}. "
        "Use shardpipe.Loader(stream, num_workers=...), which keeps count."
    )
