"""A transform from torchvision's `v2` moves the extras of boxes with their image."""

import json

import pytest
import torch
from support.batches import from_stream
from support.instances import EXTRAS, MIRROR, check_target, image_of, keypoints_of, shapes
from support.scenes import encoded

import shardpipe as sp

v2 = pytest.importorskip("torchvision.transforms.v2")


def sample(number):
    objects = [
        {
            "bbox": [*corners.min(axis=0), *corners.max(axis=0)],
            "labels": label,
            "segmentation": [list(corners.ravel())],
            "keypoints": keypoints_of(corners).tolist(),
        }
        for label, corners in shapes(number, 3).items()
    ]
    return {"png": encoded(image_of(number, 3)), "json": json.dumps(objects)}


def transformed(folder, extras=EXTRAS, mirror=MIRROR, **arguments):
    boxes = sp.Boxes("json", format="xyxy", path="bbox", extras=extras, mirror=mirror)
    fields = {"image": "png", "targets": boxes}
    return from_stream(folder, list(map(sample, [0, 4, 8])), fields=fields, **arguments)


@pytest.mark.parametrize("argument", ["transform", "batch_transform"])
@pytest.mark.parametrize(
    ("steps", "count"),
    [
        ([v2.RandomHorizontalFlip(1)], 2),
        ([v2.RandomHorizontalFlip(1), v2.Resize(150), v2.RandomHorizontalFlip(1)], 2),
        ([v2.RandomHorizontalFlip(1), v2.Pad([0, 0, 170, 0]), v2.CenterCrop(200)], 1),
        ([v2.Pad(9), v2.RandomHorizontalFlip(1), v2.ToPureTensor()], 2),
    ],
)
def test_extras_lie_on_their_objects(tmp_path, argument, steps, count):
    batch = transformed(tmp_path, **{argument: v2.Compose(steps)})
    assert [len(target["boxes"]) for target in batch["targets"]] == [0, count, count]
    for image, target in zip(batch["image"], batch["targets"], strict=True):
        assert list(target) == ["boxes", "labels", *EXTRAS]
        assert {type(value) for value in target.values()} == {torch.Tensor}
        assert target["keypoints"].shape[1:] == (3, 3) and target["corners"].shape[1:] == (4, 2)
        assert target["keypoints"][..., 2].all() and target["index"].equal(target["labels"] - 1)
        check_target(image, target)


def test_a_keypoint_that_is_cut_off_is_unseen(tmp_path):
    target = transformed(tmp_path, transform=v2.CenterCrop((216, 144)))["targets"][1]
    assert (target["keypoints"][[0, 1], [1, 2]] == 0).all()
    assert target["keypoints"][[0, 1], [2, 1], 2].tolist() == [2, 1]


def test_what_would_leave_extras_wrong_is_refused(tmp_path):
    with pytest.raises(sp.ShardpipeError, match="mirror="):
        transformed(tmp_path, mirror=None, transform=v2.RandomVerticalFlip(1), on_error="skip")
    sanitize = v2.SanitizeBoundingBoxes(labels_getter=lambda sample: sample["targets"]["labels"])
    cut = v2.Compose([v2.Pad([0, 0, 170, 0]), v2.CenterCrop(200), sanitize])
    with pytest.raises(sp.ShardpipeError, match="not their keypoints, crowd, area, index"):
        transformed(tmp_path, transform=cut)
    batch = transformed(tmp_path, ["masks", "corners"], None, transform=cut)
    assert batch["targets"][1]["masks"].shape == (1, 200, 200)
