"""Each rank writes its own samples, and the manifest has those of all, or there is none."""

import os
import signal
import time
import warnings
from collections import Counter

import pytest
from support.precomputing import die, exit_codes
from support.sounds import recording
from torch.utils.data import DistributedSampler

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


def test_ranks_that_write_everything_in_orders_of_their_own_are_refused(tmp_path):
    def work(rank):
        refused = pytest.raises(sp.ShardpipeError, match=r"4 sample.* repeat those of another")
        with refused, sp.Writer(tmp_path, shard_size=10_240) as out:
            for key in ("abcd", "acbd")[rank]:
                out.write({"__key__": key, "bin": bytes(3000)})

    assert exit_codes(2, work) == [0, 0]
    assert not (tmp_path / "manifest.json").exists()


def test_padding_that_has_a_shard_to_itself_is_no_fault(tmp_path):
    def work(rank):
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", sp.ShardpipeWarning)
            with sp.Writer(tmp_path, shard_size=1) as out:
                for n in DistributedSampler(range(3), 2, rank, shuffle=False):
                    out.write({"__key__": n, "cls": n}, {"n": n})

    assert exit_codes(2, work) == [0, 0]
    data = sp.Dataset(tmp_path / "manifest.json")
    assert data.column("n").tolist() == [data[i]["cls"] for i in range(len(data))] == [0, 2, 1]


@pytest.mark.parametrize("windows", [None, "json.scenes"])
def test_a_samplers_padding_comes_once_and_other_samples_under_one_key_stay(tmp_path, windows):
    def work(rank):
        numbers = list(DistributedSampler(range(10), 3, rank, shuffle=False))
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", sp.ShardpipeWarning)
            with sp.Writer(tmp_path, windows=windows) as out:
                for n in reversed(numbers):  # so that the samples after a copy move up
                    scenes = {"scenes": [{"start": 0, "end": 0.01}] * (n + 1)}
                    out.write({"__key__": n, "wav": sound, "json": scenes}, {"n": n})
                out.write({"__key__": "log", "cls": rank // 2}, {"odd": rank % 2})
        if rank == 0:
            copies, others = (str(warning.message) for warning in caught)
            assert '2 sample(s), such as "0", were written by several ranks' in copies
            assert '2 sample(s), such as "log", have the key of' in others

    sound = recording("wav", 0.1)
    assert exit_codes(3, work) == [0, 0, 0]
    with pytest.raises(sp.ShardpipeError, match=r"hold 2 sample.*Pass .*manifest\.json"):
        sp.Dataset(tmp_path)
    data = sp.Dataset(tmp_path / "manifest.json")
    assert " ".join(data.keys()) == "9 6 3 0 log 7 4 1 log 8 5 2 log"
    assert data.where("has('cls')").column("odd").tolist() == [0, 1, 0]
    data = data.where("has('wav')")
    assert data.column("n").tolist() == list(map(int, data.keys()))
    assert sp.verify(data, workers=1)["ok"]
    if windows:
        assert Counter(data.windows().column("n").tolist()) == {n: n + 1 for n in range(10)}


def test_a_rank_may_write_alone(tmp_path, monkeypatch):
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert write(tmp_path, ["a"], distributed=False).keys() == ["a"]
    assert (tmp_path / "shard-000000.tar").exists()
