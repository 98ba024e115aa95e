"""Workers sit out a scheduler's signals, and end with the trainer. Each has its own session."""

import ctypes
import multiprocessing
import os
import signal
import socket
import sys
import threading
import time
from contextlib import suppress

import psutil
import pytest
from support import run

import shardpipe as sp

SIGNALS = [signal.Signals[f"SIG{n}"] for n in ("TERM", "USR1", "HUP", "INT", "QUIT", "TSTP")]


def train(manifest, **arguments):
    stream = sp.TrainStream(manifest, batch_size=4, buckets=["32x32"], **arguments)
    return sp.Loader(stream, num_workers=1, start_method="fork")


def in_own_session(trainer):
    """The exit status of a forked trainer, which ends through the hook of `multiprocessing`."""
    process = multiprocessing.get_context("fork").Process(target=lambda: (os.setsid(), trainer()))
    process.start()
    deadline = time.monotonic() + 60
    while process.is_alive() and time.monotonic() < deadline:
        time.sleep(0.01)
    process.kill()
    return process.exitcode


@pytest.mark.parametrize("handlers", ["before", "after"])
def test_only_the_trainer_hears_a_signal_to_the_group(manifest, tmp_path, handlers):
    def trainer():
        woken, wake = socket.socketpair()
        wake.setblocking(False)

        def install():
            signal.set_wakeup_fd(wake.fileno())
            for number in SIGNALS:
                signal.signal(number, lambda *_: (tmp_path / str(os.getpid())).touch())

        if handlers == "before":
            install()
        os.register_at_fork(after_in_child=lambda: [signal.raise_signal(n) for n in SIGNALS])
        trainer.batches = iter(train(manifest))  # still running at the exit
        next(trainer.batches)
        install()
        for number in SIGNALS:
            os.killpg(os.getpid(), number)
        assert len([next(trainer.batches) for _ in range(8)]) == 8
        assert sorted(woken.recv(100)) == sorted(SIGNALS)

    assert in_own_session(trainer) == 0
    assert len(list(tmp_path.iterdir())) == 1


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere this needs the worker's GIL")
def test_a_worker_stuck_with_the_gil_dies_with_the_trainer_whatever_that_forked(manifest, tmp_path):
    stuck, tell = os.pipe()
    hold, release = os.pipe()

    def stick(sample):
        libc, pid = ctypes.PyDLL(None), b"%10d" % os.getpid()
        libc.write(tell, pid, len(pid))
        libc.sleep(200)

    def trainer():
        threading.Thread(target=list, args=(train(manifest, transform=stick),)).start()
        (tmp_path / "pid").write_bytes(os.read(stuck, 10))
        if not os.fork():  # a logger that outlives the trainer
            os.close(release)
            os.read(hold, 1)
            os._exit(0)
        os.kill(os.getpid(), signal.SIGKILL)

    try:
        assert in_own_session(trainer) == -signal.SIGKILL
        deadline = time.monotonic() + 60
        with suppress(psutil.NoSuchProcess):
            worker = psutil.Process(int((tmp_path / "pid").read_text()))
            while worker.status() != psutil.STATUS_ZOMBIE:
                assert time.monotonic() < deadline
                time.sleep(0.01)
    finally:
        for descriptor in stuck, tell, hold, release:
            os.close(descriptor)


def test_workers_outlive_the_thread_that_started_them(manifest):
    with train(manifest, batch_transform=lambda _: os.getpid()) as loader:
        pids = []
        (thread := threading.Thread(target=lambda: pids.extend(loader.batches(1)))).start()
        thread.join()
        assert list(loader.batches(8)) == pids * 8


def test_terminate_stops_a_worker(manifest):
    with train(manifest, batch_transform=lambda _: os.getpid()) as loader:
        [pid] = loader.batches(1)
        [worker] = (child for child in multiprocessing.active_children() if child.pid == pid)
        worker.terminate()
        worker.join(60)
        assert worker.exitcode is not None


SCRIPT = """
import multiprocessing, os, signal, sys

for number in signal.SIGTERM, signal.SIGUSR1:
    signal.signal(number, lambda *_: os.write(1, b"%d\\n" % os.getpid()))
if __name__ != "__main__":  # a worker, in the midst of its imports
    signal.raise_signal(signal.SIGUSR1)

import shardpipe as sp

if __name__ == "__main__":
    multiprocessing.set_forkserver_preload([])  # or, on Python 3.14, the server does the imports
    stream = sp.TrainStream(sys.argv[1], batch_size=4, buckets=["32x32"])
    batches = iter(sp.Loader(stream, num_workers=1, start_method="forkserver"))
    next(batches)
    os.killpg(os.getpid(), signal.SIGTERM)  # which ends the fork server
    for _ in range(12):
        next(batches)
"""


def test_a_worker_that_imports_the_trainers_handlers_runs_none(manifest, tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    done = run(sys.executable, tmp_path / "script.py", manifest, start_new_session=True)
    assert len(done.stdout.split()) == 1 and done.stderr == ""


def test_a_child_that_a_transform_forks_can_be_terminated(manifest):
    def fork_and_terminate(_):
        if not (child := os.fork()):
            signal.raise_signal(signal.SIGTERM)
            os._exit(0)
        return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])

    stream = sp.ValStream(
        manifest, batch_size=101, decode=False, batch_transform=fork_and_terminate
    )
    assert list(sp.Loader(stream, num_workers=1)) == [-signal.SIGTERM]
