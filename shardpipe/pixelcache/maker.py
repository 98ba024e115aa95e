"""Makes batches from the pixel cache, which keeps each image decoded, but not cropped or flipped.

A sample that had to be fetched has one more entry, with its small members. Without that, each
caption would take a request of its own once the images around it are no longer read.
"""

import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache, partial
from itertools import chain, compress
from typing import Any, NamedTuple, cast

import numpy as np
import torch

from shardpipe.codecs.picture.codec import MultiCropCodec
from shardpipe.codecs.picture.fit import is_scaled_whole
from shardpipe.codecs.picture.header import picture_header
from shardpipe.codecs.picture.pixels import Decoded, Pixels
from shardpipe.decode.draft import BatchResult, Draft
from shardpipe.decode.images import ImageJob
from shardpipe.decode.mosaic import Unplaced, UnplacedPictureCodec
from shardpipe.decode.recipe import Recipe
from shardpipe.decode.samples import Failed
from shardpipe.errors import ShardpipeError
from shardpipe.job import ColumnRole, ColumnSpec, Job, Member, Row, Sample
from shardpipe.pixelcache.entries import Entries, Entry
from shardpipe.pixelcache.keys import CachedPicture, Keys, small_members
from shardpipe.pixelcache.visits import CachedDecoding, find_entry
from shardpipe.readahead.spool import SPOOLED
from shardpipe.runtime.maker import BatchMaker, Bytes, Fitted, Outs
from shardpipe.storage.compression import unzip_member
from shardpipe.storage.reader import Reader
from shardpipe.storage.shard import Extent, Shard

HITS, MISSES = "cache_hits", "cache_misses"  # as `Loader.stats` names them
IN_CACHE = Shard("(the pixel cache)", 0)  # of a member that was not fetched, since it has an entry


class EntryLost(BatchResult):
    """In place of a batch: a member was not fetched, and its entry is missing or damaged."""


@dataclass
class _CachedImage:
    """One decoding of a row's member, and the columns that are made of it."""

    columns: dict[ColumnSpec, CachedPicture]
    outs: Outs
    visit: CachedDecoding | None = None
    entry: Entry | None = None
    fits: list[Callable[[Pixels], None]] = field(default_factory=list)  # one for each view
    values: dict[ColumnSpec, Any] = field(default_factory=dict)  # what those fill
    is_hit: bool = False
    is_filled: bool = False

    @property
    def picture(self) -> CachedPicture:
        return next(iter(self.columns.values()))

    def plan(self, visit: CachedDecoding) -> None:
        self.visit, self.fits = visit, []
        for column, (_, _, codec, _, _) in self.columns.items():
            if isinstance(codec, UnplacedPictureCodec):
                self.values[column] = value = Unplaced(codec)
                self.fits.append(partial(_keep_unplaced, value, visit))
                continue
            geometries, out = visit.geometries_of(codec), self.outs.get(column.name)
            if out is None:
                out = np.empty(codec.buffer_shape(geometries[0].target) or (), np.uint8)
            self.fits += map(visit.plan_fit, geometries, out if out.ndim == 4 else [out])
            self.values[column] = torch.from_numpy(codec.view(out))


class LoadedRow(NamedTuple):
    """A row, and how many of its images the cache had."""

    sample: Sample | Failed | None  # None if an entry is lost
    hits: int = 0
    misses: int = 0


