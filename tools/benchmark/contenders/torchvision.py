# mypy: disable-error-code="import-not-found, import-untyped"
"""Fitting as torchvision's guide to performance advises: v2, on uint8 with the channels last."""

from typing import Any

import torch
from torchvision.io import ImageReadMode, decode_jpeg
from torchvision.transforms.v2 import InterpolationMode
from torchvision.transforms.v2.functional import horizontal_flip, resize, resized_crop

from tools.benchmark.comparison.cropping import Cut
from tools.benchmark.comparison.fitting import Size, cover


def fit_with_torchvision(jpeg: bytes, bucket: Size, cut: Cut | None) -> Any:
    image = decode_jpeg(torch.frombuffer(jpeg, dtype=torch.uint8), ImageReadMode.RGB)
    if cut:
        image = resized_crop(image, *cut[:4], bucket, InterpolationMode.BICUBIC, antialias=True)
        return (horizontal_flip(image) if cut.flipped else image).permute(1, 2, 0)
    size, top, left = cover(image.shape[1:], bucket)
    image = resize(image, size, InterpolationMode.BICUBIC, antialias=True)
    return image[:, top : top + bucket[0], left : left + bucket[1]].permute(1, 2, 0)
