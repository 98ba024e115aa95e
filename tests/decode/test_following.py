"""Pictures, second pictures, masks, boxes and `affine` all agree, whatever the crop."""

import io

import numpy as np
import pytest
import torch
from PIL import Image
from support import picture, scenes
from support.batches import WAYS, from_stream, tar_of

import shardpipe as sp
from shardpipe.cli import main

CROPS = ["center", "random", sp.RandomResizedCrop(), sp.CenterCrop(0.8), sp.Letterbox()]
FIELDS = {
    "image": "jpg",
    "second": "second.png",
    "mask": sp.Mask("mask.png", fill=0),
    "targets": sp.Boxes("txt", format="yolo"),
}


def scene(orientation):
    """Its second picture and its mask have twice the size."""
    classes = scenes.classes(orientation=orientation).repeat(2, 0).repeat(2, 1)
    colours = np.vstack([[0, 0, 0], scenes.COLOURS]).astype(np.uint8)
    return {
        "jpg": scenes.scene(orientation=orientation),
        "second.png": scenes.encoded(colours[classes], orientation=orientation),
        "mask.png": scenes.encoded(classes, orientation=orientation),
        "txt": scenes.yolo(),
    }


@pytest.mark.parametrize("make", WAYS)
@pytest.mark.parametrize("bucket", ["160x200", "48x40"])  # at the second, the decoder shrinks
@pytest.mark.parametrize("crop", CROPS, ids=repr)
def test_boxes_and_masks_lie_on_their_objects(tmp_path, crop, bucket, make):
    samples = [scene(orientation) for orientation in range(1, 9)] * 3
    batch = make(tmp_path, samples, buckets=[bucket], crop=crop, flip=True, fields=FIELDS)
    assert set(batch["flipped"].tolist()) == {True, False}
    compared = 0
    for row, target in enumerate(batch["targets"]):
        boxes = dict(zip(target["labels"].tolist(), target["boxes"].numpy(), strict=True))
        mask, slack = batch["mask"][row, 0], 1 + batch["affine"][row, :, :2].abs().max() / 4
        assert set(mask.unique().tolist()) - {0} <= {label + 1 for label in boxes}
        for label, box in boxes.items():
            if min(box[2:] - box[:2]) > 3 * slack:
                assert abs(scenes.extent(mask == label + 1) - box).max() <= 0.501
                for name in "image", "second":
                    assert abs(scenes.visible(batch[name][row])[label] - box).max() <= slack
                compared += 1
    assert compared > 20


@pytest.mark.parametrize("side", [96, 24])
@pytest.mark.parametrize("crop", CROPS[2:], ids=repr)
def test_affine_leads_from_each_pixel_to_its_place_in_the_original(tmp_path, crop, side):
    y, x = np.mgrid[:190, :250]
    ramp = np.dstack([x, y, np.full_like(x, 255)]).astype(np.uint8)
    samples = [{"jpg": scenes.encoded(ramp, "JPEG")}] * 12
    batch = from_stream(tmp_path, samples, buckets=[f"{side}x{side}"], crop=crop, flip=True)
    assert batch["affine"].dtype == torch.float32 and batch["affine"].shape == (12, 2, 3)
    for image, affine in zip(batch["image"].numpy(), batch["affine"].numpy(), strict=True):
        rows, columns = np.nonzero(image[2] > 200)  # not the padding
        places = np.linalg.solve(affine[:, :2], np.array([columns, rows]) + 0.5 - affine[:, 2:])
        errors = image[:2, rows, columns] + 0.5 - places
        assert abs(errors.mean(axis=1)).max() < 0.5 and abs(errors).max() < 3


def test_a_random_box_is_cut_and_scaled_as_pillow_would(tmp_path):
    noise = np.random.default_rng(0).integers(0, 256, (90, 120, 3), np.uint8) // 2 + 64
    samples, crop = [{"png": scenes.encoded(noise)}] * 8, sp.RandomResizedCrop()
    batch = from_stream(tmp_path, samples, buckets=["40x32"], crop=crop)
    for image, affine in zip(batch["image"], batch["affine"].numpy(), strict=True):
        corners = (np.array([[0, 0], [40, 32]]) - affine[:, 2]) / affine.diagonal()
        cut = Image.fromarray(noise).crop(tuple(corners.round().astype(int).ravel().tolist()))
        expected = np.array(cut.resize((40, 32), Image.Resampling.BICUBIC), int)
        assert abs(image.permute(1, 2, 0).numpy() - expected).max() <= 1


