"""Seeded sweeps of the training and validation plans over sizes, bucket mixes and topologies."""

from collections import Counter
from itertools import islice

import numpy as np
import pytest
from support.plans import (
    BUCKETS,
    World,
    assert_may_be_in,
    photo_sizes,
    population_of,
    random_data,
    random_world,
    rows,
    valid_rows,
)

from shardpipe.plan import state
from shardpipe.plan.buckets import area_lost
from shardpipe.plan.position import Position
from shardpipe.plan.sequence import Share
from shardpipe.plan.val import ValPlan


def assert_fair_share(world, visits, epochs):
    """Each source has had its quota, spread over its samples to within one visit."""
    counts = np.bincount(np.array(visits) % len(world.population), minlength=len(world.population))
    for source in world.sources:
        own, counts = counts[: source.samples], counts[source.samples :]
        assert own.sum() == epochs * source.quota
        assert own.max() - own.min() <= 1


@pytest.mark.parametrize("seed", range(80))
def test_exactly_once_and_in_lockstep(seed):
    rng = np.random.default_rng(seed)
    world = random_world(rng, *random_data(rng))
    population, visits = world.population, []
    batch_sizes = population.per_bucket(world.batch_size)
    for epoch in range(2):
        turns = world.epoch(epoch)
        visits += valid_rows(turns)
        assert_fair_share(world, visits, epoch + 1)
        assert set(rows(turns)) == set(valid_rows(turns)), "fillers repeat this epoch's samples"
        assert len(turns) == world.ranks[0].length(Position(epoch))
        if population.has_one_remainder:
            step_rows = world.batch_size[0] * world.world_size * world.per_step
            assert len(turns) == -(-len(valid_rows(turns)) // step_rows) * world.per_step
        for turn in turns:
            assert not world.sync or len({batch.bucket for batch in turn}) == 1
            for bucket, samples, _ in turn:
                assert len(samples) == batch_sizes[bucket]
                assert_may_be_in(population, samples % len(population), bucket)


@pytest.mark.parametrize("seed", range(30))
def test_every_split_of_a_global_batch_gives_the_same_stream(seed):
    rng = np.random.default_rng(seed)
    population, sources = random_data(rng)
    splits = [(24, 1, 1), (3, 8, 1), (4, 2, 3), (1, 24, 1)]
    unsynced = [(4, 6, 1), (4, 2, 3), (4, 1, 6)]  # here the batch size is part of the order
    for sync, group in (True, splits), (False, unsynced):
        worlds = [World(population, (b,), w, k, sync, sources=sources) for b, w, k in group]
        orders = [(rows(world.epoch(1)), valid_rows(world.epoch(1))) for world in worlds]
        assert all(order == orders[0] for order in orders)


@pytest.mark.parametrize("seed", range(80))
def test_rescaling_again_and_again_leaves_exactly_the_unseen(seed):
    rng = np.random.default_rng(seed)
    population, sources = random_data(rng)
    position, seen = Position(1), []
    for most in [*rng.integers(0, 12, 5), None]:
        if position.epoch == 1:
            turns, position = random_world(rng, population, sources).batches(position, most)
            position = state.read(state.save({"selection": "all"}, position))[1]
            seen += valid_rows(turns)
    assert position == Position(2)
    assert sorted(seen) == sorted(valid_rows(World(population, sources=sources).epoch(1)))


@pytest.mark.parametrize("sync", [True, False])
def test_rescaling_deep_in_an_epoch_of_many_spans(sync):
    population = population_of(photo_sizes(np.random.default_rng(0), 30_000))
    position, seen = Position(), []
    for world_size, most in (8, 171), (7, 100), (3, 333), (5, None):
        turns, position = World(population, (8,), world_size, 2, sync).batches(position, most)
        seen += valid_rows(turns)
    assert sorted(seen) == list(range(30_000))


@pytest.mark.parametrize("seed", range(40))
def test_validation_has_each_sample_once_in_its_nearest_bucket(seed):
    rng = np.random.default_rng(seed)
    world = random_world(rng, *random_data(rng))
    population, size = world.population, world.world_size
    plans = [
        ValPlan(population, batch_sizes=world.batch_size, rank=rank, world_size=size)
        for rank in range(size)
    ]
    assert len({plan.steps for plan in plans}) == 1
    stretches = []
    for plan in plans:
        batches = [plan.step(step) for step in range(plan.steps)]
        stretches += sorted(valid_rows([batches]))
        for bucket, samples, _ in batches:
            assert 1 <= len(samples) <= population.per_bucket(world.batch_size)[bucket]
            assert (population.nearest[population.shape_of[samples]] == bucket).all()
            assert (np.diff(samples) > 0).all()
    assert stretches == list(range(len(population)))


def test_epochs_and_seeds_share_no_order():
    population = population_of(photo_sizes(np.random.default_rng(0), 200))
    orders = {tuple(rows(World(population, seed=s).epoch(e))) for s in range(4) for e in range(4)}
    assert len(orders) == 16


@pytest.mark.parametrize("sync", [True, False])
@pytest.mark.parametrize("world_size", [1, 8])
def test_class_sorted_data_gives_well_mixed_batches_from_long_stretches(world_size, sync):
    count, rng = 100_000, np.random.default_rng(0)
    world = World(population_of(photo_sizes(rng, count)), (32,), world_size, sync=sync, block=32)
    own = [turn[-1].samples for turn in world.epoch()]
    classes = np.mean([len(set(samples * 1000 // count)) for samples in own])
    assert classes >= 0.9 * 1000 * (1 - 0.999**32)
    # Within 256 of a rank's batches, neighbours that lie at most two samples apart are one read.
    spans = [np.unique(own[start : start + 256]) for start in range(0, len(own), 256)]
    reads = sum(1 + (np.diff(span) > 3).sum() for span in spans)
    assert 32 * len(own) / reads >= 10


def test_buckets_are_spread_evenly_and_company_changes_between_epochs():
    world = World(population_of(photo_sizes(np.random.default_rng(0), 60_000)), (8,), 4, block=32)
    first, second = world.epoch(0), world.epoch(1)
    buckets = np.array([turn[0].bucket for turn in first])
    shares = np.array([np.bincount(q, minlength=17) / len(q) for q in np.array_split(buckets, 4)])
    assert np.ptp(shares, axis=0).max() < 0.04

    def places(turns):
        found = np.empty((60_000, 2), int)
        for step, turn in enumerate(turns):
            for rank, batch in enumerate(turn):
                found[batch.samples] = step, rank
        return found

    before, after = places(first), places(second)
    assert 0.2 < np.mean(before[:, 1] == after[:, 1]) < 0.3
    together = Counter(zip(before[:, 0], after[:, 0], strict=True))
    assert len(together) > 0.9 * 60_000


def test_unsynced_buckets_crop_a_small_dataset_on_many_ranks_less():
    sizes = photo_sizes(np.random.default_rng(0), 1000)

    def mean_crop(sync):
        batches = [
            b for turn in World(population_of(sizes), (8,), 64, 1, sync).epoch() for b in turn
        ]
        losses = [area_lost(BUCKETS, sizes[b.samples], np.full(8, b.bucket)) for b in batches]
        return np.mean(losses)

    assert mean_crop(sync=False) < 0.6 * mean_crop(sync=True)


def test_a_mix_is_even_through_the_epoch_and_inside_batches():
    sources = Share("a", 50_000, 28_000, 32), Share("b", 900, 12_000, 3)
    population = population_of(photo_sizes(np.random.default_rng(0), 50_900))
    turns = World(population, (32,), 2, sources=sources).epoch(1)
    shares = np.array([np.mean(turn[0].samples % 50_900 >= 50_000) for turn in turns])
    assert [part.mean() for part in np.array_split(shares, 5)] == pytest.approx([0.3] * 5, abs=0.02)
    assert np.mean((shares > 0) & (shares < 1)) > 0.95


@pytest.mark.parametrize("small", [7, 100, 2500])
def test_a_source_finishes_its_cycle_before_the_next_begins(small):
    sources = Share("big", 20_000, 6000, 32), Share("small", small, 6001, 4)
    world = World(population_of(np.ones((20_000 + small, 2)), None), (8,), 2, sources=sources)
    samples = np.array([v for e in range(4) for v in valid_rows(world.epoch(e))]) % (20_000 + small)
    for own, size in (samples[samples < 20_000], 20_000), (samples[samples >= 20_000], small):
        for start in range(0, len(own), size):
            cycle = own[start : start + size]
            assert len(set(cycle)) == len(cycle)


def test_a_far_position_needs_no_replay():
    world = World(population_of(photo_sizes(np.random.default_rng(0), 100)))
    assert world.ranks[0].after(Position(), 25 * 10**12 + 3)[:2] == (10**12, 3)


def test_planning_ahead_on_a_thread_changes_nothing():
    population = population_of(photo_sizes(np.random.default_rng(0), 250_000))
    plain, eager = (World(population, (64,), 8, block=8).ranks[3] for _ in range(2))
    for position in islice(eager.positions(eager.after(Position(), 400)), 200):
        eager.plan.look_ahead(position)
        assert np.array_equal(eager.planned(position).samples, plain.planned(position).samples)
    assert position.epoch == 1
