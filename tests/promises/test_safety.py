"""A shard or a manifest is data: it runs nothing, writes nothing, and cannot exhaust memory."""

import gzip
import json
import struct
import sys
import tarfile
import zipfile
import zlib

import numpy as np
import pytest
from support import picture, run, shardpipe, write_tar
from support.reading import entry, flip, index, link, members, npy, refusal, samples, write_entries

MEGABYTE = gzip.compress(bytes(1 << 20))  # gzip streams may be joined


def test_neither_a_name_nor_a_manifest_runs_a_shell(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    manifest = index(tmp_path, write_tar(tmp_path / "a$(touch ran).tar", {"a.txt": b"a"}))
    assert members(manifest) == {"a.txt": b"a"}
    head = json.loads(manifest.read_text())
    head["shards"][0]["url"] = "pipe:touch ran"
    manifest.write_text(json.dumps(head))
    assert "pipe:" in refusal(samples, manifest)
    assert not (tmp_path / "ran").exists()


def test_member_names_never_become_paths(tmp_path, monkeypatch):
    (deep := tmp_path / "a/b/c").mkdir(parents=True)
    monkeypatch.chdir(deep)
    files = {"../../up.txt": b"up", f"{tmp_path}/absolute.txt": b"absolute", "here.txt": b"here"}
    shard = deep / "a.tgz"
    write_tar(shard, files)
    shard.write_bytes(gzip.compress(shard.read_bytes()))
    assert members(shard, cache_dir=deep / "cache") == files
    assert not list(tmp_path.rglob("*.txt"))

    (deep / "outside.txt").write_text("not in the tar")
    write_entries(shard, link("a.txt", f"{deep}/outside.txt"), link("b.txt", "outside.txt"))
    assert refusal(members, shard).count("no file in this tar") == 2


def test_control_characters_do_not_reach_the_terminal(tmp_path, caplog):
    odd = "\x1b[2J\x07\r\x9b\u202e\udc9b"
    entries = [entry(f"{odd}.txt", b"a cat"), entry(f"b.{odd}"), entry(f"c{odd}.{odd}.txt")]
    entries += entry(f"{odd}/README"), entry(f"d{odd}.jpg", b"\x1b[2J"), link("e.txt", odd)
    shard, manifest = write_entries(tmp_path / "a.tar", *entries), tmp_path / "a.json"
    runs = [shardpipe("index", shard, "-o", manifest, status=1)]
    runs.append(shardpipe("index", shard, "-o", manifest, "--skip-bad", status=1))  # c's two dots
    runs.append(shardpipe("index", shard, "-o", manifest, "--skip-bad", "--split", "first"))
    flip(shard, b"a cat")
    runs += (shardpipe("verify", manifest, *flags, status=1) for flags in ([], ["--json"]))
    samples(manifest, on_error="skip")
    texts = [done.stdout + done.stderr for done in runs]
    for text in *texts, *caplog.messages, refusal(samples, manifest):
        assert "[2J" in text
        assert text.replace("\n", "").isprintable()


# Prints why each shard is refused, with 600 MB more than the imports took and a minute of CPU.
CAPPED = """
import resource, sys, psutil, shardpipe as sp
sp.ValStream
cap = psutil.Process().memory_info().data + (600 << 20)
resource.setrlimit(resource.RLIMIT_DATA, (cap, cap))
resource.setrlimit(resource.RLIMIT_CPU, (60, 60))
for shard in sys.argv[1:]:
    try:
        print(list(sp.Loader(sp.ValStream(shard, batch_size=1), threads=1)))
    except sp.ShardpipeError as error:
        print(repr(error))
"""


def huge_pictures():
    jpeg = bytearray(picture(8, 8))
    struct.pack_into(">HH", jpeg, jpeg.index(b"\xff\xc0") + 5, 60_000, 60_000)
    png = bytearray(picture(8, 8, format="PNG"))
    struct.pack_into(">II", png, 16, 60_000, 60_000)
    struct.pack_into(">I", png, 29, zlib.crc32(png[12:29]))
    return bytes(jpeg), bytes(png)


def npz_of_zeros(path):
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        for number in range(9):  # none is past the limit alone
            archive.writestr(f"{number}.npy", npy(np.zeros(30 << 20, np.uint8)))
    return path.read_bytes()


@pytest.mark.skipif(sys.platform != "linux", reason="needs RLIMIT_DATA")
def test_input_past_a_limit_is_refused_under_a_memory_cap(tmp_path):
    jpeg, png = huge_pictures()
    terabyte, end = entry("a.jpg", size=1 << 40), bytes(1024)
    records = [entry("", pax_headers={str(i): "x" * 900_000})[:-512] for i in range(3)]
    claim = npy(np.zeros(1)).replace(b"(1,), }" + b" " * 9, b"(4000000000,), }")
    cases = [
        (entry("a.jpg", jpeg) + end, "limit of 250,000,000 pixels"),
        (entry("a.png", png) + end, "limit of 250,000,000 pixels"),
        (gzip.compress(terabyte) + MEGABYTE * 9, "past the limit of 1,073,741,824"),
        (entry("a.jpg", size=1 << 80), "past the limit of 1,073,741,824"),
        (entry("a.txt.gz", MEGABYTE * 2000) + end, "limit of 268,435,456"),
        (entry("a.npy.gz", MEGABYTE * 2000) + end, "limit of 268,435,456"),
        (entry("a.npz", npz_of_zeros(tmp_path / "zeros")) + end, "limit of 268,435,456"),
        (entry("a.npy", claim) + end, "is cut short"),
        (entry("x", format=tarfile.GNU_FORMAT, type=b"L", size=4 << 30), "limit of 1,048,576"),
        (b"".join(records) + entry("a.txt") + end, "limit of 1,048,576"),
        (entry("a" * 20_000 + ".txt") + end, "limit of 16,384"),
        (MEGABYTE * 2000, "only zeros"),
        (terabyte, "past the limit of 1,073,741,824"),
    ]
    shards = [tmp_path / f"{number}.tar" for number in range(len(cases))]
    for shard, (data, _) in zip(shards, cases, strict=True):
        shard.write_bytes(data)
    try:
        with shards[-1].open("ab") as file:  # a hole, which takes no room on disk
            file.truncate(len(terabyte) + (1 << 40) + len(end))
        lines = run(sys.executable, "-c", CAPPED, *shards).stdout.splitlines()
    finally:
        shards[-1].unlink()
    for line, shard, (_, cause) in zip(lines, shards, cases, strict=True):
        assert cause in line.partition(f"{shard}: ")[2], line


def test_skip_bad_goes_on_after_a_member_past_the_limit(tmp_path):
    with open(tmp_path / "a.tar", "wb") as file:
        file.write(entry("a.jpg", size=2 << 30))
        file.seek(2 << 30, 1)
        file.write(entry("b.txt", b"b") + bytes(1024))
    with pytest.warns(UserWarning, match='sample "a": .jpg: 2,147,483,648 bytes is past the limit'):
        assert members(index(tmp_path, file.name, skip_bad=True)) == {"b.txt": b"b"}
