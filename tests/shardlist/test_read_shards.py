"""`read_shards` yields the samples that webdataset would, and loses none in silence."""

import gzip
import tarfile
from pathlib import Path

import pytest
import webdataset as wds
from support import SHARED, needs_shared, write_shards, write_tar
from support.shardlists import pipeline

import shardpipe as sp


def read(*urls, **options):
    return list(sp.read_shards(**options)({"url": str(url)} for url in urls))


def theirs(*urls):
    return list(wds.tarfile_to_samples()({"url": str(url)} for url in urls))


def keys(samples):
    return [sample["__key__"] for sample in samples]


def plain(samples):
    return [{k: v for k, v in sample.items() if k != "__local_path__"} for sample in samples]


def test_samples_are_those_of_webdataset(tmp_path):
    names = ["./a/1.JPG", "./a/1.seg.png", "README", "__meta__/x.txt", "b.c/2.txt.gz", "é.txt"]
    first = write_tar(tmp_path / "a.tar", {name: name.encode() for name in names})
    second = write_tar(tmp_path / "b.tar", {"é.json": b"", "long" * 50 + ".txt": b"x"})
    packed = tmp_path / "b.tgz"
    packed.write_bytes(gzip.compress(Path(second).read_bytes()))
    ours = read(first, second, packed)
    assert len(ours) == 7
    assert ours == plain(theirs(first, second, packed))


@needs_shared
def test_webdatasets_own_shards_read_the_same():
    urls = sorted((SHARED / "webdataset").glob("*.t*"))
    ours = read(*urls)
    assert len(ours) == 1293
    assert ours == plain(theirs(*urls))


def test_litter_does_not_split_a_sample(tmp_path):
    names = [
        "d/._1.jpg",
        "d/1.jpg",
        "d/._1.txt",
        "d/.DS_Store",
        "__MACOSX/d/1.jpg",
        "d/1.txt",
        "d/Thumbs.db",
    ]
    url = write_tar(tmp_path / "a.tar", dict.fromkeys(names, b"x"))
    assert read(url) == [{"__key__": "d/1", "__url__": url, "jpg": b"x", "txt": b"x"}]


def test_the_bucket_reaches_the_samples_and_survives_webdatasets_decoder(tmp_path):
    source = {"wide": write_shards(tmp_path, 2, 1)}
    samples = list(pipeline(source, wds.decode("pil"), infinite=False))
    assert [(s["__bucket__"], s["cls"]) for s in samples] == [("wide", 0), ("wide", 1)]


@pytest.mark.parametrize("length", [0, 100, 1024, 2048, 2100, 2561, 3072, 4096])
def test_a_cut_tar_is_an_error_and_gives_no_half_sample(tmp_path, length, caplog):
    members = dict.fromkeys(["1.a", "1.b", "2.a", "2.b"], b"data")  # 1,024 bytes each
    whole = write_tar(tmp_path / "whole.tar", members)
    cut = tmp_path / "cut.tar"
    cut.write_bytes(Path(whole).read_bytes()[:length])
    with pytest.raises(sp.ShardpipeError, match=r"cut\.tar: .*(cut short|not a tar).*on_error"):
        read(cut)
    samples = read(cut, whole, on_error="skip")
    assert keys(samples) == ["1"] * (length > 2560) + ["1", "2"]
    assert all(sample["a"] == sample["b"] == b"data" for sample in samples)
    assert len(caplog.messages) == 1 and "cut.tar" in caplog.text
    assert ('last whole sample: "1"' in caplog.text) == (length > 2560)


def test_a_cut_stream_and_a_missing_file_are_named(tmp_path):
    packed = gzip.compress(Path(write_shards(tmp_path, 9, 1)[0]).read_bytes())
    (tmp_path / "cut.tgz").write_bytes(packed[: len(packed) // 2])
    with pytest.raises(sp.ShardpipeError, match=r"cut\.tgz: the gzip stream is cut short"):
        read(tmp_path / "cut.tgz")
    with pytest.raises(sp.ShardpipeError, match=r"gone\.tar: no such file"):
        read(tmp_path / "gone.tar", on_error="skip")


def test_a_member_that_appears_twice_costs_only_its_sample(tmp_path, caplog):
    url = write_tar(tmp_path / "a.tar", [(name, b"x") for name in ("1.a", "1.A", "2.a")])
    with pytest.raises(sp.ShardpipeError, match=r'sample "1": \.a: appears twice'):
        read(url)
    assert keys(read(url, on_error="skip")) == ["2"]
    assert 'sample "1"' in caplog.text


def test_a_sample_with_a_link_is_a_fault(tmp_path, caplog):
    url = write_tar(tmp_path / "a.tar", dict.fromkeys(["1.a", "2.a"], b"x"))
    with tarfile.open(url, "a") as tar:
        link = tarfile.TarInfo("2.c")
        link.type, link.linkname = tarfile.LNKTYPE, "1.a"
        tar.addfile(link)
    with pytest.raises(sp.ShardpipeError, match=r'sample "2": \.c: is a link.*TrainStream'):
        read(url)
    assert keys(read(url, on_error="skip")) == ["1"] and 'sample "2"' in caplog.text


def test_a_sample_in_pieces_is_a_fault_but_a_key_may_come_again(tmp_path):
    pieces = write_tar(tmp_path / "a.tar", dict.fromkeys(["1.a", "2.a", "1.b", "2.b"], b"x"))
    with pytest.raises(sp.ShardpipeError, match='sample "1": its members are not neighbours'):
        read(pieces)
    again = write_tar(tmp_path / "b.tar", [("1.a", b"x"), ("2.a", b"y"), ("1.a", b"z")])
    assert [sample["a"] for sample in read(again)] == [b"x", b"y", b"z"]


def test_an_endless_source_with_no_sample_stops(tmp_path):
    source = sp.ShardList([write_tar(tmp_path / "empty.tar", {})])
    with pytest.raises(sp.ShardpipeError, match="100 shards in a row that gave no sample"):
        next(sp.read_shards(on_error="skip")(source))


def test_a_member_past_the_limit_is_refused_from_its_header(tmp_path):
    huge = tarfile.TarInfo("1.bin")
    huge.size = 1 << 31
    (tmp_path / "a.tar").write_bytes(huge.tobuf())
    with pytest.raises(sp.ShardpipeError, match="2,147,483,648 bytes is past the limit"):
        read(tmp_path / "a.tar")


def test_misuse_is_explained():
    with pytest.raises(sp.ShardpipeError, match="right after a ShardList"):
        next(sp.read_shards()(["a.tar"]))
    with pytest.raises(sp.ShardpipeError, match="on_error must be"):
        sp.read_shards(on_error="ignore")
