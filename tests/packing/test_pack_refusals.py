"""Where `pack` cannot tell what is right, it stops, and the flag that it names settles it."""

import io
import json
import os
import shlex
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image
from support import ROOT, picture, write_tar
from support.commands import by_name, printed, refusal, result, unpacked

import shardpipe as sp

WIDE = picture(96, 48)


def listed(column, *values):
    rows = (json.dumps({"file_name": f"{n}.jpg", column: v}) for n, v in enumerate(values))
    return {f"{n}.jpg": WIDE for n in range(len(values))} | {"metadata.jsonl": "\n".join(rows)}


def npy(*shape):
    np.save(file := io.BytesIO(), np.zeros(shape, np.uint8))
    return file.getvalue()


def png(mode, values=3):
    grey = Image.fromarray((np.arange(48 * 96).reshape(48, 96) % values).astype(np.uint8))
    grey.convert(mode).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


@pytest.fixture
def resize(tmp_path, out):
    def resize(members, *flags, run=result):
        members = {f"a.{name}": data for name, data in ({"jpg": WIDE} | members).items()}
        manifest = sp.build_manifest(write_tar(tmp_path / "a.tar", members), tmp_path / "a.json")
        return run("pack", manifest, "-o", out, "--resize", "32x32", *flags)

    return resize


@pytest.mark.parametrize("value", [["a", "b"], {"en": "a"}, "['a', 'b']"])
def test_a_caption_is_one_text(pack_files, out, value):
    assert "--caption-column ''" in pack_files(listed("text", value, value), run=refusal)
    pack_files({}, "--caption-column", "")
    assert list(by_name(out, "txt").values()) == [None, None]


@pytest.mark.parametrize("labels", [(1, [1, 2]), ("[1, 2]", "[3]")])
def test_lists_of_labels_are_no_classes(pack_files, out, labels):
    pack_files(listed("label", *labels))
    assert list(by_name(out, "cls").values()) == [None, None]


@pytest.mark.parametrize(
    "names",
    [
        "a.jpg a.mask.png",
        "a.jpg a_mask.png b.jpg",
        "7/image.png 7/mask.png",
        "images/1.png masks/1.png",
        "train_images/1.jpg train_masks/1_mask.gif",
        "JPEGImages/1.jpg SegmentationClass/1.png",
        "leftImg8bit/ulm/ulm_1_leftImg8bit.png gtFine/ulm/ulm_1_gtFine_labelIds.png",
        "a.jpg a.png",
        "a.jpg a.normal.png",
    ],
)
def test_masks_do_not_become_samples_unasked(pack_files, names):
    message = pack_files(dict.fromkeys(names.split(), WIDE), run=refusal)
    assert f"such as {names.split()[1]} " in message and "--unpaired" in message
    report = pack_files({}, "--unpaired")
    assert report["splits"]["train"]["samples"] == len(names.split()) and not report["classes"]


@pytest.mark.parametrize(
    "names",
    [
        "mask/1.jpg no_mask/1.jpg ski_mask/1.jpg hat/1.jpg",
        "with_mask/1.png without_mask/1.png",
        "label_0/1.jpg label_1/1.jpg",
        "photo/1.jpg sketch/1.png",
    ],
)
def test_classes_that_sound_like_masks_are_classes(pack_files, names):
    assert len(pack_files(dict.fromkeys(names.split(), WIDE))["classes"]) == len(names.split())


@pytest.mark.parametrize("names", ["images_1/a.png images_2/b.png", "images/a.jpg ann/a.xml"])
def test_the_parts_of_a_dataset_are_no_classes(pack_files, names):
    assert not pack_files(dict.fromkeys(names.split(), WIDE))["classes"]


@pytest.mark.parametrize(
    ("extension", "data", "flags"),
    [
        ("npy", npy(48, 96), "--mask npy"),
        ("npy", npy(24, 48, 3), "--copy npy"),
        ("npy", npy(2, 48, 96), "--copy npy"),
        ("png", png("P"), "--mask png"),
        ("png", png("L"), "--pair png"),
        ("mask.png", png("RGB"), "--mask mask.png"),
        ("ref.jpg", picture(48, 96), "--copy ref.jpg"),
        ("x;touch y;.json", b'{"bbox": [1, 1, 9, 9]}', "--copy 'x;touch y;.json'"),
    ],
    ids=lambda value: "" if isinstance(value, bytes) else None,
)
def test_a_resize_spoils_no_member(resize, extension, data, flags):
    assert flags in resize({extension: data}, run=refusal)
    assert not resize({extension: data}, *shlex.split(flags))["advice"]


def test_members_that_no_crop_concerns_are_copied(resize, out):
    members = {"npy": npy(77, 768), "json": b'{"points": 12, "box": "of 2 shoes", "bbox": []}'}
    resize(members)
    assert members.items() <= unpacked(out)["a"].items()


def test_an_animation_is_not_resized_to_one_frame(pack_files):
    first, second = (Image.new("RGB", (16, 16), colour) for colour in ("red", "blue"))
    first.save(file := io.BytesIO(), "GIF", save_all=True, append_images=[second])
    assert "animation" in pack_files({"a.gif": file.getvalue()}, "--resize", "8x8", run=refusal)


@pytest.mark.parametrize("name", ["val.json", "classes.json"])
def test_overwriting_spares_the_users_own_json(pack_files, out, name):
    out.mkdir()
    (out / name).write_text('{"images": []}')
    assert "would be lost" in pack_files({"a.jpg": None}, run=refusal)


def test_an_ascii_locale_gives_the_same_shards(pack_files, out):
    pack_files({"h\xe9ron/\xe9.jpg": WIDE, "owl/a.jpg": WIDE})
    ascii_only = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    words = sys.executable, "-m", "shardpipe", "pack", os.getcwd(), "-o", out / "again"
    subprocess.run(words, env=os.environ | ascii_only, cwd=ROOT, check=True, capture_output=True)
    assert unpacked(out / "again") == unpacked(out)
    assert json.loads((out / "again/classes.json").read_text()) == ["h\xe9ron", "owl"]


def test_json_values_of_several_types_stay_in_the_json(pack_files, out):
    pack_files(listed("id", 1, "a"))
    data = sp.Dataset(out / "manifest.json")
    assert "id" not in data.columns and [sample["json"]["id"] for sample in data] == [1, "a"]


def test_parquet_is_metadata_too(pack_files, out):
    pyarrow, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    parquet.write_table(pyarrow.table({"file_name": ["a.jpg"], "text": ["x"]}), "metadata.parquet")
    pack_files({"a.jpg": None}, run=printed)
    assert by_name(out, "txt") == {"a.jpg": "x"}


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("a.tar.zst", "a tar"),
        ("a.ZIP", "a zip file"),
        ("metadata.csv", "a table"),
        ("a.jpg", "a JPEG picture"),
        ("data.yaml", "YAML"),
        ("a.bin", "a file of another kind"),
    ],
)
def test_a_source_of_another_kind_is_named(tmp_path, name, kind):
    words = "pack", tmp_path / name, "-o", tmp_path / "out"
    assert refusal(*words).endswith("it does not exist.\n")
    (tmp_path / name).touch()
    assert f"it is {kind}." in refusal(*words)


@pytest.mark.parametrize(
    ("name", "said"), [("a.tar", "their manifest"), ("a.zip", "Unpack"), ("a.nii.gz", "NIfTI")]
)
def test_a_folder_with_no_picture_says_what_it_holds(pack_files, name, said):
    assert said in pack_files({name: "x"}, run=refusal)
