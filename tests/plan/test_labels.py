"""A segment's deflated buckets read like the array that they stand for."""

from itertools import combinations_with_replacement

import numpy as np
import pytest

from shardpipe.arrays import CHUNK
from shardpipe.plan.grid import OPEN_CHUNKS, BucketLabels


@pytest.mark.parametrize("buckets", [17, 1000])
def test_slices_across_chunks(buckets):
    length = (OPEN_CHUNKS + 2) * CHUNK + 5
    whole = np.random.default_rng(0).integers(
        buckets, size=length, dtype=np.min_scalar_type(buckets)
    )
    labels = BucketLabels(np.split(whole, range(CHUNK, length, CHUNK)), whole.dtype)
    cuts = [0, 1, CHUNK - 1, CHUNK, CHUNK + 1, 3 * CHUNK, length - 5, length]
    for start, stop in combinations_with_replacement(cuts, 2):
        assert np.array_equal(labels.between(start, stop), whole[start:stop])
