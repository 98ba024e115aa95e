"""The life cycle of validation: many short passes, with training in between.

Five ways to run the same ValStream, each beside the same training loop:

    shardpipe  a Loader with its defaults: threads, unless a pass has over a second of work
    cached     the same, with Decode(cache=True); training does not use the cache
    workers    a Loader with --workers, which outlive a pass and then rest
    endless    one DataLoader iterator that never ends, and so prefetches the next pass
    rebuilt    a new DataLoader for every pass

Pictures are fitted to a square of --side. A sleep of --step-ms stands for the accelerator's
step. It leaves the cores idle, which favours prefetching.
"""

import io
import multiprocessing
import os
import time
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
from PIL import Image
from torch.utils.data import DataLoader, IterableDataset

import shardpipe as sp
from tools.benchmark.data import write_tar
from tools.benchmark.internals import memory
from tools.benchmark.launch import Failure, in_child
from tools.benchmark.table import Figures, Row, Table, plain, take_rounds

WAYS = "shardpipe", "cached", "workers", "endless", "rebuilt"


def run(
    scratch: Path,
    only: tuple[str, ...] = WAYS,
    epochs: int = 100,
    rounds: int = 3,
    samples: int = 128,
    batch_size: int = 16,
    side: int = 320,
    workers: int = 2,
    step_ms: float = 30,
) -> Table:
    if not workers or samples % (batch_size * workers):
        raise Failure("--samples must be a multiple of --batch-size x --workers, for `endless`.")
    write_tar(scratch / "data.tar", _pictures(samples))
    sp.build_manifest(str(scratch / "data.tar"), scratch / "data.json")
    options = {"batch_size": batch_size, "buckets": [f"{side}x{side}"]}
    setting = scratch / "data.json", options, samples, workers, epochs, step_ms / 1000
    rows = [Row(way=way) for way in only]
    take_rounds(rows, lambda row: in_child(_train, row["way"], *setting), rounds)

    def against_endless(row: Row) -> str:
        endless = rows[only.index("endless")].figures("Total, s") if "endless" in only else []
        return f"{median(row.figures('Total, s')) / median(endless):.2f}" if endless else ""

    columns = plain(rows) | {"Against endless": against_endless}
    return Table(f"{epochs} epochs of {samples} pictures, at {step_ms:g} ms a step.", rows, columns)


def _pictures(samples: int) -> Iterator[tuple[str, dict[str, bytes]]]:
    """JPEGs of a typical photo's size, with detail at several scales."""
    random = np.random.default_rng(0)
    for number in range(samples):
        coarse = Image.fromarray(random.integers(0, 224, (30, 40, 3), np.uint8))
        pixels = np.asarray(coarse.resize((640, 480), Image.Resampling.BILINEAR))
        grain, file = random.integers(0, 32, (480, 640, 1), np.uint8), io.BytesIO()
        Image.fromarray(pixels + grain).save(file, "JPEG", quality=85)
        yield f"{number:06}", {"jpg": file.getvalue()}


def _train(
    way: str,
    manifest: Path,
    options: dict[str, Any],
    samples: int,
    workers: int,
    epochs: int,
    step: float,
) -> Figures:
    counter = _Counter()
    decode = sp.Decode(cache=way == "cached")
    stream = sp.ValStream(manifest, decode=decode, batch_transform=counter, **options)
    train = sp.Loader(sp.TrainStream(manifest, **options), num_workers=workers)

    start = time.perf_counter()
    one_pass, validating = _passes(way, stream, workers), 0.0
    for _ in range(epochs):
        for _ in train:
            time.sleep(step)
        began, keys = time.perf_counter(), []
        for batch in one_pass():
            time.sleep(step / 3)  # a forward pass alone
            keys += batch["__key__"]
        validating += time.perf_counter() - began
        if not len(keys) == len(set(keys)) == samples:
            raise Failure("a pass did not have every sample once")
    total = time.perf_counter() - start

    del batch
    time.sleep(1)  # for prefetching to end
    held, pss = counter.made.value - epochs * len(stream), memory.tree_total(os.getpid())
    return {
        "Total, s": total,
        "Validating, s": validating,
        "Batches held": held,
        "Settled memory, MiB": pss / 2**20,
    }


def _passes(way: str, stream: sp.ValStream, workers: int) -> Callable[[], Iterable[Any]]:
    if way == "endless":
        batches = iter(DataLoader(_Repeated(stream), batch_size=None, num_workers=workers))
        return lambda: islice(batches, len(stream))
    if way == "rebuilt":
        return lambda: DataLoader(stream, batch_size=None, num_workers=workers)
    loader = sp.Loader(stream, num_workers=workers if way == "workers" else None)
    return lambda: loader


class _Repeated(IterableDataset[Any]):
    def __init__(self, stream: sp.ValStream) -> None:
        self.stream = stream

    def __iter__(self) -> Iterator[Any]:
        while True:
            yield from self.stream


class _Counter:
    """A batch_transform that counts the batches made, in whichever process."""

    def __init__(self) -> None:
        self.made = multiprocessing.Value("q", 0)

    def __call__(self, batch: Any) -> Any:
        with self.made.get_lock():
            self.made.value += 1
        return batch
