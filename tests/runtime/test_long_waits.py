"""A stuck or dead worker, read, store or transform is named, and costs no sample."""

import multiprocessing
import os
import signal
import sys
import threading
import time
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
from support import valid_keys

import shardpipe as sp
from shardpipe import waiting
from shardpipe.runtime.workers import pool
from shardpipe.storage.reader import Reader


def train(manifest, **arguments):
    return sp.TrainStream(manifest, batch_size=4, buckets=["32x32"], **arguments)


@pytest.fixture
def disk(monkeypatch):
    """Reads block until the event is set."""
    answers = threading.Event()
    for name in "read", "read_all":
        real = getattr(Reader, name)
        monkeypatch.setattr(Reader, name, lambda *a, real=real: answers.wait() and real(*a))
    yield answers
    answers.set()


@pytest.fixture
def skip_time(monkeypatch):
    """Puts the clock of all waits forward by 100 s, in forked workers too."""
    skipped = multiprocessing.RawValue("d", 0)
    clock = SimpleNamespace(monotonic=lambda: time.monotonic() + skipped.value)
    monkeypatch.setattr(waiting, "time", clock)
    return lambda: setattr(skipped, "value", skipped.value + 100)


@pytest.fixture
def once_warned(caplog, monkeypatch):
    """Has an action follow the first warning with certain words. Warnings come soon."""
    monkeypatch.setattr(waiting, "WARN_AFTER", 0.05)
    monkeypatch.setattr(waiting, "MAX_CLOSING", 0.05)
    actions = {}

    def hear(record):
        for words in list(actions):
            if words in record.getMessage():
                actions.pop(words)()
        return True

    monkeypatch.setattr(waiting.log, "filters", [hear])
    return actions.__setitem__


def test_a_stuck_worker_is_named_with_its_keys_and_loses_nothing(
    manifest, once_warned, skip_time, caplog
):
    first, second = (
        batch["__key__"] for batch in sp.Loader(train(manifest), num_workers=0).batches(2)
    )

    def stick(sample):
        time.sleep(100 if sample["__key__"] in second else 0)
        return sample | {"pid": os.getpid()}

    once_warned(second[0], skip_time)
    with sp.Loader(train(manifest, transform=stick), num_workers=1, timeout=50) as loader:
        [batch] = loader.batches(1)
        state, pid = loader.state_dict(), int(batch["pid"][0])
        with pytest.raises(sp.ShardpipeError, match="timeout=50") as error:
            next(iter(loader))
        for message in str(error.value), caplog.messages[-1]:
            assert f"worker {pid}" in message and 'start_method="spawn"' in message
            assert all(key in message for key in second) and first[0] not in message
        assert loader.state_dict() == state and not psutil.pid_exists(pid)
        loader.stream.transform = None
        assert next(iter(loader))["__key__"] == second


def test_the_timeout_is_for_one_batch_and_not_for_the_time_between(
    manifest, monkeypatch, skip_time
):
    read = Reader.read_all
    monkeypatch.setattr(Reader, "read_all", lambda *a: time.sleep(0.01) or read(*a))
    with sp.Loader(train(manifest), num_workers=1, timeout=50) as loader:
        for _ in loader.batches(8):
            skip_time()
        assert loader.stats()["samples"] == 32


@pytest.mark.parametrize("decode", [True, False])
def test_a_stuck_read_on_a_thread_times_out(manifest, once_warned, skip_time, disk, decode):
    once_warned("reads or decodes", skip_time)
    stream = sp.ValStream(manifest, batch_size=4, fields={"txt": "txt"}, decode=decode)
    with pytest.raises(sp.ShardpipeError, match=r'reads or decodes.*"00000", "00001"'):
        next(iter(sp.Loader(stream, num_workers=0, timeout=50)))
    left = [thread for thread in threading.enumerate() if thread.name.startswith("shardpipe")]
    assert left and all(thread.daemon for thread in left), "or Python could not exit"


