"""Where a sample's time goes on one thread: reading, decoding or resizing."""

import time
import timeit
from collections.abc import Callable
from contextlib import closing
from functools import partial
from itertools import islice
from typing import Any

from shardpipe.codecs.base import Codec, Context
from shardpipe.codecs.mask import MaskOf
from shardpipe.codecs.picture.views import Views
from shardpipe.decode.recipe import Recipe
from shardpipe.decode.samples import Failed, load_sample
from shardpipe.errors import ShardpipeError, describe
from shardpipe.plan.position import Position
from shardpipe.schedule.job import Job
from shardpipe.schedule.rows import Row
from shardpipe.storage.cache.unpacked import UnpackedShards
from shardpipe.storage.reader import Reader
from shardpipe.stream.base import cursor_of
from shardpipe.stream.loader import Loader
from shardpipe.stream.train import TrainStream

SAMPLES = 256  # that are read; fewer are decoded if time runs out


def stage_times(new_stream: Callable[..., TrainStream], seconds: float) -> dict[str, float]:
    """Seconds a sample, with the stream's own crop and codecs."""
    cursor = cursor_of(new_stream())
    (batch_size,) = cursor.source.batch_sizes
    batches = -(-SAMPLES // batch_size)
    reading = _reading(new_stream(decode=False), batches) / batch_size

    schedule, (selection,) = cursor.schedule(), cursor.source.selection.parts
    decoding = resizing = count = 0.0
    with closing(Reader(UnpackedShards.reserve(selection.manifest.shards, None, None))) as reader:
        end = time.perf_counter() + seconds
        jobs = map(schedule.job, islice(schedule.positions(Position()), batches))
        for job, row in ((each, row) for each in jobs for row in each.rows):
            times = _sample(row, job, cursor.recipe, reader)
            decoding, resizing, count = decoding + times[0], resizing + times[1], count + 1
            if time.perf_counter() > end:
                break
    return {"reading": reading, "decoding": decoding / count, "resizing": max(0, resizing / count)}


def _reading(undecoded: TrainStream, count: int) -> float:
    """A loader's whole time for one batch with `decode=False`."""
    with Loader(undecoded, threads=1, prefetch=1) as loader:
        batches = loader.batches(1 + count)
        next(batches)  # waits for the plan too
        start = time.perf_counter()
        taken = sum(1 for _ in batches)
        return (time.perf_counter() - start) / taken


def _sample(row: Row, job: Job, recipe: Recipe, reader: Reader) -> tuple[float, float]:
    """Resizing is what fitting takes beyond the decoding that it begins with."""
    resized = False

    def unfitted(codec: Codec, data: bytes, context: Context) -> Any:
        nonlocal resized
        if not _resizes(codec, context):
            return codec.decode(data, context)
        resized = True
        return codec.decode_only(data, context)

    try:
        row = _in_memory(row, reader)
        load = partial(load_sample, row, job.target, {}, recipe, reader, frames=job.frames)
        if isinstance(sample := load(), Failed):
            raise sample
    except (Failed, ValueError) as error:
        raise ShardpipeError(describe(row.url, row.key, f"{str(error).rstrip('.')}.")) from None
    decoding = _seconds(lambda: load(unfitted))
    return decoding, _seconds(load) - decoding if resized else 0


def _resizes(codec: Codec, context: Context) -> bool:
    geometry = context.geometry if codec.spatial or isinstance(codec, MaskOf) else None
    follows = geometry is not None and (geometry.scaled != geometry.original or geometry.is_padded)
    return follows or isinstance(codec, Views)


def _in_memory(row: Row, reader: Reader) -> Row:
    members = dict(row.members)
    for column, member in row.members.items():
        if member and not isinstance(member[1], bytes):
            members[column] = member[0], reader.read(member[1])
    return row._replace(members=members)


def _seconds(work: Callable[[], Any]) -> float:
    """The quicker of two runs, since the first pays for cold caches."""
    return min(timeit.repeat(work, timer=time.thread_time, number=1, repeat=2))
