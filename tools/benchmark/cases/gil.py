"""How much a loader slows a training loop that holds the GIL half of the time.

The loop asks for half of what the slower loader supplies with the cores to itself.
"""

import time
import timeit
from dataclasses import replace
from functools import partial
from pathlib import Path

from tools.benchmark.comparison.compare import COLUMNS, ROUNDS, SECONDS, compare, tried
from tools.benchmark.comparison.job import photo_job
from tools.benchmark.data import PHOTOS
from tools.benchmark.launch import Failure
from tools.benchmark.table import Table, figure

SLICE = 0.004  # seconds; a real step lets go of the GIL many times, and must win it back


def run(
    scratch: Path,
    photos: Path = PHOTOS,
    only: tuple[str, ...] = ("shardpipe", "shardpipe-best", "dataloader"),
    rounds: int = ROUNDS,
    seconds: float = SECONDS,
) -> Table:
    job = photo_job(scratch, photos, 256)
    trials = [tried(name, job, seconds) for name in ("shardpipe", "dataloader")]
    if failed := next((row.failed for row in trials if row.failed), None):
        raise Failure(failed)
    step = job.batch_size / (min(row["trial"][row["workers"]] for row in trials) / 2)
    slices = max(1, round(step / 2 / SLICE))
    wait = step / 2 / slices
    # A fixed amount of work, not of time, so that whatever gets in its way makes it longer.
    one_spin = min(timeit.repeat(partial(_spin, 100_000), number=1, repeat=20)) / 100_000
    job = replace(job, step=partial(_step, slices, round(wait / one_spin), wait))
    rows = compare(dict.fromkeys(only, job), rounds, seconds)
    about = f"{job} A step takes {1000 * step:.0f} ms, half of it in Python."
    return Table(about, rows, COLUMNS | {"Slow-down": figure("slowdown", ".1%")})


def _step(slices: int, spins: int, wait: float) -> None:
    for _ in range(slices):
        _spin(spins)
        time.sleep(wait)  # for the accelerator


def _spin(spins: int) -> None:
    for _ in range(spins):
        pass
