"""Every crop and kind of field keeps the promises, in random combinations with the rest."""

import json
import random

import pytest
import torch
from support import sample, valid_keys, write_shards

import shardpipe as sp

SAMPLES = 37
CROPS = ["random", sp.RandomResizedCrop(), sp.CenterCrop(), sp.Letterbox()]
FIELDS = {
    "targets": sp.Boxes("yolo", format="yolo"),
    "mask": sp.Mask("jpg", fill=-1),
    "views": sp.Picture("jpg", size=12, crop=sp.RandomResizedCrop(), flip=True, views=2),
    "caption": sp.Field("json", path="caption"),
    "words": sp.Field("txt", decode=bytes.split),
    "tags": sp.Field("json", path="tags", optional=True),
    "others": sp.Field("*.jpg"),
}


def members(number, prefix):
    key, found = f"{prefix}{number:05}", sample(number, prefix)
    document = {"caption": key} | ({"tags": [number]} if number % 2 else {})
    found[f"{key}.json"] = json.dumps(document).encode()
    if number % 4:
        found[f"{key}.yolo"] = b"%d .3 .4 .5 .6" % number
    return found | {f"{key}.{n}.jpg": found[f"{key}.jpg"] for n in range(number % 3)}


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    folder = tmp_path_factory.mktemp("fields")
    return {
        name: sp.build_manifest(
            write_shards(folder, SAMPLES, 2, name, name, members), folder / f"{name}.json"
        )
        for name in "ab"
    }


def plain(value):
    if isinstance(value, torch.Tensor):
        return value.dtype, value.shape, value.numpy().tobytes()
    if isinstance(value, dict):
        return {name: plain(item) for name, item in value.items()}
    return list(map(plain, value)) if isinstance(value, list) else value


def rows(*batches):
    return [
        plain({name: column[row] for name, column in batch.items()})
        for batch in batches
        for row in range(len(batch["valid"]))
    ]


def arguments_for(seed):
    draw = random.Random(seed)
    return {
        "buckets": draw.choice([32, ["24x24"], [16, 32]]),
        "crop": CROPS[seed % len(CROPS)],
        "flip": draw.random() < 0.7,
        "fields": {"image": "jpg"} | dict(draw.sample(sorted(FIELDS.items()), 4)),
    }


@pytest.mark.parametrize("seed", range(8))
def test_training_is_the_same_on_any_topology_and_after_a_resume(sources, seed):
    def loader(workers=0, **more):
        mix = sp.Mix({name: (source, 1) for name, source in sources.items()})
        source = mix if seed % 3 == 0 else sources["a"]
        return sp.Loader(sp.TrainStream(source, **arguments_for(seed), **more), num_workers=workers)

    with loader(batch_size=6, workers=seed % 2) as whole:
        first = list(whole.batches(2))
        state, rest = whole.state_dict(), list(whole)
    keys = valid_keys(first + rest)
    assert len(keys) == len(set(keys)) == SAMPLES * (2 if seed % 3 == 0 else 1)
    ranks = [loader(batch_size=2, rank=rank, world_size=3) for rank in range(3)]
    for rank in ranks:
        rank.load_state_dict(state)
    for batch, *parts in zip(rest, *ranks, strict=True):
        assert rows(batch) == rows(*parts)


@pytest.mark.parametrize("seed", range(8, 12))
def test_validation_gives_the_same_rows_on_any_world_size(sources, seed):
    def valid_rows(world_size):
        arguments = arguments_for(seed) | {"batch_size": 4, "world_size": world_size}
        streams = [sp.ValStream(sources["a"], rank=rank, **arguments) for rank in range(world_size)]
        found = rows(*(batch for stream in streams for batch in stream))
        return sorted((row for row in found if any(row["valid"][2])), key=lambda r: r["__key__"])

    assert len(alone := valid_rows(1)) >= SAMPLES and valid_rows(3) == alone


def test_the_crop_and_fields_that_leave_nothing_out_do_not_change_the_order(sources):
    def keys(**arguments):
        return valid_keys(
            sp.Loader(sp.TrainStream(sources["a"], batch_size=4, buckets=32, **arguments))
        )

    assert keys(crop=sp.Letterbox(), fields={"image": "jpg"} | FIELDS) == keys(
        fields={"image": "jpg"}
    )


def test_crops_and_fields_reach_a_worker_that_is_spawned(sources):
    arguments = {"buckets": 32, "crop": sp.Letterbox(), "fields": {"image": "jpg"} | FIELDS}
    stream = sp.ValStream(sources["a"], batch_size=8, **arguments)
    expected = rows(*stream)
    loader = torch.utils.data.DataLoader(
        stream, batch_size=None, num_workers=1, multiprocessing_context="spawn"
    )
    assert rows(*loader) == expected