def test_the_standard_centre_crop_matches_pillow_on_a_large_jpeg_too(tmp_path):
    noise = np.random.default_rng(0).integers(0, 256, (300, 400, 3), np.uint8)
    jpeg = scenes.encoded(noise, "JPEG")
    batch = from_stream(tmp_path, [{"jpg": jpeg}], buckets=["56x56"], crop=sp.CenterCrop())
    scaled = Image.open(io.BytesIO(jpeg)).resize((85, 64), Image.Resampling.BICUBIC)
    expected = np.array(scaled, int)[4:60, 14:70]
    assert abs(batch["image"][0].permute(1, 2, 0).numpy() - expected).max() <= 1


@pytest.mark.parametrize(
    ("fill", "dtype"), [(255, torch.uint8), (-100, torch.int16), (0.5, torch.float32)]
)
def test_padding_has_the_fill_of_the_crop_and_of_the_mask(tmp_path, fill, dtype):
    fields = {"image": "jpg", "mask": sp.Mask("mask.png", fill=fill)}
    crop = sp.Letterbox(fill=(1, 2, 3))
    batch = from_stream(tmp_path, [scene(1)], buckets=["40x40"], crop=crop, fields=fields)
    padding = [*range(10), *range(30, 40)]
    assert batch["image"][0, :, padding].flatten(1).unique(dim=1).tolist() == [[1], [2], [3]]
    assert batch["mask"].dtype == dtype and batch["mask"][0, 0, padding].unique().tolist() == [fill]
    assert batch["mask"][0, 0, 10:30].unique().tolist() == [0, 1, 2, 3]
    assert batch["crop_top_left"].tolist() == [[-10, 0]]


def test_masks_of_different_channels_are_refused_for_that(tmp_path):
    samples = [scene(1), scene(1) | {"mask.png": scenes.scene(format="PNG")}]
    with pytest.raises(sp.ShardpipeError, match="the same channels"):
        from_stream(tmp_path, samples, buckets=32, fields=FIELDS)


def test_letterboxed_batches_are_rectangles_and_max_crop_limits_their_padding(tmp_path):
    sizes = [(100, 100), (200, 100), (180, 100), (500, 100)]
    tar = tar_of(tmp_path, [{"jpg": picture(*size)} for size in sizes])
    buckets = sp.Buckets(["32x32", "64x32"], max_crop=0.2)
    with pytest.warns(UserWarning, match="left out"):
        stream = sp.ValStream(tar, batch_size=1, buckets=buckets, crop=sp.Letterbox())
        found = {
            b["__key__"][0]: (b["image"].shape[2:], b["crop_top_left"].tolist()) for b in stream
        }
    assert found == {
        "0": ((32, 32), [[0, 0]]),
        "1": ((32, 64), [[0, 0]]),
        "2": ((32, 64), [[0, -3]]),
    }


@pytest.mark.parametrize("crop", ["center", "random"])
def test_every_crop_gives_affine(tmp_path, crop):
    batch = from_stream(tmp_path, [scene(1)], buckets=32, crop=crop)
    assert batch["affine"].shape == (1, 2, 3)


@pytest.mark.parametrize("sizes", [["160x100"], ["120x100", "120x90"]])
def test_affine_reaches_the_true_original_of_a_picture_that_pack_resized(tmp_path, sizes):
    (tmp_path / "in").mkdir()
    for number in range(6):
        (tmp_path / f"in/{number}.jpg").write_bytes(scenes.scene())
    source = tmp_path / "in"
    for size in sizes:
        assert main(["pack", str(source), "-o", str(tmp_path / size), "--resize", size]) == 0
        source = tmp_path / size / "manifest.json"
    arguments = {"buckets": ["80x80"], "crop": sp.Letterbox(fill=0), "flip": True}
    (batch,) = sp.ValStream(source, batch_size=6, **arguments)
    x, y, width, height = scenes.OBJECTS[0]
    for image, affine in zip(batch["image"], batch["affine"].numpy(), strict=True):
        corners = np.sort(affine @ [[x, x + width], [y, y + height], [1, 1]], axis=1)
        assert abs(scenes.visible(image)[0] - corners.T.ravel()).max() <= 1
    assert batch["original_size"].tolist() == [[scenes.HEIGHT, scenes.WIDTH]] * 6
