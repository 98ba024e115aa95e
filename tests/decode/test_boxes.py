"""Boxes as people store them, and the faults in them."""

import gzip
import io
import json

import numpy as np
import pytest
import torch
from support import picture
from support.batches import WAYS, from_stream

import shardpipe as sp

JPEG = picture(200, 100)
BOXES, LABELS = [[20, 10, 60, 50], [100, 0, 200, 100]], [3, 0]
YOLO = sp.Boxes("txt", format="yolo")


def npy(rows):
    np.save(file := io.BytesIO(), np.array(rows, np.float32))
    return file.getvalue()


def read(folder, field, data, **arguments):
    data = json.dumps(data) if isinstance(data, dict | list) else data
    samples = [{"jpg": JPEG, field.extensions: data}]
    (target,) = from_stream(folder, samples, fields={"image": "jpg", "t": field}, **arguments)["t"]
    assert (target["boxes"].dtype, target["labels"].dtype) == (torch.float32, torch.int64)
    assert target["boxes"].shape == (len(target["labels"]), 4)
    return target["boxes"].round(decimals=3).tolist(), target["labels"].tolist()


@pytest.mark.parametrize(
    ("field", "data"),
    [
        (YOLO, "3 0.2 0.3 0.2 0.4\n0 0.75 0.5 0.5 1\n"),
        (YOLO, "\ufeff3.0\t.2 .3 .2 .4 \r\n\r\n0 7.5e-1 0.5 0.5 1"),
        (sp.Boxes("txt.gz", format="yolo"), gzip.compress(b"3 .2 .3 .2 .4\n0 .75 .5 .5 1")),
        (sp.Boxes("json", format="xyxy"), {"boxes": BOXES, "labels": LABELS}),
        (sp.Boxes("json", format="xyxy", path="boxes"), {"boxes": BOXES, "labels": LABELS}),
        (
            sp.Boxes("json", format="xywh", path="bbox", labels="category_id"),
            [
                {"bbox": [20, 10, 40, 40], "category_id": 3},
                {"bbox": ["100", "0", "100", "100"], "category_id": "0"},
            ],
        ),
        (
            sp.Boxes("json", format="yolo", path="objects.bbox", labels="objects.category"),
            {"objects": {"bbox": [[0.2, 0.3, 0.2, 0.4], [0.75, 0.5, 0.5, 1]], "category": LABELS}},
        ),
    ],
    ids=["yolo", "yolo from Windows", "gzipped", "corners", "named", "COCO", "Hub"],
)
def test_each_way_to_store_boxes_gives_the_same(tmp_path, field, data):
    assert read(tmp_path, field, data) == (BOXES, LABELS)


@pytest.mark.parametrize(("extension", "data"), [("json", BOXES), ("npy", npy(BOXES))])
def test_boxes_with_no_labels_have_the_label_0(tmp_path, extension, data):
    assert read(tmp_path, sp.Boxes(extension, format="xyxy"), data) == (BOXES, [0, 0])


def test_boxes_are_clipped_and_drop_out_with_their_labels(tmp_path):
    # The crop keeps x from 50 to 150. The second box only touches it, and the fourth has no area.
    boxes = [[0, 0, 40, 40], [10, 0, 50, 40], [40, -5, 70, 20], [80, 9, 80, 30], [90, 90, 300, 99]]
    data = {"boxes": boxes, "labels": [1, 2, 3, 4, 5]}
    kept = read(tmp_path, sp.Boxes("json", format="xyxy"), data, buckets=["50x50"])
    assert kept == ([[0, 0, 10, 10], [20, 45, 50, 49.5]], [3, 5])


def test_a_box_does_not_reach_into_the_padding(tmp_path):
    arguments = {"buckets": ["100x100"], "crop": sp.Letterbox()}
    field = sp.Boxes("json", format="xyxy")
    assert read(tmp_path, field, [[0, -20, 200, 120]], **arguments) == ([[0, 25, 100, 75]], [0])


@pytest.mark.parametrize("make", WAYS)
def test_a_picture_with_no_labels_is_a_background(tmp_path, make):
    samples = [{"jpg": JPEG} | labels for labels in ({}, {"txt": ""}, {"txt": "1 .5 .5 1 1"})]
    batch = make(tmp_path, samples, buckets=32, fields={"image": "jpg", "t": YOLO})
    assert batch["valid"].tolist() == [True] * 3
    assert [tuple(target["boxes"].shape) for target in batch["t"]] == [(0, 4), (0, 4), (1, 4)]


@pytest.mark.parametrize(
    "data", ["", "null", "[]", '{"boxes": null}', '{"boxes": [], "labels": []}']
)
def test_an_empty_document_has_no_boxes(tmp_path, data):
    assert read(tmp_path, sp.Boxes("json", format="xyxy"), data) == ([], [])


