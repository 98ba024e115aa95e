"""A subset reads like the array of numbers that it stands for."""

import numpy as np
import pytest

from shardpipe.arrays import CHUNK, Subset


@pytest.mark.parametrize("length", [1, 255, 256, 257, 65_536, 2 * CHUNK + 3])
@pytest.mark.parametrize("share", [0, 0.001, 0.7, 1])
def test_reads_like_an_array(length, share):
    rng = np.random.default_rng(length)
    flags = rng.random(length) < share
    subset, array = Subset(flags), np.flatnonzero(flags).astype(np.min_scalar_type(length))
    count = len(array)
    assert len(subset) == count
    assert np.asarray(subset).tobytes() == array.tobytes()  # a state's digest is of these bytes
    assert np.array_equal(subset == length - 1, array == length - 1)
    for indexes in [
        slice(1, -1),
        slice(count // 3, count // 3 + 300),
        slice(None, None, -7),
        slice(count, None),
        rng.permutation(count) - count // 2,
        rng.random(count) < 0.5,
    ]:
        assert subset[indexes].tobytes() == array[indexes].tobytes()
    with pytest.raises(IndexError):
        subset[np.array([count])]
