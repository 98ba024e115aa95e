"""Each bucket's worst crops, as thumbnails. This is the only part of a report that reads shards."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from typing import NamedTuple

import numpy as np

from shardpipe.codecs.base import Context
from shardpipe.codecs.picture.fit import fit_picture
from shardpipe.codecs.picture.views import Views
from shardpipe.codecs.table import codec_for, kind_of
from shardpipe.fields import Field, main_video
from shardpipe.formats.limits import unzipped
from shardpipe.geometry import Geometry
from shardpipe.inspection.boxes import BoxFinder, LabelledBox
from shardpipe.inspection.canvas import shown_size
from shardpipe.inspection.dry_run import DryRun
from shardpipe.inspection.losses import cut_off
from shardpipe.inspection.strips import Frame, as_jpeg, strip
from shardpipe.machine import default_threads
from shardpipe.manifest.packed import NAME
from shardpipe.plan.draws import Ints, draws
from shardpipe.schedule.rows import Row
from shardpipe.storage.reader import Reader

MAX_SHEETS = 64  # of the fullest buckets; "stored" may give thousands
SIDE, BOXES_SIDE = 256, 384  # the page shows them smaller, so they are sharp on a dense screen
MAX_CAPTION = 400  # characters


class Tile(NamedTuple):
    key: str
    geometry: Geometry
    lost: float  # the share of its area that is cut off
    enlarged: bool
    moved: bool
    jpeg: bytes = b""
    strip: Sequence[Frame] = ()  # in its place, for a clip
    caption: str = ""
    name: str = ""  # that `pack` kept
    fault: str = ""
    views: Sequence[tuple[str, Geometry]] = ()  # the crops of `Picture` fields, with their names
    boxes: list[LabelledBox] | None = None  # None if there is no saying whether it has any
    box_faults: Sequence[str] = ()


def picks(run: DryRun, count: int) -> dict[int, Ints]:
    """Each bucket's samples that lose most, worst first. Equals come from all over the data."""
    sizes, fates = run.borders.sizes, run.fates
    chosen: dict[int, Ints] = {}
    fullest = np.argsort(-sizes, kind="stable")[: min(MAX_SHEETS, np.count_nonzero(sizes))]
    for bucket in fullest.tolist() if count and run.picture else ():
        samples = np.flatnonzero(fates.bucket == bucket)
        crops = fates.loss[samples]
        bar = np.partition(crops, -min(count, len(crops)))[-min(count, len(crops))]
        tied = samples[crops == bar]
        samples = np.append(samples[crops > bar], tied[:: max(1, len(tied) // (64 * count))])
        chosen[bucket] = samples[np.lexsort((draws(0, samples), -fates.loss[samples]))[:count]]
    return chosen


def sheets(
    run: DryRun, chosen: dict[int, Ints], tick: Callable[[], object]
) -> dict[int, list[Tile]]:
    if not chosen:
        return {}
    finder = BoxFinder(run)
    with closing(run.reader()) as reader, ThreadPoolExecutor(default_threads(1)) as pool:

        def tile(sample: int, row: Row) -> Tile:
            try:
                return _TileMaker(run, finder, reader, sample, row).tile()
            finally:
                tick()

        return {
            bucket: list(pool.map(tile, samples.tolist(), run.rows(samples)))
            for bucket, samples in chosen.items()
        }


class _TileMaker:
    """The work on one sample. Whatever is damaged in it is said on its tile."""

    def __init__(
        self, run: DryRun, finder: BoxFinder, reader: Reader, sample: int, row: Row
    ) -> None:
        self._run, self._finder, self._reader = run, finder, reader
        self._sample, self._row = sample, row
        self._stored = run.stored(np.array([sample]))

    def tile(self) -> Tile:
        tile = self._outline()
        try:
            if NAME in dict(filter(None, self._row.members.values())):
                tile = tile._replace(name=self._read(NAME).decode(errors="replace")[:MAX_CAPTION])
            tile = tile._replace(caption=next(self._captions(), "")[:MAX_CAPTION])
            if video := main_video(self._run.recipe.fields):
                return self._with_boxes(tile._replace(strip=self._strip(video, tile.geometry)))
            return self._with_boxes(tile._replace(jpeg=self._thumbnail(tile.geometry)))
        except ValueError as error:
            return tile._replace(fault=str(error))

    def _outline(self) -> Tile:
        """All that the index tells."""
        run, sample, fates = self._run, self._sample, self._run.fates
        geometry = run.geometry(sample, self._row)
        views = list(self._views(geometry))
        if len(views) == 1 and not run.crops_picture:  # the only crop is drawn as a stream's is
            geometry = views.pop()[1]
        planned = run.crops_picture and run.loss == "crop"
        lost = fates.loss[sample].item() if planned else cut_off(geometry)
        enlarged = run.crops_picture and fates.enlarged[sample].item()
        return Tile(
            self._row.key, geometry, lost, enlarged, fates.moved[sample].item(), views=views
        )

    def _views(self, main: Geometry) -> Iterator[tuple[str, Geometry]]:
        recipe, shown = self._run.recipe, self._first(self._run.picture)
        for name in recipe.fields:
            if (member := self._row.members[name]) and member[0] == shown:
                codec = recipe.codec(name, member[0])
                if isinstance(codec, Views):
                    own = codec.spec.geometries(main.original, self._row.seed)
                    yield from ((name, view) for view in own)

    def _captions(self) -> Iterator[str]:
        """Best first: a text, a string that a field picks out of a document, or a label."""
        recipe, members = self._run.recipe, self._row.members
        others = {NAME, *(e for field in self._finder.fields for e in field.choices)}
        extensions = [
            member[0] for member in members.values() if member and member[0] not in others
        ]
        extensions.sort(key=lambda extension: "." in extension)
        sources = [(e, codec_for(e)) for e in extensions if kind_of(e) == "text"]
        for name, field in recipe.fields.items():
            if isinstance(field, Field) and field.path and (member := members[name]):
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
        extension, size = self._first(self._run.picture), geometry.original
        if extension is None:
            raise ValueError("it has no picture")
        small = shown_size(size, BOXES_SIDE if self._finder.fields else SIDE)
        whole = Geometry.whole(size, small, geometry.flipped)
        return as_jpeg(fit_picture(self._read(extension), Context(whole, geometry.flipped)))

    def _strip(self, name: str, geometry: Geometry) -> list[Frame]:
        run, member = self._run, self._row.members[name]
        assert member  # a sample that lacks it is left out
        frames = run.selection.grouping.bucket(int(run.fates.bucket[self._sample])).frames
        codec = run.recipe.codec(name, member[0])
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
        manifest = self._run.manifest
        return manifest.members([e for e in choices if e in manifest.fields], self._stored)[0][0]

    def _read(self, extension: str) -> bytes:
        (extent,) = self._run.manifest.extents(extension, self._stored)
        assert extent
        return unzipped(extension, self._reader.read(extent))
