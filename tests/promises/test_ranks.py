"""Real ranks, and how a stream learns which one it is."""

import json
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from support import run, shardpipe, torchrun, valid_keys, write_shards

import shardpipe as sp


def test_two_ranks_train_and_validate_in_lockstep_on_one_shard(tmp_path):
    (shard,) = write_shards(tmp_path, 51, 1)
    torchrun(2, Path(__file__).with_name("ranks_script.py"), shard, tmp_path)
    first, second = (json.loads((tmp_path / f"{rank}.json").read_text()) for rank in range(2))
    everything = [f"{number:05}" for number in range(51)]
    for name in "train", "val":
        for mine, theirs in zip(first[name], second[name], strict=True):
            assert mine and theirs and sorted(mine + theirs) == everything
    assert first["train"][0] != first["train"][1] and first["val"][0] == first["val"][1]
    assert first["state"] == second["state"] and first["state"]["epoch"] == 2
    assert sorted(first["unsynced"] + second["unsynced"]) == everything
    assert first["alone"] == second["alone"] and sorted(first["alone"]) == everything
    assert first["stock"] + second["stock"] == first["alone"][:8]


def test_eight_processes_that_start_together_index_once(tmp_path):
    write_shards(tmp_path, 40, 4)
    script = (
        "import sys; from shardpipe.manifest.indexing import cached; real = cached.scan_all\n"
        "cached.scan_all = lambda *a, **k: print('indexing') or real(*a, **k)\n"
        "from shardpipe.manifest.source import open_source\n"
        "print(len(open_source(sys.argv[1])))"
    )
    with ThreadPoolExecutor(8) as pool:
        outputs = pool.map(lambda _: run(sys.executable, "-c", script, tmp_path).stdout, range(8))
    assert sorted("".join(outputs).split()) == ["40"] * 8 + ["indexing"]


@pytest.mark.parametrize(
    ("environment", "rank", "world_size"),
    [
        ({"RANK": "1", "WORLD_SIZE": "3"}, 1, 3),
        ({"SLURM_PROCID": "2", "SLURM_STEP_NUM_TASKS": "4"}, 2, 4),
        ({"OMPI_COMM_WORLD_RANK": "1", "OMPI_COMM_WORLD_SIZE": "2"}, 1, 2),
        ({"SLURM_PROCID": "0", "SLURM_NTASKS": "8"}, 0, 1),  # a batch script, without srun
    ],
)
def test_the_launcher_is_asked_late(manifest, monkeypatch, environment, rank, world_size):
    stream = sp.ValStream(manifest, batch_size=8, decode=False)
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    told = sp.ValStream(manifest, batch_size=8, decode=False, rank=rank, world_size=world_size)
    assert valid_keys(stream) == valid_keys(told)


def test_the_demo_trains_on_two_ranks_and_resumes_on_one():
    done = shardpipe("demo")
    assert done.stdout.count("400 samples seen, 400 distinct") == 3
    assert done.stdout.endswith("The two batches are the same.\n") and done.stderr == ""
