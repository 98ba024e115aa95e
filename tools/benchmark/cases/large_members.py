"""Members of --megabytes that stay bytes, as videos do: CPU time, and the memory of a rank.

The transform is one that changes nothing. Memory is the peak over all processes and the spool,
less what the trainer had before the loop.
"""

import os
import random
import time
from itertools import product
from pathlib import Path
from typing import Any

import psutil

import shardpipe as sp
from tools.benchmark.data import write_tar
from tools.benchmark.internals import index_copies, memory, spooled_bytes
from tools.benchmark.launch import in_child
from tools.benchmark.store import LOCAL, REMOTE, serving_shard
from tools.benchmark.table import Figures, Row, Table, plain, ratios, spread, take_rounds

BATCH, SHARD_SAMPLES, SHARDS, STEPS = 2, 4, 32, 30
READ_AHEAD = 200_000_000
CPU = "CPU ms/sample"


def run(scratch: Path, megabytes: int = 50, rounds: int = 1) -> Table:
    def measure(row: Row) -> Figures:
        folder = scratch if row["shards"] == LOCAL else store.url
        manifest = scratch / f"{time.time_ns()}.json"
        index_copies(manifest, shard, [f"{folder}/{name}" for name in names])
        return in_child(_measured, manifest, row["transform"] == "yes", row["workers"])

    def of_none(row: Row) -> str:
        return spread(ratios(row, table[row["shards"], row["transform"], 0], CPU), ".2f")

    shard, names = scratch / "shard.tar", [f"{number:05}.tar" for number in range(SHARDS)]
    video = random.Random(0).randbytes(megabytes * 10**6)
    write_tar(shard, ((str(n), {"bin": video, "txt": b"caption"}) for n in range(SHARD_SAMPLES)))
    for name in names:
        os.link(shard, scratch / name)
    cases = product((LOCAL, REMOTE), ("no", "yes"), (0, "default"))
    table = {case: Row(shards=case[0], transform=case[1], workers=case[2]) for case in cases}
    with serving_shard(shard) as store:
        rows = take_rounds(list(table.values()), measure, rounds)
    about = f"Members of {megabytes} MB, in batches of {BATCH}, with read_ahead={READ_AHEAD:_}."
    return Table(about, rows, plain(rows) | {"CPU x no workers": of_none})


def _measured(manifest: Path, transform: bool, workers: int | str) -> Figures:
    options: dict[str, Any] = {"transform": dict} if transform else {}
    remote, root = sp.Remote(read_ahead=READ_AHEAD), psutil.Process()
    stream = sp.TrainStream(manifest, batch_size=BATCH, remote=remote, **options)
    before, peak = memory.pss(root), 0
    with sp.Loader(stream, num_workers=None if workers == "default" else 0) as loader:
        for _ in loader.batches(STEPS // 3):  # apart, since looking at memory takes CPU time
            time.sleep(0.2)  # a step, during which all that may run ahead does
            peak = max(peak, memory.tree_total(root.pid) + spooled_bytes(loader))
        start = _cpu_seconds(root)
        for _ in loader.batches(STEPS):
            pass
        time.sleep(0.5)  # so that as much has run ahead as at the start
        cpu = _cpu_seconds(root) - start
    return {CPU: 1000 * cpu / (STEPS * BATCH), "Memory, MB": (peak - before) / 1e6}


def _cpu_seconds(root: psutil.Process) -> float:
    return sum(sum(process.cpu_times()[:2]) for process in [root, *root.children()])
