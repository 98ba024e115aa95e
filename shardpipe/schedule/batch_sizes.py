"""Reads the batch sizes that a stream was given, and says when they suit the data badly."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from shardpipe.codecs.base import Shape
from shardpipe.crops import Crop
from shardpipe.errors import ShardpipeError, whole_number
from shardpipe.plan.borders import Borders
from shardpipe.plan.buckets import Buckets
from shardpipe.plan.population import Population
from shardpipe.plan.position import StepSize
from shardpipe.plan.train import TrainPlan
from shardpipe.selection.grouping import ByName, Grouping
from shardpipe.selection.samples import BaseSelection

MAX_BADLY_CROPPED = 0.01  # share of the pictures, before a warning
MAX_FILLERS = 0.05  # share of the rows of buckets by length, before a warning
MAX_STEP_ROWS = 1 << 24  # in a global batch, for which a plan keeps several arrays

BatchSize = int | Mapping[Any, int] | Callable[[Shape], int]  # by `Tier`, or by a bucket's shape


def per_tier(name: str, value: BatchSize, grouping: Grouping) -> tuple[int, ...]:
    """One size, or where they differ one for each tier. A function has none until there is data."""
    if callable(value):
        if type(grouping) is not ByName:
            raise ShardpipeError(
                f"{name} may be a function only with Buckets.by(name) and no edges, whose shapes "
                "it then gets. Pass a number or, for tiers or edges, a dict."
            )
        return ()
    if not isinstance(value, Mapping):
        return (whole_number(name, value, least=1),)
    if type(grouping) is ByName:
        raise ShardpipeError(
            f"With Buckets.by(name) and no edges, {name} is a number or a function of the shape. "
            "To look the shape up in a dict, pass that dict's `get`."
        )
    tiers = list(grouping.tiers)
    if not tiers or set(value) != set(tiers):
        raise ShardpipeError(
            f"{name} is given for the tiers {list(value)}, and the buckets have {tiers or 'none'}."
        )
    sizes = tuple(whole_number(f"{name}[{tier}]", value[tier], least=1) for tier in tiers)
    return _one_if_equal(sizes)


def sizes_for(name: str, value: BatchSize, selection: BaseSelection) -> tuple[int, ...]:
    """The same for some samples. To a function, each of their shapes is a tier."""
    given = per_tier(name, value, selection.grouping)
    if not callable(value):
        return given
    shapes = stored_shapes(selection.population)
    return _one_if_equal(tuple(size_for_shape(name, value, shape) for shape in shapes))


def size_for_shape(name: str, function: Callable[[Shape], int], shape: Shape) -> int:
    try:
        size = function(shape)
    except Exception as error:
        raise ShardpipeError(f"{name} raised {error!r} for the shape {shape}.") from error
    return whole_number(f"{name}({shape})", size, least=1)


def count_tiers(selection: BaseSelection) -> int:
    """How many batch sizes a step may have, if it has several."""
    grouping = selection.grouping
    return selection.population.bucket_count if type(grouping) is ByName else len(grouping.tiers)


def stored_shapes(population: Population) -> list[Shape]:
    """That of each bucket, where samples are grouped by their stored shape."""
    used = np.flatnonzero(population.counts)
    firsts = used[np.unique(population.nearest[used], return_index=True)[1]]
    return [tuple(sides[:rank]) for rank, *sides in population.shapes[firsts].tolist()]


def step_size_of(
    batch: tuple[int, ...], whole: tuple[int, ...] | None, world_size: int, sync_buckets: bool
) -> tuple[StepSize, int]:
    """The step size for a batch size and a global batch size, and a rank's batches in one step."""
    per_step = whole[0] // (batch[0] * world_size) if whole else 1
    rows = tuple(size * world_size * per_step for size in batch)
    if max(rows) > MAX_STEP_ROWS:
        raise ShardpipeError(
            f"A global batch has at most {MAX_STEP_ROWS:,} rows, not {max(rows):,}."
        )
    if whole and whole != rows:
        if len(batch) == len(whole) == 1:
            raise ShardpipeError(
                f"global_batch_size={whole[0]} is not a multiple of batch_size x world_size = "
                f"{batch[0]} x {world_size} = {batch[0] * world_size}."
            )
        raise ShardpipeError(
            f"global_batch_size must be the same multiple of batch_size x world_size in every "
            f"tier: {list(whole)} is not that of {list(batch)} x {world_size}. Give it as "
            "batch_size is given: as a dict, or as a function."
        )
    return StepSize(rows) if sync_buckets else StepSize(batch, world_size * per_step), per_step


def noun_for(buckets: Buckets) -> str:
    """What a message calls the things in them."""
    if not buckets.frames:
        return "picture"
    return "sample" if 1 in buckets.frames else "clip"


def bad_fit(crop: Crop) -> str | None:
    """What befalls pictures in a bucket of another shape. A random box is the same in any."""
    if crop.draws_scale:
        return None
    if crop.pads:
        return "leave over a quarter of their bucket to padding"
    return "lose over a quarter of their area"


def advice(plan: TrainPlan, borders: Borders, batch: tuple[int, ...], crop: Crop) -> Iterator[str]:
    """`batch` is one rank's."""
    buckets = plan.population.buckets
    total = int(borders.sizes.sum())
    spans_ranks = plan.step_size.sizes != batch
    way_out = "Use a smaller batch" + (", sync_buckets=False" if spans_ranks else "")
    harm = bad_fit(crop)
    if buckets and harm and (bad := borders.badly_cropped()).sum() > MAX_BADLY_CROPPED * total:
        yield (
            f"{bad.sum():,} of {total:,} {noun_for(buckets)}s {harm}, because every bucket must "
            f"hold whole batches of {borders.batch[bad.argmax()]:,}. {way_out} or more data."
        )
    if plan.population.edges:  # a thin bucket is usual there, and harmless by itself
        fillers = int((-borders.sizes % borders.batch).sum())
        if fillers > MAX_FILLERS * (total + fillers) and not plan.population.has_one_remainder:
            yield (
                f"{fillers:,} fillers top up {total:,} sample(s), because every bucket must hold "
                f"whole batches. {way_out} or more data."
            )
        return
    thin = np.flatnonzero((borders.sizes > 0) & (2 * borders.sizes < borders.batch))
    if len(thin) and not plan.population.has_one_remainder:
        fillers = int((borders.batch - borders.sizes)[thin].sum())
        yield (
            f"{len(thin):,} bucket(s) will be mostly fillers: they hold "
            f"{borders.sizes[thin].sum():,} sample(s), which {fillers:,} fillers top up to whole "
            f"batches. {way_out} or fewer shapes."
        )


def _one_if_equal(sizes: tuple[int, ...]) -> tuple[int, ...]:
    return sizes[:1] if len(set(sizes)) == 1 else sizes
