"""Batches for a model that never sees `valid`: the valid rows alone, as its arguments."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

from shardpipe.decode.recipe import Recipe
from shardpipe.decode.transforms import call_transform
from shardpipe.errors import ShardpipeError
from shardpipe.stream.loader import Loader, adapted_batches, twin_of
from shardpipe.stream.runner import Adapt

Batch = Mapping[str, Any]


class Inputs(NamedTuple):
    """A model's arguments, and how much their loss counts."""

    arguments: Batch
    rows: int  # that are valid; with none, the arguments only stand in
    share: float  # of a full batch


@dataclass(frozen=True)
class Signature:
    """What a model takes. It adapts a stream's recipe to that."""

    names: frozenset[str]
    has_kwargs: bool
    drops_unused: bool

    def __call__(self, recipe: Recipe) -> Recipe:
        return replace(
            recipe,
            valid_only=not (recipe.training and "valid" in self.names),
            batch_transform=partial(_noting_keys, recipe),
        )

    def arguments(self, batch: Batch, stored: list[str]) -> Batch:
        """As in a stock Trainer, `**kwargs` gets what a collator adds, but no stored column."""
        if not isinstance(batch, Mapping):
            raise ShardpipeError(
                f"batch_transform must return the model's arguments as a dict, not {type(batch)}."
            )
        if "valid" in self.names and "valid" not in batch:
            raise ShardpipeError('The model takes batch["valid"]. Keep it in batch_transform.')
        if not self.drops_unused:
            return batch
        taken = self.names | (batch.keys() - stored if self.has_kwargs else set())
        if taken.isdisjoint(batch):
            raise ShardpipeError(
                f"The batch has {', '.join(batch)}, and the model takes none of them. Add its "
                "arguments with the stream's batch_transform."
            )
        if "cu_seq_lens_q" in batch.keys() - taken:
            raise ShardpipeError(
                "The batch is padding-free, and the model does not take cu_seq_lens_q, so it could "
                "attend across samples. Pad the batch in batch_transform, or drop that key there "
                "if the model needs only position_ids."
            )
        return {name: value for name, value in batch.items() if name in taken}


class ValidRows:
    """A loader's batches, under a recipe that leaves fillers and rejected rows out.

    They go before the batch is collated, so a `batch_transform` may give any layout. A rank with no
    row left must still join the others in the model's collectives, so an earlier batch stands in.
    """

    def __init__(self, loader: Loader, adapt: Adapt) -> None:
        self._loader, self._adapt = loader, adapt
        self._stand_ins: list[Any] = []  # one at most

    def batches(self, count: int) -> Iterator[tuple[Any, int, int]]:
        """Each with its number of valid rows, which is 0 for a stand-in, and of planned rows."""
        for batch, rows, planned in adapted_batches(self._loader, count, self._adapt):
            self._stand_ins = [batch] if rows else self._stand_ins or self._look_ahead() or [batch]
            yield self._stand_ins[0], rows, planned

    def _look_ahead(self) -> list[Any]:
        """The next batch that has a valid row, if an epoch has one."""
        with twin_of(self._loader) as twin:
            batches = adapted_batches(twin, len(twin), self._adapt)
            return list(islice((batch for batch, rows, _ in batches if rows), 1))


class ModelInputs:
    """A loader's batches as a model's arguments. Its length is that of the next loop."""

    def __init__(self, loader: Loader, signature: Signature, length: Callable[[], int]) -> None:
        self.loader, self._signature, self._length = loader, signature, length
        self._batches: Callable[[int], Iterator[tuple[Any, int, int]]]
        if "valid" in signature.names:
            self._batches = partial(adapted_batches, loader, adapt=signature)
        else:
            self._batches = ValidRows(loader, signature).batches

    def __len__(self) -> int:
        return self._length()

    def __iter__(self) -> Iterator[Inputs]:
        for batch, rows, planned in self._batches(len(self)):
            yield Inputs(self._signature.arguments(*batch), rows, rows / planned)


def valid_only(recipe: Recipe) -> Recipe:
    return replace(recipe, valid_only=True)


def _noting_keys(recipe: Recipe, batch: Any) -> tuple[Any, list[str]]:
    stored, transform = list(batch), recipe.batch_transform
    return call_transform(transform, batch, recipe) if transform else batch, stored
