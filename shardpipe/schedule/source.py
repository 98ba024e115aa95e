"""A source with its order worked out: all of a stream that needs no shard or process."""

import copy
import hashlib
import json
import threading
from abc import ABC, abstractmethod
from base64 import urlsafe_b64encode
from collections.abc import Callable, Iterator, Mapping
from functools import cache, cached_property
from typing import Any, Literal, TypeVar

from shardpipe.errors import ShardpipeError, printable
from shardpipe.fields import BaseField, Field, ParsedFields
from shardpipe.plan.epochs import EntryStart
from shardpipe.plan.packed import PackedPlan
from shardpipe.plan.segment import Key, Memo, Value
from shardpipe.plan.sequence import Share
from shardpipe.plan.state import DIGEST_LENGTH, Identity, mix_text
from shardpipe.plan.store import Store
from shardpipe.plan.train import TrainPlan
from shardpipe.schedule.batch_sizes import BatchSize, sizes_for, step_size_of
from shardpipe.schedule.schedule import (
    EndlessSchedule,
    PackedSchedule,
    Schedule,
    Topology,
    TrainSchedule,
    ValSchedule,
)
from shardpipe.schedule.timeline import TimelineEntry, TimelineSchedule
from shardpipe.selection.checks import explain_costly_requests, explain_stretched
from shardpipe.selection.samples import BaseSelection, Selection
from shardpipe.selection.whole import explain_old_index
from shardpipe.waiting import start_thread


class Lookahead(Memo[Key, Value]):
    """A `Memo` that works out its next result on a thread. NumPy lets the trainer run meanwhile."""

    def __init__(self) -> None:
        super().__init__()
        self._coming: dict[Key, tuple[threading.Thread, list[Value]]] = {}

    def get(self, key: Key, make: Callable[[Key], Value]) -> Value:
        def prepared(key: Key) -> Value:
            thread, results = self._coming.pop(key, (None, []))
            if thread:
                thread.join()  # in a forked child, at once and with no result
            return results.pop() if results else make(key)

        return super().get(key, prepared)

    def prepare(self, key: Key, make: Callable[[Key], Value]) -> None:
        if key not in self._coming and key not in self._latest:
            results: list[Value] = []
            self._coming = {key: (start_thread("plan", lambda: results.append(make(key))), results)}


Self = TypeVar("Self", bound="PlannedSource")


class PlannedSource(ABC):
    """Selected samples, and the rule for their order. It gives the schedule of any rank."""

    kind: str  # of stream, as a state names it
    moves_pictures = False  # from their nearest bucket

    def __init__(self, selection: BaseSelection, batch_size: BatchSize) -> None:
        self.selection = selection
        self.selections = {0: selection}  # by the step at which each begins
        self._batch_size = batch_size
        self.batch_sizes = self.batch_sizes_of(selection)
        if (tokens := max(self.batch_sizes) * selection.population.budget) >= 1 << 31:
            raise ShardpipeError(
                f"batch_size x budget is {tokens:,} tokens, and cu_seqlens, which is int32, can "
                "count fewer. Lower one of them."
            )
        self.latest: Any = None  # the same by today's rules, if this is by the first

    def __len__(self) -> int:
        return len(self.selection)

    def batch_sizes_of(self, selection: BaseSelection) -> tuple[int, ...]:
        """Those of one entry. They differ only if a function gives them, by the entry's shapes."""
        return sizes_for("batch_size", self._batch_size, selection)

    @abstractmethod
    def schedule(self, topology: Topology) -> Schedule: ...

    def identity(self) -> Identity:
        """All that the order depends on, apart from the batch size and the ranks."""
        return {
            "stream": self.kind,
            "dataset": self.selection.dataset,
            "samples": len(self.selection),
            "selection": self.selection.digest,
            "buckets": self.selection.grouping.name,
        }

    @property
    def parts(self) -> list[Selection]:
        """Those of all entries."""
        return list(dict.fromkeys(p for own in self.selections.values() for p in own.parts))

    def by_first_rules(self: Self) -> Self:
        """With the samples that the first two releases selected."""
        convert, other = cache(Selection.by_first_rules), copy.copy(self)
        other.selections = {step: own.with_parts(convert) for step, own in self.selections.items()}
        other.selection, other.latest = other.selections[0], self
        return other

    def decoded_as(self) -> ParsedFields:
        """The fields for the recipe: the argument, with what the manifests record of members."""
        fields: dict[str, BaseField] = {}
        for part in self.parts:
            for name, field in part.decoded_as.items():
                known = fields.setdefault(name, field)
                if isinstance(known, Field):  # this manifest may record that it is a mask
                    fields[name] = field
                elif known != field and not isinstance(field, Field):
                    raise ShardpipeError(
                        printable(
                            f'"{name}" is recorded as {known!r} in one source, and as {field!r} '
                            f"in {part.manifest}. Say how to read it in fields=."
                        )
                    )
        return fields

    def check(self) -> None:
        """Before the first batch, when it is known which state the stream goes on from."""
        for part in self.parts:
            if part.refusal:
                raise ShardpipeError(part.refusal)

    def warnings(self) -> Iterator[str]:
        """What is left out, and what will be slow."""
        lines = (line for own in self.selections.values() for line in self._warnings(own))
        return iter(dict.fromkeys(lines))

    def _warnings(self, selection: BaseSelection) -> Iterator[str]:
        parts = selection.parts
        for part in parts:
            yield from () if part.refusal else part.left_out  # a refusal says it once
        yield from filter(None, map(explain_costly_requests, parts))
        yield from filter(None, map(explain_old_index, parts))
        if parts[0].decode:
            yield from (line for part in parts for line in explain_stretched(part))


