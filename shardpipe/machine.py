"""How much of this machine is ours to use."""

import math
import os
from contextlib import suppress
from pathlib import Path

MAX_THREADS = 8  # in one process; past this, they mostly wait for the GIL

_LOCAL_RANKS = ("LOCAL_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE", "SLURM_NTASKS_PER_NODE")
_QUOTAS = (("cpu.max",), ("cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"))  # cgroup 2, and 1


def usable_cores() -> int:
    """The cores that affinity and the container's limit leave to this process."""
    return min(_allowed_cores(), _machine_cores())


def default_threads(processes: int) -> int:
    """Decoding threads for each of a rank's processes, leaving the other ranks their share."""
    counts = (os.environ.get(name, "") for name in _LOCAL_RANKS)
    ranks = max(1, int(next(filter(str.isdecimal, counts), 1)))
    cores = min(_allowed_cores(), _machine_cores() // ranks)  # a launcher may have split them
    return min(MAX_THREADS, max(1, cores // processes))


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
