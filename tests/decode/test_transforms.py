"""What a transform does is kept or refused, never dropped."""

import random
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import webdataset as wds
from support import valid_keys, write_shards
from torch.utils.data import DataLoader

import shardpipe as sp

pytestmark = pytest.mark.filterwarnings("ignore:.*mostly fillers")


def first_batch(manifest, transform, **options):
    stream = sp.ValStream(manifest, batch_size=3, buckets=["16x8"], transform=transform, **options)
    return next(iter(stream))


def odd_only(sample):
    return sample | {"valid": torch.tensor(int(sample["__key__"]) % 2 == 1)}


@pytest.mark.parametrize("workers", [0, 1])
def test_valid_false_clears_the_flag_and_is_no_failure(manifest, workers, caplog):
    options = {"buckets": ["8x8"], "transform": odd_only, "on_error": sp.Skip(limit=0)}
    with sp.Loader(sp.TrainStream(manifest, batch_size=33, **options), num_workers=workers) as it:
        assert sorted(valid_keys(it)) == [f"{n:05}" for n in range(1, 101, 2)]
    assert [it.stats()[name] for name in ("samples", "rejected", "skipped")] == [50, 51, 0]
    assert len(caplog.messages) == 1 and '"valid" to False' in caplog.messages[0]


def test_valid_false_in_a_webdataset_pipeline(tmp_path):
    shards = sp.ShardList(write_shards(tmp_path, 6, 1), infinite=False)
    stage = sp.bucket_batches(["8x8"], 4, transform=odd_only)
    keys = valid_keys(wds.DataPipeline(shards, sp.read_shards(), stage))
    assert keys == ["00001", "00003", "00005"]


@pytest.mark.parametrize("value", [None, "no", 2, np.ones((2, 2), bool), [False]])
def test_valid_that_is_no_flag_is_refused(manifest, value):
    with pytest.raises(sp.ShardpipeError, match=r'"00000".*set "valid" to'):
        first_batch(manifest, lambda sample: sample | {"valid": value}, on_error="skip")


def test_a_transform_sees_the_documented_keys(manifest):
    batch = first_batch(manifest, lambda sample: {"keys": " ".join(sample)}, flip=True)
    own = "__key__ __url__ original_size target_size crop_top_left flipped affine"
    assert batch["keys"] == [f"{own} image cls txt"] * 3


def test_new_names_and_fractional_sizes_are_kept(manifest):
    def change(sample):
        sizes = {"original_size": sample["original_size"] / 32, "target_size": "none"}
        return sample | {"__key__": f"k{sample['cls']}", "__url__": "here"} | sizes

    batch = first_batch(manifest, change)
    assert (batch["__key__"], batch["__url__"]) == (["k0", "k1", "k2"], ["here"] * 3)
    assert batch["original_size"].tolist() == [[1.5, 1.5], [1.5, 2], [2, 1.5]]
    assert (batch["target_size"], batch["crop_top_left"].dtype) == (["none"] * 3, torch.int64)


@pytest.mark.parametrize(
    "change",
    [
        lambda image: image.transpose_(1, 2),
        lambda image: image.unsqueeze_(0),
        lambda image: image.set_(image.flip(0).clone()),
        lambda image: setattr(image, "data", image.float()),
        lambda image: image.floor_divide_(2),
    ],
)
def test_a_picture_changed_in_place_arrives_changed(manifest, change):
    expected = [image.clone() for image in first_batch(manifest, None)["image"]]
    list(map(change, expected))
    batch = first_batch(manifest, lambda sample: (change(sample["image"]), sample)[1])
    assert batch["image"].dtype == expected[0].dtype and batch["image"].equal(torch.stack(expected))


class Mark:
    value = 1

    def __call__(self, _):
        return self.value


@pytest.mark.parametrize("kind", [sp.TrainStream, sp.ValStream])
@pytest.mark.parametrize("workers", [None, 0, 2])
def test_assigning_the_same_transform_again_applies_from_the_next_batch(manifest, kind, workers):
    stream = kind(manifest, batch_size=8, decode=False, batch_transform=(mark := Mark()))
    batches = iter(stream if workers is None else sp.Loader(stream, num_workers=workers))
    assert next(batches) == 1
    mark.value, stream.batch_transform = 2, mark
    assert next(batches) == 2
    stream.batch_transform = lambda batch: batch["__key__"]
    plain = iter(kind(manifest, batch_size=8, decode=False))
    assert next(batches) == [next(plain) for _ in range(3)][-1]["__key__"]


def test_a_transform_that_cannot_reach_a_dataloaders_workers_is_refused(manifest):
    stream = sp.ValStream(manifest, batch_size=64, decode=False, batch_transform=Mark())
    loader = DataLoader(stream, batch_size=None, num_workers=1, persistent_workers=True)
    assert list(loader) == [1, 1]
    stream.batch_transform = len
    with pytest.raises(sp.ShardpipeError, match="cannot reach them"):
        list(loader)
    assert list(DataLoader(stream, batch_size=None, num_workers=1)) == [6, 6]
    with pytest.raises(sp.ShardpipeError, match="must be a function"):
        stream.transform = "flip"


def test_loaders_on_two_threads_draw_as_they_do_alone(manifest):
    def draw(sample):
        time.sleep(0.0002)  # so that the other thread gets a turn
        return {"draws": torch.tensor([random.random(), np.random.rand(), torch.rand(()).item()])}

    def draws(_):
        stream = sp.ValStream(manifest, batch_size=8, decode=False, transform=draw)
        return torch.cat([batch["draws"] for batch in stream]).tolist()

    before = random.getstate()
    with ThreadPoolExecutor(2) as threads:
        assert list(threads.map(draws, range(2))) == [draws(None)] * 2
    assert random.getstate() == before
