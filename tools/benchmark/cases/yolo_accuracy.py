"""The mAP that Ultralytics' trainer reaches from shardpipe, and from its own loader.

A small detector is trained from scratch on drawn shapes, once for each seed: by the recipe of
docs/jobs/yolo.md, and by the stock trainer on the same files. Both have mosaics until the last
quarter of the epochs, colour jitter and flips. mAP is COCO's, over IoUs from 0.5 to 0.95.

Each model is scored twice: by its own trainer's validation, and then by Ultralytics' loader, so
that a difference in validation cannot hide one in training. It fails if the recipe's mean of either
is over 0.02 from that of the stock trainer.
"""

from pathlib import Path
from statistics import mean

from tools.benchmark import yolo
from tools.benchmark.launch import Failure, in_child
from tools.benchmark.table import Figures, Row, Table, figure, plain, take_rounds

SIDE, BATCH_SIZE = 96, 16
TOLERANCE = 0.02
OWN, COMMON = "mAP, own validation", "mAP, Ultralytics' validation"
_MAP = "metrics/mAP50-95(B)"


def run(scratch: Path, images: int = 256, epochs: int = 20, seeds: int = 6) -> Table:
    yolo.require_ultralytics()
    yolo.draw_shapes(scratch, {"train": images, "val": 200}, SIDE)
    peer, ours = rows = [Row(loader="ultralytics"), Row(loader="shardpipe")]
    take_rounds(rows, lambda r: in_child(_train, scratch, r is ours, epochs, len(r.runs)), seeds)
    if peer.in_play and ours.in_play:
        with ours.noting_failure():
            _check_means(ours, peer)
    about = f"{images} images at {SIDE} pixels, {epochs} epochs, and {seeds} seed(s)."
    return Table(about, rows, plain(rows) | {name: figure(name, ".3f") for name in (OWN, COMMON)})


def _check_means(ours: Row, peer: Row) -> None:
    gaps = {name: mean(ours.figures(name)) - mean(peer.figures(name)) for name in (OWN, COMMON)}
    if max(map(abs, gaps.values())) > TOLERANCE:
        raise Failure("; ".join(f"{name} differs by {gap:+.3f}" for name, gap in gaps.items()))


def _train(folder: Path, from_shards: bool, epochs: int, seed: int) -> Figures:
    schedule = {"epochs": epochs, "close_mosaic": epochs // 4, "warmup_epochs": 1, "val": False}
    rates = {"optimizer": "AdamW", "lr0": 0.01, "warmup_bias_lr": 0.01, "nbs": BATCH_SIZE}
    sizes = {"imgsz": SIDE, "batch": BATCH_SIZE}
    trainer = yolo.train(folder, from_shards, seed=seed, **schedule, **rates, **sizes)
    settings: dict[str, object] = {
        "data": "folders.yaml",
        "project": str(folder / "runs"),
        "plots": False,
    }
    settings |= {"rect": True, "device": "cpu", "mode": "val"} | sizes
    validator = yolo.import_offline(folder, "models.yolo.detect").DetectionValidator(args=settings)
    return {OWN: trainer.metrics[_MAP], COMMON: validator(model=trainer.last)[_MAP]}
