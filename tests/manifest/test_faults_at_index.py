"""A damaged shard is named by shard, key and cause, and indexing never leaves half a manifest."""

import json
import os
import random
import shutil
import signal
import sys
from contextlib import suppress
from pathlib import Path

import pytest
from support import picture, run, sample, shardpipe, write_shards, write_tar
from support.reading import entry, index, link, members, needs, refusal, samples, write_entries

import shardpipe as sp
from shardpipe.manifest.format import VERSION

LFS = b"version https://git-lfs.github.com/spec/v1\noid sha256:4d7a\nsize 12345\n"


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "the file is empty"),
        (LFS, "Git LFS pointer"),
        (b"\n<!DOCTYPE html>" + b"<p>Not found</p>" * 99, "HTML or XML page"),
        (b'<?xml version="1.0"?><Error><Code>AccessDenied</Code></Error>', "HTML or XML page"),
        (b'{"error": "Invalid credentials"}', "JSON"),
        (b"PK\3\4" + bytes(600), "zip file"),
        (picture(64, 64), r"starts with b'\xff\xd8"),
    ],
    ids=lambda case: case if isinstance(case, str) else "",
)
def test_a_file_that_is_no_tar(tmp_path, data, cause):
    (tmp_path / "a.tar").write_bytes(data)
    message = refusal(index, tmp_path, tmp_path / "a.tar")
    assert cause in message.partition("a.tar: not a tar")[2]


A, B, END = entry("a.txt", b"a"), entry("b.txt", b"b"), bytes(1024)


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (A + B, 'before its end marker (last sample reached: "b"'),
        (A + b"c" + B[1:] + END, "the header at byte 1,024 fails its checksum"),
        (A + bytes(512) + B[512:] + END, "data follows the end marker"),
        (A + END + B + END, "joined with cat"),
        (A + bytes(30 * 10240 - len(A)), "an unfinished download"),
        (A + entry("é.txt")[:1024] + END, "has no header"),
        (A + B + A + END, 'sample "a": .txt: appears twice'),
        (A + entry("a.TXT") + END, 'sample "a": .txt: appears twice'),
        (A + link("b.txt", "../../a.txt") + END, 'sample "b": .txt: links to "../../a.txt"'),
        (link("a.txt", "b.txt") + link("b.txt", "a.txt") + END, 'sample "a": .txt: links to'),
        (A + link("b.jpg", "a.txt") + END, 'sample "b": .jpg: unreadable picture header'),
    ],
    ids=lambda case: case if isinstance(case, str) else "",
)
def test_a_corrupt_or_ambiguous_tar(tmp_path, data, cause):
    (tmp_path / "a.tar").write_bytes(data)
    assert cause in refusal(index, tmp_path, tmp_path / "a.tar").partition("a.tar: ")[2]


@needs("tar")
@pytest.mark.parametrize("form", ["gnu", "pax"])
def test_a_sparse_member_is_named_and_the_others_are_found(tmp_path, form):
    if "GNU" not in run("tar", "--version").stdout:
        pytest.skip("needs GNU tar")
    with open(tmp_path / "a.bin", "wb") as file:
        for island in range(40):  # more than one header's map holds
            file.seek(island << 16)
            file.write(b"data")
    (tmp_path / "b.bin").write_bytes(b"b")
    options = "--sparse", "--hole-detection=raw", f"--format={form}"
    run("tar", *options, "-cf", "a.tar", "a.bin", "b.bin", cwd=tmp_path)
    if (tmp_path / "a.tar").stat().st_size > 1 << 20:
        pytest.skip("this file system has no holes")
    with pytest.warns(UserWarning, match='sample "a": .bin: is stored as a sparse file'):
        assert members(index(tmp_path, tmp_path / "a.tar", skip_bad=True)) == {"b.bin": b"b"}


def test_all_faults_come_together_and_skip_bad_records_them(tmp_path):
    shards = list(map(Path, write_shards(tmp_path, 20, 5)))
    out = tmp_path / "out"
    command = "index", tmp_path / "train-{000..004}.tar", "-o", out / "train.json"
    shardpipe(*command)
    before = {path: path.read_bytes() for path in out.iterdir()}

    shards[0].unlink()
    shards[1].write_bytes(LFS)
    write_tar(shards[2], sample(8) | sample(9) | {"00009.jpg": b"<html>"})
    os.truncate(shards[3], shards[3].read_bytes().index(b"00014.txt"))
    faults = shardpipe(*command, status=1).stderr.partition("4 fault(s):")[2].splitlines()
    assert [line.removeprefix(f"  {tmp_path}/")[:28] for line in faults[1:-1]] == [
        "train-000.tar: no such file",
        "train-001.tar: not a tar but",
        'train-002.tar: sample "00009',
        "train-003.tar: the tar is cu",
    ]
    assert "--skip-bad" in faults[-1]
    assert {path: path.read_bytes() for path in out.iterdir()} == before

    assert "4 fault(s)" in shardpipe(*command, "--skip-bad").stdout
    sound = {k: v for number in (8, 12, 13, 16, 17, 18, 19) for k, v in sample(number).items()}
    assert members(out / "train.json") == sound
    left_out = json.loads((out / "train.json").read_text())["left_out"]
    assert [(fault["shard"], fault["key"]) for fault in left_out] == [
        (f"../train-00{i}.tar", key) for i, key in enumerate([None, None, "00009", None])
    ]


