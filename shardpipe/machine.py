"""Which rank a launcher says this process is, and how much of the machine is its to use."""

import math
import multiprocessing
import os
import re
import sys
from collections.abc import Iterator, Mapping
from contextlib import suppress
from glob import glob
from pathlib import Path
from typing import NamedTuple

import psutil

from shardpipe.errors import ShardpipeError

MAX_THREADS = 8  # in one process; past this, they mostly wait for the GIL

_CGROUPS, _OWN_CGROUPS = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")
# By controller. That of cgroup 2 has no name.
_QUOTA_FILES = {"": ("cpu.max",), "cpu": ("cpu.cfs_quota_us", "cpu.cfs_period_us")}
_MEMORY_FILES = {"": ("memory.max",), "memory": ("memory.limit_in_bytes",)}


class _Launcher(NamedTuple):
    """The names of a launcher's variables."""

    rank: str
    world_size: str
    local_size: str


class _LocalRanks(NamedTuple):
    """The ranks on this machine, and a variable that they have and their launcher has not."""

    number: int
    mark: str


_TORCHRUN = _Launcher("RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE")
_OPEN_MPI = _Launcher("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE")
_MVAPICH = _Launcher("MV2_COMM_WORLD_RANK", "MV2_COMM_WORLD_SIZE", "MV2_COMM_WORLD_LOCAL_SIZE")
_MPICH = _Launcher("PMI_RANK", "PMI_SIZE", "MPI_LOCALNRANKS")  # and Intel MPI
# SLURM_NTASKS would be wrong: it is also set in a batch script, which runs only once.
_SRUN = _Launcher("SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_STEP_TASKS_PER_NODE")


def launched_as() -> tuple[int, int] | None:
    """The rank and world size that a launcher gave this process."""
    if (launcher := _TORCHRUN if all(_values(_TORCHRUN)) else _cluster_launcher()) is None:
        return None
    values = _values(launcher)
    if all(map(str.isdecimal, values)) and int(values[0]) < int(values[1]):
        return int(values[0]), int(values[1])
    found = " and ".join(map("{}={}".format, launcher, values))
    raise ShardpipeError(f"The environment has {found}, which is no rank of a world.")


def usable_cores() -> int:
    """The cores that affinity and the container's limit leave to this process."""
    return min([_allowed_cores(), *_quotas()])


