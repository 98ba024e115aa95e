"""The loader's processes. They take turns by job, and know nothing of plan or position."""

import gc
import multiprocessing
import os
import pickle
import signal
import sys
import threading
import traceback
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from multiprocessing.connection import Connection
from queue import SimpleQueue
from typing import Any

import torch

from shardpipe.decode.job import Job, Made, Recipe
from shardpipe.decode.maker import Maker
from shardpipe.errors import ShardpipeError
from shardpipe.stream.transport import Receiver, Sender

FORK_PATIENCE = (5.0, 15.0, 60.0)  # seconds for a forked worker to show life, on each attempt


class Workers:
    """`arrive` is applied to each batch on a thread of the parent, ahead of the consumer."""

    def __init__(
        self,
        recipe: Recipe,
        new_maker: Callable[[Recipe], Maker],
        *,
        count: int,
        prefetch: int,
        start_method: str | None,
        arrive: Callable[[Any], Any],
    ) -> None:
        self.recipe = recipe
        self._workers: list[_Worker] = []
        context = multiprocessing.get_context(start_method)
        try:
            for _ in range(count):
                self._add(context, (new_maker, recipe, 8 + 4 * prefetch))
            for worker in self._workers:  # only now: threads and forks do not mix
                worker.listen(arrive)
        except BaseException:
            self.close()
            raise

    def start(self, job: Job) -> Callable[[], Made]:
        """Spares have the number of their batch, so they reach the worker that holds it."""
        return self._workers[job.number % len(self._workers)].start(job)

    def rest(self) -> None:
        for worker in self._workers:
            worker.rest()

    def close(self) -> None:
        for worker in self._workers:
            worker.process.kill()  # it has nothing to save
        for worker in self._workers:
            worker.close()

    def _add(self, context: Any, arguments: tuple[Any, ...]) -> None:
        """A fork never returns in the child if another thread held one of Python's own locks.

        The threads of a process group take one just after a collective, which is when trainers
        ask for a batch.
        """
        forked = context.get_start_method() == "fork"
        for seconds in FORK_PATIENCE:
            self._workers.append(worker := _Worker(context, (*arguments, forked)))
            if not forked or worker.greets_within(seconds):
                return
            worker.process.kill()
            self._workers.pop().close()
        raise ShardpipeError(
            f"A forked loader worker hung before it started, {len(FORK_PATIENCE)} times in a row. "
            'Some library in this process does not survive a fork: pass start_method="spawn".'
        )


class _Worker:
    """One worker, as the parent sees it."""

    def __init__(self, context: Any, arguments: tuple[Any, ...]) -> None:
        their_jobs, self._jobs = context.Pipe(duplex=False)
        self._results, their_results = context.Pipe()  # a socket, which can carry descriptors
        self._receiver = Receiver(self._results)
        self._awaited: SimpleQueue[Future[Made] | None] = SimpleQueue()
        self._thread: threading.Thread | None = None
        self.process = context.Process(
            target=_serve, args=(their_jobs, their_results, *arguments), daemon=True
        )
        with their_jobs, their_results:
            try:
                self.process.start()
            except (pickle.PicklingError, AttributeError, TypeError) as error:
                raise ShardpipeError(
                    f"Workers started by {context.get_start_method()} need transforms that can be "
                    f"pickled, such as a function at the top of a module: {error}"
                ) from error

    def greets_within(self, seconds: float) -> bool:
        if not self._results.poll(seconds):
            return False
        with suppress(EOFError):  # its death is reported in the turn of its first batch
            self._results.recv_bytes()
        return True

    def listen(self, arrive: Callable[[Any], Any]) -> None:
        self._thread = threading.Thread(
            target=self._collect, args=(arrive,), name="shardpipe-collect", daemon=True
        )
        self._thread.start()

    def start(self, job: Job) -> Callable[[], Made]:
        future: Future[Made] = Future()
        self._awaited.put(future)
        self._send(job)

        def finish() -> Made:
            try:
                return future.result()
            except _Died:
                raise self._obituary() from None

        return finish

    def rest(self) -> None:
        self._receiver.forget()
        self._send(None)

    def close(self) -> None:
        self.process.join()
        self._awaited.put(None)
        if self._thread and self._thread is not threading.current_thread():
            self._thread.join()
        self._jobs.close()
        self._results.close()
        self._receiver.forget()

    def _send(self, job: Job | None) -> None:
        with suppress(BrokenPipeError):  # its death is reported in the turn of the first lost batch
            self._jobs.send((job, self._receiver.returns()))

    def _collect(self, arrive: Callable[[Any], Any]) -> None:
        while future := self._awaited.get():
            try:
                future.set_result(self._receive(arrive))
            except Exception as error:
                future.set_exception(error)
            del future  # or this thread would hold the last batch of a pass

    def _receive(self, arrive: Callable[[Any], Any]) -> Made:
        try:
            body, buffers = self._receiver.receive()
        except (EOFError, OSError):
            raise _Died from None
        result: Made | _Raised = pickle.loads(body, buffers=buffers)
        if isinstance(result, _Raised):
            raise result.error from _WorkerTraceback(result.trace)
        return result._replace(batch=arrive(result.batch))

    def _obituary(self) -> ShardpipeError:
        self.process.join(5)
        code = self.process.exitcode
        if code is not None and code < 0:
            return ShardpipeError(
                f"Loader worker {self.process.pid} was killed by {signal.Signals(-code).name}. The "
                "usual cause is that the machine or container ran out of memory: lower "
                "num_workers, prefetch or batch_size."
            )
        return ShardpipeError(
            f"Loader worker {self.process.pid} exited with status {code}; see its output above. "
            "Unless workers are forked, they import your script again, so its top-level code "
            'must stand under `if __name__ == "__main__":`.'
        )


