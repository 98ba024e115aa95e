"""Thumbnails and figures show the crops, padding and boxes of a real stream."""

import base64
import io
import re
import warnings
from itertools import islice
from xml.etree.ElementTree import fromstring

import numpy as np
import pytest
from PIL import Image
from support import picture, write_tar
from support.commands import printed, result, write_folder
from support.scenes import HEIGHT, OBJECTS, WIDTH, coco, scene, visible, yolo

import shardpipe as sp

TARGETS = 'sp.Boxes("txt", format="yolo")'
CROPS = [
    '"center"',
    '"random"',
    "sp.CenterCrop(0.8)",
    "sp.RandomResizedCrop(scale=(0.1, 0.6))",
    "sp.Letterbox(fill=(9, 8, 7))",
    "sp.Letterbox(enlarge=False)",
]


def indexed(folder, members):
    return sp.build_manifest(write_tar(folder / "a.tar", members), folder / "a.json")


@pytest.fixture(scope="module")
def scenes(tmp_path_factory):
    """One in each EXIF orientation. The first sample is left out, which renumbers the others."""
    members = {"0.txt": b""}
    for turn in range(1, 9):
        members |= {f"{turn}.jpg": scene(orientation=turn), f"{turn}.txt": yolo().encode()}
    return indexed(tmp_path_factory.mktemp("scenes"), members)


def figures(manifest, *flags):
    """By key."""
    page = manifest.with_name("page.html")
    printed("inspect", manifest, "--batch-size", 1, *flags, "--html", page)
    found = re.findall("<figure>.*?</figure>", page.read_text().partition("<section")[0], re.S)
    trees = (fromstring(re.sub("(<img.*?)>", r"\1/>", text)) for text in found)
    return {tree.find(".//code").text: tree for tree in trees}


def marks(figure, name):
    return figure.findall(f".//*[@class='{name}']")


def corners(element):
    """[corner, axis], in shares of the thumbnail."""
    shares = dict(re.findall(r"(\w+):([\d.]+)%", element.get("style")))
    x, y, w, h = (float(shares[name]) / 100 for name in ("left", "top", "width", "height"))
    return np.array([[x, y], [x + w, y + h]])


def in_batch(figure, element, size):
    """Where a mark lies in the batch's row, which is the frame or else the whole thumbnail."""
    start, end = next(map(corners, marks(figure, "crop")), np.array([[0, 0], [1, 1]]))
    return (corners(element) - start) / (end - start) * size


def thumbnail(figure):
    data = base64.b64decode(figure.find(".//img").get("src").partition(",")[2])
    return Image.open(io.BytesIO(data))


