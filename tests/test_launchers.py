"""Ranks and their shares of the cores, from what launchers really leave to a process."""

import os
import pty
import subprocess
import sys
from contextlib import ExitStack

import psutil
import pytest
import torch.distributed as dist

import shardpipe as sp
from shardpipe import machine


def srun(rank, size, **more):
    names = {"PROCID": rank, "STEP_NUM_TASKS": size} | more
    return {f"SLURM_{name}": value for name, value in names.items()}


def mpirun(prefix, rank, size, here):
    names = {"RANK": rank, "SIZE": size, "LOCAL_SIZE": here}
    return {f"{prefix}_COMM_WORLD_{name}": value for name, value in names.items()}


def pmi(rank, size):
    return {"PMI_RANK": rank, "PMI_SIZE": size}


def lightning(size, node=0, **more):
    return {"LOCAL_RANK": 0, "NODE_RANK": node, "WORLD_SIZE": size} | more


DAEMONS = srun(1, 2, STEP_TASKS_PER_NODE="1(x2)", NODEID=1)  # one task on each node
SHELL = srun(0, 4, STEP_TASKS_PER_NODE=4, STEP_ID=0, JOB_NAME="bash", PTY_PORT=42561)
TORCHRUN = {"RANK": 11, "WORLD_SIZE": 16, "LOCAL_WORLD_SIZE": 8}


@pytest.fixture
def environment(monkeypatch):
    def set_all(variables):
        for name, value in ({"CUDA_VISIBLE_DEVICES": ""} | variables).items():
            monkeypatch.setenv(name, str(value))

    return set_all


@pytest.fixture
def cores(monkeypatch, tmp_path):
    """A machine with no quota. `others` has the cores of other processes, by their ids."""

    def pretend(present, allowed, others=None):
        affinity = {0: allowed} | (others or {})
        monkeypatch.setattr(os, "cpu_count", lambda: present)
        monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(affinity[pid]), raising=False)
        monkeypatch.setattr(machine, "_CGROUPS", tmp_path)

    return pretend


@pytest.fixture
def idle():
    """Starts processes that wait until the test is over."""
    with ExitStack() as stack:

        def start(*command, **options):
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
            process = stack.enter_context(subprocess.Popen(command or "cat", **pipes, **options))
            os.write(process.stdin.fileno(), b"\n")
            process.stdout.readline()
            return process.pid

        yield start


@pytest.mark.parametrize(
    ("variables", "place", "share"),
    [
        (DAEMONS | mpirun("OMPI", 11, 16, 8), (11, 16), 4),
        (DAEMONS | pmi(1, 2) | mpirun("OMPI", 11, 16, 8), (11, 16), 4),
        (DAEMONS | mpirun("MV2", 11, 16, 8), (11, 16), 4),
        (DAEMONS | pmi(11, 16) | {"MPI_LOCALNRANKS": 8}, (11, 16), 4),
        (DAEMONS | pmi(1, 2) | TORCHRUN, (11, 16), 4),
        (pmi(2, 3), (2, 3), 32),
        (srun(5, 8, STEP_TASKS_PER_NODE=8) | pmi(5, 8), (5, 8), 4),  # srun --mpi=pmi2
        (srun(5, 8, STEP_TASKS_PER_NODE=8) | {"PMIX_RANK": 5}, (5, 8), 4),
        (srun(5, 8, NTASKS_PER_NODE=4), (5, 8), 8),
        (srun(9, 20, STEP_TASKS_PER_NODE="8(x2),4", NODEID=1), (9, 20), 4),
        (srun(17, 20, STEP_TASKS_PER_NODE="8(x2),4", NODEID=2), (17, 20), 8),
        (srun(1, 2, STEP_TASKS_PER_NODE=2, NTASKS_PER_NODE=8), (1, 2), 16),  # a part of the job
        (DAEMONS | {"RANK": 1, "WORLD_SIZE": 2}, (1, 2), 32),
        ({"SLURM_PROCID": 0, "SLURM_NTASKS_PER_NODE": 8}, None, 32),  # a batch script
        (SHELL, None, 32),
        (SHELL | pmi(0, 4), None, 32),
        (SHELL | pmi(0, 4) | {"MPI_LOCALNRANKS": 4}, (0, 4), 8),
        (SHELL | srun(0, 4, STEP_ID=1), (0, 4), 8),  # srun, typed at that shell
        (SHELL | srun(3, 4), (3, 4), 8),
        (SHELL | pmi(0, 4) | {"PMI_JOBID": "17.0"} | srun(3, 4), (3, 4), 8),
        (SHELL | lightning(2), None, 16),
        (lightning(8), None, 4),
        (lightning(16, node=1), None, 4),
        (lightning(32, CUDA_VISIBLE_DEVICES="0,1,2,3"), None, 8),
        (lightning(2, CUDA_VISIBLE_DEVICES="0,1,2,3"), None, 16),
        (srun(0, 1, STEP_TASKS_PER_NODE=1) | lightning(8), (0, 1), 4),
        ({"RANK": 3, "WORLD_SIZE": 64, "MASTER_ADDR": "pod-0"}, (3, 64), 32),
        ({"RANK": 3, "WORLD_SIZE": 4, "MASTER_ADDR": "localhost"}, (3, 4), 8),
    ],
)
def test_the_rank_and_its_share_of_32_cores(environment, cores, variables, place, share):
    environment(variables)
    cores(32, range(32))
    assert (machine.launched_as(), machine.rank_cores()) == (place, share)


