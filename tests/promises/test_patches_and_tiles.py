"""Patches and tiles keep the promises, and hold the stored values however little is read."""

import random
from itertools import islice, product

import numpy as np
import pytest
from support.contents import contents
from support.rasters import block_of, manifest_of, noise, npy, rows_of

import shardpipe as sp
from shardpipe.codecs.raster import ranged
from shardpipe.storage.stretches import LARGE_BYTES, Pace


def draw_data(folder, draw, large):
    """A source, its field, and its arrays with the channels first."""
    axes, channels = draw.choice([2, 3]), draw.choice(["first", "last", None])
    dtype, count = draw.choice(["uint8", ">i2", "float32", "float64"]), draw.randint(1, 3)
    arrays, samples = [], []
    for seed in range(1 if large else 5):
        shape = [count if channels else 1, *(draw.randint(4, 14) for _ in range(axes))]
        while large and np.prod(shape) * np.dtype(dtype).itemsize <= LARGE_BYTES:
            shape[draw.randint(1, axes)] += draw.randint(1, 9)
        arrays.append(array := np.resize(noise(100_003, dtype, seed), shape).astype(dtype))
        stored = {"first": array, "last": np.moveaxis(array, 0, -1), None: array[0]}[channels]
        points = [[draw.randrange(side) for side in shape[1:]] for _ in range(seed % 3)]
        stored = np.asarray(stored, order=draw.choice("CF"))
        samples.append({"npy": npy(stored), "points.npy": npy(np.array(points))})
    return manifest_of(folder, samples), sp.Array("npy", channels=channels, fill=7), arrays


def on_ranks(kind, source, ranks, size, **options):
    return [
        kind(source, batch_size=size, rank=r, world_size=ranks, **options) for r in range(ranks)
    ]


@pytest.mark.parametrize("seed", range(4))
def test_patches_are_the_same_on_any_topology_and_over_a_resume(tmp_path, seed):
    draw = random.Random(seed)
    source, field, arrays = draw_data(tmp_path, draw, large=False)
    crop = sp.Patch([draw.randint(2, 8) for _ in arrays[0].shape[1:]], around="points")
    fields = {"image": field, "points": sp.Field("points.npy", collate="list")}
    options = {"crop": crop, "flip": True, "fields": fields}
    with sp.Loader(sp.TrainStream(source, batch_size=4, **options), num_workers=0) as loader:
        batches = list(loader.batches(3))
        state = loader.state_dict()
        batches += loader.batches(3)
    for row in rows_of(batches):
        np.testing.assert_array_equal(row["image"], block_of(arrays[int(row["__key__"])], row, 7))
    halves = []
    for stream in on_ranks(sp.TrainStream, source, 2, 2, **options):
        stream.load_state_dict(state)
        halves.append(contents(islice(stream, 3)))
    assert [one + other for one, other in zip(*halves, strict=True)] == contents(batches[3:])


@pytest.mark.parametrize("seed", range(4))
def test_validation_has_each_tile_once_with_its_place(tmp_path, seed):
    draw = random.Random(seed)
    source, field, arrays = draw_data(tmp_path, draw, large=False)
    size = [draw.randint(5, 8) for _ in arrays[0].shape[1:]]
    step = [draw.randint(4, side) for side in size]
    length = {"first": (None, *size), "last": (*size, None), None: size}[field.channels]
    tiles, found = sp.Dataset(source).windows(length=length, step=step), []
    for stream in on_ranks(sp.ValStream, tiles, seed + 1, 3, fields={"image": field}):
        for row in rows_of(stream):
            number = int(row["__key__"].partition("@")[0])
            np.testing.assert_array_equal(row["image"], block_of(arrays[number], row, 7))
            found.append((number, *row["crop_start"].tolist()))

    def starts(whole, side, step):
        return sorted({min(at, max(whole - side, 0)) for at in range(0, whole, step)})

    places = (product([n], *map(starts, a.shape[1:], size, step)) for n, a in enumerate(arrays))
    assert sorted(found) == [place for own in places for place in own]


@pytest.mark.parametrize("seed", range(10))
def test_a_large_array_is_read_by_range_in_any_layout(tmp_path, monkeypatch, seed):
    draw = random.Random(seed)
    # So that arrays of a few megabytes are split into spans in every way that larger ones are.
    monkeypatch.setattr(ranged, "MAX_GAP", draw.choice([0, 300, 24 << 10]))
    monkeypatch.setattr(ranged, "ON_DISK", Pace(0, draw.choice([2000, 1 << 19])))
    source, field, (array,) = draw_data(tmp_path, draw, large=True)
    crop = sp.Patch([draw.choice([1, side // 5, side // 3]) for side in array.shape[1:]])
    options = {"batch_size": 1, "flip": True, "fields": {"image": field}}
    with sp.Loader(sp.TrainStream(source, crop=crop, **options), num_workers=0) as loader:
        for row in rows_of(loader.batches(3)):
            np.testing.assert_array_equal(row["image"], block_of(array, row))
        assert loader.stats()["bytes_read"] < 3 * array.nbytes / 2

    if array.ndim == 3:  # a crop that resizes reads its box, and gives what a whole member does
        options |= {"buckets": ["24x24"], "crop": sp.RandomResizedCrop()}
        whole = sp.Array("npy", channels="first", decode=lambda data: array)
        options["fields"] |= {"whole": whole}
        for row in rows_of(sp.TrainStream(source, **options), 2):
            np.testing.assert_array_equal(row["image"], row["whole"])
