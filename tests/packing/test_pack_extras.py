"""`pack` keeps the outlines, keypoints, turns, crowds and areas that COCO and YOLO files hold."""

import json

import numpy as np
import pytest
from support import ROOT
from support.batches import tar_of
from support.commands import refusal, result
from support.instances import EXTRAS, MIRROR, coco_file, pack_coco, runs_of
from support.scenes import HEIGHT, OBJECTS, WIDTH, classes, coco, extent, scene

import shardpipe as sp
from shardpipe.packing.keypoints import pair_by_name


def targets(manifest, *extras, member="boxes.json", **arguments):
    boxes = sp.Boxes(member, format="xywh" if "json" in member else "yolo", extras=extras)
    stream = sp.ValStream(manifest, batch_size=1, fields={"t": boxes}, **arguments)
    return [batch["t"][0] for batch in stream]


def one(**annotation):
    return {"id": 9, "image_id": 1, "category_id": 0, "bbox": [1, 2, 3, 4]} | annotation


@pytest.mark.filterwarnings("ignore:__array__")
def test_masks_are_those_of_pycocotools_and_crowds_come_only_when_asked_for(tmp_path):
    manifest = pack_coco(tmp_path, 7)
    truth = pytest.importorskip("pycocotools.coco").COCO(tmp_path / "coco.json")
    for number, target in enumerate(targets(manifest, *set(EXTRAS) - {"corners"})):
        own = truth.imgToAnns[100 + number]
        assert target["masks"].tolist() == [truth.annToMask(each).tolist() for each in own]
        assert target["area"].tolist() == [each["area"] for each in own]
        assert target["crowd"].tolist() == [each["iscrowd"] for each in own]
        assert target["index"].tolist() == list(range(len(own)))
        assert np.allclose(target["keypoints"].flatten(1), [e["keypoints"] for e in own] or 0)
    assert [len(target["masks"]) for target in targets(manifest, "masks")] == [0, 2, 2, 1, 2, 2, 1]


def test_areas_stay_those_of_the_original_under_resize(tmp_path):
    document = coco_file(3, runs=False)
    stored = [each["area"] for each in document["annotations"]]
    del document["annotations"][0]["area"]  # which is then that of its polygon
    manifest = pack_coco(tmp_path, 3, "--resize", "32x48", document=document)
    areas = [area for target in targets(manifest, "area") for area in target["area"].tolist()]
    assert areas[1:] == stored[1:] and areas[0] == pytest.approx(stored[0], rel=0.03)


@pytest.mark.parametrize("orientation", range(1, 9))
def test_extras_drawn_before_the_exif_turn_are_turned(pack_files, out, orientation):
    drawn = classes(orientation=orientation)
    x0, y0, x1, y1 = extent(drawn == 1)
    box, polygon = [x0, y0, x1 - x0, y1 - y0], [[x0, y0, x1, y0, x1, y1, x0, y1]]
    annotations = [
        one(bbox=box, segmentation=polygon, keypoints=[(x0 + x1) / 2, (y0 + y1) / 2, 2]),
        one(bbox=None, segmentation=runs_of(drawn == 2)),
    ]
    text = coco("a.jpg", annotations=annotations, width=drawn.shape[1], height=drawn.shape[0])
    files = {"c.json": text, "a.jpg": scene(orientation=orientation)}
    pack_files(files, "--boxes-on", "stored", source="c.json")
    (target,) = targets(out / "manifest.json", "masks", "keypoints")
    assert np.array_equal(target["masks"], [classes() == 1, classes() == 2])
    x, y, width, height = OBJECTS[0]
    assert target["keypoints"].tolist() == [[[x + width / 2, y + height / 2, 2]], [[0, 0, 0]]]


def test_extras_follow_a_picture_that_was_shrunk_after_it_was_annotated(pack_files, out):
    doubled = (classes() == 1).repeat(2, axis=0).repeat(2, axis=1)
    annotations = [one(segmentation=runs_of(doubled), area=40, keypoints=[8, 6, 1])]
    text = coco("a.jpg", annotations=annotations, width=2 * WIDTH, height=2 * HEIGHT)
    pack_files({"c.json": text, "a.jpg": scene()}, source="c.json")
    (target,) = targets(out / "manifest.json", "masks", "keypoints", "area")
    assert np.array_equal(target["masks"][0], classes() == 1)
    assert (target["area"].tolist(), target["keypoints"].tolist()) == ([10], [[[4, 3, 1]]])


