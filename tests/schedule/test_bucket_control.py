"""Tiers, limits, presets and stored shapes."""

import io

import numpy as np
import pytest
import safetensors.numpy
import torch
from PIL import Image
from support import picture, valid_keys, write_tar

import shardpipe as sp


def pictures(folder, sizes):
    members = {f"{w}x{h}-{i}.png": picture(w, h, i, "PNG") for i, (w, h) in enumerate(sizes)}
    return write_tar(folder / "a.tar", members)


def targets(batches):
    return {
        (key.partition("-")[0], f"{batch['image'].shape[3]}x{batch['image'].shape[2]}")
        for batch in batches
        for key in batch["__key__"]
    }


def test_the_usual_set_is_pinned():
    lying = [(256, 1024), (256, 960), (256, 896), (256, 832), (320, 768), (320, 704), (384, 640)]
    expected = {(512, 512), (448, 576), *lying}
    assert set(sp.Buckets.for_resolution(512).sizes) == expected | {s[::-1] for s in expected}


def test_step_and_ratio_limits():
    sizes = np.array(sp.Buckets.for_resolution(512, step=32, max_ratio=2).sizes)
    assert not (sizes % 32).any() and (sizes % 64).any() and (sizes.prod(axis=1) <= 512**2).all()
    assert (sizes.max(axis=1) / sizes.min(axis=1)).max() == 2


def test_presets_are_the_published_lists():
    sdxl, novelai = set(sp.Buckets.sdxl().sizes), set(sp.Buckets.novelai().sizes)
    assert len(sdxl) == 40 and {(1024, 1024), (704, 1344), (2048, 512), (1216, 832)} < sdxl
    lying = {(256, 1024), (320, 1024), (384, 1024), (384, 960), (384, 896), (448, 832)}
    lying |= {(512, 768), (512, 704), (512, 512), (576, 640)}
    assert novelai == lying | {size[::-1] for size in lying}


@pytest.mark.parametrize("kind", [sp.TrainStream, sp.ValStream])
def test_each_picture_goes_to_the_largest_tier_that_it_fills(tmp_path, kind):
    url = pictures(tmp_path, [(10, 10), (31, 31), (32, 32), (63, 63), (200, 200)] * 4)
    stream = kind(url, batch_size={16: 8, 32: 4, 64: 2}, buckets=[16, 32, 64])
    batches = list(sp.Loader(stream))
    assert {(len(b["image"]), b["image"].shape[-1]) for b in batches} == {(8, 16), (4, 32), (2, 64)}
    assert len(set(valid_keys(batches))) == 20
    assert dict(targets(batches)) == {
        "10x10": "16x16",
        "31x31": "16x16",
        "32x32": "32x32",
        "63x63": "32x32",
        "200x200": "64x64",
    }


@pytest.mark.parametrize(
    ("limit", "out"),
    [({"upscale": False}, "20x20"), ({"min_side": 21}, "20x20"), ({"max_crop": 0.5}, "200x40")],
)
def test_limits_leave_pictures_out_with_a_count(tmp_path, limit, out):
    url = pictures(tmp_path, [(20, 20), (200, 40), (40, 40), (80, 40)] * 2)
    with pytest.warns(UserWarning, match=f'2 of 8 samples.*a.tar: sample "{out}.*{[*limit][0]}'):  # noqa: RUF015
        stream = sp.TrainStream(url, batch_size=2, buckets=sp.Buckets(["32x32"], **limit))
    keys = valid_keys(sp.Loader(stream))
    assert len(keys) == 6 and not any(key.startswith(out) for key in keys)


def test_moving_a_border_never_breaks_a_limit(tmp_path):
    url = pictures(tmp_path, [(32, 32)] * 3 + [(64, 16)] * 5)
    buckets = sp.Buckets(["32x32", "64x16"], upscale=False)
    batches = list(sp.Loader(sp.TrainStream(url, batch_size=4, buckets=buckets)))
    assert targets(batches) == {("32x32", "32x32"), ("64x16", "64x16")}
    assert len(batches) == 3 and len(valid_keys(batches)) == 8


def test_a_picture_of_its_target_size_is_not_resampled(tmp_path):
    noise = np.random.default_rng(0).integers(0, 256, (24, 40, 3), np.uint8)
    Image.fromarray(noise).save(file := io.BytesIO(), "PNG")
    url = write_tar(tmp_path / "a.tar", {"0.png": file.getvalue()})
    for buckets in ["40x24"], "stored", None:
        (batch,) = sp.ValStream(url, batch_size=1, buckets=buckets)
        assert np.array_equal(batch["image"][0].permute(1, 2, 0), noise)


def saved(save, *values, **named):
    save(file := io.BytesIO(), *values, **named)
    return file.getvalue()


def test_latents_are_grouped_by_their_stored_shape(tmp_path):
    members = {}
    for i, shape in enumerate([(4, 8, 8)] * 9 + [(4, 6, 10)] * 4 + [(4, 10, 6)]):
        members |= {
            f"{i}.jpg": picture(8, 8),
            f"{i}.npy": saved(np.save, np.full(shape, i, np.float16)),
            f"{i}.npz": saved(np.savez, text=np.ones(3)),
            f"{i}.safetensors": safetensors.numpy.save({"pooled": np.ones(2)}),
        }
    fields = {"latent": "npy", "npz": "npz", "safetensors": "safetensors"}
    url = write_tar(tmp_path / "a.tar", members)
    with pytest.warns(UserWarning, match=r"1 bucket\(s\) will be mostly fillers"):
        stream = sp.TrainStream(url, batch_size=4, buckets="stored", fields=fields)
    batches = list(sp.Loader(stream))
    assert len(batches) == 5 and sorted(map(int, valid_keys(batches))) == list(range(14))
    for batch in batches:
        assert batch["latent"].dtype == torch.float16
        assert batch["latent"][:, 0, 0, 0].tolist() == list(map(int, batch["__key__"]))
        assert batch["npz"][3]["text"].sum() == 3 and batch["safetensors"][3]["pooled"].sum() == 2
