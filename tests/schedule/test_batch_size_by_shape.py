"""Arrays of different shapes get a batch size each, so image and video latents share a stream."""

import io
import json
import math
from itertools import islice

import numpy as np
import pytest
import webdataset as wds
from support import valid_keys, write_shards

import shardpipe as sp

SHAPES = [(2, 4, 4), (2, 3, 4, 4), (2, 4, 4), (2, 2, 4), (2, 5, 4, 4), (2, 1, 4), (2, 4, 3)]
pytestmark = pytest.mark.filterwarnings("ignore:.*mostly fillers")
BY_SHAPE = {"buckets": sp.Buckets.by("npy")}


def within(budget):
    return lambda shape: max(1, budget // math.prod(shape))


def latents(folder, count, shapes, prefix):
    def make(number, prefix):
        np.save(file := io.BytesIO(), np.zeros(shapes[number % len(shapes)], np.float16))
        return {f"{prefix}{number}.npy": file.getvalue()}

    return sp.build_manifest(
        write_shards(folder, count, 2, prefix, prefix, make), folder / "m.json"
    )


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    mixed = latents(tmp_path_factory.mktemp("mixed"), 140, SHAPES, "a")
    return mixed, latents(tmp_path_factory.mktemp("other"), 40, [(2, 8, 4), (2, 2, 2)], "b")


def stream(source, budget=192, **arguments):
    return sp.TrainStream(source, batch_size=within(budget), **BY_SHAPE, **arguments)


def check_full(batches, budget=192):
    assert all(len(b["npy"]) == within(budget)(b["npy"].shape[1:]) for b in batches)


@pytest.mark.parametrize("mixed", [False, True])
def test_an_epoch_has_each_sample_once_in_full_batches(sources, mixed):
    own = stream(sp.Mix({"a": (sources[0], 140), "b": (sources[1], 40)}) if mixed else sources[0])
    epoch = list(islice(own, own.steps_per_epoch))
    check_full(epoch)
    assert len(set(keys := valid_keys(epoch))) == len(keys) == 140 + 40 * mixed
    assert own.report().summary["steps_per_epoch"] == len(epoch)


def test_ranks_and_accumulation_divide_the_same_steps(sources):
    def twice(shape):
        return 2 * within(192)(shape)

    ranks = [islice(stream(sources[0], rank=rank, world_size=2), 9) for rank in range(2)]
    in_turn = [batch["__key__"] for step in zip(*ranks, strict=True) for batch in step]
    alone = islice(stream(sources[0], global_batch_size=twice), 18)
    assert in_turn == [batch["__key__"] for batch in alone]


def test_a_resume_with_other_sizes_loses_and_repeats_nothing(sources):
    first, second = stream(sources[0]), stream(sources[0], budget=64)
    before = list(islice(first, 11))
    second.load_state_dict(json.loads(json.dumps(first.state_dict())))
    with sp.Loader(second, num_workers=0) as loader:
        check_full(after := list(loader), budget=64)
    assert len(set(keys := valid_keys(before + after))) == len(keys) == 140


def test_each_entry_of_a_timeline_has_its_own_shapes(sources):
    timeline = sp.Timeline({0: sources[0], 4: sources[1], 9: sources[0]})
    check_full(whole := list(islice(stream(timeline), 14)))
    for stop in 3, 4, 6, 11:
        first, second = stream(timeline), stream(timeline)
        list(islice(first, stop))
        second.load_state_dict(first.state_dict())
        assert [b["__key__"] for b in islice(second, 3)] == [b["__key__"] for b in whole[stop:][:3]]


def test_validation_and_bucket_batches_take_the_function_too(sources):
    tars = wds.SimpleShardList([str(path) for path in sorted(sources[0].parent.glob("*.tar"))])
    stage = sp.bucket_batches(batch_size=within(96), shuffle=0, **BY_SHAPE)
    for batches in (
        list(sp.ValStream(sources[0], batch_size=within(96), **BY_SHAPE)),
        list(wds.DataPipeline(tars, sp.read_shards(), stage)),
    ):
        assert len(valid_keys(batches)) == 140
        for shape in SHAPES:
            sizes = [len(b["npy"]) for b in batches if b["npy"].shape[1:] == shape]
            assert max(sizes) == within(96)(shape)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"buckets": sp.Buckets.by("npy", [4])}, "only with Buckets.by"),
        (
            {"batch_size": lambda shape: 4 // math.prod(shape)},
            r"\(\(2, 1, 4\)\) must be at least 1",
        ),
        ({"batch_size": lambda shape: shape[3]}, r"IndexError.* for the shape \(2, 1, 4\)"),
        ({"batch_size": dict.fromkeys(SHAPES, 2)}, "pass that dict's `get`"),
        ({"global_batch_size": 24}, "same multiple.* as a function"),
    ],
)
def test_refusals(sources, arguments, words):
    with pytest.raises(sp.ShardpipeError, match=words):
        sp.TrainStream(
            sources[0], **BY_SHAPE | {"batch_size": within(192)} | arguments, rank=0, world_size=1
        )
