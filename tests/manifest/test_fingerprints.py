"""Pairing samples by fingerprint gives what a plain count of occurrences would."""

from collections import defaultdict

import numpy as np
import pytest

from shardpipe.manifest import fingerprints


@pytest.mark.parametrize("seed", range(20))
def test_the_nth_of_equals_pairs_with_the_nth(seed, monkeypatch):
    monkeypatch.setattr(fingerprints, "CHUNK", 7)
    rng = np.random.default_rng(seed)
    high = rng.integers(0, 2**63, 30, np.uint64) * np.uint64(2)
    values = np.concatenate([high, high + np.uint64(1)])  # which differ in their last bit alone
    first, second = (rng.choice(values, rng.integers(0, 90)) for _ in range(2))
    waiting = defaultdict(list)
    for index, value in enumerate(second.tolist()):
        waiting[value].append(index)
    expected = {(i, waiting[v].pop(0)) for i, v in enumerate(first.tolist()) if waiting[v]}
    ours, theirs = fingerprints.match_indices(first, second)
    assert sorted(zip(ours.tolist(), theirs.tolist(), strict=True)) == sorted(expected)
