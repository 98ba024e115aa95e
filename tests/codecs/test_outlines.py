"""Polygons and run-length masks are drawn as pycocotools draws them, to the pixel."""

import numpy as np
import pytest

import shardpipe as sp
from shardpipe.codecs.mask import MaskOf
from shardpipe.codecs.outlines import (
    Runs,
    draw_outlines,
    find_extent,
    measure_area,
    read_outline,
    to_mask,
    write_outline,
)
from shardpipe.geometry import Geometry

coco = pytest.importorskip("pycocotools.mask")
pytestmark = pytest.mark.filterwarnings("ignore:__array__")  # from pycocotools

SIZE = 37, 53


def draw(outlines, geometry):
    out = np.zeros((len(outlines), *geometry.target), np.uint8)
    draw_outlines(outlines, geometry, out)
    return out


def test_polygons_that_cross_themselves_each_other_and_the_edge():
    random = np.random.default_rng(0)
    objects = [
        [
            random.uniform(-15, 65, 2 * random.integers(3, 12)).round(number % 3).tolist()
            for _ in range(random.integers(1, 4))
        ]
        for number in range(600)
    ]
    objects += [[[60, 1, 70, 1, 70, 9]], [[1, -9, 9, -9, 9, -1]], [[5, 5, 5, 5, 5, 5]]]
    drawn = draw(list(map(read_outline, objects)), Geometry.whole(SIZE, SIZE))
    for polygons, mask in zip(objects, drawn, strict=True):
        assert (mask == coco.decode(coco.merge(coco.frPyObjects(polygons, *SIZE)))).all(), polygons


@pytest.mark.parametrize("share", [0, 0.001, 0.5, 0.999, 1])
def test_runs_are_read_written_and_measured(share):
    random = np.random.default_rng(1)
    for _ in range(20):
        mask = (random.random(random.integers(1, 90, 2)) < share).astype(np.uint8)
        theirs = coco.encode(np.asfortranarray(mask))
        runs = read_outline(theirs)
        assert np.array_equal(to_mask(runs), mask)
        assert write_outline(Runs.of_mask(mask))["counts"].encode() == theirs["counts"]
        assert measure_area(runs, mask.shape) == pytest.approx(coco.area(theirs))
        x, y, width, height = coco.toBbox(theirs)
        assert find_extent(runs) == ([x, y, x + width, y + height] if mask.any() else None)


@pytest.mark.parametrize("crop", [sp.RandomResizedCrop(), sp.Letterbox(), sp.CenterCrop()])
def test_runs_of_any_size_are_moved_as_a_mask_is(crop):
    random = np.random.default_rng(2)
    for seed in range(20):
        geometry = crop(SIZE, tuple(random.integers(10, 90, 2).tolist()), seed, seed % 2 == 1)
        sizes = [np.multiply(SIZE, scale) for scale in random.integers(1, 3, 6)]
        masks = [random.random(size) < random.choice([0, 0.02, 0.5, 1]) for size in sizes]
        expected = [MaskOf(None).join_tiles([(m[..., None], geometry)], None)[0] for m in masks]
        assert np.array_equal(draw(list(map(Runs.of_mask, masks)), geometry), expected)


@pytest.mark.parametrize(
    "value",
    [
        "polygon",
        [[1, 2, 3]],
        [[1, 2, 3, None, 5, 6]],
        [[1, 2, 3, 1e300, 5, 6]],
        {"counts": [1, 2]},
        {"counts": [3, 2], "size": [2, 2]},
        {"counts": [5, -1], "size": [2, 2]},
        {"counts": "", "size": [2, 2]},
        {"counts": "4P", "size": [2, 2]},
        {"counts": "é", "size": [2, 2]},
    ],
)
def test_a_malformed_outline_is_refused(value):
    with pytest.raises(ValueError, match="a segmentation is"):
        read_outline(value)
