"""The plan's sweeps, for buckets with frames and buckets by length."""

from itertools import islice, product

import numpy as np
import pytest
from support.plans import World, photo_sizes, rows, valid_rows

from shardpipe.plan import state
from shardpipe.plan.buckets import Buckets
from shardpipe.plan.fillers import Spares
from shardpipe.plan.lengths import bucket_numbers, moved_up
from shardpipe.plan.population import Population
from shardpipe.plan.position import Position
from shardpipe.plan.sequence import Share
from shardpipe.plan.val import ValPlan

COUNTS = [1, 9, 10, 33]
BUCKETS = [
    Buckets.for_resolution(256, frames=COUNTS),
    Buckets.for_resolution([256, 512], frames={256: COUNTS, 512: [1, 9]}),
]


def by_length(lengths, edges):
    distinct, shape_of = np.unique(lengths, return_inverse=True)
    return Population.by_length(shape_of, bucket_numbers(edges, distinct), edges)


class Data:
    """Clips or lengths: one dataset, or two that are joined, and repeated or thinned."""

    def __init__(self, seed):
        self.rng = rng = np.random.default_rng(seed)
        counts = rng.choice([1, 2, 7, 64, 300], rng.choice([1, 2])).tolist()
        if seed % 2:
            edges = tuple(sorted({*rng.integers(0, 200, rng.integers(12)).tolist(), 200}))
            lengths = [rng.lognormal(3.5, 0.8, n).astype(int).clip(max=200) for n in counts]
            parts, self.tiers = [by_length(own, edges) for own in lengths], len(edges)
        else:
            buckets = BUCKETS[rng.integers(2)]
            lengths = [rng.choice([1, 9, 10, 11, 32, 33, 200], n) for n in counts]
            parts = [
                Population.resized(np.arange(len(own)), photo_sizes(rng, len(own)), buckets, own)
                for own in lengths
            ]
            self.tiers = len(set(buckets.tiers))
        self.lengths = np.concatenate(lengths)
        self.population = parts[0] if len(parts) == 1 else Population.joined(parts)
        quotas = counts if len(counts) == 1 else [int(rng.integers(1, 3 * n + 1)) for n in counts]
        self.shares = tuple(map(Share, "ab", counts, quotas, [3, 32]))

    def world(self):
        rng = self.rng
        sizes = tuple(rng.choice([1, 2, 5, 16], rng.choice([1, self.tiers])).tolist())
        ranks, per_step = int(rng.choice([1, 2, 3, 8])), int(rng.choice([1, 1, 3]))
        return World(
            self.population, sizes, ranks, per_step, rng.random() < 0.6, sources=self.shares
        )

    def assert_fit(self, visits, bucket):
        """No array is cut, and a clip has the longest count that it can fill."""
        lengths = self.lengths[np.array(visits, int) % len(self.lengths)]
        if self.population.edges:
            assert (lengths <= self.population.edges[bucket]).all()
        else:
            longest = {max(count for count in COUNTS if count <= length) for length in lengths}
            assert longest <= {self.population.buckets.frames[bucket]}


@pytest.mark.parametrize("seed", range(60))
def test_exactly_once_in_lockstep_and_with_fillers_that_fit(seed):
    data = Data(seed)
    world = data.world()
    turns, sizes = world.epoch(), data.population.per_bucket(world.batch_size)
    counts = np.bincount(np.array(valid_rows(turns)) % len(data.lengths), None, len(data.lengths))
    for share, own in zip(data.shares, np.split(counts, [data.shares[0].samples]), strict=False):
        assert own.sum() == share.quota and np.ptp(own) <= 1
    assert {rank.length(Position()) for rank in world.ranks} == {len(turns)}
    for turn in turns:
        assert not world.sync or len({batch.bucket for batch in turn}) == 1
        assert all(len(batch.samples) == sizes[batch.bucket] for batch in turn)
    for step in range(world.plan.steps(Position())):
        for bucket, samples, _ in world.plan.whole_step(Position(), step):
            data.assert_fit(samples, bucket)


@pytest.mark.parametrize("seed", range(20))
def test_every_split_of_a_global_batch_gives_the_same_stream(seed):
    data = Data(seed)
    units = data.rng.integers(1, 4, data.tiers)
    worlds = [
        World(data.population, tuple((units * size).tolist()), ranks, per_step, sources=data.shares)
        for size, ranks, per_step in [(6, 1, 1), (1, 6, 1), (1, 2, 3)]
    ]
    assert len({tuple(rows(world.epoch(1))) for world in worlds}) == 1


