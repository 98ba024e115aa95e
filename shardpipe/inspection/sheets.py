"""Worst crops and a step's rows, as thumbnails. No other part of a report reads a shard."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

import numpy as np

from shardpipe.codecs.base import Context
from shardpipe.codecs.picture.fit import fit_picture
from shardpipe.codecs.picture.multi_crop import Views
from shardpipe.codecs.table import codec_for, kind_of
from shardpipe.fields import Field, main_video
from shardpipe.geometry import Geometry
from shardpipe.inspection.boxes import BoxFinder, LabelledBox
from shardpipe.inspection.canvas import shown_size
from shardpipe.inspection.dry_run import DryRun, Fates, InspectedSource
from shardpipe.inspection.losses import Loss, cut_off
from shardpipe.inspection.strips import Frame, as_jpeg, strip
from shardpipe.job import Row
from shardpipe.machine import default_threads
from shardpipe.manifest.format import NAME
from shardpipe.plan.draws import draws
from shardpipe.storage.compression import unzip_member
from shardpipe.storage.reader import Reader
from shardpipe.waiting import ThreadPool

MAX_SHEETS = 64  # of the fullest buckets; "stored" may give thousands
SIDE, BOXES_SIDE = 256, 384  # the page shows them smaller, so they are sharp on a dense screen
MAX_CAPTION = 400  # characters
STEP_SHEETS = 4  # a step gets the thumbnails of this many buckets

Name = TypeVar("Name")


class Tile(NamedTuple):
    key: str
    geometry: Geometry
    lost: float  # the share of its area that is cut off
    enlarged: bool
    moved: bool
    source: str  # its name in a Mix
    jpeg: bytes = b""
    strip: Sequence[Frame] = ()  # in its place, for a clip
    caption: str = ""
    name: str = ""  # that `pack` kept
    fault: str = ""
    views: Sequence[tuple[str, Geometry]] = ()  # the crops of `Picture` fields, with their names
    boxes: list[LabelledBox] | None = None  # None if there is no saying whether it has any
    box_faults: Sequence[str] = ()


def picks(run: DryRun, count: int) -> dict[int, Fates]:
    """Each bucket's samples that lose most, worst first. Equals come from all over the data."""
    sizes, fates = run.sizes, run.fates
    chosen: dict[int, Fates] = {}
    fullest = np.argsort(-sizes, kind="stable")[: min(MAX_SHEETS, np.count_nonzero(sizes))]
    for bucket in fullest.tolist() if count and _has_pictures(run) else ():
        rows = np.flatnonzero(fates.bucket == bucket)
        if fates.visit[rows].max() >= len(run.population):  # a repeated sample is shown once
            rows = rows[np.unique(fates.visit[rows] % len(run.population), return_index=True)[1]]
        crops = fates.loss[rows]
        bar = np.partition(crops, -min(count, len(crops)))[-min(count, len(crops))]
        tied = rows[crops == bar]
        rows = np.append(rows[crops > bar], tied[:: max(1, len(tied) // (64 * count))])
        order = np.lexsort((draws(0, fates.visit[rows]), -fates.loss[rows]))
        chosen[bucket] = fates.at(rows[order[:count]])
    return chosen


def of_step(run: DryRun, step: int, count: int) -> dict[str, Fates]:
    """A step's valid rows in order, by a heading for each batch. They fill a few sheets at most."""
    chosen, room = {}, STEP_SHEETS * count if _has_pictures(run) else 0
    for number, (rank, (bucket, visits, valid)) in enumerate(run.step(step)):
        if len(shown := visits[valid][:room]):
            heading = f"rank {rank}, {run.bucket_name(bucket)}"
            heading += f", batch {number // run.world_size}" * (run.batches_per_step > 1)
            heading += f", the first {len(shown)} rows" * bool(len(shown) < valid.sum())
            chosen[heading] = run.fates_of(shown, np.full(len(shown), bucket))
            room -= len(shown)
    return chosen


def sheets(run: DryRun, chosen: dict[Name, Fates], reader: Reader) -> dict[Name, list[Tile]]:
    finders = list(map(BoxFinder, run.parts))

    def makers(fates: Fates) -> Iterator[_TileMaker]:
        owners, samples = (numbers.tolist() for numbers in run.owners(fates.visit))
        for number, row in enumerate(run.rows(fates.visit)):
            part, finder = run.parts[owners[number]], finders[owners[number]]
            fate = fates.at(slice(number, number + 1))
            yield _TileMaker(part, finder, reader, samples[number], row, fate, run.loss)

    with ThreadPool(default_threads(1), "thumbnails") as pool:
        return {name: list(pool.map(_TileMaker.tile, makers(own))) for name, own in chosen.items()}


def _has_pictures(run: DryRun) -> bool:
    return all(part.picture for part in run.parts)


@dataclass
class _TileMaker:
    """The work on one visit. Whatever is damaged in its sample is said on its tile."""

    _part: InspectedSource
    _finder: BoxFinder
    _reader: Reader
    _sample: int
    _row: Row
    _fate: Fates
    _loss: Loss | None

    def __post_init__(self) -> None:
        self._stored = self._part.stored(np.array([self._sample]))

    def tile(self) -> Tile:
        tile = self._outline()
        try:
            if NAME in dict(filter(None, self._row.members.values())):
                tile = tile._replace(name=self._read(NAME).decode(errors="replace")[:MAX_CAPTION])
            tile = tile._replace(caption=next(self._captions(), "")[:MAX_CAPTION])
            if video := main_video(self._part.recipe.fields):
                return self._with_boxes(tile._replace(strip=self._strip(video, tile.geometry)))
            return self._with_boxes(tile._replace(jpeg=self._thumbnail(tile.geometry)))
        except ValueError as error:
            return tile._replace(fault=str(error))

    def _outline(self) -> Tile:
        """All that the index tells."""
        part, fate = self._part, self._fate
        geometry = part.geometry(self._sample, fate.bucket.item(), self._row.seed)
        views = list(self._views(geometry))
        if len(views) == 1 and not part.crops_picture:  # the only crop is drawn as a stream's is
            geometry = views.pop()[1]
        planned = part.crops_picture and self._loss == "crop"
        lost = fate.loss.item() if planned else cut_off(geometry)
        enlarged = part.crops_picture and fate.enlarged.item()
        source = self._row.source or ""
        return Tile(self._row.key, geometry, lost, enlarged, fate.moved.item(), source, views=views)

    def _views(self, main: Geometry) -> Iterator[tuple[str, Geometry]]:
        recipe, shown = self._part.recipe, self._first(self._part.picture)
        for name in recipe.fields:
            if (member := self._row.member(name)) and member[0] == shown:
                codec = recipe.codec(name, member[0])
                if isinstance(codec, Views):
                    own = codec.spec.geometries(main.original, self._row.seed)
                    yield from ((name, view) for view in own)

    def _captions(self) -> Iterator[str]:
        """Best first: a text, a string that a field picks out of a document, or a label."""
        recipe, members = self._part.recipe, self._row.members
        others = {NAME, *(e for field in self._finder.fields for e in field.choices)}
        extensions = [
            member[0] for member in members.values() if member and member[0] not in others
        ]
        extensions.sort(key=lambda extension: "." in extension)
        sources = [(e, codec_for(e)) for e in extensions if kind_of(e) == "text"]
        for name, field in recipe.fields.items():
            if isinstance(field, Field) and field.path and (member := self._row.member(name)):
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

    def _thumbnail(self, geometry: Geometry) -> bytes:
        extension, size = self._first(self._part.picture), geometry.original
        if extension is None:
            raise ValueError("it has no picture")
        small = shown_size(size, BOXES_SIDE if self._finder.fields else SIDE)
        whole = Geometry.whole(size, small, geometry.flipped)
        return as_jpeg(fit_picture(self._read(extension), Context(whole, geometry.flipped)))

    def _strip(self, name: str, geometry: Geometry) -> list[Frame]:
        part, member = self._part, self._row.member(name)
        assert member  # a sample that lacks it is left out
        frames = part.selection.grouping.bucket(self._fate.bucket.item()).frames
        codec = part.recipe.codec(name, member[0])
        return strip(codec, self._read(member[0]), geometry, frames, self._row.seed)

    def _with_boxes(self, tile: Tile) -> Tile:
        found: list[list[LabelledBox]] = []  # for each field that can be read
        faults = []
        for field in self._finder.fields:
            if (extension := self._first(field.choices)) is None:
                found.append([])
                continue
            try:
                data = self._read(extension)
                if self._finder.understands(extension, data):
                    found.append(list(self._finder.boxes(field, extension, data, tile.geometry)))
            except ValueError as error:
                faults.append(f".{extension}: {error}"[:MAX_CAPTION])
        boxes = [box for own in found for box in own]
        known = boxes or (found and not faults)
        return tile._replace(boxes=boxes if known else None, box_faults=faults)

    def _first(self, choices: Sequence[str]) -> str | None:
        """The first of some extensions that the sample has, whether the stream reads it or not."""
        manifest = self._part.manifest
        return manifest.members([e for e in choices if e in manifest.fields], self._stored)[0][0]

    def _read(self, extension: str) -> bytes:
        (extent,) = self._part.manifest.extents(extension, self._stored)
        assert extent
        return unzip_member(extension, self._reader.read(extent))
