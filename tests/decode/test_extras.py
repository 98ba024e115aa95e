"""`Boxes(extras=, mirror=)` on documents of a user's own, and `to_original`."""

import io
import json

import numpy as np
import pytest
import torch
from support import picture
from support.batches import WAYS, from_stream, tar_of
from support.instances import EXTRAS, MIRROR, label_map, pack_coco, pack_yolo
from support.scenes import extent

import shardpipe as sp
from shardpipe.codecs.base import Context
from shardpipe.geometry import Box, Geometry

JPEG = picture(40, 20)
SQUARE, POINTS = [4, 2, 12, 2, 12, 8, 4, 8], [8, 3, 2, 5, 5, 1, 0, 0, 0]
PAIRS = np.reshape(SQUARE, (4, 2)).tolist()
OBJECT = {"bbox": [4, 2, 8, 6], "segmentation": [SQUARE], "keypoints": POINTS, "iscrowd": 1}


def npz():
    masks = np.zeros((1, 20, 40), np.bool_)
    masks[:, 2:8, 4:12] = True
    arrays = {"boxes": [OBJECT["bbox"]], "keypoints": np.reshape(POINTS, (1, 3, 3)), "iscrowd": [1]}
    np.savez(file := io.BytesIO(), masks=masks, corners=[SQUARE], **arrays)
    return file.getvalue()


def target_of(folder, extension, data, *, way=from_stream, stream=None, **arguments):
    boxes = sp.Boxes(extension, **{"format": "yolo" if extension == "txt" else "xywh"} | arguments)
    data = data if isinstance(data, bytes | str) else json.dumps(data)
    samples = [{"jpg": JPEG, extension: data}]
    return way(folder, samples, fields={"image": "jpg", "t": boxes}, **stream or {})["t"][0]


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize(
    ("extension", "data", "path"),
    [
        ("json", {"annotations": [OBJECT]}, "annotations.bbox"),
        ("json", {"objects": {key: [value] for key, value in OBJECT.items()}}, "objects.bbox"),
        ("json", [OBJECT], "bbox"),
        ("json", OBJECT, "bbox"),
        ("json", OBJECT | dict.fromkeys(["segmentation", "corners"], PAIRS), "bbox"),
        ("npz", npz(), None),
    ],
    ids=["list", "columns", "bare list", "one", "pairs", "arrays"],
)
def test_each_way_to_store_extras_gives_the_same(tmp_path, way, extension, data, path):
    target = target_of(tmp_path, extension, data, way=way, path=path, extras=EXTRAS[::-1])
    assert {name: (str(value.dtype)[6:], *value.shape) for name, value in target.items()} == {
        "boxes": ("float32", 1, 4),
        "labels": ("int64", 1),
        "masks": ("uint8", 1, 20, 40),
        "keypoints": ("float32", 1, 3, 3),
        "corners": ("float32", 1, 4, 2),
        "crowd": ("bool", 1),
        "area": ("float32", 1),
        "index": ("int64", 1),
    }
    assert extent(target["masks"][0]) == [4, 2, 12, 8] and target["masks"].sum() == target["area"]
    assert target["keypoints"].flatten().tolist() == POINTS and target["crowd"]
    assert target["corners"].flatten().tolist() == SQUARE


def test_the_index_counts_lines_that_drop_out(tmp_path):
    lines = "0 .05 .5 .1 .1\n\n1 .5 .5 .1 .1\n1 .5 .5 .1 .1\n2 .6 .5 .1 .1"
    target = target_of(tmp_path, "txt", lines, extras=["index"], stream={"buckets": ["20x20"]})
    assert (target["labels"].tolist(), target["index"].tolist()) == ([1, 2], [1, 3])


def test_a_keypoint_that_the_crop_cuts_off_is_unseen(tmp_path):
    document = {"boxes": [[0, 0, 40, 20]], "keypoints": [[9, 5, 2, 10, 5, 1, 30, 20, 2, 20, 5, 0]]}
    target = target_of(
        tmp_path, "json", document, extras="keypoints", stream={"buckets": ["10x10"]}
    )
    assert target["keypoints"].tolist() == [[[0, 0, 0], [0, 2.5, 1], [10, 10, 2], [0, 0, 0]]]


