"""`shardpipe verify` finds what a run would fail on, and the page's examples run."""

import gzip
import json
import os
import signal
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import psutil
import pytest
from support import ROOT, run, sample, shardpipe, write_shards, write_tar
from support.reading import flip, index, samples

import shardpipe as sp
from shardpipe import cli
from shardpipe.inspection.verify import TASK_BYTES


def report(manifest, *flags, status=1):
    return json.loads(shardpipe("verify", manifest, "--json", *flags, status=status).stdout)


def faults(report):
    return [(Path(fault["shard"]).name, fault["key"]) for fault in report["faults"]]


def test_sound_data_passes_without_loading_torch(manifest):
    done = run(sys.executable, "-X", "importtime", "-m", "shardpipe", "verify", manifest)
    assert done.stdout.startswith("Checked 101 samples")
    assert done.stdout.endswith("no fault.\n")
    assert "torch" not in done.stderr
    assert report(manifest, status=0) == {
        "ok": True,
        "decoded": False,
        "samples": 101,
        "bytes_read": sum(len(data) for n in range(101) for data in sample(n).values()),
        "lacking": {},
        "left_out": [],
        "faults": [],
    }


def test_changed_cut_and_missing_shards_are_listed_together(tmp_path):
    shards = write_shards(tmp_path, 12, 4)
    manifest = index(tmp_path, *shards)
    os.unlink(shards[0])
    flip(shards[1], b"caption 4")
    flip(shards[1], b"JFIF")
    os.truncate(shards[3], 2048)
    assert faults(report(manifest)) == [
        ("train-000.tar", None),
        ("train-001.tar", "00003"),
        ("train-001.tar", "00004"),
        ("train-003.tar", None),
    ]
    lines = shardpipe("verify", manifest, status=1).stdout.splitlines()
    assert lines[2].startswith(f'{shards[1]}: sample "00004": .txt: its CRC-32')
    assert lines[3].count(shards[3]) == 1
    assert lines[4].endswith("4 fault(s).")


def test_decode_finds_exactly_the_samples_that_a_run_skips(tmp_path):
    files = {name: data for number in range(6) for name, data in sample(number).items()}
    files |= {"00001.jpg": files["00001.jpg"][:-99], "00002.txt": b"\xff", "00004.npz": b"PK"}
    manifest = index(tmp_path, write_tar(tmp_path / "a.tar", files))
    assert report(manifest, status=0)["lacking"] == {"npz": 5}
    found = [key for _, key in faults(report(manifest, "--decode"))]
    assert found == ["00001", "00002", "00004"]
    kept = [s["__key__"] for s in samples(manifest, on_error="skip")]
    assert kept == ["00000", "00003", "00005"]


