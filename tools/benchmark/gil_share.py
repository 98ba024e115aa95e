"""The share of this process's CPU time in which a thread holds the GIL. Needs Linux and `cc`.

It samples CPU time and not the clock, so a thread that waits, for the GIL or for a core, does not
count. A sampler outside the process, such as py-spy, cannot tell the latter from work.
"""

import ctypes
import signal
import sys
from collections.abc import Callable
from pathlib import Path

from tools.benchmark.launch import Failure, run_command

TICK = 0.001  # seconds; the kernel rounds it up to its own


def compile_sampler(folder: Path) -> Path:
    if sys.platform != "linux":
        raise Failure("only Linux interrupts the very thread that uses the CPU")
    library = folder / "gil_share.so"
    run_command("cc", "-shared", "-fPIC", "-o", library, Path(__file__).with_suffix(".c"))
    return library


def measure_gil_share(sampler: Path, work: Callable[[], object]) -> float:
    library = ctypes.CDLL(str(sampler))
    ticks = (ctypes.c_long * 2).in_dll(library, "ticks")
    ticks[0] = ticks[1] = 0
    library.install()
    signal.setitimer(signal.ITIMER_PROF, TICK, TICK)
    try:
        work()
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
    return float(ticks[1] / max(1, sum(ticks)))
