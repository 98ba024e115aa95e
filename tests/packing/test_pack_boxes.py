"""`--resize` moves boxes with their picture, or refuses the member by name."""

import gzip
import io
import json

import msgpack
import numpy as np
import pytest
from support import write_tar
from support.commands import refusal, result, unpacked
from support.scenes import OBJECTS, coco, scene, yolo

import shardpipe as sp

PICTURE = scene()
SQUARE = "--resize", "60x60"  # half the size, and a quarter of the width is lost at either side


def npz(**arrays):
    np.savez(file := io.BytesIO(), **arrays)
    return file.getvalue()


@pytest.fixture
def repack(tmp_path, out):
    """Packs the manifest of a picture with one more member."""

    def repack(extension, data, *flags, run=result):
        data = data.encode() if isinstance(data, str) else data
        tar = write_tar(tmp_path / "a.tar", {"a.jpg": PICTURE, f"a.{extension}": data})
        return run("pack", sp.build_manifest(tar, tmp_path / "a.json"), "-o", out, *flags)

    return repack


@pytest.mark.parametrize(
    ("line", "moved"),
    [
        ("0 0.5 0.5 0.2 0.2 0.9", "0 0.5 0.5 0.4 0.2 0.9\n"),
        ("1 0.75 0.5 0.1 0.2", "1 0.95 0.5 0.1 0.2\n"),
        ("2 0.1 0.5 0.1 0.2", ""),
        ("3 0.5 0.2 1 0.2 0.5 0.6", "3 0.5 0.2 1 0.2 1 0.2 1 0.4 0.5 0.6\n"),
        ("4 0.6 0.5 0.4 0.2 0.45 0.5 2 0.78 0.5 2", "4 0.65 0.5 0.7 0.2 0.4 0.5 2 0 0 0\n"),
        ("5 .3 .1 .5 .5 .3 .9 .1 .5", "5 0.1 0.1 0.5 0.5 0.1 0.9 -0.3 0.5\n"),
    ],
    ids=["inside", "clipped", "dropped", "polygon", "keypoints", "turned box"],
)
def test_yolo_lines_follow_the_crop(repack, out, line, moved):
    repack("boxes.txt", line, *SQUARE)
    assert unpacked(out)["a"]["boxes.txt"].decode() == moved


def test_yolo_lines_under_another_name_need_the_flag(repack, out):
    zipped = gzip.compress(b"0 0.5 0.5 0.2 0.2")
    assert "pass --yolo" in repack("txt.gz", zipped, *SQUARE, run=refusal)
    report = repack("txt.gz", zipped, *SQUARE, "--yolo")
    assert gzip.decompress(unpacked(out)["a"]["txt.gz"]) == b"0 0.5 0.5 0.4 0.2\n"
    assert 'sp.Boxes("txt.gz", format="yolo")' in report["read_with"]


def test_coco_boxes_and_crowds_follow_the_crop_and_losses_are_counted(pack_files, out):
    annotations = [
        {"image_id": 1, "category_id": label, "bbox": box, "iscrowd": crowd}
        for label, box in OBJECTS.items()
        for crowd in (0, 1)
    ]
    files = {"c.json": coco("a.jpg", annotations=annotations), "a.jpg": PICTURE}
    _, dropped, clipped = pack_files(files, *SQUARE, source="c.json")["advice"]
    document = json.loads(unpacked(out)["a"]["boxes.json"])
    for group in document, document["crowd"]:
        assert (group["boxes"], group["labels"]) == ([[6, 6, 24, 18], [45, 30, 15, 24]], [0, 1])
    assert (
        "outside the crop of --resize: 2" in dropped and "past the crop of --resize: 2" in clipped
    )


@pytest.mark.parametrize(
    ("extension", "data"),
    [
        ("txt", "dog 10 12 40 44"),
        ("boxes.txt", "0 120 60 40 40"),
        ("json", '{"objects": [{"bbox": [1, 2, 3, 4]}]}'),
        ("json", '{"x_min": "3"}'),
        ("json", '[{"x": 1, "y": 2, "width": 3, "height": 4}]'),
        ("boxes.json", "[[1, 2, 3, 4]]"),
        ("boxes.json", '{"boxes": [[1, 2, 3, 4]], "labels": [0]}'),
        ("boxes.json", '{"format": "xywh", "boxes": [[1, 2, 3, 4]], "labels": [0], "areas": [9]}'),
        ("xml", "<object><bndbox></bndbox></object>"),
        ("mp", msgpack.packb({"keypoints": [1, 2]})),
        ("npz", npz(boxes=np.ones((2, 4)))),
        ("bboxes.pkl", "never opened"),
    ],
    ids=lambda value: "" if isinstance(value, bytes) else None,
)
def test_other_boxes_are_refused_unless_they_are_to_be_copied(repack, out, extension, data):
    message = repack(extension, data, *SQUARE, "--skip-bad", run=refusal)
    assert f".{extension} has boxes" in message and not (out / "manifest.json").exists()
    assert f"--copy {extension} " in message
    assert not repack(extension, data, *SQUARE, "--copy", extension)["advice"]
    assert unpacked(out)["a"][extension] == (data.encode() if isinstance(data, str) else data)


def test_an_archive_that_cannot_be_looked_into_is_copied(repack, out):
    repack("npz", data := npz(notes=np.array([{}])), *SQUARE)
    assert unpacked(out)["a"]["npz"] == data


def test_a_rare_caption_of_numbers_stops_nothing(pack_files, out):
    small = {f"{n}.jpg": None for n in range(101)} | {"7.txt": "4 8 15 16 23 42"}
    pack_files(small, "--resize", "16x16")
    assert unpacked(out)["7"]["txt"] == b"4 8 15 16 23 42"


def test_class_names_survive_a_second_packing(pack_files, out):
    pack_files({"a.jpg": PICTURE, "a.txt": yolo(), "classes.txt": "a\nb\nc"}, "--yolo")
    report = result("pack", out / "manifest.json", "-o", out / "small", *SQUARE)
    assert report["box_classes"] == {"0": "a", "1": "b", "2": "c"}
