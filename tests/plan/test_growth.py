"""Planning does work in proportion to the samples. The work is counted, and not timed."""

import hashlib
from fractions import Fraction

import numpy as np
import pytest
from support.plans import World, photo_sizes, population_of, rows, valid_rows

from shardpipe.plan import fillers
from shardpipe.plan import segment as segments
from shardpipe.plan.population import Population
from shardpipe.plan.position import Position, StepSize
from shardpipe.plan.segment import Segment
from shardpipe.plan.sequence import Share
from shardpipe.plan.val import ValPlan


def many_shapes(count):
    """Two common shapes, and rare ones of five samples each. No generator has a say in it."""
    numbers = np.arange(count) * 7919 % count
    widths = np.where(numbers < count // 2, numbers % 2, numbers // 5)
    return population_of(np.stack([np.ones_like(widths), 1 + widths], axis=1), "stored")


def record_calls(monkeypatch, owner, name):
    """The arguments of each call to a function, which still does its work."""
    calls, function = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *args: calls.append(args) or function(*args))
    return calls


@pytest.mark.parametrize("samples", [2_000, 20_000])
@pytest.mark.parametrize("sync", [True, False])
def test_the_last_span_takes_no_pass_for_each_shape(monkeypatch, samples, sync):
    reads, join = [], segments.join_chunks

    class Labels(np.ndarray):
        def __getitem__(self, index):
            reads.append(found := np.asarray(self)[index])
            return found

    monkeypatch.setattr(segments, "join_chunks", lambda *args: join(*args).view(Labels))
    world = World(many_shapes(samples), batch_size=(32,), world_size=2, sync=sync, block=32)
    assert world.population.bucket_count > samples // 10
    segment = world.plan.segment(Position())
    segment.batch(segment.steps * world.plan.step_size.lanes - 1)
    assert samples <= sum(map(len, reads)) <= 8 * samples


def test_the_fillers_of_a_rare_shape_are_not_searched_for(monkeypatch):
    searches = record_calls(monkeypatch, fillers, "_search")
    plan = World(many_shapes(2_000), batch_size=(4,)).plan
    (last,) = plan.whole_step(Position(), plan.steps(Position()) - 1)
    assert last.valid.sum() == 1 and len(set(last.samples)) == 4
    assert not searches


@pytest.mark.parametrize(
    ("sync", "expected"), [(True, "63ad423c629d74c2"), (False, "5c48d9d13f21fc01")]
)
def test_many_shapes_keep_the_released_order_through_a_rescale(sync, expected):
    """The digests are of what release 0.1.0 plans. Checkpoints point into it."""
    population = many_shapes(3_000)
    before, cut = World(population, (2,), 2, sync=sync).batches(Position(1), 300)
    after, _ = World(population, (3,), 2, sync=sync).batches(cut)
    assert sorted(valid_rows(before + after)) == list(range(3_000))
    assert hashlib.sha256(str(rows(before + after)).encode()).hexdigest()[:16] == expected


@pytest.mark.parametrize("buckets", [None, "stored"])
@pytest.mark.parametrize("quota", [600, 900])
def test_a_resume_plans_each_earlier_segment_once(monkeypatch, buckets, quota):
    replans = record_calls(monkeypatch, Segment, "rest")
    population = population_of(photo_sizes(np.random.default_rng(0), 600) // 400, buckets)
    (schedule,) = World(population, sources=(Share("", 600, quota, 8),)).ranks
    earlier = tuple((Fraction(3), StepSize((size,))) for size in (2, 3, 5))
    position = schedule.after(Position(2, Fraction(3), StepSize((6,)), earlier), 0)
    schedule.length(position)  # as len(loader) does, before the first batch
    schedule.planned(position)
    schedule.planned(schedule.after(position))
    assert len(replans) == 4


def test_validation_does_not_go_through_idle_ranks():
    ranks = 10**12
    first, last = (
        ValPlan(Population.ungrouped(5), batch_sizes=(2,), rank=rank, world_size=ranks)
        for rank in (0, ranks - 1)
    )
    assert first.steps == last.steps == 1
    assert not first.step(0).valid.any()
    assert last.step(0).valid.all() and last.step(0).samples.tolist() == [4]
