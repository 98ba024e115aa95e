"""Which rank this is, and of how many."""

import sys
from typing import Any

import torch.distributed as dist
from torch.utils.data import get_worker_info

from shardpipe.errors import ShardpipeError, whole_number
from shardpipe.launchers import launched_as
from shardpipe.schedule.schedule import Topology
from shardpipe.stream.agreement import check_agreement
from shardpipe.stream.guard import refuse_second_split


class TopologyFinder:
    """Finds the topology late, since datasets are often built before the process group."""

    def __init__(self, rank: int | None, world_size: int | None, group: Any = None) -> None:
        self._given: Topology | None = None
        self._trainers: Topology | None = None
        self._parents: Topology | None = None
        self._members: list[int] | None = None  # of `group`, as ranks of the whole world
        self._has_agreed = False
        if group is not None:
            if rank is not None or world_size is not None:
                raise ShardpipeError("Pass group, or rank and world_size, but not both.")
            group = process_group(group)
            self._given = Topology(group.rank(), group.size())
            self._members = dist.get_process_group_ranks(group)
        elif rank is not None or world_size is not None:
            if rank is None or world_size is None:
                raise ShardpipeError("Pass rank and world_size together, or neither.")
            self._given = _checked(rank, world_size)

    def __getstate__(self) -> dict[str, Any]:
        # A spawned DataLoader worker has no process group to ask, and cannot see who started it.
        refuse_second_split()
        return vars(self) | {"_trainers": None, "_parents": self._find()}

    def follow_trainer(self, rank: int, world_size: int) -> None:
        """Take a trainer's data-parallel rank, unless the user has given one."""
        self._trainers = Topology(rank, world_size)

    def is_known(self) -> bool:
        return self._find() is not None

    def topology(self) -> Topology:
        if topology := self._find():
            return topology
        raise ShardpipeError(
            "torch-xla is loaded, and neither sets RANK nor makes a process group, so this "
            "process's rank is not known. Pass rank= and world_size=: those of "
            "torch_xla.runtime.global_ordinal() and world_size(), or under SPMD of process_index() "
            "and process_count()."
        )

    def check_agreement(self, kind: str, facts: dict[str, Any]) -> None:
        """Refuse if the ranks that divide the data among them differ in what decides its order."""
        if self._has_agreed or not has_process_group() or self.topology().world_size == 1:
            return
        rank, world_size = dist.get_rank(), dist.get_world_size()
        # Numbers for a part of the world do not say which part, and the parts may differ.
        if self._members or not self._given or self._given.world_size == world_size:
            check_agreement(kind, facts, rank, self._members or range(world_size))
        self._has_agreed = True

    def _find(self) -> Topology | None:
        if known := self._given or self._trainers or (get_worker_info() and self._parents):
            return known
        if has_process_group():
            replica = _accelerates_replica_size()
            return Topology(dist.get_rank() // replica, dist.get_world_size() // replica)
        return None if uses_xla() else Topology(*launched_as() or (0, 1))


def has_process_group() -> bool:
    return dist.is_available() and dist.is_initialized()


def uses_xla() -> bool:
    return sys.modules.get("torch_xla") is not None


def _accelerates_replica_size() -> int:
    """How many neighbouring ranks hold one replica of the model, if an Accelerator says."""
    state = getattr(sys.modules.get("accelerate.state"), "AcceleratorState", None)
    config = state and state._shared_state.get("parallelism_config")
    return int(config.tp_size * config.cp_size) if config else 1


def _checked(rank: int, world_size: int) -> Topology:
    rank, world_size = whole_number("rank", rank), whole_number("world_size", world_size, least=1)
    if not 0 <= rank < world_size:
        raise ShardpipeError(
            f"rank {rank} is outside a world of size {world_size}: ranks count from 0 to "
            f"{world_size - 1}."
        )
    return Topology(rank, world_size)


def process_group(group: Any) -> "dist.ProcessGroup":
    """Read a `group` argument."""
    if getattr(group, "ndim", None) == 1:  # one dimension of a DeviceMesh
        group = group.get_group()
    if not isinstance(group, dist.ProcessGroup):
        raise ShardpipeError(
            "group must be the data-parallel process group that this rank belongs to, or that "
            f'dimension of a device mesh, such as mesh["dp"], not {group!r}.'
        )
    return group
