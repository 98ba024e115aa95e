"""How much memory a process and its descendants take, in bytes."""

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import psutil


def rss(process: psutil.Process) -> int:
    """Resident memory, with shared pages in full. Only this one is quick to read."""
    return process.memory_info().rss


def pss(process: psutil.Process) -> int:
    """Resident memory, with each shared page divided among its sharers. Off Linux, the RSS."""
    return process.memory_full_info().pss if psutil.LINUX else rss(process)


def private(process: psutil.Process) -> int:
    """The PSS without mapped files, such as libraries and the index. It needs Linux."""
    lines = Path(f"/proc/{process.pid}/smaps_rollup").read_text().splitlines()
    return sum(1024 * int(line.split()[1]) for line in lines if line.startswith("Pss_Anon:"))


def tree_total(
    pid: int, gauge: Callable[[psutil.Process], int] = pss, with_root: bool = True
) -> int:
    """The sum of a gauge over a process and its descendants."""
    return sum(tree_readings(pid, gauge, with_root))


def tree_readings(
    pid: int, gauge: Callable[[psutil.Process], int], with_root: bool = True
) -> list[int]:
    """A gauge's reading for each process of a tree, less those that end before they are read."""
    readings = []
    with suppress(psutil.NoSuchProcess):
        root = psutil.Process(pid)
        for process in root.children(recursive=True) + [root] * with_root:
            with suppress(psutil.Error, OSError):
                readings.append(gauge(process))
    return readings
