"""What the comparisons with Ultralytics share: keeping it offline, drawn shapes, and training."""

import os
import random
import re
import shutil
import sys
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from PIL import Image, ImageDraw

from tools.benchmark.launch import ROOT, Failure, run_command

PAGE = ROOT / "docs" / "jobs" / "yolo.md"
NAMES = "box", "disc", "triangle"
# A detector of one scale, from Ultralytics' layers, that is small enough to train on a CPU.
MODEL = """
nc: 3
backbone:
  - [-1, 1, Conv, [16, 3, 2]]
  - [-1, 1, Conv, [24, 3, 2]]
  - [-1, 1, Conv, [32, 3, 2]]
  - [-1, 1, Conv, [32, 3, 1]]
head:
  - [[-1], 1, Detect, [nc]]
reg_max: 4
"""


def require_ultralytics() -> None:
    if not find_spec("ultralytics"):
        raise Failure("ultralytics is not installed.")


def import_offline(folder: Path, module: str) -> Any:
    """Import a part of Ultralytics with no look-up, analytics, installation or font download.

    It patches torch, OpenCV and Pillow as it is imported, so call this only in a fresh process.
    """
    settings = folder / "settings"
    (settings / "Ultralytics").mkdir(parents=True, exist_ok=True)
    fonts = Path(import_module("matplotlib").get_data_path(), "fonts", "ttf")
    shutil.copy(fonts / "DejaVuSans.ttf", settings / "Ultralytics" / "Arial.ttf")
    os.environ.update(YOLO_OFFLINE="true", YOLO_AUTOINSTALL="false", YOLO_CONFIG_DIR=str(settings))
    return import_module(f"ultralytics.{module}")


def page_block(language: str) -> str:
    """The recipe's page has one block in each language."""
    (block,) = re.findall(f"```{language}\n(.*?)```", PAGE.read_text(), re.DOTALL)
    return str(block)


def load_recipe(folder: Path) -> dict[str, Any]:
    """The names that the recipe defines, short of its last line, which trains."""
    import_offline(folder, "data")
    exec(page_block("python").rstrip().rpartition("\n")[0], names := dict[str, Any]())
    return names


def draw_shapes(folder: Path, counts: dict[str, int], side: int) -> None:
    """A YOLO folder with so many images in each split, packed as the recipe's page says."""
    for split, count in counts.items():
        for kind in "images", "labels":
            (folder / "yolo" / kind / split).mkdir(parents=True)
        for number in range(count):
            image, lines = _draw_scene(random.Random(f"{split} {number}"), side)
            image.save(folder / f"yolo/images/{split}/{number}.jpg", quality=95)
            (folder / f"yolo/labels/{split}/{number}.txt").write_text(lines)
    for line in page_block("sh").splitlines():
        words = [folder / w if "/" in w or w.startswith("boxes") else w for w in line.split()]
        run_command(sys.executable, "-m", *words)
    (folder / "shards.yaml").write_text(page_block("yaml"))
    (folder / "folders.yaml").write_text(
        f"train: yolo/images/train\nval: yolo/images/val\nnames: {list(NAMES)}\n"
    )
    (folder / "tiny.yaml").write_text(MODEL)


def train(folder: Path, from_shards: bool, **given: Any) -> Any:
    """Train on those shapes, with the recipe or with Ultralytics' loader. Returns the trainer."""
    detect = import_offline(folder, "models.yolo.detect")
    os.chdir(folder)
    settings = {"model": "tiny.yaml", "data": "shards.yaml" if from_shards else "folders.yaml"}
    settings |= {"project": str(folder / "runs"), "device": "cpu"}
    names = {"settings": settings | {"amp": False, "plots": False} | given}
    if from_shards:
        exec(page_block("python"), names)
        return names["trainer"]
    trainer = detect.DetectionTrainer(overrides=names["settings"])
    trainer.train()
    return trainer


def _draw_scene(draw: random.Random, side: int) -> tuple[Image.Image, str]:
    """Up to three bright shapes on a dark ground. None covers another."""
    short = side * draw.choice([2, 3, 4]) // 4
    width, height = draw.choice([(side, short), (short, side)])
    image = Image.new("RGB", (width, height), tuple(draw.randrange(60) for _ in range(3)))
    pen, lines, taken = ImageDraw.Draw(image), "", list[tuple[int, int, int, int]]()
    for _ in range(3):
        w, h = (draw.randint(side * 3 // 16, side * 3 // 8) for _ in range(2))
        x, y, label = draw.randint(0, width - w), draw.randint(0, height - h), draw.randrange(3)
        if any(x < x1 and x0 < x + w and y < y1 and y0 < y + h for x0, y0, x1, y1 in taken):
            continue
        taken.append((x, y, x + w, y + h))
        colour = tuple(draw.randrange(200, 256) if c == label else 60 for c in range(3))
        right, bottom = x + w - 1, y + h - 1
        if NAMES[label] == "triangle":
            pen.polygon([(x, bottom), (right, bottom), (x + w // 2, y)], colour)
        else:
            (pen.ellipse if label else pen.rectangle)((x, y, right, bottom), colour)
        lines += f"{label} {(x + w / 2) / width} {(y + h / 2) / height} {w / width} {h / height}\n"
    return image, lines
