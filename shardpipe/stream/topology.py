"""Which rank this is, of how many, and whether all ranks have the same seed and data.

Ranks must compare the arguments that decide their order, since each plans it alone. A collective
would hang where only some ranks make a stream. So each rank leaves a note in the process group's
store, and reads those that its two neighbours have left by then.
"""

import json
import os
import sys
import time
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import torch.distributed as dist
from torch.utils.data import get_worker_info

from shardpipe.errors import ShardpipeError, whole_number
from shardpipe.machine import launched_as
from shardpipe.schedule.schedule import Topology
from shardpipe.stream.guard import refuse_second_split

GRACE = 5.0  # seconds for a rank that has run a stream of its own to come to the common one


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
            group = parse_group(group)
            self._given = Topology(group.rank(), group.size())
            self._members = dist.get_process_group_ranks(group)
        elif rank is not None or world_size is not None:
            if rank is None or world_size is None:
                raise ShardpipeError("Pass rank and world_size together, or neither.")
            self._given = _parse_topology(rank, world_size)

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


def _parse_topology(rank: int, world_size: int) -> Topology:
    rank, world_size = whole_number("rank", rank), whole_number("world_size", world_size, least=1)
    if not 0 <= rank < world_size:
        raise ShardpipeError(
            f"rank {rank} is outside a world of size {world_size}: ranks count from 0 to "
            f"{world_size - 1}."
        )
    return Topology(rank, world_size)


def parse_group(group: Any) -> "dist.ProcessGroup":
    """Read a `group` argument."""
    if getattr(group, "ndim", None) == 1:  # one dimension of a DeviceMesh
        group = group.get_group()
    if not isinstance(group, dist.ProcessGroup):
        raise ShardpipeError(
            "group must be the data-parallel process group that this rank belongs to, or that "
            f'dimension of a device mesh, such as mesh["dp"], not {group!r}.'
        )
    return group


def check_agreement(kind: str, facts: dict[str, Any], rank: int, members: Sequence[int]) -> None:
    """Note a stream of this rank's, and refuse if a neighbour has run another in its place.

    One rank may run more streams than another, but not each of two a stream that the other has not.
    """
    attempt, place = os.environ.get("TORCHELASTIC_RESTART_COUNT"), members.index(rank)
    prefix = f"shardpipe/{attempt}/{kind}/{members[0]},{members[1]},{len(members)}/"
    with suppress(RuntimeError):  # the store's host has finished, or the group is a fake one
        if (store := _open_store()) is None:
            return
        store.append(f"{prefix}{rank}", json.dumps(facts) + "\n")
        ours = _read_notes(store, f"{prefix}{rank}")
        deadline = time.monotonic() + GRACE
        for other in {members[place - 1], members[(place + 1) % len(members)]}:
            while (theirs := _read_notes(store, f"{prefix}{other}")) - ours and ours - theirs:
                if time.monotonic() > deadline:
                    own, others = [*ours - theirs][-1], [*theirs - ours][-1]
                    raise _disagreement_error(rank, own, other, others)
                time.sleep(0.05)


def _open_store() -> Any:
    store = dist.distributed_c10d._get_default_store()
    if (worker := get_worker_info()) is None:
        return store
    # A forked worker must not speak on its parent's connection. Older torch cannot open another.
    return store.clone() if worker.id == 0 and hasattr(store, "clone") else None


def _read_notes(store: Any, key: str) -> Counter[str]:
    return Counter(store.get(key).decode().splitlines() if store.check([key]) else [])


def _disagreement_error(rank: int, own: str, other: int, others: str) -> ShardpipeError:
    ours, theirs = json.loads(own), json.loads(others)
    name = next(name for name in ours | theirs if ours.get(name) != theirs.get(name))
    return ShardpipeError(
        f"Ranks differ in their {name}: rank {rank} has {ours.get(name)!r}, and rank {other} has "
        f"{theirs.get(name)!r}. They divide one order among them, so samples would be lost and "
        f"repeated. Give all the same {name}, or pass rank=0, world_size=1 where a rank is to read "
        "all of its data alone."
    )
