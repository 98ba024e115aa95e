"""A transform from torchvision's `v2` moves the extras of boxes, and flow, with their image."""

import io
import json

import numpy as np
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


MOVES = [
    v2.Resize((150, 170)),
    v2.Pad([3, 5, 20, 9]),
    v2.RandomCrop(210),
    v2.CenterCrop(210),
    v2.RandomResizedCrop(100, scale=(0.9, 1), ratio=(1, 1)),
    v2.RandomAffine(0, scale=(0.5, 0.5)),
    v2.RandomRotation((90, 90), expand=True),
]


@pytest.mark.parametrize("move", MOVES)
def test_a_flip_mirrors_keypoints_as_it_does_pixels(tmp_path, move):
    def keypoints(horizontal, vertical):
        steps = [move, v2.RandomHorizontalFlip(horizontal), v2.RandomVerticalFlip(vertical)]
        batch = transformed(tmp_path, ["keypoints"], transform=v2.Compose(steps))
        return batch["targets"][1]["keypoints"], torch.tensor(batch["image"].shape[:1:-1])

    (plain, sides), (flipped, _) = keypoints(0, 0), keypoints(1, 1)
    seen = plain[..., 2] > 0
    assert seen.any() and flipped[..., 2].equal(plain[..., 2])
    assert torch.allclose(flipped[seen][:, :2], sides - plain[seen][:, :2], atol=1e-3)


def moved_flow(folder, vector, **arguments):
    """Two frames in which a dot has moved by (8, -4), and the flow between them."""
    first, second = np.zeros((2, 48, 64, 3), np.uint8)
    first[24:28, 20:24] = second[20:24, 28:32] = 255
    np.save(flow := io.BytesIO(), np.full((48, 64, len(vector)), vector))
    members = {"png": encoded(first), "next.png": encoded(second), "flow.npy": flow.getvalue()}
    fields = {"image": "png", "next": "next.png", "flow": sp.Array("flow.npy", vectors=True)}
    return from_stream(folder, [members] * 3, fields=fields, **arguments)


@pytest.mark.parametrize("argument", ["transform", "batch_transform"])
@pytest.mark.parametrize(
    ("vector", "steps"),
    [
        ((8.0, -4.0), [v2.RandomHorizontalFlip(1)]),
        ((8, -4, 1), [v2.Resize((96, 32)), v2.RandomVerticalFlip(1), v2.ToPureTensor()]),
        ((8.0, -4.0), [v2.CenterCrop(40), v2.RandomRotation((90, 90))]),
    ],
)
def test_flow_still_leads_from_one_frame_to_the_next(tmp_path, argument, vector, steps):
    batch = moved_flow(tmp_path, vector, **{argument: v2.Compose(steps)})
    start, end = (
        (batch[name][2, 0] > 127).nonzero().double().mean(0) for name in ("image", "next")
    )
    assert not any("frame" in key for key in batch) and type(batch["flow"]) is torch.Tensor
    found = batch["flow"][2, :, int(start[0]), int(start[1])].tolist()
    assert found == pytest.approx([*(end - start).flip(0).tolist(), *vector[2:]], abs=1e-3)


@pytest.mark.parametrize(
    ("vector", "transform"),
    [
        ((8.0, -4.0), v2.RandomPerspective(p=1)),
        ((8.0, -4.0), v2.ElasticTransform()),
        ((8.0,), v2.RandomRotation((30, 30))),
    ],
)
def test_what_would_leave_flow_wrong_is_refused(tmp_path, vector, transform):
    with pytest.raises(sp.ShardpipeError, match='vectors of "flow" cannot follow'):
        moved_flow(tmp_path, vector, transform=transform, on_error="skip")


def test_a_keypoint_that_is_cut_off_is_unseen(tmp_path):
    target = transformed(tmp_path, transform=v2.CenterCrop((216, 144)))["targets"][1]
    assert (target["keypoints"][[0, 1], [1, 2]] == 0).all()
    assert target["keypoints"][[0, 1], [2, 1], 2].tolist() == [2, 1]


def test_what_would_leave_extras_wrong_is_refused(tmp_path):
    with pytest.raises(sp.ShardpipeError, match="mirror="):
        transformed(tmp_path, mirror=None, transform=v2.RandomVerticalFlip(1), on_error="skip")
    with pytest.raises(sp.ShardpipeError, match="Leave out SanitizeBoundingBoxes"):
        transformed(tmp_path, transform=v2.SanitizeBoundingBoxes(), on_error="skip")
    sanitize = v2.SanitizeBoundingBoxes(labels_getter=lambda sample: sample["targets"]["labels"])
    cut = v2.Compose([v2.Pad([0, 0, 170, 0]), v2.CenterCrop(200), sanitize])
    with pytest.raises(sp.ShardpipeError, match="not their keypoints, crowd, area, index"):
        transformed(tmp_path, transform=cut)
    batch = transformed(tmp_path, ["masks", "corners"], None, transform=cut)
    assert batch["targets"][1]["masks"].shape == (1, 200, 200)
