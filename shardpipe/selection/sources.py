"""What a stream's `source` may be: one dataset, a `Mix` of several, or a `Timeline` of those."""

import hashlib
import json
import math
import os
from collections.abc import Callable, Hashable, Mapping, Sequence
from fractions import Fraction
from functools import partial
from numbers import Real

import numpy as np

from shardpipe.arguments import frozen
from shardpipe.arrays import Ints
from shardpipe.errors import ShardpipeError, whole_number
from shardpipe.job import Rows
from shardpipe.manifest.location import is_manifest
from shardpipe.manifest.view import HasView, refuse_pair
from shardpipe.plan.population import Population
from shardpipe.plan.sequence import MAX_EPOCH_SIZE, Share, apportion
from shardpipe.selection.samples import BaseSelection, ExtraColumns, Selection
from shardpipe.storage.address import Locations, redact

Source = Locations | HasView  # a manifest, tars or a `Dataset`


@frozen
class Mix:
    """Several datasets as one source, each with a weight.

    ```python
    mix = sp.Mix({"web": ("web.json", 3), "art": ("art.json", 1)})
    stream = sp.TrainStream(mix, batch_size=32, buckets=512)
    ```

    Every batch gets the key `"source"`, a list with the name of each row's dataset.

    Args:
        sources: For each name, a pair of a source and a weight. The source is a manifest, tars or
            a `Dataset`. A weight sets the source's share of an epoch, exact to the nearest sample
            and spread evenly, and 0 turns the source off. The order of the names does not matter.
        epoch_size: The number of samples in an epoch. The default is the sum of the sources' sizes,
            with their repeats. It may be up to 2,000,000,000, or less if this machine cannot hold
            the plan, and the time to plan an epoch grows with it.

    A `TrainStream` reads each source in cycles, which may span epochs: it uses all of the source's
    samples, and then shuffles them again. So at the end of any epoch, the numbers of times that two
    samples of one source were used differ by one at most. Within an epoch, a sample may come again
    before another has come, because each bucket fills its batches at its own pace.

    A repeated sample gets a new crop, flip and random numbers. It may be in a batch twice, unless
    one of the sources is a `Dataset` with repeats. With several resolutions, with bucket limits or
    with `buckets="stored"`, epochs may differ in length by a few steps.

    A `ValStream` ignores the weights above 0, and gives every sample once.
    """

    sources: Mapping[str, tuple[Source, float]]
    epoch_size: int | None = None

    def __post_init__(self) -> None:
        form = 'A Mix takes {"name": (source, weight), ...}'
        if not isinstance(self.sources, Mapping):
            raise ShardpipeError(f"{form}, not {format_arg(self.sources)}.")
        for name, pair in self.sources.items():
            if not (isinstance(name, str) and _is_list(pair) and len(pair) == 2):
                raise ShardpipeError(f"{form}, not {format_arg({name: pair})}.")
            refuse_pair([pair[1]])
            if not isinstance(pair[1], Real) or not 0 <= pair[1] < math.inf:
                raise ShardpipeError(
                    f'The weight of "{name}" must be 0 or more, not {format_arg(pair[1])}.'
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
        return f"Mix({format_arg(self.sources)}, epoch_size={self.epoch_size})"


@frozen
class Timeline:
    """A training source that changes at given global steps.

    ```python
    source = sp.Timeline({0: "march.json", 40_000: "april.json"})
    loader = sp.Loader(sp.TrainStream(source, batch_size=32, buckets=512))
    ```

    Use it to add shards, remove samples or change the weights of a `Mix` in the middle of a run:
    append an entry, and restart from the checkpoint. `Loader.step` counts the steps, across epochs,
    restarts and changes in the number of ranks.

    Args:
        entries: For each step, the source that begins there: a manifest, a `Dataset`, or a `Mix` of
            these. There must be an entry at step 0.

    At a change, the rest of the epoch has the new source's samples, less those that the epoch has
    already given. If none is left, the epoch ends there. A sample is the same in two entries if its
    key and the checksums of its members are the same. Joined members do not count, so a new caption
    makes no new sample. If a source has several identical samples, the first is matched with the
    first, the second with the second, and so on.

    New weights of a `Mix` hold from their step. Each source is known by its name, and its cycle
    goes on where it was, even after a time at weight 0. Batches have the key `"source"` only while
    a `Mix` is in force.

    A plain source counts as `{0: source}`. A saved state loads if the entries that begin before its
    step are the same, so a new entry may begin at the checkpoint's step or at any later one. A
    checkpoint from the middle of an accumulated step lies one step further on, and that of a
    `StatefulDataLoader` with workers lies `num_workers` steps further on.

    Keep the manifest of every entry unchanged, because a resume works out from them what the epoch
    has given. A shard that no later entry uses may be deleted. A `ValStream` takes no timeline.
    """

    entries: Mapping[int, Source | Mix]

    def __post_init__(self) -> None:
        if not isinstance(self.entries, Mapping):
            raise ShardpipeError(
                f"A Timeline takes {{step: source}}, not {format_arg(self.entries)}."
            )
        steps = {whole_number("A Timeline's step", step, least=0): step for step in self.entries}
        if 0 not in steps:
            raise ShardpipeError("A Timeline needs an entry at step 0: the source that came first.")
        entries = {step: self.entries[steps[step]] for step in sorted(steps)}
        for step, entry in entries.items():
            parts = (
                [own for own, _ in entry.sources.values()] if isinstance(entry, Mix) else [entry]
            )
            for part in parts:
                refuse_pair(part)
                if not _is_indexed(part):
                    raise ShardpipeError(
                        f"The Timeline's entry at step {step:,} has {format_arg(part):.200}. "
                        "An entry is a manifest, a Dataset, or a Mix of these, since a resume "
                        "needs its index after its shards are gone. `shardpipe index` writes a "
                        "manifest."
                    )
        object.__setattr__(self, "entries", entries)

    def __repr__(self) -> str:
        return f"Timeline({format_arg(self.entries)})"


def select_entries(
    source: Source | Mix | Timeline, select: Callable[[Source], Selection]
) -> dict[int, BaseSelection]:
    """The selection of each entry, by the step at which it begins.

    `select` opens one dataset. What several entries have in common is opened once.
    """
    opened: dict[Hashable, Selection] = {}
    populations: dict[tuple[Selection, ...], Population] = {}

    def part(source: Source) -> Selection:
        if isinstance(source, Mix | Timeline):
            raise ShardpipeError(
                f"A Mix cannot hold a {type(source).__name__}. Put all sources in one Mix, and "
                "mixes in a Timeline: Timeline({0: Mix(...), 1000: Mix(...)})."
            )
        refuse_pair(source)
        if isinstance(source, Mapping):
            raise ShardpipeError(
                'A dict is no source. For weights, use Mix({"name": (source, weight), ...}), and '
                "for a source that changes, Timeline({0: source, 1000: other})."
            )
        key = os.fspath(source) if isinstance(source, str | os.PathLike) else id(source)
        if key not in opened:
            opened[key] = select(source)
        return opened[key]

    def entry(source: Source | Mix) -> BaseSelection:
        if not isinstance(source, Mix):
            return part(source)
        parts = {name: part(own) for name, (own, _) in source.sources.items()}
        mixed = MixedSelection(source, parts, populations.get(tuple(parts.values())))
        populations[tuple(parts.values())] = mixed.population
        return mixed

    entries = source.entries if isinstance(source, Timeline) else {0: source}
    return {step: entry(own) for step, own in entries.items()}


class MixedSelection(BaseSelection):
    """The selections of a mix, numbered one after the other."""

    def __init__(
        self, mix: Mix, parts: dict[str, Selection], population: Population | None = None
    ) -> None:
        """`population` is that of another mix of the same parts."""
        self._mix, self._parts = mix, parts
        self._starts = np.cumsum([0, *map(len, parts.values())])
        self.cache = self.parts[0].cache
        join = partial(Population.joined, [part.population for part in self.parts])
        self.population = population or self.store(int(self._starts[-1])).get("mix", (), join)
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

    @property
    def parts(self) -> list[Selection]:
        return list(self._parts.values())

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
        owners = np.searchsorted(self._starts, numbers, "right") - 1
        return owners, numbers - self._starts[owners]

    def rows(self, numbers: Ints, seeds: list[int], extra: ExtraColumns | None = None) -> Rows:
        owners, within = self.owners(numbers)
        names, tables = list(self._parts), {}
        for owner in dict.fromkeys(owners.tolist()):
            rows = np.flatnonzero(owners == owner).tolist()
            part = self._parts[names[owner]]
            tables[names[owner]] = part.rows(within[rows], [seeds[i] for i in rows], extra)
        return Rows.mixed(tables, [names[owner] for owner in owners.tolist()])


def format_arg(value: object) -> str:
    """Like `repr`, but with no password, signature or command."""
    if isinstance(value, Mapping):
        return "{" + ", ".join(f"{format_arg(k)}: {format_arg(v)}" for k, v in value.items()) + "}"
    if isinstance(value, Sequence) and _is_list(value):
        return ("({})" if isinstance(value, tuple) else "[{}]").format(
            ", ".join(map(format_arg, value))
        )
    value = os.fspath(value) if isinstance(value, os.PathLike) else value
    return repr(redact(value)) if isinstance(value, str) else redact(repr(value))


def _is_indexed(source: object) -> bool:
    if isinstance(source, str | os.PathLike):
        return is_manifest(source)
    return isinstance(source, HasView)


def _is_list(value: object) -> bool:
    """Or a tuple, or a config's list. A `Dataset` is none."""
    return isinstance(value, Sequence) and not isinstance(value, str | bytes | HasView)


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:32]
