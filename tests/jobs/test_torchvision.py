"""The standard crops against torchvision's own, and its transforms on our samples."""

import io

import numpy as np
import pytest
import torch
from PIL import Image
from support import picture
from support.batches import from_stream

import shardpipe as sp

transforms = pytest.importorskip("torchvision.transforms")


@pytest.mark.parametrize("original", [(375, 500), (500, 200), (40, 900)])
def test_random_boxes_have_torchvisions_distribution(original):
    crop, image = sp.RandomResizedCrop(), torch.empty(1, *original)
    torch.manual_seed(0)
    draw = transforms.RandomResizedCrop.get_params
    theirs = np.array([draw(image, crop.scale, crop.ratio) for _ in range(3000)])
    ours = np.array([crop(original, (8, 8), seed, False).source for seed in range(3000)])
    for a, b in zip(np.sort(ours.T), np.sort(theirs.T), strict=True):
        gaps = np.searchsorted(a, b, "right") - np.searchsorted(b, b, "right")
        assert abs(gaps).max() / 3000 < 0.05  # Kolmogorov and Smirnov's test, at 0.1%


@pytest.mark.parametrize(("resize", "side"), [(64, 56), (59, 56), (56, 56)])
def test_the_centre_crop_gives_torchvisions_pixels(tmp_path, resize, side):
    sizes = np.random.default_rng(0).integers(20, 600, (40, 2)).tolist()
    jpegs = [picture(*size, seed=n) for n, size in enumerate(sizes)]
    arguments = {"buckets": [f"{side}x{side}"], "crop": sp.CenterCrop(side / resize)}
    batch = from_stream(tmp_path, [{"jpg": jpeg} for jpeg in jpegs], **arguments)
    scale = transforms.Resize(resize, transforms.InterpolationMode.BICUBIC)
    for image, jpeg in zip(batch["image"], jpegs, strict=True):
        expected = np.array(transforms.CenterCrop(side)(scale(Image.open(io.BytesIO(jpeg)))), int)
        assert abs(image.permute(1, 2, 0).numpy() - expected).max() <= 2


@pytest.mark.parametrize("argument", ["transform", "batch_transform"])
@pytest.mark.parametrize("name", ["image", "pixel_values"])
def test_a_bare_transform_changes_the_picture_and_nothing_else(tmp_path, argument, name):
    from torchvision.transforms import v2

    Image.new("L", (40, 30), 1).save(mask := io.BytesIO(), "PNG")
    samples = [{"jpg": picture(40, 30), "mask.png": mask.getvalue()}] * 3
    fields = {"mask": sp.Mask("mask.png"), name: "jpg"}
    arguments = {"buckets": 32, "crop": sp.Letterbox(), "fields": fields}
    plain = from_stream(tmp_path, samples, **arguments)
    batch = from_stream(tmp_path, samples, **arguments, **{argument: v2.RandomInvert(1)})
    assert torch.equal(batch[name], 255 - plain[name])
    assert all(torch.equal(batch[key], plain[key]) for key in ("original_size", "affine", "mask"))


def test_a_transform_of_pictures_is_told_that_it_gets_a_dict(tmp_path):
    with pytest.raises(sp.ShardpipeError, match="gets the sample's dict, so wrap"):
        from_stream(tmp_path, [{"jpg": picture(40, 30)}], transform=transforms.ToTensor())
