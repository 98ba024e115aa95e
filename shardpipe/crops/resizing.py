"""The crops that scale one image to its bucket, and cut or pad it there."""

import math
import random
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardpipe.arguments import frozen
from shardpipe.crops.base import Crop, as_colour, is_number, parse_bounds, parse_fill
from shardpipe.errors import ShardpipeError, one_of
from shardpipe.geometry import Box, Colour, Geometry, Size

ATTEMPTS = 10  # at a random box that lies within the image, as in torchvision
MIN_SHARE = 0.01


class _Cover(Crop):
    """The crops "center" and "random": the image is scaled to cover the target, and then cut."""

    needs_size = False

    def __init__(self, is_random: bool) -> None:
        self.is_random = is_random

    def __call__(
        self, original: Size, target: Size, seed: int = 0, flipped: bool = False
    ) -> Geometry:
        def start(spare: int) -> int:
            # One seed serves both axes, since only one of them has pixels to spare.
            return seed % (spare + 1) if self.is_random else spare // 2

        return _cut(original, _covering_size(original, target), target, flipped, start)

    @property
    def scale_rule(self) -> str:
        return "cover"

    def __reduce__(self) -> str:
        """Pickled by name, so that a worker has the very same two objects."""
        return "random_crop" if self.is_random else "center_crop"


center_crop, random_crop = _Cover(is_random=False), _Cover(is_random=True)