@pytest.mark.parametrize(
    ("field", "data", "cause"),
    [
        (YOLO, "0 .5 .5 .1 .1\n\n0 .5 .5 .1\n", "line 3"),
        (YOLO, "0 100 50 20 20", "line 1"),
        (sp.Boxes("json", format="xyxy"), {"boxes": BOXES, "format": "xywh"}, 'says .*"xywh"'),
        (sp.Boxes("json", format="xyxy"), [[0, 0, 5, 5], [1, 2, 3]], "box 2 is not four numbers"),
        (sp.Boxes("json", format="xyxy"), "[[0, 0, 5, NaN]]", "box 1 is not four numbers"),
        (sp.Boxes("json", format="xyxy"), [[50, 50, 10, 10]], 'below 0, read as format="xyxy"'),
        (sp.Boxes("json", format="yolo"), [[50, 50, 10, 10]], "not in shares of the picture"),
        (sp.Boxes("json", format="xyxy"), {"bbox": BOXES}, r'no key "boxes" \(the keys are bbox'),
        (sp.Boxes("json", format="xyxy"), {"boxes": BOXES, "labels": [1]}, "2 box.* 1 label"),
        (sp.Boxes("json", format="xyxy"), {"boxes": BOXES, "labels": [1, "cat"]}, "label 2.*cat"),
    ],
)
def test_a_malformed_label_is_its_samples_fault(tmp_path, field, data, cause):
    with pytest.raises(sp.ShardpipeError, match=f"samples.tar.*{cause}.*on_error"):
        read(tmp_path, field, data)


def test_a_malformed_label_can_be_skipped(tmp_path):
    samples = [{"jpg": JPEG, "txt": text} for text in ("0 .5 .5 1 1", "cat", "1 .5 .5 1 1")]
    batch = from_stream(tmp_path, samples, fields={"image": "jpg", "t": YOLO}, on_error="skip")
    assert batch["valid"].tolist() == [True, False, True]


def test_a_label_member_that_no_sample_has_is_refused(tmp_path):
    with pytest.raises(sp.ShardpipeError, match='has "txt", wanted for "t"'):
        from_stream(tmp_path, [{"jpg": JPEG}], fields={"image": "jpg", "t": YOLO})


@pytest.mark.parametrize(
    ("path", "document"),
    [
        ("ann.boxes", {"ann": {"boxes": BOXES, "labels": LABELS}, "labels": [9, 9]}),
        ("bbox", {"bbox": BOXES, "labels": LABELS}),
        ("a.boxes", {"a.boxes": BOXES, "a.labels": LABELS}),
        ("all.bbox", {"all": [{"bbox": BOXES[n], "labels": LABELS[n]} for n in range(2)]}),
    ],
)
def test_labels_are_found_beside_the_boxes(tmp_path, path, document):
    assert read(tmp_path, sp.Boxes("json", format="xyxy", path=path), document) == (BOXES, LABELS)


def test_labels_by_another_name_do_not_all_become_0(tmp_path):
    document = {"objects": {"bbox": BOXES, "category": LABELS}}
    where = {"format": "xyxy", "path": "objects.bbox"}
    with pytest.raises(sp.ShardpipeError, match=r'labels="objects\.category"'):
        read(tmp_path, sp.Boxes("json", **where), document)
    assert read(tmp_path, sp.Boxes("json", labels=False, **where), document) == (BOXES, [0, 0])


def test_a_stated_format_counts_wherever_the_boxes_are(tmp_path):
    document = {"ann": {"boxes": BOXES, "format": "xywh"}}
    with pytest.raises(sp.ShardpipeError, match='it says "format": "xywh"'):
        read(tmp_path, sp.Boxes("json", format="xyxy", path="ann.boxes"), document)


def test_an_array_of_billions_of_empty_rows_is_refused_unread(tmp_path):
    np.save(file := io.BytesIO(), np.zeros((4_000_000_000, 0)))
    with pytest.raises(sp.ShardpipeError, match="holds no numbers"):
        read(tmp_path, sp.Boxes("npy", format="xyxy"), file.getvalue())


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"t": sp.Boxes("txt", format="xyxy")}, 'needs format="yolo"'),
        ({"t": sp.Boxes("txt", format="yolo", path="a")}, "reaches into JSON"),
        ({"image": sp.Picture("jpg", size=8), "t": YOLO}, "follows the main picture"),
    ],
)
def test_boxes_that_could_not_be_right_are_refused(tmp_path, fields, cause):
    with pytest.raises(sp.ShardpipeError, match=cause):
        from_stream(tmp_path, [{"jpg": JPEG, "txt": ""}], fields=fields)
