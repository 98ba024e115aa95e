"""The gauge tells a slow disk from a fast one, and is slow to change its mind."""

import os
from contextlib import closing

import pytest
from support import write_shards
from support.disks import Disk

from shardpipe.job import FieldMembers, Rows
from shardpipe.readahead import gauge
from shardpipe.readahead.gauge import PROBES, SLOW_PROBES, DiskGauge
from shardpipe.storage.shard import Extents, Shard

PHOTO, VIDEO = 100_000, 50_000_000


@pytest.fixture
def shard(tmp_path):
    (path,) = write_shards(tmp_path, 4, 1)
    return Shard(path, os.path.getsize(path))


@pytest.fixture
def disk(monkeypatch):
    return Disk(monkeypatch)


def rows(shard, count=PROBES, size=PHOTO):
    """Row n has a caption at byte 1,000 + n, and its largest member at byte n."""
    shards, zeros = [shard] * count, [0] * count
    columns = {
        name: FieldMembers(
            [name] * count, Extents(shards, [*range(at, at + count)], [n] * count, zeros, zeros)
        )
        for name, at, n in [("txt", 1000, 10), ("jpg", 0, size)]
    }
    return Rows(["key"] * count, [shard.url] * count, zeros, [None] * count, columns)


def answers(jobs):
    """For each job, with the probes that it set off finished before the next."""
    with closing(DiskGauge()) as measure:
        found = []
        for job in jobs:
            found.append(measure.is_slow(job))
            if measure._task:
                measure._task.result()
        return found


@pytest.mark.parametrize(
    ("seek", "size", "slow"),
    [
        (20e-3, PHOTO, True),
        (2e-3, PHOTO, True),
        (100e-6, PHOTO, False),  # an SSD
        (100e-6, 4000, True),
        (5e-6, 4000, False),  # the page cache
        (2e-3, VIDEO, False),
        (20e-3, VIDEO, True),
    ],
)
def test_a_seek_is_slow_or_not_by_the_size_of_what_it_reaches(disk, shard, seek, size, slow):
    disk.seek = seek
    assert answers([rows(shard, size=size)]) == [slow]
    assert len(disk.probes) == (SLOW_PROBES if slow else PROBES)
    assert all(probe.offset < PROBES and probe.size == 1 for probe in disk.probes)


@pytest.mark.parametrize(("late", "slow"), [(SLOW_PROBES - 1, False), (SLOW_PROBES, True)])
def test_a_few_slow_members_are_enough_but_a_hiccup_is_not(disk, shard, late, slow):
    disk.seek = lambda read: 0.02 * (read.offset >= PROBES - late)
    assert answers([rows(shard)]) == [slow]


def test_a_busy_machine_is_no_slow_disk(disk, shard):
    disk.seek, disk.noise = 0, 5e-3
    assert answers([rows(shard)]) == [False]


def test_small_batches_add_up_to_a_finding(disk, shard):
    assert answers([rows(shard, 1)] * 4) == [False, False, True, True]


def test_it_pauses_between_rounds(disk, shard, monkeypatch):
    monkeypatch.setattr(gauge, "PAUSE", 3600)
    disk.seek = 0
    assert not any(answers([rows(shard, 1000)] * 50)) and len(disk.probes) == PROBES


@pytest.mark.parametrize(
    ("seeks", "found"),
    [
        ("..S..S...", "........."),
        ("..SSSS...", "....SSSS."),
        ("SS.SS....", "SSSSSSS.."),
    ],
)
def test_it_takes_two_rounds_in_a_row_to_change_the_answer(disk, shard, monkeypatch, seeks, found):
    def jobs():
        for letter in seeks:
            disk.seek = 0.02 * (letter == "S")
            yield rows(shard)

    monkeypatch.setattr(gauge, "PAUSE", 0)
    assert answers(jobs()) == [letter == "S" for letter in found]


def test_only_shards_that_are_read_where_they_lie_are_probed(disk, shard):
    others = shard._replace(digest="unpacked"), shard._replace(url="http://127.0.0.1/a.tar")
    assert not any(answers(map(rows, others))) and not disk.probes


def test_a_missing_shard_is_left_to_its_reader_to_report(disk, shard):
    os.remove(shard.url)
    assert answers([rows(shard)]) == [False]
