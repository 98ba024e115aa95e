"""Ranks that disagree are refused, none waits for another, and an unknown rank is not guessed."""

import gc
import json
import sys
from itertools import islice
from pathlib import Path
from types import ModuleType, SimpleNamespace

import pytest
import torch.distributed as dist
from support import torchrun, valid_keys, write_shards
from torch.utils.data import DataLoader

import shardpipe as sp
from shardpipe.stream import topology


def refusal(stream, workers=0):
    batches = (
        DataLoader(stream, None, num_workers=1, multiprocessing_context="fork")
        if workers
        else stream
    )
    try:
        return "" if len(list(islice(batches, 3))) == 3 else "too few"
    except sp.ShardpipeError as error:
        return str(error)


def on_a_rank(folder):
    dist.init_process_group("gloo")
    rank, shards = dist.get_rank(), sorted(map(str, Path(folder).glob("*.tar")))
    alone = [dist.new_group([r]) for r in range(2)][rank]

    def train(source=shards, **options):
        return sp.TrainStream(source, **{"batch_size": 2, "decode": False} | options)

    cases = {
        "sound": lambda: refusal(train()),
        "alone": lambda: refusal(train(seed=rank, rank=0, world_size=1)),
        "own group": lambda: refusal(train(seed=rank, group=alone)),
        "one looks": lambda: rank or (next(iter(train(seed=7))) and 0),
        "one runs": lambda: rank or refusal(train(seed=8)),
        "sound again": lambda: refusal(train(seed=9)),
        "seed": lambda: refusal(train(seed=rank)),
        "given ranks": lambda: refusal(train(seed=rank, rank=rank, world_size=2)),
        "in workers": lambda: refusal(train(seed=rank), workers=1),
        "dataset": lambda: refusal(train(shards[rank::2])),
        "batch_size": lambda: refusal(sp.ValStream(shards, batch_size=1 + rank, decode=False)),
    }
    said = {}
    for name, case in cases.items():
        if said and list(said)[-1] == "sound again":
            topology.GRACE = 0
        with pytest.MonkeyPatch.context() as patch:
            if not topology.GRACE:  # each of these cases is a job of its own
                patch.setenv("TORCHELASTIC_RESTART_COUNT", name)
            said[name] = case()
        dist.barrier()
    Path(folder, f"{rank}.json").write_text(json.dumps(said))


def test_ranks_compare_what_decides_their_order(tmp_path):
    write_shards(tmp_path, 24, 2)
    torchrun(2, __file__, tmp_path)
    first, second = (json.loads((tmp_path / f"{rank}.json").read_text()) for rank in range(2))
    for name in "sound", "alone", "own group", "sound again":
        assert first[name] == second[name] == ""
    assert first["one runs"] == ""
    differing = {
        "seed": "seed",
        "given ranks": "seed",
        "dataset": "dataset",
        "batch_size": "batch_size",
    }
    if hasattr(dist.Store, "clone"):
        differing["in workers"] = "seed"
    for name, argument in differing.items():
        assert f"Ranks differ in their {argument}:" in first[name] + second[name]


def test_under_xla_the_rank_must_be_given(manifest, monkeypatch):
    monkeypatch.setitem(sys.modules, "torch_xla", ModuleType("torch_xla"))
    loader = sp.Loader(sp.TrainStream(manifest, batch_size=4, decode=False))
    for use in loader.__len__, lambda: next(iter(loader)):
        with pytest.raises(sp.ShardpipeError, match="rank= and world_size="):
            use()
    with pytest.raises(sp.ShardpipeError, match="distributed=False"):
        sp.Means().compute()
    given = sp.ValStream(manifest, batch_size=4, decode=False, rank=0, world_size=1)
    assert len(valid_keys(given)) == 101


def test_the_ranks_of_one_replica_under_accelerate_get_the_same_batches(manifest, monkeypatch):
    from accelerate.state import AcceleratorState

    expected = valid_keys(sp.ValStream(manifest, batch_size=4, decode=False, rank=1, world_size=2))
    config = SimpleNamespace(tp_size=2, cp_size=2)
    monkeypatch.setattr(AcceleratorState, "_shared_state", {"parallelism_config": config})
    monkeypatch.setattr("shardpipe.stream.topology.check_agreement", lambda *_: None)
    for name, value in {"is_initialized": True, "get_rank": 6, "get_world_size": 8}.items():
        monkeypatch.setattr(dist, name, lambda value=value: value)
    assert valid_keys(sp.ValStream(manifest, batch_size=4, decode=False)) == expected


if __name__ == "__main__":
    on_a_rank(sys.argv[1])
    gc.collect()
    dist.destroy_process_group()
