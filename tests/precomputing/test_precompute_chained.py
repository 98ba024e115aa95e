"""A result beside its source: as the source of another call, and in a Timeline."""

import pytest
from support import valid_keys, write_shards
from support.precomputing import OPTIONS, encode, stored

import shardpipe as sp

SQUARES = {"batch_size": 2, "buckets": ["16x16"], "fields": {"image": "jpg"}}


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    folder = tmp_path_factory.mktemp("source")
    return sp.build_manifest(write_shards(folder, 10, 2), folder / "a.json")


@pytest.fixture(scope="module")
def latents(source):
    return sp.precompute(sp.ValStream(source, **OPTIONS), encode, source.parent / "latents")


def sizes(data):
    names = "original_size", "target_size", "crop_top_left", "flipped"
    return [[row.get(name) for name in names] for row in stored(data)]


def rate(batch):
    means = batch["image"].float().mean((2, 3))
    return {"embedding": means, "rating": means[:, :1]}


def describe(batch):
    return {"states": batch["valid"][:, None, None].repeat(1, 2, 2)}


@pytest.mark.parametrize(
    ("arguments", "function"),
    [
        (SQUARES, rate),
        ({"batch_size": 1, "fields": {"latent": "latent"}}, describe),
        ({"batch_size": 2, "fields": {"file": "jpg"}, "decode": False}, describe),
        (OPTIONS | {"fields": {"image": "jpg"}}, describe),
    ],
)
def test_a_later_call_keeps_the_latents_size_keys(latents, tmp_path, arguments, function):
    data = sp.precompute(sp.ValStream(latents, **arguments), function, tmp_path)
    assert sizes(data) == sizes(latents) and any(row[3][1] for row in sizes(data))


def test_latents_that_come_last_bring_their_size_keys(source, latents, tmp_path):
    data = sp.precompute(sp.ValStream(source, **SQUARES), rate, tmp_path / "a")
    data = sp.precompute(sp.ValStream(data, batch_size=2), describe, tmp_path / "b")
    stream = sp.ValStream(data, **OPTIONS, fields={"image": "jpg"})
    assert sizes(sp.precompute(stream, encode, tmp_path / "c")) == sizes(latents)


def test_latents_of_two_crops_are_refused(latents, tmp_path):
    with pytest.raises(sp.ShardpipeError, match="a sample has one set of size keys"):
        sp.precompute(sp.ValStream(latents, **SQUARES), lambda b: {"small": b["image"]}, tmp_path)


def test_a_returned_size_key_replaces_the_earlier_one(latents, tmp_path):
    def function(batch):
        return rate(batch) | {"original_size": [(7, 9)] * len(batch["valid"])}

    found = sizes(sp.precompute(sp.ValStream(latents, **SQUARES), function, tmp_path))
    assert all(row[0][1] == [7, 9] for row in found)
    assert [row[1:] for row in found] == [row[1:] for row in sizes(latents)]


def test_a_timeline_knows_the_sources_samples_in_a_result(source, latents, tmp_path):
    rated = sp.precompute(sp.ValStream(latents, **SQUARES), rate, tmp_path / "rated")
    saved = rated.where("rating >= 0").save(tmp_path / "saved.json")
    for first, then in (source, latents), (source, saved), (latents, rated), (rated, source):
        stream = sp.TrainStream(sp.Timeline({0: first, 3: then}), **SQUARES)
        assert sorted(valid_keys(sp.Loader(stream, num_workers=0))) == latents.keys()
