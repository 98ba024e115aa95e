"""The usual jobs, each as samples to store and the arguments that a stream reads them with."""

import io
import json
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import count, cycle, islice
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

import shardpipe as sp
from tools.benchmark.data import find_jpegs, write_tar

Members = dict[str, bytes]


@dataclass(frozen=True)
class Workload:
    """`samples` takes the folder of photos or videos. `distinct` of them go into a shard."""

    samples: Callable[[Path], Iterator[Members]]
    distinct: int
    arguments: Callable[[], dict[str, Any]]  # a function, since some of them import torch

    def write(self, folder: Path, originals: Path, shards: int) -> list[str]:
        """Links to one tar. A sample's key is its place in it."""
        folder.mkdir()
        paths = [folder / f"{number:05}.tar" for number in range(shards)]
        samples = enumerate(islice(self.samples(originals), self.distinct))
        write_tar(paths[0], ((f"{number:06}", members) for number, members in samples))
        for path in paths[1:]:
            os.link(paths[0], path)
        return list(map(str, paths))


def photos(folder: Path) -> Iterator[Members]:
    for path in cycle(find_jpegs(folder)):
        yield {"jpg": path.read_bytes(), "txt": path.stem.encode()}


def converted(extension: str, folder: Path) -> Iterator[Members]:
    for sample in photos(folder):
        image = Image.open(io.BytesIO(sample["jpg"])).convert("RGB")
        yield {extension: _saved(image, extension), "txt": sample["txt"]}


def thumbnails(folder: Path) -> Iterator[Members]:
    for number, sample in enumerate(photos(folder)):
        image = Image.open(io.BytesIO(sample["jpg"])).convert("RGB").resize((32, 32))
        yield {"png": _saved(image, "png"), "cls": b"%d" % (number % 10)}


def annotated(folder: Path) -> Iterator[Members]:
    """A mask of 21 classes in patches, and 1 to 15 boxes as COCO stores them."""
    random = np.random.default_rng(0)
    for sample in photos(folder):
        size = Image.open(io.BytesIO(sample["jpg"])).size
        patches = Image.fromarray(random.integers(0, 21, (9, 11), np.uint8))
        boxes = random.uniform(0.05, 0.5, (random.integers(1, 16), 4)) * (size * 2)
        labels = random.integers(0, 80, len(boxes))
        targets = {"boxes": boxes.round(2).tolist(), "labels": labels.tolist()}
        yield {
            "jpg": sample["jpg"],
            "mask.png": _saved(patches.resize(size, Image.Resampling.NEAREST), "png"),
            "boxes.json": json.dumps(targets).encode(),
        }


def latents(_: Path) -> Iterator[Members]:
    random = np.random.default_rng(0)
    for number in count():
        yield {
            "latent.npy": _npy(random.standard_normal((4, 64, 64)).astype(np.float16)),
            "tokens.npy": _npy(random.integers(0, 49_408, 77)),
            "txt": b"a photo of the thing with the number %d, on a sunny day" % number,
            "json": json.dumps({"id": number, "score": random.random(), "crop": [0, 32]}).encode(),
        }


def large_arrays(_: Path) -> Iterator[Members]:
    random = np.random.default_rng(0)
    while True:
        yield {"npy": _npy(random.random((16, 16, 64, 64), np.float32))}


def tokens(_: Path) -> Iterator[Members]:
    random = np.random.default_rng(0)
    while True:
        length = int(np.clip(random.lognormal(np.log(400), 0.7), 1, 2048))
        yield {"npy": _npy(random.integers(0, 100_000, length, np.int32))}


def clips(folder: Path) -> Iterator[Members]:
    from tools.benchmark.clips import find_clips

    for path in cycle(find_clips(folder, 33 / 16)):
        yield {"mp4": path.read_bytes()}


def _saved(image: Image.Image, extension: str) -> bytes:
    image.save(file := io.BytesIO(), extension)
    return file.getvalue()


def _npy(array: np.ndarray[Any, Any]) -> bytes:
    np.save(file := io.BytesIO(), array)
    return file.getvalue()


def _fitted() -> dict[str, Any]:
    return {"batch_size": 16, "buckets": 512}


def _square() -> dict[str, Any]:
    return {"batch_size": 8, "buckets": ["256x256"]}


def _cropped() -> dict[str, Any]:
    return {"batch_size": 64, "buckets": ["224x224"], "crop": sp.RandomResizedCrop(), "flip": True}


def _annotated() -> dict[str, Any]:
    mask, boxes = sp.Mask("mask.png", fill=255), sp.Boxes("boxes.json", format="xywh")
    fields = {"image": "jpg", "mask": mask, "targets": boxes}
    return {"batch_size": 16, "buckets": ["512x512"], "fields": fields}


def _padded() -> dict[str, Any]:
    return {"batch_size": 64, "fields": {"tokens": sp.Field("npy", collate="pad")}}


def _frames() -> dict[str, Any]:
    buckets, fields = sp.Buckets(["448x256"], frames=[33]), {"video": sp.Video("mp4", fps=16)}
    return {"batch_size": 2, "buckets": buckets, "fields": fields}


WORKLOADS = {
    "photos-512": Workload(photos, 250, _fitted),
    "random-crop": Workload(photos, 250, _cropped),
    "masks-boxes": Workload(annotated, 250, _annotated),
    "latents": Workload(latents, 1000, partial(dict, batch_size=64)),
    "tokens": Workload(tokens, 4000, _padded),
    "png": Workload(partial(converted, "png"), 50, _square),
    "webp": Workload(partial(converted, "webp"), 50, _square),
    "small-shards": Workload(thumbnails, 8, partial(dict, batch_size=64)),
    "large-arrays": Workload(large_arrays, 8, partial(dict, batch_size=4)),
    "video": Workload(clips, 10, _frames),
}
