"""How a picture meets its bucket: the meanings of the `crop` argument.

A crop is a function of a picture's size, the target's size and the visit's seed. It touches no
pixel, and returns the `Geometry` that the codecs follow.
"""

import math
import random
from collections.abc import Callable, Sequence
from numbers import Integral, Real
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardpipe.arguments import frozen
from shardpipe.errors import ShardpipeError, one_of
from shardpipe.geometry import Box, Colour, Geometry, Size

# (original, target, the visit's seed, flipped)
Crop = Callable[[Size, Size, int, bool], Geometry]

ATTEMPTS = 10  # at a random box that lies within the picture, as in torchvision
MIN_SHARE = 0.01


def center_crop(original: Size, target: Size, seed: int = 0, flipped: bool = False) -> Geometry:
    return _cut(original, _covering(original, target), target, flipped, lambda spare: spare // 2)


def random_crop(original: Size, target: Size, seed: int, flipped: bool) -> Geometry:
    # One seed serves both axes, since only one of them has pixels to spare.
    scaled = _covering(original, target)
    return _cut(original, scaled, target, flipped, lambda spare: seed % (spare + 1))


@frozen
class RandomResizedCrop:
    """The crop of ImageNet training: a random box of the picture, stretched over the bucket.

        TrainStream(tars, batch_size=256, buckets=["224x224"], crop=RandomResizedCrop(), flip=True)

    Boxes are drawn as torchvision draws them, from the seed of each visit to a sample, and are
    scaled with antialiased bicubic.

    Args:
        scale: The least and the most of the picture's area that a box has.
        ratio: The least and the most of a box's width over its height, whatever the bucket's is.
    """

    scale: tuple[float, float] = (0.08, 1.0)
    ratio: tuple[float, float] = (3 / 4, 4 / 3)

    def __post_init__(self) -> None:
        object.__setattr__(self, "scale", _bounds("scale", self.scale))
        object.__setattr__(self, "ratio", _bounds("ratio", self.ratio))
        if self.scale[0] > 1:
            raise ShardpipeError(f"scale is in shares of the area, up to 1, not {self.scale}.")
        if not self.ratio[0]:
            raise ShardpipeError(f"ratio is width over height, above 0, not {self.ratio}.")

    def __call__(self, original: Size, target: Size, seed: int, flipped: bool) -> Geometry:
        box = self._draw(original, seed) or self._largest(original)
        return Geometry(original, box, target, Box(0, 0, *target), flipped, cuts_first=True)

    def _draw(self, original: Size, seed: int) -> Box | None:
        # Not `Random(seed)`, whose numbers the sample's transform gets.
        (h, w), draw = original, random.Random(f"crop {seed}")
        for _ in range(ATTEMPTS):
            area = h * w * draw.uniform(*self.scale)
            ratio = math.exp(draw.uniform(*map(math.log, self.ratio)))
            height, width = round(math.sqrt(area / ratio)), round(math.sqrt(area * ratio))
            if 0 < height <= h and 0 < width <= w:
                top, left = draw.random() * (h - height + 1), draw.random() * (w - width + 1)
                return Box(int(top), int(left), height, width)
        return None

    def _largest(self, original: Size) -> Box:
        """The middle of the picture, at the allowed ratio that is nearest to its own."""
        (h, w), (least, most) = original, self.ratio
        height = max(1, round(w / least)) if w / h < least else h
        width = max(1, round(h * most)) if w / h > most else w
        return Box((h - height) // 2, (w - width) // 2, height, width)


@frozen
class CenterCrop:
    """The crop of ImageNet validation: torchvision's `Resize`, then its `CenterCrop`.

        ValStream(tars, batch_size=256, buckets=["224x224"], crop=CenterCrop(0.875))

    That scales the shorter side to 256 with antialiased bicubic, and keeps the middle 224 x 224.
    So that published accuracies hold, sizes are rounded as in torchvision, and a JPEG is decoded at
    its full size.

    Args:
        share: How much of the shorter side is kept. It is timm's `crop_pct`.
    """

    share: float = 0.875

    def __post_init__(self) -> None:
        if not _is_number(self.share) or not MIN_SHARE <= self.share <= 1:
            raise ShardpipeError(
                f"share is the part of a side that is kept, from {MIN_SHARE} to 1, not "
                f'{self.share!r}. The size goes in buckets, as buckets=["224x224"].'
            )

    def __call__(self, original: Size, target: Size, seed: int, flipped: bool) -> Geometry:
        # The small sum makes a share of 224 / 232 give 232, however the division was rounded.
        (h, w), (height, width) = original, (int(side / self.share + 1e-6) for side in target)
        scaled = max(height, width * h // w), max(width, height * w // h)
        geometry = _cut(original, scaled, target, flipped, lambda spare: round(spare / 2))
        return geometry._replace(may_shrink=False)


@frozen
class Letterbox:
    """The crop of detection, which cuts nothing: the picture is scaled to fit, and padded.

        TrainStream(tars, batch_size=16, buckets=["640x640"], crop=Letterbox())

    With buckets of several ratios, such as `buckets=640`, batches are rectangles with little
    padding, and `Buckets(max_crop=)` limits its share. Masks are padded with `Mask(fill=)`.

    A batch's "crop_top_left" is negative where there is padding.

    Args:
        fill: The padding's grey, or its red, green and blue, each 0 to 255.
        enlarge: False leaves a picture that is smaller than its bucket at its own size.
    """

    fill: int | Colour = 114
    enlarge: bool = True

    def __post_init__(self) -> None:
        one_of("enlarge", self.enlarge, True, False)
        if isinstance(self.fill, Sequence):
            object.__setattr__(self, "fill", tuple(self.fill))
        colour = self._colour
        if len(colour) != 3 or not all(isinstance(c, Integral) and 0 <= c <= 255 for c in colour):
            raise ShardpipeError(
                f"fill must be a grey or (red, green, blue), each 0 to 255, not {self.fill!r}. "
                'The size goes in buckets, as buckets=["640x640"].'
            )

    def __call__(self, original: Size, target: Size, seed: int, flipped: bool) -> Geometry:
        (h, w), (height, width) = original, target
        scale = min(height / h, width / w, math.inf if self.enlarge else 1)
        rows, columns = max(1, round(h * scale)), max(1, round(w * scale))
        destination = Box((height - rows) // 2, (width - columns) // 2, rows, columns)
        return Geometry(original, Box(0, 0, h, w), target, destination, flipped, fill=self._colour)

    @property
    def _colour(self) -> Colour:
        return self.fill if isinstance(self.fill, tuple) else (self.fill, self.fill, self.fill)


CROP_CLASSES = RandomResizedCrop, CenterCrop, Letterbox
NAMED_CROPS: dict[str, Crop] = {"center": center_crop, "random": random_crop}
CropArgument = Literal["center", "random"] | RandomResizedCrop | CenterCrop | Letterbox


def crop_of(crop: object) -> Crop:
    """Read the `crop` argument."""
    if isinstance(crop, CROP_CLASSES):
        return crop
    if isinstance(crop, str) and crop in NAMED_CROPS:
        return NAMED_CROPS[crop]
    objects = ", ".join(f"{kind.__name__}()" for kind in CROP_CLASSES)
    raise ShardpipeError(
        f"crop must be 'center' or 'random', or one of shardpipe's {objects}, not {crop!r}."
    )


class Placement(NamedTuple):
    """Where a row lies in its original, as a batch reports it."""

    original: Size
    scaled: Size  # all of the original, at the row's scale
    corner: tuple[int, int]
    affine: NDArray[np.float64]


def before_packing(geometry: Geometry, record: Any) -> Placement:
    """The placement in the true original of a picture that `pack --resize` has fitted already."""
    try:
        (h, w), (top, left) = map(int, record["original_size"]), map(int, record["crop_top_left"])
        rows, columns = map(int, record.get("scaled_size") or _covering((h, w), geometry.original))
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


def _covering(original: Size, target: Size) -> Size:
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


def _is_number(value: object) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool) and math.isfinite(value)


def _bounds(name: str, value: Any) -> tuple[float, float]:
    is_pair = isinstance(value, Sequence) and len(value) == 2 and all(map(_is_number, value))
    if not is_pair or not 0 <= value[0] <= value[1] > 0:
        raise ShardpipeError(
            f"{name} must be (least, most), such as (0.5, 1), not {value!r}. The size goes in "
            'buckets, as buckets=["224x224"].'
        )
    return float(value[0]), float(value[1])
