"""`pack` takes the folders that people have, and says what it did not take."""

import json
import os
import re
import unicodedata

import pytest
import webdataset
from support import picture
from support.commands import by_name, printed, refusal, result, unpacked, write_folder

import shardpipe as sp


@pytest.fixture
def pack(tmp_path):
    def pack(files, *flags, run=result):
        folder = write_folder(tmp_path / "in", files)
        return run("pack", folder, "-o", tmp_path / "out", "--no-shuffle", *flags)

    return pack


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


def test_bytes_are_copied_as_they_are_and_both_readers_take_them(pack, out):
    jpeg, png = picture(64, 48), picture(40, 80, format="PNG")
    pack({"a.JPG": jpeg, "a.txt": b"\xef\xbb\xbfone", "b.png": png, "b.txt": "two"})
    assert unpacked(out) == {
        "a": {"jpg": jpeg, "txt": b"\xef\xbb\xbfone", "name.txt": b"a.JPG"},
        "b": {"png": png, "txt": b"two", "name.txt": b"b.png"},
    }
    theirs = webdataset.WebDataset(str(out / "train-000000.tar"), shardshuffle=False)
    assert [(s["__key__"], s.get("jpg") or s["png"]) for s in theirs] == [("a", jpeg), ("b", png)]
    (batch,) = sp.ValStream(out / "manifest.json", batch_size=2, buckets=["32x32"])
    assert (batch["txt"], batch["name.txt"]) == (["one", "two"], ["a.JPG", "b.png"])


def test_captions_find_their_picture_however_they_are_named(pack, out):
    pack(
        {
            **dict.fromkeys(["a.jpg", "B.jpg", "caf\xe9.jpg", "d.v2.jpg", "d.jpg", "e.jpg"]),
            "a.jpg.txt": "a",
            "b.TXT": "b",
            "cafe\u0301.txt": "c",
            "d.v2.txt": "v",
            "d.txt": "d",
        }
    )
    expected = {"a.jpg": "a", "B.jpg": "b", "caf\xe9.jpg": "c", "d.v2.jpg": "v", "d.jpg": "d"}
    assert by_name(out, "txt") == {**expected, "e.jpg": None}


def test_any_name_gets_a_safe_key_of_its_own_and_is_kept(pack, out):
    names = ["plain_1.jpg", "my cat.v2.jpg", "my_cat_v2.jpg", "Café.jpg", "猫.jpg", "犬.jpg"]
    names += ["twin.jpg", "twin.png", "__x__/-rf.jpg", "v1.0/a.jpg", "x" * 200 + ".jpg", "a\nb.jpg"]
    pack(dict.fromkeys(names))
    keys = {members["name.txt"].decode(): key for key, members in unpacked(out).items()}
    assert sorted(keys) == sorted(names)
    assert all(re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9_/-]{0,85}", key) for key in keys.values())
    assert (keys["plain_1.jpg"], keys["my_cat_v2.jpg"]) == ("plain_1", "my_cat_v2")
    assert re.fullmatch("Cafe-[0-9a-f]{8}", keys["Café.jpg"])


def test_a_key_does_not_depend_on_other_files_or_on_how_an_accent_is_stored(tmp_path):
    accented = unicodedata.normalize("NFD", "é 2.jpg")
    for run, names in enumerate([["é 2.jpg"], ["è 2.jpg", accented]]):
        folder = write_folder(tmp_path / f"in{run}", dict.fromkeys(names))
        printed("pack", folder, "-o", tmp_path / f"out{run}")
    assert unpacked(tmp_path / "out0").keys() < unpacked(tmp_path / "out1").keys()


def test_a_folder_per_class_gives_labels_in_sorted_order(pack, out):
    names = ["all/dog/1.jpg", "all/cat/1.jpg", "all/cat/young/2.jpg", "all/ant/1.jpg"]
    assert pack(dict.fromkeys(names))["classes"] == ["ant", "cat", "dog"]
    assert by_name(out, "cls") == dict(zip(names, "2110", strict=True))
    assert json.loads((out / "classes.json").read_text()) == ["ant", "cat", "dog"]


def test_folders_of_splits_are_not_taken_for_classes(pack):
    files = dict.fromkeys(["train/cat/1.jpg", "val/cat/1.jpg"])
    assert "splits train, val" in pack(files, run=refusal)


def test_what_is_not_packed_is_counted(pack, out, tmp_path):
    files = {"a.jpg": None, "._a.jpg": b"x", ".cache/b.jpg": None, "c.heic": b"x", "lost.txt": "x"}
    write_folder(tmp_path / "in", files)
    (tmp_path / "in" / "circle").symlink_to(tmp_path / "in")
    assert pack({})["ignored"] == {
        "hidden files and system litter": {"count": 2, "first": "._a.jpg"},
        "files of other types": {"count": 1, "first": "c.heic"},
        "files that no sample uses": {"count": 1, "first": "lost.txt"},
    }
    assert list(unpacked(out)) == ["a"]


