"""A GPU's side of loading: whether copies overlap its work, and the speed on more cores.

`gpu-overlap` runs a step of matrix products after each batch, in these ways:

    none     one batch that stays on the GPU, which is the limit
    plain    batch["image"].to("cuda")
    pinned   pin_memory=True, and to("cuda", non_blocking=True)
    device   Loader(device="cuda")

`cores` runs a loader as fast as it goes on the first so many cores, in these ways:

    cpu      the defaults; batches stay on the CPU, so this needs no GPU
    device   Loader(device="cuda")
    cached   Loader(device="cuda") with Decode(cache=True), from the second epoch
"""

import os
import time
from collections.abc import Callable
from itertools import repeat
from pathlib import Path
from typing import Any

import torch

import shardpipe as sp
from tools.benchmark.comparison.job import Job
from tools.benchmark.comparison.timing import RATE, consume
from tools.benchmark.data import PHOTOS, Dataset, find_jpegs, write_shards
from tools.benchmark.launch import Failure, in_child
from tools.benchmark.table import Figures, Row, Table, take_rounds

WARM_STEPS = 20


def overlap(
    scratch: Path,
    photos: Path = PHOTOS,
    only: tuple[str, ...] = ("none", "plain", "pinned", "device"),
    rounds: int = 3,
    steps: int = 100,
    batch_size: int = 64,
    side: int = 512,
    step_ms: float = 30,
) -> Table:
    data, card = _indexed(scratch, photos), _card()
    options = {"batch_size": batch_size, "buckets": [f"{side}x{side}"]}
    products = in_child(_products_in, step_ms / 1000)
    rows = take_rounds(
        [Row(way=way) for way in only],
        lambda row: in_child(_train, row["way"], data.manifest, options, products, steps),
        rounds,
    )
    size = batch_size * side * side * 3 / 1e6
    return Table(f"{card} Batches of {size:.0f} MB, and {products} products a step.", rows)


def cores(
    scratch: Path,
    photos: Path = PHOTOS,
    only: tuple[str, ...] = ("cpu", "device", "cached"),
    cores: tuple[int, ...] = (1, 2, 4, 8, 16),
    resolution: int = 256,
    batch_size: int = 64,
    workers: int | None = None,
    rounds: int = 3,
    seconds: float = 2,
) -> Table:
    job = Job(_indexed(scratch, photos), resolution, batch_size, 0)
    card, allowed = "" if set(only) == {"cpu"} else _card(), sorted(os.sched_getaffinity(0))
    rows = [Row(way=way, cores=count) for way in only for count in cores if count <= len(allowed)]

    def measure(row: Row) -> Figures:
        os.sched_setaffinity(0, allowed[: row["cores"]])  # for the child, before it imports torch
        try:
            return in_child(_drain, row["way"], job, workers, seconds)
        finally:
            os.sched_setaffinity(0, allowed)

    return Table(f"{card} {job}".strip(), take_rounds(rows, measure, rounds))


def _indexed(scratch: Path, photos: Path) -> Dataset:
    data = write_shards(scratch / "photos", find_jpegs(photos), "jpg", shards=8)
    sp.build_manifest(data.shards, data.manifest)
    return data


def _card() -> str:
    if not torch.cuda.device_count():
        raise Failure("There is no CUDA device.")
    return f"{in_child(torch.cuda.get_device_name)}, CUDA {torch.version.cuda}."


def _step(products: int) -> Callable[[torch.Tensor], None]:
    matrix = torch.randn(4096, 4096, dtype=torch.bfloat16, device="cuda")

    def step(images: torch.Tensor) -> None:
        loss = images.max()
        for _ in range(products):
            matrix @ matrix
        loss.item()  # as a loop that logs its loss does

    return step


def _products_in(seconds: float) -> int:
    step, images = _step(1000), torch.ones(1, device="cuda")
    step(images)
    start = time.perf_counter()
    step(images)
    return round(1000 * seconds / (time.perf_counter() - start))


def _train(way: str, manifest: Path, options: dict[str, Any], products: int, steps: int) -> Figures:
    stream, step = sp.TrainStream(manifest, **options), _step(products)
    loader = sp.Loader(stream, pin_memory=way == "pinned", device=0 if way == "device" else None)
    with loader:
        batches = loader.batches(WARM_STEPS + steps)
        if way == "none":
            batches = repeat({"image": next(batches)["image"].cuda()}, WARM_STEPS + steps)
        for number, batch in enumerate(batches):
            if number == WARM_STEPS:
                start = time.perf_counter()
            step(batch["image"].to("cuda", non_blocking=way == "pinned"))
        return {"Step, ms": 1000 * (time.perf_counter() - start) / steps}


def _drain(way: str, job: Job, workers: int | None, seconds: float) -> Figures:
    decode = sp.Decode(cache=way == "cached")
    stream = sp.TrainStream(
        job.data.manifest, batch_size=job.batch_size, buckets=job.resolution, decode=decode
    )
    with sp.Loader(stream, num_workers=workers, device=None if way == "cpu" else 0) as loader:
        batches = loader.batches(10**9)
        for _ in range(len(loader) if decode.cache else 1):
            next(batches)
        consume(batches, job, 4, seconds / 2, 12 * job.batch_size)  # what was made ahead
        figures = consume(batches, job, workers or 4, seconds, 0)
    return {"Samples/s": figures[RATE], "CPU ms/sample": 1000 * figures["cpu_per_sample"]}
