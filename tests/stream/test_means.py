"""A validation mean counts each sample once. The recipes' tests show that on real ranks."""

import math

import pytest
import torch

import shardpipe as sp

BOTH = torch.tensor([True, True])


@pytest.mark.parametrize("world_size", [1, 3, 64, 128])
def test_the_mean_is_the_same_however_the_samples_are_split(manifest, world_size):
    means = sp.Means()
    for rank in range(world_size):
        stream = sp.ValStream(
            manifest, batch_size=8, fields={"cls": "cls"}, rank=rank, world_size=world_size
        )
        for batch in stream:
            means.update(batch["valid"], label=batch["cls"], zero=batch["cls"] == 0)
    assert means.compute() == {"label": 450 / 101, "zero": 11 / 101}


def test_a_filler_may_hold_anything_and_a_valid_nan_shows():
    means = sp.Means()
    valid = torch.tensor([True, False, False])
    means.update(valid, a=torch.tensor([2, math.nan, math.inf]), b=torch.tensor([math.nan, 1, 1]))
    means.update(~BOTH, fillers=torch.ones(2))
    expected = {"a": 2, "b": math.nan, "fillers": math.nan}
    assert means.compute() == pytest.approx(expected, nan_ok=True)


def test_half_precision_neither_overflows_nor_stalls():
    means = sp.Means()
    for _ in range(300):
        large = torch.full((2,), 60000, dtype=torch.float16)
        means.update(BOTH, large=large, coarse=torch.ones(2, dtype=torch.bfloat16))
    assert means.compute() == {"large": 60000, "coarse": 1}


def test_compute_keeps_the_values_until_reset():
    means = sp.Means()
    means.update(BOTH, valid=torch.tensor([1.0, 2.0], requires_grad=True))
    assert means.compute() == {"valid": 1.5}
    means.update([True, False], valid=[6, 0])
    assert means.compute() == {"valid": 3}
    means.reset()
    assert means.compute() == {}


@pytest.mark.parametrize("shape", [(), (2, 1), (3,)])
def test_anything_but_one_value_a_row_is_refused_and_adds_nothing(shape):
    means = sp.Means()
    with pytest.raises(sp.ShardpipeError, match=r'"loss" must have one value.*reduction="none"'):
        means.update(BOTH, sound=torch.ones(2), loss=torch.ones(shape))
    assert means.compute() == {}


def test_other_mistakes_are_named():
    with pytest.raises(sp.ShardpipeError, match=r'must be batch\["valid"\]'):
        sp.Means().update(torch.ones(2), loss=BOTH)
    with pytest.raises(sp.ShardpipeError, match="data-parallel process group"):
        sp.Means(group="dp")


def test_a_rank_that_cannot_reach_the_others_is_refused_unless_it_asks_for_its_own(monkeypatch):
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "4")
    with pytest.raises(sp.ShardpipeError, match=r"no process group.*distributed=False"):
        sp.Means().compute()
    (own := sp.Means(distributed=False)).update(BOTH, loss=torch.tensor([1, 2]))
    assert own.compute() == {"loss": 1.5}
