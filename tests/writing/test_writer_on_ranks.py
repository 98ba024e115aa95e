"""Each rank writes its own samples, and the manifest has those of all, or there is none."""

import os
import signal
import time

import pytest
from support.precomputing import die, exit_codes

import shardpipe as sp


def write(folder, keys, then=lambda: None, **options):
    with sp.Writer(folder, shard_size=10_240, **options) as out:
        for key in keys:
            out.write({"__key__": key, "txt": key}, {"rank": int(os.environ.get("RANK", 0))})
        then()
    return sp.Dataset(out.manifest)


def keys_of(rank, run=""):
    return [f"{run}{rank}-{n}" for n in range((12, 0, 3)[rank])]


def refusal(cause, *arguments, **options):
    os.environ["SHARDPIPE_PATIENCE"] = "1"
    with pytest.raises(sp.ShardpipeError, match=cause):
        write(*arguments, **options)


def test_every_rank_gets_all_samples_and_none_of_an_earlier_launch(tmp_path):
    for world_size, run in (3, "old"), (3, "new"), (2, "few"), (1, "one"):
        expected = [key for rank in range(world_size) for key in keys_of(rank, run)]

        def work(rank, run=run, expected=expected):
            time.sleep(0.1 * (rank == 2))
            data = write(tmp_path, keys_of(rank, run), overwrite=True)
            assert data.keys() == expected
            assert data.column("rank").tolist() == [int(key[3]) for key in expected]

        assert exit_codes(world_size, work) == [0] * world_size
        assert sp.Dataset(tmp_path).keys() == expected


def test_a_killed_rank_is_an_error_for_the_others(tmp_path):
    def work(rank):
        if rank == 2:
            write(tmp_path, keys_of(0), die)
        refusal(r"Rank\(s\) 2 of 3 gave no sign.*distributed=False", tmp_path, keys_of(rank))

    assert exit_codes(3, work) == [0, 0, -signal.SIGKILL]
    assert not (tmp_path / "manifest.json").exists()


def test_ranks_that_all_write_everything_are_refused(tmp_path):
    def work(rank):
        with pytest.raises(sp.ShardpipeError, match="have written the same samples"):
            write(tmp_path, keys_of(0))

    assert exit_codes(2, work) == [0, 0]
    assert not (tmp_path / "manifest.json").exists()


def test_a_rank_may_write_alone(tmp_path, monkeypatch):
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert write(tmp_path, ["a"], distributed=False).keys() == ["a"]
    assert (tmp_path / "shard-000000.tar").exists()