def test_a_rank_outside_its_world_is_refused(environment):
    environment(pmi(4, 4))
    with pytest.raises(sp.ShardpipeError, match="PMI_RANK=4 and PMI_SIZE=4"):
        machine.launched_as()


def test_ranks_that_only_the_process_group_knows_of_share_the_cores(environment, cores):
    from torch.testing._internal.distributed.fake_pg import FakeStore

    environment(DAEMONS)
    cores(32, range(32))
    dist.init_process_group("fake", store=FakeStore(), rank=9, world_size=16)
    try:
        assert machine.rank_cores() == 4
    finally:
        dist.destroy_process_group()


def test_the_process_of_the_task_tells_a_shell_from_a_rank(environment, idle, request):
    terminal = pty.openpty()
    request.addfinalizer(lambda: list(map(os.close, terminal)))
    take_terminal = "import fcntl, os, sys, termios; fcntl.ioctl({}, termios.TIOCSCTTY); "
    script = take_terminal.format(terminal[1]) + "os.execvp('cat', ['cat'])"
    shell = idle(sys.executable, "-Sc", script, pass_fds=terminal[1:], start_new_session=True)
    # psutil lists the terminals once, which may have been before this one was opened.
    psutil._psposix.get_terminal_map.cache_clear()

    environment(srun(0, 4, JOB_NAME="debug", TASK_PID=shell))
    assert machine.launched_as() is None
    batch = idle("sh", "-c", "cat; true", "/var/spool/slurmd/job00018/slurm_script")
    environment(SHELL | srun(0, 4, JOB_NAME="train", TASK_PID=batch, STEP_ID=2))
    assert machine.launched_as() is None
    for task in os.getpid(), idle(start_new_session=True):  # the script itself, or its wrapper
        environment(SHELL | {"SLURM_TASK_PID": task})
        assert machine.launched_as() == (0, 4)


@pytest.mark.parametrize(
    ("theirs", "share"),
    [
        ([range(16)] * 3, 4),  # one cpuset
        ([range(16, 32), range(32, 48), range(48, 64)], 16),  # cores of their own
        ([range(16), range(16, 32), range(16, 32)], 8),  # a socket for each pair
    ],
)
def test_ranks_divide_only_the_cores_that_they_share(environment, cores, idle, theirs, share):
    environment(lightning(4))
    cores(128, range(16), {idle(): allowed for allowed in theirs})
    assert machine.rank_cores() == share


@pytest.mark.parametrize(("allowed", "share"), [(12, 12), (32, 4)])
def test_hidden_ranks_share_cores_unless_all_could_have_as_many(environment, cores, allowed, share):
    environment(TORCHRUN)
    cores(96, range(allowed))
    assert machine.rank_cores() == share


def limits_v1(folder, quota):
    return {f"{folder}/cpu.cfs_quota_us": quota, f"{folder}/cpu.cfs_period_us": "100000"}


@pytest.mark.parametrize(
    ("groups", "files", "usable"),
    [
        ("0::/", {"cpu.max": "1150000 100000"}, 12),
        ("0::/", {"cpu.max": "max 100000"}, 96),
        ("0::/pod/box", {"pod/cpu.max": "800000 100000", "pod/box/cpu.max": "max 100000"}, 8),
        ("0::/pod/box", {"other/cpu.max": "800000 100000"}, 96),
        ("3:cpuset:/\n2:cpu,cpuacct:/docker/1f", limits_v1("cpu", "600000"), 6),
        ("2:cpu:/job", limits_v1("cpu", "-1") | limits_v1("cpu/job", "400000"), 4),
    ],
)
def test_quotas_are_shared_out(environment, cores, monkeypatch, tmp_path, groups, files, usable):
    for name, text in (files | {"own": groups}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    monkeypatch.setattr(machine, "_OWN_CGROUPS", tmp_path / "own")
    environment({"LOCAL_WORLD_SIZE": 2})
    cores(96, range(96))
    assert (machine.usable_cores(), machine.rank_cores()) == (usable, usable // 2)
