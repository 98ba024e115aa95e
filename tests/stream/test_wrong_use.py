"""Wrong use gets an error that names the cause."""

import os
from functools import partial

import numpy as np
import pytest
from support import shardpipe, write_shards, write_tar
from torch.utils.data import DataLoader

import shardpipe as sp


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"fields": {"caption": "text"}}, 'no sample has "text".* cls, jpg, txt'),
        ({"fields": ["jpg"]}, "fields maps names to extensions"),
        ({"fields": {"valid": "cls"}}, "key of every batch"),
        ({"fields": {"seg": sp.Mask("txt")}}, "must be a picture"),
        ({"buckets": ["512by512"]}, "Bad bucket '512by512'"),
        ({"buckets": "512"}, "buckets=512"),
        ({"buckets": (512, 768)}, "one size or several resolutions"),
        ({"buckets": []}, "empty"),
        ({"buckets": ["32x32", "64x64"]}, "same aspect ratio"),
        ({"buckets": sp.Buckets(["999x999"], upscale=False)}, "No picture is left.*upscale"),
        ({"rank": 2, "world_size": 2}, "rank 2 is outside a world of size 2"),
        ({"rank": 1}, "together"),
        ({"group": "dp"}, "process group"),
        ({"rank": 0, "world_size": 3, "global_batch_size": 16}, "16 is not a multiple.* 4 x 3"),
        ({"global_batch_size": 2}, "2 is not a multiple"),
        ({"batch_size": 0}, "batch_size must be at least 1"),
        ({"batch_size": {256: 4}, "buckets": [256, 512]}, r"tiers \[256\].*\[256, 512\]"),
        ({"batch_size": {32: 4, 64: 2}, "buckets": [32, 64], "global_batch_size": 8}, "every tier"),
        ({"crop": "centre"}, "crop must be 'center' or 'random'"),
        ({"shuffle": True}, "shuffle must be"),
        ({"cache_dir": 3}, "cache_dir must be a path"),
        ({"flip": np.ones(2)}, "flip must be True or False"),
        ({"batch_size": 10**30}, "A global batch has at most"),
        ({"transform": 3}, "transform must be a function"),
    ],
)
def test_a_bad_argument_fails_at_once(manifest, arguments, message):
    with pytest.raises(sp.ShardpipeError, match=message):
        sp.TrainStream(manifest, **{"batch_size": 4} | arguments)


def test_a_missing_or_empty_source_is_named(tmp_path):
    shards = write_shards(tmp_path, 4, 2)
    manifest = sp.build_manifest(shards, tmp_path / "m.json")
    os.remove(shards[1])
    (tmp_path / "empty").mkdir()
    for source, message in [
        (manifest, "train-001.tar: cannot open"),
        (shards, "train-001.tar: no such file"),
        (tmp_path / "other.json", "Cannot read the manifest"),
        (tmp_path / "empty", "holds no tar"),
        (write_tar(tmp_path / "none.tar", {}), "source is empty"),
        ([], "source is empty"),
    ]:
        with pytest.raises(sp.ShardpipeError, match=message):
            sp.ValStream(source, batch_size=1)


def test_pictures_that_will_not_stack_suggest_buckets(manifest):
    with pytest.raises(sp.ShardpipeError, match="buckets=512"):
        next(iter(sp.ValStream(manifest, batch_size=4)))


@pytest.mark.parametrize("kind", [sp.TrainStream, sp.ValStream])
@pytest.mark.parametrize("workers", [0, 1])
def test_a_dataloader_that_would_batch_again_is_refused(manifest, kind, workers):
    with pytest.raises(sp.ShardpipeError, match="batch_size=None"):
        next(iter(DataLoader(kind(manifest, batch_size=4, buckets=32), num_workers=workers)))


def test_only_the_transforms_of_a_stream_can_change(manifest):
    with pytest.raises(sp.ShardpipeError, match="batch_size cannot change"):
        sp.ValStream(manifest, batch_size=4).batch_size = 8


