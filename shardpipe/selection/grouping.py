"""Which samples may share a batch: the meanings of the `buckets` argument.

None                 Ungrouped       any samples
"stored"             ByShape         by the stored shape of the image, or of the first array
sizes, or `Buckets`  ByAspectRatio   by frame count, resolution and aspect ratio
Buckets.by(name)     ByName          by the stored shape of a field
... with edges       ByLength        by the length of a field, or by a column
Packs(by, budget)    InPacks         any samples that fit the budget together: see packs.py
"""

import hashlib
import json
from abc import ABC, abstractmethod
from collections.abc import Hashable
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardpipe.arrays import Ints
from shardpipe.codecs.base import Shape
from shardpipe.codecs.table import codec_for, is_spatial
from shardpipe.codecs.video.timing import are_clips, most_frames
from shardpipe.errors import ShardpipeError, abridge, printable
from shardpipe.fields import Choices, Fields, ParsedFields, parse_fields
from shardpipe.fields.array import Array, main_array
from shardpipe.geometry import Size
from shardpipe.manifest.view import View
from shardpipe.plan.buckets import (
    Buckets,
    Tier,
    as_buckets,
    nearest,
    refusals,
    tier_numbers,
    tier_spans,
)
from shardpipe.plan.draws import derive
from shardpipe.plan.lengths import Edges, bucket_numbers
from shardpipe.plan.packs import Packs
from shardpipe.plan.population import CHUNK, Population
from shardpipe.selection.catalog import catalog_of
from shardpipe.selection.layout import Layout, videos_in

BucketsArgument = int | list[int] | list[str] | Buckets | Packs | Literal["stored"] | None
Refusals = dict[str, NDArray[np.bool_]]  # the shapes that are left out, by the reason to give


def grouping_of(buckets: object, fields: Fields | ParsedFields | None = None) -> "Grouping":
    """Read the `buckets` argument."""
    parsed = {} if fields is None else parse_fields(fields)
    if buckets is None:
        return Ungrouped(parsed)
    if isinstance(buckets, str) and buckets == "stored":
        return ByShape(parsed)
    if isinstance(buckets, Packs):  # which also needs a crop, and so is read by `StreamParts`
        raise ShardpipeError("Packs are for a stream, and have no sizes to fit images to.")
    buckets = as_buckets(buckets)
    if buckets.name is None:
        return ByAspectRatio(parsed, buckets)
    if buckets.edges:
        return ByLength(parsed, buckets.name, buckets.edges)
    return ByName(parsed, buckets.name)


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
    measured: str | None = None  # the field or column that `Buckets.by` or `Packs` names
    budget: int | None = None  # of a pack, under `Packs`

    def __init__(self, fields: ParsedFields) -> None:
        self.videos = videos_in(fields)

    @property
    def name(self) -> str:
        """The rule and the frame rates, as a state has them."""
        rates = dict.fromkeys(video.fps for video in self.videos.values())
        words = (
            f"{fps:.15g} fps" if isinstance(fps, float) else f"{fps or 'stored'} fps"
            for fps in rates
        )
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

    def shapes(self, view: View, layout: Layout, decode: bool) -> tuple[Ints, Ints]:
        """The number of each sample's shape, and `shapes`."""
        table, sorted_by = view.manifest.shape_table(), self.sorted_by(layout, decode)
        if not self.videos and sorted_by and all(map(is_spatial, sorted_by[0])):
            # As a picture, an animation is like any other.
            table = np.column_stack([table[:, 0].clip(max=2), table[:, 1:3], 0 * table[:, 3:]])
        columns = [shape_numbers(view, choices) for choices in sorted_by]
        if not columns:
            return np.broadcast_to(np.uint8(0), len(view)), table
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


class ByShape(Grouping):
    """A bucket for each stored shape."""

    rule = "stored"

    def member(self, layout: Layout, decode: bool) -> Choices:
        """The picture, unless there is none or `fields` leaves it out. Then the first array."""
        if layout.reads_picture or (layout.picture and not layout.named):
            return layout.picture
        return next(filter(_are_arrays, layout.members.values()), layout.picture)

    def population(self, shape_of: Ints, shapes: Ints) -> Population:
        return Population.stored(shape_of, shapes)

    def bucket_of(self, sides: Shape) -> Bucket:
        return Bucket(sides)


