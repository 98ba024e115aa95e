"""`Patch`: a block of an image or a volume, cut out at the stored scale."""

import random
from collections.abc import Sequence
from dataclasses import KW_ONLY
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np

from shardpipe.arguments import frozen
from shardpipe.crops.base import Crop, is_number
from shardpipe.errors import ShardpipeError
from shardpipe.geometry import MAX_SIDE, Box, Geometry, Size

Sides = tuple[int, ...]  # (height, width), or (depth, height, width)


class Block(NamedTuple):
    """The part of an array that a patch or a tile takes, along each spatial axis."""

    sides: Sides  # of the whole array
    start: Sides
    stop: Sides
    size: Sides  # of the row, which is padded at the far end of an axis where that is more

    @classmethod
    def whole(cls, sides: Sides) -> "Block":
        return cls(sides, (0,) * len(sides), sides, sides)

    @property
    def slices(self) -> tuple[slice, ...]:
        return tuple(map(slice, self.start, self.stop))

    @property
    def lengths(self) -> Sides:
        return tuple(stop - start for start, stop in zip(self.start, self.stop, strict=True))

    def geometry(self, flipped: bool) -> Geometry:
        """That of the last two axes. A flip mirrors the whole row, with its padding."""
        (height, width), (rows, columns) = self.size[-2:], self.lengths[-2:]
        return Geometry(
            (self.sides[-2], self.sides[-1]),
            Box(self.start[-2], self.start[-1], rows, columns),
            (height, width),
            Box(0, width - columns if flipped else 0, rows, columns),
            flipped,
            cuts_first=True,
        )


@frozen
class Patch(Crop):
    """The crop of medical and satellite images: a random block, at the stored scale.

        TrainStream(
            "scans.json",
            batch_size=2,
            crop=Patch((128, 128, 128), around="foreground"),
            fields={
                "image": Array("npy", channels="first"),
                "labels": Array("seg.npy", channels=None, resize="nearest", fill=255),
                "foreground": "points.npy",
            },
        )

    Nothing is resized, so it takes no `buckets`. Of a large npy member, only the stretches that
    hold the patch are read. Any other member is decoded whole, and then cut.

    Args:
        size: `(height, width)`, `(depth, height, width)`, or the side of a square. Images, masks
            and boxes follow a patch of two axes. Only an `Array` follows one of three.
        around: The name of a plain field with points, `[N, axes]`, in the order of the array's
            axes, as `numpy.argwhere` gives them. It stays in the batch as it is stored.
        share: The share of patches that are centred on one of those points, drawn for each row.
            The others, and those of a sample with no points, lie anywhere.

    A patch is moved until it lies inside the array. Along an axis that is too short it starts at 0,
    and is padded at the end, for which a `Mask` or an `Array` of labels needs a `fill`.

    The batch gets `crop_start`, `int64[B, axes]`: the patch's first element in the stored array.
    `original_size` and `target_size` have as many axes. `flip=True` mirrors the last axis of the
    finished patch, and does not change `crop_start`.

    The pixel cache holds an image whole, and serves the patches that lie anywhere. It does not
    hold an `Array`. Under `Decode(device=)`, patches are made on the CPU and copied over.

    To validate on all of each array, use tiles: see `Dataset.windows`.
    """

    size: int | Sequence[int]
    _: KW_ONLY
    around: str | None = None
    share: float = 1 / 3

    is_random = True
    needs_size = False

    def __post_init__(self) -> None:
        size: Any = self.size
        size = tuple(size) if isinstance(size, Sequence | np.ndarray) else (size, size)
        are_whole = all(isinstance(side, Integral) and is_number(side) for side in size)
        if len(size) not in (2, 3) or not are_whole or not 1 <= min(size) <= max(size) <= MAX_SIDE:
            raise ShardpipeError(
                "A Patch's size is (height, width) or (depth, height, width), with sides from 1 to "
                f"{MAX_SIDE}, not {self.size!r}."
            )
        object.__setattr__(self, "size", tuple(map(int, size)))
        if self.around is not None and not isinstance(self.around, str):
            raise ShardpipeError(f"around is the name of a field of points, not {self.around!r}.")
        if not is_number(self.share) or not 0 <= self.share <= 1:
            raise ShardpipeError(f"share is from 0 to 1, not {self.share!r}.")
        if self.around is None and self.share != Patch.share:
            raise ShardpipeError(
                "share is that of the patches which lie around a point, so it needs around=, the "
                "name of a field of points."
            )

    def __call__(self, original: Size, target: Size, seed: int, flipped: bool) -> Geometry:
        """Of a patch that lies anywhere."""
        sides = (*self.sides[:-2], *original)
        return self.place(Block.whole(sides), seed).geometry(flipped)

    @property
    def sides(self) -> Sides:
        """The size, as it was parsed."""
        assert isinstance(self.size, tuple)
        return self.size

    def wants_point(self, seed: int) -> bool:
        """Whether the visit with this seed lies around a point, if its sample has any."""
        return self.around is not None and random.Random(f"around {seed}").random() < self.share

    def place(self, within: Block, seed: int, points: Any = ()) -> Block:
        """A visit's patch of a tile or of a whole array: around one of `points`, if it has any."""
        draw = random.Random(f"patch {seed}")
        # From the last axis, so that its rows and columns are the same whatever the depth.
        shares = [draw.random() for _ in self.sides][::-1]
        point = points[int(draw.random() * len(points))] if len(points) else None
        start, stop = [], []
        for axis, side in enumerate(self.sides):
            first, end = within.start[axis], within.stop[axis]
            spare = max(0, end - first - side)
            if point is None:
                shift = int(shares[axis] * (spare + 1))
            else:
                shift = min(max(int(point[axis]) - side // 2 - first, 0), spare)
            start.append(first + shift)
            stop.append(min(first + shift + side, end))
        return Block(within.sides, tuple(start), tuple(stop), self.sides)
