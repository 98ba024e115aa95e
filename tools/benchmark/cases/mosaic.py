"""Mosaic, scale, shift and flip at 640, against Ultralytics' own loader.

    ultralytics         its dataset and DataLoader, with a worker for each core
    ultralytics cached  the same with cache="ram", which holds every decoded image
    shardpipe           a Loader with its defaults
    shardpipe cached    the same with Decode(cache=True), once that is full

The photos are stored as COCO's are, with a longer side of 640, and have 7 boxes on average. All
ways end in the batch that Ultralytics' trainer takes, ours through the functions of
docs/jobs/yolo.md. With jitter, all run its HSV transform. Random rows cannot be compared one by
one, so each way's boxes, padding and brightness must agree on average with its loader's.
"""

import io
import random
import time
from collections import deque
from collections.abc import Iterator
from contextlib import closing, contextmanager
from itertools import chain, islice, repeat
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps

import shardpipe as sp
from tools.benchmark import yolo
from tools.benchmark.comparison.timing import cpu_seconds
from tools.benchmark.data import PHOTOS, find_jpegs, write_tar
from tools.benchmark.internals import usable_cores
from tools.benchmark.launch import Failure, in_child
from tools.benchmark.table import Figures, Row, Table, plain, ratios, spread, take_rounds

SIDE = 640
RATE, CPU = "Rows/s", "CPU ms/row"
WAYS = "ultralytics", "ultralytics cached", "shardpipe", "shardpipe cached"
AVERAGES = "Boxes/row", "Not padding, %", "Brightness"
TOLERANCE = 0.15  # of each average, as a share of the peer's
CHECKED_ROWS = 384


def run(
    scratch: Path,
    photos: Path = PHOTOS,
    images: int = 1000,
    batch_size: int = 16,
    rounds: int = 3,
    seconds: float = 1,
) -> Table:
    yolo.require_ultralytics()
    _write_data(scratch, find_jpegs(photos), images)
    rows = in_child(_measure_all, scratch, batch_size, rounds, seconds)
    peers = {row["jitter"]: row for row in rows if row["way"] == WAYS[0]}
    for row in rows:
        with row.noting_failure():
            _check_averages(row, peers[row["jitter"]])

    def against_peer(row: Row) -> str:
        return spread(ratios(row, peers[row["jitter"]], RATE), ".2f")

    columns = plain(rows) | {"x Ultralytics": against_peer}
    return Table(f"{images:,} images, in batches of {batch_size}.", rows, columns)


def _write_data(folder: Path, photos: list[Path], count: int) -> None:
    """The same files as a YOLO folder, and in shards."""
    jpegs, draw, samples = list(map(_as_in_coco, photos[:count])), random.Random(0), []
    for kind in "images", "labels":
        (folder / kind).mkdir()
    for number in range(count):
        jpeg, text = jpegs[number % len(jpegs)], ""
        for _ in range(draw.randint(1, 13)):
            w, h = (draw.uniform(0.03, 0.5) for _ in range(2))
            x, y = (draw.uniform(side / 2, 1 - side / 2) for side in (w, h))
            text += f"{draw.randrange(80)} {x:.6f} {y:.6f} {w:.6f} {h:.6f}\n"
        (folder / f"images/{number}.jpg").write_bytes(jpeg)
        (folder / f"labels/{number}.txt").write_text(text)
        samples.append((str(number), {"jpg": jpeg, "boxes.txt": text.encode()}))
    write_tar(folder / "train.tar", samples)
    sp.build_manifest([folder / "train.tar"], folder / "train.json")


def _as_in_coco(path: Path) -> bytes:
    with Image.open(path) as image:
        fitted = ImageOps.contain(image.convert("RGB"), (SIDE, SIDE))
    fitted.save(file := io.BytesIO(), "JPEG", quality=90)
    return file.getvalue()


