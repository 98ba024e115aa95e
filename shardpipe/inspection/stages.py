"""Where a sample's time goes on one thread: reading, decoding or resizing."""

import time
import timeit
from collections.abc import Callable
from typing import Any

from shardpipe.codecs.base import Context
from shardpipe.codecs.table import codec_for
from shardpipe.crops import center_crop
from shardpipe.errors import ShardpipeError, describe
from shardpipe.formats.limits import unzipped
from shardpipe.geometry import Geometry
from shardpipe.plan.state import Position
from shardpipe.stream.base import cursor_of
from shardpipe.stream.loader import Loader
from shardpipe.stream.train import TrainStream

SAMPLES = 256  # that are read; fewer are decoded if time runs out


def stage_times(new_stream: Callable[..., TrainStream], seconds: float) -> dict[str, float]:
    """Seconds a sample. Reading is a loader's whole time with `decode=False`."""
    stream = new_stream(decode=False)
    (batch_size,) = cursor_of(stream).source.batch_sizes
    with Loader(stream, threads=1, prefetch=1) as loader:
        batches = loader.batches(1 + -(-SAMPLES // batch_size))
        first = next(batches)  # waits for the plan too
        start = time.perf_counter()
        others = list(batches)
        reading = (time.perf_counter() - start) / (len(others) * batch_size)

    schedule = cursor_of(stream).schedule()
    decoding = resizing = count = 0.0
    for batch, position in zip([first, *others], schedule.positions(Position()), strict=False):
        job = schedule.job(position)
        for number, row in enumerate(job.rows):
            geometry = center_crop(row.size, job.target) if row.size and job.target else None
            for name, member in row.members.items():
                try:
                    times = _member(member[0], batch[name][number], geometry) if member else (0, 0)
                except Exception as error:  # each decoder fails in its own way
                    raise ShardpipeError(describe(row.url, row.key, f"{error}.")) from None
                decoding, resizing = decoding + times[0], resizing + times[1]
        count += len(job.rows)
        if decoding + resizing > seconds:
            break
    return {"reading": reading, "decoding": decoding / count, "resizing": max(0, resizing / count)}


def _member(extension: str, data: bytes, geometry: Geometry | None) -> tuple[float, float]:
    """Resizing is what fitting takes beyond the decoding that it begins with."""
    codec, context = codec_for(extension), Context(geometry)
    decoding = _seconds(lambda: codec.decode_only(unzipped(extension, data), context))
    if not (codec.spatial and geometry) or geometry.scaled == geometry.original:
        return decoding, 0
    return decoding, _seconds(lambda: codec.decode(unzipped(extension, data), context)) - decoding


def _seconds(work: Callable[[], Any]) -> float:
    """The quicker of two runs, since the first pays for cold caches."""
    return min(timeit.repeat(work, timer=time.thread_time, number=1, repeat=2))
