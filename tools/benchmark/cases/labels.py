"""Instance masks and keypoints, against the plain code that a user would write with pycocotools.

Photos with 1 to 14 objects each, much as in COCO, are letterboxed to 640 x 640. The plain code is a
DataLoader with two workers, on Pillow and NumPy. It scales polygons and has pycocotools fill them
at that size, which is quicker than to resize their masks. Without "image", neither reads the photo.
"""

import io
import json
import sys
from collections.abc import Iterator
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

import shardpipe as sp
from tools.benchmark import plain
from tools.benchmark.cases.interfaces import WORKERS, time_items
from tools.benchmark.data import PHOTOS, find_jpegs
from tools.benchmark.launch import Failure, in_child
from tools.benchmark.plain import Sample
from tools.benchmark.table import Column, Figures, Row, Table, figure, spread, take_rounds

SIDE, BATCH, KEYPOINTS, MOST_PHOTOS = 640, 8, 17, 256
EXTRAS = {"boxes": [], "polygons": ["masks"], "runs": ["masks"], "keypoints": ["keypoints"]}
LEAST_OVERLAP = 0.98  # of two masks. Nearest neighbours may differ where two are equally near.


def run(
    scratch: Path,
    only: tuple[str, ...] = tuple(EXTRAS),
    reading: tuple[str, ...] = ("image and labels", "labels"),
    photos: Path = PHOTOS,
    rounds: int = 1,
    seconds: float = 1,
) -> Table:
    in_child(_write, scratch, photos, only)

    def measure(row: Row) -> Figures:
        return in_child(_compare, scratch / row["labels"], "image" in row["reading"], seconds)

    rows = [Row(labels=kind, reading=what) for kind, what in product(only, reading)]

    def ratio(clock: str) -> Column:
        return lambda row: spread([r[f"plain {clock}"] / r[clock] for r in row.runs], ".2f")

    columns: dict[str, Column] = {
        "Labels": lambda row: row["labels"],
        "Reading": lambda row: row["reading"],
        "CPU ms an image": figure("cpu", ".2f", 1000),
        "Plain code's": figure("plain cpu", ".2f", 1000),
        "Times as fast, by CPU time": ratio("cpu"),
        "By the clock": ratio("clock"),
    }
    return Table("The `Loader` against plain code.", take_rounds(rows, measure, rounds), columns)


def _write(scratch: Path, photos: Path, kinds: tuple[str, ...]) -> None:
    """For each kind of labels, a COCO file and the shards that `pack` makes of it."""
    from shardpipe.cli import main

    (folder := scratch / "images").mkdir()
    images = []
    for number, path in enumerate(find_jpegs(photos)[:MOST_PHOTOS]):
        (folder / f"{number}.jpg").write_bytes(path.read_bytes())
        width, height = Image.open(path).size
        images.append(
            {"id": number, "file_name": f"{number}.jpg", "width": width, "height": height}
        )
    for kind in kinds:
        random = np.random.default_rng(0)
        annotations = [
            _annotate(image, kind, random)
            for image in images
            for _ in range(random.integers(1, 15))
        ]
        file = scratch / f"{kind}.json"
        file.write_text(json.dumps({"images": images, "annotations": annotations}))
        if main(["pack", str(file), "-o", str(scratch / kind)]):
            raise Failure(f"pack refused {file}")
        plain.index(str(scratch / kind), str(scratch / kind / "plain.json"))


def _annotate(image: Sample, kind: str, random: np.random.Generator) -> Sample:
    """A blob of 8 to 48 points, whose sides are 4% to 80% of the image's."""
    from pycocotools import mask as coco

    size, count = np.array([image["width"], image["height"]]), random.integers(8, 49)
    reach = np.exp(random.uniform(np.log(0.02), np.log(0.4))) * size
    angles = np.sort(random.uniform(0, 2 * np.pi, count))
    offsets = np.c_[np.cos(angles), np.sin(angles)] * random.uniform(0.7, 1, (count, 1))
    points = (random.uniform(reach, size - reach) + offsets * reach).round(2)
    box = [*points.min(axis=0), *np.ptp(points, axis=0).round(2)]
    annotation = {"image_id": image["id"], "category_id": int(random.integers(80)), "bbox": box}
    if kind == "keypoints":
        spots = random.uniform(points.min(axis=0), points.max(axis=0), (KEYPOINTS, 2)).round()
        seen = random.integers(0, 3, (KEYPOINTS, 1))
        annotation["keypoints"] = np.c_[spots * (seen > 0), seen].ravel().tolist()
    elif kind != "boxes":
        annotation["segmentation"] = polygons = [points.ravel().tolist()]
        if kind == "runs":
            (runs,) = coco.frPyObjects(polygons, image["height"], image["width"])
            annotation["segmentation"] = runs | {"counts": runs["counts"].decode()}
    return annotation


