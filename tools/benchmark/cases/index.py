"""`shardpipe index` beside `energon prepare`, each from nothing, on tars in the page cache."""

import json
import os
import tempfile
from dataclasses import replace
from pathlib import Path

from tools.benchmark.comparison.compare import COLUMNS, ROUNDS, best_of, entered, ratio_columns
from tools.benchmark.comparison.indexes import energon_prepare, shardpipe_index
from tools.benchmark.comparison.timing import RATE
from tools.benchmark.data import PHOTOS, Dataset, find_jpegs, write_shards
from tools.benchmark.internals import usable_cores
from tools.benchmark.launch import Failure, run_command
from tools.benchmark.table import Figures, Row, Table, figure, take_rounds

SHARDS = 32
ENERGON_WORKERS = 16  # its default


def run(
    scratch: Path,
    photos: Path = PHOTOS,
    only: tuple[str, ...] = ("shardpipe", "energon"),
    rounds: int = ROUNDS,
) -> Table:
    originals = find_jpegs(photos)
    data = write_shards(scratch / "photos", originals, "jpg", SHARDS)
    # Start-up is the time for one sample: `--help` would leave out imports that the work needs.
    tiny = write_shards(scratch / "tiny", originals[:1], "jpg", shards=1)

    def measure(row: Row) -> Figures:
        start_up = _index(tiny, row["workers"])["seconds"]
        return _index(data, row["workers"]) | {"start_up": start_up}

    rows = list(map(entered, only))
    for row in rows:
        if row.in_play:
            with row.noting_failure():  # this trial warms up too
                counts = [usable_cores(), ENERGON_WORKERS] if row.name == "energon" else [None]
                rates = {workers: _index(data, workers)[RATE] for workers in counts}
                row.settings |= {"workers": best_of(rates), "trial": rates}
    take_rounds(rows, measure, rounds)
    times = {"Seconds": figure("seconds", ".2f"), "Start-up, s": figure("start_up", ".2f")}
    about = f"Indexing {len(originals) * SHARDS:,} photos in {SHARDS} tars."
    return Table(about, rows, COLUMNS | times | ratio_columns(rows))


def _index(data: Dataset, energon_workers: int | None) -> Figures:
    with tempfile.TemporaryDirectory(dir=data.folder.parent) as folder:
        for shard in map(Path, data.shards):  # links, since Energon writes beside the tars
            os.link(shard, Path(folder, shard.name))
        fresh = replace(data, folder=Path(folder))
        if energon_workers:
            process = run_command(*energon_prepare(fresh, energon_workers), watch=True)
            info = json.loads(Path(folder, ".nv-meta", ".info.json").read_text())
            found = sum(info["shard_counts"].values())
        else:
            process = run_command(*shardpipe_index(fresh), watch=True)
            found = json.loads(fresh.manifest.read_text())["samples"]
    samples = len(data.shards) * len(data.originals)
    if found != samples:
        raise Failure(f"it indexed {found} samples of {samples}")
    return {
        "seconds": process.seconds,
        RATE: samples / process.seconds,
        "cpu_per_sample": process.cpu_seconds / samples,
        "peak_pss": max(process.pss.values()),
    }
