"""The default loader's memory on photos to 512, in each tenth of a run of --seconds."""

import time
from contextlib import closing
from pathlib import Path

from tools.benchmark.comparison.indexes import index_for
from tools.benchmark.comparison.job import Job, photo_job
from tools.benchmark.comparison.timing import RATE, consume
from tools.benchmark.contenders import CONTENDERS
from tools.benchmark.data import PHOTOS
from tools.benchmark.launch import run_function
from tools.benchmark.table import Figures, Row, Table


def run(scratch: Path, photos: Path = PHOTOS, seconds: float = 1800) -> Table:
    job, rows = photo_job(scratch, photos, 512), []
    index_for("shardpipe", job.data)
    tenths, process = run_function(_tenths, job, seconds, watch=True)
    for number, (start, figures, end) in enumerate(tenths, 1):
        so_far = [(when, pss) for when, pss in process.pss.items() if when <= end]
        within = [pss for when, pss in so_far if when >= start] or [so_far[-1][1]]
        rows.append(Row(tenth=number))
        rows[-1].runs.append({"Samples/s": figures[RATE], "Peak PSS, MB": max(within) / 1e6})
    return Table(f"{job} One run of {seconds:g} s.", rows)


def _tenths(job: Job, seconds: float) -> list[tuple[float, Figures, float]]:
    """The start, figures and end of each."""
    with closing(CONTENDERS["shardpipe"].batches(job, None)) as batches:
        next(batches)
        return [
            (time.time(), consume(batches, job, 1, seconds / 10, 0), time.time()) for _ in range(10)
        ]
