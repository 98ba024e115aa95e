"""Tasks that any rank can do. Each rank stays until all are done, and needs no other to get there.

A rank locks a file while it does a task. The lock ends with its process, so the living take over
at once from one that is killed. Locks only save work: a task must be right even if two ranks do it
together, as they may where the file system has no locks, or where a rank is stuck and wakes up.
"""

import os
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path

from shardpipe.errors import ShardpipeError
from shardpipe.ranks.launch import Ranks
from shardpipe.ranks.life import pulsing, watch
from shardpipe.storage.files import lock_file
from shardpipe.storage.retry import Retrier


def share_out(
    ranks: Ranks,
    count: int,
    claim_of: Callable[[int], Path],
    is_done: Callable[[int], bool],
    do: Callable[[int], object],
) -> None:
    """Return once each of `count` tasks is done, by this rank or by another.

    `claim_of` names a task's file to lock, in a folder that all ranks reach.
    """
    patience, left = Retrier().patience, ranks.turns(count)

    def is_settled(task: int, *, by_force: bool = False) -> bool:
        """Do a task, unless it is done. False says that another rank is at it."""
        if is_done(task):
            return True
        try:
            with ExitStack() as stack:
                try:
                    stack.enter_context(lock_file(claim := claim_of(task), timeout=0))
                except TimeoutError:
                    if not by_force:
                        return False
                stack.enter_context(pulsing(lambda: os.utime(claim), patience))
                if not is_done(task):
                    do(task)
        except (OSError, ShardpipeError):
            if not is_done(task):  # or else another was quicker, and has cleared up
                raise
        return True

    def do_what_is_free() -> list[tuple[int, int]]:
        left[:] = [task for task in left if not is_settled(task)]
        return [(task, _last_touched(claim_of(task))) for task in left]

    for taken in watch(do_what_is_free, ranks.world_size, patience):
        if not taken:
            return
    for task in left:  # their ranks are stopped, or on a machine that is lost
        is_settled(task, by_force=True)


def _last_touched(claim: Path) -> int:
    with suppress(FileNotFoundError):
        return claim.stat().st_mtime_ns
    return 0