def test_remnants_in_a_tile_drop_out_with_their_extras():
    boxes = [[0, 0, 1, 1], [18.5, 0, 2, 9], [17, 0, 40, 9], [17, 0, 20, 9], [25, 0, 9, 9]]
    codec = sp.Boxes("json", format="xywh", extras=["index"]).codec("json", "t", {})
    objects = codec.decode_unplaced(json.dumps(boxes).encode(), Context(size=(20, 60)))
    left, right = (
        Geometry((20, 60), Box(0, x, 20, 20), (20, 40), Box(0, x, 20, 20)) for x in (0, 20)
    )
    assert codec.join_tiles([(objects, left), (objects, right)], None)["index"].tolist() == [
        0,
        3,
        2,
        3,
        4,
    ]


def test_a_flip_of_several_keypoints_needs_their_mirror(tmp_path):
    def flipped(points, **arguments):
        tar = tar_of(
            tmp_path, [{"jpg": JPEG, "json": json.dumps(OBJECT | {"keypoints": points})}] * 9
        )
        boxes = sp.Boxes("json", format="xywh", path="bbox", extras=["keypoints"], **arguments)
        stream = sp.TrainStream(tar, batch_size=9, flip=True, fields={"t": boxes}, on_error="skip")
        batch = next(iter(stream))
        return batch["t"][batch["flipped"].tolist().index(True)]["keypoints"][0].tolist()

    assert flipped(POINTS, mirror=np.array(MIRROR)) == [[32, 3, 2], [0, 0, 0], [35, 5, 1]]
    assert flipped(POINTS[:3]) == [[32, 3, 2]]
    with pytest.raises(sp.ShardpipeError, match=r"which of the 3 are partners.*mirror="):
        flipped(POINTS)


@pytest.mark.parametrize(
    ("change", "extra", "cause"),
    [
        ({"segmentation": []}, "masks", "box 2 has no polygon"),
        ({"segmentation": [[1, 2, 3]]}, "masks", "box 2: a segmentation is"),
        ({"segmentation": {"size": [9, 9], "counts": [81]}}, "masks", "its mask is 9x9"),
        ({"segmentation": [SQUARE[:6]]}, "corners", "box 2 has an outline that is not four"),
        ({"segmentation": {"size": [2, 4], "counts": [8]}}, "corners", "not four corners"),
        ({"keypoints": [1, 2, 2]}, "keypoints", r"box 2 has 1 keypoint\(s\), not 3"),
        ({"keypoints": [1, None, 2]}, "keypoints", "box 2: keypoints are an x"),
        ({"area": -1}, "area", "box 2: an area is"),
    ],
)
def test_a_bad_extra_is_an_error_in_its_sample(tmp_path, change, extra, cause):
    with pytest.raises(sp.ShardpipeError, match=f'{cause}.*on_error="skip"'):
        target_of(tmp_path, "json", [OBJECT, OBJECT | change], path="bbox", extras=[extra])


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"extras": ["mask"]}, "each of extras"),
        ({"mirror": [1, 0]}, "needs extras"),
        ({"extras": ["keypoints"], "mirror": [1, 2, 0]}, "own partner"),
        ({"extras": ["keypoints"], "mirror": [[1, 2]]}, "own partner"),
        ({"extras": ["keypoints"], "mirror": True}, "own partner"),
        ({"extras": ["keypoints"], "mirror": [1, 0], "keypoints": 3}, "lists 2"),
        ({"extras": ["keypoints"], "keypoints": 0}, "there are none"),
    ],
)
def test_bad_arguments_are_refused(arguments, cause):
    with pytest.raises(sp.ShardpipeError, match=cause):
        sp.Boxes("json", format="xywh", **arguments)


