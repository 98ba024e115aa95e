"""The `Buckets` argument, and the rule that picks a size for a picture or a clip."""

import math
from collections.abc import Iterable, Mapping
from fractions import Fraction
from itertools import groupby, islice, pairwise
from numbers import Integral, Real
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardpipe.arguments import frozen
from shardpipe.arrays import Ints
from shardpipe.errors import ShardpipeError, one_of, whole_number
from shardpipe.geometry import MAX_SIDE, Size, parse_size
from shardpipe.plan.lengths import Edges, read_edges

RATIO_BITS = 32
MAX_TIERS = 1024

Tier = float | tuple[int, int]  # a resolution, an edge, or (resolution, frames)
Frames = int | Iterable[int] | Mapping[int, Iterable[int]]


@frozen
class Buckets:
    """A set of target sizes, such as `Buckets(["640x384", "512x512"])`: width first, as spoken.

    Pass it as `buckets=` to a stream or to `bucket_batches`. Each image goes to the size nearest
    to its aspect ratio, where it is scaled and cropped, and a batch holds images of one size.

        TrainStream("train.json", batch_size=32, buckets=Buckets.for_resolution(512, min_side=256))

    In training, the images closest to a border move to the neighbouring bucket, so that each
    bucket holds whole global batches. If a move would break one of the limits below, no image of
    that tier moves, and each of its buckets completes its last step with padding rows. A warning
    counts the images that the limits leave out.

    Args:
        sizes: A list, or one for each resolution tier: `{256: [...], 512: [...]}`. An image goes
            to the largest tier whose bucket it can fill, or else to the smallest.
        frames: For a `Video` field, the frame counts, such as `[1, 17, 33]`, or a list for each
            resolution. A video gets the most that it can fill, and only then its resolution. An
            image gets 1. A video under the smallest count above 1 is left out. A tier is then
            (resolution, frames).
        upscale: False leaves out images that can fill no bucket, and never enlarges one.
        min_side: Leaves out images whose shorter side has fewer pixels.
        max_crop: Leaves out images that would lose more than this share of their area. With
            `Letterbox`, that is the share of padding.

    Attributes:
        sizes: As (height, width), like the batches: tier by tier, from tallest to widest.
        tiers: The tier of each bucket, which is its key in a `batch_size` for each tier.
        frames: The frame count of each size, or empty.
        name: What `Buckets.by` groups by. Its buckets have no sizes.
        edges: Those given to `Buckets.by`.
    """

    sizes: tuple[Size, ...]
    tiers: tuple[Tier, ...]
    frames: tuple[int, ...] = ()
    upscale: bool = True
    min_side: int = 0
    max_crop: float = 1.0
    name: str | None = None
    edges: Edges = ()

    def __init__(
        self,
        sizes: Iterable[str] | Mapping[int, Iterable[str]],
        *,
        frames: Frames | None = None,
        upscale: bool = True,
        min_side: int = 0,
        max_crop: float = 1.0,
    ) -> None:
        if isinstance(sizes, Mapping) and sizes:
            tiers = {whole_number("A tier", t, least=1): _tier(part) for t, part in sizes.items()}
        else:
            only = _tier(sizes)
            tiers = {max(math.isqrt(height * width) for height, width in only): only}
        one_of("upscale", upscale, True, False)
        if not isinstance(max_crop, Real) or not 0 <= max_crop <= 1:
            raise ShardpipeError(f"max_crop is a share from 0 to 1, not {max_crop!r}.")
        each: list[tuple[Tier, Size]] = [(t, size) for t in sorted(tiers) for size in tiers[t]]
        if frames is not None:
            pairs = _with_frames(sorted(tiers), frames)
            each = [(pair, size) for pair in pairs for size in tiers[pair[0]]]
        vars(self).update(
            sizes=tuple(size for _, size in each),
            tiers=tuple(tier for tier, _ in each),
            frames=tuple(tier[1] for tier, _ in each if isinstance(tier, tuple)),
            upscale=bool(upscale),
            min_side=whole_number("min_side", min_side, least=0),
            max_crop=float(max_crop),
        )

    @classmethod
    def for_resolution(
        cls,
        resolution: int | Iterable[int],
        *,
        frames: Frames | None = None,
        step: int | None = None,
        max_ratio: float = 4,
        **limits: Any,
    ) -> "Buckets":
        """Sizes of at most `resolution` squared pixels. Several resolutions give several tiers.

        Args:
            resolution: Such as 512, or `[256, 512, 1024]`.
            frames: For a `Video` field, as for `Buckets`.
            step: Sides are multiples of it. Default: 64, or below a resolution of 256 the largest
                power of two that fits in it four times.
            max_ratio: The most that the long side may be of the short.
            **limits: `upscale`, `min_side` and `max_crop`, as for `Buckets`.
        """
        if not isinstance(max_ratio, Real) or not 1 <= max_ratio <= 64:
            raise ShardpipeError(f"max_ratio is long side over short, 1 to 64, not {max_ratio!r}.")
        tiers = {}
        for value in resolution if isinstance(resolution, Iterable) else [resolution]:
            side = whole_number("A bucket resolution", value, least=4)
            if 2 * side > MAX_SIDE:
                raise ShardpipeError(f"A bucket resolution is at most {MAX_SIDE // 2}: {side}.")
            usual = min(64, 1 << (side // 4).bit_length() - 1)
            unit = usual if step is None else whole_number("step", step, least=1)
            if unit > side:
                raise ShardpipeError(f"step={unit} is larger than the resolution, {side}.")
            tiers[side] = _format_sizes(_equal_area(side, unit, max_ratio))
        return cls(tiers, frames=frames, **limits)

    @classmethod
    def for_long_side(cls, side: int, *, step: int = 32, **limits: Any) -> "Buckets":
        """The rectangles whose longer side is `side`, in which YOLO validates.

            ValStream(tars, batch_size=32, buckets=Buckets.for_long_side(640), crop=Letterbox())

        Args:
            side: Such as 640. It is also the tier.
            step: Sides are multiples of it, as a model's stride requires.
            **limits: `upscale`, `min_side` and `max_crop`, as for `Buckets`.
        """
        side, step = whole_number("side", side, least=1), whole_number("step", step, least=1)
        if side % step or side > MAX_SIDE:
            raise ShardpipeError(
                f"The long side must be a multiple of step={step}, up to {MAX_SIDE}, not {side}."
            )
        sizes = _both_ways({(short, side) for short in range(step, side + 1, step)})
        return cls({side: _format_sizes(sizes)}, **limits)

    @classmethod
    def sdxl(cls, **limits: Any) -> "Buckets":
        """The 40 sizes that SDXL was trained on, as the tier 1024."""
        return cls({1024: _format_sizes(_sdxl_sizes())}, **limits)

    @classmethod
    def novelai(cls, **limits: Any) -> "Buckets":
        """The 19 sizes of NovelAI's rule, as the tier 512."""
        return cls({512: _format_sizes(_novelai_sizes())}, **limits)

    @classmethod
    def by(cls, name: str, edges: Iterable[float] | None = None) -> "Buckets":
        """Buckets by length, for tokens, audio or latents. Nothing is resized or cut.

            edges = [64, 128, 512]
            TrainStream(
                "train.json",
                buckets=Buckets.by("tokens", edges),
                batch_size={edge: 16384 // edge for edge in edges},
                fields={"tokens": Field("npy", collate="pad")},
            )

        A sample goes to the first edge that its length does not pass, and is left out if it passes
        the last. In training a few move to a longer bucket, to make whole batches.

        Args:
            name: An array field, whose length is that of its axis 0, or a column of numbers.
            edges: The longest that each bucket takes. Each is a tier, with a batch size of its own.
                With none, a batch holds one stored shape of the field.
        """
        if not (isinstance(name, str) and name):
            raise ShardpipeError(f"Buckets.by takes the name of a field or a column, not {name!r}.")
        found = () if edges is None else read_edges(edges)
        buckets = object.__new__(cls)
        vars(buckets).update(sizes=(), tiers=found, name=name, edges=found)
        return buckets

    def __len__(self) -> int:
        return len(self.tiers)

    def __repr__(self) -> str:
        if self.name:
            edges = f", edges={list(self.edges)}" if self.edges else ""
            return f"Buckets.by({self.name!r}{edges})"
        sizes, frames = {}, dict[float, list[int]]()
        for span in tier_spans(self):
            resolution = resolution_of(self.tiers[span.start])
            sizes[resolution] = _format_sizes(self.sizes[span])
            frames.setdefault(resolution, []).extend(self.frames[span][:1])
        limits = f"upscale={self.upscale}, min_side={self.min_side}, max_crop={self.max_crop}"
        return f"Buckets({sizes}, {f'frames={frames}, ' if self.frames else ''}{limits})"


def as_buckets(value: object) -> Buckets:
    """Read the forms of the `buckets` argument that stand for a `Buckets`."""
    if isinstance(value, Buckets):
        return value
    if isinstance(value, Integral):
        return Buckets.for_resolution(whole_number("buckets", value))
    if isinstance(value, str | Mapping):
        return Buckets(value)
    if isinstance(value, Iterable):
        items = list(value)
        numbers = items and all(isinstance(item, Integral) for item in items)
        if numbers and isinstance(value, tuple):
            raise ShardpipeError(
                f"buckets={value} could be one size or several resolutions. Write "
                f'["WIDTHxHEIGHT"] for the first, or a list, {items}, for the second.'
            )
        return Buckets.for_resolution(items) if numbers else Buckets(items)
    raise ShardpipeError(
        f'buckets must be a resolution such as 512 or a list of "WIDTHxHEIGHT", not {value!r}.'
    )


def tier_spans(buckets: Buckets) -> list[slice]:
    """The buckets of each tier, smallest tier first."""
    ends = np.cumsum([len(list(own)) for _, own in groupby(buckets.tiers)]).tolist()
    return [slice(*span) for span in pairwise([0, *ends])]


def tier_numbers(buckets: Buckets) -> Ints:
    """The tier of each bucket, counted from 0."""
    spans = tier_spans(buckets)
    return np.repeat(np.arange(len(spans)), [span.stop - span.start for span in spans])


def resolution_of(tier: Tier) -> float:
    return tier[0] if isinstance(tier, tuple) else tier


def fixed_ratios(sizes: Ints) -> Ints:
    """Width over height of each (height, width), in fixed point so that all machines agree."""
    height, width = sizes.astype(np.int64).T
    ratios: Ints = (width << RATIO_BITS) // np.maximum(height, 1)
    return ratios


def frame_counts(buckets: Buckets, frames: Ints) -> Ints:
    """For clips that can fill `frames`: the most that a bucket has, or failing that the fewest."""
    counts = np.unique(buckets.frames)
    return np.asarray(counts[np.maximum(np.searchsorted(counts, frames, "right") - 1, 0)])


def nearest(buckets: Buckets, sizes: Ints, frames: Ints | None = None) -> Ints:
    """For each (height, width), the bucket nearest in log aspect ratio; the taller on a tie.

    It is in the largest tier where the picture fills that bucket, or failing that the smallest.
    For clips that can fill `frames`, only the tiers with their frame count are looked at.
    """
    if frames is None:
        return _nearest_among(buckets, tier_spans(buckets), sizes)
    counts, chosen = frame_counts(buckets, frames), np.zeros(len(sizes), np.int64)
    for count in np.unique(counts).tolist():
        spans = [span for span in tier_spans(buckets) if buckets.frames[span.start] == count]
        chosen[counts == count] = _nearest_among(buckets, spans, sizes[counts == count])
    return chosen


def _nearest_among(buckets: Buckets, tiers: list[slice], sizes: Ints) -> Ints:
    ratios, chosen = fixed_ratios(sizes), None
    for span in tiers:
        geometric_means = [
            math.isqrt((w1 * w2 << 2 * RATIO_BITS) // (h1 * h2))
            for (h1, w1), (h2, w2) in pairwise(buckets.sizes[span])
        ]
        found = span.start + np.searchsorted(np.array(geometric_means, np.int64), ratios)
        chosen = found if chosen is None else np.where(fills(buckets, sizes, found), found, chosen)
    return np.asarray(chosen)


def fills(buckets: Buckets, sizes: Ints, chosen: Ints) -> NDArray[np.bool_]:
    """Whether each picture covers its bucket without being enlarged."""
    return np.asarray((sizes >= np.array(buckets.sizes)[chosen]).all(axis=1))


def area_lost(buckets: Buckets, sizes: Ints, chosen: Ints) -> NDArray[np.float64]:
    """The share of its area that each picture loses. One division of integers is reproducible."""
    crosswise = np.maximum(sizes, 1).astype(np.int64) * np.array(buckets.sizes)[chosen, ::-1]
    return np.asarray(np.ptp(crosswise, axis=1) / crosswise.max(axis=1))


def refusals(buckets: Buckets, sizes: Ints, chosen: Ints) -> dict[str, NDArray[np.bool_]]:
    """For each limit that is set, as the reason to give: the pictures that break it."""
    broken = {}
    if buckets.min_side:
        broken[f"it is under min_side={buckets.min_side}"] = sizes.min(axis=1) < buckets.min_side
    if not buckets.upscale:
        broken["it is smaller than its bucket, and upscale=False"] = ~fills(buckets, sizes, chosen)
    if buckets.max_crop < 1:
        reason = f"its crop or padding would be past max_crop={buckets.max_crop}"
        broken[reason] = area_lost(buckets, sizes, chosen) > buckets.max_crop
    return broken


def _with_frames(resolutions: list[int], frames: Frames) -> list[tuple[int, int]]:
    """Every tier as (resolution, frames), in order."""
    if not isinstance(frames, Mapping):
        frames = dict.fromkeys(resolutions, tuple(_frame_list(frames)))
    if set(frames) != set(resolutions):
        raise ShardpipeError(
            f"frames is given for the resolutions {list(frames)}, and the buckets have "
            f"{resolutions}."
        )
    tiers = [(r, count) for r in resolutions for count in _frame_list(frames[r])]
    if len(tiers) > MAX_TIERS:
        raise ShardpipeError(f"Resolutions times frame counts may be at most {MAX_TIERS:,}.")
    return tiers


def _frame_list(frames: Any) -> list[int]:
    is_list = isinstance(frames, Iterable) and not isinstance(frames, str)
    given = islice(frames, MAX_TIERS + 1) if is_list else [frames]
    counts = sorted({whole_number("A frame count", count, least=1) for count in given})
    if not counts:
        raise ShardpipeError("The list of frames is empty. Give counts such as [1, 17, 33].")
    if counts[-1] >= 1 << 32:
        raise ShardpipeError(f"No clip has {counts[-1]:,} frames. Give counts such as [1, 17, 33].")
    return counts


def _tier(texts: Any) -> list[Size]:
    by_ratio: dict[Fraction, Size] = {}
    for text in texts if isinstance(texts, Iterable) and not isinstance(texts, str) else [texts]:
        height, width = size = _parse(text)
        other = by_ratio.setdefault(Fraction(width, height), size)
        if other != size:
            raise ShardpipeError(
                f"Buckets {other[1]}x{other[0]} and {text} have the same aspect ratio, so one "
                'would stay empty. Keep one, or give tiers: {256: ["256x256"], 512: ["512x512"]}.'
            )
    if not by_ratio:
        raise ShardpipeError('The list of buckets is empty. Give sizes such as "512x512".')
    return [by_ratio[ratio] for ratio in sorted(by_ratio)]


def _parse(text: object) -> Size:
    if not (size := parse_size(text)):
        raise ShardpipeError(
            f'Bad bucket {text!r}: write "WIDTHxHEIGHT" with sides from 1 to {MAX_SIDE}, such as '
            '"640x384". For a whole set, pass a number: buckets=512.'
        )
    return size


def _format_sizes(sizes: Iterable[Size]) -> list[str]:
    return [f"{width}x{height}" for height, width in sizes]


Sizes = set[tuple[int, int]]

# The widths that go with each height in appendix I of the SDXL report (arXiv:2307.01952).
_SDXL = {
    512: (1856, 1920, 1984, 2048),
    576: (1664, 1728, 1792),
    640: (1536, 1600),
    704: (1344, 1408, 1472),
    768: (1280, 1344),
    832: (1152, 1216),
    896: (1088, 1152),
    960: (1024, 1088),
    1024: (1024,),
}


def _equal_area(resolution: int, step: int, max_ratio: float) -> Sizes:
    """For each long side, the longest short side that stays within `resolution` squared."""
    square = resolution // step * step
    sizes = {(square, square)}
    for long in range(square + step, int(resolution * max_ratio**0.5) + 1, step):
        short = min(long, resolution**2 // long // step * step)
        if long <= max_ratio * short:
            sizes.add((short, long))
    return _both_ways(sizes)


def _sdxl_sizes() -> Sizes:
    sizes = _both_ways({(height, width) for height, widths in _SDXL.items() for width in widths})
    return sizes - {(1344, 704)}  # the published list has this one only lying down


def _novelai_sizes() -> Sizes:
    """Sides of 256 to 1024 in steps of 64, within an area of 512 x 768; and 512 x 512."""
    sides = range(256, 1024 + 1, 64)
    return _both_ways({(s, min(1024, 512 * 768 // s // 64 * 64)) for s in sides} | {(512, 512)})


def _both_ways(sizes: Sizes) -> Sizes:
    return sizes | {(width, height) for height, width in sizes}