@pytest.mark.parametrize("seed", range(40))
def test_rescaling_again_and_again_leaves_exactly_the_unseen(seed):
    data = Data(seed)
    position, seen = Position(1), []
    for most in [*data.rng.integers(0, 8, 4), None]:
        if position.epoch == 1:
            turns, position = data.world().batches(position, most)
            _, position = state.read(state.save({"selection": ""}, position))
            seen += valid_rows(turns)
            for bucket, samples, _ in (batch for turn in turns for batch in turn):
                data.assert_fit(samples, bucket)
    assert sorted(seen) == sorted(valid_rows(World(data.population, sources=data.shares).epoch(1)))


@pytest.mark.parametrize("seed", range(20))
def test_validation_has_each_sample_once_in_a_bucket_that_fits(seed):
    data = Data(seed)
    world = data.world()
    plans = [
        ValPlan(data.population, batch_sizes=world.batch_size, rank=r, world_size=world.world_size)
        for r in range(world.world_size)
    ]
    assert len({plan.steps for plan in plans}) == 1
    batches = [plan.step(step) for plan in plans for step in range(plan.steps)]
    assert sorted(valid_rows([batches])) == list(range(len(data.lengths)))
    for bucket, samples, _ in batches:
        data.assert_fit(samples, bucket)


@pytest.mark.parametrize("seed", range(20))
def test_a_spare_that_does_not_fit_comes_only_after_all_that_do(seed):
    data = Data(seed)
    population = data.population
    batches = data.world().plan.whole_step(Position(), 0)
    if population.edges:
        fits = data.lengths <= population.edges[batches[0].bucket]
    else:
        fits = data.lengths >= population.buckets.frames[batches[0].bucket]
    spares = np.array(list(Spares(population, batches, seed).for_row(0, 0))) % len(fits)
    before = islice(spares, np.argmin([*fits[spares], False]))
    assert set(before) == set(np.flatnonzero(fits))


@pytest.mark.parametrize("seed", range(20))
def test_remainders_move_up_just_where_that_costs_least(seed):
    rng = np.random.default_rng(seed)
    edges = np.sort(rng.choice(np.arange(1, 300), 6, replace=False))
    sizes, batch = rng.integers(0, 30, 6) * rng.integers(0, 2, 6), rng.integers(1, 20, 6)

    def cost(sizes):
        return (sizes + -sizes % batch) @ edges

    def after(passes_on):
        moved = sizes.copy()
        for bucket in np.flatnonzero(passes_on):
            moved[bucket : bucket + 2] += moved[bucket] % batch[bucket] * np.array([-1, 1])
        return moved

    least = min(cost(after(choice)) for choice in product([False, True], repeat=5))
    assert cost(moved_up(sizes, batch, tuple(edges.tolist()))) == least


@pytest.mark.parametrize("spacing", [np.geomspace, np.linspace])
def test_a_token_budget_wastes_little(spacing):
    lengths = np.random.default_rng(0).lognormal(np.log(400), 0.7, 20_000).clip(1, 2048).astype(int)
    edges = tuple(spacing(64, 2048, 30).round().astype(int).tolist())
    turns = World(by_length(lengths, edges), tuple(8192 // edge for edge in edges), 2).epoch()
    spent = sum(len(batch.samples) * edges[batch.bucket] for turn in turns for batch in turn)
    assert sorted(valid_rows(turns)) == list(range(20_000))
    assert 1 - lengths.sum() / spent <= 0.08


def test_the_order_is_a_stored_format():
    """Checkpoints point into it. If this fails, the change needs a new PLAN_VERSION."""
    population = by_length(np.arange(14) * 5 % 17, (4, 8, 16))
    order = [8, 1, 5, 0, 7, 4, 11, 13, 10, 3, 6, 2, 12, 9, 9]
    assert rows(World(population, (4, 3, 2)).epoch()) == order
    sizes, frames = np.array([[300, 400], [400, 300]] * 6), np.array([1, 9, 40] * 4)
    population = Population.resized(np.arange(12), sizes, BUCKETS[0], frames)
    order = [7, 10, 4, 0, 3, 6, 9, 2, 8, 11, 5, 1, 1, 1]
    assert rows(World(population, (4, 3, 3, 2)).epoch()) == order
