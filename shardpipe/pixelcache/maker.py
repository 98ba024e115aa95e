"""Makes batches from the pixel cache, which keeps each image scaled, but not cropped or flipped.

A sample that had to be fetched has one more entry, with its small members. Without that, each
caption would take a request of its own once the images around it are no longer read.
"""

import math
import struct
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cache, partial
from itertools import compress
from typing import Any, NamedTuple

import numpy as np
import torch

from shardpipe.codecs.picture.codec import MultiCropCodec
from shardpipe.codecs.picture.fit import cut_scaled, decode_for, is_scaled_whole, scale_whole
from shardpipe.codecs.picture.header import picture_header
from shardpipe.codecs.picture.pixels import Pixels
from shardpipe.decode.draft import BatchResult, Draft
from shardpipe.decode.recipe import Recipe
from shardpipe.decode.samples import Failed
from shardpipe.errors import ShardpipeError
from shardpipe.geometry import Size
from shardpipe.job import ColumnSpec, Job, Member, Row, Sample
from shardpipe.pixelcache.entries import Entries
from shardpipe.pixelcache.keys import CachedPicture, Keys, small_members
from shardpipe.readahead.spool import SPOOLED
from shardpipe.runtime.maker import BatchMaker, Outs
from shardpipe.storage.compression import unzip_member
from shardpipe.storage.reader import Reader
from shardpipe.storage.shard import Extent, Shard

HITS, MISSES = "cache_hits", "cache_misses"  # as `Loader.stats` names them
IN_CACHE = Shard("(the pixel cache)", 0)  # of a member that was not fetched, since it has an entry

_SIZES = struct.Struct("<4I")  # before the pixels: the image's own size, and theirs


class EntryLost(BatchResult):
    """In place of a batch: a member was not fetched, and its entry is missing or damaged."""


class _LoadedRow(NamedTuple):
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

    def _load_rows(self, job: Job, rows: Sequence[tuple[Row, Outs]]) -> list[_LoadedRow]:
        """What the cache cannot serve is loaded in the usual way."""
        every = [self._keys.pictures(row, job.target) for row, _ in rows]
        # One turn at the ledger for all rows: one for each would cost as much as the writing.
        admitted = cache(partial(self._admit, [p for own in every for p in own.values()]))
        loaded = []
        for (row, outs), pictures in zip(rows, every, strict=True):
            members, values, hits = dict(row.members), {}, 0
            for column, picture in pictures.items():
                found = self._read_entry(picture)
                hits += bool(found)
                if not found and _shard_of(picture.member) != IN_CACHE:
                    found = self._make_entry(picture, picture.name in admitted())
                if found:
                    values[column.name] = _fit(picture, *found, outs.get(column.name))
                    members[column] = None
            self._supply_small(row, small_members(row, pictures), members)
            if any(member and _shard_of(member) == IN_CACHE for member in members.values()):
                loaded.append(_LoadedRow(None))
                continue
            rest = self._load_row(job, row._replace(members=members), outs)
            sample = rest if isinstance(rest, Failed) else rest | values
            loaded.append(_LoadedRow(sample, hits, len(pictures) - hits))
        return loaded

    def _assemble(self, job: Job, loaded: list[_LoadedRow], draft: Draft) -> BatchResult:
        samples = [row.sample for row in loaded if row.sample is not None]
        if len(samples) < len(loaded):
            return EntryLost(None)
        valid = list(compress(loaded, job.valid))
        counts = {HITS: sum(row.hits for row in valid), MISSES: sum(row.misses for row in valid)}
        return super()._assemble(job, samples, draft)._replace(counts=counts)

    def _admit(self, pictures: list[CachedPicture]) -> set[bytes]:
        """Those whose scaled size is known before they are read."""
        sizes = {
            name: _SIZES.size + 3 * math.prod(context.geometry.scaled)
            for name, _, codec, context in pictures
            if context.geometry and not isinstance(codec, MultiCropCodec)
        }
        return self._entries.admit(sizes)

    def _read_entry(self, picture: CachedPicture) -> tuple[Size, Pixels] | None:
        """An image's own size, and its scaled pixels."""
        if not (entry := self._entries.get(picture.name)):
            return None
        height, width, rows, columns = _SIZES.unpack_from(entry)
        pixels = np.frombuffer(entry, np.uint8, offset=_SIZES.size)
        return (height, width), pixels.reshape(rows, columns, 3)

    def _make_entry(self, picture: CachedPicture, admitted: bool) -> tuple[Size, Pixels] | None:
        """The same, decoded and then stored. None leaves the image to the usual way."""
        if not (made := _decode_and_scale(picture, self._reader)):
            if admitted:  # an empty entry, or it would be counted again in every epoch
                self._entries.write(picture.name, [])
            return None
        size, pixels = made
        store = self._entries.write if admitted else self._entries.put
        store(picture.name, [_SIZES.pack(*size, *pixels.shape[:2]), pixels.reshape(-1).data])
        return made

    def _supply_small(
        self, row: Row, small: Mapping[ColumnSpec, Extent], members: dict[ColumnSpec, Any]
    ) -> None:
        """Put small members that were not fetched in `members`, or store those that were."""
        shards = {extent.shard for extent in small.values()}
        if IN_CACHE in shards:
            if (entry := self._entries.get(self._keys.name_of_small(row, small))) is not None:
                for column, extent in small.items():
                    data, entry = bytes(entry[: extent.size]), entry[extent.size :]
                    members[column] = members[column][0], data
        elif shards == {SPOOLED}:
            with suppress(ValueError):  # damage, which is reported where the member is decoded
                contents = b"".join(map(self._reader.read, small.values()))
                self._entries.put(self._keys.name_of_small(row, small), [contents])


def _decode_and_scale(picture: CachedPicture, reader: Reader) -> tuple[Size, Pixels] | None:
    _, member, codec, context = picture
    try:
        data = unzip_member(member[0], _read(member, reader))
        header = picture_header(data)
        geometry = codec.geometries(header.upright, context)[0]
        if not is_scaled_whole(geometry) and geometry.scaled != header.upright:
            return None
        decoded = decode_for(data, header, codec.decoded_for(header.upright, context), context)
        return header.upright, scale_whole(decoded, header, geometry.scaled)
    except ShardpipeError:
        raise
    except Exception:  # it fails again in the usual way, which reports it
        return None


def _fit(picture: CachedPicture, size: Size, pixels: Pixels, out: Pixels | None) -> torch.Tensor:
    codec, geometries = picture.codec, picture.codec.geometries(size, picture.context)
    if out is None:
        out = np.empty(codec.buffer_shape(geometries[0].target) or (), np.uint8)
    for geometry, view in zip(geometries, out if out.ndim == 4 else [out], strict=True):
        cut_scaled(pixels, geometry, view)
    return torch.from_numpy(codec.view(out))


def _shard_of(member: Member) -> Shard | None:
    return None if isinstance(member[1], bytes) else member[1].shard


def _read(member: Member, reader: Reader) -> bytes:
    return member[1] if isinstance(member[1], bytes) else reader.read(member[1])