def test_a_small_dataset_in_large_batches_draws_a_warning_with_the_way_out(manifest):
    with pytest.warns(UserWarning, match="lose over a quarter.*sync_buckets=False"):
        sp.TrainStream(manifest, batch_size=8, buckets=32, rank=0, world_size=16)


def test_the_demo_says_when_a_folder_has_no_pictures(tmp_path):
    assert "holds 0" in shardpipe("demo", "--images", tmp_path, status=1).stderr


def test_the_warning_names_the_batch_size_of_the_tier_at_fault(manifest):
    with pytest.warns(UserWarning, match=r"batches of 50\. Use a smaller batch or more data"):
        sp.TrainStream(manifest, batch_size={8: 99, 16: 50}, buckets=[8, 16], sync_buckets=False)


@pytest.mark.parametrize("pattern", ["", "*.tar"])
def test_a_folder_of_two_splits_is_refused(tmp_path, pattern):
    write_shards(tmp_path, 4, 2)
    write_shards(tmp_path, 2, 1, "val")
    with pytest.raises(sp.ShardpipeError, match="1 of its 3 shards are named like val-000"):
        sp.build_manifest(tmp_path / pattern, tmp_path / "m.json")


def test_a_manifest_given_for_tars_is_recognised(manifest, tmp_path):
    with pytest.raises(sp.ShardpipeError, match="not a tar but a manifest"):
        sp.build_manifest(manifest, tmp_path / "m.json")


@pytest.mark.parametrize("kind", [sp.TrainStream, partial(sp.ValStream, resume=True)])
@pytest.mark.parametrize(
    "damage",
    [
        {"epoch": 10**30},
        {"epoch": -1},
        {"epoch": 1.5},
        {"phase": 10**30},
        {"progress": 3},
        {"progress": "999999999999999999@4"},
        {"progress": "1@999999999999999999"},
        {"progress": "1@4x999999999999 1@4"},
        {"progress": "1@4,5,6 1@4"},
        {"progress": "0@4 " * 100_000},
        {"format": [1]},
        {"samples": None},
    ],
)
def test_a_state_with_absurd_numbers_is_refused(manifest, kind, damage):
    stream = kind(manifest, batch_size=4, buckets=32, decode=False)
    with pytest.raises(sp.ShardpipeError, match="state"):
        stream.load_state_dict(stream.state_dict() | damage)
        next(iter(stream))


def test_a_skip_past_all_epochs_is_refused(manifest):
    loader = sp.Loader(sp.TrainStream(manifest, batch_size=4, decode=False))
    loader.skip(10**30)
    with pytest.raises(sp.ShardpipeError, match="past the last"):
        next(iter(loader))


def test_a_mix_shows_no_secret():
    urls = ["https://me:SECRET@host/a.tar", "https://host/b.tar?sig=SECRET", "pipe:get SECRET"]
    assert repr(sp.Mix({"a": (urls, 1), "b": (urls[1], 2)})) == (
        "Mix({'a': (['https://host/a.tar', 'https://host/b.tar', 'pipe:...'], 1), "
        "'b': ('https://host/b.tar', 2)}, epoch_size=None)"
    )
    for wrong in urls, {"a": urls[1]}, {"a": (1, urls[1])}:
        with pytest.raises(sp.ShardpipeError) as caught:
            sp.Mix(wrong)
        assert "SECRET" not in str(caught.value)


def test_a_loader_refuses_a_transform_and_an_absurd_prefetch(manifest):
    stream = sp.ValStream(manifest, batch_size=4)
    with pytest.raises(sp.ShardpipeError, match=r"loader\.stream\.transform"):
        sp.Loader(stream).transform = dict
    with pytest.raises(sp.ShardpipeError, match="prefetch is at most"):
        sp.Loader(stream, prefetch=10**30)
