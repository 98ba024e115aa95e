"""Which rank this process is, and which of a job's numbered tasks are its share."""

import sys
from typing import NamedTuple

from shardpipe.errors import ShardpipeError
from shardpipe.machine import launched_as


class Ranks(NamedTuple):
    """This process among those that share a job."""

    rank: int = 0
    world_size: int = 1

    def share(self, count: int) -> range:
        """This rank's own, of `count` tasks. Dealt in turn, any rest is shared evenly too."""
        return range(self.rank, count, self.world_size)

    def turns(self, count: int) -> list[int]:
        """All tasks, in the order in which this rank should try them.

        Its own come first. Then come the others', from the end that their owners reach last, and
        from a place that differs by rank, so that two seldom want the same one.
        """
        order = list(self.share(count))
        for step in range(1, self.world_size):
            order += reversed(range((self.rank + step) % self.world_size, count, self.world_size))
        return order


def find_ranks(distributed: bool | None) -> Ranks:
    """True needs a process group or a launcher, None uses one if it is there, and False none."""
    if distributed is not None and not distributed:
        return Ranks()
    dist = sys.modules.get("torch.distributed")  # a program that has a group has imported it
    if dist and dist.is_available() and dist.is_initialized():
        return Ranks(dist.get_rank(), dist.get_world_size())
    if (launched := launched_as()) is None and distributed:
        raise ShardpipeError(
            "--distributed needs a launcher: start it with torchrun, srun or mpirun, or set RANK "
            "and WORLD_SIZE."
        )
    return Ranks(*launched or ())
