"""Arrays, patches and tiles with the other features."""

import json
from itertools import islice

import numpy as np
import pytest
import torch
from support import picture
from support.commands import printed, result
from support.contents import contents
from support.decoding import needs_nvimgcodec
from support.rasters import block_of, manifest_of, noise, npy, rows_of, tiff

import shardpipe as sp

VOLUME = {"image": sp.Array("npy", channels="first")}
SHAPES = [(2, 9, 12, 14), (2, 4, 20, 5)]


@pytest.fixture
def photos(tmp_path):
    samples = [{"jpg": picture(56, 40, seed), "json": b"[[3, 50]]"} for seed in range(4)]
    return manifest_of(tmp_path, samples)


@pytest.fixture
def volumes(tmp_path):
    return manifest_of(tmp_path, [{"npy": npy(noise(shape))} for shape in SHAPES])


@pytest.fixture
def bands(tmp_path):
    data = tiff(noise((13, 40, 48)), photometric="minisblack", planarconfig="separate")
    return manifest_of(tmp_path, [{"tif": data}] * 2)


@pytest.mark.parametrize(
    "settings", [{"cache": True}, pytest.param({"device": "cpu"}, marks=needs_nvimgcodec)], ids=str
)
@pytest.mark.parametrize("cut", ["patch", "around", "tiles"])
def test_the_pixel_cache_and_a_device_give_the_same_patches(photos, settings, cut):
    fields = {"image": "jpg", "points": "json"}
    options = {"batch_size": 4, "flip": True, "fields": fields}
    if cut != "tiles":
        options["crop"] = sp.Patch(16, around="points" if cut == "around" else None)
    source = sp.Dataset(photos).windows(length=(16, 16)) if cut == "tiles" else photos
    expected = list(islice(sp.TrainStream(source, **options), 4))
    for row in rows_of(expected):
        whole = sp.Dataset(photos)[row["__key__"][0]]["image"].numpy()
        np.testing.assert_array_equal(row["image"], block_of(whole, row))
    with sp.Loader(
        sp.TrainStream(source, decode=sp.Decode(**settings), **options), num_workers=0
    ) as loader:
        for ours, theirs in zip(loader.batches(4), expected, strict=True):
            assert torch.equal(ours["image"], theirs["image"])
            assert torch.equal(ours["crop_start"], theirs["crop_start"])
        if "cache" in settings and cut == "patch":
            assert loader.stats()["cache_hits"]


def test_an_array_is_joined_into_a_mosaic_as_a_mask_is(tmp_path):
    samples = [{"npy": npy(noise((30 + n, 40, 2), "int16", n))} for n in range(4)]
    fields = {"image": sp.Array("npy", resize="nearest", fill=-1), "mask": sp.Mask("npy", fill=-1)}
    options = {"buckets": ["32x32"], "crop": sp.Mosaic(), "flip": True, "fields": fields}
    for batch in islice(sp.TrainStream(manifest_of(tmp_path, samples), batch_size=4, **options), 4):
        assert torch.equal(batch["image"], batch["mask"]) and len(batch["mosaic_keys"][0]) == 4


def test_an_array_is_kept_whole_under_native_size(bands):
    options = {"batch_size": 2, "crop": sp.NativeSize(14), "fields": {"image": sp.Array("tif")}}
    (batch,) = sp.ValStream(bands, **options)
    assert [image.shape for image in batch["image"]] == [(13, 42, 42)] * 2


def test_a_dataset_gives_the_bands_of_a_tiff_and_of_its_tile(bands):
    data = sp.Dataset(bands)
    np.testing.assert_array_equal(data[0]["image"], noise((13, 40, 48)))
    tile = data.windows(length=(16, 32))[3]["image"]
    np.testing.assert_array_equal(tile, noise((13, 40, 48))[:, 16:32, 16:])


def test_values_are_precomputed_for_each_tile(volumes, tmp_path):
    tiles = sp.Dataset(volumes).windows(length=(None, 6, 8, 8))
    stream = sp.ValStream(tiles, batch_size=4, fields=VOLUME)
    data = sp.precompute(stream, lambda b: {"half": b["image"].int() // 2}, tmp_path / "out")
    assert len(list(rows_of(sp.ValStream(data, batch_size=4)))) == len(tiles) == 8 + 3
    for row in rows_of(sp.ValStream(data, batch_size=4, fields=VOLUME | {"half": "half"})):
        assert torch.equal(row["image"].int() // 2, row["half"])


def test_a_patch_is_read_again_beside_its_precomputed_values(volumes, tmp_path):
    stream = sp.ValStream(volumes, batch_size=2, crop=sp.Patch((4, 4, 4)), fields=VOLUME)
    data = sp.precompute(stream, lambda b: {"half": b["image"].int() // 2}, tmp_path / "out")
    for row in rows_of(sp.TrainStream(data, batch_size=2, fields=VOLUME | {"half": "half"}), 2):
        assert torch.equal(row["image"].int() // 2, row["half"])


def test_a_transform_gets_each_patch_with_its_place(volumes):
    def check(sample):
        expected = block_of(noise(SHAPES[int(sample["__key__"])]), sample)
        return sample | {"same": np.array_equal(sample["image"], expected)}

    options = {"crop": sp.Patch((4, 6, 6)), "flip": True, "fields": VOLUME, "transform": check}
    assert all(row["same"] for row in rows_of(sp.TrainStream(volumes, batch_size=2, **options), 3))


def test_workers_give_the_same(tmp_path):
    source = manifest_of(tmp_path, [{"npy": npy(noise((600, 700, 2), seed=n))} for n in range(3)])
    options = {"batch_size": 2, "crop": sp.Patch(8), "fields": {"image": sp.Array("npy")}}
    with sp.Loader(sp.TrainStream(source, **options), num_workers=1) as loader:
        found = list(loader.batches(6))
    assert contents(found) == contents(islice(sp.TrainStream(source, **options), 6))


@pytest.mark.parametrize(
    ("source", "flags"),
    [
        (
            "volumes",
            ["--field", 'image=Array("npy", channels="first")', "--crop", "Patch((4,8,8))"],
        ),
        ("bands", ["--field", 'image=Array("tif")', "--buckets", "32"]),
        ("photos", ["--crop", "Patch(16)", "--flip"]),
    ],
)
def test_the_commands_take_them(request, tmp_path, source, flags):
    source = request.getfixturevalue(source)
    report = result("inspect", source, "--batch-size", 2, *flags)
    assert "will not stack" not in json.dumps(report["advice"])
    printed("inspect", source, "--batch-size", 2, *flags, "--html", page := tmp_path / "page.html")
    assert page.read_text().count("data:image/jpeg") >= 2


@pytest.mark.parametrize(
    ("length", "options", "message"),
    [
        ((None, 4, 4, 4), {"fields": None}, "no field is one"),
        ((None, 4, 4, 4), {"buckets": ["8x8"]}, "Drop buckets="),
        ((None, 4, 4, 4), {"crop": sp.Patch(4)}, "cannot be cut from tiles"),
        ((4, 4, 4, None), {}, "mark that axis with None"),
    ],
)
def test_tiles_that_would_come_wrong_are_refused(volumes, length, options, message):
    tiles = sp.Dataset(volumes).windows(length=length)
    with pytest.raises(sp.ShardpipeError, match=message):
        list(sp.ValStream(tiles, batch_size=1, **{"fields": VOLUME} | options))
