"""Every shard once in each pass, over all workers, in an order that counts itself."""

import copy
import pickle
import warnings
from collections import Counter
from itertools import chain, islice, pairwise
from pathlib import Path

import numpy as np
import pytest
from support import sample, write_tar
from support.shardlists import hands, names

import shardpipe as sp
from shardpipe.shardlist import deal

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def shards(count, name="s"):
    return [f"{name}{number:03}.tar" for number in range(count)]


def stems(count, name="s"):
    return [Path(shard).stem for shard in shards(count, name)]


def dealt(sizes, workers, passes, key=0):
    """[pass][worker] is a list of shards."""
    table = [[[] for _ in range(workers)] for _ in range(passes)]
    for worker in range(workers):
        for number, hand in deal.passes(np.array(sizes), worker, workers, key, 0, 0):
            if number >= passes:
                break
            table[number][worker] = hand.tolist()
    return table


def index(folder, sizes, name="s"):
    urls = [
        write_tar(
            folder / shard, {k: v for n in range(size) for k, v in sample(n, shard[:-4]).items()}
        )
        for shard, size in zip(shards(len(sizes), name), sizes, strict=True)
    ]
    return sp.build_manifest(urls, folder / f"{name}.json", workers=1)


def test_items_carry_the_url_and_the_name_of_the_group(tmp_path):
    source = {"16:9": f"{tmp_path}/w{{0..1}}.tar", "1:1": [tmp_path / "s.tar"]}
    assert list(sp.ShardList(source, infinite=False)) == [
        {"url": f"{tmp_path}/w0.tar", "bucket": "16:9"},
        {"url": f"{tmp_path}/w1.tar", "bucket": "16:9"},
        {"url": f"{tmp_path}/s.tar", "bucket": "1:1"},
    ]
    item = next(iter(sp.ShardList("/s.tar")))
    assert item == {"url": "/s.tar", "bucket": None}
    assert b"shardpipe" not in pickle.dumps(item)


def test_a_pass_holds_every_shard_once_for_any_counts():
    rng = np.random.default_rng(0)
    for case in range(150):
        count, workers = map(int, rng.integers(1, 20, 2))
        sizes = rng.integers(1, 100, count) if case % 2 else np.ones(count, int)
        for table in dealt(sizes, workers, 4, key=case):
            assert sorted(chain(*table)) == list(range(count))
            loads = [sizes[hand].sum() for hand in table]
            assert max(loads) - min(loads) <= sizes.max()
            assert all(table) or count < workers
        once = [deal.in_order(sizes, worker, workers).tolist() for worker in range(workers)]
        assert sorted(chain(*once)) == list(range(count))
        assert all(hand == sorted(hand) for hand in once)


def test_ranks_that_do_not_talk_share_out_each_pass():
    dealt = hands(shards(12), 4, count=9, seed=3)
    for start in 0, 3, 6:
        assert sorted(chain(*(hand[start : start + 3] for hand in dealt))) == stems(12)


def test_the_order_is_pinned():
    # A run that starts at a given pass relies on it, in whichever release it goes on.
    assert hands(shards(4), 2, count=4, seed=0) == [
        ["s000", "s003", "s001", "s003"],
        ["s001", "s002", "s000", "s002"],
    ]


@pytest.mark.parametrize(("count", "workers"), [(2, 1), (2, 2), (3, 1), (3, 2), (2, 4), (8, 4)])
def test_no_pass_repeats_the_last_however_few_the_shards(count, workers):
    for key in range(20):
        assert all(a != b for a, b in pairwise(dealt([1] * count, workers, 6, key)))


@pytest.mark.parametrize("sizes", [[1] * 2, [1] * 3, [1] * 4, [1] * 9, range(10, 19)], ids=str)
def test_every_shard_comes_to_every_worker(sizes):
    table = dealt(sizes, 4, 80)
    for worker in range(4):
        assert set(chain(*(hands[worker] for hands in table))) == set(range(len(sizes)))


def test_odd_shards_go_round_so_that_no_worker_falls_behind():
    table = dealt([1] * 10, 4, 6)
    assert [sum(len(hands[worker]) for hands in table) for worker in range(4)] == [15] * 4


def test_seeds_are_not_each_others_passes():
    first, second = (names(sp.ShardList(shards(30), seed=seed), 60) for seed in (0, 1))
    assert len({tuple(order) for order in (first[:30], first[30:], second[:30], second[30:])}) == 4


def test_a_run_can_start_at_a_given_pass():
    whole, later = hands(shards(7), 3, 14), hands(shards(7), 3, 7, start_pass=3)
    assert later == [hand[7:] for hand in whole]


def test_each_iterator_has_passes_of_its_own():
    source = sp.ShardList(shards(30))
    orders = [names(source, 60) for _ in range(3)]
    assert len({tuple(order[at : at + 30]) for order in orders for at in (0, 30)}) == 6
    copies = copy.deepcopy(source), pickle.loads(pickle.dumps(source))
    assert names(copies[0], 30) == names(copies[1], 30) == names(source, 30)


def test_with_fewer_shards_than_workers_all_work_and_are_warned():
    with pytest.warns(UserWarning, match="Shards are shared: with 6 workers for 2 shards"):
        dealt = hands(shards(2), 6, count=5)
    for step in zip(*dealt, strict=True):
        assert Counter(step) == {"s000": 3, "s001": 3}


