"""How many workers and threads a loader takes when it is not told."""

import multiprocessing
import sys

import pytest
from support import run

import shardpipe as sp
from shardpipe import machine


@pytest.fixture
def cores(monkeypatch):
    def pretend(allowed, present, ranks=1):
        monkeypatch.setattr(machine, "_allowed_cores", lambda: allowed)
        monkeypatch.setattr(machine, "_machine_cores", lambda: present)
        monkeypatch.setenv("LOCAL_WORLD_SIZE", str(ranks))

    return pretend


def workers_of(stream):
    before = set(multiprocessing.active_children())
    with sp.Loader(stream, start_method="fork") as loader:
        batches = iter(loader)
        next(batches)
        return len(set(multiprocessing.active_children()) - before)


@pytest.mark.parametrize(
    ("allowed", "present", "ranks", "workers", "threads"),
    [
        (2, 2, 1, 2, 1),
        (2, 2, 8, 1, 1),
        (96, 96, 8, 4, 3),
        (12, 96, 8, 4, 3),  # the launcher has bound each rank to its own cores
        (96, 6, 2, 3, 1),  # a container's quota
        (96, 96, 1, 4, 8),
    ],
)
def test_the_cores_are_shared_out(manifest, cores, allowed, present, ranks, workers, threads):
    cores(allowed, present, ranks)
    assert workers_of(sp.TrainStream(manifest, batch_size=4, buckets=32)) == workers
    assert machine.default_threads(workers) == threads


def test_only_training_with_work_to_do_gets_workers(manifest, cores):
    cores(2, 2)
    assert workers_of(sp.ValStream(manifest, batch_size=4, buckets=32)) == 0
    assert workers_of(sp.TrainStream(manifest, batch_size=4, decode=False)) == 0
    assert workers_of(sp.TrainStream(manifest, batch_size=4, decode=False, transform=dict)) == 2


def test_a_batch_that_cannot_leave_a_worker_names_the_way_out(manifest):
    stream = sp.TrainStream(manifest, batch_size=4, buckets=32)
    stream.batch_transform = lambda batch: (name for name in batch)
    with pytest.raises(sp.ShardpipeError, match=r"generator.*num_workers=0"):
        next(iter(sp.Loader(stream, start_method="fork")))
    assert "image" in next(iter(sp.Loader(stream, num_workers=0)))


SCRIPT = """
import multiprocessing, os, sys
import shardpipe as sp

def report():
    stream = sp.TrainStream(sys.argv[1], batch_size=4, buckets=32)
    stream.batch_transform = lambda batch: os.getpid()
    print("here" if next(iter(sp.Loader(stream))) == os.getpid() else "worker", flush=True)

multiprocessing.set_start_method("fork")
(daemon := multiprocessing.Process(target=report, daemon=True)).start()
daemon.join()
report()
multiprocessing.set_start_method("spawn", force=True)
report()
"""


def test_no_worker_is_started_unasked_where_that_would_break_the_script(manifest):
    assert run(sys.executable, "-c", SCRIPT, manifest).stdout.split() == ["here", "worker", "here"]
