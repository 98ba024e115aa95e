"""The disk cache is shared, keeps to its size, and is never wrongly believed."""

import gzip
import os
import signal
import subprocess
import sys
import threading
import time

import pytest
from support import ROOT, shardpipe
from support.fetching import OPTIONS, SHARDS, epoch, index, plain, refusal
from torch.utils.data import DataLoader

import shardpipe as sp
from shardpipe.storage.locations.expand import allow_pipe
from shardpipe.storage.options import Remote
from shardpipe.stream.base import cursor_of

PASS = """
import sys, shardpipe as sp
stream = sp.ValStream(sys.argv[1], batch_size=8, cache_dir=sys.argv[2])
print(sum(len(batch["txt"]) for batch in stream))
"""


@pytest.fixture
def cache(tmp_path):
    return tmp_path / "cache"


def held(cache):
    sizes = []
    for pattern in "*.range", "*.tar", "*.part":
        for path in cache.rglob(pattern):
            sizes.append(path.stat().st_size)
    return sum(sizes)


def served(server):
    return sum(path.stat().st_size for path in server.folder.glob("*.tar"))


def test_later_epochs_runs_and_ranks_ask_for_no_data(server, originals, cache):
    url = f"{server.url}/train.json"
    for rank in range(2):
        epoch(url, kind=sp.ValStream, rank=rank, world_size=2, cache_dir=cache)
    server.log.clear()
    for options in {"seed": 1}, {"seed": 2, "rank": 2, "world_size": 3, "shuffle": "full"}:
        assert epoch(url, cache_dir=cache, **options) == epoch(originals, **options)
    assert not server.reads()


def test_many_epochs_fetch_each_byte_once(server, cache):
    with sp.Loader(
        sp.TrainStream(f"{server.url}/train.json", cache_dir=cache, **OPTIONS), num_workers=0
    ) as loader:
        list(loader.batches(3 * len(loader)))
    assert sum(seen.sent for seen in server.reads()) <= served(server)


def test_stock_workers_share_through_it(server, originals, cache):
    stream = sp.ValStream(f"{server.url}/train.json", cache_dir=cache, **OPTIONS)
    batches = list(map(plain, DataLoader(stream, batch_size=None, num_workers=2)))
    assert batches == epoch(originals, kind=sp.ValStream)
    assert len(server.reads()) <= 3 + 2 * 8  # the second worker plans around the first batch
    assert sum(seen.sent for seen in server.reads()) <= served(server)


def test_it_is_keyed_by_location_and_version(server, other, cache, tmp_path):
    def requests(host):
        host.log.clear()
        epoch(f"{host.url}/train.json", kind=sp.ValStream, cache_dir=cache)
        return {seen.path for seen in host.reads()}

    assert len(requests(server)) == len(requests(other)) == 3
    os.utime(server.folder / "train-001.tar", (1, 1))
    assert requests(server) == {"/train-001.tar"}