def rank_cores() -> int:
    """The usable cores, less the shares of this machine's other ranks."""
    return max(1, min(_allowed_cores(), _machine_cores() // _local_ranks().number))


def rank_memory() -> int:
    """In bytes, this rank's even share of the machine's memory, or of the container's limit."""
    limits = (limit for (limit,) in _cgroup_limits(_MEMORY_FILES))
    return int(min([psutil.virtual_memory().total, *limits])) // _local_ranks().number


def safe_start_method(asked: str | None) -> str | None:
    """How workers would start, or None where starting any unasked could break the program."""
    usual = multiprocessing.get_start_method(True) or multiprocessing.get_all_start_methods()[0]
    if multiprocessing.current_process().daemon:
        return None
    # All methods but fork import the script again, and need transforms that can be pickled.
    return asked or (usual if usual == "fork" else None)


def default_threads(processes: int) -> int:
    """Decoding threads for each of a rank's processes, so that no core is left out."""
    return min(MAX_THREADS, math.ceil(rank_cores() / processes))


def _local_ranks() -> _LocalRanks:
    """How many ranks this machine runs. Where no launcher says, it is an estimate."""
    if number := _number(_TORCHRUN.local_size):
        return _LocalRanks(number, _TORCHRUN.local_size)
    world_size = _group_size() or _number(_TORCHRUN.world_size)
    if launcher := _cluster_launcher():
        tasks = _number(launcher.world_size) or 1
        if here := _srun_tasks_here() if launcher is _SRUN else _number(launcher.local_size):
            # A task may start ranks of its own, as Lightning and torch.multiprocessing.spawn do.
            return _LocalRanks(here * max(1, world_size // tasks), launcher.rank)
        world_size = world_size or tasks
    return _LocalRanks(max(1, _estimate_local_ranks(world_size)), "LOCAL_RANK")


def _cluster_launcher() -> _Launcher | None:
    """srun comes last: under mpirun, its variables describe MPI's daemons and not the ranks."""
    for launcher in _OPEN_MPI, _MVAPICH:
        if all(_values(launcher)):
            return launcher
    if all(_values(_MPICH)) and not _pmi_is_slurms():
        return _MPICH
    return _SRUN if all(_values(_SRUN)) and not _alone_in_slurm() else None


def _pmi_is_slurms() -> bool:
    """`srun --mpi=pmi2` sets two of MPICH's variables, and later steps inherit them."""
    if _text(_MPICH.local_size) or not all(_values(_SRUN)):
        return False
    return _values(_MPICH) == _values(_SRUN) or bool(_text("PMI_JOBID"))


def _alone_in_slurm() -> bool:
    """After `srun -n4 --pty bash`, a script is told that it is rank 0 of 4, but runs alone.

    So does a batch script that is submitted from there, while an srun that is typed there starts
    real ranks. All three inherit the shell's variables, so only the task's process can tell.
    """
    if _text(_SRUN.rank) != "0":
        return False
    try:
        task = psutil.Process(int(_text("SLURM_TASK_PID")))
        # A shell at a terminal gives each command a process group of its own.
        typed = task.terminal() is not None and os.getpgid(task.pid) != os.getpgrp()
        return typed or any(word.endswith("/slurm_script") for word in task.cmdline())
    except (ValueError, OSError, psutil.Error):  # a container may hide the process
        interactive = _text("SLURM_PTY_PORT") or _text("SLURM_JOB_NAME") in ("bash", "interactive")
        return bool(interactive) and not _number("SLURM_STEP_ID")


def _srun_tasks_here() -> int:
    """Slurm writes 8, 8 and 4 tasks on three nodes as "8(x2),4"."""
    node = _number("SLURM_NODEID")
    for tasks, nodes in re.findall(r"(\d+)(?:\(x(\d+)\))?", _text(_SRUN.local_size)):
        node -= int(nodes or 1)
        if node < 0:
            return int(tasks)
    return _number("SLURM_NTASKS_PER_NODE")


def _estimate_local_ranks(world_size: int) -> int:
    """Lightning gives the world's size, but neither this machine's part nor the count of nodes."""
    if _text("MASTER_ADDR") in ("127.0.0.1", "localhost", "::1"):
        return world_size
    most = world_size // (_number("NODE_RANK") + 1)
    # With no sign of others here, each rank may have a machine or a pod to itself.
    return min(most, _gpus() or (most if _text("LOCAL_RANK") else 1))


def _gpus() -> int:
    """Asking CUDA would keep forked workers from using it."""
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is None:
        return len(glob("/dev/nvidia[0-9]*"))
    return sum(name.strip() not in ("", "-1") for name in visible.split(","))


def _group_size() -> int:
    """A program that has not imported torch has no process group, and is spared the import."""
    dist = sys.modules.get("torch.distributed")
    return dist.get_world_size() if dist and dist.is_available() and dist.is_initialized() else 0


def _values(launcher: _Launcher) -> tuple[str, str]:
    return _text(launcher.rank), _text(launcher.world_size)


def _number(name: str) -> int:
    return int(text) if (text := _text(name)).isdecimal() else 0


def _text(name: str) -> str:
    return os.environ.get(name, "").strip()


def _allowed_cores() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def _machine_cores() -> int:
    """The cores that this machine's ranks have between them."""
    allowed, present = _allowed_cores(), os.cpu_count() or 1
    ranks = _local_ranks()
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
    """In cores, the limits on this process's CPU time."""
    limits = _cgroup_limits(_QUOTA_FILES)
    return (math.ceil(quota / period) for quota, period in limits if quota > 0)


def _cgroup_limits(names: Mapping[str, tuple[str, ...]]) -> Iterator[list[int]]:
    """The numbers in some files of this process's cgroup, and in those of each one above it."""
    lines = _OWN_CGROUPS.read_text().splitlines() if _OWN_CGROUPS.exists() else []
    for _, controllers, path in (line.split(":", 2) for line in lines):
        group = Path(path.lstrip("/"))
        for controller in names.keys() & controllers.split(","):
            for folder in group, *group.parents:
                files = (_CGROUPS / controller / folder / name for name in names[controller])
                with suppress(OSError, ValueError):  # no such file, or "max"
                    yield list(map(int, " ".join(map(Path.read_text, files)).split()))
