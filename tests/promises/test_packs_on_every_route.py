"""Packed batches are the same with workers, a DataLoader, the pixel cache and a device."""

import json
from itertools import islice

import numpy as np
import pytest
from support import picture, valid_keys, write_tar
from support.decoding import check_batch, count_decoded, needs_nvimgcodec
from support.groups import npy
from torch.utils.data import DataLoader

import shardpipe as sp

BAD = 7
TOKENS = {"tokens": sp.Field("npy", collate="concat")}
FIELDS = [
    TOKENS | {"images": "*.jpg"},
    TOKENS | {name: sp.Field(f"{name}.jpg", optional=True) for name in "012"},
]
every_seed = pytest.mark.parametrize("seed", range(4))


@pytest.fixture(scope="module")
def chats(tmp_path_factory):
    """Each has 0 to 3 images, and one of those is cut short."""
    folder, rng, members = tmp_path_factory.mktemp("chats"), np.random.default_rng(0), {}
    for number in range(30):
        members[f"{number}.npy"] = npy(np.full(rng.integers(1, 20), number))
        for place in range(number % 4):
            image = picture(*rng.integers(20, 50, 2).tolist(), number)
            members[f"{number}.{place}.jpg"] = image[:-40] if (number, place) == (BAD, 1) else image
    return sp.build_manifest(write_tar(folder / "chats.tar", members), folder / "chats.json")


def stream(chats, seed, **more):
    """An even seed trains, and an odd one validates."""
    rng = np.random.default_rng(seed)
    arguments = {
        "batch_size": 1 + seed // 2,
        "buckets": sp.Packs("tokens", int(rng.integers(50, 80))),
        "crop": sp.NativeSize(16),
        "fields": FIELDS[seed // 2],
        "on_error": "skip",
    }
    if seed % 2:
        return sp.ValStream(chats, **arguments | more)
    return sp.TrainStream(chats, seed=seed, **arguments | more)


def epoch_of(source, num_workers=0):
    with sp.Loader(source, num_workers=num_workers) as loader:
        return list(loader)


def check_same(batches, expected, close=()):
    for ours, theirs in zip(batches, expected, strict=True):
        check_batch(ours, theirs, "cpu", close=close)


@every_seed
def test_workers_and_a_dataloader_give_the_same_packs(chats, seed):
    expected = epoch_of(stream(chats, seed))
    assert sorted(map(int, valid_keys(expected))) == [n for n in range(30) if n != BAD]
    if seed in (0, 3):
        batches = epoch_of(stream(chats, seed), num_workers=2)
    else:
        stock = DataLoader(stream(chats, seed), batch_size=None, num_workers=2)
        batches = islice(stock, len(expected))
    check_same(batches, expected)


@every_seed
def test_the_pixel_cache_gives_the_same_packs(chats, seed, tmp_path):
    cached = stream(chats, seed, decode=sp.Decode(cache=True), cache_dir=tmp_path)
    with (
        sp.Loader(cached, num_workers=0) as ours,
        sp.Loader(stream(chats, seed), num_workers=0) as plain,
    ):
        check_same([*ours, *ours], [*plain, *plain])
        assert ours.stats()["cache_hits"] > 30


def test_cached_images_keep_their_places_among_other_members_of_a_list(tmp_path):
    members = {"a.m0.jpg": picture(16, 32), "a.m1.txt": b"between", "a.m2.jpg": picture(48, 16)}
    options = {"batch_size": 1, "crop": sp.NativeSize(16), "fields": {"parts": "m*"}}
    tar, cache = write_tar(tmp_path / "a.tar", members), sp.Decode(cache=True)
    with sp.Loader(sp.ValStream(tar, decode=cache, cache_dir=tmp_path, **options)) as loader:
        check_same([*loader, *loader], 2 * list(sp.ValStream(tar, **options)))
        assert loader.stats()["cache_hits"] == 2


@needs_nvimgcodec
@every_seed
def test_decoding_on_a_device_gives_the_same_packs(chats, seed, monkeypatch):
    expected, decoded = epoch_of(stream(chats, seed)), count_decoded(monkeypatch)
    batches = epoch_of(stream(chats, seed, decode=sp.Decode(device="cpu")))
    check_same(batches, expected, close=("images", *"012"))
    assert sum(decoded) > 30


@pytest.mark.parametrize(("seed", "world_size"), [(1, 3), (3, 2)])
def test_a_validation_pass_resumes_at_every_step(chats, seed, world_size):
    for rank in range(world_size):
        options = {"rank": rank, "world_size": world_size, "resume": True}
        expected = epoch_of(stream(chats, seed, **options))
        assert len(expected) > 1
        for step in range(1, len(expected)):
            first = stream(chats, seed, **options | {"rank": 0})
            list(islice(first, step))
            resumed = stream(chats, seed, **options)
            resumed.load_state_dict(json.loads(json.dumps(first.state_dict())))
            check_same(resumed, expected[step:])
