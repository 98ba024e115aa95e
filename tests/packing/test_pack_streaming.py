"""Packed shards are streamed with the `fields=` that `pack` prints, and their boxes still fit."""

import json
import shlex

import numpy as np
import pytest
from support import examples, picture
from support.commands import printed, unpacked, write_folder
from support.scenes import OBJECTS, classes, coco, encoded, scene, visible, yolo
from support.tables import cell, write_table

import shardpipe as sp

PAGE = "docs/guides/packing.md"
PICTURES = {f"images/{turn}.jpg": scene(orientation=turn) for turn in (1, 3, 6, 7)}
BACKGROUNDS = {"images/empty.jpg": scene({}), "images/none.png": scene({}, format="PNG")}


def fields_in(output):
    return eval(output.splitlines()[-1].removeprefix("Read it with fields="))


def yolo_source():
    labels = "\ufeff" + yolo().replace("\n", "\r\n")
    files = {f"labels/{turn}.txt": labels for turn in (1, 3, 6, 7)} | {"labels/empty.txt": ""}
    return files, ".", ["--yolo"]


def coco_source():
    document = json.loads(coco(*PICTURES, *BACKGROUNDS))
    del document["annotations"][len(PICTURES) * len(OBJECTS) :]
    crowd = {"image_id": 1, "category_id": 0, "bbox": [0, 0, 200, 100], "iscrowd": 1}
    document["annotations"].append(crowd)
    return {"instances.json": json.dumps(document)}, "instances.json", ["--boxes-on", "upright"]


@pytest.mark.parametrize("sizes", [[], ["160x80"], ["96x96"], ["200x80", "96x96"]], ids=str)
@pytest.mark.parametrize("make", [yolo_source, coco_source])
def test_boxes_lie_on_their_objects(pack_files, out, make, sizes):
    files, source, flags = make()
    first = ["--resize", sizes[0]] if sizes else []
    output = pack_files(PICTURES | BACKGROUNDS | files, *flags, *first, source=source, run=printed)
    for size in sizes[1:]:
        output = printed("pack", out / "manifest.json", "-o", out := out / size, "--resize", size)
    arguments = {"batch_size": 6, "fields": fields_in(output)}
    streams = (
        sp.ValStream(out / "manifest.json", **arguments),
        sp.TrainStream(out / "manifest.json", buckets=["128x112"], flip=True, **arguments),
    )
    for stream in streams:
        batch, counts = next(iter(stream)), []
        for image, row in zip(batch["image"], batch["boxes"], strict=True):
            expected = visible(image)
            assert row["labels"].tolist() == list(expected)
            assert np.allclose(row["boxes"], np.reshape([*expected.values()], (-1, 4)), atol=1.5)
            counts.append(len(expected))
        assert sorted(counts)[:2] == [0, 0] and sorted(counts)[2] >= 2


@pytest.mark.parametrize("form", ["yolo", "coco"])
def test_resized_shards_give_the_boxes_that_a_stream_makes_of_the_originals(pack_files, out, form):
    random, files, images, annotations = np.random.default_rng(0), {}, [], []
    for n in range(30):
        size = random.integers(20, 200, 2)
        shares = np.hstack([random.uniform(0, 0.9, (5, 2)), random.uniform(0.02, 0.4, (5, 2))])
        files[f"images/{n}.jpg"] = picture(*size.tolist(), n)
        files[f"labels/{n}.txt"] = "".join(
            f"{label} {x + w / 2} {y + h / 2} {w} {h}\n"
            for label, (x, y, w, h) in enumerate(shares)
        )
        images.append({"id": n, "file_name": f"{n}.jpg"})
        annotations += [
            {"image_id": n, "category_id": label, "bbox": box}
            for label, box in enumerate((shares * np.tile(size, 2)).tolist())
        ]
    files["c.json"] = json.dumps({"images": images, "annotations": annotations})
    source, flags = (".", ["--yolo"]) if form == "yolo" else ("c.json", [])
    fields = fields_in(pack_files(files, *flags, source=source, run=printed))
    printed("pack", out / "manifest.json", "-o", out / "small", "--resize", "56x40", "--no-shuffle")
    (before,), (after,) = (
        sp.ValStream(folder / "manifest.json", batch_size=30, buckets=["56x40"], fields=fields)
        for folder in (out, out / "small")
    )
    assert 30 < sum(len(row["labels"]) for row in before["boxes"]) < 150  # some are dropped
    for first, second in zip(before["boxes"], after["boxes"], strict=True):
        assert first["labels"].equal(second["labels"])
        assert np.allclose(first["boxes"], second["boxes"], atol=1e-3)


def test_the_fields_leave_out_no_sample_that_lacks_a_caption(pack_files, out):
    output = pack_files({"cat/a.jpg": None, "cat/a.txt": "x", "dog/b.png": None}, run=printed)
    fields = fields_in(output)
    (batch,) = sp.ValStream(out / "manifest.json", batch_size=2, buckets=["32x32"], fields=fields)
    assert (batch["caption"], batch["label"].tolist()) == (["x", None], [0, 1])


def test_the_page_runs(tmp_path, monkeypatch):
    photo, mask = scene(), encoded(classes())
    files = {"coco/annotations/instances_train2017.json": coco("0.jpg", "1.jpg")}
    rows = []
    for n in range(2):
        folders = "yolo/images/train", "coco/train2017", "scenes/images", "fill50k/images"
        files |= {f"{folder}/{n}.jpg": photo for folder in folders}
        files |= {f"{folder}/{n}.png": mask for folder in ("scenes/masks", "scenes/depth")}
        files |= {f"yolo/labels/train/{n}.txt": yolo(), f"fill50k/hints/{n}.png": mask}
        rows.append({"image": f"images/{n}.jpg", "conditioning_image": f"hints/{n}.png"})
    files["fill50k/train.jsonl"] = "\n".join(map(json.dumps, rows))
    monkeypatch.chdir(write_folder(tmp_path, files))
    for split in "train", "test":
        pets = {"image": [cell(photo)] * 2, "text": ["a cat", "a dog"], "label": [0, 1]}
        write_table(f"pets/data/{split}-00000-of-00001.parquet", pets)
    fields = {}
    plain, *labelled = "".join(examples(PAGE, "sh")).splitlines()
    write_folder("photos", {f"{n}.jpg": None for n in range(10)})
    printed(*shlex.split(plain)[1:])
    assert [len(sp.Dataset(f"shards/{name}.json")) for name in ("manifest", "val")] == [9, 1]
    for line in labelled:
        _, *words = shlex.split(line)
        fields[words[3]] = fields_in(printed(*words))
        (batch,) = sp.ValStream(f"{words[3]}/manifest.json", batch_size=2, fields=fields[words[3]])
        assert batch["valid"].all()
    assert fields["scene-shards"].keys() == {"image", "mask", "depth"}
    assert fields["pet-images"] == {"image": "jpg", "label": "cls"}
    assert "conditioning_image" in fields["control"]
    (code,), (shown,) = examples(PAGE), examples("docs/reference/pack.md", "json")
    exec(code, names := {})
    assert (names["yolo"], names["coco"]) == (fields["yolo-train"], fields["coco-train"])
    assert len(next(iter(names["stream"]))["boxes"]) == 2
    always = json.loads(shown).keys() - {"area", "segmentation"}  # which these annotations lack
    assert always == json.loads(unpacked("coco-train")["0"]["boxes.json"]).keys()
