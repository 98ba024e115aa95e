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
    annotations = one(image_id="1", category_id=2) + one(iscrowd=1, bbox=[5, 6, 7, 8])
    files = {"a.json": coco("a.jpg", "b.jpg", annotations=annotations + one(image_id=7))}
    files |= dict.fromkeys(["a.jpg", "b.jpg", "unlisted.jpg"], PICTURE)
    report = pack_files(files, source="a.json")
    first, second = documents(out)
    assert (first["boxes"], first["labels"]) == ([[1, 2, 3, 4]], [2])
    assert first["crowd"] == {"boxes": [[5, 6, 7, 8]], "labels": [0]}
    assert second["boxes"] == second["labels"] == []
    assert "annotation 9 of image 7" in str(report["ignored"])
    assert report["advice"][0].startswith("Crowd regions: 1")


@pytest.mark.parametrize("orientation", [5, 6, 7, 8])
def test_boxes_drawn_before_the_exif_turn_are_turned(pack_files, out, orientation):
    annotations = []
    for label in OBJECTS:
        x0, y0, x1, y1 = extent(classes(orientation=orientation) == label + 1)
        annotations += one(category_id=label, bbox=[x0, y0, x1 - x0, y1 - y0])
    text = coco("a.jpg", annotations=annotations, width=HEIGHT, height=WIDTH)
    pack_files({"c.json": text, "a.jpg": scene(orientation=orientation)}, source="c.json")
    assert documents(out)[0]["boxes"] == BOXES


def test_boxes_drawn_upright_stay(pack_files, out):
    pack_files({"c.json": coco("a.jpg"), "a.jpg": scene(orientation=6)}, source="c.json")
    assert documents(out)[0]["boxes"] == BOXES


@pytest.mark.parametrize("orientation", [2, 3, 4])
@pytest.mark.parametrize("drawn_on", ["upright", "stored"])
def test_a_turn_that_keeps_the_size_needs_a_flag(pack_files, out, orientation, drawn_on):
    drawn, annotations = classes(orientation=orientation if drawn_on == "stored" else 1), []
    for label in OBJECTS:
        x0, y0, x1, y1 = extent(drawn == label + 1)
        annotations += one(category_id=label, bbox=[x0, y0, x1 - x0, y1 - y0])
    files = {
        "c.json": coco("a.jpg", annotations=annotations),
        "a.jpg": scene(orientation=orientation),
    }
    assert "--boxes-on" in pack_files(files, source="c.json", run=refusal)
    pack_files({}, "--boxes-on", drawn_on, source="c.json")
    assert documents(out)[0]["boxes"] == BOXES


RUNS = {"size": [120, 240], "counts": [1210, 20, 100, 25, 27445]}
CVAT = {"occluded": False}


@pytest.mark.parametrize(
    ("annotation", "box"),
    [
        ({"bbox": [20, 45, 60, 10], "attributes": CVAT | {"rotation": 90}}, [45, 20, 10, 60]),
        ({"segmentation": RUNS, "iscrowd": 1, "attributes": CVAT}, [1, 2, 3, 4]),
        ({"bbox": None, "segmentation": [[10, 10, 30, 10, 30, 40]]}, [10, 10, 20, 30]),
        ({"bbox": [], "segmentation": RUNS}, [10, 10, 2, 25]),
        ({"bbox": [], "segmentation": RUNS | {"counts": "jU1d0T35"}}, [10, 10, 2, 25]),
    ],
)
def test_a_box_is_what_its_annotation_declares(pack_files, out, annotation, box):
    text = coco("a.jpg", annotations=one(**annotation))
    pack_files({"c.json": text, "a.jpg": PICTURE}, source="c.json")
    assert documents(out)[0]["boxes"] == [box]


def test_a_file_of_crowds_needs_a_flag(pack_files, out):
    files = {"c.json": coco("a.jpg", annotations=one(iscrowd=1)), "a.jpg": PICTURE}
    assert "--crowds objects" in pack_files(files, source="c.json", run=refusal)
    for crowds, count in ("objects", 1), ("apart", 0):
        pack_files({}, "--crowds", crowds, source="c.json")
        assert len(documents(out)[0]["boxes"]) == count


def test_boxes_follow_a_picture_that_was_shrunk_after_it_was_annotated(pack_files, out):
    text = coco("a.jpg", annotations=one(), width=2 * WIDTH, height=2 * HEIGHT)
    pack_files({"c.json": text, "a.jpg": PICTURE}, source="c.json")
    assert documents(out)[0]["boxes"] == [[0.5, 1, 1.5, 2]]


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
        (coco("a.jpg", annotations=one(category_id=90)), "90, is none of the file's categories"),
        (coco("a.jpg", annotations=one(bbox=[300, 2, 3, 4])), "lies outside the picture"),
        (coco("a.jpg", annotations=[{"image_id": 1, "segments_info": []}]), "panoptic"),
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
