"""A stand-in for a training step, which holds the GIL half of the time."""

import time
import timeit

from tools.benchmark.job import Step

SLICE = 0.004  # seconds; a real step lets go of the GIL many times, and must win it back


def step_of(seconds: float) -> Step:
    """A fixed amount of work, not of time, so that whatever gets in its way makes it longer."""
    spins = 100_000
    spin = min(timeit.repeat(lambda: _spin(spins), number=1, repeat=20)) / spins
    slices = max(1, round(seconds / 2 / SLICE))
    wait = seconds / 2 / slices
    return Step(slices, round(wait / spin), wait)


def take(step: Step) -> None:
    for _ in range(step.slices):
        _spin(step.spins)
        time.sleep(step.wait)  # for the accelerator


def _spin(spins: int) -> None:
    for _ in range(spins):
        pass
