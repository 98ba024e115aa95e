"""The loader's processes, as their parent sees them."""

import itertools
import multiprocessing.connection
import multiprocessing.util
import os
import pickle
import signal
import socket
import threading
import time
from collections.abc import Callable
from contextlib import nullcontext, suppress
from functools import partial
from operator import attrgetter
from queue import SimpleQueue
from typing import Any

import psutil

from shardpipe.decode.draft import BatchResult
from shardpipe.errors import ShardpipeError
from shardpipe.job import Job
from shardpipe.runtime.maker import BatchMaker, Finish
from shardpipe.runtime.memory import SENT_BYTES
from shardpipe.runtime.workers.main import (
    BlockingName,
    HeldDraft,
    WorkerError,
    arm_lifeline,
    block_signals,
    new_lifeline,
    serve,
)
from shardpipe.runtime.workers.snapshot import Snapshot
from shardpipe.runtime.workers.transport import Channel, Receiver
from shardpipe.stopwatch import Stage, add_seconds, timed, with_stopwatch
from shardpipe.waiting import Task, WaitReason, Watch, join, start_thread, wait_for

FORK_PATIENCE = (5.0, 15.0, 60.0)  # seconds for a forked worker to show life, on each attempt
MAX_DYING = 5.0  # seconds; even SIGKILL may have to wait for a disk
SERVER_GONE = 255  # the status given to a living worker once a signal has ended its fork server

_AFTER_FORK = (
    "A library that this process has used, such as PyAV or OpenCV, may not survive a fork: "
    'pass start_method="spawn".'
)
_IN_WORKER = "Look for a read or a transform that does not return."
_IN_IMPORT = "Unless workers are forked, they import your script again"
_START = WaitReason("the loader's workers to start", "See their output above.")


class Workers:
    """The executor that is a pool of worker processes, each with a `BatchMaker`.

    `arrive` is applied to each batch on a thread of the parent, ahead of the consumer.
    """

    def __init__(
        self,
        new_maker: Callable[[], BatchMaker],
        *,
        count: int,
        prefetch: int,
        start_method: str | None,
        arrive: Callable[[Any], Any],
        timeout: float | None,
        snapshot: Snapshot | None = None,
    ) -> None:
        self._workers: list[_Worker] = []
        self._turns = itertools.count(1)
        context = multiprocessing.get_context(start_method)
        new = partial(_Worker, context, new_maker, 8 + 4 * prefetch, snapshot)
        watch = Watch(timeout)
        try:
            if context.get_start_method() == "fork":
                with watch.during(_START):
                    self._fork(new, count)
            else:
                with watch.warning(), watch.during(_START):
                    self._spawn(new, count)
            for worker in self._workers:  # only now: threads and forks do not mix
                worker.listen(arrive)
        except BaseException:
            self.close()
            raise

    def start(self, job: Job, draft: HeldDraft | None = None) -> Finish:
        """Spares go to the worker that holds their draft.

        Other jobs go in turn to the least busy. Only as many workers are used as there are jobs
        under way, so that the others take no memory.
        """
        if draft:
            return next(w for w in self._workers if w.pid == draft.pid).start(job, draft)
        in_use = self._workers[: 1 + sum(map(attrgetter("jobs"), self._workers))]
        worker = min(in_use, key=attrgetter("jobs", "turn"))
        worker.turn = next(self._turns)
        return worker.start(job, None)

    def rest(self) -> None:
        for worker in self._workers:
            worker.rest()

    def close(self) -> None:
        for worker in self._workers:
            worker.kill()  # it has nothing to save
        for worker in self._workers:
            worker.close()

    def _fork(self, new: Callable[[], "_Worker"], count: int) -> None:
        """A fork never returns in the child if another thread held one of Python's own locks.

        The threads of a process group take one just after a collective, which is when trainers
        ask for a batch.
        """
        for _ in range(count):
            self._workers.append(new())
        for number in range(count):
            for attempt, seconds in enumerate(FORK_PATIENCE):
                if attempt:
                    self._workers[number].close()
                    self._workers[number] = new()
                if (worker := self._workers[number]).greets_within(seconds):
                    break
                if worker.has_ended():
                    raise worker.death_error()
            else:
                raise ShardpipeError(
                    f"A forked loader worker hung before it started, {len(FORK_PATIENCE)} times in "
                    "a row. Some library in this process does not survive a fork: pass "
                    'start_method="spawn".'
                )

    def _spawn(self, new: Callable[[], "_Worker"], count: int) -> None:
        """In its first moments a new Python is open to signals, so each gets a second chance."""
        for _ in range(count):
            self._workers.append(new())
        for number, worker in enumerate(self._workers):
            if not worker.greets_within(float("inf")):
                self._workers[number] = second = new()
                worker.close()
                if not second.greets_within(float("inf")):
                    raise second.death_error()