@frozen
class RandomResizedCrop(Crop):
    """The crop of ImageNet training: a random box of the image, stretched over the bucket.

        TrainStream(tars, batch_size=256, buckets=["224x224"], crop=RandomResizedCrop(), flip=True)

    Boxes come from the same distribution as in torchvision's transform of this name, and are scaled
    with antialiased bicubic. They are drawn anew for each use of a sample, and are the same after a
    resume and on any number of ranks.

    Args:
        scale: The least and the greatest share of the image's area that a box has.
        ratio: The least and the greatest width over height of a box, whatever the bucket's is.

    The size comes from `buckets`, so this crop is refused with `buckets=None` or `"stored"`. For
    one fixed size, pass `buckets=["224x224"]`, since `buckets=224` means many aspect ratios. The
    decoder first shrinks a large JPEG by 2, 4 or 8.
    """

    scale: tuple[float, float] = (0.08, 1.0)
    ratio: tuple[float, float] = (3 / 4, 4 / 3)

    is_random = draws_scale = True

    def __post_init__(self) -> None:
        object.__setattr__(self, "scale", parse_bounds("scale", self.scale))
        object.__setattr__(self, "ratio", parse_bounds("ratio", self.ratio))
        if self.scale[0] > 1:
            raise ShardpipeError(f"scale is in shares of the area, up to 1, not {self.scale}.")
        if not self.ratio[0]:
            raise ShardpipeError(f"ratio is width over height, above 0, not {self.ratio}.")

    def __call__(self, original: Size, target: Size, seed: int, flipped: bool) -> Geometry:
        box = self._draw_box(original, seed) or self._largest_box(original)
        return Geometry(original, box, target, Box(0, 0, *target), flipped, cuts_first=True)

    def _draw_box(self, original: Size, seed: int) -> Box | None:
        # Not `Random(seed)`, whose numbers the sample's transform gets.
        (h, w), draw = original, random.Random(f"crop {seed}")
        narrowest, widest = math.log(self.ratio[0]), math.log(self.ratio[1])
        for _ in range(ATTEMPTS):
            area = h * w * draw.uniform(*self.scale)
            ratio = math.exp(draw.uniform(narrowest, widest))
            height, width = round(math.sqrt(area / ratio)), round(math.sqrt(area * ratio))
            if 0 < height <= h and 0 < width <= w:
                top, left = draw.random() * (h - height + 1), draw.random() * (w - width + 1)
                return Box(int(top), int(left), height, width)
        return None

    def _largest_box(self, original: Size) -> Box:
        """The middle of the picture, at the allowed ratio that is nearest to its own."""
        (h, w), (least, most) = original, self.ratio
        height = max(1, round(w / least)) if w / h < least else h
        width = max(1, round(h * most)) if w / h > most else w
        return Box((h - height) // 2, (w - width) // 2, height, width)


@frozen
class CenterCrop(Crop):
    """The crop of ImageNet validation: torchvision's `Resize`, then its `CenterCrop`.

        ValStream(tars, batch_size=256, buckets=["224x224"], crop=CenterCrop(0.875))

    That scales the shorter side to 256 with antialiased bicubic, and keeps the middle 224 x 224.
    So that published accuracies hold, sizes are rounded as in torchvision, and a JPEG is decoded at
    its full size.

    Args:
        share: How much of the shorter side is kept, from 0.01 to 1. timm calls it `crop_pct`.

    The size comes from `buckets`, so this crop is refused with `buckets=None` or `"stored"`.

    It is not the default, `crop="center"`, which leaves no margin. To fit `w` x `h` to `W` x `H`,
    that one scales the image by `s = max(W/w, H/h)` to `max(W, round(w s))` x `max(H, round(h s))`
    and keeps the middle, after the decoder has shrunk a large JPEG by 2, 4 or 8. `crop="random"`
    does the same, but keeps a random part.
    """

    share: float = 0.875

    def __post_init__(self) -> None:
        if not is_number(self.share) or not MIN_SHARE <= self.share <= 1:
            raise ShardpipeError(
                f"share is the part of a side that is kept, from {MIN_SHARE} to 1, not "
                f'{self.share!r}. The size goes in buckets, as buckets=["224x224"].'
            )
        object.__setattr__(self, "side_share", self.share)

    def __call__(self, original: Size, target: Size, seed: int, flipped: bool) -> Geometry:
        # The small sum makes a share of 224 / 232 give 232, however the division was rounded.
        (h, w), (height, width) = original, (int(side / self.share + 1e-6) for side in target)
        scaled = max(height, width * h // w), max(width, height * w // h)
        geometry = _cut(original, scaled, target, flipped, lambda spare: round(spare / 2))
        return geometry._replace(may_shrink=False)


@frozen
class Letterbox(Crop):
    """The crop of detection, which cuts nothing: the image is scaled to fit, centred and padded.

        TrainStream(tars, batch_size=16, buckets=["640x640"], crop=Letterbox())

    With buckets of several ratios, such as `buckets=640`, batches are rectangles with little
    padding. The buckets' `max_crop` then leaves out images that would need more than that share of
    padding.

    Args:
        fill: The padding's grey, or its `(red, green, blue)`, each from 0 to 255.
        enlarge: False leaves an image that is smaller than its bucket at its own size.

    The size comes from `buckets`, so this crop is refused with `buckets=None` or `"stored"`. A
    `Mask` needs a `fill` of its own, such as the label that your loss ignores. The batch's
    `crop_top_left` is negative where there is padding.
    """

    fill: int | Colour = 114
    enlarge: bool = True

    pads = True

    def __post_init__(self) -> None:
        one_of("enlarge", self.enlarge, True, False)
        object.__setattr__(self, "fill", parse_fill(self.fill))

    def __call__(self, original: Size, target: Size, seed: int, flipped: bool) -> Geometry:
        (h, w), (height, width) = original, target
        scale = min(height / h, width / w, math.inf if self.enlarge else 1)
        rows, columns = max(1, round(h * scale)), max(1, round(w * scale))
        destination = Box((height - rows) // 2, (width - columns) // 2, rows, columns)
        fill = as_colour(self.fill)
        return Geometry(original, Box(0, 0, h, w), target, destination, flipped, fill=fill)


class Placement(NamedTuple):
    """Where a row lies in its original, as a batch reports it."""

    original: Size
    scaled: Size  # all of the original, at the row's scale
    corner: tuple[int, int]
    affine: NDArray[np.float64]


def locate_in_original(geometry: Geometry, record: Any) -> Placement:
    """The placement in the true original of a picture that `pack --resize` has fitted already."""
    try:
        (h, w), (top, left) = map(int, record["original_size"]), map(int, record["crop_top_left"])
        rows, columns = map(
            int, record.get("scaled_size") or _covering_size((h, w), geometry.original)
        )
        packing = np.array([[columns / w, 0, -left], [0, rows / h, -top], [0, 0, 1]])
    except (KeyError, TypeError, ValueError, ZeroDivisionError):
        raise ValueError("it lacks a sound original_size or crop_top_left") from None
    if geometry.flipped:
        left = columns - geometry.original[1] - left
    down, across = (
        now / then for now, then in zip(geometry.scaled, geometry.original, strict=True)
    )
    corner = geometry.corner[0] + round(top * down), geometry.corner[1] + round(left * across)
    scaled = round(rows * down), round(columns * across)
    return Placement((h, w), scaled, corner, geometry.affine @ packing)


def _covering_size(original: Size, target: Size) -> Size:
    """The picture's least size that covers the target."""
    (h, w), (height, width) = original, target
    scale = max(height / h, width / w)
    return max(height, round(h * scale)), max(width, round(w * scale))


def _cut(
    original: Size, scaled: Size, target: Size, flipped: bool, start: Callable[[int], int]
) -> Geometry:
    """The target, cut out of the scaled picture. `start` picks where, given the pixels to spare."""
    (h, w), (rows, columns), (height, width) = original, scaled, target
    top, left = start(rows - height), start(columns - width)
    if flipped:  # the cut is counted in the mirrored picture
        left = columns - width - left
    source = Box(top * h / rows, left * w / columns, height * h / rows, width * w / columns)
    return Geometry(original, source, target, Box(0, 0, height, width), flipped)
