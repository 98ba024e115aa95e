"""`shardpipe index --distributed` ends with the manifest that one process would write."""

import os
import signal
import subprocess
import sys

from support import ROOT, shardpipe, torchrun, write_shards

import shardpipe as sp


def files(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.is_file()}


def test_three_ranks_write_the_bytes_of_one_process(tmp_path):
    sp.build_manifest(write_shards(tmp_path / "data", 40, 8), tmp_path / "one/m.json")
    arguments = "index", tmp_path / "data", "-o", tmp_path / "three/m.json", "--distributed"
    done = torchrun(3, "-m", "shardpipe", *arguments)
    assert files(tmp_path / "three") == files(tmp_path / "one")
    assert done.stdout.count("40 samples in 8 shard(s)") == 1


def test_ranks_split_the_shards_and_a_killed_one_costs_only_its_unfinished_share(tmp_path):
    shards = write_shards(tmp_path / "data", 36, 9)
    sp.build_manifest(shards, tmp_path / "one/m.json")
    arguments = ["index", *shards, "-o", str(tmp_path / "many/m.json"), "--distributed"]

    def slurm(rank):
        return {"SLURM_PROCID": str(rank), "SLURM_STEP_NUM_TASKS": "3"}

    assert shardpipe(*arguments, env=slurm(1)).stdout == ""
    assert len(list((tmp_path / "many/m.scans").iterdir())) == 3

    # Rank 2 scans shard 2, and is killed while it reads shard 5.
    os.rename(shards[5], tmp_path / "aside")
    os.mkfifo(shards[5])
    environment = os.environ | slurm(2) | {"PYTHONPATH": str(ROOT)}
    rank = subprocess.Popen([sys.executable, "-m", "shardpipe", *arguments], env=environment)
    with open(shards[5], "wb"):
        rank.send_signal(signal.SIGKILL)
        rank.wait()
    os.replace(tmp_path / "aside", shards[5])
    assert not files(tmp_path / "many")

    assert "Scanned 5 of 9 shards" in shardpipe(*arguments, env=slurm(0)).stderr
    assert files(tmp_path / "many") == files(tmp_path / "one")


def test_it_needs_a_launcher(tmp_path):
    write_shards(tmp_path, 1, 1)
    done = shardpipe("index", tmp_path, "-o", tmp_path / "m.json", "--distributed", status=1)
    assert "needs a launcher" in done.stderr
