"""`pack` says what it could not use or had to guess, and nothing where all is well."""

import io
import json

import numpy as np
import pytest
from PIL import Image
from support import picture, write_tar
from support.commands import by_name, printed, refusal, result, write_folder

import shardpipe as sp

WIDE = picture(96, 48)
YOLO = "0 0.5 0.5 0.2 0.1\n3 0.1 0.2 0.1 0.1\n"


@pytest.fixture
def pack(tmp_path):
    def pack(files, *flags, run=result):
        if isinstance(files, str):
            files = dict.fromkeys(files.split(), WIDE)
        folder = write_folder(tmp_path / "in", files)
        return run("pack", folder, "-o", tmp_path / "out", "--overwrite", *flags)

    return pack


def listed(column, *values):
    rows = (json.dumps({"file_name": f"{n}.jpg", column: v}) for n, v in enumerate(values))
    return {f"{n}.jpg": WIDE for n in range(len(values))} | {"metadata.jsonl": "\n".join(rows)}


def table(text):
    return {"a.jpg": WIDE, "b.jpg": WIDE, "metadata.csv": text}


def npy(*shape):
    np.save(file := io.BytesIO(), np.zeros(shape, np.uint8))
    return file.getvalue()


def png(mode, values=3):
    grey = Image.fromarray((np.arange(48 * 96).reshape(48, 96) % values).astype(np.uint8))
    grey.convert(mode).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def assert_says(advice, *parts):
    """One line for each part, and no other."""
    assert len(advice) == len(parts), advice
    assert all(part in line for part, line in zip(parts, advice, strict=True)), advice


@pytest.mark.parametrize(
    ("value", "kind", "stored"),
    [
        (["a", "b"], "a list", None),
        ({"en": "a"}, "an object", None),
        (7, "a number", "7"),
        (True, "true or false", "True"),
        ("FALSE", "true or false", "FALSE"),
        (None, "no value", None),
        (float("nan"), "no value", None),
        (" ", "an empty string", ""),
        ("nan", "a word for a missing value", "nan"),
        ("['a', 'b']", "a list or object written as text", "['a', 'b']"),
    ],
)
def test_a_caption_that_is_no_text_is_named_by_column_count_and_line(
    pack, tmp_path, value, kind, stored
):
    (line,) = pack(listed("text", "a cat", value, value))["advice"]
    assert f'{kind} in the caption column "text": 2, such as ' in line and "line 2." in line
    assert list(by_name(tmp_path / "out", "txt").values()) == ["a cat", stored, stored]
    assert line in pack({}, run=printed).splitlines()


@pytest.mark.parametrize(
    ("files", "said"),
    [
        (listed("captions", ["a"], ["b"]), ['a list in the column "captions": 2']),
        (listed("label", 1, [1, 2]), ['a list or object in the column "label": 1']),
        (listed("label", 1, 0.5, 2), ['fraction or a huge number in the column "label": 1']),
        (listed("label", 1, None), ['no value in the column "label": 1']),
        (listed("label", "[1, 2]", "[3]"), ["Each spelling became a class"]),
        (listed("category", 1, 2), ["so category is in json alone"]),
        (table("file_name,text\na.jpg,1\nb.jpg,2"), ["a number in the caption column"]),
        (table("file_name,text,split\na.jpg,x,train\nb.jpg,y,val"), ["splits train, val"]),
        (table("file_name,text,mask\na.jpg,x,b.jpg"), ['column "mask" names a picture']),
        (table("file_name,text\na.jpg,x") | {"a.txt": "y"}, ["a.txt (after its row"]),
        (table("file_name,text\na.jpg,1984\nb.jpg,[draft] a cat"), []),
        (listed("text", "x", None) | {"1.txt": "y"}, []),
        (listed("label", "none", "cat"), []),
    ],
)
def test_columns(pack, files, said):
    assert_says(pack(files)["advice"], *said)


@pytest.mark.parametrize(
    ("names", "said"),
    [
        ("a.jpg a.mask.png", ["such as a.mask.png (for a.jpg)"]),
        ("a.jpg a_mask.png b.jpg", ["1, such as a_mask.png (for a.jpg)"]),
        ("7/image.png 7/mask.png", ["7/mask.png (for 7/image.png)"]),
        ("images/1.png masks/1.png", ["images, masks became classes", "masks/1.png (for"]),
        ("train_images/1.jpg train_masks/1_mask.gif", ["became classes", "1_mask.gif (for"]),
        ("JPEGImages/1.jpg SegmentationClass/1.png", ["became classes", "Class/1.png (for"]),
        (
            "leftImg8bit/ulm/ulm_1_leftImg8bit.png gtFine/ulm/ulm_1_gtFine_labelIds.png",
            ["became classes", "labelIds.png (for"],
        ),
        ("images_001/a.png images_002/b.png", ["became classes"]),
        ("a.jpg a.png", ["a.png (beside a.jpg)"]),
        ("a.jpg a.normal.png", ["a.normal.png (beside a.jpg)"]),
        ("cat/1.jpg dog/1.jpg cover.jpg", ["no cls: 1, such as cover.jpg"]),
        ("train_1.jpg val_1.jpg", ["named after the splits train, val"]),
        ("mask/1.jpg no_mask/1.jpg ski_mask/1.jpg hat/1.jpg", []),
        ("with_mask/1.png without_mask/1.png", []),
        ("label_0/1.jpg label_1/1.jpg", []),
        ("photo/1.jpg sketch/1.png", []),
        ("n01_mask.jpg n02_ski_mask.jpg n03_ski.jpg train.jpg d.jpg d.v2.jpg", []),
    ],
)
def test_pictures_that_may_be_no_samples_are_packed_and_named(pack, names, said):
    report = pack(names)
    assert_says(report["advice"], *said)
    assert report["splits"]["train"]["samples"] == len(names.split())


