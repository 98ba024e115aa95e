"""`pack --yolo` finds each picture's label file, and the names of the classes."""

import json

import pytest
from support import shardpipe
from support.commands import by_name, refusal, unpacked
from support.scenes import scene, yolo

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
    listed = "nc: 2\nnames: [no, 'traffic light']" if "yaml" in names else "no\r\ntraffic light\r\n"
    files = {picture: PICTURE, labels: LABELS, names: "\ufeff" + listed}
    report = pack_files(files, "--yolo", source=source)
    (members,) = unpacked(out).values()
    assert members.keys() == {"jpg", "name.txt", "boxes.txt"}
    assert members["boxes.txt"].decode() == LABELS
    assert not report["advice"] and not report["ignored"]
    record = json.loads((out / "boxes-and-masks.json").read_text())
    assert report["box_classes"] == record["box_classes"] == {"0": "no", "1": "traffic light"}


def test_backgrounds_are_kept_and_stray_labels_are_named(pack_files, out):
    files = {f"images/{name}.jpg": PICTURE for name in ("a", "empty", "none")}
    files |= {"labels/a.txt": LABELS, "labels/empty.txt": "", "labels/gone.txt": LABELS}
    stray, background = pack_files(files | {"images/a.txt": "a caption"}, "--yolo")["advice"]
    assert list(by_name(out, "boxes.txt").values()) == [LABELS, "", None]
    assert list(by_name(out, "txt").values()) == ["a caption", None, None]
    assert "1, such as labels/gone.txt" in stray and "1, such as images/none.jpg" in background


def test_without_the_flag_only_pictures_are_packed_and_the_flag_is_named(pack_files, out):
    (line,) = pack_files({"images/a.jpg": PICTURE, "labels/a.txt": LABELS})["advice"]
    assert "--yolo" in line and unpacked(out)["images/a"].keys() == {"jpg", "name.txt"}


@pytest.mark.parametrize(
    ("labels", "cause"),
    [
        (LABELS + "0 120 60 40 40", "b.txt, line 4: YOLO coordinates are shares"),
        (LABELS.encode("utf-16"), "b.txt: text is not UTF-8"),
    ],
)
def test_a_bad_label_file_is_its_samples_fault(pack_files, out, labels, cause):
    files = {"a.jpg": PICTURE, "a.txt": LABELS, "b.jpg": PICTURE, "b.txt": labels}
    assert cause in pack_files(files, "--yolo", run=refusal)
    (fault,) = pack_files({}, "--yolo", "--skip-bad")["left_out"]
    assert cause in fault and list(unpacked(out)) == ["a"]


def test_a_folder_with_no_labels_is_refused(pack_files):
    assert "finds no label file" in pack_files({"images/a.jpg": PICTURE}, "--yolo", run=refusal)


def test_splits_are_not_mixed(pack_files):
    files = {"images/train/a.jpg": PICTURE, "images/val/b.jpg": PICTURE, "labels/val/b.txt": LABELS}
    assert "splits images/train, images/val" in pack_files(files, "--yolo", run=refusal)


def test_keypoints_with_no_visibility_get_one_and_so_are_no_polygon(pack_files, out):
    files = {"images/a.jpg": PICTURE, "labels/a.txt": "0 0.5 0.5 0.4 0.4 0.45 0.5 0.6 0.6"}
    pack_files(files | {"data.yaml": "kpt_shape: [2, 2]\nnames:\n  0: hand"}, "--yolo")
    assert unpacked(out)["images/a"]["boxes.txt"] == b"0 0.5 0.5 0.4 0.4 0.45 0.5 2 0.6 0.6 2\n"


def test_labels_outside_a_folder_that_is_packed_without_the_flag_are_pointed_out(tmp_path):
    for name, data in ("images/train/a.jpg", PICTURE), ("labels/train/a.txt", b""):
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).write_bytes(data)
    done = shardpipe("pack", tmp_path / "images/train", "-o", tmp_path / "out")
    assert "labels/train were not packed" in " ".join((done.stdout + done.stderr).split())
