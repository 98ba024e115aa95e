"""The sizes that pictures are fitted to, and the rule that picks one."""

import math
import re
from collections.abc import Iterable
from dataclasses import dataclass
from fractions import Fraction
from itertools import pairwise
from numbers import Integral

import numpy as np

from shardpipe.errors import ShardpipeError, whole_number
from shardpipe.plan.draws import Ints

MAX_SIDE = 16384
RATIO_BITS = 32


def fixed_ratios(sizes: Ints) -> Ints:
    """Width over height of each (height, width), in fixed point so that all machines agree."""
    height, width = sizes.astype(np.int64).T
    ratios: Ints = (width << RATIO_BITS) // np.maximum(height, 1)
    return ratios


@dataclass(frozen=True, init=False, repr=False)
class Buckets:
    """A set of target sizes, such as `Buckets(["640x384", "512x512"])`: width first, as spoken.

    `sizes` holds them as (height, width), like the batches, from tallest to widest.
    """

    sizes: tuple[tuple[int, int], ...]

    def __init__(self, sizes: Iterable[str]) -> None:
        by_ratio: dict[Fraction, tuple[int, int]] = {}
        for text in [sizes] if isinstance(sizes, str) else sizes:
            height, width = size = _parse(text)
            other = by_ratio.setdefault(Fraction(width, height), size)
            if other != size:
                raise ShardpipeError(
                    f"Buckets {other[1]}x{other[0]} and {text} have the same aspect ratio, so one "
                    "would stay empty. Keep one of them."
                )
        if not by_ratio:
            raise ShardpipeError('The list of buckets is empty. Give sizes such as "512x512".')
        object.__setattr__(self, "sizes", tuple(by_ratio[ratio] for ratio in sorted(by_ratio)))

    @classmethod
    def for_resolution(cls, resolution: int) -> "Buckets":
        """Sizes of at most `resolution` squared pixels, from 1:4 to 4:1.

        Sides are multiples of 64, or below a resolution of 256 of the largest power of two that
        fits in it four times.
        """
        resolution = whole_number("A bucket resolution", resolution, least=4)
        if 2 * resolution > MAX_SIDE:
            raise ShardpipeError(f"A bucket resolution is at most {MAX_SIDE // 2}: {resolution}.")
        step = min(64, 1 << (resolution // 4).bit_length() - 1)
        square = resolution // step * step
        sizes = {(square, square)}
        for long in range(square + step, 2 * resolution + 1, step):
            short = resolution**2 // long // step * step
            if long <= 4 * short:
                sizes |= {(long, short), (short, long)}
        return cls(f"{width}x{height}" for width, height in sizes)

    def __len__(self) -> int:
        return len(self.sizes)

    def __repr__(self) -> str:
        return f"Buckets({[f'{width}x{height}' for height, width in self.sizes]})"


def as_buckets(value: object) -> Buckets:
    """Read the forms of the `buckets` argument that resize."""
    if isinstance(value, Buckets):
        return value
    if isinstance(value, Integral):
        return Buckets.for_resolution(whole_number("buckets", value))
    if isinstance(value, Iterable):
        return Buckets(value)
    raise ShardpipeError(
        f'buckets must be a resolution such as 512 or a list of "WIDTHxHEIGHT", not {value!r}.'
    )


def nearest(buckets: Buckets, sizes: Ints) -> Ints:
    """For each (height, width), the bucket nearest in log aspect ratio; the taller on a tie."""
    geometric_means = [
        math.isqrt((w1 * w2 << 2 * RATIO_BITS) // (h1 * h2))
        for (h1, w1), (h2, w2) in pairwise(buckets.sizes)
    ]
    return np.searchsorted(np.array(geometric_means, np.int64), fixed_ratios(sizes))


def _parse(text: object) -> tuple[int, int]:
    pattern = r"\s*([0-9]{1,9})\s*[xX\N{MULTIPLICATION SIGN}]\s*([0-9]{1,9})\s*"
    match = re.fullmatch(pattern, text) if isinstance(text, str) else None
    if not match or not all(1 <= int(side) <= MAX_SIDE for side in match.groups()):
        raise ShardpipeError(
            f'Bad bucket {text!r}: write "WIDTHxHEIGHT" with sides from 1 to {MAX_SIDE}, such as '
            '"640x384". For a whole set, pass a number: buckets=512.'
        )
    return int(match[2]), int(match[1])
