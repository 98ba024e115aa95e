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
    fields = {"mask": sp.Mask("mask.png", fill=0), name: "jpg"}
    arguments = {"buckets": 32, "crop": sp.Letterbox(), "fields": fields}
    plain = from_stream(tmp_path, samples, **arguments)
    batch = from_stream(tmp_path, samples, **arguments, **{argument: v2.RandomInvert(1)})
    assert torch.equal(batch[name], 255 - plain[name])
    assert all(torch.equal(batch[key], plain[key]) for key in ("original_size", "affine", "mask"))


def test_a_transform_of_pictures_is_told_that_it_gets_a_dict(tmp_path):
    with pytest.raises(sp.ShardpipeError, match="gets the sample's dict, so wrap"):
        from_stream(tmp_path, [{"jpg": picture(40, 30)}], transform=transforms.ToTensor())


def labelled():
    """A white square at 4, 8 to 12, 16 of 40 x 32, and a second box at the far right."""
    pixels = np.zeros((32, 40), np.uint8)
    pixels[8:16, 4:12] = 255
    Image.fromarray(pixels).save(file := io.BytesIO(), "PNG")
    members = dict.fromkeys(["png", "hint.png", "mask.png", "own.png"], file.getvalue())
    return members | {"json": '{"boxes": [[4, 8, 12, 16], [38, 0, 40, 4]], "labels": [5, 6]}'}


@pytest.mark.parametrize("argument", ["transform", "batch_transform"])
def test_a_bare_transform_moves_all_that_follows_the_picture(tmp_path, argument):
    from torchvision.transforms import v2

    fields = {
        "mask": sp.Mask("mask.png"),
        "target": sp.Boxes("json", format="xyxy"),
        "image": "png",
        "hint": "hint.png",
        "own": sp.Picture("own.png", size="40x32"),
    }
    moves = v2.Compose([v2.RandomHorizontalFlip(1), v2.CenterCrop((24, 32)), v2.RandomInvert(1)])
    batch = from_stream(tmp_path, [labelled()] * 2, fields=fields, **{argument: moves})
    square = torch.zeros(24, 32, dtype=torch.uint8)
    square[4:12, 24:32] = 255
    assert (batch["image"] == 255 - square).all()
    assert (batch["mask"] == square).all() and (batch["hint"] == square).all()
    assert batch["own"].shape == (2, 3, 32, 40) and (batch["own"][..., 8:16, 4:12] == 255).all()
    for target in batch["target"]:
        assert (target["boxes"].tolist(), target["labels"].tolist()) == ([[24, 4, 32, 12]], [5])
        assert type(target["boxes"]) is type(batch["mask"]) is torch.Tensor


def test_a_bare_transform_finds_the_colours_of_a_clip(tmp_path):
    from torchvision.transforms import v2

    pytest.importorskip("av")
    options = {"fields": {"video": sp.Video("jpg")}, "buckets": sp.Buckets(["8x8"], frames=[1])}
    plain = from_stream(tmp_path, [{"jpg": picture(8, 8)}], **options)["video"]
    shift = v2.Compose([v2.ToDtype(torch.float32), v2.Normalize([1, 2, 3], [1, 1, 1])])
    batch = from_stream(tmp_path, [{"jpg": picture(8, 8)}], transform=shift, **options)
    assert torch.equal(batch["video"], plain - torch.tensor([1.0, 2, 3]).view(3, 1, 1, 1))
