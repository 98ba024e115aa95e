"""The worst crops and a step's rows as thumbnails, each with its caption and its boxes.

No other part of a report reads a shard.
"""

import json
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import numpy as np
import simplejpeg
from numpy.typing import NDArray

from shardpipe.arguments import replace
from shardpipe.codecs.base import Codec, Context
from shardpipe.codecs.objects import Objects, move_boxes
from shardpipe.codecs.picture.codec import MultiCropCodec
from shardpipe.codecs.table import codec_for, kind_of, window_member
from shardpipe.codecs.video.codec import VideoCodec
from shardpipe.codecs.window import WINDOW
from shardpipe.crops.patch import Block
from shardpipe.decode.patches import is_placed_by_index
from shardpipe.decode.ranges import open_large_members
from shardpipe.fields import Boxes, main_video
from shardpipe.geometry import Geometry, Size
from shardpipe.inspection.dry_run import DryRun, InspectedSource, Outcomes
from shardpipe.inspection.losses import Loss, share_cut_off
from shardpipe.inspection.overlay import DRAWN, draw_overlay
from shardpipe.inspection.rasters import draw_array, place_visit
from shardpipe.job import Row
from shardpipe.machine import default_threads
from shardpipe.manifest.format import ANNOTATION_RECORD, COCO_BOXES, NAME, YOLO_BOXES
from shardpipe.plan.draws import draws
from shardpipe.storage.compression import unzip_member
from shardpipe.storage.reader import Reader
from shardpipe.storage.stretches import LargeMember
from shardpipe.waiting import ThreadPool

Rectangle = tuple[float, ...]  # x0, y0, x1, y1

MAX_SHEETS = 64  # of the fullest buckets; "stored" may give thousands
SIDE, BOXES_SIDE = 256, 384  # the page shows them smaller, so they are sharp on a dense screen
STRIP_FRAMES, FRAME_SIDE = 4, 192  # of a video's strip
MAX_CAPTION, MAX_CLASS_NAME = 400, 60  # characters
MAX_DRAWN = 300  # boxes or views on one thumbnail
STEP_SHEETS = 4  # a step gets the thumbnails of this many buckets


PACKED_BOXES = {
    YOLO_BOXES: Boxes(YOLO_BOXES, format="yolo"),
    COCO_BOXES: Boxes(COCO_BOXES, format="xywh"),
}

Name = TypeVar("Name")


class StripFrame(NamedTuple):
    """One of a few frames, from the first to the last, that stand for a video."""

    jpeg: bytes
    seconds: float


class LabelledBox(NamedTuple):
    corners: Rectangle  # in the batch's pixels, and clipped as in the batch if it is kept
    label: int
    name: str
    kept: bool


class Thumbnail(NamedTuple):
    """All that the page shows of one visit to a sample."""

    key: str
    geometry: Geometry
    lost: float  # the share of its area that is cut off
    enlarged: bool
    moved: bool
    source: str  # its name in a Mix
    jpeg: bytes = b""
    strip: Sequence[StripFrame] = ()  # in its place, for a video
    caption: str = ""
    name: str = ""  # that `pack` kept
    fault: str = ""
    views: Sequence[tuple[str, Geometry]] = ()  # the crops of `Picture` fields, with their names
    boxes: list[LabelledBox] | None = None  # None if there is no saying whether it has any
    box_faults: Sequence[str] = ()
    overlay: bytes = b""  # a PNG of the masks, corners and keypoints of the boxes that are kept


