"""Captioned clips of moving shapes, at several sizes, rates and lengths."""

import io
import random
from collections.abc import Iterator

import av
import numpy as np
from PIL import Image, ImageDraw

from shardpipe.demo.pictures import COLOURS, SHAPES, Captioned

_CLIP_SIZES = [(96, 96), (100, 80), (80, 100)]
_RATES = [12, 24, 25, 30]
_WAYS = {"left": (-1, 0), "right": (1, 0), "up": (0, -1), "down": (0, 1)}


def drawn(count: int) -> Iterator[Captioned]:
    choose = random.Random(0)
    for _ in range(count):
        (width, height), shape = choose.choice(_CLIP_SIZES), choose.choice(list(SHAPES))
        way, (across, down) = choose.choice(list(_WAYS.items()))
        colour, ground = choose.sample(COLOURS, 2)
        rate = choose.choice(_RATES)
        length, frames = round(rate * choose.uniform(0.6, 1.6)), []
        for number in range(length):
            offset = (number / length - 0.5) / 2
            centre = (0.5 + across * offset) * width, (0.5 + down * offset) * height
            frames.append(Image.new("RGB", (width, height), ground))
            ImageDraw.Draw(frames[-1]).regular_polygon((centre, 18), SHAPES[shape], 0, colour)
        yield _encoded(frames, rate), f"{colour} {shape} moving {way} on {ground}"


def _encoded(frames: list[Image.Image], rate: int) -> bytes:
    with av.open(file := io.BytesIO(), "w", "mp4") as container:
        stream = container.add_stream("libx264", rate, {"preset": "veryfast", "threads": "1"})
        stream.codec_context.width, stream.codec_context.height = frames[0].size
        for image in frames:
            frame = av.VideoFrame.from_ndarray(np.asarray(image), "rgb24")
            container.mux(stream.encode(frame.reformat(format="yuv420p", threads=1)))
        container.mux(stream.encode())
    return file.getvalue()
