"""`pack` takes a COCO annotation file, and stores boxes in the pixels of the upright picture."""

import json

import pytest
from support.commands import by_name, refusal, unpacked, write_folder
from support.scenes import HEIGHT, OBJECTS, WIDTH, classes, coco, extent, scene

PICTURE = scene()
BOXES = [list(box) for box in OBJECTS.values()]


def documents(out):
    return [json.loads(text) for text in by_name(out, "boxes.json").values()]


def one(**annotation):
    return [{"id": 9, "image_id": 1, "category_id": 0, "bbox": [1, 2, 3, 4]} | annotation]


@pytest.mark.parametrize(
    ("source", "file_name", "picture", "flags"),
    [
        ("annotations/instances_val2017.json", "a.jpg", "val2017/a.jpg", ()),
        ("train/_annotations.coco.json", "a.jpg", "train/a.jpg", ()),  # Roboflow
        ("annotations/instances_default.json", "a.jpg", "images/default/a.jpg", ()),  # CVAT
        ("result.json", "C:\\Users\\me\\images\\a.jpg", "images/a.jpg", ()),
        ("boxes.json", "A.JPG", "elsewhere/a.jpg", ("--images", "elsewhere")),
    ],
)
def test_layouts(pack_files, out, source, file_name, picture, flags):
    files = {source: "\ufeff" + coco(file_name), picture: PICTURE, "train2017/a.jpg": scene({})}
    report = pack_files(files, *flags, source=source)
    (members,) = unpacked(out).values()
    assert members.keys() == {"jpg", "name.txt", "boxes.json"} and members["jpg"] == PICTURE
    (document,) = documents(out)
    assert (document["boxes"], document["labels"], document["image_id"]) == (BOXES, [0, 1, 2], 1)
    assert report["box_classes"] == {"0": "red", "1": "green", "2": "blue"}
    assert not report["advice"]


def test_crowds_lie_apart_and_a_picture_with_no_annotation_is_a_background(pack_files, out):
    annotations = one(image_id="1", category_id=90) + one(iscrowd=1, bbox=[5, 6, 7, 8])
    files = {"a.json": coco("a.jpg", "b.jpg", annotations=annotations + one(image_id=7))}
    files |= dict.fromkeys(["a.jpg", "b.jpg", "unlisted.jpg"], PICTURE)
    orphans, crowds = pack_files(files, source="a.json")["advice"]
    first, second = documents(out)
    assert (first["boxes"], first["labels"]) == ([[1, 2, 3, 4]], [90])
    assert first["crowd"] == {"boxes": [[5, 6, 7, 8]], "labels": [0]}
    assert second["boxes"] == second["labels"] == []
    assert "annotation 9 of image 7" in orphans and crowds.startswith("Crowd regions: 1")


@pytest.mark.parametrize("orientation", [5, 6, 7, 8])
def test_boxes_drawn_before_the_exif_turn_are_turned(pack_files, out, orientation):
    annotations = []
    for label in OBJECTS:
        x0, y0, x1, y1 = extent(classes(orientation=orientation) == label + 1)
        annotations += one(category_id=label, bbox=[x0, y0, x1 - x0, y1 - y0])
    text = coco("a.jpg", annotations=annotations, width=HEIGHT, height=WIDTH)
    report = pack_files({"c.json": text, "a.jpg": scene(orientation=orientation)}, source="c.json")
    assert documents(out)[0]["boxes"] == BOXES and "were turned" in report["advice"][0]


@pytest.mark.parametrize(("orientation", "doubtful"), [(3, True), (6, False)])
def test_boxes_drawn_upright_stay(pack_files, out, orientation, doubtful):
    files = {"c.json": coco("a.jpg"), "a.jpg": scene(orientation=orientation)}
    assert len(pack_files(files, source="c.json")["advice"]) == doubtful
    assert documents(out)[0]["boxes"] == BOXES


def test_boxes_follow_a_picture_that_was_shrunk_after_it_was_annotated(pack_files, out):
    text = coco("a.jpg", annotations=one(), width=2 * WIDTH, height=2 * HEIGHT)
    (line,) = pack_files({"c.json": text, "a.jpg": PICTURE}, source="c.json")["advice"]
    assert documents(out)[0]["boxes"] == [[0.5, 1, 1.5, 2]] and "scaled" in line


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (coco("a.jpg", "b.jpg"), 'image 2: its file_name, "b.jpg", is not a picture'),
        (coco("day/a.jpg", "night/a.jpg"), '"day/a.jpg", is not a picture'),
        (coco("b.jpg"), "--images"),
        (coco("a.jpg", "a.jpg", id=1), "an id of its own"),
        (coco("a.jpg", width=120), "annotated as 120x120, and the picture is 240x120"),
        (coco("a.jpg", annotations=one(bbox=[1, 2])), "annotation 9 of image 1: a bbox is"),
        (coco("a.jpg", annotations=one(category_id="cat")), "category_id needs a number"),
        (coco("a.jpg", annotations=[{"image_id": 1, "caption": "x"}]), "no annotation has a bbox"),
        (coco("a.jpg")[:-40], "it is not JSON"),
        (json.dumps(one()), "it is a list"),
    ],
    ids=lambda value: value if len(value) < 60 else "",
)
def test_a_bad_file_is_named(pack_files, text, cause):
    assert cause in pack_files({"c.json": text, "a.jpg": PICTURE}, source="c.json", run=refusal)


def test_the_output_never_replaces_the_annotation_file(tmp_path):
    write_folder(tmp_path, {"val.json": coco("a.jpg"), "val/a.jpg": PICTURE})
    assert "would replace" in refusal("pack", tmp_path / "val.json", "-o", tmp_path, "--overwrite")
