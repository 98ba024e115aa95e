"""`verify` reads a store in long ranges, and finds there what it finds on a disk."""

import io
import json
import tarfile

from support import write_tar

import shardpipe as sp
from shardpipe import cli
from shardpipe.inspection.verify import MAX_GAP_BYTES


def report(manifest, capsys):
    cli.main(["verify", str(manifest), "--json"])
    return json.loads(capsys.readouterr().out)


def test_a_small_shard_takes_one_request(server, originals, capsys):
    assert report(f"{server.url}/train.json", capsys) == report(originals, capsys)
    assert len(server.reads()) == 3


def test_damage_and_a_lost_shard_are_named_without_a_request_each(server, capsys):
    shard = server.folder / "train-000.tar"
    shard.write_bytes(shard.read_bytes().replace(b"caption", b"Caption"))
    (server.folder / "train-001.tar").unlink()
    keys = [fault["key"] for fault in report(f"{server.url}/train.json", capsys)["faults"]]
    assert keys == [*(f"{number:05}" for number in range(40)), None]
    assert len(server.reads()) == 3  # what fails its check is asked for once more


def test_links_and_empty_members_are_read_and_a_wide_gap_is_not(server, capsys):
    files = {"a.txt": b"a", "b.txt": b"", "README": bytes(2 * MAX_GAP_BYTES), "c.txt": b"cc"}
    shard = write_tar(server.folder / "gap.tar", files)
    with tarfile.open(shard, "a") as tar:
        link = tarfile.TarInfo("d.txt")
        link.type, link.linkname = tarfile.LNKTYPE, "c.txt"
        tar.addfile(link, io.BytesIO())
    sp.build_manifest(shard, server.folder / "gap.json")
    found = report(f"{server.url}/gap.json", capsys)
    assert (found["ok"], found["samples"], found["bytes_read"]) == (True, 4, 5)
    assert len(server.reads()) == 2
