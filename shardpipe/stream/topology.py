"""Which rank this is, and of how many."""

from typing import Any

import torch.distributed as dist
from torch.utils.data import get_worker_info

from shardpipe.errors import ShardpipeError, whole_number
from shardpipe.launchers import launched_as
from shardpipe.schedule.schedule import Topology
from shardpipe.stream.guard import refuse_second_split


class TopologyFinder:
    """Finds the topology late, since datasets are often built before the process group."""

    def __init__(self, rank: int | None, world_size: int | None, group: Any = None) -> None:
        self._given: Topology | None = None
        self._parents: Topology | None = None
        if group is not None:
            if rank is not None or world_size is not None:
                raise ShardpipeError("Pass group, or rank and world_size, but not both.")
            group = process_group(group)
            self._given = Topology(group.rank(), group.size())
        elif rank is not None or world_size is not None:
            if rank is None or world_size is None:
                raise ShardpipeError("Pass rank and world_size together, or neither.")
            self._given = _checked(rank, world_size)

    def __getstate__(self) -> dict[str, Any]:
        # A spawned DataLoader worker has no process group to ask, and cannot see who started it.
        refuse_second_split()
        return {"_given": self._given, "_parents": self.topology()}

    def topology(self) -> Topology:
        if self._given:
            return self._given
        if self._parents and get_worker_info():
            return self._parents
        if dist.is_available() and dist.is_initialized():
            return Topology(dist.get_rank(), dist.get_world_size())
        return Topology(*launched_as() or (0, 1))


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
