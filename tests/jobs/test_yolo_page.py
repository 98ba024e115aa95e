"""docs/jobs/yolo.md: Ultralytics' trainer gets the right batches, and resumes.

Ultralytics patches torch and Pillow as it is imported, so this file runs it in another process.
"""

import json
import shutil
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest
from support import ROOT, examples, run

sys.path.insert(0, str(ROOT))

from tools.benchmark import yolo

SETTINGS = {"epochs": 3, "close_mosaic": 1, "imgsz": 64, "batch": 8}


def test_the_recipe_has_at_most_30_lines():
    (code,) = examples("docs/jobs/yolo.md")
    assert len(list(filter(str.strip, code.splitlines()))) <= 30


@pytest.mark.skipif(not find_spec("ultralytics"), reason="needs ultralytics")
def test_it_trains_on_mosaics_closes_them_validates_on_rectangles_and_resumes(tmp_path):
    yolo.draw_shapes(tmp_path, {"train": 16, "val": 24}, 64)
    run(sys.executable, __file__, tmp_path)
    whole, resumed, validated = json.loads((tmp_path / "seen.json").read_text())
    assert [batch["tiles"] for batch in whole] == [[4]] * 4 + [[1]] * 2
    assert resumed == whole[2:]
    assert {tuple(batch["shape"]) for batch in validated} == {(32, 64), (64, 32), (64, 64)}
    assert {key for batch in validated for key in batch["keys"]} == set(map(str, range(24)))
    # A class has a colour of its own, which any shape has at the middle of its box.
    pairs = [pair for batch in validated + whole[4:] for pair in batch["classes"]]
    assert len(pairs) > 50 and sum(ours == seen for ours, seen in pairs) > 0.97 * len(pairs)


def describe(batch):
    height, width = shape = batch["img"].shape[2:]
    rows, (x, y, _, _) = batch["batch_idx"].long(), batch["bboxes"].T
    middles = batch["img"][rows, :, (y * height).long(), (x * width).long()]
    return {
        "keys": batch["im_file"],
        "shape": list(shape),
        "tiles": sorted(set(map(len, batch.get("mosaic_keys", ())))),
        "classes": list(zip(batch["cls"][:, 0].tolist(), middles.argmax(1).tolist(), strict=True)),
        "sum": batch["img"].sum().item(),
    }


def watch_training(folder):
    detect, trained, validated = yolo.import_offline(folder, "models.yolo.detect"), [], []

    def watch(kind, name, seen):
        usual = getattr(kind, name)
        setattr(kind, name, lambda self, batch: seen.append(describe(batch)) or usual(self, batch))

    def save_and_keep_first(self, save=detect.DetectionTrainer.save_model):
        saved = save(self)
        if self.epoch == 0:
            shutil.copy(self.last, folder / "first.pt")
        return saved

    watch(detect.DetectionTrainer, "preprocess_batch", trained)
    watch(detect.DetectionValidator, "preprocess", validated)
    detect.DetectionTrainer.save_model = save_and_keep_first
    assert 0 <= yolo.train(folder, True, **SETTINGS).metrics["metrics/mAP50(B)"] <= 1
    count = len(trained)
    yolo.train(folder, True, resume=str(folder / "first.pt"))
    (folder / "seen.json").write_text(json.dumps([trained[:count], trained[count:], validated]))


if __name__ == "__main__":
    watch_training(Path(sys.argv[1]))
