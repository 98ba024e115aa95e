"""Runs the user's transforms. What one does to a sample is kept or refused, never dropped."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch

from shardpipe.decode.samples import Failed, is_systemic
from shardpipe.decode.seeding import seed_generators
from shardpipe.errors import ShardpipeError, describe
from shardpipe.fields import GEOMETRY_KEYS
from shardpipe.plan.draws import derive
from shardpipe.schedule.job import Job
from shardpipe.schedule.rows import Row, Sample


def transform_sample(
    transform: Callable[[Sample], Sample], row: Row, sample: Sample
) -> Sample | Failed:
    sample |= {k: torch.from_numpy(np.array(sample[k])) for k in GEOMETRY_KEYS if k in sample}
    seed_generators(row.seed)
    try:
        result = call_transform(transform, sample)
    except Exception as error:
        cause = f"transform raised {error!r}"
        if is_systemic(error):
            raise ShardpipeError(describe(row.url, row.key, f"{cause}.")) from error
        if "'dict'" in str(error):
            cause += ". It gets the sample's dict, so wrap a function that takes a picture"
        failed = Failed(cause)
        failed.__cause__ = error
        return failed
    if not isinstance(result, Mapping):
        cause = (
            f"transform must return the sample's dict, not {type(result)}. To leave a sample out, "
            'return it with "valid": False.'
        )
        raise ShardpipeError(describe(row.url, row.key, cause))
    result = dict(result)
    if "valid" in result:
        result["valid"] = _flag(result["valid"], row)
    return result


def transform_batch(transform: Callable[[Sample], Any] | None, job: Job, batch: Sample) -> Any:
    if transform is None:
        return batch
    url, key = job.rows.urls[0], job.rows.keys[0]
    seed_generators(derive("batch", job.seed))
    try:
        return call_transform(transform, batch)
    except Exception as error:
        cause = f"batch_transform raised {error!r} on the batch that starts here."
        raise ShardpipeError(describe(url, key, cause)) from error


def call_transform(transform: Callable[[Sample], Any], values: Sample) -> Any:
    # torchvision's transforms are modules, and take a dict's first tensor for the picture.
    if isinstance(transform, torch.nn.Module) and (name := _main_picture(values)):
        values = {name: values[name], **values}
    return transform(values)


def _main_picture(values: Sample) -> str | None:
    """The one named "image", or else the first with three channels, or else the first clip."""
    if "image" in values:
        return "image"
    shapes = {
        name: value.shape
        for name, value in values.items()
        if isinstance(value, torch.Tensor) and value.ndim >= 3 and name != "affine"
    }
    return min(shapes, key=lambda name: shapes[name][-3] != 3, default=None)


def _flag(value: object, row: Row) -> bool:
    if isinstance(value, np.generic | np.ndarray | torch.Tensor) and value.ndim == 0:
        value = value.item()
    if not (isinstance(value, int | float) and value in (0, 1)):
        cause = (
            f'transform set "valid" to {value!r:.60}. That is the row\'s flag, True or False. Give '
            "any other value another name."
        )
        raise ShardpipeError(describe(row.url, row.key, cause))
    return bool(value)
