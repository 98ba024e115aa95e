"""One row read, decoded and fitted. Any number of threads may do this at once."""

from collections.abc import Mapping
from typing import Any

import torch

from shardpipe.codecs.mask import fit_mask
from shardpipe.codecs.picture.fit import copied, fit_picture
from shardpipe.codecs.picture.pixels import Pixels
from shardpipe.decode.values import as_tensor, decode_value
from shardpipe.errors import ShardpipeError
from shardpipe.formats.names import kind_of
from shardpipe.formats.probe import unzipped
from shardpipe.geometry import Geometry, from_the_start, geometry_of
from shardpipe.schedule.fields import FIT_RECORD, GEOMETRY_KEYS
from shardpipe.schedule.job import Recipe, Row, Sample, Size
from shardpipe.storage.reader import Reader
from shardpipe.storage.shard import Extent


class Failed(Exception):
    """One sample cannot be made. The others may be sound."""


def load_sample(
    row: Row, target: Size | None, places: Mapping[str, Pixels], recipe: Recipe, reader: Reader
) -> Sample | Failed:
    """`places` are where the pictures belong in their batch, if that is known."""
    sample: Sample = {"__key__": row.key, "__url__": row.url}
    if row.source is not None:
        sample["source"] = row.source
    geometry = None
    if row.size:
        geometry = geometry_of(row.size, target or row.size, recipe.crop, row.seed, recipe.flip)
        sample |= _described(geometry, recipe.flip)
    fitting = geometry if target else None  # with no buckets, each picture keeps its own size
    mirror = bool(geometry and geometry.flipped and not fitting)

    for name, member in row.members.items():
        record = name == FIT_RECORD and recipe.decode and geometry
        if member is None:
            if not record:
                sample[name] = None
            continue
        extension, source = member
        data = source if isinstance(source, bytes) else _read(extension, source, reader)
        if isinstance(data, Failed):
            return data
        try:
            value = _decode(name, extension, data, fitting, mirror, places.get(name), recipe)
            if record and geometry:
                sample |= _described(from_the_start(geometry, value), recipe.flip)
            else:
                sample[name] = value
        except (ShardpipeError, MemoryError):  # not this sample's fault
            raise
        except Exception as error:
            return Failed(f".{extension}: {str(error) or type(error).__name__}")
    return sample


def _read(extension: str, extent: Extent, reader: Reader) -> bytes | Failed:
    try:
        return reader.read(extent)
    except ValueError as error:
        reader.check_shard(extent)
        return Failed(f".{extension}: {error}")


def _decode(
    name: str,
    extension: str,
    data: bytes,
    fitting: Geometry | None,
    mirror: bool,
    place: Pixels | None,
    recipe: Recipe,
) -> Any:
    if not recipe.decode:
        return data
    data, kind = unzipped(extension, data), kind_of(extension)
    if name in recipe.masks:
        values = fit_mask(kind, data, fitting)
        return as_tensor(values[..., ::-1] if mirror else values)
    if kind != "picture":
        return decode_value(kind, data)
    pixels = fit_picture(data, fitting, recipe.decode.background, None if mirror else place)
    if mirror:
        pixels = copied(pixels[:, ::-1], place)
    return torch.from_numpy(pixels.transpose(2, 0, 1))


def _described(geometry: Geometry, flip: bool) -> Sample:
    sizes = geometry.original, geometry.target, geometry.top_left
    flipped = {"flipped": geometry.flipped} if flip else {}
    return dict(zip(GEOMETRY_KEYS, sizes, strict=True)) | flipped
