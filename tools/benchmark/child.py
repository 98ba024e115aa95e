"""What runs in a fresh process: one contender, checked and tried, or timed."""

import pickle
import sys
import time
from collections.abc import Iterator
from contextlib import closing
from itertools import repeat
from pathlib import Path

import psutil

from tools.benchmark.check import check
from tools.benchmark.contenders import Contender
from tools.benchmark.job import Batch, Job, Speed, Trial
from tools.benchmark.launch import family
from tools.benchmark.step import take

EPOCHS = 3  # the fewest times that a timed run goes over all the originals


def trial(contender: Contender, job: Job, counts: list[int | None], seconds: float) -> Trial:
    quality, rates = None, {}
    for workers in counts:
        with closing(contender.batches(job, workers)) as batches:
            if contender.fits and workers == counts[0]:
                quality = check(batches, job)
            rates[workers] = _warm(batches, job, workers, seconds, 1).samples_per_second
    return Trial(quality, rates)


def timed(contender: Contender, job: Job, workers: int | None, seconds: float) -> Speed:
    if job.step:
        alone = _warm(repeat({"txt": [""] * job.batch_size}), job, None, seconds / 2, epochs=0)
    with closing(contender.batches(job, workers)) as batches:
        speed = _warm(batches, job, workers, seconds, EPOCHS)
    if job.step:
        return speed._replace(slowdown=alone.samples_per_second / speed.samples_per_second - 1)
    return speed


def soak(
    contender: Contender, job: Job, seconds: float, parts: int
) -> list[tuple[float, Speed, float]]:
    """The start, speed and end of each part."""
    with closing(contender.batches(job, None)) as batches:
        next(batches)
        return [
            (time.time(), _consume(batches, job, 1, seconds, 0), time.time()) for _ in range(parts)
        ]


def _warm(
    batches: Iterator[Batch], job: Job, workers: int | None, seconds: float, epochs: int
) -> Speed:
    turn = workers or 1  # workers finish their batches in bursts, so only whole turns are timed
    next(batches)
    # Use up whatever was made ahead while the consumer was busy starting, or checking.
    _consume(batches, job, turn, seconds / 4, samples=(2 * turn + 2) * job.batch_size)
    return _consume(batches, job, turn, seconds, epochs * len(job.data.originals))


def _consume(batches: Iterator[Batch], job: Job, turn: int, seconds: float, samples: int) -> Speed:
    """Go on for at least so many seconds and samples."""
    count, cpu, start = 0, _cpu_seconds(), time.perf_counter()
    while True:
        for _ in range(turn):
            batch = next(batches)
            count += batch.get("fitted", len(batch["txt"]))
            if job.step:
                take(job.step)
        elapsed = time.perf_counter() - start
        if elapsed >= seconds and count >= max(1, samples):
            return Speed(count / elapsed, (_cpu_seconds() - cpu) / count)


def _cpu_seconds() -> float:
    return sum(sum(member.cpu_times()[:4]) for member in family(psutil.Process()))


if __name__ == "__main__":
    function, note = globals()[sys.argv[1]], Path(sys.argv[2])
    note.write_bytes(pickle.dumps(function(*pickle.loads(note.read_bytes()))))
