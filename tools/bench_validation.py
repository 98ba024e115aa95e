"""The life cycle of validation: many short passes, with training in between.

Four ways to run the same ValStream, each in a fresh process beside the same training loop:

    shardpipe  a Loader with its defaults, which decodes on threads
    workers    a Loader with workers, which outlive a pass and then rest
    endless    one DataLoader iterator that never ends, and so prefetches the next pass
    rebuilt    a new DataLoader for every pass

A sleep stands for the accelerator's step. It leaves the cores idle, which favours prefetching.
"""

import argparse
import io
import json
import multiprocessing
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import webdataset
from PIL import Image
from torch.utils.data import DataLoader, IterableDataset

import shardpipe as sp

Passes = Callable[[], Iterable[Any]]


def ours(stream: sp.ValStream, workers: int | None) -> Passes:
    loader = sp.Loader(stream, num_workers=workers)
    return lambda: loader


def endless(stream: sp.ValStream, workers: int) -> Passes:
    batches = iter(DataLoader(Repeated(stream), batch_size=None, num_workers=workers))
    return lambda: islice(batches, len(stream))


def rebuilt(stream: sp.ValStream, workers: int) -> Passes:
    return lambda: DataLoader(stream, batch_size=None, num_workers=workers)


WAYS: dict[str, Callable[[sp.ValStream, int], Passes]] = {
    "shardpipe": lambda stream, _: ours(stream, None),
    "workers": ours,
    "endless": endless,
    "rebuilt": rebuilt,
}


class Repeated(IterableDataset[Any]):
    def __init__(self, stream: sp.ValStream) -> None:
        self.stream = stream

    def __iter__(self) -> Iterator[Any]:
        while True:
            yield from self.stream


class Counter:
    """A batch_transform that counts the batches made, in whichever process."""

    def __init__(self) -> None:
        self.made = multiprocessing.Value("q", 0)

    def __call__(self, batch: Any) -> Any:
        with self.made.get_lock():
            self.made.value += 1
        return batch


def measure(args: argparse.Namespace) -> dict[str, float]:
    same: dict[str, Any] = {"batch_size": args.batch_size, "buckets": [f"{args.side}x{args.side}"]}
    counter = Counter()
    stream = sp.ValStream(args.manifest, batch_transform=counter, **same)
    train = sp.Loader(sp.TrainStream(args.manifest, **same), num_workers=args.workers)

    start = time.perf_counter()
    one_pass, validating = WAYS[args.way](stream, args.workers), 0.0
    for _ in range(args.epochs):
        for _ in train:
            time.sleep(args.step_ms / 1000)
        began, keys = time.perf_counter(), []
        for batch in one_pass():
            time.sleep(args.step_ms / 3000)  # a forward pass alone
            keys += batch["__key__"]
        validating += time.perf_counter() - began
        if not len(keys) == len(set(keys)) == args.samples:
            sys.exit(f"{args.way}: a pass did not have every sample once.")
    total = time.perf_counter() - start

    del batch
    time.sleep(1)  # for prefetching to end
    held = counter.made.value - args.epochs * len(stream)
    return {"total": total, "validating": validating, "held": held, "memory": tree_memory()}


def tree_memory() -> float:
    """MiB in this process and its descendants. On Linux, PSS counts each shared page once."""
    tree = [psutil.Process(), *psutil.Process().children(recursive=True)]
    infos = [process.memory_full_info() for process in tree]
    return float(sum(getattr(info, "pss", info.uss) for info in infos) / 2**20)


def write_dataset(folder: Path, samples: int) -> Path:
    """JPEGs of a typical photo's size, with detail at several scales."""
    random = np.random.default_rng(0)
    with webdataset.TarWriter(str(folder / "data.tar")) as tar:
        for number in range(samples):
            coarse = Image.fromarray(random.integers(0, 224, (30, 40, 3), np.uint8))
            pixels = np.asarray(coarse.resize((640, 480), Image.Resampling.BILINEAR))
            grain, file = random.integers(0, 32, (480, 640, 1), np.uint8), io.BytesIO()
            Image.fromarray(pixels + grain).save(file, "JPEG", quality=85)
            tar.write({"__key__": f"{number:06}", "jpg": file.getvalue()})
    sp.build_manifest(str(folder / "data.tar"), folder / "data.json")
    return folder / "data.json"


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    for name, default, meaning in (
        ("epochs", 100, "passes in a run"),
        ("rounds", 3, "runs of each way, in turns, of which the median counts"),
        ("samples", 128, "pictures in the dataset"),
        ("batch-size", 16, "pictures in a batch"),
        ("side", 320, "of the square that pictures are fitted to"),
        ("workers", 2, "processes of each loader that has any"),
        ("step-ms", 30, "length of a training step"),
    ):
        parser.add_argument(f"--{name}", type=int, default=default, help=f"{meaning} ({default})")
    parser.add_argument("--way", choices=WAYS, help=argparse.SUPPRESS)
    parser.add_argument("--manifest", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if min(args.epochs, args.rounds, args.samples, args.batch_size, args.workers) < 1:
        parser.error("counts must be at least 1")
    if args.samples % (args.batch_size * args.workers):
        parser.error("the endless way needs --samples to be a multiple of --batch-size x --workers")
    if args.way:
        print(json.dumps(measure(args)))
        return

    runs: dict[str, list[dict[str, float]]] = {way: [] for way in WAYS}
    with tempfile.TemporaryDirectory() as folder:
        manifest = write_dataset(Path(folder), args.samples)
        for way in list(WAYS) * args.rounds:
            command = sys.executable, *sys.argv, f"--way={way}", f"--manifest={manifest}"
            runs[way].append(json.loads(subprocess.check_output(command)))

    medians = {
        way: {name: statistics.median(run[name] for run in done) for name in done[0]}
        for way, done in runs.items()
    }
    print(
        "| Way | Total, s | Against endless | Validating, s | Batches held | Settled memory, MiB |"
    )
    print("|---|---|---|---|---|---|")
    for way, m in medians.items():
        ratio = m["total"] / medians["endless"]["total"]
        print(
            f"| {way} | {m['total']:.1f} | {ratio:.2f} | {m['validating']:.1f} | {m['held']:.0f} "
            f"| {m['memory']:.0f} |"
        )


if __name__ == "__main__":
    main()
