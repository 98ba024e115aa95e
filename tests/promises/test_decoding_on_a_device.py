"""`Decode(device=)` keeps the rows, order, crops and state of the CPU, and nearly its pixels."""

import json
import random

import pytest
import torch
from PIL import Image
from support import SIZES, picture, write_shards
from support.decoding import DEVICES, check_batch, count_decoded, needs_nvimgcodec, use_stand_in

import shardpipe as sp

pytestmark = [needs_nvimgcodec, pytest.mark.filterwarnings("ignore:.*(left out|mostly)")]

CROPS = ["center", "random", sp.RandomResizedCrop(), sp.CenterCrop(), sp.Letterbox(fill=(9, 99, 0))]
IMAGES = "image", "views", "small", "second"
FIELDS = {
    "image": "jpg",
    "views": sp.Picture("jpg", size="36x28", crop=sp.RandomResizedCrop(), flip=True, views=2),
    "small": sp.Picture("jpg", size=30, crop=sp.Letterbox()),
    "second": sp.Field("second.jpg", optional=True),
    "mask": sp.Mask("seg.png", fill=255),
    "boxes": sp.Boxes("json", format="xywh"),
    "cls": "cls",
}


def make(number, _):
    """All eight orientations, some images that go the usual way, and two bad samples."""
    (width, height), exif = SIZES[number % len(SIZES)], Image.Exif()
    exif[0x0112] = orientation = 1 + number % 8
    stored = (height, width) if orientation > 4 else (width, height)
    options = {"format": "PNG"} if number % 9 == 4 else {"progressive": number % 9 == 7}
    image = picture(*stored, number, exif=exif, **options)
    members = {
        "jpg": image[:-40] if number == 11 else image,
        "seg.png": picture(width, height, number, "PNG"),
        "json": json.dumps([[10, 10, 20, 20]]).encode(),
        "cls": b"seven" if number == 7 else b"%d" % number,
    }
    if number % 10:
        members["second.jpg"] = picture(width * 3 // 2, height * 3 // 2, -number % 99)
    return {f"{number:05}.{extension}": data for extension, data in members.items()}


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    folder = tmp_path_factory.mktemp("decoding")
    return sp.build_manifest(write_shards(folder, 32, 2, make=make), folder / "train.json")


def with_noise(batch):
    return batch | {"noise": torch.rand(2).to(batch["image"].device)}


def stream_for(source, seed, device, **more):
    arguments = {
        "batch_size": 4,
        "buckets": random.Random(seed).choice([["56x40"], ["40x40", "48x36", "36x48"]]),
        "crop": CROPS[seed % len(CROPS)],
        "flip": seed > 0,
        "fields": FIELDS,
        "batch_transform": with_noise,
        "on_error": "skip",
        "decode": sp.Decode(device=device),
    }
    if seed % 3 == 2:
        return sp.ValStream(source, resume=True, **arguments | more)
    return sp.TrainStream(source, **arguments | more)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("seed", range(5))
def test_batches_and_states_are_those_of_the_cpu(source, monkeypatch, device, seed):
    if device == "cpu" and seed in (1, 4):
        use_stand_in(monkeypatch)
    decoded, states, batches = count_decoded(monkeypatch), [], []

    def loader(device, workers=0):
        return sp.Loader(stream_for(source, seed, device), num_workers=workers)

    with loader(None) as plain, loader(device, seed % 2 * 2) as ours:
        for batch, expected in zip(ours, plain, strict=True):
            check_batch(batch, expected, device, IMAGES)
            assert batch["image"].is_contiguous(memory_format=torch.channels_last)
            assert ours.state_dict() == plain.state_dict()
            for name in "samples", "skipped", "bytes_read":
                assert ours.stats()[name] == plain.stats()[name]
            states.append(ours.state_dict())
            batches.append(expected)
        assert ours.stats()["skipped"] == 2
    assert sum(decoded) >= 48  # of 60 images; the others are not baseline JPEGs, or are bad

    for other in device, None:
        with loader(other) as resumed:
            resumed.load_state_dict(states[-4])
            for batch, expected in zip(resumed, batches[-3:], strict=True):
                check_batch(batch, expected, other or "cpu", IMAGES)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("seed", [0, 1, 7])
def test_pixels_agree_across_topologies_within_one_level(source, device, seed):
    def images(world_size):
        found = {}
        for rank in range(world_size):
            place = {"rank": rank, "world_size": world_size, "batch_size": 8 // world_size}
            for batch in sp.Loader(stream_for(source, seed, device, **place), num_workers=0):
                for row in batch["valid"].nonzero().flatten().tolist():
                    own = [batch[name][row] for name in IMAGES if batch[name][row] is not None]
                    found[batch["__key__"][row]] = torch.cat([i.flatten() for i in own]).int()
        return found

    one, four = images(1), images(4)
    assert one.keys() == four.keys() and len(one) == 30
    assert max((one[key] - four[key]).abs().max() for key in one) <= 1
