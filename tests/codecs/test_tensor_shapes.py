"""The index has the shape of the main tensor in an npz or safetensors member."""

import io

import numpy as np
import pytest
import safetensors.numpy
from support.batches import WAYS

import shardpipe as sp
from shardpipe.codecs.table import shape_of


def npz(arrays):
    np.savez_compressed(file := io.BytesIO(), **arrays)
    return file.getvalue()


@pytest.mark.parametrize(
    ("extension", "saved"),
    [("npz", npz), ("safetensors", lambda arrays: safetensors.numpy.save(arrays, {"a": "b"}))],
)
def test_the_tensor_with_the_most_axes_gives_the_shape(extension, saved):
    one = saved({"a": np.zeros((7, 3))})
    several = saved({"alpha": np.zeros((9, 9)), "latent": np.zeros((2, 3, 4)), "size": np.zeros(2)})
    assert (shape_of(extension, one), shape_of(extension, several)) == ((7, 3), (2, 3, 4))
    for other in saved({}), one[:20], b"":
        assert shape_of(extension, other) == ()
    assert shape_of(f"{extension}.gz", b"not zipped") == ()


@pytest.mark.parametrize("make", WAYS)
def test_samples_are_grouped_by_that_tensor_and_by_no_other(tmp_path, make):
    samples = [{"npz": npz({"z": np.zeros((4, n, 8)), "ids": np.zeros(n)})} for n in (8, 12, 8, 12)]
    options = {"batch_size": 2, "buckets": sp.Buckets.by("x")}
    batch = make(tmp_path, samples, fields={"x": sp.Field("npz", path="z")}, **options)
    assert batch["x"].shape in {(2, 4, 8, 8), (2, 4, 12, 8)}
    with pytest.raises(sp.ShardpipeError, match="the array with the most axes"):
        make(tmp_path, samples, fields={"x": sp.Field("npz", path="ids")}, **options)
