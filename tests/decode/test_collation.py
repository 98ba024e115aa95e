"""Collation changes no value, and a column whose type will vary draws a warning at the start."""

import io
import json
import math
import warnings

import numpy as np
import pytest
import torch
from support import picture, valid_keys, write_tar

import shardpipe as sp
from shardpipe.decode.collate import collate
from shardpipe.decode.recipe import Recipe
from shardpipe.schedule.rows import Row


def column(*values):
    rows = [Row(str(n), "", 0, None, {}) for n in range(len(values))]
    nothing = dict.fromkeys(["decode", "crop", "flip", "transform", "batch_transform", "skip"])
    samples, recipe = [{"x": value} for value in values], Recipe(fields={}, **nothing)
    return collate(rows, samples, [True] * len(values), {}, recipe)["x"]


def npy(*shape):
    np.save(file := io.BytesIO(), np.zeros(shape))
    return file.getvalue()


def said(source, kind=sp.ValStream, **options):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        kind(source, batch_size=2, **options)
    return [
        str(w.message) for w in caught if "tensor" in str(w.message) or "default" in str(w.message)
    ]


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


def test_a_rare_picture_as_the_default_gives_the_line_that_mends_it(tmp_path):
    members = {f"{n}.png": picture(8, 8, n, "PNG") for n in range(20)} | {"0.jpg": picture(8, 8)}
    shard = write_tar(tmp_path / "a.tar", members | {f"{n}.txt": b"x" for n in range(20)})
    (line,) = said(shard, buckets=8)
    fields = json.loads(line.partition("fields=")[2])
    assert fields == {"image": "png;jpg", "txt": "txt"}
    assert not said(shard, buckets=8, fields=fields)
    assert len(valid_keys(sp.ValStream(shard, batch_size=4, buckets=8, fields=fields))) == 20


def test_a_rare_array_as_the_default_does_too(tmp_path):
    members = {f"{n}.latent.npy": npy(2) for n in range(9)} | {"0.clip.npy": npy(3)}
    (line,) = said(write_tar(tmp_path / "a.tar", members), buckets="stored")
    assert line.endswith('fields={"latent.npy": "latent.npy"}')


@pytest.mark.parametrize(
    ("extra", "options", "cause"),
    [
        (lambda n: {"cls": b"1"} if n else {}, {}, "1 sample(s) lack it"),
        (lambda n: {"cls": b"1"} if n else {}, {"decode": False}, None),
        (lambda n: {"cls": b"1"} if n else {}, {"fields": {"c": "cls"}}, None),
        (lambda n: {"txt": b"1"} if n else {}, {}, None),
        (lambda n: {("cls", "txt")[n % 2]: b"1"}, {"fields": {"c": "cls;txt"}}, "several kinds"),
        (lambda n: {"npy": npy(1 + n // 4)}, {"buckets": "stored"}, "can meet in one batch"),
        (lambda n: {"npy": npy(1 + n % 2)}, {"buckets": "stored"}, None),
        (lambda n: {"npy": npy(1 + n % 2)}, {"buckets": 8}, None),
        (lambda n: {"npy": npy(1 + n % 2)}, {"buckets": 8, "kind": sp.TrainStream}, "can meet"),
        (lambda n: {"npy": npy(2, 1 + n)}, {"buckets": 8, "fields": {"m": sp.Mask("npy")}}, None),
    ],
)
def test_only_a_column_whose_type_will_vary_draws_a_warning(tmp_path, extra, options, cause):
    members = {}
    for n in range(8):
        own = {"jpg": picture(8, 8 + 8 * (n % 2))} | extra(n)
        members |= {f"{n}.{extension}": data for extension, data in own.items()}
    lines = said(write_tar(tmp_path / "a.tar", members), **options)
    assert [cause in line for line in lines] == [True] if cause else not lines


def test_the_sources_of_a_mix_are_compared(tmp_path):
    a, b, c = (
        write_tar(tmp_path / f"{n}.tar", {"0.npy": npy(size), "0.txt": b"x"} | extra)
        for n, (size, extra) in enumerate([(1, {}), (2, {}), (1, {"0.cls": b"1"})])
    )
    assert not said(sp.Mix({"a": (a, 1), "b": (a, 1)}))
    assert "can meet" in said(sp.Mix({"a": (a, 1), "b": (b, 1)}))[0]
    assert '"cls"' in said(sp.Mix({"a": (a, 1), "c": (c, 1)}))[0]
