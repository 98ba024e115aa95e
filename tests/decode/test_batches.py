"""What a batch holds, against webdataset and Pillow as oracles."""

import io
import json
import random

import numpy as np
import pytest
import torch
import webdataset as wds
from PIL import Image, ImageOps
from support import SHARED, needs_shared, picture, valid_keys, write_shards, write_tar

import shardpipe as sp


def npy(array):
    file = io.BytesIO()
    np.save(file, array)
    return file.getvalue()


def fitted_by_pillow(data, target, top_left):
    image = ImageOps.exif_transpose(Image.open(io.BytesIO(data))).convert("RGB")
    (height, width), (top, left) = target, top_left
    scale = max(width / image.width, height / image.height)
    cover = max(width, round(image.width * scale)), max(height, round(image.height * scale))
    image = image.resize(cover, Image.Resampling.BICUBIC)
    assert top + height <= image.height and left + width <= image.width
    return np.asarray(image)[top : top + height, left : left + width].transpose(2, 0, 1)


def psnrs(stream, originals):
    for batch in stream:
        for i, key in enumerate(batch["__key__"]):
            place = batch["target_size"][i].tolist(), batch["crop_top_left"][i].tolist()
            error = batch["image"][i].numpy() - fitted_by_pillow(originals[key], *place).astype(int)
            yield 10 * np.log10(255**2 / max(np.mean(error**2), 1e-6))


def test_keys_and_bytes_are_those_of_webdataset(tmp_path):
    shards = write_shards(tmp_path, 20, 2, prefix="./deep/er/")
    expected = list(wds.DataPipeline(wds.SimpleShardList(shards), wds.tarfile_to_samples()))
    batches = list(sp.ValStream(shards, batch_size=6, decode=False))
    for name in "__key__", "__url__", "jpg", "txt", "cls":
        assert [v for batch in batches for v in batch[name]] == [s[name] for s in expected]


def test_every_kind_of_member_has_its_type(tmp_path):
    members = {}
    for i in range(2):
        members |= {
            f"{i}.png": picture(60, 30, i, "PNG"),
            f"{i}.txt": f"näme {i}".encode(),
            f"{i}.cls": b"%d" % (i + 5),
            f"{i}.json": json.dumps({"n": i}).encode(),
            f"{i}.npy": npy(np.full((2, 3), i, np.float32)),
            f"{i}.ragged.npy": npy(np.zeros(i + 1)),
            f"{i}.bin": bytes([i]),
        }
    url = write_tar(tmp_path / "a.tar", members)
    (batch,) = sp.ValStream(url, batch_size=2, buckets=["16x12"])
    plain = {k: v.tolist() if torch.is_tensor(v) else v for k, v in batch.items()}
    assert [len(array) for array in plain.pop("ragged.npy")] == [1, 2]
    assert np.shape(plain.pop("image")) == (2, 3, 12, 16)
    assert np.allclose(plain.pop("affine"), [[0.4, 0, -4], [0, 0.4, 0]])
    assert plain == {
        "__key__": ["0", "1"],
        "__url__": [url, url],
        "valid": [True, True],
        "original_size": [[30, 60]] * 2,
        "target_size": [[12, 16]] * 2,
        "crop_top_left": [[0, 4]] * 2,
        "txt": ["näme 0", "näme 1"],
        "cls": [5, 6],
        "json": [{"n": 0}, {"n": 1}],
        "npy": [[[0] * 3] * 2, [[1] * 3] * 2],
        "bin": [b"\0", b"\1"],
    }
    dtypes = [batch[name].dtype for name in ("image", "valid", "cls", "crop_top_left", "npy")]
    assert dtypes == [torch.uint8, torch.bool, torch.int64, torch.int64, torch.float32]


def test_fields_choose_and_rename(manifest):
    fields = {"photo": "png;JPG", "caption": "txt"}
    batch = next(iter(sp.ValStream(manifest, batch_size=2, buckets=32, fields=fields)))
    assert {"photo", "caption"} <= batch.keys() and not {"image", "txt", "cls"} & batch.keys()
    raw = next(iter(sp.ValStream(manifest, batch_size=1, fields=fields, decode=False)))
    assert raw["caption"] == [b"caption 0"] and raw["photo"][0].startswith(b"\xff\xd8")


