"""Scans and manifests count towards the cache's size, and are never evicted while in use."""

import gc
import os
import pickle
import subprocess
import sys

import pytest
from support import valid_keys, write_tar
from support.servers import Server

import shardpipe as sp
from shardpipe.manifest.indexing import build, cached
from shardpipe.manifest.source import open_source
from shardpipe.storage.cache.folder import Quota
from shardpipe.storage.options import StorageOptions

KEYS = [f"{number:03}" for number in range(200)]
PINS = 8  # bytes by which the ledger may be off, since a pin has one


@pytest.fixture
def cache(tmp_path):
    return tmp_path / "cache"


@pytest.fixture
def tar(tmp_path):
    return lambda name: write_tar(tmp_path / f"{name}.tar", {f"{k}.txt": b"x" for k in KEYS})


@pytest.fixture(params=["tars", "a manifest in a store"])
def source(request, tar, tmp_path):
    """Makes sources whose manifest goes to the cache."""
    if request.param == "tars":
        yield tar
        return
    with Server(tmp_path) as server:
        yield (
            lambda name: (
                f"{server.url}/{sp.build_manifest(tar(name), tmp_path / f'{name}.json').name}"
            )
        )


def held(cache):
    files = [path for path in cache.rglob("*") if path.is_file() and path.parent != cache]
    return sum(path.stat().st_size for path in files)


def counted(cache):
    with Quota(cache, 0).ledger() as ledger:
        return ledger.used


def evict_all(cache):
    gc.collect()
    with Quota(cache, 0).ledger() as ledger:
        ledger.make_room(0)


def test_they_are_counted_and_keep_to_the_size(source, cache):
    for name in "ab":
        open_source(source(name), StorageOptions(cache))
        assert abs(counted(cache) - held(cache)) <= PINS < held(cache)
    limit = held(cache) * 3 // 2
    for name in "cdefgh":
        sp.ValStream(source(name), batch_size=1, cache_dir=cache, cache_size=limit)
        gc.collect()
        assert abs(counted(cache) - held(cache)) <= PINS < held(cache) <= limit + PINS


def test_a_stream_and_its_copies_keep_their_manifest_however_small_the_cache(source, cache):
    stream = sp.ValStream(source("a"), batch_size=50, cache_dir=cache, cache_size=1)
    evict_all(cache)
    copy = pickle.loads(pickle.dumps(stream))  # as a spawned worker gets it
    del stream
    evict_all(cache)
    assert valid_keys(pickle.loads(pickle.dumps(copy))) == KEYS
    del copy
    evict_all(cache)
    assert not list(cache.glob("manifests/*")) + list(cache.glob("scans/*"))


def test_another_process_keeps_its_manifest_until_it_is_killed(tar, cache):
    script = (
        "import sys; from shardpipe.manifest.source import open_source\n"
        "from shardpipe.storage.options import StorageOptions\n"
        "manifest = open_source(sys.argv[1], StorageOptions(sys.argv[2]))\n"
        "print(flush=True); input()"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", script, tar("a"), cache], **pipes) as rank:
        rank.stdout.readline()
        evict_all(cache)
        assert list(cache.glob("manifests/*.json")) and list(cache.glob("manifests/*.tables"))
        rank.kill()
    evict_all(cache)
    assert held(cache) == 0


@pytest.mark.parametrize("step", ["merge", "Manifest"])
def test_nothing_is_taken_from_a_rank_that_is_starting(tar, cache, monkeypatch, step):
    real = getattr(cached, step)
    monkeypatch.setattr(cached, step, lambda *a, **k: evict_all(cache) or real(*a, **k))
    assert len(open_source(tar("a"), StorageOptions(cache))) == len(KEYS)


def test_nor_from_an_index_that_is_being_built(tar, cache, tmp_path, monkeypatch):
    monkeypatch.setenv("SHARDPIPE_CACHE", str(cache))
    real = build.merge
    monkeypatch.setattr(build, "merge", lambda *a: evict_all(cache) or real(*a))
    assert sp.build_manifest(tar("a"), tmp_path / "m.json").exists()
    assert counted(cache) == held(cache) > 0


@pytest.mark.parametrize(("times", "stays"), [(5, True), (2, False)])
def test_newer_ranges_push_them_out_only_past_a_quarter_of_the_cache(tar, cache, times, stays):
    open_source(tar("a"), StorageOptions(cache))
    size, before = held(cache), list(cache.glob("scans/*"))
    for number in range(20):
        with Quota(cache, times * size).ledger() as ledger:
            os.close(ledger.create(cache / "ranges" / "a" / f"{number}.range", size // 2))
    assert [path.exists() for path in before] == [stays]
    assert held(cache) <= times * size


def test_files_of_others_are_neither_counted_nor_evicted(tar, cache):
    open_source(tar("a"), StorageOptions(cache))
    for folder in "scans", "manifests":
        (cache / folder / "mine.json").write_text("{}")
    evict_all(cache)
    assert (held(cache), counted(cache)) == (4, 0)


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere a pin keeps a file open")
def test_a_mix_of_many_cached_manifests_needs_no_open_files(tar, cache):
    shard = tar("a")
    before = len(os.listdir("/proc/self/fd"))
    manifests = [open_source(shard, StorageOptions(cache)) for _ in range(20)]
    assert len(os.listdir("/proc/self/fd")) < before + len(manifests)
