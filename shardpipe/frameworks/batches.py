"""A loader's batches as a trainer that owns the loop expects them.

Such a trainer counts an epoch's batches itself, and its model may never see `valid`. Lightning gets
`TrainerEpochs`, and transformers gets `ModelInputs`. Both leave out rows through `_ValidRows`.
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from typing import Any, NamedTuple, cast

import torch

from shardpipe.decode.recipe import Recipe
from shardpipe.decode.transforms import call_transform
from shardpipe.errors import ShardpipeError
from shardpipe.runtime.transfer import map_leaves
from shardpipe.stream.base import cursor_of
from shardpipe.stream.cursor import TrainCursor
from shardpipe.stream.loader import Loader, adapted_batches, copy_loader
from shardpipe.stream.runner import Adapt
from shardpipe.stream.train import TrainStream
from shardpipe.stream.val import ValStream

Batch = Mapping[str, Any]


class _Transformed(NamedTuple):
    """What an adapted recipe makes in place of a batch."""

    batch: Any  # as the user's `batch_transform` returns it
    stored: list[str]  # the keys that it was given
    has_rejected: bool  # whether it cleared a flag that nobody will look at


_CountedBatches = Iterator[tuple[_Transformed, int, int]]  # each with its valid and planned rows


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
        self._valid_rows: _ValidRows | None = None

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
                    "gets batches of padding rows. Keep it in batch_transform."
                )
            del batches
            loader.load_state_dict(start)
            self._valid_rows = _ValidRows(loader, _adapt_recipe)
        made = self._valid_rows.batches(count)
        yield from (transformed.batch for transformed, rows, _ in made if rows or training)


class Inputs(NamedTuple):
    """A model's arguments, and how much their loss counts."""

    arguments: Batch
    rows: int  # that are valid; with none, the arguments only stand in
    share: float  # of a full batch; under `Packs`, whose rows vary, it is `rows`


@dataclass(frozen=True)
class Signature:
    """What a model takes. It adapts a stream's recipe to that."""

    names: frozenset[str]
    has_kwargs: bool
    drops_unused: bool

    def __call__(self, recipe: Recipe) -> Recipe:
        return _adapt_recipe(recipe, valid_only=not (recipe.training and "valid" in self.names))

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

    def keep_apart(self, arguments: Batch, rows: int) -> Batch:
        """Refuse packed arguments with which one sample would attend to the next.

        transformers finds the samples of a row by their positions, but only if it has no cache and
        no mask of padding.
        """
        ids = arguments.get("input_ids", arguments.get("inputs_embeds"))
        if not torch.is_tensor(ids) or ids.ndim < 2 or "cu_seqlens" in self.names:
            return arguments
        mask, positions = arguments.get("attention_mask"), arguments.get("position_ids")
        if mask is None:
            is_apart = getattr(positions, "ndim", 0) > 1
        else:  # a mask for each pair of tokens needs no positions
            is_apart = getattr(mask, "ndim", 0) != 2
        if len(ids) < rows and not is_apart:
            raise ShardpipeError(
                "The samples of a pack share a row of input_ids, and the model would attend across "
                'them. In batch_transform, return "position_ids": batch["position_ids"][None], '
                "and no attention_mask."
            )
        return {"use_cache": False, **arguments} if "use_cache" in self.names else arguments


class ModelInputs:
    """A loader's batches as a model's arguments. Its length is that of the next loop."""

    def __init__(self, loader: Loader, signature: Signature, length: Callable[[], int]) -> None:
        self.loader, self._signature, self._length = loader, signature, length
        self.is_packed = bool(cursor_of(loader.stream).source.selection.grouping.budget)
        self._batches: Callable[[int], _CountedBatches]
        if "valid" in signature.names:
            self._batches = partial(_take_batches, loader, adapt=signature)
        else:
            self._batches = _ValidRows(loader, signature).batches

    def __len__(self) -> int:
        return self._length()

    def __iter__(self) -> Iterator[Inputs]:
        for (batch, stored, _), rows, planned in self._batches(len(self)):
            arguments = self._signature.arguments(batch, stored)
            if self.is_packed:
                arguments, planned = self._signature.keep_apart(arguments, rows), 1
            yield Inputs(arguments, rows, rows / planned)


class _ValidRows:
    """A loader's batches, under a recipe that leaves padding and rejected rows out.

    They go before the batch is collated, so a `batch_transform` may give any layout. A rank with no
    row left must still join the others in the model's collectives, so an earlier batch stands in.
    """

    def __init__(self, loader: Loader, adapt: Adapt) -> None:
        self._loader, self._adapt = loader, adapt
        self._stand_ins: list[_Transformed] = []  # one at most

    def batches(self, count: int) -> _CountedBatches:
        """Each with its number of valid rows, which is 0 for a stand-in, and of planned rows."""
        for batch, rows, planned in _take_batches(self._loader, count, self._adapt):
            self._stand_ins = [batch] if rows else self._stand_ins or self._look_ahead() or [batch]
            yield self._stand_ins[0], rows, planned

    def _look_ahead(self) -> list[_Transformed]:
        """The next batch that has a valid row, if an epoch has one."""
        with copy_loader(self._loader) as twin:
            batches = _take_batches(twin, len(twin), self._adapt)
            return list(islice((batch for batch, rows, _ in batches if rows), 1))


def epoch_lengths(loader: Loader) -> Iterator[int]:
    """The batches that are left of a training loader's epoch, and then those of each later one."""
    return cast(TrainCursor, cursor_of(loader.stream)).epoch_lengths()


def check_loader(name: str, value: object, kind: type[TrainStream | ValStream]) -> Loader:
    if not (isinstance(value, Loader) and isinstance(value.stream, kind)):
        found = f"a Loader of {value.stream!r}" if isinstance(value, Loader) else repr(value)
        raise ShardpipeError(f"{name} must be Loader({kind.__name__}(...)), not {found}.")
    return value


def _has_flags(batch: Any) -> bool:
    """Whether `valid` is still there, under any name: a tensor of one bool for each row."""
    if isinstance(batch, Mapping) and "valid" in batch:
        return True
    leaves: list[Any] = []
    map_leaves(leaves.append, batch)
    return any(torch.is_tensor(v) and (v.dtype, v.ndim) == (torch.bool, 1) for v in leaves)


def _adapt_recipe(recipe: Recipe, valid_only: bool = True) -> Recipe:
    adapted = replace(recipe, valid_only=valid_only)
    return replace(adapted, batch_transform=partial(_transform, adapted))


def _transform(recipe: Recipe, batch: Any) -> _Transformed:
    """Runs the user's `batch_transform`, perhaps in a worker, and notes what it does."""
    stored, flags, transform = list(batch), batch["valid"], recipe.batch_transform
    is_trusted = recipe.valid_only and bool(flags.all())  # nothing will mask a row of it
    result = call_transform(transform, batch, recipe) if transform else batch
    # A transform that drops the flags may have changed them in place before.
    returned = result.get("valid") if isinstance(result, Mapping) else None
    flags = batch.get("valid", flags) if returned is None else returned
    return _Transformed(result, stored, is_trusted and not torch.as_tensor(flags).all())


def _take_batches(loader: Loader, count: int, adapt: Adapt) -> _CountedBatches:
    for transformed, rows, planned in adapted_batches(loader, count, adapt):
        if transformed.has_rejected:
            raise ShardpipeError(
                'batch_transform set "valid" to False for a row, and this model would use that row '
                "all the same. Reject the sample in transform=, which leaves it out of the batch."
            )
        yield transformed, rows, planned
