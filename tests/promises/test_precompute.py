"""Whatever the ranks and the kills, `precompute` stores each sample once, with the same values."""

import os
import random
import signal
import sys
from itertools import count

import pytest
from support import torchrun, valid_keys
from support.precomputing import (
    OPTIONS,
    Counting,
    by_a_loop,
    by_key,
    die,
    encode,
    exit_codes,
    keys_in_tars,
    rows,
    stored,
)

import shardpipe as sp
from shardpipe.precomputing import parts, run
from shardpipe.writing import output as outputs

KILLED, GAVE_UP = -signal.SIGKILL, 7


@pytest.fixture(scope="module")
def expected(manifest):
    return by_key(by_a_loop(sp.ValStream(manifest, **OPTIONS)))


@pytest.fixture(autouse=True)
def _small_shards(monkeypatch):
    monkeypatch.setattr(parts, "SHARD_BYTES", 20_000)  # about seven samples


def work(manifest, output, batch_size=4, function=encode, message=""):
    """The functions here differ only in when they die."""
    stream = sp.ValStream(manifest, **OPTIONS | {"batch_size": batch_size})
    try:
        assert len(sp.precompute(stream, function, output, same_function=True)) == 101
    except sp.ShardpipeError as error:
        assert "Nothing was added" in str(error) and message in str(error)
        sys.exit(GAVE_UP)


def be_impatient():
    run.SILENCE, os.environ["SHARDPIPE_PATIENCE"] = 0, "0.2"


def die_at(moment):
    """Before and after each step that makes a file whole, or gives it its name."""
    moments = count()

    def mortal(step):
        def call(*arguments):
            if next(moments) == moment:
                die()
            result = step(*arguments)
            return die() if next(moments) == moment else result

        return call

    outputs._sync, parts._write_tar = mortal(outputs._sync), mortal(parts._write_tar)


@pytest.mark.parametrize("seed", range(2))
def test_kills_and_other_world_sizes_change_nothing(manifest, expected, tmp_path, seed):
    draws = random.Random(seed)
    for moments in zip(*[iter(draws.sample(range(10, 20), 10))] * 3, strict=False):
        world_size, batch_size = draws.randint(1, 3), draws.randint(2, 5)

        def doomed(rank, moments=moments, batch_size=batch_size):
            be_impatient()
            die_at(moments[rank])
            work(manifest, tmp_path, batch_size)

        assert KILLED in exit_codes(world_size, doomed) or len(keys_in_tars(tmp_path)) == 101
        assert len(set(keys := keys_in_tars(tmp_path))) == len(keys) > 0

    assert exit_codes(2, lambda rank: work(manifest, tmp_path)) == [0, 0]
    assert stored(tmp_path / "manifest.json") == expected
    assert keys_in_tars(tmp_path) == [row["__key__"] for row in expected]
    assert not list(tmp_path.rglob("*.tmp"))


@pytest.mark.parametrize("dead", [0, 1])
def test_no_rank_waits_for_a_dead_one_and_little_is_done_twice(manifest, expected, tmp_path, dead):
    def mortal(batch):
        return die() if len(function.keys) >= 30 else encode(batch)

    def one_dies(rank):
        be_impatient()
        work(manifest, tmp_path, 2, function if rank == dead else encode, f"rank(s) {dead} have")

    function = Counting(mortal)
    assert exit_codes(2, one_dies) == [KILLED if rank == dead else GAVE_UP for rank in range(2)]
    work(manifest, tmp_path, function=(rest := Counting()))
    never_begun = [51, 50][dead] - 30
    assert never_begun < len(rest.keys) <= never_begun + 10  # a shard, and a batch
    assert stored(tmp_path / "manifest.json") == expected


def test_under_torchrun_every_rank_gets_the_whole_result(manifest, expected, tmp_path):
    (tmp_path / "job.py").write_text(
        "import sys, shardpipe as sp\n"
        "from support.precomputing import OPTIONS, Counting\n"
        "stream, function = sp.ValStream(sys.argv[1], **OPTIONS), Counting()\n"
        "data = sp.precompute(stream, function, sys.argv[2])\n"
        "sys.stdout.write(f'{len(function.keys)} of {len(data)}\\n')\n"
    )
    done = torchrun(2, tmp_path / "job.py", manifest, tmp_path / "out")
    assert sorted(done.stdout.splitlines()) == ["50 of 101", "51 of 101"]
    assert stored(tmp_path / "out/manifest.json") == expected


def test_training_on_latents_is_exact_and_resumes_on_a_result_made_otherwise(manifest, tmp_path):
    work(manifest, tmp_path / "a", batch_size=7)
    assert exit_codes(2, lambda rank: work(manifest, tmp_path / "b")) == [0, 0]

    def loader(name, rank, world_size):
        arguments = {"batch_size": 4 // world_size, "rank": rank, "world_size": world_size}
        source = tmp_path / name / "manifest.json"
        stream = sp.TrainStream(source, buckets=sp.Buckets.by("latent"), **arguments)
        return sp.Loader(stream, num_workers=0)

    with loader("a", 0, 1) as whole:
        first, state, rest = list(whole.batches(5)), whole.state_dict(), list(whole)
    assert sorted(valid_keys(first + rest)) == [f"{n:05}" for n in range(101)]
    halves = []
    for rank in range(2):
        with loader("b", rank, 2) as half:
            half.load_state_dict(state)
            halves.append(list(half))
    assert [rows(step) for step in zip(*halves, strict=True)] == [rows([batch]) for batch in rest]
