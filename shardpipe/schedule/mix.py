"""Several manifests as one source."""

import hashlib
import json
import math
import os
from collections.abc import Callable, Mapping, Sequence
from fractions import Fraction
from numbers import Real

import numpy as np

from shardpipe.arguments import frozen
from shardpipe.errors import ShardpipeError, whole_number
from shardpipe.plan.draws import Ints
from shardpipe.plan.population import Population
from shardpipe.plan.repeats import MAX_EPOCH_SIZE
from shardpipe.plan.sequence import Share, apportion
from shardpipe.schedule.rows import Rows
from shardpipe.schedule.selection import Selection
from shardpipe.storage.address import redact
from shardpipe.storage.locations.expand import Locations
from shardpipe.views.view import HasView, refuse_pair

Source = Locations | HasView  # a manifest, tars or a `Dataset`


@frozen
class Mix:
    """Several datasets as one source: `Mix({"web": ("web.json", 3), "art": ("art.json", 1)})`.

    A training stream takes each source's samples in cycles, so one that is repeated or thinned goes
    through all of them before any comes again. A validation stream ignores the weights. Batches get
    a key "source", with each row's name.

    Args:
        sources: For each name, a manifest, tars or a `Dataset`, and a weight. Weights are shares of
            an epoch's samples, and 0 turns a source off.
        epoch_size: The samples in an epoch. Default: the sum of the sources' sizes, with their
            repeats. At most 2,000,000,000, and less where this machine could not hold the plan.
    """

    sources: Mapping[str, tuple[Source, float]]
    epoch_size: int | None = None

    def __post_init__(self) -> None:
        form = 'A Mix takes {"name": (source, weight), ...}'
        if not isinstance(self.sources, Mapping):
            raise ShardpipeError(f"{form}, not {spelt(self.sources)}.")
        for name, pair in self.sources.items():
            if not (isinstance(name, str) and _is_list(pair) and len(pair) == 2):
                raise ShardpipeError(f"{form}, not {spelt({name: pair})}.")
            refuse_pair([pair[1]])
            if not isinstance(pair[1], Real) or not 0 <= pair[1] < math.inf:
                raise ShardpipeError(
                    f'The weight of "{name}" must be 0 or more, not {spelt(pair[1])}.'
                )
        # Sorted, so that the order in which they were typed cannot reorder training.
        used = {name: tuple(pair) for name, pair in sorted(self.sources.items()) if pair[1]}
        if not used:
            raise ShardpipeError("A Mix needs a source with a weight above 0.")
        object.__setattr__(self, "sources", used)
        if self.epoch_size is not None:
            size = whole_number("epoch_size", self.epoch_size, least=1)
            if size > MAX_EPOCH_SIZE:
                raise ShardpipeError(
                    f"epoch_size is at most {MAX_EPOCH_SIZE:,}, not {size:,}, because every rank "
                    "plans a whole epoch at once. A long run needs no long epoch: the stream goes "
                    "on from one to the next, and each source from where it was."
                )
            object.__setattr__(self, "epoch_size", size)

    def __repr__(self) -> str:
        return f"Mix({spelt(self.sources)}, epoch_size={self.epoch_size})"


class MixedSelection:
    """The selections of a mix, numbered one after the other. It stands in for a `Selection`."""

    def __init__(
        self, mix: Mix, parts: dict[str, Selection], population: Population | None = None
    ) -> None:
        """`population` is that of another mix of the same parts."""
        self._mix, self._parts = mix, parts
        self.parts = list(parts.values())
        self._starts = np.cumsum([0, *map(len, parts.values())])
        self.population = population or Population.joined([p.population for p in self.parts])
        self.names = list(parts)
        self.grouping = self.parts[0].grouping
        self.dataset = _digest({name: part.dataset for name, part in parts.items()})
        self.digest = _digest([part.digest for part in parts.values()])[:16]
        for name, part in parts.items():
            if "source" in part.members:
                raise ShardpipeError(
                    f'"{name}" has a field "source", which in a Mix is a key of every batch. '
                    'Rename it: fields={"my_source": "source", ...}.'
                )

    def __reduce__(self) -> tuple[object, ...]:
        return MixedSelection, (self._mix, self._parts)

    def __len__(self) -> int:
        return len(self.population)

    def with_parts(self, convert: Callable[[Selection], Selection]) -> "MixedSelection":
        return MixedSelection(self._mix, {name: convert(own) for name, own in self._parts.items()})

    def shares(self) -> tuple[Share, ...]:
        """A weight counts as it is written, so 0.7 : 0.3 is 7 : 3."""
        own = [part.shares()[0] for part in self.parts]
        size = self._mix.epoch_size or sum(share.quota for share in own)
        weights = [Fraction(repr(float(weight))) for _, weight in self._mix.sources.values()]
        quotas = apportion(size, weights)
        for name, quota in zip(self._parts, quotas, strict=True):
            if not quota:
                raise ShardpipeError(
                    f'"{name}" gets no sample of an epoch of {size:,}. Raise its weight, or '
                    "epoch_size."
                )
        return tuple(
            share._replace(name=name, quota=quota, alone=False)
            for name, share, quota in zip(self._parts, own, quotas, strict=True)
        )

    def owners(self, numbers: Ints) -> tuple[Ints, Ints]:
        """The part that each sample is of, and its number there."""
        owners = np.searchsorted(self._starts, numbers, "right") - 1
        return owners, numbers - self._starts[owners]

    def rows(self, numbers: Ints, seeds: Sequence[int]) -> Rows:
        owners, within = self.owners(numbers)
        names, tables = list(self._parts), {}
        for owner in dict.fromkeys(owners.tolist()):
            rows = np.flatnonzero(owners == owner).tolist()
            own = within[rows]
            tables[names[owner]] = self._parts[names[owner]].rows(own, [seeds[i] for i in rows])
        return Rows.mixed(tables, [names[owner] for owner in owners.tolist()])


def spelt(value: object) -> str:
    """Like `repr`, but with no password, signature or command."""
    if isinstance(value, Mapping):
        return "{" + ", ".join(f"{spelt(k)}: {spelt(v)}" for k, v in value.items()) + "}"
    if isinstance(value, Sequence) and _is_list(value):
        return ("({})" if isinstance(value, tuple) else "[{}]").format(", ".join(map(spelt, value)))
    value = os.fspath(value) if isinstance(value, os.PathLike) else value
    return repr(redact(value)) if isinstance(value, str) else redact(repr(value))


def _is_list(value: object) -> bool:
    """Or a tuple, or a config's list. A `Dataset` is none."""
    return isinstance(value, Sequence) and not isinstance(value, str | bytes | HasView)


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:32]
