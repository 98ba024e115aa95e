"""A plan that is kept in the cache gives the same batches, and is made once for a machine."""

import errno
import gc
import multiprocessing
import os
import signal
import time
from dataclasses import replace

import numpy as np
import pytest
from support.films import index_films
from support.plans import random_data, random_world, rows

import shardpipe as sp
from shardpipe.plan import train
from shardpipe.plan.position import Position
from shardpipe.plan.train import TrainPlan
from shardpipe.schedule.ledger import VisitLedger
from shardpipe.selection import checks, stored
from shardpipe.selection.samples import Selection
from shardpipe.storage.cache import plans
from shardpipe.storage.cache.eviction import items_in
from shardpipe.storage.cache.folder import Cache
from shardpipe.stream.base import cursor_of

pytestmark = pytest.mark.filterwarnings("ignore:.*(left out|fillers|padding|whole batches)")

WORK = (Selection, "_select"), (TrainPlan, "_counted"), (TrainPlan, "_planned")


@pytest.fixture
def cache(tmp_path, monkeypatch):
    """The folder of plans, which even the smallest dataset now uses."""
    monkeypatch.setenv("SHARDPIPE_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(stored, "MIN_STORED", 0)
    monkeypatch.setattr(plans, "_reported", set())
    monkeypatch.setattr(os, "fsync", lambda _: None)
    return tmp_path / "cache" / "plans"


@pytest.fixture(scope="module")
def data(manifest):
    return sp.Dataset(manifest).with_column("tokens", np.arange(101) * 7 % 23 + 1)


def stream(source, kind=sp.TrainStream, **arguments):
    return kind(source, **{"batch_size": 4, "buckets": 32, "decode": False} | arguments)


def jobs(own, count=30):
    """All that the next batches are made from."""
    cursor = cursor_of(own)
    schedule = cursor.schedule()
    found = map(schedule.job, schedule.positions(cursor.position()))
    pairs = zip(range(count), found, strict=False)
    return [(job.rows.keys, job.rows.seeds, job.valid, job.target, job.packing) for _, job in pairs]


def state_after(own, batches):
    cursor_of(own).skip(batches)
    return own.state_dict()


def forbid_planning(monkeypatch):
    for owner, name in *WORK, (VisitLedger, "at_end"):
        monkeypatch.setattr(owner, name, lambda *_, name=name: pytest.fail(f"{name} ran again"))


def unstored(make):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(stored, "MIN_STORED", 1 << 60)
        return make()


@pytest.mark.parametrize("seed", range(12))
def test_any_plan_is_the_same_through_rescales(cache, seed):
    rng = np.random.default_rng(seed)
    population, sources = random_data(rng)
    store, position = stored.CachedStore(Cache(), "data", "settings"), Position(2)
    for _ in range(3):
        world = random_world(rng, population, sources)
        expected, after = world.batches(position, 3)
        for _ in "made", "mapped":
            assert rows(replace(world, store=store).batches(position, 3)[0]) == rows(expected)
        position = after


CASES = {
    "plain": lambda data: (data, {}),
    "no buckets": lambda data: (data, {"buckets": None, "shuffle": "full"}),
    "view": lambda data: (data.where("tokens > 5"), {"buckets": "stored"}),
    "limit": lambda data: (data, {"buckets": sp.Buckets(["32x32"], max_crop=0.3)}),
    "repeats": lambda data: (data.repeat(1.5), {}),
    "mix": lambda data: (
        sp.Mix({"a": (data.where("tokens < 9"), 2), "b": (data.where("tokens > 8"), 1)}),
        {"buckets": "stored"},
    ),
    "timeline": lambda data: (
        sp.Timeline({0: data.where("tokens < 20"), 33: data.where("tokens > 3")}),
        {},
    ),
    "lengths": lambda data: (data, {"buckets": sp.Buckets.by("tokens", edges=[8, 30])}),
    "packs": lambda data: (data, {"buckets": sp.Packs("tokens", 24)}),
    "function": lambda data: (data, {"fields": {"txt": sp.Field("txt", decode=lambda b: b)}}),
}


@pytest.mark.parametrize("case", CASES)
def test_a_restart_in_a_later_epoch_after_a_rescale_plans_nothing(cache, data, monkeypatch, case):
    def restart():
        source, arguments = CASES[case](data)
        own = stream(source, **arguments | {"batch_size": 3})
        own.load_state_dict(saved)
        return jobs(own, 2), own.steps_per_epoch, own.state_dict()

    source, arguments = unstored(lambda: CASES[case](data))
    saved = unstored(lambda: state_after(stream(source, **arguments), 41))
    assert saved["epoch"] and saved["progress"]
    expected = unstored(restart)
    assert not cache.exists()
    assert restart() == expected
    forbid_planning(monkeypatch)
    assert restart() == expected


@pytest.mark.parametrize("buckets", [32, sp.Packs("tokens", 24)])
def test_a_validation_pass_is_the_same(cache, data, buckets):
    def passes():
        ranks = [{"rank": rank, "world_size": size} for rank, size in [(0, 2), (1, 2), (2, 3)]]
        return [jobs(stream(data, sp.ValStream, buckets=buckets, **own)) for own in ranks]

    assert passes() == unstored(passes)
    assert len(list(cache.glob("*.plan"))) == 3  # the selection, and one for each world size


def test_whatever_changes_the_order_gets_a_plan_of_its_own(cache, data, manifest, tmp_path):
    lengths, packs = np.arange(101) % 9 + 1, sp.Packs("n", 24)
    path, few = tmp_path / "saved.json", data.where("tokens < 3")

    def saved(values):
        data.with_column("n", values).save(path)
        return stream(path, buckets=packs)

    for make in [
        lambda: stream(manifest),
        lambda: stream(manifest, seed=1),
        lambda: stream(manifest, batch_size=5),
        lambda: stream(manifest, shuffle="full"),
        lambda: stream(manifest, buckets=64),
        lambda: stream(manifest, rank=0, world_size=2, sync_buckets=False),
        lambda: stream(data.where("tokens != 2")),
        lambda: stream(data.where("tokens != 3")),
        lambda: stream(data.repeat(2)),
        lambda: stream(data.repeat(3)),
        lambda: stream(sp.Mix({"a": (data, 1), "b": (few, 1)})),
        lambda: stream(sp.Mix({"a": (data, 2), "b": (few, 1)})),
        lambda: stream(data.with_column("n", lengths), buckets=packs),
        lambda: stream(data.with_column("n", lengths[::-1]), buckets=packs),
        lambda: saved(lengths),
        lambda: saved(lengths[::-1]),
    ]:
        assert jobs(make(), 3) == unstored(lambda make=make: jobs(make(), 3))


def test_views_are_made_once_and_kept_apart(cache, data, monkeypatch):
    def views():
        other = data.with_column("tokens", np.arange(101))
        found = [own.where(f"tokens > {least}") for own in (data, other) for least in (5, 9)]
        found += [*data.split(0.3), *data.split(0.3, seed=1), *found[0].split(0.3)]
        return [*found, data.repeat(2), data.repeat(np.arange(101) % 3), data.balance("width")]

    def contents(datasets):
        return unstored(lambda: [jobs(stream(own), 5) for own in datasets])

    expected = contents(unstored(views))
    assert contents(views()) == expected
    monkeypatch.setattr(plans.PlanFile, "_store", lambda *_: pytest.fail("it was made again"))
    assert contents(views()) == expected


def test_windows_are_the_same_and_their_table_is_part_of_the_key(cache, tmp_path):
    def with_scores(*scores):
        table = {"key": films.keys()[:2], "start": [0, 0], "end": [1, 1], "mark": scores}
        return films.windows(table).where("mark > 0")

    def batches():
        buckets = sp.Buckets(["24x16", "16x24"], frames=[1, 5])
        sources = films.windows(), films.windows(length=0.5), with_scores(0, 1), with_scores(1, 0)
        fields = {"video": sp.Video("mp4")}
        return [jobs(stream(own, buckets=buckets, fields=fields), 3) for own in sources]

    films = sp.Dataset(index_films(tmp_path))
    assert batches() == batches() == unstored(batches)


def test_the_checks_of_fields_are_kept_too(cache, manifest, monkeypatch):
    expected = next(iter(stream(manifest, decode=True)))
    for name in "_find_stretched", "_shapes_meet":
        monkeypatch.setattr(checks, name, lambda *_: pytest.fail("it was checked again"))
    assert next(iter(stream(manifest, decode=True)))["image"].equal(expected["image"])


def test_a_small_dataset_stores_nothing(manifest, tmp_path):
    jobs(stream(manifest, cache_dir=tmp_path / "cache"))
    assert not (tmp_path / "cache").exists()


def test_a_rescale_goes_on_from_the_stored_segment(cache, manifest, monkeypatch):
    saved = state_after(stream(manifest), 2)
    for size in 3, 5:
        (own := stream(manifest, batch_size=size)).load_state_dict(saved)
        jobs(own, 1)
        saved = state_after(own, 2)
    planned, plan = [], TrainPlan._planned
    monkeypatch.setattr(TrainPlan, "_planned", lambda *args: planned.append(1) or plan(*args))
    (own := stream(manifest, batch_size=6)).load_state_dict(saved)
    jobs(own, 1)
    assert len(planned) == 1


def test_the_next_epoch_is_stored_ahead_and_old_ones_go(cache, manifest, monkeypatch):
    monkeypatch.setattr(train, "MIN_SLOW_SAMPLES", 0)
    own = stream(manifest, batch_size=50)
    jobs(own, 7 * own.steps_per_epoch + 1)
    for thread, _ in cursor_of(own).schedule().plan._segments._coming.values():
        thread.join()
    assert len(list(cache.glob("*.plan"))) <= 2 + 2 * (plans.KEPT + 1)
    used = int((cache.parent / "ledger").read_text())
    assert used == pytest.approx(sum(item.size for item in items_in(cache.parent)), abs=50)

    monkeypatch.setattr(train, "MIN_SLOW_SAMPLES", 1 << 60)
    forbid_planning(monkeypatch)
    state_after(later := stream(manifest, batch_size=50), 8 * own.steps_per_epoch)
    assert jobs(later, 1)


def test_the_quota_evicts_a_plan_only_once_it_is_out_of_use(cache, manifest):
    jobs(own := stream(manifest), 1)
    files = set(cache.glob("*.plan"))
    Cache(size=1).trim()
    assert set(cache.glob("*.plan")) == files
    del own
    gc.collect()
    Cache(size=1).trim()
    assert not list(cache.iterdir())


@pytest.mark.parametrize("damage", ["cut", "empty", "flipped", "swapped"])
def test_a_damaged_file_is_made_again(cache, manifest, monkeypatch, damage):
    expected = jobs(stream(manifest), 3)
    contents = {path: path.read_bytes() for path in cache.glob("*.plan")}
    for (path, own), other in zip(contents.items(), np.roll(list(contents), 1), strict=True):
        path.unlink()  # the first stream may still have it mapped
        flipped = own[:-9] + bytes([own[-9] ^ 1]) + own[-8:]
        ways = {"cut": own[:-1], "empty": b"", "flipped": flipped, "swapped": contents[other]}
        path.write_bytes(ways[damage])
    assert jobs(stream(manifest), 3) == expected
    forbid_planning(monkeypatch)
    assert jobs(stream(manifest), 3) == expected


@pytest.mark.parametrize("fault", ["full", "quota", "no folder"])
def test_a_cache_that_takes_nothing_only_costs_time(cache, manifest, monkeypatch, caplog, fault):
    def full(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    if fault == "full":
        monkeypatch.setattr(os, "fsync", full)
    arguments = {"quota": {"cache_size": 10}, "no folder": {"cache_dir": manifest}}.get(fault, {})
    assert jobs(stream(manifest, **arguments)) == unstored(lambda: jobs(stream(manifest)))
    assert not [*cache.glob("*.plan"), *cache.glob(".*")]
    assert caplog.text.count("cannot be kept in the cache") == 1


def in_processes(count, work):
    """Start real ranks, and return a function that waits for their results."""
    context = multiprocessing.get_context("fork")
    results = context.Queue()
    ranks = [
        context.Process(target=lambda rank=rank: results.put((rank, work(rank))), daemon=True)
        for rank in range(count)
    ]
    for rank in ranks:
        rank.start()
    return lambda alive=count: dict(results.get(timeout=60) for _ in range(alive))


def log_calls(monkeypatch, log, owner, name, then=lambda: time.sleep(0.1)):
    """Each call leaves a line, and lasts long enough for the other ranks to arrive."""
    function = getattr(owner, name)

    def logged(*arguments):
        with log.open("a") as file:
            print(name, file=file)
        then()
        return function(*arguments)

    monkeypatch.setattr(owner, name, logged)


def test_the_ranks_of_a_machine_make_one_plan(cache, manifest, monkeypatch, tmp_path):
    def work(rank):
        return jobs(stream(manifest, rank=rank, world_size=3), 3)

    expected = unstored(lambda: {rank: work(rank) for rank in range(3)})
    for owner, name in WORK:
        log_calls(monkeypatch, tmp_path / "log", owner, name)
    assert in_processes(3, work)() == expected
    assert (tmp_path / "log").read_text().split() == [name for _, name in WORK]


def test_another_rank_takes_over_from_one_that_is_killed(cache, manifest, monkeypatch, tmp_path):
    def kill_the_first():
        time.sleep(0.1)
        if len(log.read_text().split()) == 1:
            os.kill(os.getpid(), signal.SIGKILL)

    expected, log = unstored(lambda: jobs(stream(manifest), 3)), tmp_path / "log"
    log_calls(monkeypatch, log, os, "fsync", kill_the_first)  # with its file all but in place
    found = in_processes(3, lambda _: jobs(stream(manifest), 3))(alive=2)
    assert list(found.values()) == [expected] * 2
    assert len(log.read_text().split()) == 1 + len(WORK)
    assert not list(cache.glob(".*"))


def test_ranks_that_cannot_share_plan_side_by_side(cache, manifest, monkeypatch):
    together = multiprocessing.get_context("fork").Barrier(2)
    stream(manifest, cache_size=10)
    select = Selection._select
    monkeypatch.setattr(Selection, "_select", lambda *a: (together.wait(20), select(*a))[1])
    assert len(in_processes(2, lambda _: jobs(stream(manifest, cache_size=10), 1))()) == 2


def test_a_stopped_maker_is_not_waited_for_for_ever(cache, monkeypatch):
    monkeypatch.setattr(plans, "MAX_WAIT", 0.05)
    store = stored.CachedStore(Cache(), "data", "settings")
    assert store.get("series", 0, lambda: store.get("series", 0, lambda: 7)) == 7
