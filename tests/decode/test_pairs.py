"""Paired pictures and masks share the main picture's geometry."""

import io

import numpy as np
import pytest
import torch
from PIL import Image, ImageOps
from support import picture, write_tar

import shardpipe as sp

FIELDS = {"seg": sp.Mask("seg.png"), "deep": sp.Mask("deep.png"), "image": "png", "hint": "h.png"}


def png(image):
    image.save(file := io.BytesIO(), "PNG")
    return file.getvalue()


@pytest.fixture
def pair(tmp_path):
    main = Image.open(io.BytesIO(picture(96, 48, format="PNG")))
    labels = np.random.default_rng(0).choice([0, 7, 200], (48, 96)).astype(np.uint8)
    palette = Image.fromarray(labels)
    palette.putpalette(bytes(range(256))[::-1] * 3)
    members = {
        "0.png": png(main),
        "0.h.png": png(main.resize((48, 24), Image.Resampling.BICUBIC)),
        "0.seg.png": png(palette),
        "0.deep.png": png(Image.fromarray(labels.astype(np.uint16) * 300)),
    }
    return write_tar(tmp_path / "a.tar", members), main, Image.fromarray(labels)


@pytest.mark.parametrize("size", [(16, 16), (96, 96), None])
def test_all_pictures_get_one_crop_and_one_flip(pair, size):
    url, main, labels = pair
    buckets = size and [f"{size[0]}x{size[1]}"]
    width, height = size or main.size
    stream = sp.TrainStream(
        url, batch_size=1, buckets=buckets, fields=FIELDS, crop="random", flip=True
    )
    batches = list(sp.Loader(stream).batches(12))
    assert {bool(batch["flipped"]) for batch in batches} == {False, True}
    for batch in batches:
        top, left = batch["crop_top_left"][0].tolist()

        def fitted(image, method):
            image = image.resize((2 * height, height), method)
            image = ImageOps.mirror(image) if batch["flipped"] else image  # noqa: B023
            return torch.tensor(np.atleast_3d(image)[top : top + height, left : left + width])  # noqa: B023

        expected = fitted(main, Image.Resampling.BICUBIC).permute(2, 0, 1).float()
        assert (batch["image"][0] - expected).abs().mean() < 0.5
        assert not size or (batch["hint"][0] - expected).abs().mean() < 1.5
        mask = fitted(labels, Image.Resampling.NEAREST).permute(2, 0, 1)
        assert batch["seg"].dtype == torch.uint8 and torch.equal(batch["seg"][0], mask)
        assert torch.equal(batch["deep"][0], mask.int() * 300)


def test_a_mask_may_be_an_array(tmp_path):
    np.save(file := io.BytesIO(), np.arange(8, dtype=np.float32).reshape(2, 4))
    url = write_tar(tmp_path / "a.tar", {"0.jpg": picture(40, 20), "0.npy": file.getvalue()})
    fields = {"image": "jpg", "depth": sp.Mask("npy")}
    (batch,) = sp.ValStream(url, batch_size=1, buckets=["2x2"], fields=fields)
    assert batch["depth"].tolist() == [[[[1, 2], [5, 6]]]]


def test_a_prefitted_picture_reports_its_original_size_and_crop(tmp_path):
    record = b'{"original_size": [100, 300], "crop_top_left": [0, 4]}'  # of a 16 x 48 cover
    url = write_tar(tmp_path / "a.tar", {"0.jpg": picture(32, 16), "0.fit.json": record})

    def corners(buckets):
        stream = sp.TrainStream(url, batch_size=1, buckets=buckets, flip=True)
        batches = list(sp.Loader(stream).batches(12))
        assert all(b["original_size"].tolist() == [[100, 300]] for b in batches)
        assert not any("fit.json" in batch for batch in batches)
        return {(bool(b["flipped"]), *b["crop_top_left"][0].tolist()) for b in batches}

    assert corners("stored") == corners(["32x16"]) == {(False, 0, 4), (True, 0, 12)}
    assert corners(["8x8"]) == {(False, 0, 6), (True, 0, 10)}