@pytest.mark.parametrize("on_error", ["raise", "skip"])
def test_a_stream_from_a_cut_tar_gives_advice_that_a_stream_can_follow(tmp_path, on_error):
    shards = write_shards(tmp_path, 8, 2)
    last = tmp_path / "train-001.tar"
    os.truncate(last, last.read_bytes().index(b"00007.txt"))
    message = refusal(sp.TrainStream, shards, batch_size=2, on_error=on_error)
    assert "cut short" in message and "`shardpipe index --skip-bad`" in message
    assert "pass that manifest" in message and "Nothing was written" not in message


def test_what_is_saved_from_a_cut_tar_keeps_its_linked_members(tmp_path):
    entries = [entry("caption", b"a cat")]
    for key in "abc":
        entries += entry(f"{key}.bin", b"x"), entry(f"{key}.cls", b"1")
        entries.append(link(f"{key}.txt", "caption"))
    (tmp_path / "a.tar").write_bytes(b"".join(entries))
    with pytest.warns(UserWarning, match="surely whole: 2 of the 3"):
        manifest = index(tmp_path, tmp_path / "a.tar", skip_bad=True)
    assert [s["txt"] for s in samples(manifest)] == ["a cat", "a cat"]


def test_a_shard_that_was_copied_works_and_one_that_changed_does_not(tmp_path):
    index(tmp_path / "old", write_tar(tmp_path / "old/a.tar", {"a.txt": b"cat", "b.txt": b"dog"}))
    shutil.copytree(tmp_path / "old", tmp_path / "new", copy_function=shutil.copyfile)
    shutil.rmtree(tmp_path / "old")
    manifest, shard = tmp_path / "new/index.json", tmp_path / "new/a.tar"
    assert members(manifest) == {"a.txt": b"cat", "b.txt": b"dog"}

    was = shard.stat()
    write_tar(shard, {"b.txt": b"dog", "a.txt": b"cat"})
    os.utime(shard, ns=(was.st_atime_ns, was.st_mtime_ns))
    assert 'a.tar: sample "a": .txt: its CRC-32' in refusal(members, manifest)
    assert list(members(index(shard.parent, shard))) == ["b.txt", "a.txt"]
    write_entries(shard, A)
    assert "when it was indexed" in refusal(sp.ValStream, manifest, batch_size=1, on_error="skip")


# `shardpipe index`, printing the shards that it opens, and killed at its nth rename or removal.
KILLED = """
import os, sys
from shardpipe.cli import main
left = int(sys.argv[1])
def hook(event, arguments):
    global left
    if event == "open" and str(arguments[0]).endswith(".tar"):
        print("opened", os.path.basename(arguments[0]), flush=True)
    if event in ("os.rename", "os.remove") and not (left := left - 1):
        os.kill(os.getpid(), 9)
sys.addaudithook(hook)
sys.exit(main(["index", *sys.argv[2:]]))
"""


@pytest.mark.parametrize("moment", [1, 2, 3, 4, 5])
def test_killed_at_any_moment_it_leaves_a_whole_manifest_and_goes_on(tmp_path, moment):
    def opened(moment, status):
        done = run(sys.executable, "-c", KILLED, moment, tmp_path, "-o", manifest, status=status)
        return [line[-5] for line in done.stdout.splitlines() if line.startswith("opened")]

    manifest = index(tmp_path, *(write_tar(tmp_path / f"{i}.tar", sample(i)) for i in (0, 1)))
    old = manifest.read_bytes()
    write_tar(tmp_path / "2.tar", sample(2))
    write_tar(tmp_path / "3.tar", sample(3))
    assert opened(moment, -signal.SIGKILL) == ["2", "3"][:moment]
    assert len(samples(manifest)) == (2 if manifest.read_bytes() == old else 4)

    write_tar(tmp_path / "1.tar", sample(5) | sample(6))
    assert opened(0, 0) == ["1", *["2", "3"][moment - 1 :]]
    assert [int(s["__key__"]) for s in samples(manifest)] == [0, 5, 6, 2, 3]


def test_a_damaged_or_newer_manifest_is_refused_with_the_reason(tmp_path):
    manifest = index(tmp_path, *write_shards(tmp_path, 4, 2))
    (tables,) = tmp_path.glob("*.tables")
    text, data = manifest.read_text(), tables.read_bytes()
    head = json.loads(text)
    for damaged, reason in [
        (text[: len(text) // 2], "not JSON"),
        ("[]", "not a shardpipe manifest"),
        (json.dumps(head | {"version": VERSION + 1}), "Upgrade shardpipe"),
        (json.dumps(head | {"shards": head["shards"][:1]}), "damaged"),
        (json.dumps(head | {"fields": None}), "damaged"),
    ]:
        manifest.write_text(damaged)
        assert reason in refusal(samples, manifest)

    manifest.write_text(text)
    for at in random.Random(0).sample(range(len(data)), 10):
        tables.write_bytes(data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :])
        assert "fail their checksum" in refusal(samples, manifest)
    tables.write_bytes(data[:-1])
    assert "not as long as it was written" in refusal(samples, manifest)
    tables.unlink()
    assert tables.name in refusal(samples, manifest)


def test_a_changed_bit_of_a_manifest_is_refused_or_changes_nothing(tmp_path):
    def read():
        batches = sp.ValStream(manifest, batch_size=4, decode=False)
        return [(b["__key__"], b["jpg"], b["txt"], b["cls"]) for b in batches]

    manifest = index(tmp_path, *write_shards(tmp_path, 4, 2))
    data, expected = manifest.read_bytes(), read()
    for at in range(len(data)):
        manifest.unlink()
        manifest.write_bytes(data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :])
        with suppress(sp.ShardpipeError):
            assert read() == expected, data[: at + 1]
