"""The promises under `Packs`: on any ranks, resumed, rescaled, mixed, and with faults."""

import json
import pickle
from collections import Counter
from itertools import groupby, islice

import numpy as np
import pytest
import torch
from support import ROOT, picture, valid_keys, write_tar
from support.groups import npy, size_of, write_damaged, write_tokens
from support.views import Run, visits

import shardpipe as sp
from shardpipe.stream.base import cursor_of

pytestmark = pytest.mark.filterwarnings("ignore:.*left out")

BUDGET = 48
FIELDS = {"tokens": sp.Field("npy", collate="concat")}
PACKED = {"buckets": sp.Packs("tokens", BUDGET), "fields": FIELDS}


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    """Two datasets. The first has an empty sample, one of the budget, and one that is too long."""
    folder, lengths = tmp_path_factory.mktemp("packs"), np.random.default_rng(0).integers(1, 30, 90)
    first = write_tokens(folder, [*lengths[:70], 0, BUDGET, BUDGET + 1])
    return sp.Dataset(first), sp.Dataset(write_tokens(folder, lengths[70:], "more"))


def usable(dataset):
    return Counter(key for key in dataset.keys() if size_of(key) <= BUDGET)  # noqa: SIM118 (no dict)


class PackedRun(Run):
    """Its steps also say which rows are a pack."""

    def __init__(self, source, state=None, **arguments):
        super().__init__(source, state, **PACKED | arguments)

    def step(self):
        epoch, rows = self.loader.epoch, []
        for _ in range(self.loader.stream.batches_per_step):
            for loader in self.loaders:
                loader.skip(0)
                cursor = cursor_of(loader.stream)
                job = cursor.schedule().job(cursor.position())
                assert job.packing.lengths == list(map(size_of, job.rows.keys))
                packs = [
                    [(row.key, valid, row.source, row.seed) for _, row, valid in own]
                    for _, own in groupby(
                        zip(job.packing.packs, job.rows, job.valid, strict=True), lambda r: r[0]
                    )
                ]
                assert len(packs) == loader.stream.batch_size
                for pack in packs:
                    assert sum(size_of(key) for key, *_ in pack) <= BUDGET
                    assert len({valid for _, valid, *_ in pack}) == 1
                    assert len({key for key, *_ in pack}) == len(pack)
                    rows += [*pack, (None, False, None, "end of a pack")]
                loader.skip(1)
        return rows, epoch


def topology(rng, packs):
    """Any way to divide a global batch."""
    ranks = rng.choice([n for n in (1, 2, 3) if packs % n == 0])
    size = rng.choice([n for n in (1, 2, 3) if packs % (n * ranks) == 0])
    sync = bool(rng.integers(2))
    return {
        "world_size": ranks,
        "batch_size": size,
        "global_batch_size": packs,
        "sync_buckets": sync,
    }


@pytest.mark.parametrize("seed", range(12))
def test_the_promises_hold(data, seed):
    rng, (first, second) = np.random.default_rng(seed), data
    view = first.with_column("n", range(len(first))).where("n >= 30")
    source, due = [
        (first, usable(first)),
        (view.repeat(2), usable(view) + usable(view)),
        (
            sp.Mix({"a": (first, 72), "b": (second, 40)}, 112),
            usable(first) + usable(second) + usable(second),
        ),
        (sp.Timeline({0: view, 1: first}), usable(first)),
    ][seed % 4]
    packs, common = (
        int(rng.choice([1, 2, 4, 6])),
        {"seed": seed, "shuffle": rng.choice(["blocks", "full"])},
    )

    def run(state=None, packs=packs):
        return PackedRun(source, state, **common, **topology(rng, packs))

    whole = run()
    length, steps = whole.loader.stream.steps_per_epoch, whole.rest_of_epoch()
    assert visits(steps) == due and len(steps) == length
    assert all(valid or not key for rows, _ in steps[:-1] for key, valid, *_ in rows)
    assert whole.step()[0] != steps[0][0]

    other, taken = run(), int(rng.integers(1, len(steps)))
    assert other.steps(taken) == steps[:taken]
    assert run(other.state()).rest_of_epoch() == steps[taken:]

    rescaled = run(other.state(), packs=3)
    after = rescaled.steps(1)
    if rescaled.loader.epoch == 0:
        state, rest = rescaled.state(), rescaled.rest_of_epoch()
        assert run(state, packs=3).rest_of_epoch() == rest
        after += rest
    assert visits(steps[:taken] + after) == due


