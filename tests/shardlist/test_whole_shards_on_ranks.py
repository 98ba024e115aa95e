"""The promises hold on two real ranks, under every kind of DataLoader."""

import pickle
from collections import Counter

import pytest
import shardlist_ranks
from shardlist_ranks import EPOCHS, LOADERS, SAMPLES, SHARDS
from support import torchrun, valid_keys
from support.shardlists import RATIOS, names, same, write_ratios

from shardpipe.storage.files import lock_file

ALL = [f"square-{n:03}" for n in range(3)] + [f"wide-{n:03}" for n in range(9)]
each_loader = pytest.mark.parametrize("loader", LOADERS)


@pytest.fixture(scope="module")
def seen(tmp_path_factory, worker_id):
    """`seen(loader, case)[epoch][worker]`. One launch serves all of pytest's processes."""
    base = tmp_path_factory.getbasetemp()
    folder = (base if worker_id == "master" else base.parent) / "whole-shards"
    with lock_file(folder.with_suffix(".lock")):
        if not folder.exists():
            write_ratios(folder, wide=9, square=3, samples=SAMPLES)
            torchrun(2, shardlist_ranks.__file__, folder)
    ranks = [pickle.loads((folder / f"rank{rank}.pickle").read_bytes()) for rank in range(2)]
    return lambda loader, case: [
        [
            cases[case]
            for pair in zip(*(r[loader][epoch] for r in ranks), strict=True)
            for cases in pair
        ]
        for epoch in range(EPOCHS)
    ]


@each_loader
def test_each_pass_of_each_epoch_holds_every_shard_once_in_a_new_order(seen, loader):
    orders = []
    for workers in seen(loader, "shards"):
        assert len(workers) == 2 * max(1, LOADERS[loader][0])
        share = SHARDS // len(workers)
        for start in range(0, SHARDS, share):
            order = [name for items in workers for name in names(items[start : start + share])]
            assert sorted(order) == ALL
            orders.append(tuple(order))
    assert len(set(orders)) == len(orders)


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("none", "1 forked"),
        ("none", "1 spawned, persistent"),
        ("2 forked", "2 forked, persistent"),
        ("2 forked", "2 spawned"),
    ],
)
def test_a_seed_and_a_topology_give_the_same_batches_however_workers_start(seen, first, second):
    assert seen(first, "shards") == seen(second, "shards")
    one, other = (
        [batch for workers in seen(loader, "batches") for batches in workers for batch in batches]
        for loader in (first, second)
    )
    assert len(one) == len(other) >= 24
    assert all(map(same, one, other))


@each_loader
def test_every_worker_and_epoch_has_full_batches_of_its_own(seen, loader):
    runs = [batches for workers in seen(loader, "batches") for batches in workers]
    assert len({tuple(valid_keys(batches)) for batches in runs}) == len(runs)
    assert {batch["image"].shape for batches in runs for batch in batches} == {
        (4, 3, 24, 40),
        (4, 3, 32, 32),
    }


@each_loader
def test_a_finite_list_gives_everything_once_and_in_order(seen, loader):
    stored = ALL[3:] + ALL[:3]
    for workers in seen(loader, "finite"):
        assert list(map(names, workers)) == [stored[i :: len(workers)] for i in range(len(workers))]
    for workers in seen(loader, "finite batches"):
        keys = [key for batches in workers for key in valid_keys(batches)]
        assert len(keys) == len(set(keys)) == SHARDS * SAMPLES


@each_loader
def test_one_shard_keeps_every_worker_busy_with_a_warning_on_each_rank(seen, loader):
    workers = seen(loader, "one shard")[0]
    assert all(names(items) == ["wide-000"] * 3 for items in workers)
    warned = [any("are shared" in line for line in lines) for lines in seen(loader, "warnings")[0]]
    assert warned == [True, True, False, False][: len(workers)]


@each_loader
def test_with_one_bucket_a_worker_plain_batching_collates(seen, loader):
    workers = seen(loader, "one bucket")[0]
    teams = Counter()
    for batches in workers:
        (ratio,) = {ratio for _, ratios in batches for ratio in ratios}
        assert {images.shape for images, _ in batches} == {(6, *RATIOS[ratio][::-1], 3)}
        teams[ratio] += 1
    assert teams == {"16:9": len(workers) - 1, "1:1": 1}
    distorted = any("distorts the mix" in line for line in seen(loader, "warnings")[0][0])
    assert distorted == (len(workers) == 2)
