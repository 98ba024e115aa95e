"""The fillers of a step are distinct samples, and the same on any topology."""

import random
from collections import Counter

import numpy as np
import pytest
from support import picture, valid_keys, write_tar
from support.plans import (
    World,
    assert_may_be_in,
    photo_sizes,
    population_of,
    random_data,
    random_world,
)

import shardpipe as sp
from shardpipe.plan.draws import derive, draws
from shardpipe.plan.position import Position


def steps(world, start):
    """Each step's batches over all ranks, with their fillers picked, to the end of the epoch."""
    positions = world.ranks[0].positions(start)
    while (position := next(positions)).epoch == start.epoch:
        turns = [position, *(next(positions) for _ in range(world.per_step - 1))]
        planned = [(rank, turn, rank.planned(turn)) for turn in turns for rank in world.ranks]
        yield [step._replace(samples=rank.visits(turn, step)) for rank, turn, step in planned]


@pytest.mark.parametrize("seed", range(60))
def test_a_filler_repeats_a_sample_of_its_step_only_if_its_bucket_has_no_other(seed):
    rng = np.random.default_rng(seed)
    world = random_world(rng, *random_data(rng))
    population, total = world.population, len(world.population)
    for batches in steps(world, Position(1)):
        times = Counter(s for batch in batches for s in (batch.samples % total).tolist())
        for bucket, samples, valid in batches:
            assert_may_be_in(population, samples % total, bucket)
            if any(times[sample] > 1 for sample in (samples[~valid] % total).tolist()):
                own = np.flatnonzero(population.nearest[population.shape_of] == bucket)
                assert set(own.tolist()) <= times.keys()


@pytest.mark.parametrize(
    ("sync", "splits"),
    [(True, [(24, 1, 1), (3, 8, 1), (4, 2, 3)]), (False, [(4, 6, 1), (4, 2, 3), (4, 1, 6)])],
)
@pytest.mark.parametrize("seed", range(10))
def test_every_split_of_a_global_batch_has_the_same_fillers(seed, sync, splits):
    population, sources = random_data(np.random.default_rng(seed))
    worlds = [World(population, (b,), w, k, sync, sources=sources) for b, w, k in splits]
    orders = [
        [np.concatenate([b.samples for b in step]).tolist() for step in steps(world, Position())]
        for world in worlds
    ]
    assert orders[0] == orders[1] == orders[2]


def test_after_a_rescale_fillers_come_from_before_it():
    population = population_of(photo_sizes(np.random.default_rng(0), 100))
    _, position = World(population, (7,)).batches(Position(), 14)
    ((last,),) = steps(World(population, (50,)), position)
    assert (last.valid.sum(), len(set(last.samples.tolist()))) == (2, 50)


def test_too_few_samples_are_repeated_evenly():
    ((only,),) = steps(World(population_of(np.ones((5, 2)), None), (32,)), Position())
    assert sorted(Counter(only.samples.tolist()).values()) == [6, 6, 6, 7, 7]


def test_the_seed_of_batch_transform_is_that_of_the_first_valid_row(manifest):
    stream = sp.TrainStream(
        manifest, batch_size=33, decode=False, batch_transform=lambda b: (b, random.random())
    )
    *_, (last, drawn) = sp.Loader(stream, num_workers=0)
    assert len(set(last["__key__"])) == 33 and not last["valid"][0]
    first = np.array([int(valid_keys([last])[0])])
    seed = derive("batch", int(draws(derive("visit", 0, 0), first)[0]))
    assert drawn == random.Random(seed).random()


def test_a_damaged_sample_stops_the_run_where_it_is_valid_and_not_where_it_fills(tmp_path):
    members = {f"{n}.jpg": picture(16, 16, n) for n in range(6)}
    shard = write_tar(tmp_path / "a.tar", members)
    first, last = sp.Loader(sp.TrainStream(shard, batch_size=5), num_workers=0)
    filler = last["__key__"][0]
    assert filler in valid_keys([first]) and not last["valid"][0]

    write_tar(shard, members | {f"{filler}.jpg": members[f"{filler}.jpg"][:-40]})
    with sp.Loader(sp.TrainStream(shard, batch_size=5), num_workers=0) as loader:
        with pytest.raises(sp.ShardpipeError, match=f'sample "{filler}"'):
            list(loader)
        loader.skip(1)
        (batch,) = loader
    assert len(set(batch["__key__"]) - {filler}) == 5 and loader.stats()["skipped"] == 0