def test_a_rescale_within_an_accumulated_step_loses_nothing(data):
    loader = sp.Loader(sp.TrainStream(data[0], batch_size=1, global_batch_size=4, **PACKED))
    before = list(loader.batches(5))
    rest = PackedRun(data[0], loader.state_dict(), batch_size=3).rest_of_epoch()
    assert Counter(valid_keys(before)) + visits(rest) == usable(data[0])


def test_a_global_batch_of_more_packs_than_there_are_is_filled(data):
    (step,) = PackedRun(data[1], batch_size=8, world_size=3).rest_of_epoch()
    assert visits([step]) == usable(data[1])


@pytest.mark.parametrize("world_size", [1, 3, 30])
def test_validation_counts_each_sample_once(data, world_size):
    means, lengths, keys = sp.Means(), set(), []
    for rank in range(world_size):
        stream = sp.ValStream(data[1], batch_size=2, rank=rank, world_size=world_size, **PACKED)
        batches = list(stream)
        lengths |= {len(batches), len(stream)}
        keys += valid_keys(batches)
        for batch in batches:
            assert batch["pack"].bincount(batch["length"]).max() <= BUDGET
            means.update(batch["valid"], length=batch["length"])
    assert Counter(keys) == usable(data[1]) and len(lengths) == 1
    assert means.compute()["length"] == pytest.approx(np.mean(list(map(size_of, keys))))


def test_a_pickled_stream_gives_the_same_batches(data):
    stream = sp.TrainStream(sp.Mix({"a": (data[0], 1), "b": (data[1], 1)}), batch_size=2, **PACKED)
    ours, theirs = next(iter(pickle.loads(pickle.dumps(stream)))), next(iter(stream))
    assert ours["__key__"] == theirs["__key__"] and ours["tokens"].equal(theirs["tokens"])


def damaged(folder, lengths, bad):
    members = {f"s{i}-{n}.npy": npy(np.arange(n)) for i, n in enumerate(lengths)}
    return write_damaged(folder, members, f"s{bad}-{lengths[bad]}.npy")


@pytest.mark.parametrize("kind", [sp.TrainStream, sp.ValStream])
@pytest.mark.parametrize(
    ("lengths", "spares"),
    [([9, 3, 5, 12, 14, 20, 30, 40], {3, 5}), ([2, 5, 12, 20, 30], set()), ([47, 48, 48], {48})],
    ids=["shorter", "none", "alone in its pack"],
)
def test_a_spare_is_no_longer_or_the_entry_goes(tmp_path, kind, lengths, spares):
    stream = kind(damaged(tmp_path, lengths, 0), batch_size=1, on_error="skip", **PACKED)
    with sp.Loader(stream, num_workers=0) as loader:
        batches = list(loader)
        assert loader.stats()["skipped"] == 1
    assert sorted(map(size_of, valid_keys(batches))) == lengths[1:]
    found = torch.cat([batch["length"][~batch["valid"]] for batch in batches]).tolist()
    assert len(found) == bool(spares) and spares.issuperset(found)
    assert all(0 < len(batch["tokens"]) == batch["cu_seqlens"][-1] <= BUDGET for batch in batches)


def test_precompute_takes_packs_and_gives_what_to_pack_by(tmp_path):
    lengths = [2, 5, 12, 20, 24, 7]  # the first fails, and has no spare
    stream = sp.ValStream(damaged(tmp_path, lengths, 0), batch_size=2, on_error="skip", **PACKED)

    def doubled(batch):
        return {"ids": [own.repeat(2) for own in batch["tokens"].split(batch["length"].tolist())]}

    with pytest.warns(sp.ShardpipeWarning, match="1 of 6 samples failed"):
        stored = sp.precompute(stream, doubled, tmp_path / "out")
    fields = {"ids": sp.Field("ids", collate="concat")}
    batches = list(sp.ValStream(stored, batch_size=1, buckets=sp.Packs("ids", 48), fields=fields))
    assert sorted(map(size_of, valid_keys(batches))) == sorted(lengths[1:])
    for batch in batches:
        assert batch["ids"].tolist() == [
            n for k in batch["__key__"] for n in [*range(size_of(k))] * 2
        ]


