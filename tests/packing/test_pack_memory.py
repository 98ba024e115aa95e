"""The listing of a source is on disk, so the memory of `pack` hardly depends on its length."""

import sqlite3
import tracemalloc

import pytest
from support import picture
from support.commands import write_folder

import shardpipe as sp
from shardpipe.packing import indexed, job, metadata, spool

FEW, MANY = 60, 460
# For each sample. Python's own caches are still filling at these counts, and take about half of it.
MOST_BYTES = 250


def captions(numbers):
    return {f"{n}.png": None for n in numbers} | {f"{n}.txt": f"Photo {n}" for n in numbers}


def classes(numbers):
    return {f"class{n % 3}/{n}.png": None for n in numbers}


def table(numbers):
    rows = "".join(f"{n}.png,Photo {n},{n}.5\n" for n in numbers)
    return {f"{n}.png": None for n in numbers} | {"metadata.csv": f"file_name,text,score\n{rows}"}


def write(folder, make, count):
    image, files = picture(8, 8, format="PNG"), make(range(count))
    return write_folder(folder, {name: own or image + name.encode() for name, own in files.items()})


def in_small_steps(monkeypatch):
    """So that a few samples are as many."""
    for module in spool, indexed, metadata:
        monkeypatch.setattr(module, "HELD", 16)


@pytest.mark.parametrize("make", [captions, classes, table, "manifest"])
def test_the_listing_is_not_held_in_memory(tmp_path, monkeypatch, make):
    class Listed(Exception):
        pass

    def stop(_):
        raise Listed(tracemalloc.get_traced_memory()[1])

    def peak(source):
        tracemalloc.start()
        try:
            with pytest.raises(Listed) as caught:
                sp.pack(source, tmp_path / "out")
        finally:
            tracemalloc.stop()
        return caught.value.args[0]

    def source(count):
        folder = write(tmp_path / f"{count}/in", classes if make == "manifest" else make, count)
        if make != "manifest":
            return folder
        return sp.pack(folder, tmp_path / f"{count}/shards")["splits"]["train"]["manifest"]

    few, many = source(FEW), source(MANY)
    in_small_steps(monkeypatch)
    monkeypatch.setattr(job._Job, "make_ready", stop)
    monkeypatch.setattr("shardpipe.packing.splits.PROBED", 10)
    peak(many)  # which fills the caches
    assert peak(many) - peak(few) < MOST_BYTES * (MANY - FEW)


def test_a_listing_on_disk_gives_the_same_bytes(tmp_path, monkeypatch):
    def files(numbers):
        return table(numbers) | {f"{n}.tokens.txt": "stray" for n in numbers}

    folder = write(tmp_path / "in", files, 50)
    results = [sp.pack(folder, tmp_path / "held", val=5)]
    in_small_steps(monkeypatch)
    results.append(sp.pack(folder, tmp_path / "spilled", val=5))
    assert results[0]["ignored"] == results[1]["ignored"] != {}
    for file in (tmp_path / "held").iterdir():
        assert file.read_bytes() == (tmp_path / "spilled" / file.name).read_bytes()


def test_spools_act_as_lists_and_dicts_do(monkeypatch):
    in_small_steps(monkeypatch)
    names = [f"{letter}{n * 7 % 100}" for n in range(100) for letter in "aÉ\udcff\U0001f600"] * 2
    items = list(enumerate(names))
    stored = spool.Spool(items)
    assert list(stored) == [stored[n] for n in range(len(stored))] == items
    assert list(spool.sort(items, lambda item: item[1])) == sorted(items, key=lambda item: item[1])
    lookup = spool.Lookup((name, number) for number, name in items)
    assert lookup.find("\udcff0") == [2, 402] and lookup.first("É0") == 1
    assert "a0" in lookup.repeated() and "b" not in lookup and lookup.first("b") is None


def test_a_full_temporary_folder_is_named(tmp_path, monkeypatch):
    def connect(*arguments, real=sqlite3.connect, **options):
        database = real(*arguments, **options)
        database.execute("PRAGMA max_page_count = 1")
        return database

    in_small_steps(monkeypatch)
    monkeypatch.setattr(sqlite3, "connect", connect)
    with pytest.raises(sp.ShardpipeError, match=r"disk is full\. Set TMPDIR"):
        sp.pack(write(tmp_path / "in", captions, 20), tmp_path / "out")
