"""The settings that a stream's `decode` and `on_error` take."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from importlib import import_module
from numbers import Real
from typing import Literal

import torch

from shardpipe.codecs.picture.fit import MAX_WASTE
from shardpipe.crops import CenterCrop, RandomResizedCrop
from shardpipe.decode.device import Device, parse_device
from shardpipe.errors import ShardpipeError, one_of
from shardpipe.fields import ParsedFields, Picture


@dataclass(frozen=True, kw_only=True)
class Decode:
    """Settings for a stream's `decode=`, as in `decode=Decode(background=(0, 0, 0))`.

    Args:
        background: The red, green and blue, each 0 to 255, that show through transparency.
        color_profile: Convert a picture that has an embedded ICC profile to sRGB, as viewers do.
            By default profiles are ignored, as in Pillow and torchvision. Masks never change.
        cache: Keep each picture's scaled pixels in the stream's disk cache, and decode it only on
            its first visit. Batches are identical to those without it.
        device: A CUDA device that decodes and fits JPEGs, through torchcodec. Whole batches then
            arrive there. The pixels differ slightly from the CPU's, and there can be no
            `transform`; a `batch_transform` runs in the trainer's thread.
    """

    background: tuple[int, int, int] = (255, 255, 255)
    color_profile: bool = False
    cache: bool = False
    device: Device | None = None

    def __post_init__(self) -> None:
        one_of("color_profile", self.color_profile, True, False)
        one_of("cache", self.cache, True, False)
        colour = tuple(self.background) if isinstance(self.background, Sequence) else ()
        if len(colour) != 3 or not all(type(c) is int and 0 <= c <= 255 for c in colour):
            raise ShardpipeError(
                f"background must be (red, green, blue), each 0 to 255, not {self.background!r}."
            )
        object.__setattr__(self, "background", colour)
        if self.device is not None:
            object.__setattr__(self, "device", parse_device(self.device))
        if self.gpu and self.cache:
            raise ShardpipeError(
                "The cache holds the CPU's pixels, so Decode takes cache=True or a device, not "
                "both. With the cache, pass device= to the Loader."
            )
        if self.gpu:
            _check_gpu(self.gpu)

    @property
    def gpu(self) -> torch.device | None:
        """The device that decodes JPEGs, unless that is the CPU."""
        device = self.device
        return device if isinstance(device, torch.device) and device.type != "cpu" else None

    def check(self, crop: object, fields: ParsedFields, transform: object) -> None:
        """Say at the start which of a stream's other arguments do not go with these settings."""
        self.check_transform(transform)
        crops = {"the stream's": crop}
        crops |= {f'"{n}"': f.crop for n, f in fields.items() if isinstance(f, Picture)}
        for owner, own in crops.items():
            if self.cache and (reason := _why_uncached(own)):
                warnings.warn(
                    f"Decode(cache=True) cannot serve {owner} crop, which {reason}. Those pictures "
                    'are decoded on every visit. crop="random" and flip=True can be served.',
                    stacklevel=6,
                )

    def check_transform(self, transform: object) -> None:
        if self.gpu and transform:
            raise ShardpipeError(
                "A transform runs on the CPU, and with Decode(device=) there is no picture yet. "
                "Use a batch_transform, which gets the batch on the GPU, or Field(decode=function)."
            )


def _why_uncached(crop: object) -> str | None:
    if isinstance(crop, RandomResizedCrop):
        return "draws a new scale for each visit"
    if isinstance(crop, CenterCrop) and MAX_WASTE * crop.share**2 < 4 / 3:  # for a usual photo
        return "keeps too little of a picture for all of it to be scaled"
    return None


def _check_gpu(device: torch.device) -> None:
    if device.type != "cuda":
        raise ShardpipeError(
            f'Only a CUDA device decodes JPEGs, not "{device}". Loader(device=) moves batches to '
            "any device."
        )
    try:
        import_module("torchcodec.decoders").decode_jpeg  # noqa: B018 (older versions lack it)
    except (ImportError, AttributeError, OSError, RuntimeError) as error:
        raise ShardpipeError(
            f"Decode(device=) needs torchcodec 0.16 or later, built for torch's CUDA ({error}). "
            "Run: pip install 'torchcodec>=0.16'"
        ) from None


@dataclass(frozen=True, kw_only=True)
class Skip:
    """Settings for a stream's `on_error=`, as in `on_error=Skip(limit=0.01)`.

    A sample that fails to be checked, decoded or transformed is logged and counted, and its row
    becomes a filler. A fault of a whole shard, a disk or a store is never skipped.

    Args:
        limit: The run stops once more than this share of a rank's rows so far have failed, or of
            1,000 rows if that is more.
    """

    limit: float = 0.1

    def __post_init__(self) -> None:
        if not isinstance(self.limit, Real) or not 0 <= self.limit < 1:
            raise ShardpipeError(f"limit is a share, at least 0 and under 1, not {self.limit!r}.")


OnError = Literal["raise", "skip"] | Skip