def test_images_count_and_a_state_belongs_to_its_lengths(tmp_path):
    members = {"a.npy": npy(np.arange(3)), "b.npy": npy(np.arange(4)), "b.0.jpg": picture(32, 16)}
    members |= {"c.npy": npy(np.arange(5)), "c.0.jpg": picture(16, 16), "c.1.jpg": picture(64, 64)}
    tar = write_tar(tmp_path / "chats.tar", members)

    def stream(budget=16, **limits):
        packs, crop = sp.Packs("tokens", budget), sp.NativeSize(8, **limits)
        fields = FIELDS | {"images": "*.jpg"}
        return sp.TrainStream(tar, batch_size=1, buckets=packs, crop=crop, fields=fields)

    with pytest.warns(sp.ShardpipeWarning, match='1 of 3 .* "c": it is longer than the budget'):
        batch = next(iter(first := stream()))
    assert dict(zip(batch["__key__"], batch["length"].tolist(), strict=True)) == {"a": 3, "b": 12}
    stream().load_state_dict(first.state_dict())
    for other in stream(17), stream(max_pixels=10**6):
        with pytest.raises(sp.ShardpipeError, match="packs of 16, NativeSize"):
            other.load_state_dict(first.state_dict())


def test_a_saved_state_resumes_with_the_same_packs():
    """Never update the state or the keys: if this fails, users' checkpoints have moved."""
    manifest = ROOT / "tests/fixtures/manifest-v1/manifest.json"
    packs, crop, fields = sp.Packs(None, 40), sp.NativeSize(4), {"image": "jpg;png"}
    stream = sp.TrainStream(manifest, batch_size=1, buckets=packs, crop=crop, fields=fields)
    stream.load_state_dict(json.loads((ROOT / "tests/fixtures/state-packs.json").read_text()))
    batches = islice(stream, 2)
    assert [batch["__key__"] for batch in batches] == [["05", "11"], ["04", "09", "08", "00"]]


def test_a_column_gives_lengths_and_a_state_knows_them(data):
    def stream(lengths):
        source = data[1].with_column("n", lengths)
        return sp.TrainStream(source, batch_size=1, buckets=sp.Packs("n", BUDGET), fields=FIELDS)

    lengths = np.array(list(map(size_of, data[1].keys())), float)
    with pytest.raises(sp.ShardpipeError, match="The state was saved with another"):
        stream(lengths + 1).load_state_dict(stream(lengths).state_dict())
    with pytest.raises(sp.ShardpipeError, match="counts whole tokens"):
        stream(lengths + 0.5)
    lengths[:3] = np.nan, -1, np.inf
    with pytest.warns(sp.ShardpipeWarning) as caught, sp.Loader(stream(lengths)) as loader:
        assert sorted(valid_keys(loader)) == sorted(data[1].keys()[3:])
    for warning, reason in zip(caught, ["no single array", "negative", "longer"], strict=True):
        assert reason in str(warning.message)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda _: sp.Packs(8192, "tokens"), "takes the name of a field"),
        (lambda _: sp.Packs("tokens", 0), "budget"),
        (lambda _: sp.Packs("tokens", 1 << 31), "budget is at most"),
        (lambda train: train(buckets=sp.Packs("text", 8)), r'Packs\("text", ...\) names no column'),
        (lambda train: train(buckets=sp.Packs(None, 8)), "such as crop=NativeSize"),
        (
            lambda train: train(buckets=sp.Packs(None, 8), crop=sp.NativeSize(8)),
            "no field is an im",
        ),
        (lambda train: train(batch_size={BUDGET: 1}), "the buckets have none"),
        (lambda train: train(batch_size=1 << 2, buckets=sp.Packs("tokens", 1 << 30)), "cu_seqlens"),
        (lambda _: sp.bucket_batches(sp.Packs("npy", 8), batch_size=1), "planned from an index"),
    ],
)
def test_what_cannot_be_packed_is_refused(data, make, message):
    with pytest.raises(sp.ShardpipeError, match=message):
        make(lambda **changes: sp.TrainStream(data[1], **{"batch_size": 1} | PACKED | changes))
