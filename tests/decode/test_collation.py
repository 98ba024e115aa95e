"""Collation changes no value, and a column has one type in all batches."""

import io
import math

import numpy as np
import pytest
import torch
from support import picture, write_tar
from torch.utils.data import DataLoader

import shardpipe as sp
from shardpipe.crops import center_crop
from shardpipe.decode.collate import collate
from shardpipe.decode.recipe import Recipe
from shardpipe.job import Row


def column(*values):
    rows = [Row(str(n), "", 0, None, {}) for n in range(len(values))]
    nothing = dict.fromkeys(["decode", "flip", "transform", "batch_transform", "skip"])
    samples, recipe = (
        [{"x": value} for value in values],
        Recipe(fields={}, crop=center_crop, **nothing),
    )
    return collate(rows, samples, [True] * len(values), {}, recipe)["x"]


def npy(*shape):
    np.save(file := io.BytesIO(), np.zeros(shape))
    return file.getvalue()


def types_of(source, name, kind=sp.ValStream, batch_size=2, **options):
    loader = sp.Loader(kind(source, batch_size=batch_size, **options), num_workers=0)
    return {type(batch[name]) for batch in loader.batches(8) if name in batch}


@pytest.mark.parametrize(
    ("values", "dtype"),
    [
        ([np.array([50257], "i8"), np.array([0.5], "f2")], torch.float64),
        ([np.array([3], "i8"), np.array([0.5], "f2")], torch.float16),
        ([np.array([2**24 + 1], "i4"), np.array([1], "f4")], torch.float64),
        ([np.array([65535], "u2"), np.array([-1], "i1")], torch.int64),
        ([np.array([2**63], "u8"), np.array([-1], "i8")], torch.float64),
        ([np.array([2**24 + 1], "i8"), np.array([1j], "c8")], torch.complex128),
        ([torch.tensor([257]), torch.tensor([1], dtype=torch.bfloat16)], torch.float64),
        ([np.array([2**53 + 1]), np.array([0.5])], None),
        ([2**63 + 1, 2**63], torch.uint64),
        ([2**100, 1], None),
        ([1, 0.5], torch.float64),
        ([2**53 + 1, 0.5], None),
        ([2**63 + 1, -1], None),
        ([np.uint64(2**63 + 1), np.int64(1)], None),
    ],
)
def test_values_of_mixed_types_stay_what_they_were(values, dtype):
    def plain(value):
        return value.tolist() if hasattr(value, "tolist") else value

    found = column(*values)
    assert getattr(found, "dtype", None) == dtype
    assert list(map(plain, found)) == list(map(plain, values))


def test_nan_is_a_value_and_a_mask_is_not_lost():
    assert column(torch.tensor(math.nan), torch.tensor(1)).dtype == torch.float32
    masked = np.ma.array([1, 2], mask=[True, False])
    assert column(masked, masked)[0].mask.tolist() == [True, False]


