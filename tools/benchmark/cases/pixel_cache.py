"""Decode(cache=True) against the same loader without it, in the first epoch and in later ones.

    uncached  a Loader with its defaults
    cached    the same with the cache, which starts empty
    array     batches gathered from a memory-mapped array of squares, on a thread for each core

A number in --jobs is buckets of that resolution. `crop` is ImageNet's RandomResizedCrop to 224 with
a flip, and `views` is DINO's two such crops to 224 and eight to 96.

The array is the limit: it has no buckets, crops, captions or checks. Its first epoch is only the
writing of its file, on one thread, which shows what that costs on this machine.
"""

import math
import os
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import repeat
from pathlib import Path
from typing import Any

import numpy as np

import shardpipe as sp
from tools.benchmark.comparison.job import Job
from tools.benchmark.comparison.timing import RATE, consume
from tools.benchmark.data import PHOTOS, find_jpegs, write_shards
from tools.benchmark.internals import usable_cores
from tools.benchmark.launch import Failure, in_child
from tools.benchmark.table import Column, Figures, Row, Table, plain, ratios, spread, take_rounds

FIRST, LATER = "First epoch, samples/s", "Later, samples/s"
CROPS: dict[str, dict[str, Any]] = {
    "crop": {"buckets": ["224x224"], "crop": sp.RandomResizedCrop(), "flip": True},
    "views": {
        "fields": {
            "global": sp.Picture(
                "jpg", size=224, crop=sp.RandomResizedCrop((0.4, 1)), flip=True, views=2
            ),
            "local": sp.Picture(
                "jpg", size=96, crop=sp.RandomResizedCrop((0.05, 0.4)), flip=True, views=8
            ),
            "txt": "txt",
        }
    },
}


def run(
    scratch: Path,
    photos: Path = PHOTOS,
    jobs: tuple[str, ...] = ("256", "512", *CROPS),
    shards: int = 8,
    batch_size: int = 16,
    workers: int | None = None,
    rounds: int = 3,
    seconds: float = 2,
) -> Table:
    data = write_shards(scratch / "photos", find_jpegs(photos), "jpg", shards)
    sp.build_manifest(data.shards, data.manifest)
    samples, ways = shards * len(data.originals), ("uncached", "cached", "array")
    rows = [Row(job=job, way=way) for job in jobs for way in (ways[:2] if job in CROPS else ways)]

    def measure(row: Row) -> Figures:
        job = Job(data, None if row["job"] in CROPS else int(row["job"]), batch_size, 0)
        if row["way"] == "array":
            return in_child(_array, scratch / "array", samples, job, seconds)
        arguments = CROPS.get(row["job"], {"buckets": job.resolution})
        return in_child(_epochs, job, arguments, row["way"] == "cached", workers, seconds)

    def against_uncached(name: str) -> Column:
        bases = {row["job"]: row for row in rows if row["way"] == "uncached"}
        return lambda row: spread(ratios(row, bases[row["job"]], name), ".2f")

    take_rounds(rows, measure, rounds)
    columns = {"First, x uncached": FIRST, "Later, x uncached": LATER}
    return Table(
        f"{samples:,} samples, in batches of {batch_size}.",
        rows,
        plain(rows) | {title: against_uncached(name) for title, name in columns.items()},
    )


def _epochs(
    job: Job, arguments: dict[str, Any], cache: bool, workers: int | None, seconds: float
) -> Figures:
    decode = sp.Decode(cache=cache)
    stream = sp.TrainStream(
        job.data.manifest, batch_size=job.batch_size, decode=decode, **arguments
    )
    with sp.Loader(stream, num_workers=workers) as loader:
        batches = loader.batches(10**9)
        next(batches)
        first = consume(batches, job, 1, 0, (len(loader) - 1) * job.batch_size)
        consume(batches, job, 4, 0, 12 * job.batch_size)  # what was made ahead
        before = loader.stats()
        later = consume(batches, job, 4, seconds, 0)
        after = loader.stats()
    figures = {FIRST: first[RATE], LATER: later[RATE]}
    figures["Later, CPU ms/sample"] = 1000 * later["cpu_per_sample"]
    if cache:
        hits, misses = (after[name] - before[name] for name in ("cache_hits", "cache_misses"))
        if hits < misses:
            raise Failure("the cache has no room for the pictures")
        figures["Later, hits in %"] = 100 * hits / (hits + misses)
        entries = Path(os.environ["SHARDPIPE_CACHE"]).glob("pixels/??/*")
        on_disk = sum(512 * entry.stat().st_blocks for entry in entries)
        figures["Disk, KB/sample"] = on_disk / 1000 / (len(loader) * job.batch_size)
    return figures


def _array(path: Path, samples: int, job: Job, seconds: float) -> Figures:
    assert job.resolution
    shape = samples, job.resolution, job.resolution, 3
    picture, start = np.random.default_rng(0).bytes(math.prod(shape[1:])), time.perf_counter()
    with path.open("wb") as file:
        file.writelines(repeat(picture, samples))
    writing = time.perf_counter() - start
    array = np.memmap(path, np.uint8, "r", shape=shape)
    array[:, ::8, 0].sum()  # maps its pages
    path.unlink()

    def gather(seed: int) -> int:
        random, out, count = np.random.default_rng(seed), np.array(array[: job.batch_size]), 0
        while time.perf_counter() < start + seconds:
            array.take(random.integers(samples, size=len(out)), axis=0, out=out, mode="clip")
            count += len(out)
        return count

    start = time.perf_counter()
    with ThreadPoolExecutor(usable_cores()) as pool:
        count = sum(pool.map(gather, range(usable_cores())))
    return {FIRST: samples / writing, LATER: count / (time.perf_counter() - start)}