class ByAspectRatio(Grouping):
    """Pictures go to the size that is nearest in aspect ratio, and are fitted to it.

    Clips first get the longest frame count that they can fill.
    """

    resizes = True

    def __init__(self, fields: ParsedFields, buckets: Buckets) -> None:
        super().__init__(fields)
        if self.videos and not buckets.frames:
            raise ShardpipeError(
                f'The video "{next(iter(self.videos))}" needs buckets with frame counts, such as '
                "Buckets.for_resolution(256, frames=[17, 33])."
            )
        if buckets.frames and not self.videos:
            raise ShardpipeError(
                "The buckets have frames, and no field is a Video. Pass one, such as "
                'fields={"video": Video("mp4", fps=16)}.'
            )
        array = fields.get(main_array(fields) or "")
        self._array = array if isinstance(array, Array) else None
        if self._array:
            self._array.check_sizes_are_indexed()
        self._buckets, self._tier_of = buckets, tier_numbers(buckets).tolist()
        self.tiers = tuple(dict.fromkeys(buckets.tiers))
        sizes = [buckets.sizes[span] for span in tier_spans(buckets)]
        settings = [sizes, buckets.upscale, buckets.max_crop, *buckets.frames]
        self.rule = f"{len(buckets)} sizes, {derive(json.dumps(settings)):016x}"

    def member(self, layout: Layout, decode: bool) -> Choices:
        return layout.picture

    def population(self, shape_of: Ints, shapes: Ints) -> Population:
        return Population.resized(shape_of, shapes[:, 1:3], self._buckets, self._frames(shapes))

    def bucket_of(self, sides: Shape) -> Bucket:
        return self.bucket(int(self._nearest(np.array([[0, *sides]]))[0]))

    def bucket(self, number: int) -> Bucket:
        frames = self._buckets.frames[number] if self.videos else None
        return Bucket(number, self._buckets.sizes[number], self._tier_of[number], frames)

    def refusals(self, shapes: Ints) -> Refusals:
        too_short = self._too_short(shapes) if self.videos else {}
        return too_short | refusals(self._buckets, shapes[:, 1:3], self._nearest(shapes))

    def combined(self, stored: list[Ints]) -> Ints:
        """With fps="fit", a clip that fills no count repeats frames, and gets the least."""
        shapes = super().combined(stored)
        if self._array:
            return self._array.as_pictures(shapes)
        if self.videos and next(iter(self.videos.values())).fps == "fit":
            least = min(set(self._buckets.frames) - {1}, default=1)
            shapes[:, 3] = np.maximum(shapes[:, 3], least * (shapes[:, 0] > 2))
        return shapes

    def _too_short(self, shapes: Ints) -> Refusals:
        """Clips are made stills only if nothing else is asked for, as with frames=[1]."""
        counts, is_clip = set(self._buckets.frames), shapes[:, 0] > 2
        least, fps = min(counts - {1}, default=1), next(iter(self.videos.values())).fps
        rate = f" at {fps:g} fps" if isinstance(fps, float) else ""
        short = shapes[:, 3] < least
        return {
            f"it is too short for {least:,} frames{rate}": is_clip & short,
            "it is a picture, and frames= has no 1": ~is_clip & np.bool_(1 not in counts),
        }

    def _nearest(self, shapes: Ints) -> Ints:
        return nearest(self._buckets, shapes[:, 1:3], self._frames(shapes))

    def _frames(self, shapes: Ints) -> Ints | None:
        return shapes[:, 3] if self.videos else None


class ByName(Ungrouped):
    """A bucket for each stored shape of a field. Pictures are left as with `buckets=None`."""

    rule = "by shape"

    def __init__(self, fields: ParsedFields, name: str | None) -> None:
        super().__init__(fields)
        self.measured = name
        self._optional = name is not None and name in fields and not fields[name].required

    def population(self, shape_of: Ints, shapes: Ints) -> Population:
        return Population.stored(shape_of, shapes)

    def bucket_of(self, sides: Shape) -> Bucket:
        return Bucket(sides)

    def refusals(self, shapes: Ints) -> Refusals:
        reason = f'it has no single array or number in "{self.measured}" to be grouped by'
        return {} if self._optional else {reason: shapes[:, 0] == 0}

    def sorted_by(self, layout: Layout, decode: bool) -> list[Choices]:
        choices = layout.members.get(self.measured or "", ())
        return [choices] if self._can_measure(choices) else []

    def combined(self, stored: list[Ints]) -> Ints:
        return stored[0]

    def shapes(self, view: View, layout: Layout, decode: bool) -> tuple[Ints, Ints]:
        assert self.measured
        manifest, sorted_by = view.manifest, self.sorted_by(layout, decode)
        is_column = self.measured in (view.taken_names if sorted_by else view.columns)
        if is_column and sorted_by and not catalog_of(manifest).is_also_column(sorted_by[0]):
            raise self._error(
                "names both a column and an array field. Give the field another name in fields=, "
                "and then name the one that you mean."
            )
        if is_column:
            return self._of_column(view.cells(self.measured).array())
        if not sorted_by:
            arrays = [name for name, own in layout.members.items() if self._can_measure(own)]
            raise self._error(
                "names no column, and no field of npy, npz or safetensors. The columns are "
                f"{abridge(list(view.columns), 30)}. Such fields: "
                f"{abridge(arrays) or 'none'}. A value in each sample's JSON becomes a column with "
                "`shardpipe index --column json.NAME`."
            )
        for extension in sorted_by[0]:
            lacks_shapes = manifest.fields[extension].shape is None
            if codec_for(extension).has_tensors and lacks_shapes:
                raise self._error(
                    f"needs the shapes of the .{extension} members, and {manifest} has "
                    "none. Run `shardpipe index` again."
                )
        return super().shapes(view, layout, decode)

    def _of_column(self, values: NDArray[Any]) -> tuple[Ints, Ints]:
        raise self._error("names a column, and so needs edges, such as edges=[64, 128, 512].")

    def _error(self, rest: str) -> ShardpipeError:
        return ShardpipeError(printable(f'Buckets.by("{self.measured}") {rest}'))

    def _can_measure(self, choices: Choices) -> bool:
        return bool(choices) and all(codec_for(extension).is_probed for extension in choices)


