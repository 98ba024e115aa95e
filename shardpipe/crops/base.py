"""What the rest of the code may ask of any crop, and the checks that crops' arguments share."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from numbers import Integral, Real
from typing import Any

from shardpipe.errors import ShardpipeError
from shardpipe.geometry import Colour, Geometry, Size


class Crop(ABC):
    """A rule that picks which part of an image goes where in its row. It touches no pixel.

    A subclass is `@frozen`, with its arguments as annotated attributes. It needs only `__call__`,
    and overrides what else is true of it. Other code asks for these facts, and not for its class.
    """

    is_random = False  # it uses the seed, so two views of an image differ
    draws_scale = False  # even its scale depends on the seed
    pads = False  # it fits an image inside the target, and does not cover the target with it
    needs_size = True  # it is refused with buckets that do not resize
    keeps_whole = False  # it gives each image a size of its own, whatever the target
    side_share = 1.0  # of the largest box that fits, the share of each side that it keeps
    enlarge = True  # it scales up an image that is smaller than the target

    @abstractmethod
    def __call__(self, original: Size, target: Size, seed: int, flipped: bool) -> Geometry:
        """Where an upright image goes. The same arguments must always give the same answer."""

    @property
    def scale_rule(self) -> str:
        """A name for how it scales, the same in every process. The pixel cache goes by it."""
        return repr(self)


def is_number(value: object) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool) and math.isfinite(value)


def parse_bounds(name: str, value: Any) -> tuple[float, float]:
    is_pair = isinstance(value, Sequence) and len(value) == 2 and all(map(is_number, value))
    if not is_pair or not 0 <= value[0] <= value[1] > 0:
        raise ShardpipeError(
            f"{name} must be (least, most), such as (0.5, 1), not {value!r}. The size goes in "
            'buckets, as buckets=["224x224"].'
        )
    return float(value[0]), float(value[1])


def parse_fill(fill: Any) -> int | Colour:
    """A grey or a colour, in a form that can be hashed."""
    parsed: Any = tuple(fill) if isinstance(fill, Sequence) else fill
    colour = as_colour(parsed)
    if len(colour) != 3 or not all(isinstance(c, Integral) and 0 <= c <= 255 for c in colour):
        raise ShardpipeError(
            f"fill must be a grey or (red, green, blue), each 0 to 255, not {parsed!r}. "
            'The size goes in buckets, as buckets=["640x640"].'
        )
    return parsed if isinstance(parsed, tuple) else int(parsed)


def as_colour(fill: int | Colour) -> Colour:
    return fill if isinstance(fill, tuple) else (fill, fill, fill)
