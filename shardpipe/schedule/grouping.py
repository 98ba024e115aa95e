"""Which samples may share a batch: the meanings of the `buckets` argument.

A grouping names one member of each sample, and sorts samples by that member's shape. The shape may
have any number of sides. Only `ByAspectRatio` takes it for a height and a width.
"""

import json
from abc import ABC, abstractmethod
from collections.abc import Hashable
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardpipe.codecs.base import Shape
from shardpipe.codecs.table import codec_for
from shardpipe.fields import Choices
from shardpipe.geometry import Size
from shardpipe.plan.buckets import Buckets, Tier, as_buckets, nearest, refusals, tier_spans
from shardpipe.plan.draws import Ints, derive
from shardpipe.plan.population import Population
from shardpipe.schedule.layout import MATCH, Layout

BucketsArgument = int | list[int] | list[str] | Buckets | Literal["stored"] | None


class Bucket(NamedTuple):
    """A bucket, as found for one sample with no index."""

    name: Hashable  # equal for samples that may share a batch
    target: Size | None = None
    tier: int = 0  # counted from 0


class Grouping(ABC):
    """A rule that sorts samples into buckets.

    Methods that take `shapes` get one row for each distinct shape: the number of its sides, then
    the sides, padded with zeros.
    """

    name: str  # in a saved state, so it must change whenever the order would
    splits = True  # False if all samples are one group, and so need no shape
    resizes = False  # whether a picture can be fitted to another bucket than its own
    tiers: tuple[Tier, ...] = ()  # the keys that a `batch_size` for each tier has
    measured: str | None = None  # the field or column that `Buckets.by` names

    @abstractmethod
    def member(self, layout: Layout, decode: bool) -> Choices:
        """The member whose shape is needed, if any is."""

    @abstractmethod
    def population(self, shape_of: Ints, shapes: Ints) -> Population:
        """All samples at once, for a plan."""

    @abstractmethod
    def bucket_of(self, shape: Shape) -> Bucket:
        """One sample at a time, for `bucket_batches` and `pack`."""

    def refusals(self, shapes: Ints) -> dict[str, NDArray[np.bool_]]:
        """The shapes that are left out, by the reason to give."""
        return {}

    def target(self, bucket: int) -> Size | None:
        """The size that the pictures of a population's bucket are fitted to."""
        return None


class Ungrouped(Grouping):
    """`buckets=None`: any samples may share a batch."""

    name = "none"
    splits = False

    def member(self, layout: Layout, decode: bool) -> Choices:
        """A picture that is decoded still reports its size."""
        return layout.picture if decode and layout.reads_picture else ()

    def population(self, shape_of: Ints, shapes: Ints) -> Population:
        return Population.ungrouped(len(shape_of))

    def bucket_of(self, shape: Shape) -> Bucket:
        return Bucket(())


class ByShape(Grouping):
    """`buckets="stored"`: a bucket for each stored shape."""

    name = "stored"

    def member(self, layout: Layout, decode: bool) -> Choices:
        """The picture, unless there is none or `fields` leaves it out. Then the first array."""
        if layout.reads_picture or (layout.picture and not layout.named):
            return layout.picture
        whole = (choices for column, choices in layout.members.items() if MATCH not in column)
        return next(filter(_are_arrays, whole), layout.picture)

    def population(self, shape_of: Ints, shapes: Ints) -> Population:
        return Population.stored(shape_of, shapes)

    def bucket_of(self, shape: Shape) -> Bucket:
        return Bucket(shape)


class ByAspectRatio(Grouping):
    """Pictures go to the size that is nearest in aspect ratio, and are fitted to it."""

    resizes = True

    def __init__(self, buckets: Buckets) -> None:
        self._buckets = buckets
        self.tiers = tuple(dict.fromkeys(buckets.tiers))
        sizes = [buckets.sizes[span] for span in tier_spans(buckets)]
        digest = derive(json.dumps([sizes, buckets.upscale, buckets.max_crop]))
        self.name = f"{len(buckets)} sizes, {digest:016x}"

    def member(self, layout: Layout, decode: bool) -> Choices:
        return layout.picture

    def population(self, shape_of: Ints, shapes: Ints) -> Population:
        return Population.resized(shape_of, shapes[:, 1:3], self._buckets)

    def bucket_of(self, shape: Shape) -> Bucket:
        number = int(nearest(self._buckets, np.array([shape]))[0])
        size = self._buckets.sizes[number]
        return Bucket(number, size, self.tiers.index(self._buckets.tiers[number]))

    def refusals(self, shapes: Ints) -> dict[str, NDArray[np.bool_]]:
        sizes = shapes[:, 1:3]
        return refusals(self._buckets, sizes, nearest(self._buckets, sizes))

    def target(self, bucket: int) -> Size:
        return self._buckets.sizes[bucket]


def grouping_of(buckets: object) -> Grouping:
    """Read the `buckets` argument."""
    if buckets is None:
        return Ungrouped()
    if isinstance(buckets, str) and buckets == "stored":
        return ByShape()
    return ByAspectRatio(as_buckets(buckets))


def _are_arrays(choices: Choices) -> bool:
    codecs = list(map(codec_for, choices))
    return bool(codecs) and all(codec.has_shape and not codec.spatial for codec in codecs)
