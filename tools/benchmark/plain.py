"""What a user would write with tarfile, Pillow and NumPy. As a script, it runs one command."""

import io
import json
import os
import random
import sys
import tarfile
import zlib
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

Sample = dict[str, Any]
PICTURES = "jpg", "png", "webp"


def decode(members: dict[str, bytes], side: int | None = None) -> Sample:
    """With a `side`, the image's central square is resized to it, and masks and boxes follow."""
    sample: Sample = {}
    for name, data in members.items():
        if name in PICTURES:
            image = Image.open(io.BytesIO(data)).convert("RGB")
            size = image.size
            image = _fit(image, side, Image.Resampling.BICUBIC) if side else image
            sample["image"] = np.array(image).transpose(2, 0, 1)
        elif name == "mask.png":
            mask: Image.Image = Image.open(io.BytesIO(data))
            mask = _fit(mask, side, Image.Resampling.NEAREST) if side else mask
            sample["mask"] = np.array(mask)[None]
        elif name.endswith("npy"):
            sample[name] = np.load(io.BytesIO(data))
        elif name.endswith(("json", "cls")):
            sample[name] = json.loads(data)
        elif name == "txt":
            sample[name] = data.decode()
    if side and "boxes.json" in sample:
        sample["targets"] = _move_boxes(sample.pop("boxes.json"), size, side)
    return sample


def _centre(size: tuple[int, int], side: int) -> tuple[Any, Any]:
    """The scale in x and y that covers a square, and the square's corner after it."""
    scaled = (np.array(size) * side / min(size)).round()
    return scaled / size, (scaled - side) // 2


def _fit(image: Image.Image, side: int, kernel: Image.Resampling) -> Image.Image:
    scale, corner = _centre(image.size, side)
    box = *(corner / scale), *np.minimum((corner + side) / scale, image.size)
    return image.resize((side, side), kernel, box)


def _move_boxes(stored: Sample, size: tuple[int, int], side: int) -> Sample:
    boxes = np.array(stored["boxes"], np.float32)
    boxes[:, 2:] += boxes[:, :2]
    scale, corner = _centre(size, side)
    boxes = (boxes * np.tile(scale, 2) - np.tile(corner, 2)).clip(0, side)
    left = (boxes[:, 2:] > boxes[:, :2]).all(axis=1)
    return {"boxes": boxes[left].astype(np.float32), "labels": np.array(stored["labels"])[left]}


def read(entry: Sample) -> dict[str, bytes]:
    """The members of one entry of an index."""
    with open(entry["shard"], "rb") as file:
        places = entry["members"].items()
        return {name: os.pread(file.fileno(), size, at) for name, (at, size, _) in places}


def index(shards: str, output: str) -> int:
    entries: list[Sample] = []
    for shard in sorted(Path(shards).glob("*.tar")):
        samples: dict[str, Sample] = {}
        with tarfile.open(shard) as tar:
            for info in tar:
                key, name = info.name.split(".", 1)
                data = tar.extractfile(info).read()  # type: ignore[union-attr]
                entry = samples.setdefault(key, {"shard": str(shard), "key": key, "members": {}})
                entry["members"][name] = info.offset_data, info.size, zlib.crc32(data)
                if name in PICTURES:
                    entry["size"] = Image.open(io.BytesIO(data)).size
        entries += samples.values()
    Path(output).write_text(json.dumps(entries))
    return len(entries)


def pack(files: str, output: str) -> int:
    samples: dict[str, list[Path]] = {}
    for path in sorted(Path(files).iterdir()):
        samples.setdefault(path.name.split(".")[0], []).append(path)
    Path(output).mkdir()
    with tarfile.open(Path(output, "0.tar"), "w") as tar:
        for paths in random.sample(list(samples.values()), len(samples)):
            for path in paths:
                info = tarfile.TarInfo(path.name)
                info.size = len(data := path.read_bytes())
                tar.addfile(info, io.BytesIO(data))
    return index(output, f"{output}/index.json")


def verify(listing: str) -> int:
    entries = json.loads(Path(listing).read_text())
    for entry in entries:
        members = read(entry)
        if any(zlib.crc32(members[name]) != crc for name, (*_, crc) in entry["members"].items()):
            sys.exit(f"{entry['key']} is damaged")
        decode(members)
    return len(entries)


def inspect(listing: str) -> int:
    entries = json.loads(Path(listing).read_text())
    print(Counter(tuple(entry.get("size", ())) for entry in entries))
    print(Counter(name for entry in entries for name in entry["members"]))
    return len(entries)


if __name__ == "__main__":
    print(globals()[sys.argv[1]](*sys.argv[2:]), "samples")