class ByLengthOf(ByName):
    """A rule for lengths. A sample's is the first side of its shape, or its value in a column."""

    def refusals(self, shapes: Ints) -> Refusals:
        reason = f'its "{self.measured}" is negative, and so is no length'
        return super().refusals(shapes) | {reason: shapes[:, 1] < 0}

    @abstractmethod
    def _of_numbers(self, values: NDArray[Any]) -> tuple[Ints, Ints]:
        """What `shapes` gives, for a column of numbers."""

    def _of_column(self, values: NDArray[Any]) -> tuple[Ints, Ints]:
        if values.dtype.kind not in "iuf":
            raise self._error(
                "needs lengths, and that column does not hold numbers. If it holds them as text, "
                'convert it: data.with_column("length", data.column(NAME).astype(float)).'
            )
        return self._of_numbers(values)

    def _can_measure(self, choices: Choices) -> bool:
        return super()._can_measure(choices) and not any(codec_for(e).spatial for e in choices)


class ByLength(ByLengthOf):
    """A bucket for each edge."""

    def __init__(self, fields: ParsedFields, name: str, edges: Edges) -> None:
        super().__init__(fields, name)
        self.tiers = self._edges = edges
        self.rule = f"{len(edges)} edges, {derive(json.dumps(list(map(float, edges)))):016x}"

    def population(self, shape_of: Ints, shapes: Ints) -> Population:
        return Population.by_length(shape_of, self._numbers(shapes), self._edges)

    def bucket_of(self, sides: Shape) -> Bucket:
        (number,) = bucket_numbers(self._edges, np.array(sides[:1])).tolist()
        return self.bucket(min(number, len(self._edges) - 1))

    def bucket(self, number: int) -> Bucket:
        return Bucket(number, tier=number, edge=self._edges[number])

    def refusals(self, shapes: Ints) -> Refusals:
        reason = f'its "{self.measured}" is past the last edge, {self._edges[-1]:,}'
        return super().refusals(shapes) | {reason: self._numbers(shapes) == len(self._edges)}

    def _of_numbers(self, values: NDArray[Any]) -> tuple[Ints, Ints]:
        """Durations are nearly all distinct, so a sample's edge stands for its length."""
        shapes = np.array([*([1, edge] for edge in self._edges), [1, np.inf], [1, -1], [0, 0]])
        shape_of = np.empty(len(values), np.min_scalar_type(len(shapes)))
        for start in range(0, len(values), CHUNK):
            some = values[start : start + CHUNK]
            numbers = np.where(some < 0, len(shapes) - 2, bucket_numbers(self._edges, some))
            shape_of[start : start + CHUNK] = np.where(np.isnan(some), len(shapes) - 1, numbers)
        return shape_of, shapes

    def _numbers(self, shapes: Ints) -> Ints:
        return bucket_numbers(self._edges, shapes[:, 1])


def shape_numbers(view: View, choices: Choices) -> Ints:
    """The number of a member's shape in each sample: where possible, the manifest's own column."""
    manifest = view.manifest
    fields = [manifest.fields[extension] for extension in choices]
    shapes = fields[0].shape
    if shapes is None or fields[0].sample is not None:
        shapes = np.zeros(len(manifest), np.min_scalar_type(len(manifest.shape_sides)))
        for field in reversed(fields):
            where = slice(None) if field.sample is None else field.sample
            shapes[where] = 0 if field.shape is None else field.shape
    return view.by_index(shapes)


def _are_arrays(choices: Choices) -> bool:
    codecs = list(map(codec_for, choices))
    return bool(codecs) and all(codec.has_shape and not codec.spatial for codec in codecs)
