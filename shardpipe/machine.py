"""Which rank a launcher says this is, and how much of this machine is its to use."""

import math
import multiprocessing
import os
from contextlib import suppress
from pathlib import Path

from shardpipe.errors import ShardpipeError

MAX_WORKERS = 4  # by default; each holds batches of its own, while a thread costs next to nothing
MAX_THREADS = 8  # in one process; past this, they mostly wait for the GIL

_LOCAL_RANKS = ("LOCAL_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE", "SLURM_NTASKS_PER_NODE")
_QUOTAS = (("cpu.max",), ("cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"))  # cgroup 2, and 1
# SLURM_NTASKS would be wrong: it is also set in a batch script, which runs only once.
_LAUNCHERS = (
    ("RANK", "WORLD_SIZE"),
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
)


def launched_as() -> tuple[int, int] | None:
    """The rank and world size that a launcher gave this process."""
    for names in _LAUNCHERS:
        values = [os.environ.get(name, "").strip() for name in names]
        if all(values):
            if all(map(str.isdecimal, values)) and int(values[0]) < int(values[1]):
                return int(values[0]), int(values[1])
            found = " and ".join(map("{}={}".format, names, values))
            raise ShardpipeError(f"The environment has {found}, which is no rank of a world.")
    return None


def usable_cores() -> int:
    """The cores that affinity and the container's limit leave to this process."""
    return min(_allowed_cores(), _machine_cores())


def rank_cores() -> int:
    """The usable cores, less the shares of this machine's other ranks."""
    counts = (os.environ.get(name, "") for name in _LOCAL_RANKS)
    ranks = max(1, int(next(filter(str.isdecimal, counts), 1)))
    # Affinity is not divided: a launcher that sets it has already split the cores.
    return max(1, min(_allowed_cores(), _machine_cores() // ranks))


def default_workers(start_method: str | None) -> int:
    """Worker processes for a rank, or 0 where starting any unasked could break the program."""
    usual = multiprocessing.get_start_method(True) or multiprocessing.get_all_start_methods()[0]
    # All methods but fork import the script again, and need transforms that can be pickled.
    if multiprocessing.current_process().daemon or not (start_method or usual == "fork"):
        return 0
    return min(MAX_WORKERS, rank_cores())


def default_threads(processes: int) -> int:
    """Decoding threads for each of a rank's processes."""
    return min(MAX_THREADS, max(1, rank_cores() // processes))


def _allowed_cores() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def _machine_cores() -> int:
    for names in _QUOTAS:
        with suppress(OSError, ValueError):  # no such file, or "max"
            text = " ".join(Path("/sys/fs/cgroup", name).read_text() for name in names)
            quota, period = map(int, text.split())
            if quota > 0:
                return math.ceil(quota / period)
    return os.cpu_count() or 1
