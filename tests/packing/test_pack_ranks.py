"""`pack` writes the same bytes on any number of ranks, and goes on after any of them is killed."""

import multiprocessing
import os
import re
import shutil
import signal
import sys
from contextlib import nullcontext
from functools import partial
from itertools import count
from pathlib import Path
from types import SimpleNamespace

import pyarrow.parquet
import pytest
from support import examples, picture, torchrun
from support.commands import refusal, write_folder

import shardpipe as sp
from shardpipe.packing import job, parts, workspace
from shardpipe.ranks import sharing

FLAGS = {"shard_size": "20kB", "val": 4}
FORK = multiprocessing.get_context("fork")  # a rank costs milliseconds

pytestmark = pytest.mark.filterwarnings("ignore:.*(multi-threaded|left out)")


@pytest.fixture(autouse=True)
def _no_syncing(monkeypatch):
    """A kill loses nothing that the kernel has."""
    monkeypatch.setattr(os, "fsync", lambda _: None)


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    """Sorted by class, with two copies of each image."""
    files = {f"c{n // 8}/{n:02}.jpg": picture(32, 24 + n % 12, n % 12) for n in range(24)}
    return write_folder(tmp_path_factory.mktemp("photos"), files)


@pytest.fixture(scope="module")
def alone(photos, tmp_path_factory):
    sp.pack(photos, folder := tmp_path_factory.mktemp("alone"), **FLAGS)
    return files(folder)


def files(folder):
    return {p.name: p.is_file() and p.read_bytes() for p in folder.iterdir() if p.name != ".packed"}


def start(rank, world_size, *places, before=lambda: None, **flags):
    def work():
        os.environ.update(RANK=str(rank), WORLD_SIZE=str(world_size))
        before()
        sp.pack(*places, distributed=True, **FLAGS | flags)

    (process := FORK.Process(target=work, daemon=True)).start()
    return process


def ends(*processes):
    for process in processes:
        process.join(60)
    return [process.exitcode for process in processes]


def on_ranks(world_size, *places, **flags):
    return ends(*(start(rank, world_size, *places, **flags) for rank in range(world_size)))


def signal_at_rename(number, sent=signal.SIGKILL):
    """Every step of a run ends in a rename."""

    def install():
        rename, calls = Path.rename, count()

        def counted(*paths):
            if next(calls) == number:
                os.kill(os.getpid(), sent)
            return rename(*paths)

        Path.rename = counted

    return install


@pytest.fixture
def written(monkeypatch):
    """The parts that this process writes."""
    write, calls = parts.PartWriter.write, []
    monkeypatch.setattr(parts.PartWriter, "write", lambda *a: calls.append(write(*a)))
    return calls


def test_torchrun_writes_the_bytes_of_one_process_and_reports_once(photos, alone, tmp_path):
    flags = "--shard-size", "20kB", "--val", 4, "--distributed"
    done = torchrun(
        2, "--no-python", sys.executable, "-m", "shardpipe", "pack", photos, "-o", tmp_path, *flags
    )
    assert files(tmp_path) == alone and done.stdout.count("Read it with") == 1


@pytest.mark.parametrize("has_locks", [True, False])
def test_any_number_of_ranks_writes_the_same(photos, alone, tmp_path, monkeypatch, has_locks):
    if not has_locks:
        for module in sharing, workspace:
            monkeypatch.setattr(module, "lock_file", lambda *_, **__: nullcontext())
    assert on_ranks(4, photos, tmp_path) == [0] * 4 and files(tmp_path) == alone


def test_left_out_samples_do_not_make_the_ranks_matter(photos, tmp_path):
    source = write_folder(shutil.copytree(photos, tmp_path / "in"), {"c1/bad.jpg": b"no"})
    with pytest.warns(sp.ShardpipeWarning, match="1 sample.*bad.jpg"):
        sp.pack(source, tmp_path / "one", skip_bad=True, **FLAGS)
    assert on_ranks(2, source, tmp_path / "two", skip_bad=True) == [0, 0]
    assert files(tmp_path / "two") == files(tmp_path / "one")
    assert on_ranks(2, source, tmp_path / "none") == [1, 1]
    assert not list((tmp_path / "none").glob("[!.]*"))


