"""docs/jobs/segmentation.md, with a model that reads each pixel's class from its colour."""

import pytest

pytest.importorskip("torchvision")  # not used, but it keeps these slow tests out of the main suite
pytest.importorskip("torchmetrics")

import numpy as np
import torch
from support import examples
from support.commands import write_folder
from support.jobs import on_ranks, run_commands, run_page
from support.scenes import COLOURS, encoded

PAGE = "docs/jobs/segmentation.md"
SIZES = [(120, 80), (70, 110), (96, 96), (600, 171), (125, 83)]  # width, height
PALETTE = np.vstack([np.zeros((1, 3), np.uint8), COLOURS])


def scene(number):
    """The classes that the picture shows, and its mask, which is wrong or unlabelled in places."""
    width, height = SIZES[number]
    shown = np.zeros((height, width), np.uint8)
    shown[:30, : 20 + number], shown[40:, 30:50], shown[10:60, 55:] = 1, 2, 3
    mask = shown.copy()
    mask[: 4 * number, :10], mask[-5:] = 2, 255
    return shown, mask


class ByColour(torch.nn.Conv2d):
    """It keeps the gradients of its logits."""

    def __init__(self):
        super().__init__(3, 4, 1)
        self.weight.data = torch.tensor(PALETTE / 255).float()[..., None, None]
        self.bias.data = torch.tensor([0.5, 0, 0, 0])
        self.gradients = []

    def forward(self, images):
        logits = super().forward(images)
        if self.training:
            logits.register_hook(self.gradients.append)
        return logits


@pytest.fixture(autouse=True)
def _packed():
    for number in range(len(SIZES)):
        shown, mask = scene(number)
        files = {f"images/{number}.jpg": encoded(PALETTE[shown], "JPEG")}
        for split in "train", "val":
            write_folder(f"scenes/{split}", files | {f"masks/{number}.png": encoded(mask)})
    run_commands(*examples(PAGE, "sh"))


def run():
    model = ByColour()
    return run_page(PAGE, model=model, optimizer=torch.optim.SGD(model.parameters(), 0), classes=4)


def outcome():
    names = run()
    return names["mean_iou"](names["model"])


def test_padding_and_fillers_are_not_trained_on():
    names = run()
    batch, labels, (gradient,) = names["batch"], names["labels"], names["model"].gradients
    trained = gradient.any(dim=1)
    assert trained.flatten(1).any(dim=1).equal(batch["valid"]) and batch["valid"].sum() == 5
    padding = (batch["image"] == 114).all(dim=1)
    assert padding.float().mean() > 0.1 and not trained[padding].any()
    assert (names["logits"].argmax(dim=1) == labels)[trained].float().mean() > 0.98


def test_mean_iou_is_that_of_the_original_pixels_on_any_world_size():
    scenes = [[part.ravel() for part in scene(n)] for n in range(len(SIZES))]
    shown, mask = np.hstack(scenes)
    shown, mask = shown[mask != 255], mask[mask != 255]
    ious = [
        ((shown == c) & (mask == c)).sum() / ((shown == c) | (mask == c)).sum() for c in range(4)
    ]
    alone = outcome()
    assert np.mean(ious) < 0.98 and alone == pytest.approx(np.mean(ious), abs=0.002)
    assert on_ranks(2, outcome) == [alone] * 2
