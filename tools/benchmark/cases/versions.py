"""This code against other versions of it: the CPU time of a photo, and the share under the GIL.

`--against` takes folders that each hold a `shardpipe` package, as `git worktree add` makes them.
The versions take turns, each in a fresh process, with no workers and one thread. All read the same
tars, and a version whose first batches are not the same as ours, bit for bit, fails.
"""

import gc
import hashlib
import sys
import time
from importlib import import_module
from itertools import islice
from pathlib import Path
from typing import Any

from tools.benchmark.data import PHOTOS, find_jpegs, write_shards
from tools.benchmark.gil_share import compile_sampler, measure_gil_share
from tools.benchmark.launch import ROOT, Failure, in_child
from tools.benchmark.table import Figures, Row, Table, plain, ratios, spread, take_rounds

CPU = "CPU, µs/sample"
COMPARED = 4  # batches, which also warm up


def run(
    scratch: Path,
    against: tuple[Path, ...] = (),
    only: tuple[str, ...] = ("random-crop", "photos-512"),
    photos: Path = PHOTOS,
    samples: int = 2000,
    rounds: int = 3,
) -> Table:
    shards = write_shards(scratch / "photos", find_jpegs(photos), "jpg").shards
    sampler, digests = compile_sampler(scratch), dict[str, str]()
    folders = {"this": ROOT} | {folder.name: folder.resolve() for folder in against}
    rows = [Row(job=job, version=version) for job in only for version in folders]
    ours = {row["job"]: row for row in rows if row["version"] == "this"}

    def measure(row: Row) -> Figures:
        job, folder = row["job"], folders[row["version"]]
        if not (result := in_child(_measure, folder, job, shards, sampler, samples)):
            row.skipped = "it has no such crop"
            return {}
        digest, figures = result
        if digests.setdefault(job, digest) != digest:
            raise Failure("its pixels differ")
        return figures

    take_rounds(rows, measure, rounds)
    columns = plain(rows)
    columns["CPU, x this"] = lambda row: spread(ratios(row, ours[row["job"]], CPU), ".2f")
    return Table(f"{samples:,} samples a round.", rows, columns)


def _measure(
    folder: Path, job: str, shards: list[str], sampler: Path, samples: int
) -> tuple[str, Figures] | None:
    sp = import_from(folder)
    import_module("torch").set_num_threads(1)  # as in a worker
    arguments: dict[str, Any] = {"batch_size": 16, "buckets": 512}
    if job == "random-crop":
        if not hasattr(sp, "RandomResizedCrop"):
            return None
        crop = sp.RandomResizedCrop()
        arguments = {"batch_size": 64, "buckets": ["224x224"], "crop": crop, "flip": True}
    sizes: list[int] = []
    with sp.Loader(sp.TrainStream(shards, **arguments), num_workers=0, threads=1) as loader:
        batches, digest = iter(loader.batches(10**9)), hashlib.sha256()
        for batch in islice(batches, COMPARED):
            digest.update(batch["image"].numpy().tobytes())
        gc.collect()  # or the one full collection that follows the imports would fall in the run

        def take() -> None:
            while sum(sizes) < samples:
                sizes.append(len(next(batches)["valid"]))

        start = time.process_time()
        share = measure_gil_share(sampler, take)
        cpu = 1e6 * (time.process_time() - start) / sum(sizes)
    figures = {CPU: cpu, "Under the GIL, µs/sample": share * cpu, "Under the GIL, %": 100 * share}
    return digest.hexdigest(), figures


def import_from(folder: Path) -> Any:
    """In place of our own package, which the benchmark has imported already."""
    if not (folder / "shardpipe").is_dir():
        raise Failure(f"{folder} holds no package shardpipe")
    for name in [name for name in sys.modules if name.partition(".")[0] == "shardpipe"]:
        del sys.modules[name]
    sys.path.insert(0, str(folder))
    return import_module("shardpipe")