class CachingMaker(BatchMaker):
    """A maker that takes images from the cache, and puts there those that it has to decode."""

    def __init__(
        self, entries: Entries, keys: Keys, recipe: Recipe, reader: Reader, threads: int
    ) -> None:
        super().__init__(recipe, reader, threads)
        self._entries, self._keys = entries, keys

    def _images_of(self, job: Job) -> ImageJob | None:
        """Rows from a store go one by one, since their small members have entries too."""
        images = super()._images_of(job) if job.target else None
        is_local = images and {IN_CACHE, SPOOLED}.isdisjoint(job.rows.extents().shards)
        return images if is_local else None

    def _fit(self, images: ImageJob, share: slice, out: Bytes) -> Fitted:
        job, name = images.whole, images.column.name
        cached = [
            self._find(self._keys.pictures(row, job.target), {name: memory})[0]
            for row, memory in zip(job.rows[share], out, strict=True)
        ]
        self._fill_all(cached)
        geometries: list[Any] = [image.picture.context.geometry for image in cached]
        for n in (n for n, image in enumerate(cached) if not image.is_filled):
            row = slice(share.start + n, share.start + n + 1)
            images.decode(self._recipe, self._reader, row, [geometries[n]], out[n : n + 1])
        valid = compress(cached, job.valid[share])
        return geometries, Counter(HITS if image.is_hit else MISSES for image in valid)

    def _load_rows(self, job: Job, rows: Sequence[tuple[Row, Outs]]) -> list[LoadedRow]:
        """What the cache cannot serve is loaded in the usual way.

        Each step is taken for all rows in turn, for the reason that `Codec.begin` gives.
        """
        pictures = [self._keys.pictures(row, job.target) for row, _ in rows]
        images = [self._find(own, outs) for own, (_, outs) in zip(pictures, rows, strict=True)]
        self._fill_all(list(chain.from_iterable(images)))

        rests = []
        for (row, outs), cached, own in zip(rows, pictures, images, strict=True):
            members = row.members | {c: None for i in own if i.is_filled for c in i.columns}
            self._supply_small(row, small_members(row, cached), members)
            if any(member and _shard_of(member) == IN_CACHE for member in members.values()):
                return [LoadedRow(None)]
            rests.append((row._replace(members=members), outs))
        return list(map(_join, (row for row, _ in rows), super()._load_rows(job, rests), images))

    def _assemble(self, job: Job, loaded: list[LoadedRow], draft: Draft) -> BatchResult:
        samples = [row.sample for row in loaded if row.sample is not None]
        if len(samples) < len(loaded):
            return EntryLost(None)
        valid = list(compress(loaded, job.valid))
        counts = {HITS: sum(row.hits for row in valid), MISSES: sum(row.misses for row in valid)}
        return super()._assemble(job, samples, draft)._replace(counts=counts)

    def _admit(self, pictures: list[CachedPicture]) -> set[bytes]:
        """Those whose entry's size is known before they are read."""
        sizes = {
            name: 3 * math.prod(geometry.scaled)
            for name, _, codec, context, _ in pictures
            if (geometry := context.geometry) and not isinstance(codec, MultiCropCodec)
            if is_scaled_whole(geometry)
        }
        return self._entries.admit(sizes)

    def _find(self, pictures: Mapping[ColumnSpec, CachedPicture], outs: Outs) -> list[_CachedImage]:
        """A row's images, planned as far as their entries tell."""
        images: list[_CachedImage] = []
        for column, picture in pictures.items():
            for image in images:
                if image.picture.shares_decoding(picture):
                    image.columns[column] = picture
                    break
            else:
                images.append(_CachedImage({column: picture}, outs))
        for image in images:
            visit, image.entry = find_entry(self._entries, image.picture)
            if visit and image.entry:
                image.plan(visit)
        return images

    def _fill_all(self, images: list[_CachedImage]) -> None:
        # One turn at the ledger for all: one for each would cost as much as the writing.
        admitted = cache(partial(self._admit, [image.picture for image in images]))
        for image in images:
            self._fill(image, admitted)

    def _fill(self, image: _CachedImage, admitted: Callable[[], set[bytes]]) -> None:
        """From its entry, which is made if need be, and if there is room."""
        pixels = image.visit.read(image.entry) if image.visit and image.entry else None
        image.is_hit = pixels is not None
        if pixels is None and _shard_of(image.picture.member) != IN_CACHE:
            pixels = self._make_entry(image, image.picture.name in admitted())
        if pixels is not None:
            image.is_filled = True
            for fit in image.fits:
                fit(pixels)

    def _make_entry(self, image: _CachedImage, is_admitted: bool) -> Pixels | None:
        name, member, _, context, _ = image.picture
        try:
            data = unzip_member(member[0], _read(member, self._reader))
            visit = CachedDecoding.plan(image.picture, picture_header(data))
            name = visit.name
            is_admitted = is_admitted or bool(self._entries.admit({name: math.prod(visit.shape)}))
            if not is_admitted:  # the usual way decodes no more than this visit needs
                return None
            pixels = visit.decode(data, context)
        except ShardpipeError:
            raise
        except Exception:  # the usual way reports it, or gets past it
            if is_admitted:
                self._entries.leave_empty(name)
            return None
        self._entries.write(name, pixels.reshape(-1).data, visit.label)
        image.plan(visit)
        return pixels

    def _supply_small(
        self, row: Row, small: Mapping[ColumnSpec, Extent], members: dict[ColumnSpec, Any]
    ) -> None:
        """Put small members that were not fetched in `members`, or store those that were."""
        shards = {extent.shard for extent in small.values()}
        if IN_CACHE in shards:
            if (entry := self._entries.get(self._keys.name_of_small(row, small))) is not None:
                for column, extent in small.items():
                    data, entry = entry[: extent.size], entry[extent.size :]
                    members[column] = members[column][0], data
        elif shards == {SPOOLED}:
            with suppress(ValueError):  # damage, which is reported where the member is decoded
                contents = b"".join(map(self._reader.read, small.values()))
                self._entries.put(self._keys.name_of_small(row, small), contents)


def _keep_unplaced(value: Unplaced, visit: CachedDecoding, pixels: Pixels) -> None:
    value.content = visit.header, Decoded(pixels, visit.shrink)


def _join(row: Row, rest: Sample | Failed, images: list[_CachedImage]) -> LoadedRow:
    """A row, from its images and what was loaded in the usual way."""
    values: dict[ColumnSpec, Any] = {}
    hits = misses = 0
    for image in images:
        if image.is_filled:
            values |= image.values
        if image.is_hit:
            hits += len(image.columns)
        else:
            misses += len(image.columns)
    if not isinstance(rest, Failed):
        _put_in(rest, row, values)
    return LoadedRow(rest, hits, misses)


def _put_in(sample: Sample, row: Row, values: Mapping[ColumnSpec, Any]) -> None:
    """An image of a field with a star goes to its place among the others of its list."""
    listed: dict[str, int] = {}
    for column, member in row.members.items():
        if member and column.role is ColumnRole.MATCH:
            place = listed[column.name] = listed.get(column.name, -1) + 1
            if column in values:
                sample[column.name].insert(place, values[column])
        elif column in values:
            sample[column.name] = values[column]


def _shard_of(member: Member) -> Shard | None:
    return member[1].shard if isinstance(member[1], Extent) else None


def _read(member: Member, reader: Reader) -> bytes:
    return reader.read(member[1]) if isinstance(member[1], Extent) else cast(bytes, member[1])