def test_a_finite_list_gives_every_shard_once_in_order_each_time():
    source = sp.ShardList(shards(5)[::-1], infinite=False, seed=7)
    assert names(source) == names(source) == stems(5)[::-1]
    assert hands(shards(3), 2, infinite=False) == [["s000", "s002"], ["s001"]]
    assert hands(shards(1), 2, infinite=False) == [["s000"], []]


def test_a_manifests_counts_balance_the_deal(tmp_path):
    sizes = [1, 1, 1, 6, 1, 1, 1]
    manifest = index(tmp_path, sizes)
    level = [["s000", "s001", "s002", "s004", "s005", "s006"], ["s003"]]
    assert sorted(hands(manifest, 2, infinite=False)) == level
    sources = [iter(sp.ShardList(manifest, rank=rank, world_size=2)) for rank in range(2)]
    for _ in range(8):
        firsts = [names(source, 1) for source in sources]
        both = [
            first + names(source, 0 if first == ["s003"] else 5)
            for first, source in zip(firsts, sources, strict=True)
        ]
        assert sorted(map(sorted, both)) == level


def test_members_joined_from_other_tars_are_refused(tmp_path):
    main = write_tar(tmp_path / "main.tar", sample(0))
    column = write_tar(tmp_path / "column.tar", {"00000.txt": b"better"})
    manifest = sp.build_manifest(main, tmp_path / "a.json", join={"new": column}, workers=1)
    with pytest.raises(sp.ShardpipeError, match=r"takes new\.txt from other tars"):
        sp.ShardList(manifest)


def buckets_of(source, workers, count=20, **options):
    lists = (
        sp.ShardList(source, one_bucket_per_worker=True, rank=rank, world_size=workers, **options)
        for rank in range(workers)
    )
    seen = [{item["bucket"] for item in islice(items, count)} for items in lists]
    assert all(len(buckets) == 1 for buckets in seen)
    return Counter(chain(*seen))


def test_workers_go_to_buckets_by_share_of_the_data():
    source = {"a": shards(20, "a"), "b": shards(8, "b"), "c": shards(4, "c")}
    assert buckets_of(source, 8) == {"a": 5, "b": 2, "c": 1}
    dealt = hands(source, 8, count=4, one_bucket_per_worker=True)
    assert sorted(chain(*dealt)) == stems(20, "a") + stems(8, "b") + stems(4, "c")


def test_manifests_share_out_workers_by_samples(tmp_path):
    source = {"a": index(tmp_path, [3] * 3, "a"), "b": index(tmp_path, [1] * 3, "b")}
    assert buckets_of(source, 4) == {"a": 3, "b": 1}


def test_every_bucket_has_a_worker_and_every_worker_a_shard():
    rng = np.random.default_rng(1)
    for _ in range(300):
        counts = rng.integers(1, 9, rng.integers(1, 6))
        shares = (counts * rng.integers(1, 1000, len(counts))).tolist()
        workers = int(rng.integers(len(counts), 40))
        teams = deal.apportion(shares, counts.tolist(), workers)
        assert sum(teams) == workers and min(teams) >= 1
        assert all(teams <= counts) if workers <= counts.sum() else all(teams >= counts)


def test_a_finite_list_of_single_buckets_shares_nothing():
    source = {"a": shards(3, "a"), "b": shards(1, "b")}
    for workers in 2, 3, 7:
        dealt = hands(source, workers, infinite=False, one_bucket_per_worker=True)
        assert sorted(chain(*dealt)) == stems(3, "a") + stems(1, "b")
        assert ["b000"] in dealt


def test_a_distorted_mix_is_warned_of_with_its_figures():
    figures = r"'b' is 2\.0% of the data on 1 of 8 workers, so it is seen 6\.25 times"
    with pytest.warns(UserWarning, match=figures):
        assert buckets_of({"a": shards(49, "a"), "b": shards(1, "b")}, 8) == {"a": 7, "b": 1}
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        buckets_of({"a": shards(6, "a"), "b": shards(5, "b")}, 2)  # off by exactly a tenth


def test_fewer_workers_than_buckets_is_an_error():
    source = {name: shards(2, name) for name in "abc"}
    with pytest.raises(sp.ShardpipeError, match=r"3 buckets \(a, b, c\).* have 2.*num_workers=2"):
        buckets_of(source, 2)


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        ({}, {}, "names no shard"),
        ({"1:1": []}, {}, "Group '1:1': The source is empty"),
        ({"a": "x.tar", "b": "x.tar"}, {}, "x.tar is listed under 'a' and 'b'"),
        (["a.json", "b.json"], {}, "one manifest or a list of tars"),
        ("pipe:cat a.tar", {}, "would run a shell command"),
        ("absent.json", {}, "Cannot read the manifest"),
        ("x.tar", {"one_bucket_per_worker": True}, "needs the shards by aspect ratio"),
        ("x.tar", {"start_pass": -1}, "start_pass must be at least 0"),
        ("x.tar", {"start_pass": 1, "infinite": False}, "only one pass"),
        ("x.tar", {"seed": None}, "seed must be a whole number"),
        ("x.tar", {"infinite": "no"}, "infinite must be True or False"),
        ("x.tar", {"rank": 2, "world_size": 2}, "outside a world of size 2"),
    ],
)
def test_bad_arguments_are_refused_at_once(source, options, message):
    with pytest.raises(sp.ShardpipeError, match=message):
        sp.ShardList(source, **options)
