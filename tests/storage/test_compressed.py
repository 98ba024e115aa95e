"""Compressed shards keep every promise, and webdataset's own shards read as it reads them."""

import gzip
import os
import subprocess
from pathlib import Path

import numpy as np
import pytest
import torch
import webdataset as wds
from support import SHARED, needs_shared, sample, write_shards, write_tar
from support.reading import index, members, needs, refusal, samples

import shardpipe as sp

COMPRESSORS = [pytest.param(name, marks=needs(name)) for name in ("gzip", "xz", "zstd", "bzip2")]
SUFFIXES = {"gzip": ".tgz", "xz": ".tar.xz", "zstd": ".tar.zst", "bzip2": ".tar.bz2"}


def compress(program, data):
    return subprocess.check_output([program, "-c"], input=data)


def packed(shards, program="gzip"):
    paths = [Path(shard).with_suffix(SUFFIXES[program]) for shard in shards]
    for shard, path in zip(shards, paths, strict=True):
        path.write_bytes(compress(program, Path(shard).read_bytes()))
    return paths


@pytest.mark.parametrize("program", COMPRESSORS)
def test_order_pixels_and_resume_are_those_of_the_plain_shards(tmp_path, program):
    plain = write_shards(tmp_path, 24, 3)
    options = {"batch_size": 4, "buckets": ["32x32"]}
    with sp.Loader(sp.TrainStream(plain, **options)) as reference:
        reference.skip(2)
        state = reference.state_dict()
        expected = list(reference.batches(6))
    stream = sp.TrainStream(packed(plain, program), cache_dir=tmp_path / "cache", **options)
    with sp.Loader(stream, num_workers=2 if program == "gzip" else 0) as loader:
        loader.load_state_dict(state)
        for batch, wanted in zip(loader.batches(6), expected, strict=True):
            assert batch["__key__"] == wanted["__key__"]
            assert torch.equal(batch["image"], wanted["image"])


@pytest.mark.parametrize("program", COMPRESSORS)
def test_a_stream_in_several_pieces_under_a_plain_name(tmp_path, program):
    tar = Path(write_tar(tmp_path / "a.tar", sample(0)))
    data = tar.read_bytes()
    tar.write_bytes(compress(program, data[:700]) + compress(program, data[700:]))
    assert members(tar) == sample(0)


@needs("bsdtar")
@pytest.mark.parametrize("flag", ["--gzip", "--xz", "--zstd", "--bzip2"])
def test_what_bsdtar_writes_to_a_pipe(tmp_path, flag):
    (tmp_path / "a.txt").write_bytes(b"a cat")
    data = subprocess.check_output(["bsdtar", flag, "-cf", "-", "a.txt"], cwd=tmp_path)
    (tmp_path / "a.tar.z").write_bytes(data)
    assert members(tmp_path / "a.tar.z") == {"a.txt": b"a cat"}


def test_each_is_unpacked_once_and_that_is_said_once(tmp_path, caplog):
    manifest, cache = index(tmp_path, *packed(write_shards(tmp_path, 6, 2))), tmp_path / "cache"
    copies = []
    for _ in range(2):
        assert len(samples(manifest, cache_dir=cache)) == 6
        copies.append({path: os.stat(path).st_ino for path in cache.rglob("*.tar")})
    assert copies[0] == copies[1]
    assert len(copies[0]) == 2
    (message,) = caplog.messages
    assert f"2 compressed shard(s) will be unpacked once into {cache}" in message


def test_a_set_that_does_not_fit_is_refused_at_the_start(tmp_path):
    manifest = index(tmp_path, *packed(write_shards(tmp_path, 6, 2)))
    message = refusal(sp.TrainStream, manifest, batch_size=2, cache_dir=tmp_path, cache_size=15_000)
    assert all(word in message for word in ("15,000", "ShardList", "repack"))


@pytest.mark.parametrize("program", COMPRESSORS)
def test_a_cut_or_corrupt_stream_is_named(tmp_path, program):
    (shard,) = packed(write_shards(tmp_path, 6, 1), program)
    data = shard.read_bytes()
    middle = len(data) // 2
    for damaged in data[:middle], data[:-2], data[:middle] + b"oops" + data[middle + 4 :]:
        shard.write_bytes(damaged)
        assert f"{shard}: " in refusal(index, tmp_path, shard)


def test_a_changed_shard_gives_no_wrong_bytes_and_works_once_restored(tmp_path):
    def write(caption):
        tar = Path(write_tar(tmp_path / "a.tar", {"a.txt": caption}))
        (tmp_path / "a.tgz").write_bytes(gzip.compress(tar.read_bytes(), 0))

    write(b"a cat")
    manifest = index(tmp_path, tmp_path / "a.tgz")
    write(b"a dog")
    assert "has changed" in refusal(members, manifest, cache_dir=tmp_path)
    write(b"a cat")
    assert members(manifest, cache_dir=tmp_path) == {"a.txt": b"a cat"}


@needs_shared
@pytest.mark.parametrize(
    "name", ["compressed.tar", "mpdata.tar", "sample.tgz", "tendata.tar", "testgz.tar"]
)
def test_webdatasets_own_shards_give_its_keys_and_values(name):
    path = str((SHARED / "webdataset" / name).resolve())
    theirs = list(wds.WebDataset(path, shardshuffle=False).decode("rgb8"))
    assert theirs
    for ours, sample_ in zip(samples(path), theirs, strict=True):
        for field in sample_.keys() - {"__local_path__"}:
            value = ours["image"].permute(1, 2, 0) if field == "png" else ours[field]
            np.testing.assert_equal(
                value.numpy() if torch.is_tensor(value) else value, sample_[field]
            )
