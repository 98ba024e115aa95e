"""Columns in parallel tars, and subsets by key."""

import gzip
import json
import shutil
from pathlib import Path

import pytest
from support import shardpipe, valid_keys, write_shards, write_tar

import shardpipe as sp


def captions(path, numbers):
    return write_tar(path, {f"{n:05}.txt": f"new {n}".encode() for n in numbers})


def column(manifest, name):
    batches = sp.ValStream(manifest, batch_size=4, decode=False)
    return {k: v for b in batches for k, v in zip(b["__key__"], b[name], strict=True)}


def test_members_join_by_key_from_any_shard_and_the_unmatched_are_reported(tmp_path):
    write_shards(tmp_path / "images", 6, 2)
    captions(tmp_path / "new/a.tar", [5, 0, 77])
    for name, numbers in ("b", [3, 1]), ("c", [4]):
        tar = Path(captions(tmp_path / f"new/{name}.tar", numbers))
        tar.write_bytes(gzip.compress(tar.read_bytes()))
    done = shardpipe("index", "images", "--join", "new=new/*.tar", "-o", "m.json", cwd=tmp_path)
    assert "1 samples without it, such as 00002" in done.stderr
    assert "1 keys without a sample, such as 00077" in done.stderr
    expected = {f"{n:05}": None if n == 2 else f"new {n}".encode() for n in range(6)}
    assert column(tmp_path / "m.json", "new.txt") == expected
    assert column(tmp_path / "m.json", "txt")["00002"] == b"caption 2"
    record = json.loads((tmp_path / "m.json").read_text())["joins"]["new"]
    assert record["samples without it"] == {"count": 1, "first": ["00002"]}


def test_joining_a_column_keeps_the_order_and_the_state(tmp_path):
    shards = [write_tar(tmp_path / "a.tar", {f"{n:05}.bin": bytes(10) for n in range(1500)})]
    big = write_tar(tmp_path / "b.tar", {f"{n:05}.bin": bytes(9000) for n in range(1500)})
    plain = sp.Loader(sp.TrainStream(sp.build_manifest(shards, tmp_path / "a.json"), batch_size=8))
    manifest = sp.build_manifest(shards, tmp_path / "b.json", join={"big": big})
    joined = sp.Loader(sp.TrainStream(manifest, batch_size=8))
    plain.skip(5)
    joined.load_state_dict(plain.state_dict())
    assert valid_keys(joined.batches(20)) == valid_keys(plain.batches(20))


def test_keys_that_start_again_in_each_shard_join_shard_by_shard(tmp_path):
    shards = [write_tar(tmp_path / f"{i}.tar", {"0.cls": b"%d" % i}) for i in range(3)]
    texts = [{"0.txt": b"first"}, {}, {"0.txt": b"third"}]
    extra = [write_tar(tmp_path / f"x{i}.tar", members) for i, members in enumerate(texts)]
    with pytest.warns(UserWarning, match="1 samples without it"):
        manifest = sp.build_manifest(shards, tmp_path / "m.json", join={"x": extra})
    (batch,) = sp.ValStream(manifest, batch_size=3)
    assert batch["x.txt"] == ["first", None, "third"]
    with pytest.raises(sp.ShardpipeError, match="shards must pair up"):
        sp.build_manifest(shards, tmp_path / "m.json", join={"x": extra[:1]})


def test_a_join_that_cannot_be_right_is_refused(tmp_path):
    shards = write_shards(tmp_path, 3, 1)
    other = write_tar(tmp_path / "other.tar", {"x/00000.txt": b""})
    for join, message in [
        ({"new": other}, r"no key matches.*00000.*x/00000"),
        ({"New Captions": other}, "lower-case"),
        ({"new": tmp_path / "gone.tar"}, "gone.tar: no such file"),
        ({"new": write_tar(tmp_path / "empty.tar", {})}, "no sample"),
    ]:
        with pytest.raises(sp.ShardpipeError, match=message):
            sp.build_manifest(shards, tmp_path / "m.json", join=join)


def test_a_joined_dataset_moves_whole_and_a_lost_column_is_noticed_at_the_start(tmp_path):
    shards, new = write_shards(tmp_path / "a", 3, 1), captions(tmp_path / "a/new.tar", range(3))
    sp.build_manifest(shards, tmp_path / "a/m.json", join={"new": new})
    shutil.move(tmp_path / "a", tmp_path / "b")
    assert column(tmp_path / "b/m.json", "new.txt")["00001"] == b"new 1"
    (tmp_path / "b/new.tar").unlink()
    with pytest.raises(sp.ShardpipeError, match=r"new\.tar"):
        sp.ValStream(tmp_path / "b/m.json", batch_size=1)


def test_lists_of_keys_select_a_subset_with_its_joined_members(tmp_path):
    shards, new = write_shards(tmp_path, 9, 3), captions(tmp_path / "new.tar", range(9))
    (tmp_path / "keep.txt").write_bytes(b"\xef\xbb\xbf00001\r\n\r\n 00007 \r\n00008\r\n00777")
    with pytest.warns(UserWarning, match=r"1 listed key\(s\) match no sample: 00777"):
        manifest = sp.build_manifest(
            shards,
            tmp_path / "m.json",
            join={"new": new},
            keep=tmp_path / "keep.txt",
            exclude=["00007"],
        )
    assert column(manifest, "new.txt") == {"00001": b"new 1", "00008": b"new 8"}
    assert json.loads(manifest.read_text())["excluded"] == 7


@pytest.mark.parametrize(
    ("content", "message"), [(b"", "leave none"), ("00001".encode("utf-16"), "not UTF-8")]
)
def test_a_list_of_keys_that_cannot_be_right_is_refused(tmp_path, content, message):
    (tmp_path / "keep.txt").write_bytes(content)
    with pytest.raises(sp.ShardpipeError, match=message):
        sp.build_manifest(
            write_shards(tmp_path, 3, 1), tmp_path / "m.json", keep=tmp_path / "keep.txt"
        )


@pytest.mark.filterwarnings("error")
def test_a_joined_field_with_a_dot_is_not_taken_for_a_stray_name(tmp_path):
    masks = write_tar(tmp_path / "m.tar", {f"{n:05}.seg.bin": b"" for n in range(3)})
    more = captions(tmp_path / "c.tar", range(3))
    join = {"m": masks, "c": more}
    manifest = sp.build_manifest(write_shards(tmp_path, 3, 1), tmp_path / "m.json", join=join)
    assert len(column(manifest, "m.seg.bin")) == 3
