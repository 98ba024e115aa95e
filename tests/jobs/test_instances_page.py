"""docs/jobs/instances.md: Mask R-CNN learns, and the truth scores an AP near 1 on its way back."""

import json
from pathlib import Path

import pytest

pytest.importorskip("torchvision")
pytest.importorskip("pycocotools")

import torch
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from pycocotools.mask import encode
from support import examples
from support.commands import write_folder
from support.instances import MIRROR, coco_file, image_of
from support.jobs import run_commands, run_page
from support.scenes import encoded
from torch import nn
from torchvision.models.detection import MaskRCNN
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.models.detection.faster_rcnn import FastRCNNPredictor, TwoMLPHead
from torchvision.models.detection.mask_rcnn import MaskRCNNHeads, MaskRCNNPredictor
from torchvision.ops import MultiScaleRoIAlign

import shardpipe as sp

PAGE = "docs/jobs/instances.md"
COUNT, SCALE = 12, 3

pytestmark = pytest.mark.filterwarnings("ignore:__array__", "ignore:.*(padding|fillers)")


def pack(crowds=True):
    document, files = coco_file(COUNT, SCALE), {}
    for annotation in document["annotations"]:
        annotation["iscrowd"] &= crowds
    for number, image in enumerate(document["images"]):
        image["file_name"] = name = f"{number}.jpg"
        jpeg = encoded(image_of(number, SCALE), "JPEG")
        files |= {f"coco/{split}2017/{name}": jpeg for split in ("train", "val")}
    for split in "train", "val":
        files[f"coco/annotations/instances_{split}2017.json"] = json.dumps(document)
    write_folder(".", files)
    run_commands(examples(PAGE, "sh")[0])


def test_mask_rcnn_learns_the_shapes():
    pack(crowds=False)
    torch.manual_seed(0)
    layers = nn.Conv2d(3, 16, 4, 2, 1), nn.ReLU(), nn.Conv2d(16, 16, 4, 2, 1), nn.ReLU()
    backbone = nn.Sequential(*layers)
    backbone.out_channels = 16
    model = MaskRCNN(
        backbone,
        min_size=48,
        rpn_anchor_generator=AnchorGenerator(((20,),), ((1.0,),)),
        rpn_post_nms_top_n_train=16,
        rpn_post_nms_top_n_test=16,
        box_roi_pool=MultiScaleRoIAlign(["0"], 4, 1),
        box_head=TwoMLPHead(16 * 4 * 4, 32),
        box_predictor=FastRCNNPredictor(32, 3),
        box_detections_per_img=3,
        mask_roi_pool=MultiScaleRoIAlign(["0"], 8, 1),
        mask_head=MaskRCNNHeads(16, [8], 1),
        mask_predictor=MaskRCNNPredictor(8, 8, 3),
    )
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    names = run_page(PAGE, model=model, optimizer=optimizer, epochs=12)
    assert names["evaluation"].stats[1] > 0.5  # the AP at an overlap of 0.5


@pytest.mark.parametrize("side", [200, 640])
def test_the_truth_scores_near_1_after_its_way_through_the_stream_and_back(side):
    pack()
    targets = sp.Boxes("boxes.json", format="xywh", extras=["masks", "keypoints"])
    fields = {"targets": targets, "id": sp.Field("boxes.json", path="image_id")}
    arguments = {"buckets": [f"{side}x{side}"], "crop": sp.Letterbox(), "flip": True}
    stream = sp.TrainStream(
        "instances-val/manifest.json", batch_size=COUNT, fields=fields, **arguments
    )
    batch, entries = next(iter(stream)), []
    assert 0 < batch["flipped"].sum() < COUNT
    for row, target in enumerate(batch["targets"]):
        found = sp.to_original(target, batch, row, mirror=MIRROR)
        for (x, y, x1, y1), label, mask, keypoints in zip(*found.values(), strict=True):
            entry = {"image_id": batch["id"][row], "category_id": int(label), "score": 1}
            entry["bbox"] = torch.stack([x, y, x1 - x, y1 - y]).tolist()
            entry["segmentation"] = encode(mask.numpy().copy("F"))
            entries.append(entry | {"keypoints": keypoints.flatten().tolist()})

    for kind, least in ("bbox", 0.999), ("keypoints", 0.999), ("segm", 0.98):
        truth = COCO(Path("coco/annotations/instances_val2017.json"))
        evaluation = COCOeval(truth, truth.loadRes([dict(entry) for entry in entries]), kind)
        evaluation.params.kpt_oks_sigmas = torch.full([3], 0.025).numpy()
        evaluation.evaluate()
        evaluation.accumulate()
        evaluation.summarize()
        assert evaluation.stats[0] > least
