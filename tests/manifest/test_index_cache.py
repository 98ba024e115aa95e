"""A cached scan is used for as long as a new one would say the same."""

import PIL
import pytest
from PIL import ImageFile
from support import valid_keys, write_tar

import shardpipe as sp
from shardpipe.manifest import pool
from shardpipe.manifest.indexing import members, scan, scanners
from shardpipe.manifest.indexing.shard_scan import ScanOptions
from shardpipe.storage import compression


@pytest.fixture
def scanned(monkeypatch):
    """The shards that this process has read."""
    urls = []
    monkeypatch.setattr(scanners, "scan", lambda url, s: urls.append(url) or scan.scan(url, s))
    return urls


def test_a_fault_goes_with_its_limit(tmp_path, monkeypatch):
    shard = write_tar(tmp_path / "a.tar", {"a.txt": b"long"})
    with monkeypatch.context() as patch, pytest.raises(sp.ShardpipeError, match="past the limit"):
        for module in compression, members:
            patch.setattr(module, "MAX_MEMBER_BYTES", 3)
        sp.ValStream(shard, batch_size=1)
    assert valid_keys(sp.ValStream(shard, batch_size=1)) == ["a"]


@pytest.mark.filterwarnings("ignore:Left out")
def test_another_pillow_reads_only_faulty_shards_again(tmp_path, monkeypatch, scanned):
    shards = [write_tar(tmp_path / f"{e}.tar", {f"a.{e}": b"?"}) for e in ("txt", "jpg")]
    for version in "1", "1", "2":
        monkeypatch.setattr(PIL, "__version__", version)
        sp.build_manifest(shards, tmp_path / "m.json", skip_bad=True)
    assert scanned == [*shards, shards[1]]


def test_other_settings_of_pillow_renew_a_cached_manifest(tmp_path, monkeypatch, scanned):
    shard = write_tar(tmp_path / "a.tar", {"a.txt": b"x"})
    for lenient in True, True, False:
        monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", lenient)
        sp.ValStream(shard, batch_size=1)
    assert scanned == [shard, shard]


def test_scanner_processes_have_the_settings_of_their_parent(tmp_path, monkeypatch):
    shards = [write_tar(tmp_path / f"{key}.tar", {f"{key}.txt": b"x"}) for key in "ab"]
    tell = "s.scan = lambda *_: s.ShardScan(version=str(s.pillow_settings()))"
    patched = f"import {scanners.__name__} as s; {tell}; _serve()"
    monkeypatch.setattr(pool, "_SERVE", pool._SERVE.replace("_serve()", patched))
    monkeypatch.setattr(scanners, "MIN_PARALLEL_BYTES", 0)
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", True)
    for path in scanners.scan_all(shards, ScanOptions(), 2):
        assert "'LOAD_TRUNCATED_IMAGES': True" in scanners.ShardScan.load(path).version


def test_the_cache_dir_of_a_stream_holds_its_scans(tmp_path, monkeypatch):
    shard = write_tar(tmp_path / "a.tar", {"a.txt": b"x"})
    monkeypatch.setenv("SHARDPIPE_CACHE", f"{shard}/no folder")
    assert valid_keys(sp.ValStream(shard, batch_size=1, cache_dir=tmp_path / "mine")) == ["a"]
    assert len(list(tmp_path.glob("mine/scans/*"))) == 1
