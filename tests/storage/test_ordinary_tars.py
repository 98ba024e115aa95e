"""Tars as people make them give the same samples as a clean shard."""

import gzip
import io
import json
import os
import subprocess
import tarfile

import pytest
import webdataset as wds
from support import picture, run, sample, shardpipe, valid_keys, write_tar
from support.reading import entry, index, link, members, needs, refusal, samples, write_entries

import shardpipe as sp
from shardpipe.storage.tar_writer import TarWriter

KEYS = ["plain", "v1.0/nested/a", "写真/café au lait", "d" * 90 + "/" + "e" * 90]
FILES = {
    f"{key}.{extension}": data
    for number, key in enumerate(KEYS)
    for extension, data in (("jpg", picture(24, 16, number)), ("txt", key.encode()))
}
UTF8 = {"LC_ALL": "C.UTF-8", "COPYFILE_DISABLE": "1"}
PROGRAMS = [pytest.param(name, marks=needs(name)) for name in ("tar", "bsdtar")]


def lay_out(folder, files):
    for name, data in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data)
    return folder


@pytest.mark.parametrize("form", ["ustar", "gnu", "pax"])
@pytest.mark.parametrize("program", PROGRAMS)
def test_tar_programs_in_every_form_with_members_far_apart(tmp_path, program, form):
    files = FILES | ({} if form == "ustar" else {"long/" * 60 + "n" * 200 + ".txt": b"long"})
    if form == "gnu" and "bsdtar" in run(program, "--version").stdout:
        form = "gnutar"
    names = sorted(files, key=lambda name: name[-3:])
    source = lay_out(tmp_path / "files", files)
    run(program, f"--format={form}", "-cf", tmp_path / "a.tar", *names, cwd=source, env=UTF8)
    assert members(tmp_path / "a.tar") == files
    assert [s["__key__"] for s in samples(tmp_path / "a.tar")][:4] == KEYS


@pytest.mark.parametrize("blocks", [1, 20, 126, 2048])
@pytest.mark.parametrize("program", PROGRAMS)
def test_a_whole_folder_at_any_record_size(tmp_path, program, blocks):
    source = lay_out(tmp_path / "files", FILES)
    with open(tmp_path / "a.tar", "wb") as file:  # only to a pipe does bsdtar pad its last record
        command = [program, "-b", str(blocks), "-cf", "-", "."]
        file.write(subprocess.check_output(command, cwd=source, env=os.environ | UTF8))
    assert members(tmp_path / "a.tar") == {f"./{name}": data for name, data in FILES.items()}


@pytest.mark.parametrize("program", PROGRAMS)
def test_captions_appended_later_join_their_pictures(tmp_path, program):
    source = lay_out(tmp_path / "files", sample(0))
    run(program, "-cf", tmp_path / "a.tar", "./00000.jpg", cwd=source, env=UTF8)
    run(program, "-rf", tmp_path / "a.tar", "00000.txt", cwd=source, env=UTF8)
    (only,) = samples(tmp_path / "a.tar")
    assert (only["txt"], only["image"].shape) == ("caption 0", (3, 48, 48))


@pytest.mark.parametrize("form", [tarfile.USTAR_FORMAT, tarfile.GNU_FORMAT, tarfile.PAX_FORMAT])
def test_tarfile_in_every_form(tmp_path, form):
    assert members(write_tar(tmp_path / "a.tar", FILES, form)) == FILES


def test_webdatasets_writer_as_img2dataset_uses_it(tmp_path):
    with wds.TarWriter(str(tmp_path / "00000.tar")) as writer:
        for number, format in enumerate(["JPEG", "PNG", "WEBP"]):
            writer.write(
                {
                    "__key__": f"{number:09}",
                    "jpg": picture(40 + number, 30, number, format),
                    "txt": "a cat" * number,
                    "json": json.dumps({"width": [None, 256, 7][number]}, indent=4),
                }
            )
    lay_out(tmp_path, {"00000.parquet": b"PAR1", "00000_stats.json": b"{}"})
    assert [(s["image"].shape[2], s["txt"], s["json"]["width"]) for s in samples(tmp_path)] == [
        (40, "", None),
        (41, "a cat", 256),
        (42, "a cata cat", 7),
    ]


def test_a_name_that_is_not_utf8_keeps_its_bytes(tmp_path):
    shard = write_entries(tmp_path / "a.tar", entry("caf\udce9.txt", b"x", tarfile.GNU_FORMAT))
    assert members(shard) == {"caf\udce9.txt": b"x"}


def test_extensions_are_lower_cased_and_keys_are_not(tmp_path):
    files = {"A.JPG": picture(8, 8), "A.Txt": b"A", "a.jpg": picture(8, 8), "a.TXT": b"a"}
    found = samples(write_tar(tmp_path / "a.tar", files))
    assert [(s["__key__"], s["txt"], s["image"].shape) for s in found] == [
        ("A", "A", (3, 8, 8)),
        ("a", "a", (3, 8, 8)),
    ]


def test_litter_is_counted_and_not_read(tmp_path):
    litter = [
        *("._plain.jpg", "v1.0/nested/._a.jpg", ".DS_Store", "__MACOSX/x/plain.jpg", "x/Icon\r"),
        *("Thumbs.db", "x/Desktop.ini", "$RECYCLE.BIN/S-1/$R1.jpg", "plain.jpg:Zone.Identifier"),
        *(".Trash-1000/files/old.jpg", ".ipynb_checkpoints/plain-checkpoint.jpg"),
    ]
    files = dict.fromkeys([*litter, "README", "etc.", "__meta__/a.json"], b"\0\5\26\7") | FILES
    shard = write_tar(tmp_path / "a.tar", files)
    printed = shardpipe("index", shard, "-o", tmp_path / "a.json").stdout
    assert members(tmp_path / "a.json") == FILES
    assert "11 hidden files and system litter" in printed
    assert "2 files with no extension" in printed
    assert "1 __metadata__ entries" in printed


