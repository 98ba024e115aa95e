"""The index has the shape of an npz or safetensors member that holds one tensor."""

import io

import numpy as np
import pytest
import safetensors.numpy

from shardpipe.codecs.table import shape_of


def npz(arrays):
    np.savez_compressed(file := io.BytesIO(), **arrays)
    return file.getvalue()


@pytest.mark.parametrize(
    ("extension", "saved"),
    [("npz", npz), ("safetensors", lambda arrays: safetensors.numpy.save(arrays, {"a": "b"}))],
)
def test_one_tensor_has_a_shape_and_anything_else_has_none(extension, saved):
    one, two = saved({"a": np.zeros((7, 3))}), saved({"a": np.zeros(7), "b": np.zeros(7)})
    assert shape_of(extension, one) == (7, 3)
    for other in two, saved({}), one[:20], b"":
        assert shape_of(extension, other) == ()
    assert shape_of(f"{extension}.gz", b"not zipped") == ()
