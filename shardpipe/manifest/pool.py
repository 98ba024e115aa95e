"""The processes that scan and verify shards side by side.

They are plain subprocesses. `multiprocessing` would either fork a trainer that has threads and a
GPU, or import the user's script again, which then needs a `__main__` guard.
"""

import os
import pickle
import shutil
import subprocess
import sys
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import ExitStack, suppress
from functools import cache
from multiprocessing.connection import Connection, Pipe
from queue import SimpleQueue
from typing import Any, Generic, TypeVar

from shardpipe.errors import ShardpipeError
from shardpipe.waiting import ThreadPool

_Input = TypeVar("_Input")
_Output = TypeVar("_Output")

_MAX_THREADS = 128  # over all workers, since each takes one of the parent's open files

_SERVE = f"import sys; sys.path = sys.argv[1:]; from {__name__} import _serve; _serve()"
_serving = threading.local()  # in a worker: each thread's connection to the parent


class WorkerDied(Exception):
    """The end of a worker amid a task. The caller knows what to call it, and the way out."""


class ProcessPool(Generic[_Input, _Output]):
    """Processes that each call `function` on tasks, up to `threads` at a time.

    They end at once, even amid a task, when the `with` block is left or their parent is killed. In
    the second case they also remove the folder `scratch`, since the parent no longer can.
    """

    def __init__(
        self,
        function: Callable[[_Input], _Output],
        workers: int,
        threads: int = 1,
        scratch: str | None = None,
    ) -> None:
        pickled = pickle.dumps(function)
        threads = max(1, min(threads, _MAX_THREADS // workers))
        self._idle: SimpleQueue[Connection] = SimpleQueue()
        self._processes: list[subprocess.Popen[bytes]] = []
        self._threads = ThreadPool(workers * threads, "pool")  # each waits for one task
        self._cleanup = ExitStack()
        with ExitStack() as on_failure:
            on_failure.push(self)
            connections: list[Connection] = []
            descriptors = [self._start(threads, connections) for _ in range(workers)]
            for thread in range(threads):  # so that a few tasks go to as many processes
                for connection in connections[thread::threads]:
                    self._idle.put(connection)
            for process, its_own in zip(self._processes, descriptors, strict=True):
                assert process.stdin
                with suppress(BrokenPipeError):  # its first task will say that it died
                    process.stdin.write(pickle.dumps((its_own, scratch, pickled)))
            on_failure.pop_all()

    def __enter__(self) -> "ProcessPool[_Input, _Output]":
        return self

    def __exit__(self, *_: object) -> None:
        with self._cleanup:
            for process in self._processes:
                process.kill()
            self._threads.close()

    def submit(self, task: _Input, answer: Callable[[Any], Any] | None = None) -> Future[_Output]:
        """`answer` runs in this process, whenever the task calls `ask_parent`.

        The future raises the task's `ShardpipeError`, or `WorkerDied`.
        """
        return self._threads.submit(self._run, task, answer)

    def _start(self, threads: int, ours: list[Connection]) -> list[int]:
        """Start a worker. Our ends of its connections go to `ours`, and its own are returned."""
        with ExitStack() as theirs:
            descriptors = []
            for _ in range(threads):
                near, far = Pipe()
                ours.append(self._cleanup.enter_context(near))
                descriptors.append(theirs.enter_context(far).fileno())
            process = subprocess.Popen(
                [sys.executable, "-c", _SERVE, *map(str, sys.path)],
                stdin=subprocess.PIPE,
                bufsize=0,
                pass_fds=descriptors,
                start_new_session=True,  # Ctrl-C is for the parent, which then stops them
            )
        self._processes.append(self._cleanup.enter_context(process))
        return descriptors

    def _run(self, task: _Input, answer: Callable[[Any], Any] | None) -> _Output:
        connection = self._idle.get()
        try:
            connection.send(task)
            kind, value = connection.recv()
            while kind == "question":
                connection.send(answer(value) if answer else None)
                kind, value = connection.recv()
        except (ConnectionError, EOFError):
            raise WorkerDied from None
        finally:
            self._idle.put(connection)
        if kind == "error":
            raise ShardpipeError(value)
        result: _Output = value
        return result


def ask_parent(question: object) -> Any:
    """For a task that needs what cannot be pickled, such as the caller's own function."""
    _serving.connection.send(("question", question))
    return _serving.connection.recv()


def _serve() -> None:
    """A worker's life. Its main thread only waits for the parent to go."""
    try:
        descriptors, scratch, pickled = pickle.load(sys.stdin.buffer)
    except (EOFError, pickle.UnpicklingError):  # it has gone already
        return
    loading, load = threading.Lock(), cache(pickle.loads)

    def call(task: object) -> object:
        with loading:  # in a task, so that a failure to load reaches the parent as any other
            function = load(pickled)
        return function(task)

    for descriptor in descriptors:
        os.set_inheritable(descriptor, False)
        threading.Thread(target=_run_tasks, args=(Connection(descriptor), call)).start()
    sys.stdin.buffer.read()  # nothing more is sent: it returns when the parent's end closes
    if scratch:
        shutil.rmtree(scratch, ignore_errors=True)
    os._exit(1)


def _run_tasks(connection: Connection, function: Callable[[object], object]) -> None:
    """Any other error is printed and closes the connection, which the parent takes for a death."""
    _serving.connection = connection
    with connection, suppress(ConnectionError, EOFError):
        while True:
            task = connection.recv()
            try:
                reply = "result", function(task)
            except ShardpipeError as error:
                reply = "error", str(error)
            connection.send(reply)
