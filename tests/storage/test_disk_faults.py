"""Skipping passes over a sample's faults, and never over those of a shard, a disk or the cache."""

import errno
import gzip
import os
import resource
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from support import picture, valid_keys, write_shards, write_tar
from support.disks import overwrite, vanish
from support.reading import flip, index, refusal

import shardpipe as sp

pytestmark = pytest.mark.filterwarnings("ignore:.*mostly fillers")


@pytest.fixture
def shards(tmp_path):
    return write_shards(tmp_path, 24, 2)


def failing(monkeypatch, name, code, times):
    """Make a call of the operating system fail its first `times`, and for good on that handle."""
    real, stale, left = getattr(os, name), set(), [times]

    def call(descriptor, *arguments):
        if left[0] or (descriptor in stale):
            left[0] = max(0, left[0] - 1)
            stale.add(descriptor)
            raise OSError(code, os.strerror(code))
        return real(descriptor, *arguments)

    close = os.close
    monkeypatch.setattr(os, name, call)
    monkeypatch.setattr(os, "close", lambda file: (stale.discard(file), close(file))[1])
    monkeypatch.setattr("shardpipe.storage.retry.time.sleep", lambda _: None)


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("kind", [sp.TrainStream, sp.ValStream])
def test_a_bad_sample_that_is_alone_in_its_shape_is_skipped(tmp_path, kind, workers):
    members = {f"{n}.jpg": picture(16, 16 + 8 * (n % 2), n) for n in range(20)}
    shard = write_tar(tmp_path / "a.tar", members | {"odd.jpg": picture(40, 24)[:-30]})
    stream = kind(shard, batch_size=5, buckets="stored", on_error="skip")
    with sp.Loader(stream, num_workers=workers) as loader:
        assert sorted(map(int, valid_keys(loader))) == list(range(20))
    assert loader.stats()["skipped"] == 1
    if kind is sp.TrainStream:
        assert all(len(set(batch["__key__"])) == 5 for batch in loader)


@pytest.mark.parametrize("decode", [True, False])
@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda path: os.truncate(path, 600), "has 600 bytes"),
        (overwrite, "written to"),
        (vanish, "cannot open this shard"),
    ],
)
def test_a_shard_that_changes_in_the_run_ends_it(shards, tmp_path, damage, message, decode):
    options = {"buckets": ["8x8"], "decode": decode, "on_error": sp.Skip(limit=0.99)}
    os.utime(shards[0], (0, 0))
    batches = iter(sp.TrainStream(index(tmp_path, *shards), batch_size=24, **options))
    next(batches)
    damage(shards[0])
    assert message in refusal(lambda: [next(batches) for _ in range(3)])


def test_a_shard_that_was_replaced_by_one_of_its_size_ends_the_run(shards, tmp_path):
    manifest = index(tmp_path, *shards)
    Path(shards[1]).write_bytes(bytes(os.path.getsize(shards[1])))
    stream = sp.ValStream(manifest, batch_size=4, decode=False, on_error="skip")
    assert "no longer has the tar header" in refusal(list, stream)


@pytest.mark.parametrize("damage", [lambda copy: flip(copy, b"caption 3"), "remove the cache"])
def test_a_damaged_copy_in_the_cache_is_made_again(shards, tmp_path, damage):
    (packed := tmp_path / "a.tgz").write_bytes(gzip.compress(Path(shards[0]).read_bytes()))
    options = {"decode": False, "on_error": "skip", "cache_dir": tmp_path / "cache"}
    stream = sp.ValStream(index(tmp_path, packed), batch_size=4, **options)
    assert len(valid_keys(stream)) == 12
    (copy,) = tmp_path.glob("cache/unpacked/*.tar")
    damage(copy) if callable(damage) else shutil.rmtree(tmp_path / "cache")
    assert len(valid_keys(stream)) == 12


@pytest.mark.parametrize("code", [errno.EIO, errno.ESTALE])
@pytest.mark.parametrize("decode", [True, False])
def test_a_passing_fault_of_the_disk_is_tried_again(shards, tmp_path, monkeypatch, code, decode):
    stream = sp.ValStream(index(tmp_path, *shards), batch_size=4, buckets=["8x8"], decode=decode)
    failing(monkeypatch, "pread", code, 3)
    assert len(valid_keys(stream)) == 24


def test_so_it_is_when_a_shard_is_read_whole(shards, tmp_path, monkeypatch):
    failing(monkeypatch, "preadv", errno.ESTALE, 3)
    assert len(valid_keys(sp.ValStream(index(tmp_path, *shards), batch_size=4, decode=False))) == 24


def test_a_lasting_fault_of_the_disk_is_never_skipped(shards, tmp_path, monkeypatch):
    stream = sp.ValStream(index(tmp_path, *shards), batch_size=4, decode=False, on_error="skip")
    failing(monkeypatch, "pread", errno.EIO, 10**6)
    failing(monkeypatch, "preadv", errno.EIO, 10**6)
    assert "the disk has failed" in refusal(list, stream)
    whole = sp.read_shards(on_error="skip")([{"url": shards[0]}])
    assert "the disk has failed" in refusal(list, whole)


def test_nor_is_a_full_disk_under_a_transform(manifest):
    def write(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    stream = sp.ValStream(manifest, batch_size=4, decode=False, transform=write, on_error="skip")
    assert refusal(list, stream).endswith("'No space left on device').")


@pytest.mark.parametrize("library", [np, torch])
def test_nor_is_a_lack_of_memory(manifest, library):
    options = {"decode": False, "transform": lambda _: library.empty(2**50), "on_error": "skip"}
    message = refusal(list, sp.ValStream(manifest, batch_size=4, **options))
    assert 'sample "00000": transform raised' in message and "No sound sample" not in message


@pytest.fixture
def few_files():
    """Quota for 100 more open files."""
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (len(os.listdir("/dev/fd")) + 100, limits[1]))
    yield
    resource.setrlimit(resource.RLIMIT_NOFILE, limits)


def test_loaders_share_the_limit_on_open_files(tmp_path, few_files):
    tars = [write_tar(tmp_path / f"{n}.tar", {f"{n}.txt": b"x"}) for n in range(200)]
    manifest = index(tmp_path, *tars)
    streams = [sp.TrainStream(manifest, batch_size=200, decode=n % 2 == 0) for n in range(6)]
    loaders = [sp.Loader(stream, num_workers=0) for stream in streams]
    assert [len(valid_keys(loader)) for loader in loaders] == [200] * 6


def test_a_mix_holds_no_file_for_a_manifest(manifest, few_files):
    mix = sp.Mix({str(n): (manifest, 1) for n in range(200)}, epoch_size=400)
    (batch,) = sp.Loader(sp.TrainStream(mix, batch_size=400, decode=False))
    assert len(set(batch["source"])) == 200


def test_a_stream_of_tars_skips_a_bad_header_but_not_a_bad_tar(shards, tmp_path):
    bad = write_tar(tmp_path / "bad.tar", {"a.jpg": b"<html>", "b.jpg": picture(8, 8)})
    options = {"batch_size": 4, "buckets": 8, "on_error": "skip"}
    with pytest.warns(UserWarning, match='Left out.*\n.*sample "a"'):
        assert valid_keys(sp.ValStream(bad, **options)) == ["b"]
    assert 'sample "a"' in refusal(sp.ValStream, bad, batch_size=4)
    os.truncate(shards[0], 5000)
    assert "cut short" in refusal(sp.ValStream, shards, **options)
