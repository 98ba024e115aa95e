"""Runs the user's transforms. What one does to a sample is kept or refused, never dropped."""

import os
import random
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from shardpipe.decode.collate import convert_affine
from shardpipe.decode.recipe import Recipe
from shardpipe.decode.samples import Failed, is_systemic
from shardpipe.decode.v2 import TargetMismatch, call_v2, is_v2
from shardpipe.errors import ShardpipeError, describe
from shardpipe.fields import GEOMETRY_KEYS, ParsedFields
from shardpipe.job import RAW_KEY, Job, Row, Sample
from shardpipe.plan.draws import derive
from shardpipe.stopwatch import Stage, timed

_generators_lock = threading.RLock()  # loaders on several threads share the generators


def transform_sample(recipe: Recipe, row: Row, sample: Sample) -> Sample | Failed:
    if recipe.transform is None:
        return sample
    sample |= {k: torch.from_numpy(np.array(sample[k])) for k in GEOMETRY_KEYS if k in sample}
    if "affine" in sample:
        sample["affine"] = convert_affine(sample["affine"])
    hidden = {RAW_KEY: sample.pop(RAW_KEY)} if RAW_KEY in sample else {}
    _seed_generators(row.seed)
    try:
        result = call_transform(recipe.transform, sample, recipe)
    except TargetMismatch as error:  # which every sample would meet, sooner or later
        raise ShardpipeError(describe(row.url, row.key, str(error))) from None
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
    result = {**result, **hidden}
    if "valid" in result:
        result["valid"] = _read_valid_flag(result["valid"], row)
    return result


def transform_batch(
    transform: Callable[[Sample], Any] | None, job: Job, batch: Sample, recipe: Recipe
) -> Any:
    if transform is None:
        return batch
    url, key = job.rows.urls[0], job.rows.keys[0]
    _seed_generators(derive("batch", job.seed))
    try:
        return call_transform(transform, batch, recipe)
    except Exception as error:
        cause = f"batch_transform raised {error!r} on the batch that starts here."
        raise ShardpipeError(describe(url, key, cause)) from error


@timed(Stage.TRANSFORMS)
def call_transform(
    transform: Callable[[Sample], Any], values: Sample, recipe: Recipe | None = None
) -> Any:
    """`values` are a sample or a batch, and the recipe says which of them follow the picture."""
    if not isinstance(transform, torch.nn.Module):
        return transform(values)
    following = recipe.following(values) if recipe else {}
    if not (main := _main_picture(values, following)):
        return transform(values)
    values = {main: values[main], **values}  # torchvision takes the first tensor for the picture
    if not is_v2(transform):
        return transform(values)
    field = recipe.fields.get(main) if recipe else None
    return call_v2(transform, values, main, {} if field and field.own_size else following, field)


@contextmanager
def borrowed_generators() -> Iterator[None]:
    with _generators_lock:
        python, numpy, cpu = random.getstate(), np.random.get_state(), torch.get_rng_state()
        try:
            yield
        finally:
            random.setstate(python)
            np.random.set_state(numpy)
            torch.set_rng_state(cpu)


@timed(Stage.TRANSFORMS)
def _seed_generators(seed: int) -> None:
    """All three are Mersenne Twisters, so each gets other words: the same would draw the same."""
    random.seed(seed)
    np.random.seed([seed & 0xFFFFFFFF, seed >> 32, 1])
    torch.default_generator.manual_seed(seed)  # torch.manual_seed would reseed the GPUs too


def _unlock() -> None:
    """In a forked child, where the thread that held the lock does not exist."""
    global _generators_lock
    _generators_lock = threading.RLock()


os.register_at_fork(after_in_child=_unlock)


def _main_picture(values: Sample, following: ParsedFields) -> str | None:
    """The one named "image", or else the first picture or clip, or else the likeliest tensor."""
    if "image" in values:
        return "image"
    shapes = {
        name: value.shape
        for name, value in values.items()
        if isinstance(value, torch.Tensor) and value.ndim >= 3 and name != "affine"
    }

    def precedence(name: str) -> tuple[bool, bool, bool]:
        is_picture = name in following and not following[name].is_annotation
        return not is_picture, name != "video", shapes[name][-3] != 3

    return min(shapes, key=precedence, default=None)


def _read_valid_flag(value: object, row: Row) -> bool:
    if isinstance(value, np.generic | np.ndarray | torch.Tensor) and value.ndim == 0:
        value = value.item()
    if not (isinstance(value, int | float) and value in (0, 1)):
        cause = (
            f'transform set "valid" to {value!r:.60}. That is the row\'s flag, True or False. Give '
            "any other value another name."
        )
        raise ShardpipeError(describe(row.url, row.key, cause))
    return bool(value)
