"""The loader says where time goes, and what it read."""

import io
import json
import time
from types import SimpleNamespace

import pytest
import torch
from support import sample, write_shards

import shardpipe as sp
from shardpipe import machine
from shardpipe.runtime.executors import RunSettings
from shardpipe.stream.stats import advise, stage_seconds


@pytest.fixture
def clock(monkeypatch):
    """The loader's clock, which moves only when a test says so."""
    clock = SimpleNamespace(now=0, perf_counter=lambda: clock.now)
    monkeypatch.setattr("shardpipe.stream.loader.time", clock)
    return clock


def test_a_new_loader_gives_plain_zeros(manifest):
    stats = sp.Loader(sp.ValStream(manifest, batch_size=8, buckets=32)).stats()
    names = "samples", "samples_per_second", "wait_share", "bytes_read", "retries", "skipped"
    stages = "reading", "decoding", "transform", "copying", "planning", "fetching"
    assert stats == dict.fromkeys([*names, "rejected", *(f"{s}_seconds" for s in stages)], 0)


@pytest.mark.parametrize("kind", [sp.TrainStream, sp.ValStream])
def test_time_is_split_between_waiting_and_the_loop(manifest, clock, kind):
    def take_a_second(batch):
        clock.now += 1
        return batch

    stream = kind(manifest, batch_size=10, fields={"c": "cls"}, batch_transform=take_a_second)
    with sp.Loader(stream, num_workers=0) as loader:
        for count in 1, 5, 1:
            for _ in loader.batches(count):
                clock.now += 3
            clock.now += 1000  # between loops
        assert loader.stats()["wait_share"] == 1 / 4
        assert loader.stats()["samples_per_second"] == 10 / 4


@pytest.mark.parametrize("num_workers", [0, 2])
def test_counts_are_of_what_was_handed_over(tmp_path, num_workers):
    def make(number, prefix):
        return sample(number) | ({"00007.cls": b"seven"} if number == 7 else {})

    manifest = sp.build_manifest(write_shards(tmp_path, 20, 2, make=make), tmp_path / "m.json")
    stream = sp.ValStream(manifest, batch_size=4, buckets=["32x32"], on_error="skip")
    with sp.Loader(stream, num_workers=num_workers) as loader:
        batches = iter(loader)
        next(batches)
        assert (loader.stats()["samples"], loader.stats()["skipped"]) == (4, 0)
        list(batches)
    stats = json.loads(json.dumps(loader.stats()))
    assert (stats["samples"], stats["skipped"], stats["retries"]) == (19, 1, 0)
    assert stats["bytes_read"] == sum(len(m) for n in range(20) for m in make(n, "").values())
    assert 0 < stats["wait_share"] <= 1


def test_fillers_are_not_samples(manifest):
    with sp.Loader(sp.TrainStream(manifest, batch_size=10, fields={"c": "cls"})) as loader:
        assert sum(len(batch["valid"]) for batch in loader) == 110
        assert loader.stats()["samples"] == 101


def doze(sample):
    time.sleep(0.002)
    return sample


@pytest.mark.parametrize("num_workers", [0, 2])
def test_every_stage_is_timed_wherever_it_runs(manifest, monkeypatch, num_workers):
    monkeypatch.setattr(machine, "rank_cores", lambda: 16)
    stream = sp.ValStream(manifest, batch_size=8, buckets=32, transform=doze)
    with sp.Loader(stream, num_workers=num_workers) as loader:
        list(loader)
    stats = loader.stats()
    assert stats["transform_seconds"] >= 101 * 0.002
    assert all(stats[f"{stage}_seconds"] > 0 for stage in ("reading", "copying", "planning"))
    assert stats["fetching_seconds"] == 0
    assert "of the work" in stats.advice
    assert stats.advice in str(stats)
    torch.save(stats, file := io.BytesIO())
    assert torch.load(io.BytesIO(file.getvalue()), weights_only=True) == stats


@pytest.mark.parametrize(
    ("stage", "workers", "wait_share", "advice"),
    [
        ("transform", 2, 0.01, "keeps up"),
        ("transform", 2, 0.5, "num_workers=16"),
        ("transform", 16, 0.5, "on the GPU"),
        ("decoding", 0, 0.5, "num_workers=16"),
        ("decoding", 2, 0.5, "cache=True"),  # their threads fill the cores
        ("reading", 16, 0.5, "fields="),
        ("copying", 16, 0.5, "uint8"),
        ("planning", 16, 0.5, "batch_size"),
        ("fetching", 2, 0.5, "cache_dir="),
    ],
)
def test_advice_names_the_setting(manifest, monkeypatch, stage, workers, wait_share, advice):
    monkeypatch.setattr(machine, "rank_cores", lambda: 16)
    stats = dict.fromkeys(stage_seconds({}), 1) | {f"{stage}_seconds": 8}
    stats |= {"samples": 1, "wait_share": wait_share}
    recipe = sp.ValStream(manifest, batch_size=8, buckets=32)._cursor.recipe
    assert advice in advise(stats, 10, recipe, RunSettings(workers=workers), None)
