"""`Mosaic`: which rows are partners, and where each of their images goes in a row."""

import hashlib
import struct
from collections.abc import Sequence
from typing import NamedTuple

from shardpipe.arguments import frozen
from shardpipe.crops.base import Crop, as_colour, is_number, parse_bounds, parse_fill
from shardpipe.errors import ShardpipeError, whole_number
from shardpipe.geometry import Box, Colour, Geometry, Size

TILES = 4
MARGIN = 0.05  # of a side: the least that lies between the point and an edge, so all four show
MIN_SCALE, MAX_SCALE, MAX_TRANSLATE = 0.01, 100, 0.5


class _Draws(NamedTuple):
    """A row's random numbers, each at least 0 and under 1."""

    kind: float
    scale: float
    shift_down: float
    shift_across: float
    point_down: float
    point_across: float
    corner: float

    @classmethod
    def of(cls, seed: int) -> "_Draws":
        digest = hashlib.blake2b(b"mosaic %d" % seed, digest_size=28).digest()
        return cls(*[word / 2**32 for word in struct.unpack("<7I", digest)])


@frozen
class Mosaic(Crop):
    """The crop of YOLO training: four images around a random point, scaled and shifted.

        TrainStream(tars, batch_size=16, buckets=["640x640"], crop=Mosaic(until=90), flip=True)

    Each image is fitted inside the bucket, as by `Letterbox`, and then scaled by the row's random
    factor. Both are one antialiased bilinear resize, straight into the image's place. A flipped row
    has all its images mirrored.

    Args:
        share: The share of the rows that are four images. The others are one, which is scaled and
            shifted in the same way.
        scale: The least and the greatest factor.
        translate: The greatest shift, as a share of the bucket's side, up to 0.5.
        fill: The padding's grey, or its `(red, green, blue)`, each from 0 to 255.
        until: The epoch, counted from 0, from which every row is one image. None means never.

    **Partners.** A row shows its own sample and those of the three rows beside it in the global
    batch. So with a batch size that is a multiple of 4, each image is read and decoded once for
    four rows. With any other, a rank also reads partners that are another rank's rows, and gets the
    same pixels. A global batch of under four rows repeats its images. A partner that fails to
    decode gives its place to the row's own image, and a row that replaces a failure is one image.

    **Batches.** Second images, masks, arrays and boxes follow the images. A `Mask` needs a `fill`
    of its own. A box that its tile cuts is dropped, with its extras, if under a tenth of its area
    or under 2 pixels of a side is left. `mosaic_keys` lists the keys of each row's tiles, its own
    first. All else in a row is of its own sample, such as `affine`, a caption or a class.

    It is refused in a `ValStream`, as the crop of a `Picture`, with `decode=False`, and with videos
    or lists of images that would have to follow it.
    """

    share: float = 1.0
    scale: tuple[float, float] = (0.5, 1.5)
    translate: float = 0.1
    fill: int | Colour = 114
    until: int | None = None

    is_random = draws_scale = pads = True

    def __post_init__(self) -> None:
        for name, most in ("share", 1), ("translate", MAX_TRANSLATE):
            if not is_number(value := getattr(self, name)) or not 0 <= value <= most:
                hint = ' The size goes in buckets, as buckets=["640x640"].' * (name == "share")
                raise ShardpipeError(f"{name} is a share from 0 to {most}, not {value!r}.{hint}")
        if is_number(self.scale):
            raise ShardpipeError(
                f"scale must be (least, most), not {self.scale}. YOLO's scale of 0.5 is (0.5, 1.5)."
            )
        object.__setattr__(self, "scale", parse_bounds("scale", self.scale))
        if self.scale[0] < MIN_SCALE or self.scale[1] > MAX_SCALE:
            raise ShardpipeError(
                f"scale is in factors from {MIN_SCALE} to {MAX_SCALE}, not {self.scale}."
            )
        object.__setattr__(self, "fill", parse_fill(self.fill))
        if self.until is not None:
            object.__setattr__(self, "until", whole_number("until", self.until, least=0))

    def __call__(self, original: Size, target: Size, seed: int, flipped: bool) -> Geometry:
        """The tile of a row's own image, which does not depend on its partners."""
        return self.tiles([original], target, seed, flipped)[0]

    @property
    def scale_rule(self) -> str:
        return f"mosaic up to {self.scale[1]}"

    def is_open(self, epoch: int) -> bool:
        """Whether any row of an epoch may have partners."""
        return self.share > 0 and (self.until is None or epoch < self.until)

    def has_partners(self, seed: int) -> bool:
        """Whether the visit with this seed is four images, in an epoch that is open."""
        return self.share == 1 or _Draws.of(seed).kind < self.share

    def tiles(
        self, originals: Sequence[Size], target: Size, seed: int, flipped: bool
    ) -> list[Geometry]:
        """Where a row's own image goes, and then each of up to three partners."""
        draws, (height, width), (least, most) = _Draws.of(seed), target, self.scale
        scale = least + (most - least) * draws.scale
        down = (2 * draws.shift_down - 1) * self.translate
        across = (2 * draws.shift_across - 1) * self.translate
        is_alone = draws.kind >= self.share
        y = _draw_point(height, down, scale, draws.point_down)
        x = _draw_point(width, across, scale, draws.point_across)

        tiles, fill = [], as_colour(self.fill)
        for corner, original in enumerate(originals, int(draws.corner * TILES)):
            rows, columns = _scaled_size(original, target, scale)
            if is_alone:
                top = (height - rows) // 2 + round(down * height)
                left = (width - columns) // 2 + round(across * width)
            else:
                top, left = y if corner & 2 else y - rows, x if corner & 1 else x - columns
            y0, h0, y1, h1 = _cut_axis(original[0], rows, top, height, False)
            x0, w0, x1, w1 = _cut_axis(original[1], columns, left, width, flipped)
            source, destination = Box(y0, x0, h0, w0), Box(y1, x1, h1, w1)
            tiles.append(Geometry(original, source, target, destination, flipped, True, fill))
        return tiles

    def largest_size(self, original: Size, target: Size) -> Size:
        """That of the whole image at the greatest scale, which one decoding must serve."""
        return _scaled_size(original, target, self.scale[1])


