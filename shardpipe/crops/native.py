"""`NativeSize`: each image whole, at about its own size, and the tokens that it then comes to."""

from dataclasses import KW_ONLY
from functools import lru_cache
from typing import TypeVar

import numpy as np

from shardpipe.arguments import frozen
from shardpipe.arrays import Ints
from shardpipe.crops.base import Crop
from shardpipe.errors import ShardpipeError, whole_number
from shardpipe.geometry import MAX_SIDE, Geometry, Size

Count = TypeVar("Count", int, Ints)


@frozen
class NativeSize(Crop):
    """The crop of Qwen-VL and NaViT, which keeps each image whole and at about its own size.

        TrainStream(
            "chats.json",
            batch_size=1,
            buckets=Packs("tokens", 8192),
            crop=NativeSize(28, max_pixels=1_000_000),
            fields={"tokens": Field("tokens.npy", collate="concat"), "images": "*.jpg"},
        )

    Each side is rounded to the nearest multiple. If the area is then out of bounds, the image is
    scaled to the bound, and its sides are rounded towards the allowed side of it. These are the
    sizes of transformers' Qwen-VL image processors. The image is resized once, on a decoding
    thread, with antialiased bicubic, after the decoder has shrunk a large JPEG by 2, 4 or 8.

    Args:
        multiple: The side of one token, in pixels: 28 for Qwen2-VL and Qwen2.5-VL, and 32 for
            Qwen3-VL.
        min_pixels: The least area of an image or a frame. A side is never less than `multiple`.
        max_pixels: The greatest area. Only a strip that is one token wide can exceed it.
        frames_per_token: How many frames of a video one token covers.

    **Batches.** Images, videos, their times and masks come as lists with an entry for each row, and
    a field with a star as a list of lists. Every image gets a size of its own, and masks and boxes
    follow the main one. A `Video` has all the frames that it can fill at its `fps`. A `Picture`,
    or a `Video` with a `size`, keeps that size.

    **Tokens.** Under `Packs`, an image adds height x width / `multiple`² to its sample's length. A
    video adds as much for each `frames_per_token` frames, rounded up. An `Array` counts if it is
    the main image. Fields with a size of their own add nothing.

    It takes the place of the buckets' sizes, so buckets that resize are refused with it.
    """

    multiple: int
    _: KW_ONLY
    min_pixels: int | None = None
    max_pixels: int | None = None
    frames_per_token: int = 2

    keeps_whole = True
    needs_size = False

    def __post_init__(self) -> None:
        for name, most in _LIMITS.items():
            if (value := getattr(self, name)) is None and name.endswith("pixels"):
                continue
            if (value := whole_number(name, value, least=1)) > most:
                raise ShardpipeError(f"{name} is at most {most:,}, not {value:,}.")
            object.__setattr__(self, name, value)
        least = max(self.min_pixels or 0, self.multiple**2)
        if self.max_pixels and self.max_pixels < least:
            raise ShardpipeError(
                f"max_pixels is an area, and must be at least min_pixels and one token: {least:,}, "
                f"not {self.max_pixels:,}. For N tokens, pass N * {self.multiple}**2."
            )

    def __call__(self, original: Size, target: Size, seed: int, flipped: bool) -> Geometry:
        return Geometry.whole(original, _resize(self, original), flipped)

    def sizes(self, originals: Ints) -> Ints:
        """[image, 2]: the height and width that each gets. A size of 0 x 0 stays so."""
        multiple, sides = self.multiple, np.asarray(originals, np.float64)
        area = sides.prod(axis=1, keepdims=True).clip(min=1)
        # Each operation is that of Qwen's `smart_resize`, so that floats round as they do there.
        tokens = np.rint(sides / multiple)
        if not self.min_pixels:
            tokens = tokens.clip(min=1)
        rounded = tokens.prod(axis=1, keepdims=True) * multiple**2
        if self.min_pixels:
            enlarged = np.ceil(sides * np.sqrt(self.min_pixels / area) / multiple)
            tokens = np.where(rounded < self.min_pixels, enlarged, tokens)
        if self.max_pixels:
            reduced = np.floor(sides / np.sqrt(area / self.max_pixels) / multiple).clip(min=1)
            tokens = np.where(rounded > self.max_pixels, reduced, tokens)
        return np.asarray(tokens * multiple * (sides > 0), np.int64)

    def tokens(self, originals: Ints) -> Ints:
        """Those of each image, or of each of a video's `time_steps`."""
        return np.asarray(self.sizes(originals).prod(axis=1) // self.multiple**2)

    def time_steps(self, frames: Count) -> Count:
        """The tokens along the time of a video."""
        return -(-frames // self.frames_per_token)


_LIMITS = {
    "multiple": MAX_SIDE,
    "min_pixels": MAX_SIDE**2,
    "max_pixels": 1 << 53,
    "frames_per_token": 1 << 31,
}


@lru_cache(4096)
def _resize(crop: NativeSize, original: Size) -> Size:
    ((height, width),) = crop.sizes(np.array([original])).tolist()
    return height, width
