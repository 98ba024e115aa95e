"""What a loader starts, keeps and leaves behind."""

import gc
import os
import signal
import subprocess
import sys
import threading
import time
from itertools import islice
from pathlib import Path

import psutil
import pytest
from support import ROOT, run, valid_keys

import shardpipe as sp


def train(manifest, workers, **arguments):
    stream = sp.TrainStream(manifest, batch_size=16, buckets=128, **arguments)
    return sp.Loader(stream, num_workers=workers)


def holdings():
    """Live children, our threads, and mapped slabs."""
    gc.collect()
    me = psutil.Process()
    maps = me.memory_maps(grouped=False) if hasattr(me, "memory_maps") else []
    return (
        {child.pid for child in me.children()},
        {thread for thread in threading.enumerate() if thread.name.startswith("shardpipe")},
        {region.addr for region in maps if "memfd:shardpipe" in region.path},
    )


def eventually(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def tag(sample):
    return sample | {"pid": os.getpid()}


def test_a_for_goes_on_to_the_end_of_the_epoch(manifest):
    loader = train(manifest, 0)
    assert len(loader) == loader.stream.steps_per_epoch == 7
    keys = valid_keys(loader.batches(2))
    rest = list(loader)
    assert len(rest) == 5 and loader.epoch == 1 and len({*keys, *valid_keys(rest)}) == 101
    assert len(list(loader.batches(17))) == 17 and loader.epoch == 3


def test_training_prefetches_across_the_end_of_an_epoch(manifest, tmp_path):
    def note(batch):
        with (tmp_path / "made").open("a") as file:
            file.write("x")
        return batch

    with train(manifest, 1, batch_transform=note) as loader:
        count = len(list(loader))
        eventually(lambda: len((tmp_path / "made").read_text()) == count + 2)


def test_validation_starts_late_keeps_its_workers_and_holds_no_batch(manifest):
    before = holdings()
    stream = sp.ValStream(manifest, batch_size=16, buckets=128, transform=tag)
    with sp.Loader(stream, num_workers=2) as loader:
        iter(loader)
        assert len(loader) > 2 and holdings() == before
        passes = []
        for _ in range(2):
            passes.append({(key, int(b["pid"][0])) for b in loader for key in b["__key__"]})
            assert holdings()[2] == before[2]
        workers = holdings()[0] - before[0]
        assert {pid for found in passes for _, pid in found} == workers and len(workers) == 2
        assert len(passes[0]) == len(passes[1]) == 101
        next(iter(loader))
        assert len(valid_keys(loader)) == 101, "a pass starts at the beginning"


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("ending", ["break", "raise", "close", "drop"])
def test_nothing_is_left_behind(manifest, workers, ending, capfd):
    before, loader = holdings(), train(manifest, workers)

    def loop():
        for number, _ in enumerate(loader):
            assert len(holdings()[0] - before[0]) == workers
            if number == 1 and ending == "break":
                break
            if number == 1 and ending == "raise":
                raise KeyError

    try:
        loop()
    except KeyError:
        assert ending == "raise"
    if ending == "close":
        loader.close()
        loader.close()
    if ending == "drop":
        loader = None
    assert holdings() == before
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize("workers", [0, 2])
def test_it_goes_on_after_close_with_another_transform(manifest, workers):
    expected = [batch["__key__"] for batch in train(manifest, 0).batches(4)]
    with train(manifest, workers) as loader:
        batches = list(loader.batches(2))
        loader.close()
        loader.stream.transform = tag
        batches += loader.batches(2)
    assert [batch["__key__"] for batch in batches] == expected
    assert ["pid" in batch for batch in batches] == [False, False, True, True]


@pytest.mark.parametrize("workers", [0, 1])
def test_any_view_of_a_batch_may_be_kept(manifest, workers):
    stream = sp.TrainStream(manifest, batch_size=8, buckets=256)
    with sp.Loader(stream, num_workers=workers) as loader:
        views = (batch["image"][3].numpy() for batch in loader.batches(60))
        kept = [(view, view.copy()) for view in islice(views, 0, None, 2)]
    assert all((view == copy).all() for view, copy in kept)


def test_a_killed_worker_is_an_error_that_loses_nothing(manifest):
    with train(manifest, 2, transform=tag) as loader:
        keys = []
        with pytest.raises(sp.ShardpipeError, match=r"SIGKILL.*memory"):
            for number, batch in enumerate(loader):
                keys += valid_keys([batch])
                if number == 0:
                    os.kill(int(batch["pid"][0]), signal.SIGKILL)
        keys += valid_keys(loader)
    assert len(keys) == len(set(keys)) == 101


@pytest.mark.parametrize("workers", [0, 1])
def test_an_error_in_a_transform_names_the_sample(manifest, workers):
    loader = train(manifest, workers, transform=lambda sample: sample["missing"])
    with pytest.raises(sp.ShardpipeError, match=r'train-00\d\.tar: sample "\d+": .*KeyError'):
        next(iter(loader))
    assert loader.state_dict()["progress"] == ""


def test_a_transform_that_cannot_be_pickled_is_explained(manifest):
    stream = sp.TrainStream(manifest, batch_size=1, transform=lambda sample: sample)
    with pytest.raises(sp.ShardpipeError, match="pickled"):
        next(iter(sp.Loader(stream, num_workers=1, start_method="spawn")))


SCRIPT = """
import sys, time, psutil, shardpipe as sp

if __name__ == "__main__":
    manifest, wait, *methods = sys.argv[1:]
    loaders = []
    for method in methods:
        stream = sp.TrainStream(manifest, batch_size=16, buckets=["64x48"])
        loaders.append(iter(sp.Loader(stream, num_workers=1, start_method=method)))
        print(int(next(loaders[-1])["image"].sum()))
    try:
        print(*(child.pid for child in psutil.Process().children(recursive=True)), flush=True)
        time.sleep(int(wait))
    except KeyboardInterrupt:
        pass
"""


def gone(pid):
    try:
        return psutil.Process(int(pid)).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_every_start_method_gives_the_same_and_exits_in_silence(manifest, tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    done = run(sys.executable, tmp_path / "script.py", manifest, 0, "fork", "spawn", "forkserver")
    *sums, children = done.stdout.splitlines()
    assert len(sums) == 3 and len(set(sums)) == 1 and done.stderr == ""
    eventually(lambda: all(map(gone, children.split())))


@pytest.mark.parametrize(("send", "sign"), [(os.killpg, signal.SIGINT), (os.kill, signal.SIGKILL)])
def test_workers_end_with_their_parent(manifest, tmp_path, send, sign):
    (script := Path(tmp_path, "script.py")).write_text(SCRIPT)
    parent = subprocess.Popen(
        [sys.executable, script, manifest, "100", "fork", "fork"],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        env=os.environ | {"PYTHONPATH": str(ROOT)},
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    children = [parent.stdout.readline() for _ in range(3)][-1].split()
    send(parent.pid, sign)
    assert parent.communicate() == (b"", b"") and len(children) == 2
    eventually(lambda: all(map(gone, children)))
