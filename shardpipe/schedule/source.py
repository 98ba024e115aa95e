"""A source with its order worked out: all of a stream that needs no shard, thread or process."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from typing import Literal

from shardpipe.errors import ShardpipeError
from shardpipe.fields import Fields
from shardpipe.manifest.read import Manifest
from shardpipe.plan.draws import derive
from shardpipe.plan.state import Identity, Position
from shardpipe.plan.train import TrainPlan
from shardpipe.schedule.batch_sizes import MAX_STEP_ROWS, BatchSize, per_tier, step_size_of
from shardpipe.schedule.checks import rare_default, stretched, uneven_columns, unmatched
from shardpipe.schedule.grouping import Grouping
from shardpipe.schedule.lookahead import Lookahead
from shardpipe.schedule.mix import Mix, MixedSelection
from shardpipe.schedule.schedule import Schedule, Topology, TrainSchedule, ValSchedule
from shardpipe.schedule.selection import Selection
from shardpipe.storage.locations.expand import Locations


def select(
    source: Locations | Mix,
    open_manifest: Callable[[Locations], Manifest],
    fields: Fields | None,
    decode: bool,
    grouping: Grouping,
) -> Selection | MixedSelection:
    """The samples of a source that a stream with these arguments uses."""
    if not isinstance(source, Mix):
        return Selection(open_manifest(source), fields, decode, grouping)
    parts = {
        name: Selection(open_manifest(locations), fields, decode, grouping)
        for name, (locations, _) in source.sources.items()
    }
    return MixedSelection(source, parts)


class PlannedSource(ABC):
    """Selected samples, and the rule for their order. It gives the schedule of any rank."""

    kind: str  # of stream, as a state names it
    moves_pictures = False  # from their nearest bucket

    def __init__(self, selection: Selection | MixedSelection, batch_size: BatchSize) -> None:
        self.selection = selection
        self.batch_sizes = per_tier("batch_size", batch_size, selection.grouping)

    def __len__(self) -> int:
        return len(self.selection)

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

    def warnings(self) -> Iterator[str]:
        """What is left out, and columns that will not come as the user may expect."""
        selection, parts = self.selection, self.selection.parts
        for part in parts:
            yield from part.left_out
        yield from filter(None, map(rare_default, parts))
        yield from unmatched(parts)
        if parts[0].decode:
            yield from (line for part in parts for line in stretched(part))
            moves = self.moves_pictures and selection.grouping.resizes
            yield from uneven_columns(parts, selection.population, moves)


class TrainSource(PlannedSource):
    """A source in the endless, shuffled order."""

    kind = "train"
    moves_pictures = True

    def __init__(
        self,
        selection: Selection | MixedSelection,
        batch_size: BatchSize,
        *,
        seed: int = 0,
        shuffle: Literal["blocks", "full"] = "blocks",
        sync_buckets: bool = True,
        global_batch_size: BatchSize | None = None,
    ) -> None:
        super().__init__(selection, batch_size)
        self._seed, self._shuffle, self._sync_buckets = seed, shuffle, sync_buckets
        self._global_sizes = None
        if global_batch_size is not None:
            self._global_sizes = per_tier(
                "global_batch_size", global_batch_size, selection.grouping
            )

    def schedule(self, topology: Topology) -> TrainSchedule:
        step_size, batches_per_step = step_size_of(
            self.batch_sizes, self._global_sizes, topology.world_size, self._sync_buckets
        )
        shares = self.selection.shares()
        if self._shuffle == "full":
            shares = tuple(share._replace(block=1) for share in shares)
        plan = TrainPlan(
            self.selection.population, shares, seed=self._seed, step_size=step_size, memo=Lookahead
        )
        return TrainSchedule(self.selection, topology, plan, batches_per_step)

    def identity(self) -> Identity:
        identity = dict(super().identity())
        if isinstance(self.selection, MixedSelection):
            quotas = [share.quota for share in self.selection.shares()]
            identity["mix"] = f"{sum(quotas)} an epoch, {derive(*quotas):016x}"
        return identity | {"seed": self._seed, "shuffle": self._shuffle}

    def check(self, position: Position) -> None:
        """Refuse a loaded position with steps that no run can have taken."""
        tiers = len(self.selection.grouping.tiers)
        step_sizes = [position.step_size, *(step_size for _, step_size in position.earlier)]
        for sizes, lanes in filter(None, step_sizes):
            if len(sizes) not in (1, tiers) or max(sizes) * lanes > MAX_STEP_ROWS:
                raise ShardpipeError(
                    f"The state is damaged: no run of this stream has steps of {lanes:,} "
                    f"batch(es) of {list(sizes)} rows."
                )


class ValSource(PlannedSource):
    """A source in the order of a validation pass."""

    kind = "validation"

    def schedule(self, topology: Topology) -> ValSchedule:
        return ValSchedule(self.selection, topology, self.batch_sizes)
