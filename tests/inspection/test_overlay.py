"""The report lays masks, corners and keypoints over the objects of its thumbnails."""

import base64
import io
import re

import numpy as np
import pytest
from PIL import Image
from support.commands import printed
from support.instances import pack_coco, pack_yolo

CORNERS = 't=Boxes("boxes.txt", format="yolo", extras=["corners"])'


@pytest.mark.parametrize(
    ("pack", "fields", "least", "most"),  # the share of the objects that is covered
    [
        (pack_coco, (), 0.9, 1),
        (lambda *arguments: pack_yolo(*arguments, pose=True), (), 0.005, 0.1),
        (pack_yolo, ("--field", "image=png", "--field", CORNERS), 0.02, 0.2),
    ],
    ids=["masks", "keypoints", "corners"],
)
def test_what_is_drawn_lies_on_the_objects(tmp_path, pack, fields, least, most):
    flags = "--batch-size", 1, "--buckets", "64x64", "--crop", "letterbox", "--flip", *fields
    printed("inspect", pack(tmp_path, 3), *flags, "--html", page := tmp_path / "page.html")
    pairs = re.findall(
        'jpeg;base64,([^"]*)[^<]*<img class="overlay"[^,]*,([^"]*)', page.read_text()
    )
    assert len(set(pairs)) == 2  # the third image is a background
    for pair in pairs:
        image, overlay = (np.array(Image.open(io.BytesIO(base64.b64decode(text)))) for text in pair)
        shown, drawn = image.max(axis=-1) > 30, overlay[..., 3] > 0
        assert shown[drawn].mean() > 0.8 and least < drawn[shown].mean() <= most
