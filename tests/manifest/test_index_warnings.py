"""Indexing refuses what would train on the wrong samples, and raises no false alarm."""

import gzip
import os
import shutil
import tarfile
import warnings
from pathlib import Path

import pytest
from support import commands, picture, valid_keys, write_tar

import shardpipe as sp

JPEG, PNG = picture(8, 8), picture(8, 8, format="PNG")


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def said(source="d", **options):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        sp.build_manifest(source, "m.json", **options)
    return "\n".join(str(warning.message) for warning in caught)


def refusal(source="d", **options):
    """Or "", if it is indexed."""
    try:
        sp.build_manifest(source, "m.json", **options)
    except sp.ShardpipeError as error:
        return str(error)
    return ""


def tar(path, keys=range(4), extensions=("txt",)):
    pictures = {"jpg": JPEG, "png": PNG}
    names = [(f"{key}.{e}", e[-3:]) for key in keys for e in extensions]
    return write_tar(path, {name: pictures.get(e, f"{path} {name}".encode()) for name, e in names})


def test_what_may_have_been_put_aside_is_left_out_with_a_warning():
    data = Path(tar("d/a.tar")).read_bytes()
    files = {"e.zip": b"x", "f": data, ".g.tar": data, "h.gz": gzip.compress(data)}
    for name, content in files.items():
        Path("d", name).write_bytes(content)
    tar("d/.old/k.tar")
    message = said()
    assert all(f"{name} (" in message for name in [*files, ".old"])


@pytest.mark.parametrize("source", ["d", "d/*.tar", "d/**/s-?.tar"])
@pytest.mark.parametrize(
    "name",
    [
        "s-1.tar.part",
        "s-1.tar.crdownload",
        "s-1.tar_.gstmp",
        "s-1.tar.6EdA3f1b",
        ".s-1.tar.Xb3kQ9",
        "s-1.tar.ab",
        "s-1.tar.lz4",
    ],
)
def test_what_stands_in_the_place_of_a_shard_is_refused(source, name):
    tar("d/s-0.tar")
    Path("d", name).write_bytes(b"x")
    for opening in sp.Dataset, sp.ShardList, lambda urls: sp.build_manifest(urls, "m.json"):
        with pytest.raises(sp.ShardpipeError, match=f"{name} .*--skip-bad"):
            opening(source)
    assert name in said(source, skip_bad=True) and name in Path("m.json").read_text()
    assert len(sp.Dataset("d/s-0*.tar")) == 4
    tar("d/s-1.tar")  # now it is only a leftover
    assert len(sp.Dataset(source)) == 8


@pytest.mark.parametrize("source", ["d", "d/*.tar"])
def test_a_broken_link_is_refused(source):
    tar("d/a.tar")
    os.symlink("gone", "d/j.tar")
    assert "d/j.tar (a broken link)" in refusal(source)


def test_a_folder_that_cannot_be_listed_is_named(monkeypatch):
    def refusing(folder, scandir=os.scandir):  # root, who may run the tests, can list anything
        if str(folder).endswith("locked"):
            raise PermissionError(13, "Permission denied")
        return scandir(folder)

    tar("d/a.tar"), tar("d/locked/b.tar")
    monkeypatch.setattr(os, "scandir", refusing)
    assert "locked (a folder that cannot be listed: Permission denied)" in refusal()


def test_what_usually_lies_beside_shards_draws_no_warning():
    sp.build_manifest(tar("d/00000.tar"), "d/train.json")
    for name in ["00000.parquet", "00000_stats.json", "00000.tar.idx", "00000.tar.md5", "LICENSE"]:
        Path("d", name).write_text("x")
    Path("d/._00000.tar").write_bytes(b"\0\5\26\7")
    tar("d/.git/lfs/objects/4d7a")
    os.makedirs("d/.cache/huggingface")
    Path("d/.cache/huggingface/00000.tar.metadata").touch()
    os.symlink(".", "d/here")
    assert said() == ""
    assert len(valid_keys(sp.ValStream("m.json", batch_size=4))) == 4


@pytest.mark.parametrize(
    ("one", "other", "mixed"),
    [
        ("train2017/0", "val2017/0", True),
        ("imagenet1k-train-0001", "imagenet1k-validation-0001", True),
        ("val-0", "test-0", True),
        ("trainset", "testset", True),
        ("cocoTrain", "cocoVal", True),
        ("train", "dev", True),
        ("a", "held_out", True),
        ("test-rig-train-0", "test-rig-val-0", True),
        ("trainval", "test", True),
        ("val-0", "validation-1", False),
        ("flux-dev-0", "flux-pro-0", False),
        ("latest", "interval", False),
        ("train-0", "extra-0", False),
    ],
)
def test_splits_are_known_by_their_usual_names(one, other, mixed):
    tar(f"d/{one}.tar"), tar(f"d/{other}.tar")
    assert ("more than one split" in refusal()) == mixed


@pytest.mark.parametrize("opening", [sp.Dataset, sp.ShardList])
def test_splits_go_together_only_when_each_is_named(opening):
    tar("d/train-0.tar"), tar("d/val-0.tar", "ab")
    for source in "d", "d/*.tar", "d/*-0.tar", ["d/**"]:
        with pytest.raises(sp.ShardpipeError, match=r"named like val-0\.tar"):
            opening(source)
    for source in "d/train-*.tar", "d/{train,val}-*.tar", ["d/train-0.tar", "d/val-0.tar"]:
        opening(source)
    assert len(sp.Dataset("d/{train,val}-*.tar")) == 6


