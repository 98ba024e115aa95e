"""What runs in a loader's worker. It knows nothing of plan or position."""

import gc
import os
import pickle
import socket
import sys
import threading
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection
from queue import SimpleQueue
from typing import NamedTuple

import torch

from shardpipe.decode.draft import BatchResult, Draft
from shardpipe.errors import ShardpipeError
from shardpipe.runtime.maker import BatchMaker
from shardpipe.runtime.workers.channel import Channel
from shardpipe.runtime.workers.lifetime import hold_on
from shardpipe.runtime.workers.transport import Sender

Started = SimpleQueue[tuple[Sender, Callable[[], BatchResult]]]

_never_freed: list[object] = []
_drafts: dict[int, Draft] = {}  # that wait for spares


class HeldDraft(NamedTuple):
    """Stands for a draft that stays in its worker, so that the sound rows need not travel."""

    pid: int
    number: int


class Raised:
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
) -> None:
    """A worker's life. One thread starts jobs as they come; this one runs their transforms."""
    gc.freeze()  # a collection would copy the parent's pages, and free its CUDA tensors here
    hold_on(lifeline, trainer)
    torch.set_num_threads(1)
    _set_aside_pyav_scaler()
    channel = Channel(end)
    channel.send(b"")  # a sign of life
    started: Started = SimpleQueue()
    arguments = channel, slabs, new_maker(), started
    threading.Thread(target=_start_jobs, args=arguments, daemon=True).start()
    while True:
        _finish_job(*started.get())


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


def _finish_job(sender: Sender, finish: Callable[[], BatchResult]) -> None:
    try:
        made = finish()
        if made.draft:
            _drafts[id(made.draft)] = made.draft
            made = made._replace(draft=HeldDraft(os.getpid(), id(made.draft)))
        for output in sys.stdout, sys.stderr:  # what a transform printed would die with us
            if output and not output.closed:
                output.flush()
        sender.send(made)
    except ConnectionError:  # the parent is gone
        os._exit(1)
    except Exception as error:
        sender.send(Raised(error))
