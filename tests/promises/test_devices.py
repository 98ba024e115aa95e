"""A device changes where batches are, and nothing else. Tests use a real GPU too, if any."""

import random

import pytest
import torch
from support import sample, write_shards
from support.gpus import GPUS, use_gpu

import shardpipe as sp

CROPS = ["center", "random", sp.RandomResizedCrop(), sp.CenterCrop(), sp.Letterbox(fill=(9, 99, 0))]
VIEWS = sp.Picture("jpg", size="20x12", crop=sp.RandomResizedCrop(), flip=True, views=2)


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    def make(number, prefix):
        return sample(number) | ({"00007.cls": b"seven"} if number == 7 else {})

    folder = tmp_path_factory.mktemp("device")
    return sp.build_manifest(write_shards(folder, 30, 2, make=make), folder / "train.json")


def with_noise(batch):
    return batch | {"noise": torch.rand(2)}


def arguments_for(seed):
    draw = random.Random(seed)
    return {
        "batch_size": 4,
        "buckets": draw.choice([32, ["56x40"], [16, 32]]),
        "crop": CROPS[seed % len(CROPS)],
        "flip": seed > 0,
        "fields": {"image": "jpg", "cls": "cls", "txt": "txt", "views": VIEWS},
        "batch_transform": with_noise,
        "on_error": "skip",
    }


def check_against_cpu(plain, moved, resumed, is_on_gpu):
    """Batch by batch: the values, the state and the counts. Then a resume from the middle."""

    def check(batch, expected):
        assert list(batch) == list(expected)
        for name, column in expected.items():
            if not isinstance(column, torch.Tensor):
                assert batch[name] == column
                continue
            assert is_on_gpu(batch[name])
            assert (batch[name].dtype, batch[name].shape) == (column.dtype, column.shape)
            assert torch.equal(batch[name].cpu(), column)

    states, batches = [], []
    with plain, moved, resumed:
        for batch, expected in zip(moved, plain, strict=True):
            check(batch, expected)
            assert moved.state_dict() == plain.state_dict()
            for name in "samples", "skipped", "bytes_read":
                assert moved.stats()[name] == plain.stats()[name]
            states.append(moved.state_dict())
            batches.append(expected)
        assert moved.stats()["skipped"] == 1
        resumed.load_state_dict(states[2])
        for batch, expected in zip(resumed, batches[3:], strict=True):
            check(batch, expected)


def stream_for(source, seed, **more):
    if seed % 3 == 2:
        return sp.ValStream(source, resume=True, **arguments_for(seed), **more)
    return sp.TrainStream(source, **arguments_for(seed), **more)


@pytest.mark.parametrize("gpu", GPUS)
@pytest.mark.parametrize("seed", range(5))
def test_a_loader_with_a_device_hands_over_the_same(source, monkeypatch, gpu, seed):
    is_on_gpu = use_gpu(gpu, monkeypatch)
    check_against_cpu(
        sp.Loader(stream_for(source, seed), num_workers=0),
        sp.Loader(stream_for(source, seed), num_workers=seed % 2 * 2, device="cuda"),
        sp.Loader(stream_for(source, seed), num_workers=0, prefetch=1, device=0),
        is_on_gpu,
    )
