"""`shardpipe index` beside `energon prepare`, each from nothing, on tars in the page cache."""

import json
import os
import tempfile
from dataclasses import replace
from pathlib import Path

from shardpipe.machine import usable_cores
from tools.benchmark.contenders import CONTENDERS
from tools.benchmark.data import index_command, prepare_command, write_shards
from tools.benchmark.job import Dataset, Failure
from tools.benchmark.launch import run_command
from tools.benchmark.results import Row, best_of, turns

ENERGON_WORKERS = 16  # its default


def compare_indexing(data: Dataset, names: list[str], rounds: int) -> list[Row]:
    # Start-up is the time for one sample: `--help` would leave out imports that the work needs.
    tiny = write_shards(data.folder.with_name("tiny"), [data.originals[0]], "jpg", shards=1)
    rows = [Row(name) for name in names]
    for row in rows:
        if missing := CONTENDERS[row.contender].missing():
            row.skipped = f"{' and '.join(missing)} not installed"
            continue
        with row.noting_failure():  # this warms up too
            counts = [usable_cores(), ENERGON_WORKERS] if row.contender == "energon" else [None]
            row.trial = {n: _index(data, n)["samples_per_second"] for n in counts}
            row.workers = best_of(row.trial)
    for row in turns(rows, rounds):
        if row.in_play:
            with row.noting_failure():
                start_up = _index(tiny, row.workers)["seconds"]
                row.runs.append(_index(data, row.workers) | {"start_up": start_up})
    return rows


def _index(data: Dataset, energon_workers: int | None) -> dict[str, float]:
    with tempfile.TemporaryDirectory(dir=data.folder.parent) as folder:
        for shard in map(Path, data.shards):  # links, since Energon writes beside the tars
            os.link(shard, Path(folder, shard.name))
        fresh = replace(data, folder=Path(folder))
        if energon_workers:
            process = run_command(prepare_command(fresh, energon_workers))
            info = json.loads(Path(folder, ".nv-meta", ".info.json").read_text())
            found = sum(info["shard_counts"].values())
        else:
            process = run_command(index_command(fresh))
            found = json.loads(fresh.manifest.read_text())["samples"]
    samples = len(data.shards) * len(data.originals)
    if found != samples:
        raise Failure(f"it indexed {found} samples of {samples}")
    return {
        "seconds": process.seconds,
        "samples_per_second": samples / process.seconds,
        "cpu_per_sample": process.cpu_seconds / samples,
        "peak_pss": max(pss for _, pss in process.memory),
    }