class _Died(Exception):
    pass


class _WorkerTraceback(Exception):
    pass


class _Raised:
    """An exception on its way to the parent. Any class but ours might not survive pickling."""

    def __init__(self, error: BaseException) -> None:
        ours = isinstance(error, ShardpipeError)
        self.error = ShardpipeError(str(error) if ours else f"A loader worker raised {error!r}.")
        self.trace = "\n" + "".join(traceback.format_exception(error))


def _serve(
    jobs: Connection,
    results: Connection,
    new_maker: Callable[[Recipe], Maker],
    recipe: Recipe,
    slabs: int,
    greet: bool,
) -> None:
    """A worker's life. One thread starts jobs as they come; this one runs their transforms."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the parent, which then stops us
    signal.signal(signal.SIGTERM, signal.SIG_DFL)  # a trainer's handler would save a checkpoint
    gc.freeze()  # a collection would copy the parent's pages, and free its CUDA tensors here
    torch.set_num_threads(1)
    if greet:
        results.send_bytes(b"")
    started: SimpleQueue[tuple[Sender, Callable[[], Made]]] = SimpleQueue()
    arguments = jobs, lambda: Sender(results, slabs), new_maker(recipe), started
    threading.Thread(target=_start_jobs, args=arguments, daemon=True).start()
    threading.Thread(target=_end_with_parent, daemon=True).start()
    while True:
        _finish_job(*started.get())


def _start_jobs(
    jobs: Connection,
    new_sender: Callable[[], Sender],
    maker: Maker,
    started: SimpleQueue[tuple[Sender, Callable[[], Made]]],
) -> None:
    sender = new_sender()
    try:
        while True:
            job, returned = jobs.recv()
            sender.take_back(returned)
            if job:
                started.put((sender, maker.start(job, sender.allocate)))
            else:
                maker.rest()
                sender.close()
                sender = new_sender()
    except (EOFError, ConnectionError):  # the parent is gone
        pass
    except BaseException:
        traceback.print_exc()
    os._exit(1)


def _end_with_parent() -> None:
    """Forked siblings hold our pipes open, so a closed pipe is no sure sign of a dead parent."""
    parent, parent_id = multiprocessing.parent_process(), os.getppid()
    assert parent
    while parent.is_alive() and os.getppid() == parent_id:
        parent.join(1)
    os._exit(1)


def _finish_job(sender: Sender, finish: Callable[[], Made]) -> None:
    try:
        made = finish()
        for output in sys.stdout, sys.stderr:  # what a transform printed would die with us
            if output and not output.closed:
                output.flush()
        sender.send(made)
    except ConnectionError:  # the parent is gone
        os._exit(1)
    except Exception as error:
        sender.send(_Raised(error))
