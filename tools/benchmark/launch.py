"""Fresh processes, and a watch on their memory."""

import os
import pickle
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from functools import partial
from pathlib import Path
from threading import Event
from typing import NamedTuple, TypeVar

from tools.benchmark.internals import memory

ROOT = Path(__file__).parents[2]

T = TypeVar("T")


class Failure(Exception):
    """A measurement could not be made, or what it measured did not do the work."""


class Finished(NamedTuple):
    """What a process and its descendants took."""

    seconds: float
    cpu_seconds: float
    pss: dict[float, int]  # by the time of day; empty unless it was watched


def run_command(*command: object, watch: bool = False) -> Finished:
    """Run to the end, with an empty cache."""
    with tempfile.TemporaryDirectory() as scratch, tempfile.TemporaryFile("w+") as output:
        words, environment = list(map(str, command)), _environment(Path(scratch))
        cpu, start = _children_cpu(), time.perf_counter()
        with subprocess.Popen(
            words, stdin=subprocess.DEVNULL, stdout=output, stderr=output, env=environment
        ) as process:
            gauge = partial(memory.tree_total, process.pid)
            with watching(gauge) if watch else nullcontext(dict[float, int]()) as pss:
                try:
                    process.wait()
                    seconds = time.perf_counter() - start
                finally:
                    process.kill()
        if process.returncode:
            output.seek(0)
            raise Failure(output.read().strip() or f"exit status {process.returncode}")
        return Finished(seconds, _children_cpu() - cpu, pss)


def in_child(function: Callable[..., T], *arguments: object) -> T:
    """Call a function in a new interpreter, which inherits no heap and no import."""
    return run_function(function, *arguments)[0]


def run_function(
    function: Callable[..., T], *arguments: object, watch: bool = False
) -> tuple[T, Finished]:
    """As `in_child`, along with what the process took."""
    with tempfile.TemporaryDirectory() as scratch:
        call = Path(scratch, "call")
        call.write_bytes(pickle.dumps(partial(function, *arguments)))
        code = f"from {__name__} import answer; answer({str(call)!r})"
        finished = run_command(sys.executable, "-c", code, watch=watch)
        return pickle.loads(call.read_bytes()), finished


def answer(call: str) -> None:
    """In the child: replace a pickled call with its result."""
    Path(call).write_bytes(pickle.dumps(pickle.loads(Path(call).read_bytes())()))


@contextmanager
def watching(
    gauge: Callable[[], T], pause: float = 0.05, share: float = 0.02
) -> Iterator[dict[float, T]]:
    """A gauge's readings by the time of day, taken on a thread until the block ends.

    A look at memory walks page tables on the cores being measured, so the pause between looks
    grows until they take at most `share` of a core.
    """
    readings: dict[float, T] = {}
    ended = Event()

    def watch() -> None:
        while True:
            cpu, now = time.thread_time(), time.time()
            readings[now] = gauge()
            if ended.wait(max(pause, (time.thread_time() - cpu) / share)):
                return

    with ThreadPoolExecutor(1) as pool:
        watcher = pool.submit(watch)
        try:
            yield readings
        finally:
            ended.set()
        watcher.result()


def _environment(scratch: Path) -> dict[str, str]:
    # Of the peers, only Energon's storage client has telemetry, and only if its settings ask.
    (scratch / "msc.json").write_text('{"profiles": {}}')
    return os.environ | {
        "MSC_CONFIG": str(scratch / "msc.json"),
        "OTEL_SDK_DISABLED": "true",
        "PYTHONPATH": os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")])),
        "SHARDPIPE_CACHE": str(scratch / "cache"),
    }


def _children_cpu() -> float:
    times = os.times()
    return times.children_user + times.children_system