@pytest.mark.parametrize("crop", ["center", "random"])
def test_fitting_follows_the_rule_at_every_scale_of_the_decoder(tmp_path, crop):
    sizes = [(37, 91), (130, 97), (301, 170), (555, 777), (1403, 1001), (3, 900), (64, 64)]
    originals = {str(i): picture(*size, i, quality=98) for i, size in enumerate(sizes)}
    url = write_tar(tmp_path / "a.tar", {f"{key}.jpg": data for key, data in originals.items()})
    assert min(psnrs(sp.ValStream(url, batch_size=2, buckets=64, crop=crop), originals)) > 38


@needs_shared
@pytest.mark.parametrize("resolution", [256, 512])
def test_real_photos_are_close_to_pillow(tmp_path, resolution):
    paths = sorted((SHARED / "photos").iterdir())
    originals = {str(i): path.read_bytes() for i, path in enumerate(paths)}
    url = write_tar(tmp_path / "a.tar", {f"{key}.jpg": data for key, data in originals.items()})
    values = list(psnrs(sp.ValStream(url, batch_size=8, buckets=resolution), originals))
    assert len(values) == len(paths)
    assert np.median(values) >= 45 and np.percentile(values, 5) >= 35


def test_random_crops_cover_their_range_and_change_between_epochs(tmp_path):
    url = write_tar(tmp_path / "a.tar", {"0.jpg": picture(20, 16)})
    stream = sp.TrainStream(url, batch_size=1, buckets=["16x16"], crop="random")
    corners = {tuple(b["crop_top_left"][0].tolist()) for b in sp.Loader(stream).batches(60)}
    assert corners == {(0, left) for left in range(5)}


def augment(sample):
    sample["draws"] = torch.tensor([random.random(), np.random.rand(), torch.rand(()).item()])
    return sample


def generator_states():
    return random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()


def test_augmentation_is_reproducible_and_leaves_the_trainers_generators(manifest):
    def draws(num_workers=0, batch_size=8, skip=0, **arguments):
        stream = sp.TrainStream(
            manifest, batch_size=batch_size, buckets=32, transform=augment, **arguments
        )
        with sp.Loader(stream, num_workers=num_workers) as loader:
            loader.skip(skip * len(loader))
            return {k: d.tolist() for b in loader for k, d in zip(b["__key__"], b["draws"])}  # noqa: B905

    before, first = generator_states(), draws()
    assert draws(num_workers=2) == draws(batch_size=5) == first
    assert generator_states() == before
    others = [first, draws(skip=1), draws(seed=1)]
    values = [value for found in others for three in found.values() for value in three]
    assert len(set(values)) == len(values) == 3 * 3 * 101


@pytest.mark.parametrize("num_workers", [0, 1])
def test_a_batch_transform_may_return_anything(manifest, num_workers):
    def split(batch):
        return batch["image"].to(torch.bfloat16)[:, 1], tuple(batch["txt"]), torch.empty(0)

    arguments = {"batch_size": 16, "buckets": 128}
    expected = split(next(iter(sp.ValStream(manifest, **arguments))))
    stream = sp.ValStream(manifest, batch_transform=split, **arguments)
    green, captions, empty = next(iter(sp.Loader(stream, num_workers=num_workers)))
    assert torch.equal(green, expected[0]) and captions == expected[1] and empty.shape == (0,)


def test_tars_as_a_source_are_indexed_again_when_they_change(tmp_path):
    url = write_tar(tmp_path / "a.tar", {"0.txt": b"old"})
    assert valid_keys(sp.ValStream(url, batch_size=4)) == ["0"]
    write_tar(url, {"1.txt": b"new"})
    assert valid_keys(sp.ValStream(url, batch_size=4)) == ["1"]


@pytest.mark.parametrize("num_workers", [0, 1])
def test_small_undecoded_samples_are_checked_like_any_other(tmp_path, num_workers):
    contents = {f"{n:03}": b"sample %03d" % n for n in range(300)}
    url = write_tar(tmp_path / "a.tar", {f"{key}.bin": data for key, data in contents.items()})
    manifest = sp.build_manifest(url, tmp_path / "m.json")

    def read(**arguments):
        stream = sp.ValStream(manifest, batch_size=200, decode=False, **arguments)
        batches = list(sp.Loader(stream, num_workers=num_workers))
        assert all(b["bin"] == [contents[key] for key in b["__key__"]] for b in batches)
        return valid_keys(batches)

    assert read() == list(contents)
    (tmp_path / "a.tar").write_bytes((tmp_path / "a.tar").read_bytes().replace(b"e 199", b"e 999"))
    with pytest.raises(sp.ShardpipeError, match=r'sample "199".*CRC-32'):
        read()
    assert read(on_error="skip") == [key for key in contents if key != "199"]
