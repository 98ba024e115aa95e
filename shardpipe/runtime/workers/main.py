"""What runs in a loader's worker, which knows nothing of plan or position, and how long it lives.

Its life is tied to the trainer's, and to nothing else. Schedulers signal a whole process group, and
a trainer may need batches for a while after that. So a worker sits out every signal that it can. It
dies when the trainer's end of a pipe, the lifeline, closes.
"""

import fcntl
import gc
import operator
import os
import pickle
import signal
import socket
import sys
import threading
import traceback
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from queue import SimpleQueue
from typing import Any, NamedTuple

import psutil
import torch

from shardpipe.decode.draft import Draft
from shardpipe.errors import ShardpipeError
from shardpipe.runtime.maker import BatchMaker, Finish
from shardpipe.runtime.workers.snapshot import Snapshot
from shardpipe.runtime.workers.transport import Channel, Sender
from shardpipe.stopwatch import Stopwatch
from shardpipe.waiting import start_thread

# After a fault of its own a process cannot go on. `abort` ends it whatever the handler.
_FAULTS = {getattr(signal, f"SIG{name}") for name in ("SEGV", "BUS", "FPE", "ILL", "TRAP", "SYS")}
_OUTSIDE = signal.valid_signals() - _FAULTS - {signal.SIGKILL, signal.SIGSTOP}

_lifelines: "weakref.WeakSet[Connection]" = weakref.WeakSet()  # the trainer's ends
_never_freed: list[object] = []
_drafts: dict[int, Draft] = {}  # that wait for spares

Started = SimpleQueue[tuple[Sender, Finish]]


class HeldDraft(NamedTuple):
    """Stands for a draft that stays in its worker, so that the sound rows need not travel."""

    pid: int
    number: int


class WorkerError:
    """An exception on its way to the parent. Any class but ours might not survive pickling."""

    def __init__(self, error: BaseException) -> None:
        ours = isinstance(error, ShardpipeError)
        self.error = ShardpipeError(str(error) if ours else f"A loader worker raised {error!r}.")
        self.trace = "\n" + "".join(traceback.format_exception(error))


def serve(
    end: socket.socket,
    lifeline: Connection,
    trainer: int,
    new_maker: Callable[[], BatchMaker],
    slabs: int,
    snapshot: Snapshot | None,
) -> None:
    """A worker's life. One thread starts jobs as they come; this one runs their transforms."""
    gc.freeze()  # a collection would copy the parent's pages, and free its CUDA tensors here
    _tie_to_trainer(lifeline, trainer)
    torch.set_num_threads(1)
    _set_aside_pyav_scaler()
    channel = Channel(end)
    channel.send(b"")  # a sign of life
    started: Started = SimpleQueue()
    stopwatch = Stopwatch()
    start_thread("jobs", stopwatch.run, _start_jobs, channel, slabs, new_maker(), started)
    while True:
        stopwatch.run(_finish_job, *started.get(), stopwatch, snapshot)


def _set_aside_pyav_scaler() -> None:
    """PyAV keeps a scaler for each thread, and a forked one waits for threads that are gone.

    Freeing it would wait for them too. PyAV has no public way to it, and makes a new one by itself.
    """
    kept = getattr(sys.modules.get("av.video.frame"), "_thread_local", None)
    if isinstance(kept, threading.local):
        _never_freed.extend(vars(kept).values())
        vars(kept).clear()


def _start_jobs(channel: Channel, slabs: int, maker: BatchMaker, started: Started) -> None:
    sender = Sender(channel, slabs)
    try:
        while True:
            job, held, returned = pickle.loads(channel.receive()[0])
            sender.take_back(returned)
            if job:
                draft = _drafts.pop(held.number) if held else None
                started.put((sender, maker.start(job, draft, sender.buffers)))
            else:
                maker.rest()
                sender.close()
                sender = Sender(channel, slabs)
    except (EOFError, ConnectionError):  # the parent is gone
        pass
    except BaseException:
        traceback.print_exc()
    os._exit(1)


