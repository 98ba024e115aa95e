"""Decode(device="cuda") against SPDL on the CPU and DALI's mixed decoder, and beside ResNet-50.

All make ImageNet's random crops of 224 x 224, and their pixels are checked against Pillow's.

    spdl        SPDL's CPU pipeline, with a thread for each core; its batches stay on the CPU
    dali        DALI's mixed decoder, with the fastest of some counts of threads
    cpu         shardpipe's defaults, with Loader(device=)
    device      Decode(device=)
    device-3    the same, bound to three cores
    step        a training step of ResNet-50 after each batch of `device`, in turns with steps on
                one batch that stays on the GPU

With --device cpu all of it runs with no GPU, which shows only that it works.
"""

import os
import time
from collections.abc import Callable, Iterator
from contextlib import closing
from functools import partial
from importlib import import_module
from itertools import islice, repeat
from pathlib import Path
from statistics import median

import torch

from tools.benchmark.comparison.check import check
from tools.benchmark.comparison.indexes import index_for
from tools.benchmark.comparison.job import Batch, Job
from tools.benchmark.comparison.timing import RATE, consume
from tools.benchmark.contenders import CONTENDERS, Batches, installed
from tools.benchmark.contenders.shardpipe import to_device
from tools.benchmark.data import PHOTOS, find_jpegs, write_shards
from tools.benchmark.internals import usable_cores
from tools.benchmark.launch import Failure, in_child
from tools.benchmark.table import Column, Figures, Row, Table, figure, ratios, take_rounds

NEEDS = {
    "spdl": ("spdl", "torchvision"),
    "dali": ("nvidia.dali",),
    "cpu": (),
    "device": ("nvidia.nvimgcodec",),
    "device-3": ("nvidia.nvimgcodec",),
    "step": ("nvidia.nvimgcodec", "torchvision"),
}
DALI_THREADS = 2, 4, 8, 16
TURNS = 3  # of each kind of step


def run(
    scratch: Path,
    photos: Path = PHOTOS,
    only: tuple[str, ...] = tuple(NEEDS),
    device: str = "cuda",
    batch_size: int = 256,
    rounds: int = 1,
    seconds: float = 2,
    steps: int = 15,
) -> Table:
    if device != "cpu" and not torch.cuda.device_count():
        raise Failure("There is no CUDA device. --device cpu shows that the benchmark works.")
    data = write_shards(scratch / "photos", find_jpegs(photos), "jpg", shards=8)
    job, rows = Job(data, 224, batch_size, 1000, random_crop=True), [Row(way=way) for way in only]
    index_for("shardpipe", data)
    for row in rows:
        if missing := [module for module in NEEDS[row.name] if not installed(module)]:
            row.skipped = f"{' and '.join(missing)} not installed"
        elif row.name == "dali":
            index_for("dali", data)

    def measure(row: Row) -> Figures:
        if row.name == "step":
            return in_child(time_training, job, device, steps)
        allowed = os.sched_getaffinity(0)
        os.sched_setaffinity(0, sorted(allowed)[: 3 if row.name == "device-3" else None])
        try:
            return in_child(time_loader, row.name, job, device, seconds)
        finally:
            os.sched_setaffinity(0, allowed)

    take_rounds(rows, measure, rounds)
    card = "No GPU" if device == "cpu" else torch.cuda.get_device_name(device)
    return Table(f"{card}. {job}", rows, _columns(rows))


def _columns(rows: list[Row]) -> dict[str, Column]:
    def ratio(base: Row, name: str) -> Column:
        return lambda row: f"{median(ratios(row, base, name)):.2f}" if row.figures(name) else ""

    columns: dict[str, Column] = {
        "Way": lambda row: row.name,
        "Samples/s": figure(RATE, ",.0f"),
        "Cores used": figure("cores", ".1f"),
        "PSNR, dB": figure("psnr", ".1f"),
    }
    for peer in rows:
        if peer.in_play and peer.name in ("spdl", "dali"):
            columns[f"x {peer.name}"] = ratio(peer, RATE)
            columns[f"x {peer.name}, for each core"] = ratio(peer, "per_core")
    return columns | {"Step, ms": figure("step", ".1f", 1e3), "x resident": figure("slower", ".3f")}


def time_loader(way: str, job: Job, device: str, seconds: float) -> Figures:
    """The figures of a way's fastest setting."""
    starts: list[Callable[[], Batches]]
    if way == "spdl":
        starts = [partial(CONTENDERS["spdl"].batches, job, usable_cores())]
    elif way == "dali":
        mixed = import_module("tools.benchmark.contenders.dali").mixed
        starts = [
            partial(mixed, job, n, device) for n in DALI_THREADS if n <= max(2, usable_cores())
        ]
    else:
        starts = [partial(to_device, job, device, decodes_there=way != "cpu")]
    psnr, runs, turn = None, [], usable_cores() if way in ("spdl", "cpu") else 1
    for start in starts:
        with closing(start()) as batches:
            on_cpu = (batch | {"image": batch["image"].cpu()} for batch in islice(batches, 2))
            psnr = psnr or check(on_cpu, job)
            arrived = map(_await_batch, batches)
            ahead = (2 * usable_cores() + 4) * job.batch_size  # made while it was checked
            consume(arrived, job, turn, seconds / 4, ahead)
            runs.append(consume(arrived, job, turn, seconds, 0))
    best = max(runs, key=lambda figures: figures[RATE])
    return {
        RATE: best[RATE],
        "cores": best[RATE] * best["cpu_per_sample"],
        "per_core": 1 / max(best["cpu_per_sample"], 1e-9),  # the clock ticks 100 times a second
        "psnr": psnr["median"] if psnr else 0,
    }


def _await_batch(batch: Batch) -> Batch:
    """A batch counts once its kernels have run. The wait sleeps, so that it takes no core."""
    if batch["image"].is_cuda:
        stream = torch.cuda.current_stream(batch["image"].device)
        stream.record_event(torch.cuda.Event(blocking=True)).synchronize()
    return batch


def time_training(job: Job, device: str, steps: int) -> Figures:
    model = import_module("torchvision.models").resnet50()
    model.to(device, memory_format=torch.channels_last)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
    labels = torch.zeros(job.batch_size, dtype=torch.int64, device=device)

    def time_steps(batches: Iterator[Batch], count: int) -> float:
        start = time.perf_counter()
        for batch in islice(batches, count):
            with torch.autocast("cuda", torch.bfloat16, enabled=device != "cpu"):
                loss = torch.nn.functional.cross_entropy(model(batch["image"] / 255), labels)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        loss.item()
        return (time.perf_counter() - start) / count

    with closing(to_device(job, device, decodes_there=True)) as batches:
        resident = repeat(next(batches))
        time_steps(batches, -(-steps // 2))
        turns = [(time_steps(resident, steps), time_steps(batches, steps)) for _ in range(TURNS)]
    return {
        "step": median(loaded for _, loaded in turns),
        "slower": median(loaded / alone for alone, loaded in turns),
    }
