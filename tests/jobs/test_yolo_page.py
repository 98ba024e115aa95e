"""docs/jobs/yolo.md: Ultralytics' trainer gets the right batches, and resumes.

Ultralytics patches torch and Pillow as it is imported, so this file runs it in another process.
"""

import gc
import json
import os
import shutil
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from support import ROOT, examples, run, torchrun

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


@pytest.mark.skipif(not find_spec("ultralytics"), reason="needs ultralytics")
def test_two_ranks_share_the_images_and_score_each_once(tmp_path):
    yolo.draw_shapes(tmp_path, {"train": 16, "val": 9}, 64)
    torchrun(2, __file__, tmp_path)
    ranks = [json.loads((tmp_path / f"rank{rank}.json").read_text()) for rank in range(2)]
    for stage, count in ("trained", 16), ("validated", 9):
        keys = [key for rank in ranks for batch in rank[stage] for key in batch["keys"]]
        assert sorted(keys, key=int) == list(map(str, range(count)))
    assert [len(rank["trained"]) for rank in ranks] == [2, 2]
    labels = [path.read_text() for path in (tmp_path / "yolo/labels/val").glob("*.txt")]
    assert ranks[0]["objects"] == "".join(labels).count("\n")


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


def watched(folder):
    """Ultralytics' module, and the lists that will describe its batches."""
    detect, trained, validated = yolo.import_offline(folder, "models.yolo.detect"), [], []

    def watch(kind, name, seen):
        usual = getattr(kind, name)
        setattr(kind, name, lambda self, batch: seen.append(describe(batch)) or usual(self, batch))

    watch(detect.DetectionTrainer, "preprocess_batch", trained)
    watch(detect.DetectionValidator, "preprocess", validated)
    return detect, trained, validated


def watch_rank(folder, rank):
    """Ultralytics has ranks only on GPUs, so this replaces what it asks of CUDA and NCCL."""
    detect, trained, validated = watched(folder / f"rank{rank}")
    kind, parallel = detect.DetectionTrainer, torch.nn.parallel.DistributedDataParallel
    kind.train = lambda self: setattr(self, "world_size", 2) or self._do_train()
    kind._setup_ddp = lambda _: dist.init_process_group("gloo")
    kind.final_eval = lambda _: None
    start, reduce = parallel.__init__, dist.reduce
    parallel.__init__ = lambda self, model, device_ids, **rest: start(self, model, **rest)
    dist.reduce = lambda value, dst, op: reduce(value.div_(2), dst)
    # At this size, Ultralytics also asks whether the last batch may be short.
    trainer = yolo.train(folder, True, epochs=1, imgsz=32, batch=8)
    objects = 0 if rank else int(trainer.validator.metrics.nt_per_class.sum())
    seen = {"trained": trained, "validated": validated, "objects": objects}
    (folder / f"rank{rank}.json").write_text(json.dumps(seen))
    del trainer.model  # which would keep the process group alive
    gc.collect()
    dist.destroy_process_group()


def watch_training(folder):
    detect, trained, validated = watched(folder)

    def save_and_keep_first(self, save=detect.DetectionTrainer.save_model):
        saved = save(self)
        if self.epoch == 0:
            shutil.copy(self.last, folder / "first.pt")
        return saved

    detect.DetectionTrainer.save_model = save_and_keep_first
    assert 0 <= yolo.train(folder, True, **SETTINGS).metrics["metrics/mAP50(B)"] <= 1
    count = len(trained)
    yolo.train(folder, True, resume=str(folder / "first.pt"))
    (folder / "seen.json").write_text(json.dumps([trained[:count], trained[count:], validated]))


if __name__ == "__main__":
    if "RANK" in os.environ:
        watch_rank(Path(sys.argv[1]), int(os.environ["RANK"]))
    else:
        watch_training(Path(sys.argv[1]))
