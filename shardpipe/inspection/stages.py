"""Where a sample's time goes on one thread: reading, decoding or resizing."""

import time
import timeit
from collections.abc import Callable
from typing import Any

from shardpipe.codecs.picture.fit import fit_picture
from shardpipe.codecs.picture.pixels import decode_pixels
from shardpipe.decode.values import decode_value
from shardpipe.errors import ShardpipeError, describe
from shardpipe.formats.names import kind_of
from shardpipe.formats.probe import picture_header, unzipped
from shardpipe.geometry import geometry_of
from shardpipe.plan.state import Position
from shardpipe.schedule.job import Decode, Size
from shardpipe.stream.loader import Loader
from shardpipe.stream.train import TrainStream

SAMPLES = 256  # that are read; fewer are decoded if time runs out


def stage_times(new_stream: Callable[..., TrainStream], seconds: float) -> dict[str, float]:
    """Seconds a sample. Reading is a loader's whole time with `decode=False`."""
    stream = new_stream(decode=False)
    (batch_size,) = stream._batch_sizes
    with Loader(stream, threads=1, prefetch=1) as loader:
        batches = loader.batches(1 + -(-SAMPLES // batch_size))
        first = next(batches)  # waits for the plan too
        start = time.perf_counter()
        others = list(batches)
        reading = (time.perf_counter() - start) / (len(others) * batch_size)

    schedule = stream._schedule()
    decoding = resizing = count = 0.0
    for batch, position in zip([first, *others], schedule.positions(Position()), strict=False):
        job = schedule.job(position)
        for number, row in enumerate(job.rows):
            for name, member in row.members.items():
                try:
                    times = (
                        _member(member[0], batch[name][number], job.target) if member else (0, 0)
                    )
                except Exception as error:  # each decoder fails in its own way
                    raise ShardpipeError(describe(row.url, row.key, f"{error}.")) from None
                decoding, resizing = decoding + times[0], resizing + times[1]
        count += len(job.rows)
        if decoding + resizing > seconds:
            break
    return {"reading": reading, "decoding": decoding / count, "resizing": max(0, resizing / count)}


def _member(extension: str, data: bytes, target: Size | None) -> tuple[float, float]:
    """Resizing is what fitting takes beyond the decoding that it begins with."""
    if (kind := kind_of(extension)) != "picture":
        return _seconds(lambda: decode_value(kind, unzipped(extension, data))), 0
    data, background = unzipped(extension, data), Decode().background
    header = picture_header(data)
    geometry = geometry_of(header.upright, target or header.upright, "center", 0)
    height, width = geometry.cover[:: -1 if header.orientation > 4 else 1]
    decoding = _seconds(lambda: decode_pixels(data, header, (height, width), background))
    if geometry.cover == geometry.original:
        return decoding, 0
    return decoding, _seconds(lambda: fit_picture(data, geometry, background)) - decoding


def _seconds(work: Callable[[], Any]) -> float:
    """The quicker of two runs, since the first pays for cold caches."""
    return min(timeit.repeat(work, timer=time.thread_time, number=1, repeat=2))