def test_parquet_is_shuffled_as_a_whole_however_it_is_read(tmp_path, monkeypatch):
    images = [{"bytes": picture(8, 8, n % 12), "path": ""} for n in range(24)]
    table = pyarrow.table({"image": images, "row": range(24)})
    pyarrow.parquet.write_table(table, source := tmp_path / "a.parquet", row_group_size=6)
    sp.pack(source, tmp_path / "one", **FLAGS)
    monkeypatch.setattr("shardpipe.packing.parquet.table.PART_BYTES", 1)
    assert on_ranks(3, source, tmp_path / "three") == [0] * 3
    assert files(tmp_path / "three") == files(tmp_path / "one")
    sides = (sp.Dataset(tmp_path / "three" / name) for name in ("manifest.json", "val.json"))
    train, val = (side.column("row") for side in sides)
    assert len(set(train[:6] // 6)) > 2 and sorted([*train, *val]) == list(range(24))
    assert len(val) == 8 and set(train % 12).isdisjoint(val % 12)


def test_it_goes_on_after_a_kill_at_any_step(tmp_path, written, monkeypatch):
    photos = write_folder(tmp_path / "in", {f"{n}.jpg": picture(8, 8, n) for n in range(5)})
    flags = {"shard_size": "11kB", "val": 0, "overwrite": True}  # which is for three samples
    sp.pack(photos, tmp_path / "old", seed=1)
    # The first part is a shard, and the second shard is copied from two.
    monkeypatch.setattr(job, "cut", lambda numbers, *_: [numbers[:3], numbers[3:4], numbers[4:]])
    written.clear()
    sp.pack(photos, tmp_path / "whole", **flags)
    whole, old, total = files(tmp_path / "whole"), files(tmp_path / "old"), len(written)
    for step in count():
        out = shutil.copytree(tmp_path / "old", tmp_path / str(step))
        if ends(start(0, 3, photos, out, before=signal_at_rename(step), **flags)) == [0]:
            break
        if "manifest.json" in (left := files(out)):
            assert any(own.items() <= left.items() for own in (old, whole))
        written.clear()
        sp.pack(photos, out, **flags)
        assert files(out) == whole and len(written) == max(0, total - step)
    assert step > total + len(old) + len(whole) and len(whole) == 4


@pytest.mark.parametrize("victim", [0, 1])
def test_the_living_take_over_at_once_from_a_killed_rank(photos, alone, tmp_path, victim):
    stopped = start(victim, 2, photos, tmp_path, before=signal_at_rename(1, signal.SIGSTOP))
    os.waitpid(stopped.pid, os.WUNTRACED)
    living = start(1 - victim, 2, photos, tmp_path)
    living.join(0.3)
    assert living.is_alive() and not list(tmp_path.glob("*.json"))
    stopped.kill()
    assert ends(stopped, living) == [-9, 0] and files(tmp_path) == alone


def test_a_stuck_rank_is_passed_over_and_does_no_harm_later(photos, alone, tmp_path, monkeypatch):
    monkeypatch.setenv("SHARDPIPE_PATIENCE", "0.1")
    monkeypatch.setattr(workspace, "_REMOVAL_SECONDS", 0)
    stuck = start(0, 2, photos, tmp_path, before=signal_at_rename(1, signal.SIGSTOP))
    os.waitpid(stuck.pid, os.WUNTRACED)
    assert "other flags" in refusal("pack", photos, "-o", tmp_path)
    assert ends(start(1, 2, photos, tmp_path)) == [0]
    os.kill(stuck.pid, signal.SIGCONT)
    assert ends(stuck) == [0] and files(tmp_path) == alone


def test_a_rank_that_comes_after_the_end_has_nothing_to_do(photos, tmp_path, written, monkeypatch):
    assert ends(start(0, 2, photos, tmp_path)) == [0]
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    for overwrite in False, True:
        result = sp.pack(photos, tmp_path, distributed=True, overwrite=overwrite, **FLAGS)
        assert result["splits"]["val"]["samples"] == 8 and not written
    (tmp_path / "val.json").unlink()
    with pytest.raises(sp.ShardpipeError, match="pass overwrite=True"):
        sp.pack(photos, tmp_path, distributed=True, **FLAGS)


@pytest.mark.parametrize("change", ["flag", "bytes", "name"])
def test_parts_of_another_source_or_other_flags_are_not_used(photos, tmp_path, change):
    source, out = shutil.copytree(photos, tmp_path / "in"), tmp_path / "out"
    assert ends(start(0, 1, source, out, before=signal_at_rename(3))) == [-9]
    flags, image = FLAGS | {"seed": int(change == "flag")}, source / "c0/00.jpg"
    if change == "bytes":  # with its size and its time as they were
        before, data = image.stat(), image.read_bytes()
        image.write_bytes(data[:-3] + bytes([data[-3] ^ 1]) + data[-2:])
        os.utime(image, ns=(before.st_atime_ns, before.st_mtime_ns))
    elif change == "name":
        image.rename(source / "c0/zero.jpg")
    with pytest.warns(sp.ShardpipeWarning, match="3 part.* begins anew"):
        sp.pack(source, out, **flags)
    sp.pack(source, tmp_path / "fresh", **flags)
    assert files(out) == files(tmp_path / "fresh")


def test_the_recipe_for_ray_works_in_plain_processes(photos, tmp_path, monkeypatch):
    def remote(function):
        def call(variables, *places, **flags):
            def work():
                os.environ.update(variables)
                function(*places, **flags)

            (process := FORK.Process(target=work, daemon=True)).start()
            return process

        def options(runtime_env):
            return SimpleNamespace(remote=partial(call, runtime_env["env_vars"]))

        return SimpleNamespace(options=options)

    ray = SimpleNamespace(remote=remote, get=lambda processes: ends(*processes))
    monkeypatch.setitem(sys.modules, "ray", ray)
    monkeypatch.chdir(tmp_path)
    Path("photos").symlink_to(photos)
    (code,) = (code for code in examples("docs/guides/cluster.md") if re.search(r"\bray\b", code))
    exec(code, names := {})
    sp.pack("photos", "alone", val="10%")
    assert names["results"] == [0] * 4 and files(tmp_path / "shards") == files(tmp_path / "alone")
