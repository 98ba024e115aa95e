"""Rows made from the pixel cache, which keeps each picture scaled, but not yet cropped or flipped.

A sample that had to be fetched has one more entry, with its small members. Without that, each
caption would take a request of its own once the pictures around it are no longer read.
"""

import math
import struct
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np
import torch

from shardpipe.codecs.picture.fit import cut_scaled, decode_for, is_scaled_whole, scale_whole
from shardpipe.codecs.picture.header import picture_header
from shardpipe.codecs.picture.multi_crop import Views
from shardpipe.codecs.picture.pixels import Pixels
from shardpipe.decode.samples import Failed
from shardpipe.errors import ShardpipeError
from shardpipe.geometry import Size
from shardpipe.job import Member, Row, Sample
from shardpipe.pixelcache.entries import Entries
from shardpipe.pixelcache.keys import CachedPicture, Keys, small_members
from shardpipe.storage.compression import unzipped
from shardpipe.storage.reader import Reader
from shardpipe.storage.shard import Extent, Shard
from shardpipe.storage.spool import SPOOLED

IN_CACHE = Shard("(the pixel cache)", 0)  # of a member that was not fetched, since it has an entry

_SIZES = struct.Struct("<4I")  # before the pixels: the picture's own size, and theirs

Outs = Mapping[str, Pixels]  # by column


class Gone:
    """In place of a sample or a batch: an entry that was counted on is missing or damaged."""


class Loaded(NamedTuple):
    """A row, and how many of its pictures the cache had."""

    sample: Sample | Failed | Gone
    hits: int = 0
    misses: int = 0


class PixelCache:
    """The cached pictures of one recipe. Any number of threads may use it at once."""

    def __init__(self, entries: Entries, keys: Keys) -> None:
        self.entries, self.keys = entries, keys

    def load(
        self,
        rows: Sequence[tuple[Row, Outs]],
        target: Size | None,
        reader: Reader,
        load_rest: Callable[[Row, Outs], Sample | Failed],
    ) -> Iterator[Loaded]:
        """Rows, each with its memory in the batch. `load_rest` gets what the cache cannot serve."""
        every = [self.keys.pictures(row, target) for row, _ in rows]
        # One turn at the ledger for all rows: one for each would cost as much as the writing.
        admitted = cache(partial(self._admit, [p for own in every for p in own.values()]))
        for (row, outs), pictures in zip(rows, every, strict=True):
            members, values, hits = dict(row.members), {}, 0
            for column, picture in pictures.items():
                found = self._stored(picture)
                hits += bool(found)
                if not found and _shard_of(picture.member) != IN_CACHE:
                    found = self._made(picture, reader, picture.name in admitted())
                if found:
                    values[column] = _fitted(picture, *found, outs.get(column))
                    members[column] = None
            self._supply_small(row, small_members(row, pictures), members, reader)
            if any(member and _shard_of(member) == IN_CACHE for member in members.values()):
                yield Loaded(Gone())
            elif isinstance(sample := load_rest(row._replace(members=members), outs), Failed):
                yield Loaded(sample, hits, len(pictures) - hits)
            else:
                yield Loaded(sample | values, hits, len(pictures) - hits)

    def _admit(self, pictures: list[CachedPicture]) -> set[bytes]:
        """Those whose scaled size is known before they are read."""
        sizes = {
            name: _SIZES.size + 3 * math.prod(context.geometry.scaled)
            for name, _, codec, context in pictures
            if context.geometry and not isinstance(codec, Views)
        }
        return self.entries.admit(sizes)

    def _stored(self, picture: CachedPicture) -> tuple[Size, Pixels] | None:
        """A picture's own size, and its scaled pixels."""
        if not (entry := self.entries.get(picture.name)):
            return None
        height, width, rows, columns = _SIZES.unpack_from(entry)
        pixels = np.frombuffer(entry, np.uint8, offset=_SIZES.size)
        return (height, width), pixels.reshape(rows, columns, 3)

    def _made(
        self, picture: CachedPicture, reader: Reader, admitted: bool
    ) -> tuple[Size, Pixels] | None:
        """The same, decoded and then stored. None leaves the picture to the usual way."""
        if not (made := _scaled(picture, reader)):
            if admitted:  # an empty entry, or it would be counted again in every epoch
                self.entries.write(picture.name, [])
            return None
        size, pixels = made
        store = self.entries.write if admitted else self.entries.put
        store(picture.name, [_SIZES.pack(*size, *pixels.shape[:2]), pixels.reshape(-1).data])
        return made

    def _supply_small(
        self, row: Row, small: Mapping[str, Extent], members: dict[str, Any], reader: Reader
    ) -> None:
        """Put small members that were not fetched in `members`, or store those that were."""
        shards = {extent.shard for extent in small.values()}
        if IN_CACHE in shards:
            if (entry := self.entries.get(self.keys.name_of_small(row, small))) is not None:
                for column, extent in small.items():
                    data, entry = bytes(entry[: extent.size]), entry[extent.size :]
                    members[column] = members[column][0], data
        elif shards == {SPOOLED}:
            with suppress(ValueError):  # damage, which is reported where the member is decoded
                contents = b"".join(map(reader.read, small.values()))
                self.entries.put(self.keys.name_of_small(row, small), [contents])


def _scaled(picture: CachedPicture, reader: Reader) -> tuple[Size, Pixels] | None:
    _, member, codec, context = picture
    try:
        data = unzipped(member[0], _read(member, reader))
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


def _fitted(picture: CachedPicture, size: Size, pixels: Pixels, out: Pixels | None) -> torch.Tensor:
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