def epoch(manifest, number=0, **arguments):
    """Batches of one, by key."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        stream = sp.TrainStream(manifest, batch_size=1, **arguments)
    steps = stream.steps_per_epoch
    return {b["__key__"][0]: b for b in islice(stream, number * steps, (number + 1) * steps)}


@pytest.mark.parametrize("crop", CROPS)
def test_the_picture_and_its_boxes_lie_where_the_stream_puts_them(scenes, crop):
    flags = "--buckets", "300x280", "--crop", crop, "--flip", "--seed", 5, "--epoch", 1
    drawn = figures(scenes, *flags, "--field", "image=jpg", "--field", f"t={TARGETS}")
    fields = {"image": "jpg", "t": eval(TARGETS)}
    arguments = {"buckets": ["300x280"], "crop": eval(crop), "flip": True, "seed": 5}
    batches = epoch(scenes, 1, fields=fields, **arguments)
    assert (
        drawn.keys() == batches.keys() and len({bool(b["flipped"]) for b in batches.values()}) == 2
    )
    for key, batch in batches.items():
        figure, affine, (target,) = drawn[key], batch["affine"][0].numpy(), batch["t"]
        whole = np.array([[0, 0, 1], [WIDTH, HEIGHT, 1]]) @ affine.T
        image = in_batch(figure, figure.find(".//img"), (300, 280))
        assert image == pytest.approx(np.sort(whole, axis=0), abs=1)

        kept, dropped = marks(figure, "box"), marks(figure, "box dropped")
        boxes = np.array([in_batch(figure, box, (300, 280)) for box in kept]).reshape(-1, 4)
        assert boxes == pytest.approx(target["boxes"].numpy(), abs=0.5)
        labels = [int(box[0].text) for box in kept + dropped]
        assert labels[: len(kept)] == target["labels"].tolist() and sorted(labels) == [0, 1, 2]

        # The thumbnail is upright, and mirrored with the row, so its objects are under the boxes.
        shown = thumbnail(figure)
        objects = visible(np.asarray(shown).transpose(2, 0, 1))
        for label, (x, y, w, h) in OBJECTS.items():
            true = np.sort(np.array([[x, y, 1], [x + w, y + h, 1]]) @ affine.T, axis=0)
            shares = (true - image[0]) / (image[1] - image[0])
            assert np.reshape(objects[label], (2, 2)) == pytest.approx(shares * shown.size, abs=3)
            if label in labels[len(kept) :]:
                box = dropped[labels.index(label) - len(kept)]
                assert corners(box) == pytest.approx(shares, abs=0.005)


@pytest.mark.parametrize("crop", CROPS)
def test_the_figures_are_those_of_the_batches(tmp_path, crop):
    sizes = [(900, 300), (400, 640), (200, 100), (350, 350), (300, 500)]
    manifest = indexed(tmp_path, {f"{n}.jpg": picture(*size) for n, size in enumerate(sizes)})
    words = "inspect", manifest, "--buckets", "320x320", "--batch-size", 1, "--crop", crop
    batches = epoch(manifest, buckets=["320x320"], crop=eval(crop))
    scales = np.array([batches[str(n)]["affine"][0].diagonal().numpy() for n in range(5)])
    cover = (scales * sizes).prod(axis=1) / 320**2
    name, losses = ("padding", 1 - cover) if "Letterbox" in crop else ("crop", 1 - 1 / cover)
    assert result(*words, "--key", 2)["samples"][0][name] == pytest.approx(losses[2], abs=0.005)
    (bucket,) = result(*words)["buckets"]
    if "RandomResized" in crop:
        assert "mean" not in printed(*words).partition("steps per epoch")[2]
    else:
        assert f"mean {name}" in printed(*words)
        assert bucket[f"mean_{name}"] == pytest.approx(losses.mean(), abs=0.005)
        assert bucket[f"worst_{name}"] == pytest.approx(losses.max(), abs=0.005)
        assert bucket["enlarged"] == (scales.min(axis=1) > 1).sum()


@pytest.mark.parametrize("views", [None, 3])
def test_the_frames_of_a_picture_field_hold_its_views(tmp_path, views):
    manifest = indexed(tmp_path, {"a.jpg": picture(300, 200)})
    field = f'sp.Picture("jpg", size=32, crop=sp.RandomResizedCrop(), views={views})'
    figure = figures(manifest, "--field", f"v={field}")["a"]
    given = epoch(manifest, fields={"v": eval(field)})["a"]["v"].reshape(-1, 3, 32, 32)
    shown = thumbnail(figure)
    for frame, view in zip(marks(figure, "view" if views else "crop"), given, strict=True):
        box = (corners(frame).clip(0, 1) * shown.size).ravel()
        framed = np.asarray(shown.resize((32, 32), box=tuple(box)), float)
        assert np.abs(framed - view.permute(1, 2, 0).numpy()).mean() < 4


@pytest.mark.parametrize("form", ["yolo", "coco"])
def test_packed_boxes_are_drawn_unasked_with_their_names(tmp_path, form):
    labels = {"labels/a.txt": yolo(), "data.yaml": "names: [red, green, blue]"}
    files = {"images/a.jpg": scene(), **(labels if form == "yolo" else {"a.json": coco("a.jpg")})}
    folder = write_folder(tmp_path / "in", files)
    source = [folder / "images", "--yolo"] if form == "yolo" else [folder / "a.json"]
    printed("pack", *source, "-o", tmp_path / "out")
    manifest = tmp_path / "out/manifest.json"
    for fields in [], ["--field", "image=jpg"]:
        (figure,) = figures(manifest, "--buckets", "64x64", *fields).values()
        titles = [box.get("title") for box in marks(figure, "box") + marks(figure, "box dropped")]
        assert titles == ["red", "green", "blue: drops out"] and not marks(figure, "caption")
    manifest.with_name("boxes-and-masks.json").write_text("[")
    (figure,) = figures(manifest, "--buckets", "64x64").values()
    assert [box.get("title") for box in marks(figure, "box")] == ["0", "1"]


def test_a_malformed_label_is_said_below_its_picture(tmp_path):
    labels = {
        "bad.boxes.txt": b"0 .5 .5 .1 .1\n0 <b> .5 .1 .1",
        "cut.boxes.json": b'{"format": "xywh", "bo',
        "foreign.boxes.json": b'{"boxes": [[1, 1, 9, 9]], "labels": [0]}',
        "sound.boxes.txt": yolo().encode(),
    }
    members = labels | {f"{name.partition('.')[0]}.jpg": scene() for name in labels}
    drawn = figures(indexed(tmp_path, sorted(members.items())), "--crop", "letterbox")
    assert all(figure.find(".//img") is not None for figure in drawn.values())
    faults = {key: fault.text for key in drawn for fault in marks(drawn[key], "malformed")}
    assert faults.keys() == {"bad", "cut"} and "line 2" in faults["bad"]
    assert {key for key in drawn if marks(drawn[key], "box")} == {"sound"}


def test_fields_of_every_kind_give_a_page_and_fitting_advice(tmp_path):
    members = {"a.jpg": scene(), "a.0.png": scene(format="PNG"), "a.json": b'{"text": "a cat"}'}
    manifest = indexed(tmp_path, members | {"a.txt": yolo().encode(), "b.jpg": scene()})
    fields = ["image=jpg", "more=*.png", 'json=Field("json", path="text", optional=True)']
    fields += [f"txt={TARGETS}", 'slip=Field("jsno", optional=True)']
    flags = ["--buckets", "128x64", *(word for field in fields for word in ("--field", field))]
    drawn = figures(manifest, *flags)
    assert [caption.text for caption in marks(drawn["a"], "caption")] == ["a cat"]
    assert "no boxes" in drawn["b"].itertext()
    slip, backgrounds = result("inspect", manifest, "--batch-size", 1, *flags)["advice"]
    assert 'no sample has "jsno"' in slip and '50% of the samples have no "txt"' in backgrounds


@pytest.mark.parametrize(
    ("crop", "words"),
    [
        ("sp.CenterCrop()", "lose over a quarter of their area"),
        ("sp.Letterbox()", "leave over a quarter of their bucket to padding"),
        ("sp.RandomResizedCrop()", None),
    ],
)
def test_the_warning_and_the_advice_follow_the_crop(manifest, crop, words):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        sp.TrainStream(manifest, batch_size=64, buckets=32, crop=eval(crop))
    lines = [str(warning.message) for warning in caught]
    for flags in ("--buckets", 32, "--batch-size", 64), ("--buckets", "16x16", "--batch-size", 1):
        lines += result("inspect", manifest, "--crop", crop, *flags)["advice"]
    said = [line for line in lines if "a quarter" in line]
    assert len(said) == (3 if words else 0) and all(words in line for line in said)
    assert not any("pack --resize" in line for line in lines)
