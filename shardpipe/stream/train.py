"""The endless, shuffled stream."""

import warnings
from collections.abc import Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, cast

from torch.utils.data import get_worker_info

from shardpipe.errors import ShardpipeError, one_of, whole_number
from shardpipe.plan import state
from shardpipe.plan.draws import derive
from shardpipe.plan.state import Identity, Position
from shardpipe.plan.train import TrainPlan
from shardpipe.schedule.batch_sizes import MAX_STEP_ROWS, BatchSize, advice, per_tier, step_size_of
from shardpipe.schedule.mix import Mix
from shardpipe.schedule.schedule import TrainSchedule
from shardpipe.stream.base import Stream
from shardpipe.stream.guard import RepeatingErrors, ReplayGuard, refuse_batching
from shardpipe.stream.topology import Topology


@dataclass(eq=False, repr=False, kw_only=True)
class TrainStream(Stream):
    """This rank's training batches, epoch after epoch, each epoch in an order of its own.

    Over all ranks, the valid rows of an epoch hold every sample once. The order depends on the
    data, the buckets, `seed`, `shuffle` and the global batch size, and on nothing else.
    docs/streams.md describes the arguments and the batches.
    """

    _moves_pictures: ClassVar[bool] = True

    seed: int = 0
    shuffle: Literal["blocks", "full"] = "blocks"
    sync_buckets: bool = True
    global_batch_size: BatchSize | None = None

    def __post_init__(self, group: Any) -> None:
        self.seed = whole_number("seed", self.seed)
        one_of("shuffle", self.shuffle, "blocks", "full")
        one_of("sync_buckets", self.sync_buckets, True, False)
        super().__post_init__(group)
        self._guard = ReplayGuard()
        self._worker: list[int] | None = None  # [id, count], once the position is one worker's
        self._schedule()  # a global batch size that does not divide fails here, not mid-run

    @property
    def steps_per_epoch(self) -> int:
        """Global batches in an epoch."""
        return self._schedule().length(self._position) // self.batches_per_step

    @property
    def batches_per_step(self) -> int:
        """This rank's batches in a global batch: over 1 for gradient accumulation."""
        return cast(TrainSchedule, self._schedule()).batches_per_step

    def state_dict(self) -> dict[str, Any]:
        """The position after the last batch handed over: small, JSON, and equal on all ranks."""
        saved = state.save(self._identity(), self._current())
        return saved if self._worker is None else {**saved, "worker": list(self._worker)}

    def load_state_dict(self, state_dict: Mapping[str, Any], *, new_phase: bool = False) -> None:
        """Go on from a saved position, on any topology, reading nothing that came before it.

        With `new_phase`, a state from the end of an epoch may come from other data, weights or
        buckets: only its epoch count is kept.
        """
        position = state.load(state_dict, self._identity(), new_phase)
        self._check_step_sizes(position)
        worker = get_worker_info()
        owner = state_dict.get("worker")
        ours = worker and [worker.id, worker.num_workers]
        if owner is not None and not (isinstance(owner, list | tuple) and list(owner) == ours):
            raise ShardpipeError(
                "This is the state of one DataLoader worker. Load it through the "
                "StatefulDataLoader that saved it, with the same num_workers."
            )
        self._position, self._worker = position, None if owner is None else list(owner)
        self._guard.clear(self._placement.topology().rank, worker.id if worker else None)

    def __iter__(self) -> Iterator[Any]:
        # Not a generator: a StatefulDataLoader asks for the state before the first batch.
        refuse_batching()
        worker = get_worker_info()
        if worker is None:
            return self._batches(stride=1)
        return RepeatingErrors(lambda: self._take_turns(worker.id, worker.num_workers))

    def _take_turns(self, worker: int, workers: int) -> Iterator[Any]:
        self._guard.start(self._placement.topology().rank, worker)
        if self._worker is None:
            self._position = self._schedule().after(self._position, worker)
            self._worker = [worker, workers]
        return self._batches(stride=workers)

    def _batches(self, stride: int) -> Iterator[Any]:
        while True:  # once more for a new transform, or whenever something else moves the position
            schedule, position, revision = self._schedule(), self._current(), self._revision
            with closing(self._make(schedule.positions(position, stride))) as batches:
                while self._position is position and self._revision == revision:
                    batch = next(batches)
                    self._position = position = schedule.after(position, stride)
                    yield batch

    def _check_step_sizes(self, position: Position) -> None:
        buckets = self._selection.population.buckets
        tiers = len(set(buckets.tiers)) if buckets else 1
        for step_size in filter(
            None, [position.step_size, *(step_size for _, step_size in position.earlier)]
        ):
            if (
                len(step_size.sizes) not in (1, tiers)
                or max(step_size.sizes) * step_size.lanes > MAX_STEP_ROWS
            ):
                raise ShardpipeError(
                    f"The state is damaged: no run of this stream has steps of {step_size.lanes:,} "
                    f"batch(es) of {list(step_size.sizes)} rows."
                )

    def _current(self) -> Position:
        if get_worker_info() is None:
            self._guard.check(self._placement.topology().rank)
        return self._position

    def _identity(self) -> Identity:
        identity = {"stream": "train", **super()._identity()}
        if isinstance(self.source, Mix):
            quotas = [source.quota for source in self._selection.sources()]
            identity["mix"] = f"{sum(quotas)} an epoch, {derive(*quotas):016x}"
        return identity | {"seed": self.seed, "shuffle": self.shuffle}

    def _new_schedule(self, topology: Topology) -> TrainSchedule:
        whole = None
        if self.global_batch_size is not None:
            whole = per_tier("global_batch_size", self.global_batch_size, self._grouping)
        step_size, per_step = step_size_of(
            self._batch_sizes, whole, topology.world_size, self.sync_buckets
        )
        sources = self._selection.sources()
        if self.shuffle == "full":
            sources = tuple(source._replace(block=1) for source in sources)
        plan = TrainPlan(self._selection.population, sources, seed=self.seed, step_size=step_size)
        if topology.rank == 0 and get_worker_info() is None:
            for line in advice(plan, self._batch_sizes):
                warnings.warn(line, stacklevel=5)
        return TrainSchedule(self._selection, topology, plan, per_step)