@pytest.mark.parametrize(
    ("crop", "flags"), [(sp.Letterbox(), ()), ("center", ()), ("center", ("--resize", "64x64"))]
)
def test_to_original_undoes_the_stream_and_pack(tmp_path, crop, flags):
    def rows(manifest, **arguments):
        boxes = sp.Boxes("boxes.txt", format="yolo", extras=["masks", "corners", "index"])
        batch = next(iter(sp.TrainStream(manifest, fields={"t": boxes}, **arguments)))
        return [(batch, row, batch["t"][row]) for row in range(len(batch["t"]))]

    manifest = pack_yolo(tmp_path, 6, *flags)
    for batch, row, target in rows(
        manifest, batch_size=6, buckets=["200x150"], crop=crop, flip=True
    ):
        truth = label_map(int(batch["__key__"][row]))
        coarse = torch.nn.functional.avg_pool2d(target["masks"][:, None].float(), 2)
        found, soft = (sp.to_original(p, batch, row) for p in (target, {"masks": coarse}))
        seen = sp.to_original({"masks": torch.ones(3, 4, dtype=torch.bool)}, batch, row)["masks"]
        assert seen.all() or crop == "center"
        for number, label in enumerate(found["labels"].tolist()):
            expected = (truth == label) & seen.numpy()
            for mask in found["masks"][number], soft["masks"][number, 0] > 0.5:
                assert (mask.numpy() != expected).sum() < 0.08 * expected.sum()
            corners = found["corners"][number].numpy()
            box = np.r_[corners.min(axis=0), corners.max(axis=0)]
            assert np.allclose(box, extent(truth == label), atol=1.6)
            assert np.allclose(found["boxes"][number], box, atol=0.01) or not seen.all()


def test_to_original_swaps_keypoints_back_and_refuses_what_it_cannot_map(tmp_path):
    boxes = sp.Boxes("boxes.json", format="xywh", extras=["keypoints"])
    arguments = {
        "batch_size": 6,
        "buckets": ["50x50"],
        "crop": sp.Letterbox(),
        "fields": {"t": boxes},
    }
    manifest = pack_coco(tmp_path, 6)
    plain, batch = (
        next(iter(sp.TrainStream(manifest, flip=f, **arguments))) for f in (False, True)
    )
    row = next(n for n in range(6) if batch["flipped"][n] and len(batch["t"][n]["boxes"]))
    batch["t"][row]["keypoints"][0, 0] = plain["t"][row]["keypoints"][0, 0] = 0
    found = sp.to_original(batch["t"][row], batch, row, mirror=MIRROR)
    torch.testing.assert_close(found, sp.to_original(plain["t"][row], plain, row))
    assert found["keypoints"][0, 0].tolist() == [0, 0, 0]
    for predictions, cause in [
        (batch["t"][row], r"to_original\(..., mirror="),
        (batch["t"], "of one row"),
        ({"boxes": torch.zeros(2, 6)}, r"must be \[N, 4\]"),
    ]:
        with pytest.raises(sp.ShardpipeError, match=cause):
            sp.to_original(predictions, batch, row)


def test_a_mix_never_takes_a_labelled_source_for_backgrounds(tmp_path):
    sources = {"coco": pack_coco(tmp_path / "coco", 4), "yolo": pack_yolo(tmp_path / "yolo", 4)}
    mix = sp.Mix({name: (manifest, 1) for name, manifest in sources.items()})
    coco, yolo = sp.Boxes("boxes.json", format="xywh"), sp.Boxes("boxes.txt", format="yolo")

    def first_batch(**fields):
        return next(iter(sp.TrainStream(mix, batch_size=8, buckets=["64x64"], fields=fields)))

    with pytest.raises(sp.ShardpipeError, match=r'its boxes in "boxes\.txt".*field of its own'):
        first_batch(coco=coco)
    batch = first_batch(coco=coco, yolo=yolo)
    for name in sources:
        rows = zip(batch["source"], batch[name], strict=True)
        assert {source for source, target in rows if len(target["boxes"])} == {name}
