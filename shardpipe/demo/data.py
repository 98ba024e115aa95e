"""Captioned images and videos, drawn or taken from a folder, and written as shards."""

import io
import random
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

from shardpipe.codecs.picture.header import picture_header
from shardpipe.codecs.table import kind_of
from shardpipe.errors import ShardpipeError, describe, printable, warn
from shardpipe.storage.tar import why_ignored
from shardpipe.storage.tar_writer import TarWriter

SAMPLES_PER_SHARD = 100

Captioned = tuple[bytes, str]

_IMAGE_SIZES = [(256, 256), (320, 240), (240, 320), (384, 216), (216, 384), (300, 200), (360, 180)]
_COLOURS = ["crimson", "orange", "gold", "seagreen", "teal", "royalblue", "orchid"]
_SHAPES = {"triangle": 3, "square": 4, "hexagon": 6, "circle": 60}

_VIDEO_SIZES = [(96, 96), (100, 80), (80, 100)]
_RATES = [12, 24, 25, 30]
_WAYS = {"left": (-1, 0), "right": (1, 0), "up": (0, -1), "down": (0, 1)}


def draw_images(count: int) -> Iterator[Captioned]:
    choose = random.Random(0)
    for _ in range(count):
        (width, height), shape = choose.choice(_IMAGE_SIZES), choose.choice(list(_SHAPES))
        colour, ground = choose.sample(_COLOURS, 2)
        centre = choose.uniform(0.35, 0.65) * width, choose.uniform(0.35, 0.65) * height
        circle = centre, choose.uniform(0.2, 0.35) * min(width, height)
        image, file = Image.new("RGB", (width, height), ground), io.BytesIO()
        ImageDraw.Draw(image).regular_polygon(circle, _SHAPES[shape], choose.randrange(90), colour)
        image.save(file, "JPEG", quality=90)
        yield file.getvalue(), f"{colour} {shape} on {ground}"


def draw_videos(count: int) -> Iterator[Captioned]:
    choose = random.Random(0)
    for _ in range(count):
        (width, height), shape = choose.choice(_VIDEO_SIZES), choose.choice(list(_SHAPES))
        way, (across, down) = choose.choice(list(_WAYS.items()))
        colour, ground = choose.sample(_COLOURS, 2)
        rate = choose.choice(_RATES)
        length, frames = round(rate * choose.uniform(0.6, 1.6)), []
        for number in range(length):
            offset = (number / length - 0.5) / 2
            centre = (0.5 + across * offset) * width, (0.5 + down * offset) * height
            frames.append(Image.new("RGB", (width, height), ground))
            ImageDraw.Draw(frames[-1]).regular_polygon((centre, 18), _SHAPES[shape], 0, colour)
        yield _encode_video(frames, rate), f"{colour} {shape} moving {way} on {ground}"


def find_images(folder: Path) -> Iterator[Captioned]:
    """The images under a folder, each captioned with its name."""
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
        with path.open("wb") as file, TarWriter(file) as tar:
            for i, (data, caption) in enumerate(samples[start : start + SAMPLES_PER_SHARD], start):
                tar.add(f"{name}{i:04}", {extension: data, "txt": caption.encode()})
    return paths


def _encode_video(frames: list[Image.Image], rate: int) -> bytes:
    import av  # which only --video needs

    with av.open(file := io.BytesIO(), "w", "mp4") as container:
        stream = container.add_stream("libx264", rate, {"preset": "veryfast", "threads": "1"})
        stream.codec_context.width, stream.codec_context.height = frames[0].size
        for image in frames:
            frame = av.VideoFrame.from_ndarray(np.asarray(image), "rgb24")
            container.mux(stream.encode(frame.reformat(format="yuv420p", threads=1)))
        container.mux(stream.encode())
    return file.getvalue()
