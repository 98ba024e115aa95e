"""Each bucket's worst crops, as thumbnails. This is the only part of a report that reads shards."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from typing import NamedTuple

import numpy as np
import simplejpeg

from shardpipe.codecs.base import Context
from shardpipe.codecs.picture.fit import fit_picture
from shardpipe.codecs.table import codec_for, kind_of
from shardpipe.crops import center_crop
from shardpipe.formats.limits import unzipped
from shardpipe.geometry import Geometry, Size
from shardpipe.inspection.dry_run import DryRun
from shardpipe.machine import default_threads
from shardpipe.manifest.packed import NAME
from shardpipe.plan.draws import Ints, draws
from shardpipe.schedule.rows import Row
from shardpipe.storage.reader import Reader

MAX_SHEETS = 64  # of the fullest buckets; "stored" may give thousands
SIDE = 256  # of a thumbnail, which the page shows smaller so that it is sharp on a dense screen
MAX_CAPTION = 400  # characters


class Tile(NamedTuple):
    key: str
    geometry: Geometry
    crop: float
    enlarged: bool
    moved: bool
    jpeg: bytes = b""
    caption: str = ""
    name: str = ""  # that `pack` kept
    fault: str = ""


def picks(run: DryRun, count: int) -> dict[int, Ints]:
    """Each bucket's samples that lose most, worst first. Equals come from all over the data."""
    sizes, fates = run.borders.sizes, run.fates
    chosen: dict[int, Ints] = {}
    fullest = np.argsort(-sizes, kind="stable")[: min(MAX_SHEETS, np.count_nonzero(sizes))]
    for bucket in fullest.tolist() if count and run.has_pictures else ():
        samples = np.flatnonzero(fates.bucket == bucket)
        crops = fates.crop[samples]
        bar = np.partition(crops, -min(count, len(crops)))[-min(count, len(crops))]
        tied = samples[crops == bar]
        samples = np.append(samples[crops > bar], tied[:: max(1, len(tied) // (64 * count))])
        chosen[bucket] = samples[np.lexsort((draws(0, samples), -fates.crop[samples]))[:count]]
    return chosen


def sheets(
    run: DryRun, chosen: dict[int, Ints], tick: Callable[[], object]
) -> dict[int, list[Tile]]:
    if not chosen:
        return {}
    fates, buckets = run.fates, run.population.buckets
    with closing(run.reader()) as reader, ThreadPoolExecutor(default_threads(1)) as pool:

        def tile(sample: int, row: Row) -> Tile:
            size = row.size or (1, 1)
            target = buckets.sizes[fates.bucket[sample]] if buckets else size
            fate = (
                fates.crop[sample].item(),
                fates.enlarged[sample].item(),
                fates.moved[sample].item(),
            )
            empty = Tile(row.key, center_crop(size, target), *fate)
            try:
                return _filled(empty, row, run.picture_name, reader)
            except ValueError as error:
                return empty._replace(fault=str(error))
            finally:
                tick()

        return {
            bucket: list(pool.map(tile, samples.tolist(), run.rows(samples)))
            for bucket, samples in chosen.items()
        }


def shown_size(size: Size, side: int) -> Size:
    height, width = (max(1, round(length * side / max(size))) for length in size)
    return height, width


def _filled(tile: Tile, row: Row, picture: str | None, reader: Reader) -> Tile:
    members = dict(member for member in row.members.values() if member)

    def read(extension: str) -> bytes:
        source = members[extension]
        return unzipped(extension, source if isinstance(source, bytes) else reader.read(source))

    if NAME in members:
        tile = tile._replace(name=read(NAME).decode(errors="replace")[:MAX_CAPTION])
    # The caption, or else the label.
    words = [e for e in members if kind_of(e) in ("text", "label") and e != NAME]
    words.sort(key=lambda e: (kind_of(e) != "text", "." in e))
    for best in words[:1]:
        try:
            caption = str(codec_for(best).decode(read(best), Context()))
        except ValueError as error:
            caption = f"(.{best}: {error})"
        tile = tile._replace(
            caption=f"{'class ' * (kind_of(best) == 'label')}{caption}"[:MAX_CAPTION]
        )

    member = row.members.get(picture or "")
    if member is None:
        return tile._replace(fault="its picture is not among the fields")
    size = tile.geometry.original
    small = shown_size(size, SIDE)
    pixels = fit_picture(read(member[0]), Context(Geometry.whole(size, small)))
    jpeg = simplejpeg.encode_jpeg(np.ascontiguousarray(pixels), 80, colorsubsampling="420")
    return tile._replace(jpeg=jpeg)
