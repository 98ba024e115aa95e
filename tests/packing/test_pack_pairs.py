"""`--mask` and `--pair` make a picture a member of another picture's sample."""

import io
import json

import numpy as np
import pytest
from support.commands import by_name, printed, refusal, unpacked
from support.scenes import classes, encoded, scene

import shardpipe as sp

PICTURE, MASK = scene(), encoded(classes())


def test_captions_in_two_kinds_of_file_are_one_field(pack_files):
    report = pack_files({"a.jpg": PICTURE, "a.txt": b"one", "b.jpg": PICTURE, "b.caption": b"two"})
    assert report["read_with"] == 'fields={"image": "jpg", "caption": "txt;caption"}'


@pytest.mark.parametrize(
    ("flag", "picture", "mask", "member"),
    [
        ("mask", "{}.jpg", "{}_mask.png", "mask.png"),
        ("_mask.png", "{}.jpg", "{}_Mask.PNG", "mask.png"),
        ("seg", "{}.png", "{}.seg.png", "seg.png"),
        ("png", "{}.jpg", "{}.png", "mask.png"),
        ("mask", "{}/image.png", "{}/mask.png", "mask.png"),
        ("mask", "images/{}.jpg", "masks/{}.png", "mask.png"),
        ("mask", "images/{}.jpg", "masks/{}.jpg.png", "mask.png"),
        ("mask", "train_images/{}.jpg", "train_masks/{}_mask.gif", "mask.gif"),
        ("mask", "images/{}.jpg", "annotations/{}_mask.png", "mask.png"),
        ("trimaps", "images/{}.jpg", "annotations/trimaps/{}.png", "trimaps.png"),
        ("GT", "JPEGImages/{}.jpg", "GT/{}.png", "gt.png"),
    ],
)
def test_a_mask_is_found_by_its_name(pack_files, out, flag, picture, mask, member):
    masks = {n: encoded(classes() * n) for n in (1, 2)}
    files = {picture.format(n): PICTURE for n in masks} | {mask.format(n): masks[n] for n in masks}
    report = pack_files(files, "--mask", flag)
    assert [members[member] for members in unpacked(out).values()] == list(masks.values())
    assert f'sp.Mask("{member}")' in report["read_with"] and not report["advice"]
    assert report["classes"] == (["1", "2"] if picture.startswith("{}/") else [])


def test_a_mask_may_be_an_array(pack_files, out):
    np.save(file := io.BytesIO(), classes())
    pack_files({"a.jpg": PICTURE, "a_mask.npy": file.getvalue()}, "--mask", "mask")
    assert unpacked(out)["a"]["mask.npy"] == file.getvalue()


def test_files_with_no_partner_are_named(pack_files, out):
    files = {"a.jpg": PICTURE, "a_edges.png": MASK, "b.jpg": PICTURE, "c_edges.png": MASK}
    stray, alone = pack_files(files, "--pair", "edges")["advice"]
    assert "such as c_edges.png" in stray and "such as b.jpg" in alone
    assert list(unpacked(out)) == ["a", "b"]


@pytest.mark.parametrize(
    ("table", "columns", "flags", "member"),
    [
        ("metadata.jsonl", "file_name edges_file_name text", "--pair edges", "edges.png"),
        (
            "train.jsonl",
            "image conditioning_image text",
            "--metadata train.jsonl --picture-column image --pair conditioning_image",
            "conditioning_image.png",
        ),
        (
            "prompt.json",
            "target source prompt",
            "--metadata prompt.json --picture-column target --pair source",
            "source.png",
        ),
    ],
)
def test_a_column_names_the_second_picture(pack_files, out, table, columns, flags, member):
    rows = [("x/0.jpg", "y\\7.png", "a caption"), ("x/0.jpg", "y/gone.png", "another")]
    lines = [json.dumps(dict(zip(columns.split(), row, strict=True))) for row in rows]
    files = {table: "\r\n".join(lines), "x/0.jpg": PICTURE, "y/7.png": MASK}
    assert "line 2: its " in pack_files(files, *flags.split(), run=refusal)
    report = pack_files({}, *flags.split(), "--skip-bad")
    assert unpacked(out)["x/0"][member] == MASK and by_name(out, "txt") == {"x/0.jpg": "a caption"}
    assert not report["advice"] and not report["ignored"]


@pytest.mark.parametrize(
    ("files", "flags", "cause"),
    [
        ({}, "--mask seg", "--mask seg finds nothing"),
        ({}, "--pair jpg", "matches every picture"),
        ({"a_mask.png": MASK, "masks/a.png": MASK}, "--mask mask", "Both a_mask.png and masks/a"),
        ({"a_mask.png": MASK}, "--mask mask --pair mask.png", "both be stored as mask"),
        ({"a_mask.png": b"no picture"}, "--mask mask", "a_mask.png: "),
        ({}, "--images .", "--images is for a COCO file"),
        ({}, "--metadata gone.csv", "gone.csv is no file"),
    ],
)
def test_mistakes_are_named(pack_files, files, flags, cause):
    assert cause in pack_files({"a.jpg": PICTURE} | files, *flags.split(), run=refusal)


def test_a_mask_that_did_not_turn_with_its_picture_is_refused(pack_files):
    files = {"a.jpg": scene(orientation=6), "a_mask.png": encoded(classes(orientation=6))}
    assert "a_mask.png is not turned with it" in pack_files(files, "--mask", "mask", run=refusal)


def test_a_second_picture_of_another_shape_is_named(pack_files):
    files = {"a.jpg": PICTURE, "a_hint.png": encoded(classes()[:, :100])}
    (line,) = pack_files(files, "--pair", "hint")["advice"]
    assert ".hint.png has another aspect ratio" in line


@pytest.mark.parametrize("later", [False, True], ids=["at once", "from the manifest"])
def test_a_resize_keeps_masks_and_second_pictures_on_their_objects(pack_files, out, later):
    deep = classes().astype(np.uint16) * 1000
    files = {"a.jpg": PICTURE, "a_parts.png": encoded(deep), "a_hint.png": scene(format="PNG")}
    files |= {"b.png": scene(orientation=6, format="PNG"), "b_parts.tif": encoded(deep, "TIFF")}
    files |= {"b_hint.jpg": scene(orientation=8)}
    resize, flags = ("--resize", "40x40"), ("--mask", "parts", "--pair", "hint")
    text = pack_files(files, *flags, *(() if later else resize), run=printed)
    if later:
        text = printed("pack", out / "manifest.json", "-o", out := out / "again", *resize)
    fields = eval(text.splitlines()[-1].removeprefix("Read it with fields="))
    (batch,) = sp.ValStream(out / "manifest.json", batch_size=2, fields=fields)
    expected = deep[1::3, 61:180:3]  # the centre of each 3 x 3 block of the middle square
    for row in range(2):
        assert np.array_equal(batch["parts"][row, 0], expected)
        for name in "image", "hint":
            assert np.array_equal(batch[name][row, 0] > 127, expected == 1000)
