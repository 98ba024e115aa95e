"""Ranks compare the arguments that decide their order, since each plans it alone.

A collective would hang where only some ranks make a stream. So each rank leaves a note in the
process group's store, and reads those that its two neighbours have left by then.
"""

import json
import os
import time
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import torch.distributed as dist
from torch.utils.data import get_worker_info

from shardpipe.errors import ShardpipeError

GRACE = 5.0  # seconds for a rank that has run a stream of its own to come to the common one


def check_agreement(kind: str, facts: dict[str, Any], rank: int, members: Sequence[int]) -> None:
    """Note a stream of this rank's, and refuse if a neighbour has run another in its place.

    One rank may run more streams than another, but not each of two a stream that the other has not.
    """
    attempt, place = os.environ.get("TORCHELASTIC_RESTART_COUNT"), members.index(rank)
    prefix = f"shardpipe/{attempt}/{kind}/{members[0]},{members[1]},{len(members)}/"
    with suppress(RuntimeError):  # the store's host has finished, or the group is a fake one
        if (store := _store()) is None:
            return
        store.append(f"{prefix}{rank}", json.dumps(facts) + "\n")
        ours = _notes(store, f"{prefix}{rank}")
        deadline = time.monotonic() + GRACE
        for other in {members[place - 1], members[(place + 1) % len(members)]}:
            while (theirs := _notes(store, f"{prefix}{other}")) - ours and ours - theirs:
                if time.monotonic() > deadline:
                    raise _disagreement(rank, [*ours - theirs][-1], other, [*theirs - ours][-1])
                time.sleep(0.05)


def _store() -> Any:
    store = dist.distributed_c10d._get_default_store()
    if (worker := get_worker_info()) is None:
        return store
    # A forked worker must not speak on its parent's connection. Older torch cannot open another.
    return store.clone() if worker.id == 0 and hasattr(store, "clone") else None


def _notes(store: Any, key: str) -> Counter[str]:
    return Counter(store.get(key).decode().splitlines() if store.check([key]) else [])


def _disagreement(rank: int, own: str, other: int, others: str) -> ShardpipeError:
    ours, theirs = json.loads(own), json.loads(others)
    name = next(name for name in ours | theirs if ours.get(name) != theirs.get(name))
    return ShardpipeError(
        f"Ranks differ in their {name}: rank {rank} has {ours.get(name)!r}, and rank {other} has "
        f"{theirs.get(name)!r}. They divide one order among them, so samples would be lost and "
        f"repeated. Give all the same {name}, or pass rank=0, world_size=1 where a rank is to read "
        "all of its data alone."
    )
