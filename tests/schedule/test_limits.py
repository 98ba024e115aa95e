"""A plan that is too large to hold is refused before any of it is made."""

from fractions import Fraction

import pytest
from support.plans import World

import shardpipe as sp
from shardpipe.plan.population import Population
from shardpipe.plan.position import Position, StepSize
from shardpipe.schedule import memory


@pytest.fixture
def machine(monkeypatch):
    """Sets the bytes of memory that the machine has."""
    return lambda size: monkeypatch.setattr(memory, "machine_memory", lambda: size)


def test_no_machine_plans_an_epoch_of_a_trillion():
    with pytest.raises(sp.ShardpipeError, match="at most 2,000,000,000, not 1,000,000,000,000"):
        sp.Mix({"web": ("never-opened.json", 1)}, epoch_size=10**12)


@pytest.mark.parametrize("buckets", [None, 32, "stored"])
def test_a_small_source_repeated_too_often(manifest, machine, buckets):
    machine(16 * 10**9)
    mix = sp.Mix({"often": (manifest, 3), "seldom": (manifest, 1)}, epoch_size=2 * 10**9)
    message = r'at least 96.0 GB, and this machine has 16.0 GB.* 1,500,000,000 from .* of "often"'
    with pytest.raises(sp.ShardpipeError, match=message):
        sp.TrainStream(mix, batch_size=4, buckets=buckets)
    assert len(sp.ValStream(mix, batch_size=4, buckets=buckets))  # which ignores epoch_size


def test_a_full_shuffle_of_too_many_samples(manifest, machine):
    machine(1000)
    with pytest.raises(sp.ShardpipeError, match=r'too large to plan.*Use shuffle="blocks"'):
        sp.TrainStream(manifest, batch_size=4, shuffle="full")


def test_too_many_samples_on_a_validation_rank(manifest, machine):
    machine(1000)
    with pytest.raises(sp.ShardpipeError, match=r"too large to plan.*more ranks"):
        len(sp.ValStream(manifest, batch_size=4))
    assert len(sp.ValStream(manifest, batch_size=4, rank=0, world_size=8))


def test_too_large_a_global_batch_now_or_in_a_loaded_state(machine):
    machine(4 * 10**9)
    population, huge = Population.ungrouped(10**9), 1 << 24
    message = "A global batch of 16,777,216 rows is too large to plan"
    with pytest.raises(sp.ShardpipeError, match=message):
        World(population, batch_size=(huge,), block=32)
    (schedule,) = World(population, batch_size=(256,), block=32).ranks
    with pytest.raises(sp.ShardpipeError, match=message):
        schedule.after(Position(0, Fraction(1), StepSize((huge,))))
