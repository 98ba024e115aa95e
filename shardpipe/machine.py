"""Which rank a launcher says this is, and how much of this machine is its to use."""

import math
import multiprocessing
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

from shardpipe.launchers import launched_as, local_ranks

__all__ = ["default_threads", "default_workers", "launched_as", "rank_cores", "usable_cores"]

MAX_WORKERS = 4  # by default; each holds batches of its own, while a thread costs next to nothing
MAX_THREADS = 8  # in one process; past this, they mostly wait for the GIL

_CGROUPS, _OWN_CGROUPS = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")
# By controller. That of cgroup 2 has no name.
_QUOTA_FILES = {"": ("cpu.max",), "cpu": ("cpu.cfs_quota_us", "cpu.cfs_period_us")}


def usable_cores() -> int:
    """The cores that affinity and the container's limit leave to this process."""
    return min([_allowed_cores(), *_quotas()])


def rank_cores() -> int:
    """The usable cores, less the shares of this machine's other ranks."""
    return max(1, min(_allowed_cores(), _machine_cores() // local_ranks().number))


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
    """The cores that this machine's ranks have between them."""
    allowed, present = _allowed_cores(), os.cpu_count() or 1
    ranks = local_ranks()
    # Affinity alone does not tell cores of this rank's own from a cpuset that all ranks share.
    if ranks.number == 1 or allowed >= present:
        together = allowed
    elif others := _cores_of_ranks(ranks.mark):
        together = len(others | os.sched_getaffinity(0))
    else:  # they can each have as many only if the machine has room for that
        together = present if allowed * ranks.number <= present else allowed
    return min([together, *_quotas()])


def _cores_of_ranks(mark: str) -> set[int]:
    """Where the launcher's children may run. They have the variable `mark`, and it has not."""
    cores: set[int] = set()
    this = psutil.Process()
    with suppress(psutil.Error, OSError):
        for launcher in this, *this.parents():
            if not _started_with(launcher, mark):
                for child in launcher.children():
                    if _started_with(child, mark):
                        cores |= os.sched_getaffinity(child.pid)
            if cores:
                break
    return cores


def _started_with(process: psutil.Process, variable: str) -> bool:
    try:
        return variable in process.environ()
    except psutil.Error:  # it has ended, or belongs to root, as Slurm's daemon does
        return False


def _quotas() -> Iterator[int]:
    """In cores, the limits on the CPU time of this process's cgroup and of those above it."""
    lines = _OWN_CGROUPS.read_text().splitlines() if _OWN_CGROUPS.exists() else []
    for _, controllers, path in (line.split(":", 2) for line in lines):
        group = Path(path.lstrip("/"))
        for controller in _QUOTA_FILES.keys() & controllers.split(","):
            for folder in group, *group.parents:
                files = (_CGROUPS / controller / folder / name for name in _QUOTA_FILES[controller])
                with suppress(OSError, ValueError):  # no such file, or "max"
                    quota, period = map(int, " ".join(map(Path.read_text, files)).split())
                    if quota > 0:
                        yield math.ceil(quota / period)
