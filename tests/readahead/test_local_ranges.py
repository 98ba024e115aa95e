"""Neighbours in a local shard are read as one range, a piece at a time."""

import errno
import os
import random
import threading
from collections import defaultdict

import numpy as np
import pytest
from support import write_tar
from support.disks import Disk
from support.reading import flip, index, refusal

from shardpipe.manifest.read import Manifest
from shardpipe.readahead.ranges import LocalShards
from shardpipe.storage.retry import Abandoned
from shardpipe.storage.shard import PIECE_BYTES, OutOfFiles, Shard

SIZES = 1, 5000, PIECE_BYTES, 300, 2 * PIECE_BYTES + 1, 512
MEMBERS = [random.Random(size).randbytes(size) for size in SIZES]


@pytest.fixture
def extents(tmp_path):
    tar = write_tar(tmp_path / "a.tar", {f"{n}.bin": data for n, data in enumerate(MEMBERS)})
    return Manifest(index(tmp_path, tar)).extents("bin", np.arange(len(MEMBERS)))


@pytest.fixture
def local():
    return LocalShards(threading.Event())


def joined(pieces):
    found = defaultdict(bytes)
    for extent, start, data in pieces:
        assert start == len(found[extent]) and len(data) <= PIECE_BYTES
        found[extent] += data
    return list(found.values())


@pytest.mark.parametrize("wanted", [slice(None), slice(None, None, 2), slice(4, 5)])
def test_a_range_takes_one_seek_and_no_large_read(local, extents, monkeypatch, wanted):
    disk, some = Disk(monkeypatch), extents[wanted]
    assert joined(local.pieces(some)) == MEMBERS[wanted]
    assert disk.seeks() == 1 and disk.bytes_read() == some[-1].end - some[0].offset
    assert max(read.size for read in disk.reads) < PIECE_BYTES + 10_000


def test_a_damaged_member_is_passed_on_with_its_sound_neighbours(local, extents):
    flip(extents[0].shard.url, MEMBERS[4][PIECE_BYTES + 7 :][:20])
    found = joined(local.pieces(extents))
    assert [n for n, data in enumerate(MEMBERS) if found[n] != data] == [4]


def test_a_shard_that_is_cut_in_the_middle_of_a_range_is_named(local, extents):
    next(pieces := local.pieces(extents))
    os.truncate(extents[0].shard.url, PIECE_BYTES)
    assert "a.tar: has 1,048,576 bytes" in refusal(list, pieces)


def test_a_stopped_run_reads_no_further(extents):
    pieces = LocalShards(stopped := threading.Event()).pieces(extents)
    next(pieces)
    stopped.set()
    with pytest.raises(Abandoned):
        list(pieces)


def test_it_waits_for_a_file_and_gives_up_only_when_there_is_none(local, extents, monkeypatch):
    def scarce(shard):
        if next(refusals, False):
            raise OSError(errno.EMFILE, "Too many open files")
        return real(shard)

    real, refusals = Shard._open, iter([True] * 3)
    monkeypatch.setattr(Shard, "_open", scarce)
    assert joined(local.pieces(extents)) == MEMBERS
    refusals = iter([True] * 1000)
    with pytest.raises(OutOfFiles, match="ulimit -n"):
        list(local.pieces(extents))
    refusals = iter([])
    assert joined(local.pieces(extents)) == MEMBERS