def test_a_glob_that_the_shell_has_expanded_is_refused_too():
    tars = tar("d/train-0.tar"), tar("d/val-0.tar", "ab")
    assert "--allow-splits" in commands.refusal("index", *tars, "-o", "m.json")
    for source in tars, ["d"]:
        assert "6 samples" in commands.printed("index", *source, "-o", "m.json", "--allow-splits")


def compress(source, target):
    Path(target).write_bytes(gzip.compress(Path(source).read_bytes()))


def reverse(source, target):
    with tarfile.open(source) as old:
        write_tar(target, {f"./{m.name}": old.extractfile(m).read() for m in reversed(list(old))})


@pytest.mark.parametrize("repeat", [os.symlink, os.link, shutil.copy, compress, reverse])
def test_one_shard_under_two_names_is_refused(repeat):
    repeat(os.path.abspath(tar("d/a.tar")), "d/b.tar")
    assert "b.tar repeats" in refusal(skip_bad=True)
    with pytest.raises(sp.ShardpipeError, match=r"b\.tar repeats .*a\.tar.*--allow-overlap"):
        sp.ValStream("d", batch_size=1)
    assert not refusal(allow_overlap=True) and len(sp.Dataset("m.json")) == 8


def test_a_linked_folder_is_refused():
    tar("d/all/a.tar")
    os.symlink("all", "d/latest")
    assert "latest/a.tar repeats" in refusal()


def test_parallel_tars_want_a_join():
    tar("d/images.tar", range(6), ["jpg", "json"])
    tar("d/captions-0.tar", [0, 1, 2]), tar("d/captions-1.tar", [3, 4])
    assert "--join" in refusal() and not refusal(allow_overlap=True)
    assert "1 samples without it" in said("d/images.tar", join={"c": "d/captions-*.tar"})


def test_other_keys_or_keys_that_start_again_are_not_parallel():
    for number, extension in enumerate(["jpg", "jpg", "png"]):
        tar(f"d/{number}.tar", extensions=[extension, "txt"])
    tar("d/text.tar", "abcd", ["json"])
    assert said() == ""


@pytest.mark.parametrize(
    ("names", "stray"),
    [
        ("a.0.jpg a.1.jpg b.0.jpg b.1.jpg", False),
        ("a.json a.0.jpg b.json b.0.jpg b.1.jpg b.2.jpg c.json d.json e.json", False),
        ("a.jpg a.mask.png b.jpg c.jpg", False),
        ("a.0.jpg b.0.jpg", True),
        ("v2.0.jpg v2.1.jpg a.jpg b.jpg c.jpg", True),
        ("17.25.jpg 17.75.jpg 18.31.jpg 18.81.jpg", True),
        (" ".join(f"{pet}.{n}.jpg" for pet in ("cat", "dog") for n in range(40)), True),
        (" ".join(f"episode.{n:04}.jpg" for n in range(30)), False),
        (" ".join(f"photo.{n * n:04}.jpg" for n in range(30)), True),
    ],
    ids=range(9),
)
def test_a_dot_that_may_belong_to_the_key_needs_split(names, stray):
    write_tar("d/a.tar", dict.fromkeys(names.split(), JPEG))
    assert ("--split last" in refusal()) == stray
    assert not refusal(split="first")
    assert sp.Dataset("m.json").keys() == list({name.split(".")[0]: 0 for name in names.split()})


def test_a_join_is_silent_about_samples_that_a_subset_removed():
    tar("d/a.tar", range(6))
    join = {"new": tar("new.tar", [0, 1, 2, 9])}
    assert said(join=join, keep=["0", "1"]) == ""
    assert "without it" not in said(join=join, exclude=list("345"))
    assert said(join=join, keep=["0", "4"]) == 'Joining "new": 1 samples without it, such as 4.'


@pytest.mark.parametrize(
    ("data", "what"),
    [
        (b"PAR1\x15\x04" + bytes(9), "a Parquet file"),
        (b"BMW and other cars", "plain text;"),
        (b"\xff\xff\xff\xff\x78\x02\0\0\x10", "an Arrow file"),
        (b"7z\xbc\xaf\x27\x1c\0\4", "a 7z archive"),
        (b"\x04\x22\x4d\x18\x64", "an lz4 file"),
        (b"\0\0\0\x10ftypisom\0\0\0\0", "a video"),
        (PNG, "a PNG picture"),
        (b"trial and error\n", "plain text;"),
        (gzip.compress(b'{"error_rate": 0.5}\n'), "JSON;"),
        (b"404: Not Found", "plain text, probably the error of a failed download"),
        (b'{"error": "Entry"}', "JSON, probably the error of a failed download"),
    ],
    ids=lambda case: case if isinstance(case, str) else "",
)
def test_a_file_of_another_kind_is_named_as_such(data, what):
    Path("a.tar").write_bytes(data)
    with pytest.raises(sp.ShardpipeError, match=f"not a tar but {what}"):
        said("a.tar")


def test_a_folder_of_another_format_gets_no_advice_for_pictures():
    os.mkdir("d")
    Path("d/train.tfrecord-00000-of-00001").write_bytes(b"x")
    with pytest.raises(sp.ShardpipeError, match="each a TFRecord file") as caught:
        said()
    assert "pictures" not in str(caught.value)
