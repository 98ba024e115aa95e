# mypy: disable-error-code="import-not-found, import-untyped"
"""Fitting as torchvision's guide to performance advises: v2, on uint8 with the channels last."""

from typing import Any

import torch
from torchvision.io import ImageReadMode, decode_jpeg
from torchvision.transforms.v2 import InterpolationMode
from torchvision.transforms.v2.functional import resize

from tools.benchmark.comparison.fitting import Size, cover


def fit_with_torchvision(jpeg: bytes, bucket: Size) -> Any:
    image = decode_jpeg(torch.frombuffer(jpeg, dtype=torch.uint8), ImageReadMode.RGB)
    size, top, left = cover(image.shape[1:], bucket)
    image = resize(image, size, InterpolationMode.BICUBIC, antialias=True)
    return image[:, top : top + bucket[0], left : left + bucket[1]].permute(1, 2, 0)