def test_a_bare_stream_warns_of_a_stuck_read_and_goes_on(manifest, once_warned, disk):
    batches = iter(sp.ValStream(manifest, batch_size=101, fields={"txt": "txt"}))
    once_warned("reads or decodes", disk.set)
    assert len(valid_keys(batches)) == 101


def test_a_stuck_transform_on_the_trainers_thread_draws_a_warning(manifest, once_warned, caplog):
    go = threading.Event()
    once_warned("a transform in the trainer's own thread", go.set)
    stream = train(manifest, transform=lambda sample: go.wait() and sample)
    [batch] = sp.Loader(stream, num_workers=0).batches(1)
    assert batch["__key__"][0] in caplog.messages[-1]


def test_a_silent_store_times_out(manifest, monkeypatch, skip_time):
    monkeypatch.setattr(waiting, "MAX_CLOSING", 0.05)
    answers, asked = threading.Event(), threading.Event()
    answers.set()

    class Store(SimpleHTTPRequestHandler):
        def do_GET(self):
            if answers.is_set():
                super().do_GET()
            else:
                asked.set()
                skip_time()
                answers.wait()

    path = Path(manifest)
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Store, directory=path.parent)) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            stream = train(f"http://127.0.0.1:{server.server_port}/{path.name}")
            loader = sp.Loader(stream, num_workers=0, timeout=50)
            answers.clear()
            state = loader.state_dict()
            with pytest.raises(sp.ShardpipeError, match=r"to be fetched.*Its keys.*timeout=50"):
                next(iter(loader))
            assert asked.is_set() and loader.state_dict() == state
        finally:
            answers.set()
            server.shutdown()


def test_jobs_that_a_stopped_worker_does_not_take_never_block_the_trainer(
    manifest, monkeypatch, once_warned, skip_time
):
    once_warned("loader worker", skip_time)
    listen = pool._Worker.listen

    def stop_first(worker, arrive):
        os.kill(worker.pid, signal.SIGSTOP)
        listen(worker, arrive)

    monkeypatch.setattr(pool._Worker, "listen", stop_first)
    stream = sp.TrainStream(manifest, batch_size=100, buckets=["32x32"])
    with pytest.raises(sp.ShardpipeError, match="has waited"):
        next(iter(sp.Loader(stream, num_workers=1, prefetch=60, timeout=50)))


@pytest.mark.parametrize(
    ("end", "words"),
    [
        (lambda: os.kill(os.getpid(), signal.SIGKILL), "SIGKILL"),
        (
            lambda: (
                signal.signal(signal.SIGTERM, signal.SIG_DFL),
                signal.raise_signal(signal.SIGTERM),
            ),
            "SIGTERM",
        ),
        (lambda: os._exit(3), "status 3"),
    ],
)
def test_a_dead_worker_is_noticed_while_its_child_holds_the_socket(manifest, end, words):
    hold, release = os.pipe()

    def die(sample):
        if not os.fork():
            os.close(release)
            os.read(hold, 1)
            os._exit(0)
        end()

    try:
        with pytest.raises(sp.ShardpipeError, match=words) as error:
            next(iter(sp.Loader(train(manifest, transform=die), num_workers=1)))
    finally:
        os.close(release)
        os.close(hold)
    assert ("memory" in str(error.value)) == (words == "SIGKILL")
    assert "__main__" not in str(error.value)


def test_a_forked_worker_does_not_use_the_scaler_that_pyav_kept(manifest, monkeypatch):
    kept = threading.local()
    kept.reformatter = "its threads are gone after a fork"
    monkeypatch.setitem(sys.modules, "av.video.frame", SimpleNamespace(_thread_local=kept))
    stream = train(manifest, batch_transform=lambda _: hasattr(kept, "reformatter"))
    assert list(sp.Loader(stream, num_workers=1).batches(1)) == [False] and kept.reformatter


@pytest.mark.parametrize("timeout", [0, -1, float("nan"), "5", True])
def test_a_timeout_is_a_positive_number(manifest, timeout):
    with pytest.raises(sp.ShardpipeError, match="timeout must be"):
        sp.Loader(train(manifest), timeout=timeout)
