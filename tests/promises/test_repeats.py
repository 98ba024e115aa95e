"""The promises under `repeat` and `balance`."""

from collections import Counter

import numpy as np
import pytest
from support.plans import World, population_of, valid_rows
from support.views import Run, by_key, dataset, visits

import shardpipe as sp
from shardpipe.plan.position import Position
from shardpipe.plan.sequence import Repeats, Share
from shardpipe.plan.span import separate_repeats


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return dataset(tmp_path_factory.mktemp("repeats"), range(60))


def world(group_of, rates, unit, block=8, **arguments):
    repeats, count = Repeats(np.array(group_of), np.array(rates, float), unit), len(group_of)
    share = Share("", count, round(repeats.mean), block, repeats, alone=True)
    return World(population_of(np.ones((count, 2)), None), sources=(share,), **arguments)


@pytest.mark.parametrize("seed", range(12))
def test_each_sample_is_never_a_whole_visit_from_its_due(data, seed):
    rng = np.random.default_rng(seed)
    rates = rng.choice(
        [[0, 1, 3], [0.1, 0.5, 2.25], [1 / 3, 1.5, 7], rng.random(3) * 3][seed % 4], 60
    )
    arguments = {"buckets": [None, 16, "stored"][seed % 3], "seed": seed}
    run, total = Run(data.repeat(rates), **arguments), Counter()
    for epoch in range(1, 5):
        steps = run.steps(min(2, len(run.loader) - 1))
        arguments |= {"batch_size": int(rng.integers(1, 9)), "sync_buckets": rng.random() < 0.5}
        run = Run(data.repeat(rates), run.state(), world_size=1 + epoch % 2, **arguments)
        steps += run.rest_of_epoch()
        total += visits(steps)
        assert all(abs(total[f"{n:05}"] - epoch * rates[n]) < 1 for n in range(60))
        assert all(rates[int(row[0])] for rows, _ in steps for row in rows)  # no filler either
        seeds = [seed for rows, _ in steps for _, valid, _, seed in rows if valid]
        assert len(set(seeds)) == len(seeds)  # so each repeat gets a crop of its own


def test_the_order_is_the_same_on_any_ranks_and_after_any_restart(data):
    view = data.repeat(np.arange(60) % 4 * 0.7)
    expected = Run(view, batch_size=6, buckets=16).steps(25)
    state = None
    for step in range(25):
        ranks = (1, 2, 3)[step % 3]
        run = Run(view, state, 1 + step % 2 * (ranks != 2), ranks, buckets=16, global_batch_size=6)
        assert run.step() == expected[step]
        state = run.state()


def test_a_thousand_classes_have_equal_shares_of_every_epoch(data):
    classes = np.repeat(np.arange(1000), 1 + np.arange(1000) ** 2 % 23)
    np.random.default_rng(0).shuffle(classes)
    sizes, count = np.bincount(classes), len(classes)
    plan, total = world(classes, count / (1000 * sizes), 1000, batch_size=(256,)), 0
    for epoch in range(3):
        turns = plan.epoch(epoch)
        samples = np.array(valid_rows(turns)) % count
        shares = np.bincount(classes[samples])
        assert len(samples) == count and shares.max() - shares.min() == 1
        total += np.bincount(samples, minlength=count)
        assert all(len(set(b.samples[b.valid] % count)) == b.valid.sum() for (b,) in turns)
    assert (np.abs(total - 3 * count / (1000 * sizes[classes])) < 1).all()


def test_balance_through_a_stream(data):
    classes = ["rare"] * 3 + ["some"] * 12 + ["most"] * 45
    run = Run(data.with_column("kind", classes).balance("kind"), batch_size=5)
    for _ in range(2):
        seen = visits(run.rest_of_epoch()).elements()
        assert Counter(classes[int(key)] for key in seen) == dict.fromkeys(classes, 20)


@pytest.mark.parametrize(("samples", "repeats", "batch"), [(20, 10, 4), (8, 9, 8), (9, 5, 7)])
def test_a_small_fine_tune_has_no_sample_twice_in_a_batch(data, samples, repeats, batch):
    view = data.where(f"n < {samples}").repeat(repeats)
    mix = sp.Mix({"own": (view, 1)})
    for source in view, mix:
        for rows, _ in Run(source, batch_size=batch).steps(3 * samples * repeats // batch):
            assert len({key for key, *_ in rows}) == batch


def test_repeats_are_kept_apart_over_many_spans():
    plan = world(1 * (np.arange(6000) % 50 == 0), [2, 100], 1, batch_size=(64,))
    turns = plan.epoch()
    assert plan.plan.segment(Position()).span_steps() < len(turns) / 5
    assert all(len(set(batch.samples % 6000)) == 64 for (batch,) in turns[:-1])


@pytest.mark.parametrize("seed", range(100))
def test_rows_are_moved_apart_whenever_they_can_be(seed):
    """The rows come from batches that have no repeat, so such an order exists."""
    rng = np.random.default_rng(seed)
    batch, batches = rng.integers(2, 7, 2).tolist()
    choices = batch + seed % 3
    sizes = [batch] * batches + [int(rng.integers(batch))]
    samples = rng.permutation(np.concatenate([rng.permutation(choices)[:n] for n in sizes]))
    order = separate_repeats(samples, batch)
    assert sorted(order) == list(range(len(samples)))
    for start in range(0, len(samples), batch):
        assert len(set(own := samples[order[start : start + batch]])) == len(own)


def test_a_view_in_a_mix_keeps_its_counts_over_its_cycles(data):
    first, second = data.where("n < 10"), data.where("n >= 10")
    mix = sp.Mix({"a": (first.repeat(np.arange(10) / 3), 1), "b": (second, 1)}, epoch_size=20)
    run = Run(mix, batch_size=5)
    steps = run.steps(4 * 9)  # 90 visits to "a", which are six cycles of 15
    assert visits(steps, "a") == by_key(first, 2 * np.arange(10))
    assert set(visits(steps, "b").values()) == {1, 2}


def test_validation_len_and_indexing_ignore_repeats(data):
    view = data.where("n < 6").repeat([0, 1, 2, 3, 0.5, 0])
    assert len(view) == 6 and view[5]["txt"] == "5"
    assert [
        b["txt"] for b in sp.ValStream(view, batch_size=9, buckets=None, fields={"txt": "txt"})
    ] == [list("012345")]
