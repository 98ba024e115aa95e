"""The quick ways through an epoch give what the plain ones would."""

import numpy as np
import pytest

from shardpipe.arrays import CHUNK, tally
from shardpipe.plan.draws import draws, in_order_of_draws
from shardpipe.plan.epochs import Epochs
from shardpipe.plan.sequence import Share


@pytest.mark.parametrize(("cycles", "count"), [(1, CHUNK + 7), (5, 1000), (3, 0)])
def test_sorted_draws_are_undone(cycles, count):
    keys = draws(7, np.arange(cycles)[:, None])
    found = np.zeros((cycles, count), np.int64)
    for places, counters in in_order_of_draws(keys, range(1, count + 1)):
        found[:, places] = counters
    assert np.array_equal(found, 1 + np.argsort(draws(keys, np.arange(1, count + 1)), axis=1))


@pytest.mark.parametrize("kept", [1, 0.99, 0.5])
@pytest.mark.parametrize(("block", "scattered"), [(1, False), (31, False), (31, True)])
def test_runs_are_copied_whole(block, scattered, kept):
    rng, count = np.random.default_rng(0), 2 * CHUNK + 1000
    shares = (Share("", count, count * 3 // 2, block, scattered=scattered),)
    sequence = Epochs(shares, 0, None).sequence(1, 0)
    sequence = sequence.only(rng.random(len(sequence)) < kept)
    column = rng.integers(1 << 16, size=count, dtype=np.uint16)
    expected = column[sequence.at(np.arange(len(sequence))) % count]
    assert np.array_equal(np.concatenate(list(sequence.values(column))), expected)


@pytest.mark.parametrize("length", [1, 17, 256, 300])
def test_bytes_are_counted_in_pairs(length):
    values = np.random.default_rng(0).integers(min(length, 256), size=CHUNK + 2, dtype=np.uint8)[1:]
    assert np.array_equal(tally(values, length), np.bincount(values, minlength=length))