class _Worker:
    """One worker. Threads do the talking, so that it cannot block the trainer."""

    def __init__(self, context: Any, *arguments: Any) -> None:
        self._forked, self._greeted = context.get_start_method() == "fork", False
        self._end, their_end = socket.socketpair()
        their_lifeline, self._lifeline = new_lifeline()
        self._channel = Channel(self._end)
        self._receiver = Receiver(self._channel)
        self._outbox: SimpleQueue[bytes | None] = SimpleQueue()
        self._awaited: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
        self.jobs = 0  # whose batches the trainer has not yet taken
        self.turn = 0  # when it last got one
        self._threads: list[threading.Thread] = []
        self._process = context.Process(
            target=serve,
            args=(their_end, their_lifeline, os.getpid(), *arguments),
            name=BlockingName("shardpipe-worker"),
            daemon=True,
        )
        with their_end, their_lifeline, block_signals() if self._forked else nullcontext():
            try:
                self._process.start()
            except (pickle.PicklingError, AttributeError, TypeError) as error:
                self._channel.close()
                raise ShardpipeError(
                    f"Workers started by {context.get_start_method()} need transforms that can be "
                    "pickled, such as a function at the top of a module. The same goes for the "
                    f"functions of a Field: {error}"
                ) from error
            self.pid: int = self._process.pid
            arm_lifeline(their_lifeline, self.pid)
            # The exit hook of `multiprocessing` sends SIGTERM and waits, so this must come first.
            self.kill = multiprocessing.util.Finalize(self, self._process.kill, exitpriority=0)
            self._process.terminate = self._process.kill  # for whoever stops `active_children()`
        advice = f"{_IN_WORKER} {_AFTER_FORK}" if self._forked else _IN_WORKER
        self._reason = WaitReason(f"loader worker {self.pid}", advice)

    def greets_within(self, seconds: float) -> bool:
        deadline = time.monotonic() + seconds

        def settled(pause: float) -> bool:
            left = deadline - time.monotonic()
            if not multiprocessing.connection.wait([self._end], max(0, min(pause, left))):
                return left <= 0 or self.has_ended()
            try:
                self._channel.receive()
                self._greeted = True
            except (EOFError, ConnectionError):
                self._reap()
            return True

        advice = _AFTER_FORK if self._forked else f"{_IN_IMPORT}, which may be slow or stuck."
        wait_for(settled, WaitReason(f"loader worker {self.pid} to start", advice))
        return self._greeted

    def listen(self, arrive: Callable[[Any], Any]) -> None:
        self._arrive = arrive
        self._threads.append(start_thread("send", self._post))
        self._threads.append(start_thread("collect", self._collect))

    def start(self, job: Job, draft: HeldDraft | None) -> Finish:
        task: Task[BatchResult] = Task(self._reason)
        self._awaited.put(with_stopwatch(partial(self._settle, task)))
        self.jobs += 1
        self._send(job, draft)
        return partial(self._finish, task)

    def rest(self) -> None:
        self.jobs = 0
        self._receiver.forget()
        self._send(None)

    def close(self) -> None:
        self.kill()
        self._lifeline.close()  # which reaches a worker that has outlived its fork server, too
        self._reap()
        vars(self._process).pop("terminate", None)  # a cycle, which would keep its pipes open
        self._channel.shut()
        self._outbox.put(None)
        self._awaited.put(None)
        join(self._threads)
        self._channel.close()
        self._receiver.forget()

    def has_ended(self) -> bool:
        """Its socket does not tell, since a child of its own may hold that open."""
        if self._process.exitcode not in (None, SERVER_GONE):
            return True
        try:
            return psutil.Process(self.pid).status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    def death_error(self) -> ShardpipeError:
        code = self._reap()
        if code == -signal.SIGKILL:
            news = (
                "was killed by SIGKILL. The usual cause is that the machine or container ran out "
                "of memory: lower num_workers, prefetch or batch_size."
            )
        elif code is not None and code < 0:
            name = next((s.name for s in signal.Signals if s == -code), f"signal {-code}")
            news = (
                f"was ended by {name}. The usual cause is a crash in a decoder, or in a library "
                "that a transform calls: PYTHONFAULTHANDLER=1 shows where."
            )
            news += f" {_AFTER_FORK}" if self._forked else ""
        else:
            news = "ended" if code is None else f"exited with status {code}"
            news += "; see its output above."
            if not (self._forked or self._greeted):
                news += (
                    f" {_IN_IMPORT}, so its top-level code must stand under "
                    '`if __name__ == "__main__":`.'
                )
        return ShardpipeError(f"Loader worker {self.pid} {news}")

    def _reap(self) -> int | None:
        """Its exit status, if we may learn it. `join` would wait for its children too."""
        deadline = time.monotonic() + MAX_DYING
        while (code := self._process.exitcode) is None and time.monotonic() < deadline:
            if not psutil.pid_exists(self.pid):  # the fork server or the trainer has reaped it
                deadline = min(deadline, time.monotonic() + 0.2)
            time.sleep(0.002)
        return None if code is None else int(code)

    def _finish(self, task: Task[BatchResult]) -> BatchResult:
        def done(seconds: float) -> bool:
            if not task.done_within(seconds) and self.has_ended():
                self._channel.shut()  # what it has sent can still be read
            return task.done()

        wait_for(done, self._reason)
        self.jobs -= 1
        try:
            return task.result()
        except _Died:
            raise self.death_error() from None

    def _send(self, job: Job | None, draft: HeldDraft | None = None) -> None:
        self._outbox.put(pickle.dumps((job, draft, self._receiver.returns())))

    def _post(self) -> None:
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGPIPE])  # a trainer may let it kill
        with suppress(OSError):  # its death is reported in the turn of the first lost batch
            while message := self._outbox.get():
                self._channel.send(message)

    def _collect(self) -> None:
        while settle := self._awaited.get():
            settle()
            del settle  # or this thread would hold the last batch of a pass

    def _settle(self, task: Task[BatchResult]) -> None:
        try:
            task.set_result(self._receive())
        except Exception as error:
            task.set_exception(error)
            del task  # the error's traceback holds this frame

    @timed(Stage.COPYING)
    def _receive(self) -> BatchResult:
        try:
            message: tuple[BatchResult, dict[Stage, float]] | WorkerError = self._receiver.receive()
        except (EOFError, ConnectionError):
            raise _Died from None
        if isinstance(message, WorkerError):
            raise message.error from _WorkerTraceback(message.trace)
        result, seconds = message
        add_seconds(seconds)
        counts = {**result.counts, SENT_BYTES: self._receiver.last_bytes}
        return result._replace(batch=self._arrive(result.batch), counts=counts)


class _Died(Exception):
    pass


class _WorkerTraceback(Exception):
    pass