PICTURES = dict.fromkeys(["a.jpg", "sub/b c.jpg"])
CAPTIONS = {"a.jpg": 'a "café", by night', "sub/b c.jpg": "two\nlines"}
ROWS = 'a.jpg,"a ""café"", by night"\nsub/b c.jpg,"two\nlines"\n'
CSV = "file_name,text\n" + ROWS
JSONL = "".join(json.dumps({"file_name": n, "text": t}) + "\n" for n, t in CAPTIONS.items())


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("metadata.csv", CSV),
        ("Metadata.CSV", "\ufeff" + CSV.replace("\n", "\r\n")),
        ("metadata.csv", CSV.replace(',"', ';"').replace(",text", ";text")),
        ("metadata.csv", CSV.replace(',"', '\t"').replace(",text", "\ttext")),
        ("metadata.csv", "sep=,\nMy pictures,\n\n" + CSV + ",\n\n"),
        ("metadata.csv", '"File Name", Caption,,\n' + ROWS.replace('jpg,"', 'jpg, "')),
        ("metadata.csv", CSV.replace("a.jpg", "./A.JPG").replace("sub/", "sub\\")),
        ("metadata.csv", "," + CSV.replace("\na.jpg", "\n0,a.jpg").replace("\nsub", "\n1,sub")),
        ("metadata.jsonl", JSONL),
        ("metadata.jsonl", "\ufeff" + JSONL.replace("\n", "\r\n\r\n")),
    ],
)
def test_metadata_reads_the_same_however_it_was_saved(pack, out, name, text):
    pack({**PICTURES, name: text})
    assert by_name(out, "txt") == CAPTIONS


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("metadata.csv", CSV.encode("cp1252"), "not UTF-8"),
        ("metadata.csv", CSV.encode("utf-16-le"), "not UTF-8"),
        ("metadata.csv", "path,text\na.jpg,x\n", "column file_name, and starts with 'path,text'"),
        ("metadata.csv", "file_name,text\na.jpg,red, blue\n", "line 2: it has 3 cells"),
        ("metadata.csv", CSV + 'a.jpg,"open\na.jpg,x\n', "line 5: unexpected end"),
        ("metadata.csv", "file_name,text,text\na.jpg,x,y\n", "text twice"),
        ("metadata.csv", "file_name,text,prompt\na.jpg,x,y\n", "--caption-column"),
        ("metadata.csv", "file_name,text\n../in.jpg,x\n", 'line 2: its file_name, "../in.jpg"'),
        ("metadata.csv", "file_name,text\n", "No sample"),
        ("metadata.jsonl", JSONL + "{'file_name': 1}", "line 3: each line must be one JSON object"),
        ("metadata.jsonl", '{"text": "x"}', "no row has a file_name"),
        ("a.txt", "café".encode("cp1252"), "a.jpg: its .txt: text is not UTF-8"),
        ("a.txt", "cat".encode("utf-16"), "a.jpg: its .txt: text is not UTF-8"),
        ("a.json", "{", "a.jpg: its .json: not JSON"),
    ],
)
def test_an_ambiguous_file_is_refused_with_its_cause(pack, out, name, text, cause):
    assert cause in pack({**PICTURES, name: text}, run=refusal)
    assert not list(out.glob("*"))


def test_a_row_gives_json_caption_and_label_and_unlisted_pictures_are_counted(pack, out):
    rows = [
        {"file_name": "a.jpg", "alt": "first", "label": "dog", "score": 0.5},
        {"file_name": "a.jpg", "alt": "second", "label": "cat", "score": None},
    ]
    files = {"x/a.jpg": None, "x/b.jpg": None, "x/metadata.jsonl": "\n".join(map(json.dumps, rows))}
    report = pack(files, "--caption-column", "alt")
    (batch,) = sp.ValStream(out / "manifest.json", batch_size=2)
    assert batch["json"] == rows and len(set(batch["__key__"])) == 2
    assert (batch["txt"], batch["cls"].tolist()) == (["first", "second"], [1, 0])
    assert report["ignored"]["pictures that the metadata does not list"]["first"] == "x/b.jpg"


@pytest.mark.parametrize(
    ("cells", "labels"),
    [
        (("10", "2"), ["10", "2"]),
        (("10.0", "2.0"), ["10", "2"]),
        (("10", "n/a"), ["10", None]),
        (("0.5", "2"), [None, None]),
        (("none", "cat"), ["1", "0"]),
    ],
)
def test_whole_numbers_are_labels_and_names_are_numbered(pack, out, cells, labels):
    pack({**PICTURES, "metadata.csv": "file_name,label\na.jpg,{}\nsub/b c.jpg,{}".format(*cells)})
    assert list(by_name(out, "cls").values()) == labels


def test_bad_samples_stop_the_run_or_are_named(pack, out, tmp_path):
    write_folder(tmp_path / "in", {"a.jpg": None, "b.jpg": b"<html>"})
    os.mkfifo(tmp_path / "in" / "c.jpg")
    assert re.search("b.jpg: .* unreadable picture header.*--skip-bad", pack({}, run=refusal))
    assert [line[:5] for line in pack({}, "--skip-bad")["left_out"]] == ["b.jpg", "c.jpg"]
    assert "damaged or missing samples: 2" in printed("inspect", out / "manifest.json")
    assert list(unpacked(out)) == ["a"]
