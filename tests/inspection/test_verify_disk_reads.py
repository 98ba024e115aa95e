"""`verify` and `index` go through a shard in long reads, since a network disk is slow to seek."""

import os
import random
from collections import Counter

import pytest
from support import write_tar
from support.reading import flip

import shardpipe as sp
from shardpipe.inspection import verify
from shardpipe.manifest.read import Manifest
from shardpipe.storage.cache.folder import Cache
from shardpipe.storage.sequential import READ_BYTES

SAMPLES = 300


@pytest.fixture(params=["sorted", "by field", "shuffled"])
def shard(request, tmp_path):
    """6 MB, whose members are in an order that some tool gives them."""
    names = [f"{number:03}.{field}" for number in range(SAMPLES) for field in ("a", "b")]
    if request.param == "by field":
        names.sort(key=lambda name: name[-1])
    elif request.param == "shuffled":
        random.Random(0).shuffle(names)
    return write_tar(
        tmp_path / "a.tar", {name: f"<{name}>".encode().ljust(10_000) for name in names}
    )


@pytest.fixture
def disk(monkeypatch, request):
    """Counts reads, their bytes, and those that do not go on from the last on their descriptor."""
    counts, ends, pread, preadv, close = Counter(), {}, os.pread, os.preadv, os.close

    ledger = (Cache().quota().root / "ledger").open()  # which is no shard
    request.addfinalizer(ledger.close)

    def count(descriptor, offset, size):
        counts.update(reads=1, bytes=size, seeks=int(ends.get(descriptor) != offset))
        ends[descriptor] = offset + size
        return size

    def counted_preadv(descriptor, buffers, offset):
        return count(descriptor, offset, preadv(descriptor, buffers, offset))

    def counted_pread(descriptor, size, offset):
        data = pread(descriptor, size, offset)
        if not os.path.sameopenfile(descriptor, ledger.fileno()):
            count(descriptor, offset, len(data))
        return data

    monkeypatch.setattr(os, "preadv", counted_preadv)
    monkeypatch.setattr(os, "pread", counted_pread)
    monkeypatch.setattr(os, "close", lambda file: (ends.pop(file, None), close(file))[1])
    return counts


def verified(manifest):
    results = list(verify.verify(Manifest(manifest), None, 1))
    damage = [fault.key for result in results for fault in result.damage]
    return sum(r.samples for r in results), sum(r.bytes_read for r in results), damage


def test_index_reads_a_shard_in_one_sweep(shard, disk, tmp_path):
    sp.build_manifest(shard, tmp_path / "m.json")
    size = os.path.getsize(shard)
    assert (disk["seeks"], disk["bytes"]) == (1, size)
    assert disk["reads"] <= size // READ_BYTES + 3  # the last ones find the end


@pytest.mark.parametrize("tasks", [1, 3])
def test_verify_seeks_once_for_each_task(shard, disk, tmp_path, monkeypatch, tasks):
    manifest, size = sp.build_manifest(shard, tmp_path / "m.json"), os.path.getsize(shard)
    flip(shard, b"<123.b>")
    monkeypatch.setattr(verify, "TASK_BYTES", size // tasks + 1)
    monkeypatch.setattr(verify, "THREADS", 1)  # which keeps it in this process
    disk.clear()
    assert verified(manifest) == (SAMPLES, (2 * SAMPLES - 1) * 10_000, ["123"])
    assert disk["seeks"] == tasks
    assert disk["reads"] <= size // READ_BYTES + tasks + 1
    assert disk["bytes"] <= size + (tasks - 1) * READ_BYTES


def test_verify_reads_over_the_gaps_of_a_subset_unless_they_are_wide(disk, tmp_path):
    narrow, wide = bytes(2 * READ_BYTES), bytes(2 * verify.MAX_DISK_GAP_BYTES)
    files = {"a.x": b"a", "narrow.x": narrow, "b.x": b"b", "wide.x": wide, "c.x": b"c"}
    shard = write_tar(tmp_path / "a.tar", files)
    manifest = sp.build_manifest(shard, tmp_path / "m.json", keep=["a", "b", "c"])
    disk.clear()
    assert verified(manifest) == (3, 3, [])
    assert disk["seeks"] == 2 and disk["bytes"] < len(wide)