@pytest.mark.parametrize(
    ("extra", "options", "column", "expected"),
    [
        (lambda n: {"cls": b"1"} if n else {}, {}, "cls", list),
        (lambda n: {("cls", "txt")[n // 4]: b"1"}, {"fields": {"c": "cls;txt"}}, "c", list),
        (lambda n: {"npy": npy(1 + n // 5)}, {}, "npy", list),
        (lambda n: {"npy": npy(1 + n // 5)}, {"batch_size": 1}, "npy", torch.Tensor),
        (lambda n: {"npy": npy(1 + n % 2)}, {}, "npy", torch.Tensor),
        (lambda n: {"npy": npy(1 + n % 2)}, {"buckets": 8}, "npy", torch.Tensor),
        (lambda n: {"npy": npy(1 + n % 2)}, {"buckets": 8, "kind": sp.TrainStream}, "npy", list),
    ],
)
def test_a_column_has_one_type_in_all_batches(tmp_path, extra, options, column, expected):
    members = {}
    for n in range(8):
        own = {"jpg": picture(8, 8 + 8 * (n % 2))} | extra(n)
        members |= {f"{n}.{extension}": data for extension, data in own.items()}
    shard = write_tar(tmp_path / "a.tar", members)
    assert types_of(shard, column, **{"buckets": "stored"} | options) == {expected}


@pytest.mark.parametrize(("counts", "expected"), [([2] * 4, torch.Tensor), ([2, 2, 0, 3], list)])
def test_stacks_of_instance_masks_are_a_list_if_their_counts_differ(tmp_path, counts, expected):
    members = {}
    for n, count in enumerate(counts):
        members |= {f"{n}.jpg": picture(8 + n, 8 + n), f"{n}.npy": npy(8 + n, 8 + n, count)}
    shard, fields = write_tar(tmp_path / "a.tar", members), {"image": "jpg", "m": sp.Mask("npy")}
    assert types_of(shard, "m", buckets=["4x4"], fields=fields) == {expected}
    (batch,) = sp.ValStream(shard, batch_size=4, buckets=["4x4"], fields=fields)
    assert [mask.shape for mask in batch["m"]] == [(count, 4, 4) for count in counts]


def test_the_sources_of_a_mix_are_compared(tmp_path):
    a, b, c = (
        write_tar(tmp_path / f"{n}.tar", {"0.npy": npy(size), "0.txt": b"x"} | extra)
        for n, (size, extra) in enumerate([(1, {}), (2, {}), (1, {"0.cls": b"1"})])
    )
    assert types_of(sp.Mix({"a": (a, 1), "b": (a, 1)}), "npy", sp.TrainStream) == {torch.Tensor}
    assert types_of(sp.Mix({"a": (a, 1), "b": (b, 3)}), "npy", sp.TrainStream) == {list}
    assert types_of(sp.Mix({"a": (a, 1), "c": (c, 3)}), "cls", sp.TrainStream) == {list}


def test_a_transform_evens_out_a_column_or_is_refused(tmp_path):
    shard = write_tar(tmp_path / "a.tar", {f"{n}.npy": npy(n, 7) for n in (6, 9)})
    assert types_of(shard, "npy", transform=lambda s: {"npy": s["npy"][:4]}) == {torch.Tensor}
    with pytest.raises(sp.ShardpipeError, match='collate="list"'):
        types_of(shard, "npy", transform=dict)
    fields = {"x": sp.Field("npy", collate="list")}
    assert types_of(shard, "x", transform=dict, fields=fields) == {list}


def test_pictures_of_several_sizes_can_be_a_list_as_the_refusal_says(tmp_path):
    shard = write_tar(tmp_path / "a.tar", {"0.jpg": picture(8, 16), "1.jpg": picture(16, 8)})
    with pytest.raises(sp.ShardpipeError, match=r'"image": Field\(..., collate="list"\)'):
        types_of(shard, "image")
    assert types_of(shard, "image", fields={"image": sp.Field("jpg", collate="list")}) == {list}


@pytest.mark.parametrize("having", [0, 2])
@pytest.mark.parametrize("transform", [None, lambda sample: sample | {"x": None, "y": None}])
def test_a_padded_column_that_all_rows_lack_keeps_its_type_and_axes(tmp_path, having, transform):
    members = {
        f"{n}.json": b'{"y": %s}' % (b"[[0.5, 1]]" if n == having else b"[]") for n in range(3)
    }
    members = dict(sorted((members | {f"{having}.npy": npy(3, 16)}).items()))
    fields = {
        "x": sp.Field("npy", optional=True, collate="pad"),
        "y": sp.Field("json", path="y", collate="pad"),
    }
    shard = write_tar(tmp_path / "a.tar", members)
    stream = sp.ValStream(shard, batch_size=1, fields=fields, transform=transform)
    kinds = [(b["x"].dtype, b["x"].shape[2:], b["y"].dtype, b["y"].shape[2:]) for b in stream]
    assert kinds == [(torch.float64, (16,), torch.float64, (2,))] * 3


def test_an_empty_array_is_not_padded_to_terabytes(tmp_path):
    shard = write_tar(tmp_path / "a.tar", {"0.npy": npy(0, 2**31, 2**10)})
    with pytest.raises(sp.ShardpipeError, match="nearly all of them zeros"):
        fields = {"x": sp.Field("npy", collate="pad")}
        types_of(shard, "x", fields=fields, buckets=sp.Buckets.by("x", [64]))


def test_precomputed_latents_stack_with_those_of_npy_files(tmp_path):
    own = write_tar(tmp_path / "own.tar", {f"{n}.npy": npy(2, 4) for n in range(4)})
    texts = write_tar(tmp_path / "texts.tar", {f"{n}.txt": b"a" for n in range(4)})
    made = sp.precompute(
        sp.ValStream(texts, batch_size=4),
        lambda batch: {"latent": torch.ones(4, 2, 4, dtype=torch.float64)},
        tmp_path / "made",
    )
    mix, fields = sp.Mix({"made": (made, 1), "own": (own, 1)}), {"latent": "latent;npy"}
    stream = sp.TrainStream(mix, batch_size=8, buckets=sp.Buckets.by("latent"), fields=fields)
    batch = next(iter(stream))
    assert batch["latent"].sum((1, 2)).tolist() == [8 * (own == "made") for own in batch["source"]]


@pytest.mark.parametrize("collation", [None, "stack"])
@pytest.mark.parametrize(
    ("change", "is_shared"),
    [
        (lambda row: row + 1, True),
        (lambda row: row[:1], False),
        (lambda row: row.contiguous(memory_format=torch.channels_last), False),
        (lambda row: row.requires_grad_(), False),
        (lambda row: row.to_sparse(), False),
    ],
    ids=["plain", "small", "channels last", "with gradients", "sparse"],
)
def test_a_dataloaders_worker_stacks_large_plain_columns_into_shared_memory(
    tmp_path, collation, change, is_shared
):
    def describe(batch):
        x = batch["x"].detach()
        dense = x.to_dense()
        return not x.is_sparse and x.is_shared(), dense.stride(), dense.sum().item()

    stream = sp.ValStream(
        write_tar(tmp_path / "a.tar", {f"{n}.npy": npy(8, 3, 64, 64) for n in range(2)}),
        batch_size=2,
        fields={"x": sp.Field("npy", collate=collation)},
        transform=lambda sample: sample | {"x": change(sample["x"] + 1)},
        batch_transform=describe,
    )
    ((_, *in_trainer),) = stream
    loader = DataLoader(stream, None, num_workers=1, multiprocessing_context="fork")
    assert list(loader) == [[is_shared, list(in_trainer[0]), in_trainer[1]]]