def test_decode_names_every_field_that_it_has_no_decoder_for(tmp_path, capsys):
    files = {"a.bin": b"cut", "b.bin": b"", "a.txt": b"a", "a.raw.gz": gzip.compress(b"RIFF")}
    manifest = str(index(tmp_path, write_tar(tmp_path / "a.tar", files)))
    assert cli.main(["verify", manifest, "--decode", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["not_decoded"] == {"bin": 2, "raw.gz": 1}
    assert cli.main(["verify", manifest, "--decode"]) == 0
    assert "their CRC-32: .bin (2), .raw.gz (1).\n" in capsys.readouterr().out
    assert cli.main(["verify", manifest]) == 0
    assert "Not decoded" not in capsys.readouterr().out


def test_a_sound_copy_in_the_cache_does_not_hide_a_damaged_shard(tmp_path):
    shard = Path(write_tar(tmp_path / "a.tgz", sample(0)))
    shard.write_bytes(gzip.compress(shard.read_bytes(), 0))
    manifest = index(tmp_path, shard)
    assert len(samples(manifest)) == report(manifest, status=0)["samples"] == 1
    flip(shard, b"caption")
    assert faults(report(manifest)) == [("a.tgz", None)]
    assert not list(Path(os.environ["SHARDPIPE_CACHE"], "verify").iterdir())


def test_a_joined_member_is_named_by_its_own_shard(tmp_path):
    captions = write_tar(tmp_path / "captions.tar", {"00001.txt": b"a cat", "00000.txt": b"a dog"})
    manifest = index(tmp_path, *write_shards(tmp_path, 2, 2), join={"new": captions})
    flip(captions, b"a cat")
    assert faults(report(manifest)) == [("captions.tar", "00001")]


def test_what_the_index_skipped_is_recalled_and_is_no_fault(tmp_path):
    with pytest.warns(UserWarning):
        shards = *write_shards(tmp_path, 2, 1), tmp_path / "gone.tar"
        manifest = index(tmp_path, *shards, skip_bad=True)
    assert "The index skipped 1 fault(s)" in shardpipe("verify", manifest).stdout


def test_tables_too_large_to_check_on_opening_are_checked_here(tmp_path):
    manifest = index(tmp_path, *write_shards(tmp_path, 2, 1))
    flip(*tmp_path.glob("*.tables"), b"00001")
    script = (
        "import sys, shardpipe.cli as cli, shardpipe.manifest.read as read;"
        "read.MAX_CHECKED_BYTES = 0; sys.exit(cli.main())"
    )
    done = run(sys.executable, "-c", script, "verify", manifest, status=1)
    assert "tables fail their checksum" in done.stderr
    (fault,) = report(manifest)["faults"]
    assert (fault["shard"], "checksum" in fault["cause"]) == (None, True)


@pytest.fixture
def large(tmp_path):
    """Two shards, of two tasks each."""
    filling = bytes(TASK_BYTES // 4)
    files = {f"{number}.bin": b"member %d" % number + filling for number in range(5)}
    tars = (write_tar(tmp_path / f"{name}.tar", files) for name in "ab")
    return index(tmp_path, *tars, allow_overlap=True)


def test_any_number_of_processes_gives_one_report(large):
    flip(large.with_name("a.tar"), b"member 4")
    large.with_name("b.tar").unlink()
    alone = report(large, "--workers", 1)
    assert (alone["samples"], faults(alone)) == (10, [("a.tar", "4"), ("b.tar", None)])
    assert report(large, "--workers", 3) == alone


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGKILL])
def test_its_processes_end_when_it_is_stopped(large, how):
    stalled = large.with_name("b.tar")
    stalled.unlink()
    os.mkfifo(stalled)  # a read that never returns, as on a lost mount
    command = sys.executable, "-m", "shardpipe", "verify", large, "--workers", "2"
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    heed = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)  # a background job ignores it
    with psutil.Popen(command, cwd=ROOT, preexec_fn=heed, **pipes) as main:
        while len(main.children()) < 2:
            assert main.poll() is None
            time.sleep(0.05)
        main.send_signal(how)
        assert main.stdout.read() == b""  # which ends when the last process that shares it does


def test_the_function_gives_the_commands_report(tmp_path, capsys):
    with sp.Writer(tmp_path) as out:
        out.write({"__key__": "a", "txt": "whole"})
        out.write({"__key__": "b", "txt": "spoilt", "bin": b""})
    assert sp.verify(out.manifest)["ok"]
    tar = tmp_path / "shard-000000.tar"
    tar.write_bytes(tar.read_bytes().replace(b"spoilt", b"SPOILT"))
    report = sp.verify(sp.Dataset(out.manifest), decode=True, workers=1)
    assert not report["ok"] and [fault["key"] for fault in report["faults"]] == ["b"]
    assert cli.main(["verify", str(out.manifest), "--decode", "--json"]) == 1
    assert json.loads(capsys.readouterr().out) == report
    with pytest.raises(sp.ShardpipeError, match="Cannot read the manifest"):
        sp.verify(tmp_path / "none.json")
