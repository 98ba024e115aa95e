"""What a grouping must do, and the one that does not group."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Hashable
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardpipe.codecs.base import Shape
from shardpipe.codecs.table import is_spatial
from shardpipe.codecs.video.timing import are_clips, most_frames
from shardpipe.fields import Choices, ParsedFields
from shardpipe.geometry import Size
from shardpipe.plan.buckets import Tier
from shardpipe.plan.draws import Ints
from shardpipe.plan.population import CHUNK, Population
from shardpipe.schedule.layout import Layout, videos_in

if TYPE_CHECKING:
    from shardpipe.schedule.selection import Selection

Refusals = dict[str, NDArray[np.bool_]]  # the shapes that are left out, by the reason to give


class Bucket(NamedTuple):
    """What the samples of one batch have in common."""

    name: Hashable  # equal for samples that may share a batch
    target: Size | None = None  # that its pictures are fitted to
    tier: int = 0  # counted from 0
    frames: int | None = None
    edge: float | None = None


class Grouping(ABC):
    """A rule that sorts samples into buckets by the shapes of their members.

    Methods that take `shapes` get one row for each distinct shape: the number of its sides, then
    the sides, padded with zeros. With `Video` fields, the sides are height, width and the frames
    that all of them can fill. A picture counts only the first two, and has one frame.
    """

    rule: str  # in a saved state, so it must change whenever the order would
    splits = True  # whether the `member` picks the bucket, so that every sample needs it
    resizes = False  # whether a picture can be fitted to another bucket than its own
    tiers: tuple[Tier, ...] = ()  # the keys that a `batch_size` for each tier has
    measured: str | None = None  # the field or column that `Buckets.by` names

    def __init__(self, fields: ParsedFields) -> None:
        self.videos = videos_in(fields)

    @property
    def name(self) -> str:
        """The rule and the frame rates, as a state has them."""
        rates = dict.fromkeys(video.fps for video in self.videos.values())
        words = (f"{fps:.15g} fps" if fps else "stored fps" for fps in rates)
        return ", ".join([self.rule, *words])

    @abstractmethod
    def member(self, layout: Layout, decode: bool) -> Choices:
        """The main member, if its shape is needed: for its bucket, or for its crop."""

    @abstractmethod
    def population(self, shape_of: Ints, shapes: Ints) -> Population:
        """All samples at once, for a plan."""

    @abstractmethod
    def bucket_of(self, sides: Shape) -> Bucket:
        """One sample at a time, for `bucket_batches` and `pack`."""

    def bucket(self, number: int) -> Bucket:
        """One of a population's."""
        return Bucket(number)

    def refusals(self, shapes: Ints) -> Refusals:
        return {}

    def sorted_by(self, layout: Layout, decode: bool) -> list[Choices]:
        """The members from whose shapes `combined` makes a sample's."""
        if self.videos:
            return [layout.members[name] for name in self.videos]
        return [member] if (member := self.member(layout, decode)) else []

    def combined(self, stored: list[Ints]) -> Ints:
        """`shapes`, from a table of the same form for each member that samples are sorted by."""
        if not self.videos:
            return stored[0]
        sides, videos = [table[:, 1:] for table in stored], self.videos.values()
        frames = [most_frames(own, video.fps) for own, video in zip(sides, videos, strict=True)]
        return np.column_stack([2 + are_clips(sides[0]), sides[0][:, :2], np.min(frames, axis=0)])

    def shapes(self, selection: "Selection", sorted_by: list[Choices]) -> tuple[Ints, Ints]:
        """The number of each sample's shape, and `shapes`."""
        table = selection.manifest.shape_table()
        if not self.videos and sorted_by and all(map(is_spatial, sorted_by[0])):
            # As a picture, an animation is like any other.
            table = np.column_stack([table[:, 0].clip(max=2), table[:, 1:3], 0 * table[:, 3:]])
        columns = list(map(selection.shapes_of, sorted_by))
        if not columns:
            count = len(selection.manifest if selection.samples is None else selection.samples)
            return np.broadcast_to(np.uint8(0), count), table
        if len(columns) == 1:
            return columns[0], self.combined([table])
        distinct, shape_of = np.unique(np.column_stack(columns), axis=0, return_inverse=True)
        narrow = shape_of.ravel().astype(np.min_scalar_type(len(distinct)))
        return narrow, self.combined([table[numbers] for numbers in distinct.T])

    def digest(self, population: Population) -> bytes:
        """Of each sample's bucket, where that hangs on more than the main member."""
        if not self.measured and len(self.videos) < 2:
            return b""
        digest, buckets = hashlib.sha256(), population.nearest.astype("<u4")
        for start in range(0, len(population), CHUNK):
            digest.update(buckets.take(population.shape_of[start : start + CHUNK]).data)
        return digest.digest()


class Ungrouped(Grouping):
    """`buckets=None`: any samples may share a batch."""

    rule = "none"
    splits = False

    def member(self, layout: Layout, decode: bool) -> Choices:
        """A picture that is decoded still reports its size."""
        return layout.picture if decode and layout.reads_picture else ()

    def population(self, shape_of: Ints, shapes: Ints) -> Population:
        return Population.ungrouped(len(shape_of))

    def bucket_of(self, sides: Shape) -> Bucket:
        return Bucket(())
