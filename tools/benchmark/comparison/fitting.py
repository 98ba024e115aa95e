"""The fitting rule, written apart from shardpipe's, and the bucketing that the peers lack."""

import io
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import cache
from typing import Any

import numpy as np
import simplejpeg
from numpy.typing import NDArray
from PIL import Image

from shardpipe import Buckets
from tools.benchmark.comparison.cropping import Cut
from tools.benchmark.comparison.job import Job

Size = tuple[int, int]  # height, width
Sample = dict[str, Any]  # a tar's members, by extension


def stored_size(jpeg: bytes) -> Size:
    height, width, *_ = simplejpeg.decode_jpeg_header(jpeg)
    return height, width


@cache
def bucket_sizes(resolution: int) -> tuple[Size, ...]:
    return Buckets.for_resolution(resolution).sizes


@cache
def nearest_bucket(size: Size, resolution: int) -> Size:
    ratio = size[0] / size[1]
    return min(bucket_sizes(resolution), key=lambda b: abs(math.log(b[0] / b[1] / ratio)))


def bucket_of(sample: Sample, job: Job) -> Size | None:
    if job.resolution is None:
        return None
    if job.random_crop:
        return job.resolution, job.resolution
    return nearest_bucket(stored_size(sample["jpg"]), job.resolution)


def queued(samples: Iterable[Sample], job: Job) -> Iterator[tuple[Size | None, list[Sample]]]:
    """A queue for each bucket, of samples not yet decoded.

    Queues of pixels would take more memory, and hide finished work from a short measurement.
    """
    queues = defaultdict(list)
    for sample in samples:
        bucket = bucket_of(sample, job)
        queues[bucket].append(sample)
        if len(queues[bucket]) == job.batch_size:
            yield bucket, queues.pop(bucket)


def cover(size: Size, bucket: Size) -> tuple[Size, int, int]:
    """The size to scale to, and the top and left of the central crop."""
    scale = max(bucket[0] / size[0], bucket[1] / size[1])
    height, width = max(bucket[0], round(size[0] * scale)), max(bucket[1], round(size[1] * scale))
    return (height, width), (height - bucket[0]) // 2, (width - bucket[1]) // 2


def fit_with_pillow(
    jpeg: bytes, bucket: Size, cut: Cut | None = None, draft: bool = False
) -> NDArray[np.uint8]:
    """[height, width, 3]. With `draft`, the decoder shrinks a large picture on the way."""
    image: Image.Image = Image.open(io.BytesIO(jpeg))
    if cut:
        return np.array(_cropped(image, bucket, cut, draft))
    (height, width), top, left = cover((image.height, image.width), bucket)
    drafted = image.draft("RGB", (width, height)) if draft else None
    if image.mode != "RGB":
        image = image.convert("RGB")
    image = image.resize((width, height), Image.Resampling.BICUBIC, drafted and drafted[1])
    return np.array(image.crop((left, top, left + bucket[1], top + bucket[0])))


def _cropped(image: Image.Image, size: Size, cut: Cut, draft: bool) -> Image.Image:
    """Cut and then scaled, as torchvision's RandomResizedCrop does it to a Pillow image."""
    (w, h), (top, left, height, width, flipped) = image.size, cut
    least = math.ceil(w * size[1] / width), math.ceil(h * size[0] / height)
    drafted = image.draft("RGB", least) if draft else None
    if image.mode != "RGB":
        image = image.convert("RGB")
    box = left, top, left + width, top + height
    if drafted and image.size != (w, h):
        x0, y0, x1, y1 = (edge * drafted[1][2] / w for edge in box)
        image = image.resize(size[::-1], Image.Resampling.BICUBIC, (x0, y0, x1, y1))
    else:
        image = image.crop(box).resize(size[::-1], Image.Resampling.BICUBIC)
    return image.transpose(Image.Transpose.FLIP_LEFT_RIGHT) if flipped else image
