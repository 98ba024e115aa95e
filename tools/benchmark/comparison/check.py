"""Proof that a contender does the work: whole batches, of the right bytes or pixels."""

import math
from collections.abc import Iterator
from itertools import islice, zip_longest
from typing import Any

import numpy as np

from tools.benchmark.comparison.cropping import Cut
from tools.benchmark.comparison.fitting import bucket_sizes, fit_with_pillow
from tools.benchmark.comparison.job import Batch, Job
from tools.benchmark.launch import Failure

BATCHES = 4
LEAST_PSNR = 35  # dB, of the median picture
LEAST_PSNR_REENCODED = 30  # a second round of JPEG is a loss that its user has chosen
IDENTICAL = 99.0  # dB; a finite stand-in, for percentiles and JSON


def check(batches: Iterator[Batch], job: Job) -> dict[str, float] | None:
    """The PSNR of its pictures, if it makes any, against the fitting rule done with Pillow."""
    scores: list[float] = []
    cuts: list[Cut] = []
    for batch in islice(batches, BATCHES):
        if len(batch["txt"]) != job.batch_size:
            raise Failure(f"a batch has {len(batch['txt'])} samples, not {job.batch_size}")
        originals = [job.data.originals[_number(name)].read_bytes() for name in batch["txt"]]
        if job.resolution is None:
            if list(map(bytes, batch["bin"])) != originals:
                raise Failure("its bytes are not the samples'")
            continue
        images = batch["image"].numpy()
        _, channels, height, width = images.shape
        bucket = height, width
        sizes = [(job.resolution,) * 2] if job.random_crop else bucket_sizes(job.resolution)
        if images.dtype != np.uint8 or channels != 3 or bucket not in sizes:
            raise Failure(f"{images.dtype}{list(images.shape)} is not uint8 RGB in a bucket's size")
        own = _cuts(batch, job.resolution) if job.random_crop else []
        cuts += own
        for image, jpeg, cut in zip_longest(images, originals, own):
            scores.append(_psnr(image.transpose(1, 2, 0), fit_with_pillow(jpeg, bucket, cut)))
    if job.resolution is None:
        return None
    if job.random_crop and len(set(cuts)) < 0.75 * len(scores):
        raise Failure("its crops are not random")
    median, fifth_percentile = map(float, np.percentile(scores, [50, 5]))
    least = LEAST_PSNR_REENCODED if job.data.reencoded else LEAST_PSNR
    if median < least:
        raise Failure(f"its median PSNR is {median:.1f} dB, under {least}")
    return {"median": median, "fifth_percentile": fifth_percentile}


def _cuts(batch: Batch, side: int) -> list[Cut]:
    if "affine" in batch:
        return [Cut.from_affine(affine, side) for affine in batch["affine"]]
    return [Cut._make(map(int, cut)) for cut in batch["cuts"]]


def _number(name: Any) -> int:
    return int(name if isinstance(name, str) else bytes(name))


def _psnr(image: Any, reference: Any) -> float:
    error = np.square(image.astype(np.float32) - reference).mean()
    return min(IDENTICAL, 10 * math.log10(255**2 / error)) if error else IDENTICAL
