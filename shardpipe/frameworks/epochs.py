"""A loader for a trainer that counts the batches of an epoch itself."""

from collections.abc import Callable, Iterator, Mapping
from itertools import islice
from typing import Any, cast

import torch

from shardpipe.errors import ShardpipeError
from shardpipe.frameworks.inputs import ValidRows, valid_only
from shardpipe.runtime.transfer import map_leaves
from shardpipe.stream.base import cursor_of
from shardpipe.stream.cursor import TrainCursor
from shardpipe.stream.loader import Loader
from shardpipe.stream.train import TrainStream
from shardpipe.stream.val import ValStream


class TrainerEpochs:
    """A loader whose every loop gives exactly the batches that the trainer will take.

    A trainer may take fewer than `length`. It must neither run dry where the stream's epoch ends
    before its own, nor drop a loop half-way, which would stop the workers. `wanted` is asked at
    the first batch, since trainers make iterators before they restore.

    If a `batch_transform` drops `valid`, no model can mask a row, so only valid rows are given.
    """

    def __init__(self, loader: Loader, wanted: Callable[[], int]) -> None:
        self.loader, self.length = loader, len(loader)
        self._wanted = wanted
        self._valid_rows: ValidRows | None = None

    def __len__(self) -> int:
        return self.length

    def __iter__(self) -> Iterator[Any]:
        loader, count = self.loader, max(0, self._wanted())
        training = isinstance(loader.stream, TrainStream)
        if self._valid_rows is None:
            start, batches = loader.state_dict(), loader.batches(count)
            first = list(islice(batches, 1))
            if not (first and loader.stream.batch_transform) or _has_flags(first[0]):
                yield from (first.pop() for _ in range(len(first)))
                yield from batches
                return
            if not training and cursor_of(loader.stream).topology().world_size > 1:
                raise ShardpipeError(
                    'Validation on several ranks needs batch["valid"], since a rank that runs out '
                    "gets batches of fillers. Keep it in batch_transform."
                )
            del batches
            loader.load_state_dict(start)
            self._valid_rows = ValidRows(loader, valid_only)
        yield from (batch for batch, rows, _ in self._valid_rows.batches(count) if rows or training)


def _has_flags(batch: Any) -> bool:
    """Whether `valid` is still there, under any name: a tensor of one bool for each row."""
    if isinstance(batch, Mapping) and "valid" in batch:
        return True
    leaves: list[Any] = []
    map_leaves(leaves.append, batch)
    return any(torch.is_tensor(v) and (v.dtype, v.ndim) == (torch.bool, 1) for v in leaves)


def epoch_lengths(loader: Loader) -> Iterator[int]:
    """The batches that are left of a training loader's epoch, and then those of each later one."""
    return cast(TrainCursor, cursor_of(loader.stream)).epoch_lengths()


def checked_loader(name: str, value: object, kind: type[TrainStream | ValStream]) -> Loader:
    if not (isinstance(value, Loader) and isinstance(value.stream, kind)):
        found = f"a Loader of {value.stream!r}" if isinstance(value, Loader) else repr(value)
        raise ShardpipeError(f"{name} must be Loader({kind.__name__}(...)), not {found}.")
    return value
