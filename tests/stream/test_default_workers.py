"""How many workers and threads a loader takes when it is not told."""

import multiprocessing
import os
import sys
from collections import Counter

import pytest
import torch
from support import run, valid_keys, write_tar

import shardpipe as sp
from shardpipe import machine
from shardpipe.runtime.workers.pool import Workers
from shardpipe.stream import defaults


@pytest.fixture
def cores(monkeypatch):
    def pretend(allowed, present, ranks=1):
        monkeypatch.setattr(machine, "_allowed_cores", lambda: allowed)
        monkeypatch.setattr(machine, "_machine_cores", lambda: present)
        monkeypatch.setattr(machine, "rank_memory", lambda: 1 << 36)
        monkeypatch.setenv("LOCAL_WORLD_SIZE", str(ranks))

    return pretend


@pytest.fixture(scope="module")
def labels(tmp_path_factory):
    folder = tmp_path_factory.mktemp("labels")
    write_tar(folder / "a.tar", {f"{number:05}.cls": b"1" for number in range(2048)})
    return sp.build_manifest(str(folder / "a.tar"), folder / "labels.json")


def chosen_for(stream, **options):
    """The count, with no process started."""
    runner = sp.Loader(stream, **{"start_method": "fork"} | options)._runner
    cursor = stream._cursor
    return runner.policy.settings(cursor, cursor.position(), None, runner._counters).workers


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
        (96, 96, 8, 12, 1),
        (12, 96, 8, 12, 1),  # the launcher has bound each rank to its own cores
        (96, 6, 2, 3, 1),  # a container's quota
        (96, 96, 1, 64, 2),  # the data has work for no more
    ],
)
def test_the_cores_are_shared_out(
    labels, cores, monkeypatch, allowed, present, ranks, workers, threads
):
    cores(allowed, present, ranks)
    monkeypatch.setattr(defaults.resource, "getrlimit", lambda _: (-1, -1))
    assert chosen_for(sp.TrainStream(labels, batch_size=4)) == workers
    assert machine.default_threads(workers) == threads


def test_a_tiny_dataset_gets_few_workers(manifest, cores):
    cores(64, 64)
    assert workers_of(sp.TrainStream(manifest, batch_size=1, buckets=32)) == 4
    assert workers_of(sp.ValStream(manifest, batch_size=1, buckets=32, transform=dict)) == 0


def test_workers_leave_room_for_open_files(labels, cores, monkeypatch):
    cores(64, 64)
    monkeypatch.setattr(defaults.resource, "getrlimit", lambda _: (1024, 4096))
    assert chosen_for(sp.TrainStream(labels, batch_size=4)) == 32


def test_validation_gets_workers_where_threads_would_leave_cores_idle(labels, cores):
    plain, slow = (sp.ValStream(labels, batch_size=4, transform=t) for t in (None, dict))
    for count, expected in {1: [0, 0], 2: [0, 2], 16: [16, 16]}.items():
        cores(count, count)
        assert [chosen_for(plain), chosen_for(slow)] == expected
    assert chosen_for(slow, start_method="spawn") == 0


def test_validation_that_proves_quick_goes_back_to_threads(labels, cores, monkeypatch):
    cores(2, 2)
    monkeypatch.setattr(defaults, "SAMPLE_SECONDS", 1000)
    monkeypatch.setattr(defaults, "MIN_PASS_SECONDS", 1000)
    stream = sp.ValStream(labels, batch_size=512, batch_transform=lambda _: os.getpid())
    loader = sp.Loader(stream, start_method="fork")
    assert os.getpid() not in set(loader)
    assert set(loader) == {os.getpid()}


def test_large_images_get_fewer_workers(manifest, cores, monkeypatch):
    cores(64, 64)
    monkeypatch.setattr(machine, "rank_memory", lambda: 8 << 30)
    assert chosen_for(sp.TrainStream(manifest, batch_size=48, buckets=["1024x1024"])) == 2


def test_batches_that_a_transform_makes_large_keep_within_the_memory(labels, cores, monkeypatch):
    cores(6, 6)
    size, started, start = 1 << 20, [], Workers.start
    monkeypatch.setattr(defaults, "FORKED_BYTES", 0)
    monkeypatch.setattr(machine, "rank_memory", lambda: defaults.MEMORY_SHARE * 17 * size)
    monkeypatch.setattr(Workers, "start", lambda *given: started.append(0) or start(*given))
    stream = sp.TrainStream(labels, batch_size=4)
    stream.batch_transform = lambda _: (os.getpid(), torch.zeros(size, dtype=torch.uint8))
    with sp.Loader(stream, start_method="fork") as loader:
        taken = [(len(started) - n, pid) for n, (pid, _) in enumerate(loader.batches(30))]
    assert max(under_way for under_way, _ in taken) == 8  # before any was measured
    assert {under_way for under_way, _ in taken[10:]} == {4}
    assert len({pid for _, pid in taken[10:]}) == 4


def test_workers_get_equal_shares(manifest):
    stream = sp.TrainStream(manifest, batch_size=1, decode=False)
    stream.batch_transform = lambda _: os.getpid()
    with sp.Loader(stream, num_workers=3, start_method="fork") as loader:
        assert list(Counter(loader.batches(60)).values()) == [20] * 3


def test_ranks_share_a_containers_memory(tmp_path, monkeypatch):
    (tmp_path / "job").mkdir()
    for name, text in {"own": "0::/job", "job/memory.max": "max", "memory.max": "8000\n"}.items():
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(machine, "_CGROUPS", tmp_path)
    monkeypatch.setattr(machine, "_OWN_CGROUPS", tmp_path / "own")
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "4")
    assert machine.rank_memory() == 2000


def test_only_a_stream_with_work_to_do_gets_workers(manifest, cores):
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


def test_default_workers_resume_late_in_an_epoch_with_a_larger_batch(manifest):
    def loader(batch_size, **options):
        return sp.Loader(sp.TrainStream(manifest, batch_size=batch_size, buckets=32), **options)

    before, after = loader(2, num_workers=0), loader(16)
    seen = valid_keys(before.batches(40))
    after.load_state_dict(before.state_dict())
    with after:
        assert sorted(seen + valid_keys(after)) == [f"{number:05}" for number in range(101)]
