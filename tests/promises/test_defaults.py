"""The workers that a loader chooses, and the memory that it has for them, change no batch."""

import pytest
import torch
from support import sample, write_shards
from support.contents import contents

import shardpipe as sp
from shardpipe import machine
from shardpipe.stream import defaults


def with_noise(sample):
    return sample | {"noise": torch.rand(2)}


@pytest.mark.parametrize("memory", [1, 1 << 34])
@pytest.mark.parametrize("kind", [sp.TrainStream, sp.ValStream])
def test_the_defaults_give_the_batches_of_one_thread(tmp_path, monkeypatch, kind, memory):
    def make(number, prefix):
        return sample(number) | ({"00007.cls": b"seven"} if number == 7 else {})

    monkeypatch.setattr(machine, "rank_cores", lambda: 3)
    monkeypatch.setattr(machine, "rank_memory", lambda: memory)
    monkeypatch.setattr(defaults, "MIN_PASS_SECONDS", 0)
    monkeypatch.setattr(defaults, "FORK_SECONDS", 1e-9)
    source = sp.build_manifest(write_shards(tmp_path, 30, 2, make=make), tmp_path / "m.json")
    options = {"buckets": 32, "crop": "random", "transform": with_noise, "on_error": "skip"}
    plain = sp.Loader(kind(source, batch_size=4, **options), num_workers=0, threads=1)
    with plain, sp.Loader(kind(source, batch_size=4, **options), start_method="fork") as loader:
        for _ in range(2):
            assert contents(loader) == contents(plain)
            assert loader.state_dict() == plain.state_dict()
        assert loader.stats()["skipped"] == 2
        assert loader._runner.settings.workers == (1 if memory == 1 else 3)