def test_it_keeps_to_its_size_throughout(server, originals, cache):
    limit, sizes = served(server) // 3, []
    options = {"cache_dir": cache, "cache_size": limit, "shuffle": "full", **OPTIONS}
    stream = sp.TrainStream(f"{server.url}/train.json", rank=0, world_size=4, **options)
    quota = cursor_of(stream).shards._remote.cache.quota
    with sp.Loader(stream, num_workers=0) as loader:
        for _ in loader.batches(30):
            with quota.ledger():  # so that the sum is of one moment
                sizes.append(held(cache))
    assert limit / 2 < max(sizes) <= limit
    options |= {"cache_size": limit // 4}
    assert epoch(f"{server.url}/train.json", **options) == epoch(originals, shuffle="full")
    assert held(cache) <= limit // 4


def test_what_finds_no_memory_waits_on_disk(server, originals, cache):
    small = {"kind": sp.ValStream, "remote": Remote(read_ahead=10_000)}
    expected = epoch(originals, kind=sp.ValStream)
    assert epoch(f"{server.url}/train.json", **small) == expected
    without = len(server.reads())
    server.log.clear()
    assert epoch(f"{server.url}/train.json", cache_dir=cache, **small) == expected
    assert len(server.reads()) == 3 < without / 5


@pytest.mark.parametrize("harm", [lambda data: bytes(len(data)), lambda data: data[:999]])
def test_a_damaged_entry_is_mended_not_believed(server, originals, cache, harm):
    options = {"kind": sp.ValStream, "cache_dir": cache}
    expected = epoch(f"{server.url}/train.json", **options)
    for path in cache / "ledger", *cache.rglob("*.range"):
        path.write_bytes(harm(path.read_bytes()))
    for requests in 3, 0:
        server.log.clear()
        assert epoch(f"{server.url}/train.json", **options) == expected
        assert len(server.reads()) == requests


@pytest.mark.parametrize("ranges", [True, False])
def test_a_killed_run_leaves_nothing_in_the_way(server, originals, cache, ranges):
    url, server.ranges = f"{server.url}/train.json", ranges
    stalled = threading.Event()

    def fault(seen):
        if seen in server.reads():
            stalled.set()
            return "stall in the body"
        return None

    server.fault = fault
    command = [sys.executable, "-c", PASS, url, cache]
    with subprocess.Popen(command, env={**os.environ, "PYTHONPATH": str(ROOT)}) as victim:
        while victim.poll() is None and not (stalled.is_set() and held(cache)):
            time.sleep(0.01)
        victim.kill()
    assert victim.returncode == -signal.SIGKILL
    server.fault = lambda _: None
    assert epoch(url, cache_dir=cache) == epoch(originals)


def test_a_full_disk_costs_only_requests(server, originals, cache, monkeypatch, caplog):
    write, left = os.pwrite, [20]

    def pwrite(descriptor, data, offset):
        on_disk = os.fstat(descriptor).st_nlink > 0  # the spool is in memory, and has no name
        left[0] -= on_disk
        if on_disk and left[0] < 0:
            write(descriptor, data[: len(data) // 2], offset)
            raise OSError(28, "No space left on device")
        return write(descriptor, data, offset)

    with monkeypatch.context() as patch:
        patch.setattr(os, "pwrite", pwrite)
        assert epoch(f"{server.url}/train.json", cache_dir=cache) == epoch(originals)
    assert caplog.text.count("No space left on device") == 1
    assert epoch(f"{server.url}/train.json", cache_dir=cache) == epoch(originals)


@pytest.fixture(params=["no ranges", "no lengths", "compressed", "pipe"])
def unseekable(request, server):
    if request.param == "pipe":
        return allow_pipe(f"pipe:cat {server.folder}/{SHARDS}")
    server.ranges = request.param == "compressed"
    server.lengths = request.param != "no lengths"
    if request.param == "compressed":
        for tar in server.folder.glob("*.tar"):
            tar.write_bytes(gzip.compress(tar.read_bytes()))
    return f"{server.url}/{SHARDS}"


def test_what_cannot_seek_is_copied_once_or_refused(unseekable, server, originals, cache, tmp_path):
    manifest, remote = index(unseekable, tmp_path / "a.json"), Remote(urls=unseekable)
    options = {"remote": remote, "cache_dir": cache}
    server.log.clear()
    message = refusal(sp.TrainStream, manifest, batch_size=1, cache_size=300_000, **options)
    assert "has room for 300,000" in message and not server.reads()
    for rank in range(2):
        topology = {"rank": rank, "world_size": 2}
        assert epoch(manifest, **topology, **options) == epoch(originals, **topology)
    assert len(server.reads()) == (3 if isinstance(unseekable, str) else 0)


def test_copies_and_ranges_share_one_limit(server, other, cache):
    other.ranges, limit = False, served(server) * 3 // 2
    for host in server, other, server:
        epoch(f"{host.url}/train.json", kind=sp.ValStream, cache_dir=cache, cache_size=limit)
        assert 0 < held(cache) <= limit


def test_a_command_that_fails_is_no_damage_to_skip(originals, tmp_path):
    command = f"pipe:cat {originals.parent}/train-000.tar; exit 3"
    done = shardpipe("index", command, "-o", tmp_path / "a.json", "--allow-pipe", status=1)
    assert "pipe:train-000.tar#" in done.stderr and "exited with status 3" in done.stderr
    assert "status 3" in refusal(index, allow_pipe(command), tmp_path / "a.json", skip_bad=True)


def test_a_silent_command_is_stopped(tmp_path, monkeypatch):
    monkeypatch.setenv("SHARDPIPE_PATIENCE", "0.1")
    assert "silent" in refusal(index, allow_pipe("pipe:sleep 600"), tmp_path / "a.json")
