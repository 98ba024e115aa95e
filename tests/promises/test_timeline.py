"""The promises over a timeline's changes."""

import io
import itertools
import json
import os
import zlib
from collections import Counter

import numpy as np
import pytest
from PIL import Image
from support import valid_keys, write_tar
from support.views import PICTURES, Run, by_key, dataset, visits

import shardpipe as sp
from shardpipe.schedule.resuming import resume_position
from shardpipe.stream.base import cursor_of


@pytest.fixture(scope="module")
def old(tmp_path_factory):
    return dataset(tmp_path_factory.mktemp("old"), range(60))


@pytest.fixture(scope="module")
def new(tmp_path_factory):
    """Other shards, in another order, with two thirds of the old samples."""
    return dataset(tmp_path_factory.mktemp("new"), range(99, 19, -1), per_shard=25)


def random_view(rng, old, new):
    """A view, and the visits of its epoch."""
    data = (old, new)[rng.integers(2)]
    data = data.where(rng.random(len(data)) < rng.choice([0.3, 0.9, 1]))
    counts = rng.integers(0, 4, len(data)) if rng.random() < 0.4 else 1
    return data.repeat(counts), by_key(data, counts)


def random_timeline(rng, old, new):
    def entry():
        if rng.random() < 0.5:
            return random_view(rng, old, new)[0]
        names = rng.permutation(list("abc"))[: rng.integers(1, 4)].tolist()
        own = {"a": old.where("n < 9"), "b": new.repeat(0.7), "c": random_view(rng, old, new)[0]}
        return sp.Mix(
            {n: (own[n], int(rng.integers(1, 4))) for n in names}, int(rng.integers(20, 70))
        )

    return {0: entry()} | {int(step): entry() for step in rng.integers(1, 24, 4)}


@pytest.mark.parametrize("seed", range(16))
def test_the_rest_of_the_epoch_is_the_new_visits_less_those_given(old, new, seed):
    rng = np.random.default_rng(seed)
    arguments = {"buckets": [None, 16, "stored"][seed % 3], "seed": seed}
    entries, state, given, epoch = {}, None, Counter(), 0
    for _ in range(5):
        step = Run(sp.Timeline(entries), state, **arguments).loader.step if state else 0
        entries[step], due = random_view(rng, old, new)
        sizes = {"batch_size": int(rng.integers(1, 7)), "sync_buckets": rng.random() < 0.6}
        run = Run(sp.Timeline(entries), state, world_size=1 + seed % 2, **sizes, **arguments)
        assert run.loader.step == step
        if run.loader.epoch != epoch:
            assert not due - given
            given, epoch = Counter(), run.loader.epoch
        start, length = run.state(), len(run.loader)
        steps = run.rest_of_epoch()
        assert visits(steps) == due - given and len(steps) <= length
        assert all(key in due for rows, _ in steps for key, *_ in rows)  # the fillers too
        if seed % 4 == 0:
            assert visits(run.rest_of_epoch()) == due

        for loader in run.loaders:
            loader.load_state_dict(start)
        given += visits(run.steps(int(rng.integers(1, len(steps) + 1))))
        state = json.loads(json.dumps(run.state()))
        if run.loader.epoch != epoch:
            given, epoch = Counter(), run.loader.epoch


