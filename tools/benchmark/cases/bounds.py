"""What bounds the growth of speed with cores, for each job, in CPU time.

A process can keep 1 / (its share under the GIL) threads busy. That share is sampled in a `Loader`
with no workers and one thread. With workers, the trainer's process plans and receives every batch,
so at a whole core of its own it feeds (a worker's time / its own time) cores.

`known` checks the sampler, on two threads that time their own Python and their own hashing.
"""

import hashlib
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import psutil

import shardpipe as sp
from tools.benchmark.data import PHOTOS
from tools.benchmark.gil_share import compile_sampler, measure_gil_share
from tools.benchmark.launch import in_child
from tools.benchmark.table import Figures, Row, Table, take_rounds
from tools.benchmark.workloads import WORKLOADS

JOBS = "photos-512", "random-crop", "masks-boxes", "latents", "tokens", "video"
SHARDS = 16
WORKERS = 2
WARM_UP = 6  # batches


def run(
    scratch: Path,
    only: tuple[str, ...] = (*JOBS, "known"),
    photos: Path = PHOTOS,
    videos: Path = PHOTOS.parent / "videos",
    threads: int = 1,
    rounds: int = 1,
    seconds: float = 5,
) -> Table:
    sampler = compile_sampler(scratch)

    def measure(row: Row) -> Figures:
        if row.name == "known":
            return in_child(_known_load, sampler, seconds)
        originals = videos if row.name == "video" else photos
        return in_child(_bounds, row.name, scratch, originals, sampler, threads, seconds)

    about = f"The GIL with threads={threads}, and the trainer's time with {WORKERS} workers."
    return Table(about, take_rounds([Row(job=name) for name in only], measure, rounds))


def _bounds(
    name: str, scratch: Path, originals: Path, sampler: Path, threads: int, seconds: float
) -> Figures:
    workload, manifest = WORKLOADS[name], scratch / f"{name}.json"
    if not manifest.exists():
        shards = workload.write(scratch / name, originals, SHARDS)
        sp.build_manifest(shards, manifest, video=name == "video", workers=1, allow_overlap=True)
    stream = sp.TrainStream(manifest, **workload.arguments())

    with sp.Loader(stream, num_workers=0, threads=threads) as loader:
        batches = _warmed_up(loader)
        share = measure_gil_share(sampler, lambda: _take(batches, seconds))

    with sp.Loader(stream, num_workers=WORKERS, threads=1) as loader:
        batches = _warmed_up(loader)
        own, theirs = time.process_time(), _workers_cpu()
        samples = _take(batches, seconds / 2)
        own, theirs = time.process_time() - own, _workers_cpu() - theirs
    return {
        "Under the GIL, %": 100 * share,
        "Threads a process": 1 / share,
        "Workers, µs/sample": 1e6 * theirs / samples,
        "Trainer, µs/sample": 1e6 * own / samples,
        "Cores a trainer": theirs / own,
    }


def _warmed_up(loader: sp.Loader) -> Iterator[Any]:
    batches = iter(loader.batches(10**9))
    for _ in range(WARM_UP):
        next(batches)
    return batches


def _take(batches: Iterator[Any], seconds: float) -> int:
    samples, end = 0, time.perf_counter() + seconds
    while time.perf_counter() < end:
        samples += len(next(batches)["valid"])
    return samples


def _workers_cpu() -> float:
    return sum(sum(child.cpu_times()[:2]) for child in psutil.Process().children(recursive=True))


def _known_load(sampler: Path, seconds: float) -> Figures:
    data, held, free = bytes(1_000_000), [], []

    def work(end: float) -> None:
        while time.perf_counter() < end:
            start = time.thread_time()
            sum(range(10_000))
            middle = time.thread_time()
            hashlib.sha256(data)  # lets go of the GIL
            held.append(middle - start)
            free.append(time.thread_time() - middle)

    with ThreadPoolExecutor(2) as pool:
        ends = [time.perf_counter() + seconds] * 2
        share = measure_gil_share(sampler, lambda: list(pool.map(work, ends)))
    timed = sum(held) / (sum(held) + sum(free))
    return {"Under the GIL, %": 100 * share, "By its own clock, %": 100 * timed}
