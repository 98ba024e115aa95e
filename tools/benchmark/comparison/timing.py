"""What runs in a fresh process: one contender, checked and tried, or timed."""

import time
from collections.abc import Iterator
from contextlib import closing
from itertools import repeat

import psutil

from tools.benchmark.comparison.check import check
from tools.benchmark.comparison.job import Batch, Job
from tools.benchmark.contenders import Contender

EPOCHS = 3  # the fewest times that a timed run goes over all the originals
RATE = "samples_per_second"


def trial(
    contender: Contender, job: Job, seconds: float
) -> tuple[dict[int | None, float], dict[str, float] | None]:
    """Its samples a second with each count of workers, and its PSNR."""
    psnr, rates, counts = None, {}, contender.worker_counts(job)
    for workers in counts:
        with closing(contender.batches(job, workers)) as batches:
            if contender.fits and workers == counts[0]:
                psnr = check(batches, job)
            rates[workers] = _warm(batches, job, workers, seconds, 1)[RATE]
    return rates, psnr


def timed(contender: Contender, job: Job, workers: int | None, seconds: float) -> dict[str, float]:
    if job.step:
        alone = _warm(repeat({"txt": [""] * job.batch_size}), job, None, seconds / 2, epochs=0)
    with closing(contender.batches(job, workers)) as batches:
        figures = _warm(batches, job, workers, seconds, EPOCHS)
    if job.step:
        figures["slowdown"] = alone[RATE] / figures[RATE] - 1
    return figures


def consume(
    batches: Iterator[Batch], job: Job, turn: int, seconds: float, samples: int
) -> dict[str, float]:
    """Go on for at least so many seconds and samples, `turn` batches at a time."""
    count, cpu, start = 0, cpu_seconds(), time.perf_counter()
    while True:
        for _ in range(turn):
            batch = next(batches)
            count += batch.get("fitted", len(batch["txt"]))
            if job.step:
                job.step()
        elapsed = time.perf_counter() - start
        if elapsed >= seconds and count >= max(1, samples):
            return {RATE: count / elapsed, "cpu_per_sample": (cpu_seconds() - cpu) / count}


def _warm(
    batches: Iterator[Batch], job: Job, workers: int | None, seconds: float, epochs: int
) -> dict[str, float]:
    turn = workers or 1  # workers finish their batches in bursts, so only whole turns are timed
    next(batches)
    # Use up whatever was made ahead while the consumer was busy starting, or checking.
    consume(batches, job, turn, seconds / 4, samples=(2 * turn + 2) * job.batch_size)
    return consume(batches, job, turn, seconds, epochs * len(job.data.originals))


def cpu_seconds() -> float:
    root = psutil.Process()
    return sum(sum(process.cpu_times()[:4]) for process in [root, *root.children(recursive=True)])
