"""Fresh processes, and their memory as seen from outside."""

import os
import pickle
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from threading import Event
from typing import Any, NamedTuple

import psutil

from tools.benchmark.job import Failure

ROOT = Path(__file__).parents[2]
WATCH_SHARE = 0.02  # of a core: a look at PSS walks page tables, on the cores being measured


class Finished(NamedTuple):
    seconds: float
    cpu_seconds: float
    memory: list[tuple[float, int]]  # the time of day, and PSS over all its processes


def run_command(command: list[str]) -> Finished:
    """Run to the end, with an empty cache."""
    with tempfile.TemporaryDirectory() as scratch, tempfile.TemporaryFile("w+") as output:
        environment = _environment(Path(scratch))
        cpu, start = _children_cpu(), time.perf_counter()
        with (
            subprocess.Popen(
                command, stdin=subprocess.DEVNULL, stdout=output, stderr=output, env=environment
            ) as process,
            ThreadPoolExecutor(1) as watcher,
        ):
            ended = Event()
            memory = watcher.submit(_watch, psutil.Process(process.pid), ended)
            try:
                process.wait()
                seconds = time.perf_counter() - start
            finally:
                ended.set()
                process.kill()
        if process.returncode:
            output.seek(0)
            raise Failure(output.read().strip() or f"exit status {process.returncode}")
        return Finished(seconds, _children_cpu() - cpu, memory.result())


def in_child(function: str, *arguments: object) -> tuple[Any, Finished]:
    """Call a function of `child` in a new interpreter."""
    with tempfile.TemporaryDirectory() as scratch:
        note = Path(scratch, "note")
        note.write_bytes(pickle.dumps(arguments))
        finished = run_command([sys.executable, "-m", "tools.benchmark.child", function, str(note)])
        return pickle.loads(note.read_bytes()), finished


def family(process: psutil.Process) -> list[psutil.Process]:
    return [process, *process.children(recursive=True)]


def _environment(scratch: Path) -> dict[str, str]:
    # Of the peers, only Energon's storage client has telemetry, and only if its settings ask.
    (scratch / "msc.json").write_text('{"profiles": {}}')
    return os.environ | {
        "MSC_CONFIG": str(scratch / "msc.json"),
        "OTEL_SDK_DISABLED": "true",
        "PYTHONPATH": os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")])),
        "SHARDPIPE_CACHE": str(scratch / "cache"),
    }


def _watch(process: psutil.Process, ended: Event) -> list[tuple[float, int]]:
    looks = []
    while True:
        cpu = time.thread_time()
        looks.append((time.time(), _pss(process)))
        if ended.wait(max(0.05, (time.thread_time() - cpu) / WATCH_SHARE)):
            return looks


def _pss(process: psutil.Process) -> int:
    total = 0
    with suppress(psutil.Error):
        for member in family(process):
            with suppress(psutil.Error):  # it has just ended
                memory = member.memory_full_info()
                total += getattr(memory, "pss", memory.uss)  # only Linux has PSS
    return total


def _children_cpu() -> float:
    times = os.times()
    return times.children_user + times.children_system