class TrainSource(PlannedSource):
    """A source in the endless, shuffled order. `later` are a timeline's other entries, by step."""

    kind = "train"
    moves_pictures = True

    def __init__(
        self,
        selection: BaseSelection,
        batch_size: BatchSize,
        *,
        later: Mapping[int, BaseSelection] | None = None,
        seed: int = 0,
        shuffle: Literal["blocks", "full"] = "blocks",
        sync_buckets: bool = True,
        global_batch_size: BatchSize | None = None,
        new_schedule: Callable[..., TrainSchedule] = TrainSchedule,
    ) -> None:
        super().__init__(selection, batch_size)
        self.selections |= later or {}
        self._seed, self._shuffle = seed, shuffle
        self._sync_buckets = sync_buckets or bool(selection.population.budget)  # packs have one
        self._global_batch_size = global_batch_size
        for own in self.selections.values():
            self._sizes(own)  # a wrong one is refused now, though the ranks may not be known
        self._new_schedule = new_schedule

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "entries"}

    @cached_property
    def entries(self) -> list[TimelineEntry]:
        entries = []
        for step, selection in self.selections.items():
            shares = selection.shares()
            facts = json.dumps([selection.dataset, selection.digest, _weights(selection, shares)])
            digest = urlsafe_b64encode(hashlib.sha256(facts.encode()).digest())[:DIGEST_LENGTH]
            if self._shuffle == "full":
                shares = tuple(share._replace(block=1) for share in shares)
            entries.append(TimelineEntry(step, selection, shares, digest.decode()))
        return entries

    def schedule(self, topology: Topology) -> EndlessSchedule:
        step_sizes = {
            step: step_size_of(*self._sizes(own), topology.world_size, self._sync_buckets)
            for step, own in self.selections.items()
        }
        if len({per_step for _, per_step in step_sizes.values()}) > 1:
            raise ShardpipeError(
                "global_batch_size must be the same multiple of batch_size in every entry."
            )

        new_plan, new_schedule = TrainPlan, self._new_schedule
        if self.selection.population.budget:
            new_plan, new_schedule = PackedPlan, PackedSchedule

        def of_entry(entry: TimelineEntry, entry_start: EntryStart | None) -> TrainSchedule:
            step_size, batches_per_step = step_sizes[entry.step]
            plan = new_plan(
                entry.selection.population,
                entry.shares,
                seed=self._seed,
                step_size=step_size,
                memo=Lookahead,
                entry_start=entry_start,
                store=self._store(entry, entry_start),
            )
            return new_schedule(entry.selection, topology, plan, batches_per_step)

        if len(self.entries) == 1:
            return of_entry(self.entries[0], None)
        for entry in self.entries:
            of_entry(entry, None)  # one that is too large is refused now, not at its step
        return TimelineSchedule(self.entries, of_entry)

    def identity(self) -> Identity:
        """Of a timeline, that of its first entry. A position knows the others that have begun."""
        weights = _weights(self.selection, self.entries[0].shares)
        return {**super().identity(), **weights, "seed": self._seed, "shuffle": self._shuffle}

    def _store(self, entry: TimelineEntry, entry_start: EntryStart | None) -> Store:
        _, selection, shares, _ = entry
        size = max(len(selection), sum(share.quota for share in shares))
        return self.selection.store(
            size, lambda: (selection.origin(), shares, self._seed, entry_start)
        )

    def _sizes(self, selection: BaseSelection) -> tuple[tuple[int, ...], tuple[int, ...] | None]:
        """An entry's batch sizes, and its global ones if any were given."""
        batch, whole = self.batch_sizes_of(selection), self._global_batch_size
        return batch, None if whole is None else sizes_for("global_batch_size", whole, selection)


class ValSource(PlannedSource):
    """A source in the order of a validation pass."""

    kind = "validation"

    def schedule(self, topology: Topology) -> ValSchedule:
        return ValSchedule(self.selection, topology, self.batch_sizes)


def _weights(selection: BaseSelection, shares: tuple[Share, ...]) -> Identity:
    if not selection.names:
        return {}
    return {"mix": mix_text([share.quota for share in shares])}