def _finish_job(
    sender: Sender, finish: Finish, stopwatch: Stopwatch, snapshot: Snapshot | None
) -> None:
    try:
        made = finish()
        if snapshot:
            snapshot.check()
        if made.draft:
            _drafts[id(made.draft)] = made.draft
            made = made._replace(draft=HeldDraft(os.getpid(), id(made.draft)))
        for output in sys.stdout, sys.stderr:  # what a transform printed would die with us
            if output and not output.closed:
                output.flush()
        sender.send((made, stopwatch.take()))
    except ConnectionError:  # the parent is gone
        os._exit(1)
    except Exception as error:
        sender.send(WorkerError(error))


def new_lifeline() -> tuple[Connection, Connection]:
    """The worker's end, and the trainer's, which no forked child keeps."""
    theirs, ours = Pipe(duplex=False)
    _lifelines.add(ours)
    return theirs, ours


def arm_lifeline(theirs: Connection, worker: int) -> None:
    """Have Linux kill the worker when the pipe closes, even while it is stuck with the GIL.

    PR_SET_PDEATHSIG would go by the thread that started the worker, or by the fork server.
    """
    if sys.platform == "linux":
        with suppress(OSError):  # it is dead already, or a sandbox leaves this to `_end_with`
            fcntl.fcntl(theirs, fcntl.F_SETOWN, worker)
            fcntl.fcntl(theirs, fcntl.F_SETSIG, signal.SIGKILL)
            fcntl.fcntl(theirs, fcntl.F_SETFL, os.O_ASYNC)


@contextmanager
def block_signals() -> Iterator[None]:
    """A child that is forked in here gets no signal before it calls `_tie_to_trainer`."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, ())
    try:
        signal.pthread_sigmask(signal.SIG_BLOCK, _OUTSIDE)
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


class BlockingName(str):
    """A process name that blocks signals in the process that unpickles it.

    It is all of ours that a spawned worker reads before it imports the trainer's script, which
    takes seconds and may install handlers. A mask cannot be inherited through the fork server.
    """

    def __reduce__(self) -> tuple[Any, ...]:
        return operator.getitem, ((_Block(), str(self)), 1)


class _Block:
    def __reduce__(self) -> tuple[Any, ...]:
        return signal.pthread_sigmask, (signal.SIG_BLOCK, _OUTSIDE)


def _tie_to_trainer(lifeline: Connection, trainer: int) -> None:
    """Called by a new worker, on its main thread."""
    signal.set_wakeup_fd(-1)  # or the trainer's event loop would hear of our signals
    for number in _FAULTS:
        if callable(signal.getsignal(number)):
            signal.signal(number, signal.SIG_DFL)
    for number in _OUTSIDE:
        if number == signal.SIGCHLD:
            signal.signal(number, signal.SIG_DFL)
        elif number in (signal.SIGINT, signal.SIGTTIN, signal.SIGTTOU):  # a terminal's
            signal.signal(number, signal.SIG_IGN)
        elif signal.getsignal(number) != signal.SIG_IGN:
            # SIG_IGN would pass on to a program that a transform starts, and may need to stop.
            signal.signal(number, _sit_out)
            signal.siginterrupt(number, False)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, _OUTSIDE)
    os.register_at_fork(after_in_child=_open_to_signals)
    start_thread("lifeline", _end_with, lifeline, trainer)


def _open_to_signals() -> None:
    """In a child that a transform forks, which is the transform's to stop."""
    for number in _OUTSIDE:
        if signal.getsignal(number) is _sit_out:
            signal.signal(number, signal.SIG_DFL)


def _sit_out(*_: object) -> None:
    pass


def _end_with(lifeline: Connection, trainer: int) -> None:
    """A child that C code has forked may hold the pipe open, so the process is watched too."""
    while not lifeline.poll(1) and psutil.pid_exists(trainer):
        pass
    os._exit(1)


def _close_lifelines() -> None:
    while _lifelines:
        _lifelines.pop().close()


os.register_at_fork(after_in_child=_close_lifelines)