def pick_worst(run: DryRun, count: int) -> dict[int, Outcomes]:
    """Each bucket's samples that lose most, worst first. Equals come from all over the data."""
    sizes, outcomes = run.sizes, run.outcomes
    chosen: dict[int, Outcomes] = {}
    fullest = np.argsort(-sizes, kind="stable")[: min(MAX_SHEETS, np.count_nonzero(sizes))]
    for bucket in fullest.tolist() if count and _has_pictures(run) else ():
        rows = np.flatnonzero(outcomes.bucket == bucket)
        if outcomes.visit[rows].max() >= len(run.population):  # a repeated sample is shown once
            rows = rows[np.unique(outcomes.visit[rows] % len(run.population), return_index=True)[1]]
        crops = outcomes.loss[rows]
        bar = np.partition(crops, -min(count, len(crops)))[-min(count, len(crops))]
        tied = rows[crops == bar]
        rows = np.append(rows[crops > bar], tied[:: max(1, len(tied) // (64 * count))])
        order = np.lexsort((draws(0, outcomes.visit[rows]), -outcomes.loss[rows]))
        chosen[bucket] = outcomes.at(rows[order[:count]])
    return chosen


def pick_step(run: DryRun, step: int, count: int) -> dict[str, Outcomes]:
    """A step's valid rows in order, by a heading for each batch. They fill a few sheets at most."""
    chosen, room = {}, STEP_SHEETS * count if _has_pictures(run) else 0
    for number, (rank, (bucket, visits, valid)) in enumerate(run.step(step)):
        if len(shown := visits[valid][:room]):
            heading = f"rank {rank}, {run.bucket_name(bucket)}"
            heading += f", batch {number // run.world_size}" * (run.batches_per_step > 1)
            heading += f", the first {len(shown)} rows" * bool(len(shown) < valid.sum())
            chosen[heading] = run.outcomes_of(shown, np.full(len(shown), bucket))
            room -= len(shown)
    return chosen


def make_sheets(
    run: DryRun, chosen: dict[Name, Outcomes], reader: Reader
) -> dict[Name, list[Thumbnail]]:
    """Read the thumbnails of each sheet."""
    box_readers = list(map(_BoxReader, run.parts))

    def makers(outcomes: Outcomes) -> Iterator[_ThumbnailMaker]:
        owners, samples = (numbers.tolist() for numbers in run.owners(outcomes.visit))
        for number, row in enumerate(run.rows(outcomes.visit)):
            part, box_reader = run.parts[owners[number]], box_readers[owners[number]]
            outcome = outcomes.at(slice(number, number + 1))
            yield _ThumbnailMaker(part, box_reader, reader, samples[number], row, outcome, run.loss)

    with ThreadPool(default_threads(1), "thumbnails") as pool:
        return {
            name: list(pool.map(_ThumbnailMaker.make, makers(own))) for name, own in chosen.items()
        }


def map_corners(corners: Sequence[float], geometry: Geometry) -> Rectangle:
    """A rectangle of the upright original, in the batch's pixels."""
    (across, _, left), (_, down, top) = geometry.affine.tolist()
    x0, x1 = sorted(x * across + left for x in corners[::2])
    y0, y1 = (y * down + top for y in corners[1::2])
    return x0, y0, x1, y1


def shown_size(size: Size, side: int) -> Size:
    height, width = (max(1, round(length * side / max(size))) for length in size)
    return height, width


def _has_pictures(run: DryRun) -> bool:
    return all(part.picture for part in run.parts)


class _BoxReader:
    """Reads the boxes of one source's samples. Any number of threads may use it."""

    def __init__(self, part: InspectedSource) -> None:
        self._asked = [f for f in part.recipe.fields.values() if isinstance(f, Boxes)]
        packed = [field for e, field in PACKED_BOXES.items() if e in part.manifest.fields]
        self.fields = self._asked or (packed if part.crops_picture else [])
        self._names = _class_names(part)
        self._unasked_extras = () if self._asked and part.selection.fields else DRAWN

    def understands(self, extension: str, data: bytes) -> bool:
        """Without its "format", JSON is not from `pack`, and may as well hold corners."""
        if self._asked or extension != COCO_BOXES:
            return True
        document = codec_for(extension).decode(data, Context())
        return isinstance(document, dict) and document.get("format") == "xywh"

    def read(self, field: Boxes, extension: str, data: bytes, size: Size) -> Objects:
        """Those in one member. A malformed one is a `ValueError`.

        Where no field says what to read, they have whichever extras can be drawn.
        """
        objects = field.codec(extension, "", {}).read(data, size)
        for extra in self._unasked_extras:
            with suppress(ValueError):
                more = replace(field, extras=[extra]).codec(extension, "", {}).read(data, size)
                objects = objects._replace(extras={**objects.extras, **more.extras})
        return objects

    def boxes(self, objects: Objects, extension: str, geometry: Geometry) -> Iterator[LabelledBox]:
        clipped, kept = (each.tolist() for each in move_boxes([(objects, geometry)]))
        names = self._names if extension in PACKED_BOXES else {}
        crowds = objects.extras.get("crowd")
        for number, label in enumerate(objects.labels.tolist()):
            whole = map_corners(objects.boxes[number].tolist(), geometry)
            name = names.get(label, str(label))
            name += " (crowd)" if crowds is not None and crowds[number] else ""
            place = tuple(clipped[number]) if kept[number] else whole
            yield LabelledBox(place, label, name, kept[number])


@dataclass
class _ThumbnailMaker:
    """The work on one visit. Whatever is damaged in its sample is said on its thumbnail."""

    _part: InspectedSource
    _box_reader: _BoxReader
    _reader: Reader
    _sample: int
    _row: Row
    _outcome: Outcomes
    _loss: Loss | None

    def __post_init__(self) -> None:
        self._stored = self._part.stored(np.array([self._sample]))
        self._block: Block | None = None

    def make(self) -> Thumbnail:
        made, part = self._from_index(), self._part
        target = part.selection.grouping.bucket(self._outcome.bucket.item()).target
        try:
            if part.crops_picture and not is_placed_by_index(self._row, target, part.recipe):
                geometry, self._block = place_visit(self._row, part.recipe, self._reader)
                made = made._replace(geometry=geometry, lost=share_cut_off(geometry))
            if NAME in dict(filter(None, self._row.members.values())):
                made = made._replace(name=self._read(NAME).decode(errors="replace")[:MAX_CAPTION])
            made = made._replace(caption=next(self._captions(), "")[:MAX_CAPTION])
            if video := main_video(self._part.recipe.fields):
                return self._with_boxes(made._replace(strip=self._strip(video, made.geometry)))
            return self._with_boxes(made._replace(jpeg=self._jpeg(made.geometry)))
        except ValueError as error:
            return made._replace(fault=str(error))

    def _from_index(self) -> Thumbnail:
        part, outcome = self._part, self._outcome
        geometry = part.geometry(self._sample, outcome.bucket.item(), self._row.seed)
        views = list(self._views(geometry))
        if len(views) == 1 and not part.crops_picture:  # the only crop is drawn as a stream's is
            geometry = views.pop()[1]
        planned = part.crops_picture and self._loss == "crop"
        lost = outcome.loss.item() if planned else share_cut_off(geometry)
        enlarged = part.crops_picture and outcome.enlarged.item()
        source = self._row.source or ""
        return Thumbnail(
            self._row.key, geometry, lost, enlarged, outcome.moved.item(), source, views=views
        )

    def _views(self, main: Geometry) -> Iterator[tuple[str, Geometry]]:
        recipe, shown = self._part.recipe, self._first(self._part.picture)
        for name in recipe.fields:
            if (member := self._row.member(name)) and member[0] == shown:
                codec = recipe.codec(name, member[0])
                if isinstance(codec, MultiCropCodec):
                    own = codec.spec.geometries(main.original, self._row.seed)
                    yield from ((name, view) for view in own)

    def _captions(self) -> Iterator[str]:
        """Best first: a text, a string that a field picks out of a document, or a label."""
        recipe, members = self._part.recipe, self._row.members
        others = {NAME, *(e for field in self._box_reader.fields for e in field.choices)}
        extensions = [
            member[0] for member in members.values() if member and member[0] not in others
        ]
        extensions.sort(key=lambda extension: "." in extension)
        sources = [(e, codec_for(e)) for e in extensions if kind_of(e) == "text"]
        for name, field in recipe.fields.items():
            if field.path and not field.is_annotation and (member := self._row.member(name)):
                sources.append((member[0], recipe.codec(name, member[0])))
        sources += [(e, codec_for(e)) for e in extensions if kind_of(e) == "label"]
        for extension, codec in sources:
            try:
                value = codec.decode(self._read(extension), Context())
            except ValueError as error:
                value = f"(.{extension}: {error})"
            if kind_of(extension) == "label":
                yield f"class {value}"
            elif isinstance(value, str):
                yield value

    def _jpeg(self, geometry: Geometry) -> bytes:
        extension, size = self._first(self._part.picture), geometry.original
        if extension is None:
            raise ValueError("it has no picture")
        from shardpipe.codecs.picture.fit import fit_picture  # which brings in torch

        small = shown_size(size, BOXES_SIDE if self._box_reader.fields else SIDE)
        if name := self._part.recipe.main_array:
            codec = self._part.recipe.codec(name, extension)
            data = self._read(extension, unzip=False)
            return _encode_jpeg(draw_array(codec, data, self._block, geometry.flipped, small))
        whole = Geometry.whole(size, small, geometry.flipped)
        return _encode_jpeg(fit_picture(self._read(extension), Context(whole, geometry.flipped)))

    def _strip(self, name: str, geometry: Geometry) -> list[StripFrame]:
        part = self._part
        member = open_large_members(self._row, part.recipe, self._reader).member(name)
        assert member  # a sample that lacks it is left out
        frames = part.selection.grouping.bucket(self._outcome.bucket.item()).frames
        codec = part.recipe.codec(name, member[0])
        assert isinstance(codec, VideoCodec)
        data: Any = member[1] if isinstance(member[1], LargeMember) else self._read(member[0])
        return _make_strip(codec.for_row(frames, training=True), data, geometry, self._row)

    def _with_boxes(self, thumbnail: Thumbnail) -> Thumbnail:
        found: list[list[LabelledBox]] = []  # for each field that can be read
        shown: list[tuple[Objects, int]] = []
        faults, geometry, reader = [], thumbnail.geometry, self._box_reader
        for field in reader.fields:
            if (extension := self._first(field.choices)) is None:
                found.append([])
                continue
            try:
                data = self._read(extension)
                if reader.understands(extension, data):
                    objects = reader.read(field, extension, data, geometry.original)
                    found.append(list(reader.boxes(objects, extension, geometry)))
                    shown += [(objects, n) for n, box in enumerate(found[-1]) if box.kept]
            except ValueError as error:
                faults.append(f".{extension}: {error}"[:MAX_CAPTION])
        boxes = [box for own in found for box in own]
        known = boxes or (found and not faults)
        size = geometry.original
        whole = Geometry.whole(size, shown_size(size, BOXES_SIDE), geometry.flipped)
        overlay = draw_overlay(shown[:MAX_DRAWN], whole) if shown else b""
        return thumbnail._replace(
            boxes=boxes if known else None, box_faults=faults, overlay=overlay
        )

    def _first(self, choices: Sequence[str]) -> str | None:
        """The first of some extensions that the sample has, whether the stream reads it or not."""
        manifest = self._part.manifest
        return manifest.members([e for e in choices if e in manifest.fields], self._stored)[0][0]

    def _read(self, extension: str, unzip: bool = True) -> bytes:
        (extent,) = self._part.manifest.extents(extension, self._stored)
        assert extent
        if extension == WINDOW and self._row.window:
            return window_member(self._row.window, lambda: self._reader.read(extent))
        data = self._reader.read(extent)
        return unzip_member(extension, data) if unzip else data


def _make_strip(codec: Codec, data: bytes, geometry: Geometry, row: Row) -> list[StripFrame]:
    """Through the stream's own codec, but uncropped, so that the page can show what is cut off."""
    size, flipped = geometry.original, geometry.flipped
    whole = Geometry.whole(size, shown_size(size, FRAME_SIDE), flipped)
    context = Context(whole, flipped, size=size, seed=row.seed, window=row.window)
    pixels, extras, _ = codec.decode(data, context)
    times = extras["times"]
    shown = np.unique(np.linspace(0, len(times) - 1, STRIP_FRAMES).round().astype(int))
    return [
        StripFrame(_encode_jpeg(np.moveaxis(pixels[:, i], 0, -1)), float(times[i])) for i in shown
    ]


def _encode_jpeg(pixels: NDArray[np.uint8]) -> bytes:
    """From [height, width, 3]."""
    jpeg: bytes = simplejpeg.encode_jpeg(np.ascontiguousarray(pixels), 80, colorsubsampling="420")
    return jpeg


def _class_names(part: InspectedSource) -> dict[int, str]:
    """Without a sound record beside the manifest, labels are shown as numbers."""
    with suppress(OSError, AttributeError, LookupError, TypeError, ValueError, RecursionError):
        record = json.loads(part.manifest.path.with_name(ANNOTATION_RECORD).read_bytes())
        return {
            int(label): str(name)[:MAX_CLASS_NAME] for label, name in record["box_classes"].items()
        }
    return {}