@pytest.mark.parametrize("seed", range(6))
def test_any_ranks_and_any_restarts_give_the_same_run(old, new, seed):
    entries = random_timeline(np.random.default_rng(seed), old, new)
    arguments = {"buckets": [None, 16][seed % 2], "global_batch_size": 6}
    whole = Run(sp.Timeline(entries), batch_size=6, **arguments)
    keys, length = list(whole.state()), len(whole.loader)
    expected, state = whole.steps(28), None
    assert length == sum(epoch == 0 for _, epoch in expected)
    for step in range(0, 28, 1 + seed % 2):
        count = 1 + seed % 2
        # The entries that have not begun are unknown, as to a user who appends them one by one.
        known = sp.Timeline({at: own for at, own in entries.items() if at < step + count})
        run = Run(known, state, 3, 1 + step // 2 % 2, **arguments)
        assert run.loader.step == step and run.steps(count) == expected[step : step + count]
        state = run.state()
        assert list(state) == keys
    skipping = Run(sp.Timeline(entries), batch_size=6, **arguments)
    skipping.loader.skip(27)
    assert skipping.step() == expected[27] and skipping.state() == whole.state()


@pytest.mark.parametrize("seed", range(8))
def test_with_new_weights_each_cycle_goes_on_where_it_was(old, new, seed):
    rng = np.random.default_rng(seed)
    sources = {"a": old.where("n < 7"), "b": old.where("n >= 7"), "c": new.where("n >= 60")}
    entries = {}
    for step in [0, *rng.integers(1, 30, 5).tolist()]:
        weights = dict(zip(sources, rng.permutation([int(rng.integers(2)), 1, 5]), strict=True))
        entries[step] = sp.Mix({n: (sources[n], int(w)) for n, w in weights.items()}, 36)
    entries[31] = sp.Mix({name: (own, 1) for name, own in sources.items()}, 36)
    run = Run(sp.Timeline(entries), buckets=[None, 16][seed % 2], seed=seed)
    steps = run.steps(45) + run.rest_of_epoch() + run.rest_of_epoch()
    for name, source in sources.items():
        counts = [visits(steps, name)[key] for key in source.keys()]  # noqa: SIM118 (no dict)
        assert max(counts) - min(counts) <= 1
    last = run.rest_of_epoch()
    assert [visits(last, name).total() for name in sources] == [12, 12, 12]


@pytest.mark.parametrize("seed", range(8))
def test_new_weights_hold_from_their_step(old, new, seed):
    rng = np.random.default_rng(seed)
    sources = {"a": old.where("n < 30"), "b": old.where("n >= 30"), "c": new.where("n >= 60")}
    steps = [0, *sorted(rng.choice(range(1, 30), 1 + seed % 3, replace=False).tolist())]
    weights = [rng.permutation([1, 3 + n, 9]).tolist() for n in range(len(steps))]
    mixes = (
        sp.Mix(dict(zip(sources, zip(sources.values(), w, strict=True), strict=True)), 160)
        for w in weights
    )
    timeline = sp.Timeline(dict(zip(steps, mixes, strict=True)))
    run = Run(timeline, buckets=[None, 16][seed % 2], seed=seed)
    epoch = run.rest_of_epoch()
    assert visits(epoch).total() == 160
    rest = epoch[steps[-1] :]
    for name, weight in zip(sources, weights[-1], strict=True):
        due = visits(rest).total() * weight / sum(weights[-1])
        assert abs(visits(rest, name).total() - due) < 1.5  # quotas are rounded too


def test_a_source_that_is_replaced_keeps_its_weight(old, new):
    def mix(data):
        return sp.Mix({"a": (data, 1), "b": (old.where("n >= 30"), 3)}, epoch_size=160)

    run = Run(sp.Timeline({0: mix(old.where("n < 30")), 20: mix(new.where("n >= 60"))}))
    rest = run.rest_of_epoch()[20:]
    assert visits(rest, "a").total() / visits(rest).total() == pytest.approx(0.25, abs=0.06)


def test_the_same_mix_again_changes_no_visit_of_the_epoch(old, new):
    more = new.where("n >= 60")
    mix = sp.Mix({"a": (old, 60), "b": (more, 40)})
    run = Run(sp.Timeline({0: mix, 7: mix, 16: mix}))
    assert visits(run.rest_of_epoch()) == by_key(old, 1) + by_key(more, 1)


def test_workers_that_straddle_an_earlier_releases_change_take_one_rule(old, new):
    """A checkpoint at the change's own step holds one worker's state from after it."""
    mixes = (sp.Mix({"a": (old, weight), "b": (new, 1)}) for weight in (1, 5))
    run = Run(sp.Timeline(dict(zip((0, 6), mixes, strict=True))))
    cursor = cursor_of(run.loader.stream)
    for ahead, kept in (1, False), (2, True):
        run.loader.skip(6 + ahead - run.loader.step)
        state = run.state() | {"worker": [1, 2]}
        state["selection"] = state["selection"].replace("=", ":")
        source = cursor.source
        position = resume_position(
            state, False, source.identity(), source.entries, cursor.schedule(), ""
        )
        assert position.changes[-1].first_rules == kept


def test_a_takedown_in_a_mix_keeps_the_shares_and_the_cycle(old, new):
    def mix(data):
        return sp.Mix({"a": (data, 1), "b": (new.where("n >= 60"), 1)}, epoch_size=16)

    rest = old.where("n >= 5")
    run = Run(sp.Timeline({0: mix(old), 10: mix(rest)}))
    before, after = run.steps(10), run.steps(14)
    assert not any(key < "00005" for rows, _ in after for key, *_ in rows)
    assert set(visits(before + after, "a").values()) == {1}
    assert 8 <= visits(before[8:] + after[:2], "a").total() <= 10


def test_a_plain_source_may_become_part_of_a_mix(old, new):
    more = new.where("n >= 60")
    run = Run(sp.Timeline({0: old, 7: sp.Mix({"old": (old, 60), "new": (more, 40)})}))
    steps = run.rest_of_epoch()
    assert [visits(steps[7:], name).total() for name in ("old", "new")] == [43, 29]
    counts = visits(steps)
    assert {counts[key] for key in by_key(old, 1)} == {1, 2}  # its cycle goes on
    assert set(visits(steps, "new").values()) == {1}


@pytest.mark.parametrize("in_a_mix", [False, True])
def test_a_small_png_with_other_pixels_is_another_sample(tmp_path, in_a_mix):
    def manifest(name, png):
        tar = write_tar(tmp_path / f"{name}.tar", {f"{n}.png": png for n in range(8)})
        return sp.build_manifest(tar, tmp_path / f"{name}.json")

    seen = {}
    for seed in itertools.count():  # a few hundred give two with one size and CRC-32
        pixels = np.random.default_rng(seed).integers(0, 256, (4, 4), np.uint8)
        Image.fromarray(pixels).save(file := io.BytesIO(), "PNG", compress_level=0)
        png = file.getvalue()
        if (twin := seen.setdefault((len(png), zlib.crc32(png)), png)) != png:
            break
    first, second = manifest("first", twin), manifest("second", png)
    run = Run(sp.Timeline({0: first, 1: sp.Mix({"a": (second, 1)}) if in_a_mix else second}))
    assert visits(run.rest_of_epoch()[1:]).total() == 8


def test_what_makes_a_sample_the_same(tmp_path):
    def manifest(name, *shards, join=None):
        tars = [write_tar(tmp_path / f"{name}{n}.tar", own) for n, own in enumerate(shards)]
        return sp.build_manifest(tars, tmp_path / f"{name}.json", join=join)

    twin, others = {"twin.txt": b"t"}, {"same.txt": b"s", "edited.txt": b"1", "named.txt": b"n"}
    with pytest.warns(UserWarning):
        first = manifest("first", twin | others, twin, {f"{n}.txt": b"" for n in range(3)})
        extra = {"more": [write_tar(tmp_path / f"j{n}.tar", {"same.cls": b"1"}) for n in range(3)]}
        changed = {"same.txt": b"s", "edited.txt": b"2", "renamed.txt": b"n"}
        second = manifest("second", twin | changed, twin, twin | {"last.txt": b""}, join=extra)
    for seed in range(5):
        run = Run(sp.Timeline({0: first, 7: second}), batch_size=1, seed=seed)
        given = visits(run.steps(7))
        expected = Counter(
            twin=3 - given["twin"], same=1 - given["same"], edited=1, renamed=1, last=1
        )
        assert visits(run.rest_of_epoch()) == +expected


def test_real_batches_after_a_takedown_whose_shard_is_gone(tmp_path):
    data = dataset(tmp_path, range(30), per_shard=10)
    arguments = {"batch_size": 4, "buckets": 16}
    with sp.Loader(sp.TrainStream(data, **arguments), num_workers=0) as loader:
        seen, state = valid_keys(loader.batches(3)), loader.state_dict()
    os.remove(tmp_path / "part-1.tar")
    rest = data.exclude(f"{n:05}" for n in range(10, 20))
    timeline = sp.Timeline({0: tmp_path / "part.json", 3: rest})
    with sp.Loader(sp.TrainStream(timeline, **arguments), num_workers=1) as loader:
        loader.load_state_dict(state)
        assert sorted(valid_keys(loader)) == sorted(set(rest.keys()) - set(seen))
        assert loader.epoch == 1 and sorted(valid_keys(loader)) == rest.keys()


def test_a_spare_is_never_a_sample_that_was_taken_down(tmp_path):
    members = {f"{n}.jpg": PICTURES[0] for n in range(12)}
    manifest = sp.build_manifest(write_tar(tmp_path / "a.tar", members), tmp_path / "a.json")
    timeline = sp.Timeline({0: manifest, 1: sp.Dataset(manifest).keep(["1", "2", "3"])})

    def transform(sample):
        return 1 / (sample["__key__"] != "1") and sample

    stream = sp.TrainStream(timeline, batch_size=2, on_error="skip", transform=transform)
    with sp.Loader(stream, num_workers=0) as loader:
        batches = list(loader.batches(9))
    assert {key for batch in batches[1:] for key in batch["__key__"]} == {"2", "3"}


def test_the_step_is_counted_over_epochs_rescales_and_phases(old, new):
    run = Run(old, batch_size=10)
    run.steps(6 + 2)
    run = Run(old, run.state(), batch_size=10, global_batch_size=20)
    run.loader.skip(2 * 2 + 2 * 3 + 1)  # the rest of epoch 1, epoch 2, and half a step
    assert (run.loader.step, run.loader.epoch) == (13, 3)
    run = Run(old, run.state(), batch_size=25)
    assert run.loader.step == 13 and len(run.rest_of_epoch()) == 2
    state, run = run.state(), Run(sp.Timeline({0: old, 2: old.repeat(2), 9: new}), batch_size=40)
    run.loader.load_state_dict(state, new_phase=True)
    assert run.loader.step == 15 and visits(run.rest_of_epoch()) == by_key(new, 1)
    assert Run(run.loader.stream.source, run.state()).loader.step == 17


@pytest.mark.filterwarnings("ignore:.*mostly fillers")
def test_a_state_of_the_first_release_gets_a_step_and_takes_a_change(old, new):
    mix = sp.Mix({"a": (old, 1), "b": (new, 2)}, epoch_size=30)
    for source, buckets in (old, None), (mix, "stored"):
        run = Run(source, buckets=buckets)
        run.loader.skip(50)
        state = run.state()
        released = state | {"format": 1, "selection": state["selection"][:16]}
        assert Run(source, released, batch_size=7, buckets=buckets).loader.step == 50
        timeline = sp.Timeline({0: source, 52: new})
        first, second = (Run(timeline, own, buckets=buckets) for own in (state, released))
        assert first.steps(5) == second.steps(5) and first.state() == second.state()


def test_a_state_that_does_not_fit_names_the_entry(old, new):
    entries = {0: old, 3: new, 6: old.repeat(2)}
    run = Run(sp.Timeline(entries))
    run.steps(8)
    for changed, message in [
        (entries | {3: new.repeat(2)}, "other samples, repeats or weights in the entry at step 3"),
        (entries | {7: new}, "an entry at step 7, which that run did not have"),
        ({0: old, 6: entries[6]}, "lacks the entry at step 3"),
        ({0: old}, r"lacks the entry at step 3.*\{0: old_source, 3: \.\.\., 6: \.\.\., 8: new"),
        (entries | {0: new}, "the entry at step 0 differs"),
    ]:
        with pytest.raises(sp.ShardpipeError, match=message):
            Run(sp.Timeline(changed), run.state())
    assert Run(sp.Timeline(entries | {8: new, 99: old}), run.state()).loader.step == 8


def test_changed_data_is_refused_with_the_line_that_would_do_it(old, manifest):
    run = Run(old)
    run.steps(17)
    with pytest.raises(sp.ShardpipeError) as error:
        Run(manifest, run.state())
    assert f"Timeline({{0: old_source, 17: {str(manifest)!r}}})" in str(error.value)


def test_a_timeline_may_have_many_changes(tmp_path):
    data = dataset(tmp_path, range(12))
    views = data, data.where("n > 2")
    timeline = sp.Timeline({step: views[step % 2] for step in range(120)})
    run = Run(timeline)
    run.loader.skip(len(timeline.entries) - 2)
    assert len(json.dumps(state := run.state())) > 1500
    assert Run(timeline, state).steps(4) == run.steps(4)


@pytest.mark.parametrize(
    "history",
    ["x", "3:abcde", "@4 3:abc", "5+9 @4 12:abcde", pytest.param("@4 3:abcde " * 9000, id="long")],
)
def test_a_damaged_history_is_refused(old, history):
    state = Run(old).state()
    with pytest.raises(sp.ShardpipeError, match="damaged"):
        Run(old, state | {"selection": f"{state['selection']} {history}"})


def test_wrong_timelines(old, tmp_path):
    for entries, message in [
        ([old], r"takes \{step: source\}"),
        ({1: old}, "an entry at step 0"),
        ({0: old, 1.5: old}, "whole number"),
        ({0: old, 5: "train-{0..9}.tar"}, "step 5 has 'train-.*a manifest, a Dataset"),
        ({0: sp.Mix({"a": (tmp_path, 1)})}, "a manifest, a Dataset"),
    ]:
        with pytest.raises(sp.ShardpipeError, match=message):
            sp.Timeline(entries)
    with pytest.raises(sp.ShardpipeError, match="is for training"):
        sp.ValStream(sp.Timeline({0: old}), batch_size=1)
    with pytest.raises(sp.ShardpipeError, match="A Mix cannot hold a Timeline"):
        Run(sp.Mix({"a": (sp.Timeline({0: old}), 1)}))
