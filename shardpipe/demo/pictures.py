"""Captioned pictures, drawn or taken from a folder, written as shards."""

import io
import random
from collections.abc import Iterator, Sequence
from pathlib import Path

from PIL import Image, ImageDraw
from webdataset import TarWriter

from shardpipe.codecs.picture.header import picture_header
from shardpipe.codecs.table import kind_of
from shardpipe.errors import ShardpipeError, describe, printable, warn
from shardpipe.storage.tar import why_ignored

SAMPLES_PER_SHARD = 100

Captioned = tuple[bytes, str]

_SIZES = [(256, 256), (320, 240), (240, 320), (384, 216), (216, 384), (300, 200), (360, 180)]
COLOURS = ["crimson", "orange", "gold", "seagreen", "teal", "royalblue", "orchid"]
SHAPES = {"triangle": 3, "square": 4, "hexagon": 6, "circle": 60}


def drawn(count: int) -> Iterator[Captioned]:
    choose = random.Random(0)
    for _ in range(count):
        (width, height), shape = choose.choice(_SIZES), choose.choice(list(SHAPES))
        colour, ground = choose.sample(COLOURS, 2)
        centre = choose.uniform(0.35, 0.65) * width, choose.uniform(0.35, 0.65) * height
        circle = centre, choose.uniform(0.2, 0.35) * min(width, height)
        image, file = Image.new("RGB", (width, height), ground), io.BytesIO()
        ImageDraw.Draw(image).regular_polygon(circle, SHAPES[shape], choose.randrange(90), colour)
        image.save(file, "JPEG", quality=90)
        yield file.getvalue(), f"{colour} {shape} on {ground}"


def found_in(folder: Path) -> Iterator[Captioned]:
    """The pictures under a folder, each captioned with its name."""
    if not folder.is_dir():
        raise ShardpipeError(f"{printable(str(folder))} is not a folder.")
    for path in sorted(folder.rglob("*")):
        name = path.relative_to(folder).as_posix()
        if why_ignored(name) or kind_of(path.suffix[1:].lower()) != "picture" or path.is_dir():
            continue
        try:
            data = path.read_bytes()
            picture_header(data)
        except (OSError, ValueError) as error:
            warn(describe(str(path), None, f"left out: {error}"))
        else:
            yield data, printable(path.stem)


def write_shards(
    samples: Sequence[Captioned], extension: str, folder: Path, name: str
) -> list[Path]:
    starts = range(0, len(samples), SAMPLES_PER_SHARD)
    paths = [folder / f"{name}-{number:03}.tar" for number in range(len(starts))]
    for start, path in zip(starts, paths, strict=True):
        with path.open("wb") as file, TarWriter(file, encoder=False) as tar:
            for i, (data, caption) in enumerate(samples[start : start + SAMPLES_PER_SHARD], start):
                tar.write({"__key__": f"{name}{i:04}", extension: data, "txt": caption.encode()})
    return paths
