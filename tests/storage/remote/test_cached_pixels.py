"""A sample whose picture is in the pixel cache is not fetched again."""

import shutil

import pytest
from support import picture, sample, write_shards
from support.contents import contents

import shardpipe as sp

ARGUMENTS = {"batch_size": 8, "buckets": ["32x32"], "crop": "random", "flip": True}


@pytest.fixture(scope="module")
def expected(originals):
    """Three epochs."""
    with sp.Loader(sp.TrainStream(originals, **ARGUMENTS), num_workers=0) as loader:
        return [contents(loader) for _ in range(3)]


def loader_of(server, workers=0, device=None, **more):
    url, decode = f"{server.url}/train.json", sp.Decode(cache=True)
    remote = sp.Remote(urls=lambda name: f"{name}?signature=1")  # which cannot be pickled
    stream = sp.TrainStream(url, decode=decode, remote=remote, **ARGUMENTS, **more)
    server.log.clear()
    return sp.Loader(stream, num_workers=workers, device=device)


def fetched(server):
    return sum(seen.sent for seen in server.log)


@pytest.mark.parametrize("workers", [0, 2])
def test_only_the_first_epoch_is_fetched(server, expected, workers):
    with loader_of(server, workers) as loader:
        assert contents(loader) == expected[0]
        assert [contents(loader), contents(loader)] == expected[1:]
        assert loader.stats()["cache_hits"] == 240
    assert 0 < fetched(server) <= sum(tar.stat().st_size for tar in server.folder.glob("*.tar"))
    with loader_of(server, workers) as later:
        assert contents(later) == expected[0]
    assert not server.log


@pytest.mark.parametrize("workers", [0, 2])
def test_entries_that_are_lost_after_the_reads_were_planned(server, expected, tmp_path, workers):
    with loader_of(server, workers) as loader:
        assert contents(loader) == expected[0]
        for entry in sorted(tmp_path.glob("user-cache/pixels/??/*"))[::9]:
            entry.write_bytes(b"damaged")
        assert contents(loader) == expected[1]
        shutil.rmtree(tmp_path / "user-cache/pixels", ignore_errors=True)
        assert contents(loader) == expected[2]
        assert loader.stats()["samples"] == 360


def test_a_batch_that_is_made_again_keeps_its_turn_on_the_way_to_a_device(
    server, originals, tmp_path
):
    with loader_of(server) as loader:
        keys = [batch["__key__"] for batch in loader]
    for entry in sorted(tmp_path.glob("user-cache/pixels/??/*"))[::20]:
        entry.write_bytes(b"")
    with loader_of(server, device="meta") as loader:
        assert [batch["__key__"] for batch in loader if batch["image"].is_meta] == keys


@pytest.mark.parametrize(
    "arguments",
    [
        {"buckets": ["40x40"], "crop": sp.RandomResizedCrop()},
        {"fields": {"views": sp.Picture("jpg", size=40, crop=sp.RandomResizedCrop(), views=2)}},
    ],
)
def test_a_random_box_is_fetched_only_for_a_new_shrink(server, tmp_path, arguments):
    def members(number, prefix):
        return sample(number) | {f"{number:05}.jpg": picture(200, 180, number)}

    shards = write_shards(server.folder, 16, 1, "large", make=members)
    local = sp.build_manifest(shards, server.folder / "large.json")

    def run(source, cache):
        stream = sp.TrainStream(source, batch_size=4, decode=sp.Decode(cache=cache), **arguments)
        server.log.clear()
        with sp.Loader(stream, num_workers=0) as loader:
            return [contents(loader) for _ in range(4)], loader.stats().get("cache_misses")

    expected, _ = run(local, False)
    batches, misses = run(f"{server.url}/large.json", True)
    assert batches == expected and 16 < misses <= 3 * 16
    stream = sp.TrainStream(
        f"{server.url}/large.json", batch_size=4, decode=sp.Decode(cache=True), **arguments
    )
    (server.folder / "large-000.tar").unlink()  # so that any read would fail
    with sp.Loader(stream, num_workers=0) as later:
        assert [contents(later) for _ in range(4)] == expected


def test_a_cache_that_is_too_small_for_both_pixels_and_ranges(server, expected, tmp_path):
    with loader_of(server, cache_dir=tmp_path / "small", cache_size=400_000) as loader:
        assert [contents(loader) for _ in range(3)] == expected
        assert 40 < loader.stats()["cache_hits"] < 200
    files = [path for path in (tmp_path / "small").rglob("*") if path.is_file()]
    assert sum(path.stat().st_size for path in files) < 400_000


def test_a_score_in_the_manifest_does_not_have_the_captions_fetched_again(server, tmp_path):
    stream = sp.ValStream(f"{server.url}/train.json", batch_size=8, buckets=["32x32"])
    data = sp.precompute(stream, lambda b: {"score": b["image"].sum((1, 2, 3))}, tmp_path / "out")
    fields, decode = {"image": "jpg;png", "txt": "txt", "score": "score"}, sp.Decode(cache=True)
    scores = dict(zip(data.keys(), data.column("score").tolist(), strict=True))
    stream = sp.TrainStream(data, fields=fields, decode=decode, **ARGUMENTS)
    with sp.Loader(stream, num_workers=0) as loader:
        for _ in range(2):
            for batch in loader:
                assert batch["score"].tolist() == [scores[key] for key in batch["__key__"]]
    server.log.clear()
    again = sp.TrainStream(data, fields=fields, decode=decode, **ARGUMENTS)
    with sp.Loader(again, num_workers=0) as loader:
        assert contents(loader)
    assert fetched(server) <= 3  # a byte of each shard, to see that it is there
