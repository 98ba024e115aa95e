"""A sample that fails stops the run by name, or becomes a filler on any topology."""

import json

import pytest
import torch
from support import picture, sample, valid_keys, write_shards, write_tar
from support.reading import flip, index, refusal

import shardpipe as sp

BUCKETS = ["32x32", "40x24", "24x40"]
CUT, MISLABELLED, REJECTED = range(0, 48, 5), (1, 2, 3), (7, 47)
BAD = {f"{number:05}" for number in (*CUT, *MISLABELLED, *REJECTED)}

pytestmark = pytest.mark.filterwarnings("ignore:.*pictures lose")


def damaged(number, prefix=""):
    files, key = sample(number), f"{number:05}"
    if number in CUT:
        files[f"{key}.jpg"] = files[f"{key}.jpg"][:-100]
    if number in MISLABELLED:
        files[f"{key}.cls"] = b"cat"
    return files


def picky(sample):
    if int(sample["__key__"]) in REJECTED:
        raise KeyError("no such token")
    return sample


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    folder = tmp_path_factory.mktemp("damaged")
    return index(folder, *write_shards(folder, 48, 3, make=damaged))


def epoch(source, stream=sp.TrainStream, workers=0, **options):
    options = {"buckets": BUCKETS, "on_error": "skip", "transform": picky} | options
    with sp.Loader(stream(source, **options), num_workers=workers) as loader:
        return list(loader)


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize(
    ("number", "cause"),
    [
        (5, ".jpg: picture is cut short."),
        (1, ".cls: label 'cat' is not"),
        (7, "transform raised KeyError('no such token')."),
    ],
)
def test_raise_names_shard_key_cause_and_the_way_out(tmp_path, number, cause, workers):
    shard = write_tar(tmp_path / "a.tar", sample(4) | damaged(number))
    message = refusal(epoch, shard, sp.ValStream, workers, batch_size=2, on_error="raise")
    assert f'{shard}: sample "{number:05}": {cause}' in message
    assert 'on_error="skip"' in message


def test_a_failure_gives_its_row_to_a_sound_sample_that_is_not_in_the_step(source):
    planned = epoch(source, batch_size=4, decode=False, transform=None)
    for plan, batch in zip(planned, epoch(source, batch_size=4), strict=True):
        assert batch["valid"].tolist() == [key not in BAD for key in plan["__key__"]]
        assert valid_keys([batch]) == [key for key in plan["__key__"] if key not in BAD]
        assert len(set(batch["__key__"]) - BAD) == 4
        assert batch["txt"] == [f"caption {int(key)}" for key in batch["__key__"]]


def test_a_failure_does_not_make_the_sound_rows_again(source):
    seen = []
    options = {"buckets": BUCKETS, "on_error": "skip", "transform": lambda s: seen.append(1) or s}
    batches = list(sp.ValStream(source, batch_size=8, **options))
    assert len(seen) == sum(len(batch["valid"]) for batch in batches)


@pytest.mark.parametrize(("ranks", "workers"), [(1, 2), (2, 0), (8, 0)])
def test_fillers_are_the_same_on_any_topology(source, ranks, workers):
    split = {"batch_size": 8 // ranks, "world_size": ranks, "workers": workers, "crop": "random"}
    parts = [epoch(source, rank=rank, **split) for rank in range(ranks)]
    for whole, *pieces in zip(epoch(source, batch_size=8, crop="random"), *parts, strict=True):
        assert [key for piece in pieces for key in piece["__key__"]] == whole["__key__"]
        for name in "valid", "image", "cls":
            assert torch.equal(torch.cat([piece[name] for piece in pieces]), whole[name])


def test_validation_ranks_stay_in_step_and_see_each_sound_sample_once(source):
    parts = [epoch(source, sp.ValStream, batch_size=4, rank=r, world_size=3) for r in range(3)]
    assert len(set(map(len, parts))) == 1
    keys = sorted(key for part in parts for key in valid_keys(part))
    assert keys == sorted({f"{number:05}" for number in range(48)} - BAD)


def test_failures_are_logged_and_counted_outside_the_state(source, caplog):
    options = {"batch_size": 8, "buckets": BUCKETS}
    stream = sp.TrainStream(source, on_error="skip", transform=picky, **options)
    with sp.Loader(stream, num_workers=1) as loader:
        list(loader)
    assert loader.stats()["skipped"] == len(BAD)
    assert sorted(message.split('"')[1] for message in caplog.messages) == sorted(BAD)
    untroubled = sp.Loader(sp.TrainStream(source, **options))
    untroubled.skip(len(untroubled))
    assert json.dumps(loader.state_dict()) == json.dumps(untroubled.state_dict())


def test_a_changed_member_is_skipped_like_any_other_failure(tmp_path):
    manifest = index(tmp_path, shard := write_tar(tmp_path / "a.tar", sample(0) | sample(7)))
    flip(shard, b"caption 0")
    (batch,) = sp.ValStream(manifest, batch_size=2, buckets=BUCKETS, on_error="skip")
    assert (batch["txt"], batch["valid"].tolist()) == (["caption 7"] * 2, [False, True])


def test_past_the_set_share_the_run_stops(source):
    stream = sp.TrainStream(source, batch_size=8, buckets=BUCKETS, on_error=sp.Skip(limit=0.02))
    with sp.Loader(stream) as loader:
        assert "past the limit of 2%" in refusal(list, loader.batches(100))


@pytest.mark.parametrize("buckets", [None, "stored", BUCKETS])
def test_an_endless_stream_of_nothing_but_failures_stops(tmp_path, buckets):
    shard = write_tar(tmp_path / "a.tar", {f"{i}.jpg": picture(48, 48)[:-100] for i in range(4)})
    stream = sp.TrainStream(shard, batch_size=2, buckets=buckets, on_error="skip")
    assert "picture is cut short" in refusal(next, iter(stream))