@pytest.mark.parametrize("program", PROGRAMS)
def test_links_give_their_targets_bytes(tmp_path, program):
    photo = picture(30, 20)
    source = lay_out(tmp_path / "files", {"z.jpg": photo, "blobs/3fa9": photo})
    os.link(source / "z.jpg", source / "hard.jpg")
    links = {"a.jpg": "z.jpg", "b.jpg": "a.jpg", "blobs/up.jpg": "../z.jpg", "c.jpg": "blobs/3fa9"}
    for name, target in links.items():
        (source / name).symlink_to(target)
    run(program, "-cf", tmp_path / "a.tar", ".", cwd=source, env=UTF8)
    assert members(tmp_path / "a.tar") == {f"./{n}": photo for n in [*links, "z.jpg", "hard.jpg"]}
    assert {tuple(s["original_size"].tolist()) for s in samples(tmp_path / "a.tar")} == {(20, 30)}


def test_many_links_to_one_blob_take_one_more_pass(tmp_path):
    links = [link(f"{number}.jpg", "blob") for number in range(3000)]
    shard = tmp_path / "a.tgz"
    tar = write_entries(shard, entry("blob", picture(9, 9)), entry("x", bytes(50 << 20)), *links)
    shard.write_bytes(gzip.compress(tar.read_bytes(), 1))
    assert json.loads(index(tmp_path, shard).read_text())["samples"] == 3000


def test_a_hard_link_keeps_the_bytes_that_its_target_had_then(tmp_path):
    entries = entry("a.txt", b"old"), link("b.txt", "a.txt", hard=True), entry("a.txt", b"new")
    with pytest.warns(UserWarning, match="appears twice"):
        manifest = index(tmp_path, write_entries(tmp_path / "a.tar", *entries), skip_bad=True)
    assert members(manifest) == {"b.txt": b"old"}


def test_an_empty_shard_and_the_same_key_in_two_shards(tmp_path):
    contents = [{}, {"a.txt": b"one"}, {}, {"a.txt": b"two"}, {}]
    shards = [write_tar(tmp_path / f"{i}.tar", files) for i, files in enumerate(contents)]
    assert [(s["__url__"], s["txt"]) for s in samples(shards)] == [
        (shards[1], "one"),
        (shards[3], "two"),
    ]
    with sp.Loader(sp.TrainStream(shards, batch_size=2)) as loader:
        (batch,) = loader
    assert (valid_keys([batch]), sorted(batch["txt"])) == (["a", "a"], ["one", "two"])
    assert "empty" in refusal(samples, shards[::2])


@pytest.mark.parametrize("stem", ["photo v2.0", "Mr. Smith", "cat.12", "so it ends."])
def test_a_dot_in_a_name_is_refused_and_can_be_kept(tmp_path, stem):
    files = {f"{stem}.jpg": picture(8, 8), f"{stem}.txt.gz": gzip.compress(b"x"), **sample(0)}
    shard = write_tar(tmp_path / "a.tar", files)
    with pytest.raises(sp.ShardpipeError, match=r'a\.tar: sample ".*first dot.*--split last'):
        index(tmp_path, shard)
    assert members(index(tmp_path, shard, split="last")) == files


@pytest.mark.filterwarnings("error")
def test_a_dotted_field_that_most_samples_have_is_no_cause_for_warning(tmp_path):
    files = {f"{key}.{e}": picture(8, 8) for key in "abc" for e in ("jpg", "depth.png")}
    assert members(write_tar(tmp_path / "a.tar", files)) == files


def test_thousands_of_dotted_names_are_refused_with_the_way_out(tmp_path):
    shard = write_tar(tmp_path / "a.tar", {f"cat.{i}.txt": b"x" for i in range(1500)})
    message = refusal(index, tmp_path, shard)
    assert "limit of 1,000 different fields" in message
    assert "--split last" in message
    assert json.loads(index(tmp_path, shard, split="last").read_text())["samples"] == 1500


def test_a_list_of_shards_saved_on_windows(tmp_path):
    for number in range(3):
        write_tar(tmp_path / f"my shard {number}.tar", sample(number))
    listing = tmp_path / "shards.txt"
    text = f"\r\nmy shard 2.tar \r\n\r\n{tmp_path}/my shard {{0..1}}.tar\r\n\r\n"
    listing.write_bytes(text.encode("utf-8-sig"))
    assert [s["__key__"] for s in samples(listing)] == ["00002", "00000", "00001"]
    listing.write_bytes(text.encode("utf-16"))
    assert "not UTF-8" in refusal(samples, listing)


def test_our_writer_gives_the_bytes_that_tarfile_would():
    ours, theirs = io.BytesIO(), io.BytesIO()
    with TarWriter(ours) as writer, tarfile.open(fileobj=theirs, mode="w") as tar:
        edges = {"~" * length + ".bin": bytes(length) for length in (95, 96, 97)}
        for name, data in (FILES | edges).items():
            key, _, extension = name.rpartition(".")
            writer.add(key, {extension: data})
            info = tarfile.TarInfo(name)
            info.size = len(data)
            tar.addfile(info, io.BytesIO(data))
    assert ours.getvalue() == theirs.getvalue()
