"""One row read, decoded and fitted. Any number of threads may do this at once."""

import errno
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from shardpipe.codecs.base import Context
from shardpipe.codecs.table import import_decoders
from shardpipe.codecs.tensors import as_tensor
from shardpipe.decode.recipe import Recipe
from shardpipe.errors import ShardpipeError, describe
from shardpipe.formats.limits import unzipped
from shardpipe.geometry import Size, before_packing
from shardpipe.schedule.fields import FIT_RECORD
from shardpipe.schedule.rows import Row, Sample
from shardpipe.storage.reader import Reader
from shardpipe.storage.shard import Extent

import_decoders()


class Failed(Exception):
    """One sample cannot be made. The others may be sound."""


def is_systemic(error: Exception) -> bool:
    """Whether a disk or the process is at fault, so that skipping a sample would hide that."""
    if isinstance(error, OSError):
        codes = errno.EIO, errno.ESTALE, errno.ENOSPC, errno.EDQUOT, errno.EMFILE, errno.ENOMEM
        return error.errno in codes
    # On the CPU, torch raises a plain RuntimeError.
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or "CPUAllocator" in str(error)


def load_sample(
    row: Row,
    target: Size | None,
    outs: Mapping[str, NDArray[np.uint8]],
    recipe: Recipe,
    reader: Reader,
) -> Sample | Failed:
    """`outs` is the row's memory in the batch, for each field that is decoded straight into it."""
    sample: Sample = {"__key__": row.key, "__url__": row.url}
    if row.source is not None:
        sample["source"] = row.source
    geometry, flipped = None, False
    if row.size:
        flipped = recipe.flip and row.seed >> 63 == 1
        geometry = recipe.crop(row.size, target or row.size, row.seed, flipped)
        sample["original_size"], sample["target_size"] = geometry.original, geometry.target
        sample["crop_top_left"] = geometry.corner
        if recipe.flip:
            sample["flipped"] = flipped
    fitting = geometry if target else None  # with no target, each picture keeps its own size

    for name, member in row.members.items():
        is_record = name == FIT_RECORD and recipe.decode and geometry
        if member is None:
            if not is_record:
                sample[name] = None
            continue
        extension, content = member
        value: Any = content if isinstance(content, bytes) else _read(extension, content, reader)
        if isinstance(value, Failed):
            return value
        try:
            if recipe.decode:
                context = Context(fitting, flipped, recipe.decode.background, outs.get(name))
                value = _decode(name, extension, value, context, recipe)
            if is_record and geometry:
                sample["original_size"], sample["crop_top_left"] = before_packing(geometry, value)
            else:
                sample[name] = value
        except ShardpipeError:  # not this sample's fault
            raise
        except Exception as error:
            cause = f".{extension}: {str(error) or type(error).__name__}"
            if is_systemic(error):
                raise ShardpipeError(describe(row.url, row.key, cause)) from error
            return Failed(cause)
    return sample


def _read(extension: str, extent: Extent, reader: Reader) -> bytes | Failed:
    try:
        return reader.read(extent)
    except ValueError as error:
        reader.check_shard(extent)
        return Failed(f".{extension}: {error}")


def _decode(name: str, extension: str, data: bytes, context: Context, recipe: Recipe) -> Any:
    codec = recipe.codec(name, extension)
    value = codec.decode(unzipped(extension, data), context)
    if not isinstance(value, np.ndarray):
        return value
    # A spatial value keeps its strides, since it may be a view of its row of the batch.
    return torch.from_numpy(value) if codec.spatial else as_tensor(value)