def group_of(slot: int, slots: int) -> range:
    """The rows of a global batch that are a row's partners, and the row itself.

    A last group that would be short borrows from the one before it.
    """
    stop = min(slot - slot % TILES + TILES, slots)
    return range(max(0, stop - TILES), stop)


def groups_within(rows: int) -> list[tuple[int, ...]]:
    """The same for each row of a batch that is a whole global batch."""
    return [tuple(group_of(row, rows)) for row in range(rows)]


def _scaled_size(original: Size, target: Size, scale: float) -> Size:
    h, w = original
    factor = scale * min(target[0] / h, target[1] / w)
    return max(1, round(h * factor)), max(1, round(w * factor))


def _draw_point(side: int, shift: float, scale: float, draw: float) -> int:
    """Where the tiles meet along one axis: within half a scaled side of the shifted middle."""
    first = min(max(0.5 + shift - scale / 2, MARGIN), 1 - MARGIN)
    last = min(max(0.5 + shift + scale / 2, MARGIN), 1 - MARGIN)
    return min(max(1, round(side * (first + (last - first) * draw))), side - 1)


def _cut_axis(
    length: int, scaled: int, start: int, side: int, mirrored: bool
) -> tuple[int, int, int, int]:
    """A side of an image that is scaled and put at `start`, and then cut to the row's `side`.

    Returns the start and length of what shows of it, and of where that goes. A pixel always does.
    """
    start = min(max(start, 1 - scaled), side - 1)
    low, high = max(start, 0), min(start + scaled, side)
    first = start + scaled - high if mirrored else low - start
    begin = min(round(first * length / scaled), length - 1)
    count = round((high - low) * length / scaled)
    end = length if first + high - low == scaled else min(length, begin + max(1, count))
    return begin, end - begin, low, high - low
