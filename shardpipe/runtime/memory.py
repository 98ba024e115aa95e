"""What batches in progress take, and so how many fit in a given memory."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from shardpipe.codecs.table import has_frames, has_pixels
from shardpipe.decode.patches import cut_sides
from shardpipe.decode.recipe import Recipe
from shardpipe.fields.array import Array
from shardpipe.job import ColumnRole, ColumnSpec, Job
from shardpipe.storage.stretches import LARGE_BYTES

SENT_BYTES = "sent_bytes"  # in a result's `counts`: the size of a batch that a worker has sent

# Of a batch in a worker: as its samples, collated, in shared memory, and the one before it there.
COPIES = 4
UNMEASURED_JOBS = 8  # the most under way until a batch has shown what the transforms make of one

RGB_BYTES, ARRAY_BYTES = 3, 4  # of one place in an image, and in an array of unknown type
COMPRESSION = 10  # of a usual JPEG, for an image whose size the job does not have


class _Cost(NamedTuple):
    """The bytes that one member takes."""

    value: int  # in the batch
    whole: int = 0  # for a moment, before it is cut or resized


def job_bytes(job: Job, recipe: Recipe, sent: int) -> int:
    """The most that a job takes in a worker, if the largest batch so far had `sent` bytes."""
    costs = [cost for spec in job.rows.columns for cost in _costs(job, spec, recipe)]
    batch = sum(cost.value for cost in costs)
    whole = max((cost.whole for cost in costs), default=0)
    return max(1, whole + batch + COPIES * (sent or batch))


def jobs_within(memory: int, job: Job, recipe: Recipe, sent: int) -> int:
    """How many such jobs may be under way."""
    fit = memory // job_bytes(job, recipe, sent)
    return fit if sent else min(fit, UNMEASURED_JOBS)


def _costs(job: Job, spec: ColumnSpec, recipe: Recipe) -> Iterator[_Cost]:
    """Of one column's members. Those that are no images or arrays count as they are stored."""
    rows, column, field = job.rows, job.rows.columns[spec], recipe.fields.get(spec.name)
    extension, is_array = next(filter(None, column.extensions), ""), isinstance(field, Array)
    if not (recipe.decode and (is_array or has_pixels(extension))):
        yield _Cost(sum(column.sizes))
        return
    is_ranged = is_array and rows.stretches and recipe.codec(spec.name, extension).reads_ranges
    unit = ARRAY_BYTES if is_array else RGB_BYTES
    frames = (job.frames or 1) if has_frames(extension) else 1
    target = (field and field.own_size) or job.target
    for number, stored in enumerate(column.sizes):
        if not column.extensions[number]:
            continue
        size = rows.sizes[number] if spec.role is ColumnRole.VALUE else None
        whole = unit * math.prod(size) if size else stored * (1 if is_array else COMPRESSION)
        if is_array:  # the job has neither its depth nor its channels
            whole = max(whole, stored)
        sides = target or cut_sides(recipe.crop, rows.windows[number] if rows.windows else None)
        if not sides:
            yield _Cost(whole * frames)
        elif is_ranged and stored > LARGE_BYTES:
            yield _Cost(unit * math.prod(sides))
        else:
            yield _Cost(unit * math.prod(sides) * frames, whole)
