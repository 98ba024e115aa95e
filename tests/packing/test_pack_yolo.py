"""`pack --yolo` finds each picture's label file, and the names of the classes."""

import json

import pytest
from support.commands import by_name, refusal, unpacked
from support.scenes import scene, yolo

import shardpipe as sp

PICTURE, LABELS = scene(), yolo()


@pytest.mark.parametrize(
    ("source", "picture", "labels", "names"),
    [
        (".", "images/a.jpg", "labels/a.txt", "data.yaml"),
        ("images/train", "images/train/a.jpg", "labels/train/a.txt", "coco8.yaml"),  # Ultralytics
        ("train", "train/images/a.rf.0f.jpg", "train/labels/a.rf.0f.txt", "data.yaml"),  # Roboflow
        (".", "images/day/A.JPG", "labels/day/a.TXT", "labels/classes.txt"),  # labelImg
        ("obj", "obj/a.jpg", "obj/a.txt", "obj.names"),  # Darknet
        (".", "images/a.jpg", "images/a.txt", "images/classes.txt"),
    ],
)
def test_layouts(pack_files, out, source, picture, labels, names):
    listed = "nc: 3\nnames: [no, 'a b', c]" if "yaml" in names else "no\r\na b\r\nc\r\n"
    files = {picture: PICTURE, labels: LABELS, names: "\ufeff" + listed}
    report = pack_files(files, "--yolo", source=source)
    (members,) = unpacked(out).values()
    assert members.keys() == {"jpg", "name.txt", "boxes.txt"}
    assert members["boxes.txt"].decode() == LABELS
    assert sp.Dataset(out / "manifest.json")[0]["boxes.txt"].split() == LABELS.split()
    assert not report["advice"] and not report["ignored"]
    record = json.loads((out / "boxes-and-masks.json").read_text())
    assert report["box_classes"] == record["box_classes"] == {"0": "no", "1": "a b", "2": "c"}


def test_backgrounds_are_kept_and_stray_labels_are_named(pack_files, out):
    files = {f"images/{name}.jpg": PICTURE for name in ("a", "empty", "none")}
    files |= {"labels/a.txt": LABELS, "labels/empty.txt": "", "labels/gone.txt": LABELS}
    report = pack_files(files | {"images/a.txt": "a caption"}, "--yolo")
    assert list(by_name(out, "boxes.txt").values()) == [LABELS, "", None]
    assert list(by_name(out, "txt").values()) == ["a caption", None, None]
    assert report["ignored"]["label files with no picture"]["first"] == "labels/gone.txt"
    assert "1, such as images/none.jpg" in report["advice"][0]


@pytest.mark.parametrize(
    ("labels", "cause"),
    [
        (LABELS + "0 120 60 40 40", "b.txt, line 4: YOLO coordinates are shares"),
        ("0 1.6 1.4 .2 .2", "b.txt: a box of class 0 lies outside the picture"),
        ("3 .5 .5 .2 .2", "b.txt: class 3 is none of the 3 declared"),
        (LABELS.encode("utf-16"), "b.txt: text is not UTF-8"),
    ],
)
def test_a_bad_label_file_is_its_samples_fault(pack_files, out, labels, cause):
    files = {
        "a.jpg": PICTURE,
        "a.txt": LABELS,
        "b.jpg": PICTURE,
        "b.txt": labels,
        "data.yaml": "nc: 3",
    }
    assert cause in pack_files(files, "--yolo", run=refusal)
    (fault,) = pack_files({}, "--yolo", "--skip-bad")["left_out"]
    assert cause in fault and list(unpacked(out)) == ["a"]


def test_a_folder_with_no_labels_is_refused(pack_files):
    assert "finds no label file" in pack_files({"images/a.jpg": PICTURE}, "--yolo", run=refusal)


def test_splits_are_not_mixed(pack_files):
    files = {"images/train/a.jpg": PICTURE, "images/val/b.jpg": PICTURE, "labels/val/b.txt": LABELS}
    assert "folders images/train, images/val" in pack_files(files, "--yolo", run=refusal)


def test_keypoints_with_no_visibility_get_one_and_so_are_no_polygon(pack_files, out):
    files = {"images/a.jpg": PICTURE, "labels/a.txt": "0 0.5 0.5 0.4 0.4 0.45 0.5 0.6 0.6"}
    pack_files(files | {"data.yaml": "kpt_shape: [2, 2]\nnames:\n  0: hand"}, "--yolo")
    assert unpacked(out)["images/a"]["boxes.txt"] == b"0 0.5 0.5 0.4 0.4 0.45 0.5 2 0.6 0.6 2\n"


@pytest.mark.parametrize("flags", [(), ("--resize", "120x60"), ("--resize", "120x120")], ids=str)
@pytest.mark.parametrize(
    ("line", "declared"),
    [
        (".5 .5 .2 .2 .45 .45 .98 .55 .45 .91 .55 .55 .87 .45 .55 .12", "kpt_shape: [4, 3]"),
        (".5 .5 .2 .2" + " .5 .5 .93" * 17, "names: [a]\nkpt_shape: [17, 3]"),
        (".5 .5 .2 .2 .45 .45 2 .55 .45 2 .5 .55 2 1", "kpt_shape: [3, 3]"),
        (".5 .5 .2 .2 .9 .9 1 .1 .1 1", "kpt_shape: [2, 3]"),
        (".5 .5 .2 .2 .45 .45 .55 .55 .9 7", "nc: 1\nkpt_shape: [2, 2]"),
        (".4 .4 .6 .4 .6 .6 .4 .6 7", "names: [a]"),
        (".5 .5 .2 .2 .93 7", "names: [a]"),
        (".5 .5 .2 .2\n0 0.5 0.5 0.2 0.2", "names: [a]"),
    ],
)
def test_lines_are_read_as_data_yaml_declares(pack_files, out, line, declared, flags):
    files = {"images/a.jpg": PICTURE, "labels/a.txt": f"0 {line}", "data.yaml": declared}
    pack_files(files, "--yolo", *flags)
    (batch,) = sp.ValStream(out / "manifest.json", batch_size=1, buckets=["60x60"])
    assert batch["boxes.txt"][0]["boxes"].round().tolist() == [[18, 24, 42, 36]]


@pytest.mark.parametrize("text", ["names: [a", "kpt_shape: [17]", "nc: 1\nkpt_shape: [2, 5]"])
def test_a_data_yaml_that_cannot_be_read_is_refused(pack_files, text):
    files = {"images/a.jpg": PICTURE, "labels/a.txt": LABELS, "data.yaml": text}
    assert "data.yaml: " in pack_files(files, "--yolo", run=refusal)


def test_two_descriptions_that_differ_are_refused(pack_files):
    files = {
        "a.jpg": PICTURE,
        "a.txt": LABELS,
        "box.yaml": "nc: 3",
        "pose.yaml": "kpt_shape: [2, 2]",
    }
    assert "Name the right one data.yaml" in pack_files(files, "--yolo", run=refusal)
