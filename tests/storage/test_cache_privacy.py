"""No other user can read the cache, or put anything in it."""

import gzip
import os
import shutil
import stat

import pytest
from support import write_shards
from support.contents import contents

import shardpipe as sp


@pytest.fixture(params=[0o022, 0o002])
def umask(request):
    before = os.umask(request.param)
    yield
    os.umask(before)


def cached_stream(source, cache_dir):
    decode = sp.Decode(cache=True)
    return sp.ValStream(source, batch_size=4, buckets=32, decode=decode, cache_dir=cache_dir)


def hits(stream):
    with sp.Loader(stream, num_workers=0) as loader:
        list(loader)
        return loader.stats()["cache_hits"]


def open_to_others(root):
    """The files that another user can reach and read."""
    if not root.stat().st_mode & (stat.S_IXGRP | stat.S_IXOTH):
        return []
    files = [p for p in root.iterdir() if p.is_file() and p.stat().st_mode & 0o044]
    return files + [file for p in root.iterdir() if p.is_dir() for file in open_to_others(p)]


@pytest.mark.parametrize("mode", [0o755, 0o1777])
def test_nothing_cached_can_be_read_by_others(tmp_path, umask, mode):
    (shard,) = write_shards(tmp_path, 8, 1)
    with open(shard, "rb") as plain, gzip.open(f"{shard}.gz", "wb") as packed:
        shutil.copyfileobj(plain, packed)
    (cache := tmp_path / "cache").mkdir()
    cache.chmod(mode)
    stream = cached_stream(f"{shard}.gz", cache)
    assert (hits(stream), hits(stream)) == (0, 8)
    assert {"pixels", "unpacked", "scans", "manifests"} <= {p.name for p in cache.rglob("*")}
    assert not open_to_others(cache)
    assert stat.S_IMODE(cache.stat().st_mode) == mode


def test_a_cache_that_is_cleared_during_a_run_is_private_again(manifest, tmp_path, umask):
    tmp_path.chmod(0o755)
    stream = cached_stream(manifest, tmp_path)
    with sp.Loader(stream, num_workers=0) as loader:
        list(loader)
        shutil.rmtree(tmp_path / "pixels")
        list(loader)
    assert list(tmp_path.glob("pixels/??/*")) and not open_to_others(tmp_path)


@pytest.mark.parametrize("opened", ["", "pixels", "pixels/??/*"])
def test_what_others_can_write_is_not_believed(manifest, tmp_path, opened):
    expected = contents(cached_stream(manifest, tmp_path))
    assert hits(cached_stream(manifest, tmp_path)) == 101
    for path in tmp_path.glob(opened) if opened else [tmp_path]:
        path.chmod(0o777)
    assert [hits(cached_stream(manifest, tmp_path)) for _ in range(2)] == [0, 101]
    assert contents(cached_stream(manifest, tmp_path)) == expected


def test_a_place_where_no_private_folder_can_be_had_is_refused(manifest, tmp_path):
    (own := tmp_path / f"shardpipe-{os.geteuid()}").mkdir()
    tmp_path.chmod(0o777), own.chmod(0o777)
    with pytest.raises(sp.ShardpipeError, match=r"other users can write to it\. Choose a place"):
        hits(cached_stream(manifest, tmp_path))
