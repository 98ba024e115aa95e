"""Patches of volumes and rasters: CPU time and memory, against a memory map and a whole read.

All contenders cut the same patches out of the same tar, which is in the page cache, on one thread
of a fresh process. A contender whose patches differ from the first one's fails.

- "memory map" maps the array for each patch, as nnU-Net does, and checks nothing.
- "memory map, kept" maps each array once, so it soon pays for no page fault.
- "read whole" is a plain npy field, cut in a transform. `--against` takes a folder with another
  version of the package for that row, as `git worktree add` makes it.
"""

import gc
import io
import tarfile
import time
from collections import defaultdict, deque
from contextlib import closing
from importlib import import_module
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import psutil
import torch
from xxhash import xxh3_64_intdigest

from tools.benchmark.cases.versions import import_from
from tools.benchmark.data import write_tar
from tools.benchmark.launch import ROOT, Failure, in_child
from tools.benchmark.table import Figures, Row, Table, plain, ratios, spread, take_rounds

CPU, MEMORY = "CPU ms/patch", "Memory, MB"
OURS, MAPPED, KEPT, WHOLE = "shardpipe", "memory map", "memory map, kept", "read whole"
ARRAYS, WARM_UP = 4, 3  # the latter in batches
BATCHES = {OURS: 40, MAPPED: 40, KEPT: 40, WHOLE: 4}

Visits = list[list[tuple[str, list[int]]]]  # for each batch, each row's key and start


class Job(NamedTuple):
    shape: tuple[int, ...]  # with any channels last
    dtype: str
    size: tuple[int, ...]
    batch_size: int


JOBS = {
    "volume": Job((200, 256, 256), "float32", (128, 128, 128), 2),
    "volume-small": Job((200, 256, 256), "float32", (64, 64, 64), 8),
    "raster": Job((4096, 4096, 3), "uint8", (256, 256), 8),
}


def run(
    scratch: Path, only: tuple[str, ...] = tuple(JOBS), against: Path = ROOT, rounds: int = 1
) -> Table:
    def measure(row: Row) -> Figures:
        folder = against.resolve() if row["contender"] == WHOLE else ROOT
        digests, figures = in_child(_measure, row["contender"], folder, job, tar, visits)
        if digests != first.setdefault(name, digests)[: len(digests)]:
            raise Failure("its patches differ")
        return figures

    def times_ours(row: Row) -> str:
        return spread(ratios(row, next(r for r in rows if r["job"] == row["job"]), CPU), ".2f")

    rows, first = [], dict[str, list[int]]()
    for name in only:
        job = JOBS[name]
        tar = scratch / f"{job.dtype}.tar"
        if not tar.exists():
            write_arrays(tar, job)
        visits = plan_visits(job, tar)
        rows += take_rounds([Row(job=name, contender=each) for each in BATCHES], measure, rounds)
    about = "; ".join(
        f"{name} is {job.size} of {job.dtype} {job.shape}, in batches of {job.batch_size}"
        for name, job in JOBS.items()
        if name in only
    )
    return Table(f"{about}.", rows, plain(rows) | {"CPU x shardpipe": times_ours})


def write_arrays(tar: Path, job: Job) -> None:
    def member(seed: int) -> dict[str, bytes]:
        values = np.random.default_rng(seed).integers(0, 256, job.shape, np.uint8)
        np.save(file := io.BytesIO(), values.astype(job.dtype))
        return {"npy": file.getvalue()}

    write_tar(tar, ((str(number), member(number)) for number in range(ARRAYS)))


def plan_visits(job: Job, tar: Path) -> Visits:
    """Where shardpipe's patches lie, with some to spare for a contender that runs ahead."""
    batches = islice(_stream(import_module("shardpipe"), job, tar), 2 * BATCHES[OURS])
    return [list(zip(b["__key__"], b["crop_start"].tolist(), strict=True)) for b in batches]


def _measure(
    contender: str, folder: Path, job: Job, tar: Path, visits: Visits
) -> tuple[list[int], Figures]:
    """Each patch's digest. Memory is the most in use at any batch, above that at the start."""
    sp, process = import_from(folder), psutil.Process()
    torch.set_num_threads(1)  # as in a worker
    if contender in (MAPPED, KEPT):
        batches = _map(job, tar, visits, keeps=contender == KEPT)
    else:
        stream = _stream(sp, job, tar, visits if contender == WHOLE else None)
        batches = _load(sp.Loader(stream, num_workers=0, threads=1))
    gc.collect()
    digests, cpu, before, peak = [], 0.0, process.memory_info().rss, 0
    with closing(batches):
        for number in range(WARM_UP + BATCHES[contender]):
            if number == WARM_UP:
                cpu = -time.process_time()
            batch = next(batches)
            aside = time.thread_time()  # the process's clock would take in a thread that runs ahead
            digests += [xxh3_64_intdigest(np.ascontiguousarray(row).data) for row in batch.numpy()]
            peak = max(peak, process.memory_info().rss)
            cpu -= time.thread_time() - aside
        cpu += time.process_time()
    patches = BATCHES[contender] * job.batch_size
    return digests, {CPU: 1000 * cpu / patches, MEMORY: (peak - before) / 1e6}


def _stream(sp: Any, job: Job, tar: Path, visits: Visits | None = None) -> Any:
    """With `visits`, one that reads each array whole. Each array is there once for each row."""
    manifest = tar.with_suffix(f".{xxh3_64_intdigest(sp.__file__.encode()):x}.json")
    if not manifest.exists():  # each version reads an index of its own
        sp.build_manifest([tar], manifest)
    data = sp.Dataset(manifest).repeat(job.batch_size)
    if visits is None:
        options = {"crop": sp.Patch(job.size), "fields": {"image": sp.Array("npy")}}
        return sp.TrainStream(data, batch_size=job.batch_size, **options)
    starts = defaultdict[str, deque[list[int]]](deque)
    for key, start in (visit for batch in visits for visit in batch):
        starts[key].append(start)

    def cut(sample: dict[str, Any]) -> dict[str, Any]:
        patch = _cut(sample.pop("npy").numpy(), starts[sample["__key__"]].popleft(), job)
        return sample | {"image": torch.from_numpy(patch.copy())}

    return sp.TrainStream(data, batch_size=job.batch_size, transform=cut)


def _load(loader: Any) -> Any:
    with loader:
        yield from (batch["image"] for batch in loader.batches(10**9))


def _map(job: Job, tar: Path, visits: Visits, keeps: bool) -> Any:
    with tarfile.open(tar) as file:
        values = int(np.prod(job.shape)) * np.dtype(job.dtype).itemsize
        offsets = {m.name.partition(".")[0]: m.offset_data + m.size - values for m in file}
    maps: dict[str, Any] = {}
    channels = job.shape[-1] if len(job.shape) > len(job.size) else 1
    for batch in visits:
        out = np.empty((len(batch), channels, *job.size), job.dtype)
        for row, (key, start) in zip(out, batch, strict=True):
            if key not in maps:
                maps[key] = np.memmap(tar, job.dtype, "r", offsets[key], job.shape)
            row[...] = _cut(maps[key] if keeps else maps.pop(key), start, job)
        yield torch.from_numpy(out)


def _cut(array: Any, start: list[int], job: Job) -> Any:
    """A view with the channels first."""
    patch = array[tuple(slice(at, at + side) for at, side in zip(start, job.size, strict=True))]
    return np.moveaxis(patch, -1, 0) if patch.ndim > len(job.size) else patch[None]
