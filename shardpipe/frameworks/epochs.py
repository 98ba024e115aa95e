"""A loader for a trainer that counts the batches of an epoch itself."""

from collections.abc import Callable, Iterator
from typing import Any, cast

from shardpipe.errors import ShardpipeError
from shardpipe.stream.base import cursor_of
from shardpipe.stream.cursor import TrainCursor
from shardpipe.stream.loader import Loader
from shardpipe.stream.train import TrainStream
from shardpipe.stream.val import ValStream


class Epochs:
    """A loader whose every loop gives exactly the batches that the trainer will take.

    A trainer may take fewer than `length`. It must neither run dry where the stream's epoch ends
    before its own, nor drop a loop half-way, which would stop the workers. `wanted` is asked at
    the first batch, since trainers make iterators before they restore.
    """

    def __init__(self, loader: Loader, wanted: Callable[[], int]) -> None:
        self.loader, self.length = loader, len(loader)
        self._wanted = wanted

    def __len__(self) -> int:
        return self.length

    def __iter__(self) -> Iterator[Any]:
        yield from self.loader.batches(max(0, self._wanted()))


def epoch_lengths(loader: Loader) -> Iterator[int]:
    """The batches that are left of a training loader's epoch, and then those of each later one."""
    return cast(TrainCursor, cursor_of(loader.stream)).epoch_lengths()


def checked_loader(name: str, value: object, kind: type[TrainStream | ValStream]) -> Loader:
    if not (isinstance(value, Loader) and isinstance(value.stream, kind)):
        found = f"a Loader of {value.stream!r}" if isinstance(value, Loader) else repr(value)
        raise ShardpipeError(f"{name} must be Loader({kind.__name__}(...)), not {found}.")
    return value