def test_a_turned_box_keeps_its_corners_whole_under_resize(pack_files, out):
    turned = one(bbox=[30, 45, 60, 10], attributes={"occluded": False, "rotation": 90})
    files = {"c.json": coco("a.jpg", annotations=[turned]), "a.jpg": scene()}
    corners = np.array([[65, 20], [65, 80], [55, 80], [55, 20]])
    pack_files(files, source="c.json")
    assert np.allclose(targets(out / "manifest.json", "corners")[0]["corners"], corners)
    pack_files({}, "--resize", "60x60", source="c.json")
    assert np.allclose(
        targets(out / "manifest.json", "corners")[0]["corners"], corners / 2 - (30, 0)
    )


def test_a_malformed_extra_is_counted_and_fails_only_where_it_is_read(pack_files, out):
    annotations = [one(segmentation=[[1, 2, 3]], area="large", keypoints=[1, 2])]
    files = {"c.json": coco("a.jpg", annotations=annotations), "a.jpg": scene()}
    (advice,) = pack_files(files, source="c.json")["advice"]
    assert "3, such as the keypoints of annotation 9" in advice
    assert targets(out / "manifest.json", "area")[0]["area"].tolist() == [12]
    with pytest.raises(sp.ShardpipeError, match="box 1 has no polygon or mask"):
        targets(out / "manifest.json", "masks")


@pytest.mark.parametrize(
    ("names", "mirror"),
    [
        ("nose left_eye right_eye", (0, 2, 1, 3)),
        ("LEye Nose REye", (2, 1, 0, 3)),
        ("paw_l paw_r leftEar rightEar", (1, 0, 3, 2)),
        ("LEFT_HIP RIGHT_HIP tail", (1, 0, 2, 3)),
        ("1 2 3", None),
        ("head tail", None),
        ("left_eye right_ear", None),
        ("left_eye right_eye face-0 face-1", None),
    ],
)
def test_names_give_a_mirror_only_where_they_leave_nothing_open(names, mirror):
    assert pair_by_name(names.split(), 4) == mirror


@pytest.mark.parametrize("flip_idx", [[1, 0], None, [1, 1], [0], "none"])
def test_flip_idx_is_recorded_and_outlasts_a_new_index_and_a_new_packing(pack_files, out, flip_idx):
    yaml = f"kpt_shape: [2, 2]\nflip_idx: {flip_idx}" if flip_idx else "kpt_shape: [2, 2]"
    report = pack_files(
        {"a.jpg": scene(), "a.txt": "0 .5 .5 .4 .4 .4 .5 .6 .5", "data.yaml": yaml}, "--yolo"
    )
    result("pack", sp.build_manifest(out, out / "again.json"), "-o", out / "copy")
    role = json.loads((out / "copy/manifest.json").read_text())["roles"]["boxes.txt"]
    is_sound = flip_idx == [1, 0]
    assert (role["keypoints"], role.get("mirror")) == (2, flip_idx if is_sound else None)
    assert any("mirror=" in line for line in report["advice"]) != is_sound


def test_an_extra_that_is_out_of_step_stops_resize(tmp_path, out):
    document = {"format": "xywh", "boxes": [[80, 2, 3, 4]], "labels": [0], "area": []}
    tar = tar_of(tmp_path, [{"jpg": scene(), "boxes.json": json.dumps(document)}])
    manifest = sp.build_manifest(tar, tmp_path / "a.json")
    assert "for each a label" in refusal("pack", manifest, "-o", out, "--resize", "60x60")


def test_shards_of_the_last_release_read_as_before_and_say_what_they_lack():
    manifest = ROOT / "tests/fixtures/packed-coco-v1/manifest.json"
    boxes = [[[4, 2, 12, 8]], [[4, 2, 12, 8], [0, 8, 16, 12]]]
    assert [targets(manifest, *e)[0]["boxes"].tolist() for e in ((), ["crowd"])] == boxes
    for extra in "masks", "keypoints":
        with pytest.raises(sp.ShardpipeError, match="pack it again"):
            targets(manifest, extra)


def test_the_stored_extras_of_version_3_open_whole():
    manifest = ROOT / "tests/fixtures/packed-coco-v3/manifest.json"
    (target,) = targets(manifest, *set(EXTRAS) - {"corners"})
    assert [extent(mask) for mask in target["masks"]] == [[4, 2, 12, 8], [0, 8, 16, 12]]
    assert (target["area"].tolist(), target["crowd"].tolist()) == ([48, 64], [False, True])
    assert target["keypoints"][0].tolist() == [[8, 3, 2], [5, 5, 1], [0, 0, 0]]
    assert json.loads(manifest.read_text())["roles"]["boxes.json"]["mirror"] == MIRROR
