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
        ("mask", "{}_sat.jpg", "{}_mask.png", "mask.png"),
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
    report = pack_files(files, "--pair", "edges")
    assert report["ignored"]["paired files that belong to no picture"]["first"] == "c_edges.png"
    assert "such as b.jpg" in report["advice"][0]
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


def test_a_mask_of_another_shape_is_refused(pack_files):
    files = {"a.jpg": PICTURE, "a_seg.png": encoded(classes()[:, :100])}
    assert "a_seg.png is 100x120" in pack_files(files, "--mask", "seg", run=refusal)


def cityscapes(split, n):
    stem, folder = f"{split}/ulm/ulm_00000{n}_000019", "gtFine/"
    files = {f"leftImg8bit/{stem}_leftImg8bit.png": scene(format="PNG")}
    files |= {f"{folder}{stem}_gtFine_{kind}.png": MASK for kind in ("color", "instanceIds")}
    return files | {f"{folder}{stem}_gtFine_polygons.json": "{}"}, f"{folder}{stem}_gtFine_labelIds"


def ade20k(split, n):
    stem = f"{split}/ADE_{split[:3]}_0000000{n}"
    return {f"images/{stem}.jpg": PICTURE}, f"annotations/{stem}"


def full_ade20k(split, n):
    stem = f"images/ADE/{split}/urban/street/ADE_{n}"
    extras = {f"{stem}_parts_1.png": MASK, f"{stem}/instance_000_ADE_{n}.png": MASK}
    return {f"{stem}.jpg": PICTURE} | extras, f"{stem}_seg"


@pytest.mark.parametrize(
    ("layout", "source", "flags"),
    [
        (cityscapes, ".", "--mask gtFine_labelIds --split train"),
        (cityscapes, ".", "--mask labelIds --split train"),
        (cityscapes, "leftImg8bit/training", "--mask gtFine_labelIds"),
        (cityscapes, "leftImg8bit/training", "--mask labelIds"),
        (ade20k, "images/training", "--mask annotations"),
        (ade20k, "images/training", "--mask annotations/training"),
        (ade20k, ".", "--mask annotations --split training"),
        (full_ade20k, "images/ADE/training", "--mask seg"),
    ],
)
def test_public_layouts_give_their_masks_with_no_fields(pack_files, out, layout, source, flags):
    files = {}
    for split, n in ("training", 1), ("training", 2), ("validation", 3):
        others, mask = layout(split, n)
        files |= others | {f"{mask}.png": encoded((classes() > 0).astype(np.uint8) * 7 * n)}
    pack_files(files, *flags.split(), source=source)
    (member,) = json.loads((out / "boxes-and-masks.json").read_text())["masks"]
    (batch,) = sp.ValStream(out / "manifest.json", batch_size=2, buckets=["50x25"])
    assert [mask.unique().tolist() for mask in batch[member]] == [[0, 7], [0, 14]]
    assert len(unpacked(out)) == 2


@pytest.mark.parametrize("flags", [(), ("--resize", "120x60")], ids=str)
@pytest.mark.parametrize("suffix", ["png", "npy"])
def test_a_paired_depth_map_keeps_its_values(pack_files, out, suffix, flags):
    deep = classes().astype(np.uint16) * 1001
    np.save(file := io.BytesIO(), deep)
    data = encoded(deep) if suffix == "png" else file.getvalue()
    report = pack_files({"a.jpg": PICTURE, f"a_depth.{suffix}": data}, "--pair", "depth", *flags)
    assert f'sp.Mask("depth.{suffix}", fill=0)' in report["read_with"]
    (batch,) = sp.ValStream(out / "manifest.json", batch_size=1, buckets=["50x25"])
    assert batch[f"depth.{suffix}"].unique().tolist() == np.unique(deep).tolist()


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
