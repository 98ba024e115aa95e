"""docs/jobs/detection.md: a real detector trains, and a perfect one scores an mAP of 1."""

import json
from pathlib import Path

import pytest

pytest.importorskip("torchvision")
pytest.importorskip("torchmetrics")
pytest.importorskip("pycocotools")

import numpy as np
import torch
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from support import examples
from support.commands import write_folder
from support.jobs import on_ranks, run_commands, run_page
from support.scenes import COLOURS, encoded, visible
from torchvision.models.detection import FasterRCNN
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.ops import MultiScaleRoIAlign

PAGE = "docs/jobs/detection.md"
YOLO, COCO_FILE = 0, 1  # the numbers of the page's two ways to begin
SIZES = [(300, 200), (210, 330), (256, 256), (500, 170), (300, 200)]  # width, height
COUNT = 17  # so that the last step of two ranks leaves one of them only fillers


def objects(number):
    """x, y, width and height, by label. The first picture is a background."""
    n = number % 9
    boxes = {1: (10 + n, 20, 80, 70 + n), 2: (110, 100 - n, 90 + n, 64)}
    return boxes if number else {}


def pack(source):
    images, annotations, files = [], [], {}
    for number in range(COUNT):
        width, height = SIZES[number % len(SIZES)]
        pixels, lines = np.zeros((height, width, 3), np.uint8), ""
        for label, (x, y, w, h) in objects(number).items():
            pixels[y : y + h, x : x + w] = COLOURS[label]
            shares = (x + w / 2) / width, (y + h / 2) / height, w / width, h / height
            lines += " ".join(map(str, [label, *shares])) + "\n"
            box = {"category_id": label, "bbox": [x, y, w, h], "area": w * h, "iscrowd": 0}
            annotations.append({"id": len(annotations) + 1, "image_id": 100 + number} | box)
        name, jpeg = f"{number}.jpg", encoded(pixels, "JPEG")
        images.append({"id": 100 + number, "file_name": name, "width": width, "height": height})
        for split in "train", "val":
            files |= {f"yolo/images/{split}/{name}": jpeg, f"coco/{split}2017/{name}": jpeg}
            files |= {f"yolo/labels/{split}/{number}.txt": lines} if lines else {}
    categories = [{"id": 1, "name": "green"}, {"id": 2, "name": "blue"}]
    document = json.dumps({"images": images, "annotations": annotations, "categories": categories})
    files |= {f"coco/annotations/instances_{s}2017.json": document for s in ("train", "val")}
    write_folder(".", files)
    run_commands(examples(PAGE, "sh")[source])


class Perfect(torch.nn.Module):
    """Finds the rectangles in the pixels. In training, it checks the targets against them."""

    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(()))

    def forward(self, images, targets=None):
        results = []
        for image in images:
            seen = visible(image * 255)
            boxes = torch.tensor(list(seen.values())).float().reshape(-1, 4)
            labels = torch.tensor(list(seen), dtype=torch.int64)
            results.append({"boxes": boxes, "labels": labels, "scores": torch.ones(len(seen))})
        if not self.training:
            return results
        for result, target in zip(results, targets, strict=True):
            assert result["labels"].equal(target["labels"])
            assert result["boxes"].allclose(target["boxes"], atol=1)
        return {"loss": -self.weight}


def run(source, model):
    optimizer = torch.optim.SGD(model.parameters(), 1)
    # Only a COCO file has the ids that the last block writes.
    without = {YOLO: [COCO_FILE, len(examples(PAGE)) - 1], COCO_FILE: [YOLO]}[source]
    return run_page(PAGE, without=without, model=model, optimizer=optimizer)


def outcome(source=COCO_FILE):
    names = run(source, model := Perfect())
    return {
        "map": names["scores"]["map"].item(),
        "true": sorted(target["boxes"].round().tolist() for target in names["true"]),
        "trained": 8 * model.weight.item(),  # each step adds its share of valid rows
        "shapes": {batch["image"].shape[2:] for batch in names["val"]},
    }


def stored():
    return sorted(
        [[x, y, x + w, y + h] for x, y, w, h in objects(n).values()] for n in range(COUNT)
    )


@pytest.mark.parametrize("source", [YOLO, COCO_FILE], ids=["yolo", "coco"])
def test_a_perfect_detector_scores_1_against_the_stored_boxes(source):
    pack(source)
    result = outcome(source)
    assert (result["map"], result["true"], result["trained"]) == (1, stored(), COUNT)
    assert len(result["shapes"]) == 4


def test_uneven_ranks_get_that_score_and_so_does_their_results_file():
    pack(COCO_FILE)
    ranks = on_ranks(2, outcome)
    assert [(rank["map"], rank["true"]) for rank in ranks] == [(1, stored())] * 2
    assert sorted(rank["trained"] for rank in ranks) == [8, 9]

    truth = COCO("coco/annotations/instances_val2017.json")
    evaluation = COCOeval(truth, truth.loadRes("results.json"), "bbox")
    evaluation.evaluate()
    evaluation.accumulate()
    evaluation.summarize()
    assert evaluation.stats[0] == pytest.approx(1)
    assert len(json.loads(Path("results.json").read_text())) == 2 * (COUNT - 1)


def test_a_torchvision_detector_trains_on_the_targets():
    pack(COCO_FILE)
    torch.manual_seed(0)
    backbone = torch.nn.Conv2d(3, 4, 16, stride=16)
    backbone.out_channels = 4
    model = FasterRCNN(
        backbone,
        num_classes=3,
        min_size=64,
        rpn_anchor_generator=AnchorGenerator(((16, 32),), ((1.0,),)),
        box_roi_pool=MultiScaleRoIAlign(["0"], 2, 1),
    )
    before = backbone.weight.clone()
    names = run(COCO_FILE, model)
    assert names["loss"] > 0 and backbone.weight.isfinite().all()
    assert not backbone.weight.equal(before)
    assert len(names["found"]) == COUNT and 0 <= names["scores"]["map"] < 1
