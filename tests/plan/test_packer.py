"""How good the packs of an epoch are, on made-up lengths and with no file."""

import hashlib

import numpy as np
import pytest

from shardpipe.plan import packs
from shardpipe.plan.packed import PackedPlan, PackedValPlan
from shardpipe.plan.population import Population
from shardpipe.plan.position import Position, StepSize
from shardpipe.plan.sequence import Repeats, Share

BUDGET = 8192


def conversations(count, photo=(300, 1276)):
    """Log-normal text, and 0 to 3 photos."""
    rng = np.random.default_rng(0)
    text = rng.lognormal(np.log(400), 0.7, count).clip(1, 2048).astype(int)
    photos = rng.integers(*photo, (count, 3)) * (np.arange(3) < rng.integers(0, 4, (count, 1)))
    return text + photos.sum(axis=1)


def population_of(lengths, budget=BUDGET):
    distinct, shape_of = np.unique(lengths, return_inverse=True)
    return Population.packed(shape_of, distinct, budget)


def epoch_of(lengths, slots, block=16, budget=BUDGET, epoch=0, visits=None):
    """[step, slot]: the samples of that pack, or none for a filler."""
    count = len(lengths)
    repeats = None if visits is None else Repeats(np.arange(count), visits.astype(float), 1)
    shares = (Share("", count, int(repeats.mean) if repeats else count, block, repeats, True),)
    plan = PackedPlan(population_of(lengths, budget), shares, seed=0, step_size=StepSize((slots,)))
    segment = plan.segment(Position(epoch))
    batches = ((segment.batch(step), segment.packs(step)) for step in range(segment.steps))
    return [
        [b.samples[b.valid & (own == slot)] % count for slot in range(slots)] for b, own in batches
    ]


def real(steps):
    return [pack for step in steps for pack in step if len(pack)]


@pytest.fixture(scope="module", params=[(0, 1), (300, 1276), (1200, 1276)], ids=str)
def epoch(request):
    lengths = conversations(20_000, request.param)
    return lengths, epoch_of(lengths, 8)


def test_packs_are_99_percent_full(epoch):
    lengths, steps = epoch
    assert max(lengths[pack].sum() for pack in real(steps)) <= BUDGET
    assert lengths.sum() / (len(real(steps)) * BUDGET) > 0.99


def test_the_packs_of_a_step_cost_about_the_same(epoch):
    lengths, steps = epoch
    costs = np.array([[(lengths[pack] ** 2).sum() for pack in step] for step in steps[:-1]])
    assert costs.max(axis=1).mean() < 1.1 * costs.mean()


def test_long_samples_come_all_through_the_epoch(epoch):
    lengths, steps = epoch
    long = lengths >= np.quantile(lengths, 0.9)
    for part in np.array_split(np.concatenate(real(steps)), 5):
        assert 0.08 < long[part].mean() < 0.12


def test_a_pack_draws_on_many_blocks_and_a_rank_reads_whole_ones(epoch):
    lengths, steps = epoch
    neighbours = sum((np.diff(np.sort(pack)) < 16).sum() for pack in real(steps))
    assert neighbours < 0.3 * len(lengths)
    slot_of, step_of = np.empty((2, len(lengths)), int)
    for number, step in enumerate(steps):
        for slot, pack in enumerate(step):
            slot_of[pack], step_of[pack] = slot, number
    together = (np.diff(slot_of) == 0) & (np.abs(np.diff(step_of)) < 128)
    assert len(lengths) / np.count_nonzero(~together) > 10  # samples in a read, of a block's 16


def test_even_one_pool_is_packed_afresh():
    lengths = conversations(100)
    first, second = ({frozenset(p) for p in real(epoch_of(lengths, 1, epoch=n))} for n in (0, 1))
    assert len(first & second) < len(first) / 4


@pytest.mark.parametrize(("length", "in_a_pack"), [(8192, 1), (4500, 1), (3000, 2), (2048, 4)])
def test_lengths_that_fit_badly_take_no_more_packs_than_they_must(length, in_a_pack):
    count = len(real(epoch_of(np.full(2000, length), 4)))
    assert 2000 / in_a_pack <= count <= 1.01 * 2000 / in_a_pack


@pytest.mark.parametrize("budget", [1, 100, (1 << 15) - 1, 1 << 15, packs.MAX_BUDGET])
def test_any_budget_is_kept(budget, monkeypatch):
    lengths = np.random.default_rng(0).integers(0, budget + 1, 600) >> np.arange(600) % 4
    made = real(epoch_of(lengths, 3, budget=budget))
    assert sorted(np.concatenate(made)) == list(range(600))
    assert max(lengths[pack].sum() for pack in made) <= budget
    monkeypatch.setattr(packs, "_ITEMS_AT_ONCE", 100)  # which is no part of the order
    assert list(map(list, real(epoch_of(lengths, 3, budget=budget)))) == list(map(list, made))


@pytest.mark.parametrize(("count", "most", "slots"), [(3, 16, 1), (30, 3, 2), (300, 16, 8)])
def test_a_repeated_sample_is_not_twice_in_a_pack(count, most, slots, monkeypatch):
    lengths, visits = conversations(count, (0, 1)), most - np.arange(count) % most
    made = real(epoch_of(lengths, slots, visits=visits))
    assert np.bincount(np.concatenate(made)).tolist() == visits.tolist()
    assert all(len(set(pack)) == len(pack) and lengths[pack].sum() <= BUDGET for pack in made)
    assert len(made) <= 1.01 * (lengths @ visits) / BUDGET + most
    monkeypatch.setattr(packs, "_ITEMS_AT_ONCE", 100)
    assert list(map(list, real(epoch_of(lengths, slots, visits=visits)))) == list(map(list, made))


def test_a_sample_with_very_many_visits_leaves_no_packs_empty():
    lengths, visits = np.append(20, conversations(8000)), np.append(1000, np.ones(8000, int))
    made = real(epoch_of(lengths, 8, visits=visits))
    assert lengths @ visits / (len(made) * BUDGET) > 0.985


def test_validation_ranks_have_stretches_of_equal_work():
    lengths = np.sort(conversations(6000))
    population, stretches = population_of(lengths), []
    for rank in range(3):
        plan = PackedValPlan(population, batch_sizes=(2,), rank=rank, world_size=3)
        batches = map(plan.step, range(plan.steps))
        stretches.append(np.sort(np.concatenate([b.samples[b.valid] for b in batches])))
    assert np.concatenate(stretches).tolist() == list(range(6000))
    assert np.ptp([lengths[own].sum() for own in stretches]) < 2 * BUDGET


def test_the_order_of_packs_is_a_stored_format():
    """Never update this figure: if it changes, users' checkpoints have moved."""
    lengths = (np.arange(9000) ** 2 % 1009) * (np.arange(9000) % 7) + 1
    steps = [[pack.tolist() for pack in step] for step in epoch_of(lengths, 6, epoch=3)]
    assert hashlib.sha256(str(steps).encode()).hexdigest()[:16] == "f39101220fd51054"