class PlainDataset:
    def __init__(self, folder: Path, with_image: bool) -> None:
        self.entries, self._with_image = json.loads((folder / "plain.json").read_text()), with_image

    def __len__(self) -> int:
        return sys.maxsize

    def __getitem__(self, number: int) -> Sample:
        import torch

        entry = self.entries[number % len(self.entries)]
        names = ["boxes.json", *["jpg"] * self._with_image]
        members = plain.read(entry | {"members": {n: entry["members"][n] for n in names}})
        scaled = (np.array(entry["size"]) * SIDE / max(entry["size"])).round().astype(int)
        target = _move_labels(json.loads(members["boxes.json"]), entry["size"], scaled)
        sample: Sample = {"target": {k: torch.from_numpy(v) for k, v in target.items()}}
        if self._with_image:
            photo = Image.open(io.BytesIO(members["jpg"])).convert("RGB")
            image = Image.new("RGB", (SIDE, SIDE), (114, 114, 114))
            photo = photo.resize(tuple(scaled), Image.Resampling.BICUBIC)
            image.paste(photo, tuple((SIDE - scaled) // 2))
            sample["image"] = torch.from_numpy(np.array(image)).permute(2, 0, 1)
        return sample


def _move_labels(stored: Sample, size: list[int], scaled: Any) -> Sample:
    from pycocotools import mask as coco

    scale, corner = scaled / size, (SIDE - scaled) // 2
    boxes = np.array(stored["boxes"]).reshape(-1, 2, 2).cumsum(axis=1) * scale + corner
    target = {
        "boxes": boxes.reshape(-1, 4).astype(np.float32),
        "labels": np.array(stored["labels"]),
    }
    if "keypoints" in stored:
        points = np.array(stored["keypoints"], np.float32).reshape(len(boxes), -1, 3)
        points[..., :2] = (points[..., :2] * scale + corner) * (points[..., 2:] > 0)
        target["keypoints"] = points
    if "segmentation" not in stored:
        return target
    if isinstance(stored["segmentation"][0], list):
        moved = (
            [(np.reshape(polygon, (-1, 2)) * scale + corner).ravel().tolist() for polygon in own]
            for own in stored["segmentation"]
        )
        runs = [coco.merge(coco.frPyObjects(own, SIDE, SIDE)) for own in moved]
        return target | {"masks": np.ascontiguousarray(coco.decode(runs).transpose(2, 0, 1))}
    masks, (left, top) = np.zeros((len(boxes), SIDE, SIDE), np.uint8), corner
    for mask, own in zip(masks, stored["segmentation"], strict=True):
        resized = Image.fromarray(coco.decode(own)).resize(tuple(scaled), Image.Resampling.NEAREST)
        mask[top : top + scaled[1], left : left + scaled[0]] = np.asarray(resized)
    return target | {"masks": masks}


def _collate(samples: list[Sample]) -> Sample:
    import torch

    targets = [sample.pop("target") for sample in samples]
    return {**torch.utils.data.default_collate(samples), "target": targets}


def _compare(folder: Path, with_image: bool, seconds: float) -> Figures:
    import torch

    dataset: Any = PlainDataset(folder, with_image)
    numbers = {entry["key"]: number for number, entry in enumerate(dataset.entries)}
    boxes = sp.Boxes("boxes.json", format="xywh", extras=EXTRAS[folder.name])  # type: ignore[arg-type]
    fields: Sample = {"target": boxes, **({"image": "jpg"} if with_image else {})}
    arguments: Sample = {"buckets": [f"{SIDE}x{SIDE}"], "crop": sp.Letterbox(), "fields": fields}
    with sp.Loader(sp.TrainStream(folder / "manifest.json", batch_size=BATCH, **arguments)) as ours:
        batches = ours.batches(10**9)
        for key, target in _rows(batches):
            _check(key, target, dataset[numbers[key]]["target"])
        clock, cpu = time_items(batches, BATCH, seconds)
    theirs = torch.utils.data.DataLoader(dataset, BATCH, num_workers=WORKERS, collate_fn=_collate)
    plain_clock, plain_cpu = time_items(theirs, BATCH, seconds)
    return {"clock": clock, "cpu": cpu, "plain clock": plain_clock, "plain cpu": plain_cpu}


def _rows(batches: Iterator[Sample]) -> Iterator[tuple[str, Sample]]:
    for batch in next(batches), next(batches):
        yield from zip(batch["__key__"], batch["target"], strict=True)


def _check(key: str, ours: Sample, theirs: Sample) -> None:
    for name, value in theirs.items():
        if name == "masks":
            is_same = (ours[name] & value).sum() >= LEAST_OVERLAP * (ours[name] | value).sum()
        else:
            is_same = np.allclose(ours[name], value, atol=0.01)
        if not is_same:
            raise Failure(f'The {name} of "{key}" differ from the plain code\'s')
