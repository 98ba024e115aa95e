"""docs/jobs/volumes.md, on scans whose classes differ in brightness."""

import gc
import tracemalloc
from pathlib import Path

import pytest

pytest.importorskip("torchvision")  # not used, but it keeps these slow tests out of the main suite
pytest.importorskip("nibabel")

import nibabel
import numpy as np
import psutil
import torch
from support import examples
from support.commands import write_folder
from support.jobs import on_ranks, run_commands, run_page
from support.rasters import noise, png, tiff

import shardpipe as sp

PAGE = "docs/jobs/volumes.md"
CONVERT, TRAIN, VALIDATE, SATELLITE = range(4)
PATCH, SCANS = (8, 12, 12), 10


def labels_of(number):
    """[z, y, x]. Some are thinner than a patch, and one has no foreground."""
    labels = np.zeros((6 + 3 * (number % 4), 41 + number, 37), np.uint8)
    labels[1:4, 20:25, number : number + 5], labels[3:5, 30:33, 30:33] = 1, 2
    return labels * (number != 3)


@pytest.fixture(autouse=True)
def _one_thread():
    """On patches this small, torch's threads would only spin."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@pytest.fixture
def _packed():
    for folder in "imagesTr", "labelsTr":
        Path("raw", folder).mkdir(parents=True)
    for number in range(SCANS):
        labels = labels_of(number)
        image = 100 * labels + np.random.default_rng(number).normal(0, 15, labels.shape)
        files = {f"imagesTr/{number}_0000": image.astype("int16"), f"labelsTr/{number}": labels}
        for name, array in files.items():
            nibabel.save(nibabel.Nifti1Image(array.T, np.eye(4)), f"raw/{name}.nii.gz")
    exec(examples(PAGE)[CONVERT], {})
    run_commands(examples(PAGE, "sh")[0])


class ByBrightness(torch.nn.Conv3d):
    """It keeps the batches that it is trained on."""

    def __init__(self):
        super().__init__(1, 3, 1)
        self.weight.data = torch.tensor([0.0, 1, 2]).view(3, 1, 1, 1, 1)
        self.bias.data = torch.tensor([0.0, -2, -9])
        self.seen = []

    def forward(self, images):
        self.seen += [images] * self.training
        return super().forward(images)


def run(rate=0.0, epochs=0):
    model = ByBrightness()
    names = {"model": model, "optimizer": torch.optim.Adam(model.parameters(), rate)}
    names |= {"classes": 3, "patch": PATCH, "epochs": epochs}
    return run_page(PAGE, without=(CONVERT, SATELLITE), **names)


def outcome():
    names = run()
    return names["mean_dice"](names["model"])


@pytest.mark.usefixtures("_packed")
def test_an_epoch_has_250_steps_with_a_third_on_the_foreground_and_the_model_learns():
    names = run(rate=0.03, epochs=1)
    assert [images.shape for images in names["model"].seen] == [(2, 1, *PATCH)] * 250
    assert names["mean_dice"](names["model"]) > outcome() + 0.01

    centred = []
    for _, batch in zip(range(250), names["stream"], strict=False):
        assert batch["valid"].all()
        rows = zip(batch["points"], batch["crop_start"], batch["original_size"], strict=True)
        for points, start, whole in (row for row in rows if len(row[0])):
            spare = (whole - torch.tensor(PATCH)).clamp(min=0)
            starts = (points - torch.tensor(PATCH) // 2).clamp(min=0).minimum(spare)
            centred.append(bool((starts == start).all(dim=1).any()))
    assert 0.28 < np.mean(centred) < 0.44  # a few others are centred on a point by chance


@pytest.mark.usefixtures("_packed")
def test_dice_is_that_of_whole_scans_on_any_world_size_and_a_pass_leaves_nothing():
    names, scores = run(), []
    for sample in names["scans"]:
        predicted = names["model"](sample["npy"][None])[0].argmax(dim=0).numpy()
        truth = labels_of(int(sample["__key__"].rpartition("/")[2]))
        sizes = [(predicted == c).sum() + (truth == c).sum() for c in (1, 2)]
        hits = [((predicted == c) & (truth == c)).sum() for c in (1, 2)]
        scores.append([2 * h / s if s else np.nan for h, s in zip(hits, sizes, strict=True)])
    alone = names["mean_dice"](names["model"])
    assert 0.2 < alone < 0.99 and alone == pytest.approx(np.nanmean(scores, axis=0).mean())

    tracemalloc.start()
    assert names["mean_dice"](names["model"]) == alone
    gc.collect()
    arrays = tracemalloc.take_snapshot().filter_traces(
        [tracemalloc.DomainFilter(True, np.lib.tracemalloc_domain)]
    )
    tracemalloc.stop()
    assert sum(trace.size for trace in arrays.traces) < 4 * np.prod(PATCH)
    assert not [file for file in psutil.Process().open_files() if file.path.endswith(".tar")]
    assert on_ranks(2, outcome) == [alone] * 2


def test_satellite_scenes_keep_their_bands():
    scene = tiff(noise((260, 300, 13)), photometric="minisblack", planarconfig="contig")
    write_folder("scenes", {"a.tif": scene, "a_mask.png": png(noise((260, 300), "uint8"))})
    run_commands(examples(PAGE, "sh")[1])
    exec(examples(PAGE)[SATELLITE], names := {"sp": sp, "IGNORE": 255})
    assert names["image"].shape == (8, 13, 256, 256) and names["image"].max() > 255
