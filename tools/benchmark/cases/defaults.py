"""A Loader's defaults on many simulated cores, beside a DataLoader with a worker for each.

The process is told that it has --cores, and the transform sleeps, so it needs no real core. What is
left of the work does, and so the samples are only labels. Training is timed once it runs steadily.
Validation is timed over whole passes, with the start and end of its workers. Memory is the
PSS of all processes together, with their queues full.
"""

import os
import time
from collections.abc import Callable, Iterable
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any
from unittest.mock import patch

import psutil
from torch.utils.data import DataLoader, Dataset

import shardpipe as sp
from tools.benchmark.data import write_tar
from tools.benchmark.internals import memory
from tools.benchmark.launch import Failure, in_child
from tools.benchmark.table import Figures, Row, Table, take_rounds

BATCH = 32
PASSES = 2


def run(
    scratch: Path,
    only: tuple[str, ...] = ("training", "validation"),
    cores: tuple[int, ...] = (16, 64),
    sleep_ms: float = 4,
    batches: int = 12,
    rounds: int = 1,
) -> Table:
    """`batches` is for each core."""
    for count in cores:
        labels = ((f"{n:06}", {"cls": b"%d" % n}) for n in range(count * batches * BATCH))
        write_tar(scratch / f"{count}.tar", labels)
        sp.build_manifest(str(scratch / f"{count}.tar"), scratch / f"{count}.json")

    def measure(row: Row) -> Figures:
        setting = row["job"], row["cores"], row["loader"]
        return in_child(_measure, scratch / f"{row['cores']}.json", *setting, sleep_ms / 1000)

    loaders = "shardpipe", "DataLoader"
    rows = [Row(job=j, cores=c, loader=name) for j in only for c in cores for name in loaders]
    about = f"A transform that sleeps {sleep_ms:g} ms; {batches} batches of {BATCH} for each core."
    return Table(about, take_rounds(rows, measure, rounds))


def _measure(manifest: Path, job: str, cores: int, name: str, seconds: float) -> Figures:
    transform, samples = partial(_sleep, seconds), len(sp.Dataset(manifest))
    with (
        patch("os.sched_getaffinity", lambda _: set(range(cores))),
        patch("os.cpu_count", lambda: cores),
    ):
        loader: Iterable[Any]
        if name == "shardpipe":
            kind = sp.TrainStream if job == "training" else sp.ValStream
            loader = sp.Loader(kind(manifest, batch_size=BATCH, transform=transform))
        else:
            length = samples * (10 if job == "training" else 1)
            loader = DataLoader(_Labels(length, transform), BATCH, num_workers=cores)
        if job == "training":
            batches = iter(loader.batches(10**9) if isinstance(loader, sp.Loader) else loader)
            _count(islice(batches, 4 * cores))
            rate = _rate(lambda: _count(islice(batches, samples // BATCH)), samples)
        else:
            rate = _rate(lambda: sum(_count(loader) for _ in range(PASSES)), PASSES * samples)
            batches = iter(loader)  # once more, for the memory
        _count(islice(batches, 2 * cores))
        time.sleep(3 * BATCH * seconds)  # behind a model the queues are full
        workers, pss = len(psutil.Process().children()), memory.tree_total(os.getpid())
    return {"Samples/s": rate, "Workers": workers, "Memory, MiB": pss / 2**20}


def _rate(take: Callable[[], int], expected: int) -> float:
    start = time.perf_counter()
    if (count := take()) != expected:
        raise Failure(f"{count:,} samples came, and not {expected:,}")
    return count / (time.perf_counter() - start)


def _count(batches: Iterable[Any]) -> int:
    return sum(len(batch["cls"]) for batch in batches)


def _sleep(seconds: float, sample: dict[str, Any]) -> dict[str, Any]:
    time.sleep(seconds)
    return sample


class _Labels(Dataset[dict[str, Any]]):
    """It reads nothing, which favours the DataLoader."""

    def __init__(self, length: int, transform: Callable[[dict[str, Any]], dict[str, Any]]) -> None:
        self._length, self._transform = length, transform

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, index: int) -> dict[str, Any]:
        return self._transform({"cls": index})