def _measure_all(folder: Path, batch_size: int, rounds: int, seconds: float) -> list[Row]:
    """One process for all, since importing Ultralytics takes longer than a measurement."""

    def measure(row: Row) -> Figures:
        way = _shardpipe if row["way"].startswith("shardpipe") else _ultralytics
        is_cached, jitters = row["way"].endswith("cached"), row["jitter"] == "yes"
        with way(folder, batch_size, is_cached, jitters) as loader:
            batches = chain.from_iterable(repeat(loader))
            averages = {} if row.runs else _averages(islice(batches, CHECKED_ROWS // batch_size))
            _time(batches, seconds / 2)  # what was made ahead
            return _time(batches, seconds) | averages

    rows = [Row(jitter=jitter, way=way) for jitter in ("no", "yes") for way in WAYS]
    return take_rounds(rows, measure, rounds)


@contextmanager
def _ultralytics(folder: Path, batch_size: int, is_cached: bool, jitters: bool) -> Iterator[Any]:
    settings = {"imgsz": SIDE, "cache": is_cached and "ram"}
    settings |= {} if jitters else {"hsv_h": 0, "hsv_s": 0, "hsv_v": 0}
    arguments = yolo.import_offline(folder, "cfg").get_cfg(overrides=settings)
    build = yolo.import_offline(folder, "data")
    about = {"names": {n: str(n) for n in range(80)}, "nc": 80, "channels": 3}
    dataset = build.build_yolo_dataset(arguments, str(folder / "images"), batch_size, about)
    with closing(build.build_dataloader(dataset, batch_size, usable_cores(), device="cpu")) as own:
        yield own


@contextmanager
def _shardpipe(folder: Path, batch_size: int, is_cached: bool, jitters: bool) -> Iterator[Any]:
    recipe = yolo.load_recipe(folder)
    stream = sp.TrainStream(
        folder / "train.json",
        batch_size=batch_size,
        buckets=[f"{SIDE}x{SIDE}"],
        crop=sp.Mosaic(),
        flip=True,
        fields={"img": "jpg", "targets": sp.Boxes("boxes.txt", format="yolo")},
        decode=sp.Decode(cache=is_cached),
        transform=recipe["jitter"] if jitters else None,
    )
    with sp.Loader(stream) as loader:
        if is_cached:
            deque(loader, maxlen=0)
        yield map(recipe["to_yolo"], loader.batches(10**9))
        # The second epoch's first batches are begun before the first has stored all its images.
        if is_cached and loader.stats()["cache_misses"] > (len(loader) + 4) * batch_size:
            raise Failure("the cache has no room for the images")


def _time(batches: Iterator[Any], seconds: float) -> Figures:
    """Workers finish their batches in bursts, so only whole turns are timed."""
    count, cpu, start = 0, cpu_seconds(), time.perf_counter()
    while (elapsed := time.perf_counter() - start) < seconds:
        count += sum(len(batch["img"]) for batch in islice(batches, usable_cores()))
    return {RATE: count / elapsed, CPU: 1000 * (cpu_seconds() - cpu) / count}


def _averages(batches: Iterator[Any]) -> Figures:
    rows, totals = 0, np.zeros(len(AVERAGES))
    for batch in batches:
        if batch["img"].shape[1:] != (3, SIDE, SIDE):
            raise Failure(f"its images are of {batch['img'].shape}")
        pixels = batch["img"].numpy()[..., 4::8, 4::8]
        is_padding = (pixels == pixels[:, :1]).all(axis=1) & (pixels[:, 0] == _fills(pixels))
        rows += len(pixels)
        shown = 100 * (1 - is_padding.mean(axis=(1, 2)))
        totals += len(batch["bboxes"]), shown.sum(), pixels.mean(axis=(1, 2, 3)).sum()
    return dict(zip(AVERAGES, (totals / rows).tolist(), strict=True))


def _fills(pixels: Any) -> Any:
    """The commonest grey of each row, since jitter changes that of the padding."""
    greys = (row[0][(row == row[:1]).all(axis=0)] for row in pixels)
    return np.array([np.bincount(own, minlength=1).argmax() for own in greys])[:, None, None]


def _check_averages(row: Row, peer: Row) -> None:
    for name in AVERAGES:
        for ratio in ratios(row, peer, name):
            if abs(ratio - 1) > TOLERANCE:
                raise Failure(f"{name} is {ratio:.2f} times that of Ultralytics' loader")
