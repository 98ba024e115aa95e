"""A `Patch` is the stored values at `crop_start`, in every field that follows it."""

import io
import json
from itertools import islice

import numpy as np
import pytest
import torch
from support.rasters import block_of, manifest_of, noise, npy, png, rows_of, tiff

import shardpipe as sp

VOLUMES = {
    "image": sp.Array("npy", channels="first"),
    "labels": sp.Array("seg.npy", channels=None, resize="nearest", fill=-1),
    "points": "points.npy",
}


def load(data):
    return np.load(io.BytesIO(data))


def scans(folder, shapes, points):
    images = [noise((2, *shape), "float32", seed) for seed, shape in enumerate(shapes)]
    labels = [noise(shape, "int8", seed) for seed, shape in enumerate(shapes)]
    samples = [
        {"npy": npy(image), "seg.npy": npy(own), "points.npy": npy(np.array(where))}
        for image, own, where in zip(images, labels, points, strict=True)
    ]
    return manifest_of(folder, samples), images, labels


def test_patches_of_volumes_lie_inside_or_are_padded(tmp_path):
    shapes = [(9, 12, 14), (4, 20, 5), (6, 8, 8)]
    source, images, labels = scans(tmp_path, shapes, [[]] * 3)
    crop = sp.Patch((6, 8, 8), around="points")
    stream = sp.TrainStream(source, batch_size=3, crop=crop, flip=True, fields=VOLUMES)
    starts = {number: [] for number in range(3)}
    for row in rows_of(stream, 60):
        number = int(row["__key__"])
        assert row["original_size"].tolist() == list(shapes[number])
        np.testing.assert_array_equal(row["image"], block_of(images[number], row), strict=True)
        np.testing.assert_array_equal(row["labels"], block_of(labels[number][None], row, -1))
        starts[number].append(row["crop_start"].tolist())
    assert [np.min(own, axis=0).tolist() for own in starts.values()] == [[0, 0, 0]] * 3
    assert [np.max(own, axis=0).tolist() for own in starts.values()] == [
        [3, 4, 6],
        [0, 12, 0],
        [0, 0, 0],
    ]


def test_a_share_of_patches_is_centred_on_a_point(tmp_path):
    points = [[10, 20, 12], [0, 29, 1]]
    source, *_ = scans(tmp_path, [(20, 30, 30)] * 10, [points] * 10)
    crop = sp.Patch((4, 4, 4), around="points")
    rows = list(rows_of(sp.TrainStream(source, batch_size=10, crop=crop, fields=VOLUMES), 45))
    starts = [row["crop_start"].tolist() for row in rows]
    assert 50 < starts.count([8, 18, 10]) < 100 and 50 < starts.count([0, 26, 0]) < 100
    assert rows[0]["points"].tolist() == points


def test_images_masks_boxes_and_flow_follow_a_patch_of_two_axes(tmp_path):
    images = [noise((*size, 3), "uint8") for size in [(40, 50), (12, 30), (30, 10)]]
    samples = [
        {
            "png": png(image),
            "seg.png": png(image[..., 0]),
            "flow.npy": npy(image[..., :2].astype("float32")),
            "coarse.npy": npy(image[::2, ::2]),
            "json": json.dumps([[0, 0, image.shape[1], image.shape[0]]]).encode(),
        }
        for image in images
    ]
    fields = {
        "image": "png",
        "mask": sp.Mask("seg.png", fill=255),
        "flow": sp.Array("flow.npy", vectors=True),
        "coarse": sp.Array("coarse.npy", resize="nearest", fill=0),
        "boxes": sp.Boxes("json", format="xyxy"),
    }
    source = manifest_of(tmp_path, samples)
    options = {"crop": sp.Patch((16, 20)), "flip": True, "fields": fields}
    batches = list(islice(sp.TrainStream(source, batch_size=3, **options), 6))
    assert batches[0]["mask"].shape == (3, 1, 16, 20)
    for row in rows_of(batches):
        image = images[int(row["__key__"])].transpose(2, 0, 1)
        np.testing.assert_array_equal(row["image"], block_of(image, row))
        np.testing.assert_array_equal(row["mask"], block_of(image[:1], row, 255))
        signs = torch.tensor([-1.0 if row["flipped"] else 1, 1])[:, None, None]
        np.testing.assert_array_equal(row["flow"] * signs, block_of(image[:2], row))
        coarse = image[:, ::2, ::2].repeat(2, 1).repeat(2, 2)
        np.testing.assert_array_equal(row["coarse"], block_of(coarse, row))
        rows, columns = np.nonzero(row["mask"][0].numpy() != 255)
        box = [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]
        assert row["boxes"]["boxes"].tolist() == [box]


def test_other_formats_are_decoded_once_and_then_cut(tmp_path):
    volume, calls = noise((10, 12, 14)), []

    def decode(data):
        calls.append(1)
        return np.frombuffer(data, "uint16").reshape(volume.shape)

    stack = tiff(volume, imagej=True, metadata={"axes": "ZYX"})
    source = manifest_of(tmp_path, [{"raw": volume.tobytes(), "tif": stack}])
    fields = {"image": sp.Array("raw", decode=decode), "stack": sp.Array("tif")}
    (row,) = rows_of(sp.ValStream(source, batch_size=1, crop=sp.Patch((4, 4, 4)), fields=fields))
    assert len(calls) == 1
    for name in fields:
        np.testing.assert_array_equal(row[name], block_of(volume[None], row))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"buckets": ["8x8"]}, "Drop buckets="),
        ({"crop": sp.Patch((4, 4, 4), around="centres")}, "needs a plain field of that name"),
        ({"fields": {"image": "npy"}}, "no field is one.*Array"),
        ({"fields": VOLUMES | {"labels": sp.Mask("seg.npy")}}, "cannot follow a cut of three"),
        ({"fields": VOLUMES | {"labels": "seg.npy"}}, "would not follow its crop"),
        ({"fields": VOLUMES | {"crop_start": "points.npy"}}, 'gets a key "crop_start"'),
        ({"crop": sp.Patch((4, 4, 4), around="points", share=1)}, "lies outside the sides"),
        ({"crop": sp.Patch(4, around="points", share=1)}, r"and not \[N, 2\]"),
        (
            {
                "crop": sp.Patch((9, 9, 9)),
                "fields": {"image": sp.Array("seg.npy", resize="nearest")},
            },
            r"A sample of \(6, 20, 24\) is padded.*any value could be a class",
        ),
        (
            {
                "crop": sp.Patch((9, 9, 9)),
                "fields": {"image": sp.Array("seg.npy", resize="nearest", decode=load)},
            },
            "has to be padded, and any value could be a class",
        ),
    ],
)
def test_what_cannot_be_cut_is_refused(tmp_path, options, message):
    source, *_ = scans(tmp_path, [(6, 20, 24)], [[[7, 1, 1]]])
    options = {"crop": sp.Patch((4, 4, 4)), "fields": VOLUMES} | options
    with pytest.raises(sp.ShardpipeError, match=message):
        list(sp.ValStream(source, batch_size=1, **options))


@pytest.mark.parametrize("size", [0, (4,), (1, 2, 3, 4), "8x8", (4.5, 4), True])
def test_a_bad_size_is_refused(size):
    with pytest.raises(sp.ShardpipeError, match="size is"):
        sp.Patch(size)
