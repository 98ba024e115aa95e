"""A long validation pass gets workers unasked, and a script that counts on threads still works."""

import itertools
import logging
import multiprocessing
import os
import random
import sys
import threading
import warnings
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from support import valid_keys

import shardpipe as sp
from shardpipe import machine
from shardpipe.runtime.workers.snapshot import Snapshot
from shardpipe.stream import defaults

CALLS = 0


@pytest.fixture(autouse=True)
def _every_pass_is_long(monkeypatch):
    monkeypatch.setattr(machine, "rank_cores", lambda: 3)
    monkeypatch.setattr(defaults, "MIN_PASS_SECONDS", 0)
    monkeypatch.setattr(defaults, "FORK_SECONDS", 1e-9)


def loader_of(manifest, transform=None, **options):
    options = {"batch_size": 8, "fields": {"cls": "cls"}, "transform": transform} | options
    return sp.Loader(sp.ValStream(manifest, **options), start_method="fork")


def with_pid(sample):
    return sample | {"pid": os.getpid()}


def pids(batches):
    return {int(pid) for batch in batches for pid in batch["pid"]}


def test_workers_last_for_one_pass(manifest):
    before, loader = set(multiprocessing.active_children()), loader_of(manifest, with_pid)
    for _ in range(2):
        assert len(pids(loader) - {os.getpid()}) == 3
        assert set(multiprocessing.active_children()) <= before


def test_a_pass_sees_what_the_script_has_changed_since_the_last(manifest):
    config = SimpleNamespace(epoch=0)
    loader = loader_of(manifest, lambda sample: with_pid(sample) | {"epoch": config.epoch})
    for config.epoch in range(2):
        batches = list(loader)
        assert {int(epoch) for batch in batches for epoch in batch["epoch"]} == {config.epoch}
        assert os.getpid() not in pids(batches)


@pytest.mark.parametrize("first", ["00000", "00070"])
def test_a_side_effect_reaches_the_script_once_however_late_it_begins(manifest, first):
    seen = []

    def note(sample):
        if sample["__key__"] >= first:
            seen.append(sample["__key__"])
        return sample

    loader = loader_of(manifest, note)
    keys = valid_keys(loader)
    assert len(keys) == len(set(keys)) == loader.stats()["samples"] == 101
    assert seen == [key for key in keys if key >= first]
    assert "changes a variable" in loader.stats().advice


@pytest.mark.parametrize("kind", ["shared", "mapped", "large"])
def test_an_array_that_cannot_be_watched_counts_each_sample_once(manifest, tmp_path, kind):
    counts = {
        "shared": lambda: torch.zeros(101).share_memory_(),
        "mapped": lambda: np.memmap(tmp_path / "counts", "i4", "w+", shape=101),
        "large": lambda: np.zeros(1 << 22),
    }[kind]()

    def count(sample):
        counts[int(sample["__key__"])] += 1
        return sample

    list(loader_of(manifest, count))
    assert counts[:101].tolist() == [1] * 101


def test_what_a_transform_logs_warns_or_saves_comes_once(manifest, tmp_path, caplog):
    path, seen = str(tmp_path / "keys"), []

    def save(sample):
        with open(path, "a") as file:
            file.write("x")
        return seen.append(1) or sample

    list(loader_of(manifest, save))
    list(loader_of(manifest, lambda sample: logging.getLogger("mine").error("x") or sample))
    with pytest.warns(UserWarning) as warned:
        list(loader_of(manifest, lambda sample: warnings.warn("x", stacklevel=1) or sample))
    assert os.path.getsize(path) == caplog.messages.count("x") == len(warned) == 101


def test_a_fields_own_decoder_is_watched_too(manifest):
    seen = []
    list(loader_of(manifest, fields={"cls": sp.Field("cls", decode=seen.append)}))
    assert len(seen) == 101


def start_a_process(batch):
    (child := multiprocessing.get_context("fork").Process(target=int)).start()
    child.join()
    return batch


@pytest.mark.parametrize("transform", [lambda batch: (name for name in batch), start_a_process])
def test_what_a_worker_cannot_do_is_done_on_threads(manifest, transform):
    loader = loader_of(manifest, batch_size=40, batch_transform=transform)
    assert ["cls" in batch for batch in loader] == [True] * 3


def test_a_transforms_own_error_is_raised_as_on_threads(manifest):
    with pytest.raises(sp.ShardpipeError, match="ZeroDivisionError") as raised:
        list(loader_of(manifest, lambda sample: 1 / 0))
    assert isinstance(raised.value.__cause__, ZeroDivisionError)


def test_a_file_that_a_transform_writes_to_gets_every_line(manifest, tmp_path):
    with (tmp_path / "log").open("w") as log:
        list(loader_of(manifest, lambda sample: print(sample["__key__"], file=log) or sample))
    assert len((tmp_path / "log").read_text().split()) == 101


def count_in_a_global():
    global CALLS
    CALLS += 1


def count_in_a_module():
    MODULE.CALLS += 1


MODULE = sys.modules[__name__]


class Counting:
    total = 0

    def __init__(self):
        self.calls, self.lock = 0, threading.Lock()

    def count(self):
        with self.lock:
            self.calls += 1

    def count_in_the_class(self):
        type(self).total += 1


def changing(value, change):
    return lambda: change(value)


@pytest.mark.parametrize(
    "function",
    [
        count_in_a_global,
        lambda: count_in_a_global(),
        count_in_a_module,
        Counting().count,
        Counting().count_in_the_class,
        changing({"deep": [set()]}, lambda value: value["deep"][0].add(1)),
        changing(np.zeros(3), lambda value: value.fill(1)),
        changing(torch.zeros(3), lambda value: value.add_(1)),
        changing(torch.nn.BatchNorm1d(2), lambda value: value(torch.rand(3, 2))),
        changing(itertools.count(), next),
        changing(itertools.cycle("ab"), next),
        changing(random.Random(0), random.Random.random),
        changing(np.random.default_rng(0), lambda value: value.random()),
        changing(torch.Generator(), lambda value: torch.rand(1, generator=value)),
    ],
)
def test_a_snapshot_sees_a_change(function):
    snapshot = Snapshot([function])
    snapshot.check()
    function()
    with pytest.raises(sp.ShardpipeError, match="changes a variable"):
        snapshot.check()


@pytest.mark.parametrize(
    "function",
    [
        lambda: (random.random(), np.random.rand(), torch.rand(1), print(end="")),
        changing(torch.nn.Sequential(torch.nn.Linear(2, 2)), lambda value: value(torch.rand(2))),
        changing({"a": np.ones(3), "b": torch.ones(2).bfloat16()}, lambda value: value["a"] * 2),
        changing(Counting(), vars),
    ],
)
def test_reading_is_no_change(function):
    snapshot = Snapshot([function])
    function()
    snapshot.check()


def test_a_tensor_on_a_device_keeps_a_transform_in_the_trainer():
    with pytest.raises(sp.ShardpipeError, match="a tensor on meta"):
        Snapshot([torch.nn.Linear(2, 2, device="meta")])
