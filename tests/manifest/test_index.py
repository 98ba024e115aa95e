"""`shardpipe index`: what it takes, what it writes, and what it leaves alone."""

import fcntl
import json
import os
import pty
import struct
import subprocess
import sys
import termios
from contextlib import suppress

import pytest
from support import ROOT, run, shardpipe, valid_keys, write_shards, write_tar

import shardpipe as sp


def written(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.mark.parametrize(
    "urls",
    [
        "data",
        "data/*.tar",
        "data/train-{000..002}.tar",
        "data/train-000.tar::data/train-{001,002}.tar",
        "list.txt",
        ["data/train-000.tar", "data/train-00[12].tar"],
    ],
)
def test_every_way_to_name_shards_gives_the_same_bytes(tmp_path, monkeypatch, urls):
    monkeypatch.chdir(tmp_path)
    shards = write_shards("data", 9, 3)
    (tmp_path / "list.txt").write_text("\n".join(shards))
    before = written(tmp_path / "data")
    sp.build_manifest(shards, "first/m.json")
    monkeypatch.setenv("SHARDPIPE_CACHE", str(tmp_path / "another cache"))
    sp.build_manifest(urls, "second/m.json")
    assert written(tmp_path / "first") == written(tmp_path / "second")
    assert written(tmp_path / "data") == before
    head = json.loads((tmp_path / "second/m.json").read_text())
    assert (head["samples"], head["shards"][2]["url"]) == (9, "../data/train-002.tar")


def test_scanning_in_parallel_changes_nothing(tmp_path, monkeypatch):
    shards = [write_tar(tmp_path / f"{i}.tar", {f"{i}.bin": bytes([i]) * 9**7}) for i in range(8)]
    for workers in 1, 3:
        monkeypatch.setenv("SHARDPIPE_CACHE", str(tmp_path / f"cache{workers}"))
        sp.build_manifest(shards, tmp_path / f"by{workers}" / "m.json", workers=workers)
    assert written(tmp_path / "by1") == written(tmp_path / "by3")
    stream = sp.ValStream(tmp_path / "by3/m.json", batch_size=8)
    assert valid_keys(stream) == list("01234567")


def test_the_command_prints_a_summary_and_imports_no_torch(tmp_path):
    write_shards(tmp_path, 14, 2)
    arguments = "-m", "shardpipe", "index", tmp_path, "-o", tmp_path / "m.json"
    done = run(sys.executable, "-X", "importtime", *arguments)
    assert "14 samples in 2 shard(s)" in done.stdout and "6 sizes, 48x48 to " in done.stdout
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "numpy" in imported and not {"torch", "webdataset"} & imported


def test_progress_shows_on_a_terminal_only(tmp_path):
    write_shards(tmp_path, 4, 2)
    arguments = ["index", str(tmp_path), "-o", str(tmp_path / "m.json")]
    screen, terminal = pty.openpty()
    fcntl.ioctl(terminal, termios.TIOCSWINSZ, struct.pack("4H", 24, 80, 0, 0))
    environment = os.environ | {"SHARDPIPE_CACHE": str(tmp_path / "cache")}
    command = [sys.executable, "-m", "shardpipe", *arguments]
    subprocess.run(command, stderr=terminal, cwd=ROOT, env=environment, check=True)
    os.close(terminal)
    shown = b""
    with suppress(OSError), open(screen, "rb", buffering=0) as file:
        shown = file.read(4096)
    assert b"B/s" in shown and shardpipe(*arguments).stderr == ""


def test_an_error_is_one_message_and_a_failing_status(tmp_path):
    done = shardpipe("index", tmp_path / "*.tar", "-o", tmp_path / "m.json", status=1)
    assert done.stderr == f"error: No file matches {tmp_path}/*.tar.\n"
