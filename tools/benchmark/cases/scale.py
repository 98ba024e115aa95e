"""Time and memory of one rank in 1,024, on synthetic manifests of so many --millions of samples.

A real Loader reads sparse files of zeros, undecoded. It needs Linux, and 5 GB for 100 million.
In a --folder, the manifests stay for the next run.
"""

import os
import time
from functools import cache
from pathlib import Path

import numpy as np
import psutil

import shardpipe as sp
from tools.benchmark.internals import index_zeros, memory
from tools.benchmark.launch import in_child, watching
from tools.benchmark.table import Figures, Row, Table, take_rounds

PER_SHARD = 1000
SIZES = {"jpg": 100_000, "txt": 80, "json": 600}  # bytes
RANKS, BATCH_SIZE = 1024, 32
STEP = 0.1  # seconds of training
THOUSAND_KIB = 1_024_000  # this table's MB


def run(
    scratch: Path, millions: tuple[int, ...] = (1, 10, 100), folder: Path | None = None
) -> Table:
    def measure(row: Row) -> Figures:
        samples = row["millions"] * 10**6
        manifest = synthetic((folder or scratch).absolute() / str(row["millions"]), samples)
        index = sum(path.stat().st_size for path in manifest.parent.glob("manifest.*"))
        fresh = in_child(_start, manifest, 0, False)
        alone, with_workers = (in_child(_start, manifest, workers, True) for workers in (0, 4))
        return {
            "Index, bytes a sample": index / samples,
            "First batch, s": fresh["first"],
            "Resume, s": alone["first"],
            "Longest wait after it, ms": 1000 * max(alone["longest"], with_workers["longest"]),
            "Memory, no worker, MB": alone["memory"] / THOUSAND_KIB,
            "Memory, 4 workers, MB": with_workers["memory"] / THOUSAND_KIB,
            "Open files": max(alone["files"], with_workers["files"]),
        }

    rows = take_rounds([Row(millions=count) for count in millions], measure)
    return Table(f"One rank of {RANKS:,}, with batches of {BATCH_SIZE}.", rows)


def synthetic(folder: Path, samples: int) -> Path:
    manifest = folder / "manifest.json"
    if not manifest.exists():
        folder.mkdir(parents=True, exist_ok=True)
        index_zeros(manifest, samples // PER_SHARD, PER_SHARD, SIZES, _sizes_in_shard)
    return manifest


def _sizes_in_shard(number: int) -> list[tuple[int, ...]]:
    """They repeat after a million samples, so that larger manifests differ only in length."""
    return _photo_sizes(number % 1000)


@cache
def _photo_sizes(seed: int) -> list[tuple[int, ...]]:
    """Half have one of a few common ratios. A million have some 34,000 distinct sizes."""
    rng = np.random.default_rng(seed)
    common = rng.choice([4 / 3, 3 / 2, 3 / 4, 1], PER_SHARD, p=[0.55, 0.2, 0.15, 0.1])
    ratios = np.where(rng.random(PER_SHARD) < 0.5, common, rng.lognormal(0.15, 0.3, PER_SHARD))
    heights = 48 * rng.integers(8, 28, PER_SHARD)
    widths = np.rint(heights * ratios).astype(np.int64)
    return list(zip(heights.tolist(), widths.tolist(), strict=True))


def _start(manifest: Path, workers: int, resume: bool) -> Figures:
    """Take one batch, or resume 150 steps before the end of epoch 7 and go 50 into the next."""
    new_stream, new_loader = sp.TrainStream, sp.Loader  # importing torch is not ours to time
    with watching(_memory_and_files, pause=0.1, share=1) as readings:
        start, waits = time.perf_counter(), []
        stream = new_stream(
            manifest, batch_size=BATCH_SIZE, buckets=512, decode=False, rank=700, world_size=RANKS
        )
        with new_loader(stream, num_workers=workers) as loader:
            if resume:
                loader.skip(max(0, 8 * len(loader) - 150))
                loader.load_state_dict(loader.state_dict())
            for _ in loader.batches(200 if resume else 1):
                waits.append(time.perf_counter() - start)
                time.sleep(STEP)
                start = time.perf_counter()
    peak, files = map(max, zip(*readings.values(), strict=True))
    return {"first": waits[0], "longest": max(waits[1:], default=0), "memory": peak, "files": files}


def _memory_and_files() -> tuple[int, int]:
    """The private memory of the rank with its workers, and the most files that one has open."""
    files = memory.tree_readings(os.getpid(), psutil.Process.num_fds)
    return memory.tree_total(os.getpid(), memory.private), max(files)
