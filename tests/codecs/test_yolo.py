"""The lines of a YOLO label file, as people and labelling tools write them."""

import numpy as np
import pytest

from shardpipe.codecs.boxes import BoxesIn


def read_yolo(text, keypoints=None):
    return BoxesIn(None, "yolo", None, None, keypoints).read(text.encode(), (1, 1))[:2]


@pytest.mark.parametrize(
    "text",
    [
        "3 0.5 0.4 0.2 0.4",
        "\ufeff3 0.5 0.4 0.2 0.4\r\n\r\n",
        " 3.0\t.5  4e-1 0.2 0.4 \n",
        "3, 0.5, 0.4, 0.2, 0.4",
        "3 0,5 0,4 0,2 0,4",
        "3 0.5 0.4 0.2 0.4 0.93",  # a confidence
        "3 0.5 0.4 0.2 0.4 0.93 7",  # and a track's number
        "3 0.5 0.4 0.2 0.4\n3 .5 .4 .2 .4",
        "3 0.5 0.4 0.2 0.4 .5 .5 2 .5 .5 2 .5 .5 2 1",
        "# keypoints: 2\n3 0.5 0.4 0.2 0.4 .5 .5 .9 .5 .5 .8",
        "3 0.4 0.2 0.6 0.3 0.5 0.6",  # a polygon
        "3 0.5 0.4 0.2 0.4 0.5 0.5 2 0 0 0",  # keypoints
        "3 0.5 0.4 0.2 0.4 0.5 0.5 1 0 0 0",
    ],
)
def test_every_spelling_gives_the_same_box(text):
    boxes, labels = read_yolo(text)
    assert np.allclose(boxes, [[0.4, 0.2, 0.6, 0.6]]) and labels.tolist() == [3]


def test_a_polygon_along_the_edge_is_not_taken_for_keypoints():
    boxes, _ = read_yolo("0 0.9 0.2 0.8 0.9 0.7 1 1 1 1 0")
    assert np.allclose(boxes, [[0.7, 0, 1, 1]])


@pytest.mark.parametrize("points", [".9 .9 1 .1 .1 1", ".5 .5 .9"])
def test_a_line_with_two_readings_needs_its_count_of_keypoints(points):
    line = f"0 .5 .5 .2 .2 {points}"
    with pytest.raises(ValueError, match=r"Boxes\(keypoints=\)"):
        read_yolo(line)
    assert np.allclose(read_yolo(line, len(points.split()) // 3)[0], [[0.4, 0.4, 0.6, 0.6]])


def test_blank_text_has_no_boxes():
    boxes, labels = read_yolo(" \n")
    assert (boxes.shape, labels.shape, labels.dtype) == ((0, 4), (0,), np.int64)


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("dog 0.5 0.5 0.1 0.1", 'not "dog"'),
        ("0 0.5 nan 0.1 0.1", 'not "nan"'),
        ("0 0.5 0.5 0.1", "not by 3"),
        ("0 320 240 50 50", "Divide pixels"),
        ("0.5 0.5 0.1 0.1 0", "starts with its class"),
        ("0 0.5 0.5 -0.1 0.1", "at least 0"),
    ],
)
def test_a_bad_line_is_named(line, cause):
    with pytest.raises(ValueError, match=f"^line 3: .*{cause}"):
        read_yolo(f"0 0.5 0.5 0.1 0.1\n\n{line}")