@pytest.mark.parametrize(
    ("files", "said"),
    [
        ({"labels/a.txt": YOLO}, ["not packed: 1, such as labels/a.txt"]),
        ({"annotations/instances_train2017.json": "{}"}, ["like labels or captions"]),
        ({"images/_annotations.coco.json": "{}"}, ["like labels or captions"]),
        ({"images/a.xml": "<a/>"}, ["such as images/a.xml"]),
        ({"Annotations/a.xml": "<a/>"}, ["became classes", "such as Annotations/a.xml"]),
        ({"images/a.en.txt": "x", "images/a_mask.npy": npy(2)}, ["were not packed: 2"]),
        ({"images/a.txt": YOLO}, ["as YOLO labels do: 1, such as images/a.jpg"]),
        ({"images/a.txt": "\n"}, ["caption file is empty"]),
        ({"images/a.txt": "x", "images/a.jpg.txt": "y"}, ["a.txt (after images/a.jpg.txt)"]),
        ({"val.txt": "a"}, ["lists of splits"]),
        ({"metadata.parquet": "x"}, ["Parquet tables that were not packed: 1"]),
        ({"captions.csv": "x"}, ["Tables that were not read: 1"]),
        ({"b.MP4": "x", "c.tar.gz": "x", "d.zip": "x"}, ["Videos", "Tar archives", "Zip archives"]),
        ({"b.heic": "x"}, ["heic format"]),
        ({"README.md": "x", "LICENSE.txt": "x", "images/a.txt": "4 cats, 2 dogs, 1 2"}, []),
    ],
)
def test_files_that_are_dropped_or_mistaken(pack, files, said):
    assert_says(pack({"images/a.jpg": WIDE, **files})["advice"], *said)


def test_an_earlier_output_in_the_source_draws_no_advice(pack, tmp_path):
    folder = write_folder(tmp_path / "in", {"a.jpg": WIDE})
    printed("pack", folder, "-o", folder / "shards")
    assert not pack({})["advice"]


@pytest.mark.parametrize(
    ("extension", "data", "flags", "said"),
    [
        ("npy", npy(48, 96), (), ["pass --mask npy"]),
        ("npy", npy(24, 48, 3), (), ["pass --mask npy"]),
        ("npy", npy(2, 48, 96), (), [".npy has a map"]),
        ("png", png("P"), (), ["pass --mask png"]),
        ("png", png("L"), (), ["pass --mask png"]),
        ("mask.png", png("RGB"), (), ["pass --mask mask.png"]),
        ("npy", npy(48, 96), ("--mask", "npy"), []),
        ("png", png("P"), ("--mask", "png"), []),
        ("npy", npy(48, 96), ("--resize", "96x48"), []),
        ("txt", YOLO, ("--resize", "64x32"), []),
        ("npy", npy(77, 768), (), []),
        ("depth.png", png("L", 256), (), []),
        ("json", '{"points": 12, "box": "of 2 shoes", "bbox": []}', (), []),
    ],
    ids=lambda value: "" if isinstance(value, bytes) else None,
)
def test_what_a_resize_leaves_behind(tmp_path, extension, data, flags, said):
    members = {"a.jpg": WIDE, f"a.{extension}": data.encode() if isinstance(data, str) else data}
    manifest = sp.build_manifest(write_tar(tmp_path / "a.tar", members), tmp_path / "a.json")
    report = result("pack", manifest, "-o", tmp_path / "out", "--resize", "32x32", *flags)
    assert_says(report["advice"], *said)


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("a.tar", "a tar archive"),
        ("a.tar.zst", "a tar archive"),
        ("a.ZIP", "a zip archive"),
        ("a.parquet", "a parquet table"),
        ("metadata.csv", "a table"),
        ("a.jpg", "a single picture"),
        ("a.mp4", "a video"),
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
    ("name", "holds"), [("a.tar", "tar archives"), ("a.zip", "zip archives"), ("a.heic", "heic")]
)
def test_a_folder_with_no_picture_says_what_it_holds(pack, name, holds):
    message = pack({name: "x"}, run=refusal)
    assert holds in message and ("shardpipe index" in message) == (name == "a.tar")
