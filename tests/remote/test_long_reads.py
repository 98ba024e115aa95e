"""A rank reads few, long ranges of what it needs, within its bound on memory."""

import os
import re
import warnings
from itertools import islice, pairwise
from operator import itemgetter

import pytest
from fetching import index
from servers import Server
from shardpipe.stream.ahead import OPENING
from support import SIZES, picture, write_tar
from torch.utils.data import DataLoader

import shardpipe as sp
from shardpipe.manifest.read import Manifest
from shardpipe.storage.access import Remote

SAMPLE, STORED = 12_000, 12_800  # bytes, and with its header and padding
OPTIONS = {"batch_size": 8, "buckets": ["32x32", "48x24", "24x48"], "decode": False}


@pytest.fixture(scope="module")
def folder(tmp_path_factory, _isolated):
    """6,400 pictures: one shard under 16 names."""
    folder = tmp_path_factory.mktemp("long")
    pictures = [picture(*size).ljust(SAMPLE, b"\0") for size in SIZES]
    write_tar(folder / "0.tar", {f"{n}.jpg": pictures[n % len(SIZES)] for n in range(400)})
    for number in range(1, 16):
        os.link(folder / "0.tar", folder / f"{number}.tar")
    index(folder / "{0..15}.tar", folder / "all.json")
    return folder


@pytest.fixture
def store(folder):
    with Server(folder) as running:
        yield running


def sent(store):
    """Once no more is asked for."""
    store.settle()
    return sum(seen.sent for seen in store.reads())


@pytest.mark.parametrize(
    ("kind", "ranks", "workers"),
    [(sp.TrainStream, 1, 0), (sp.TrainStream, 4, 2), (sp.ValStream, 4, 2)],
)
def test_an_epoch_takes_long_ranges_and_little_else(store, monkeypatch, kind, ranks, workers):
    monkeypatch.setattr("shardpipe.stream.ahead.MIN_VENTURE", 0)  # both suit larger samples
    monkeypatch.setattr("shardpipe.stream.spans.MAX_SPAN_BYTES", 40 * STORED)
    stream = kind(f"{store.url}/all.json", rank=ranks // 2, world_size=ranks, **OPTIONS)
    stream.batch_transform = lambda batch: int(batch["valid"].sum())
    with sp.Loader(stream, num_workers=workers, start_method="fork") as loader:
        samples = sum(loader)
        assert sent(store) <= 1.25 * samples * STORED
    assert samples == 6400 // ranks
    assert samples / len(store.reads()) >= 10


def test_what_is_fetched_ahead_stays_within_its_bound(store, caplog):
    bound = 50 * 8 * SAMPLE
    stream = sp.TrainStream(f"{store.url}/all.json", remote=Remote(read_ahead=bound), **OPTIONS)
    with sp.Loader(stream, num_workers=0, prefetch=1) as loader:
        for taken in 10, 20, 30:
            list(loader.batches(10))
            assert bound / 4 < sent(store) / STORED * SAMPLE - (taken + 1) * 8 * SAMPLE <= bound
    assert caplog.text.count("remote reads are short") == 1


def test_short_reads_are_warned_of_once_with_the_sizes_that_would_do(store, tmp_path, caplog):
    def warnings_with(read_ahead, **cache):
        caplog.clear()
        options = {"remote": Remote(read_ahead=read_ahead), "rank": 0, "world_size": 16, **cache}
        with sp.Loader(sp.ValStream(f"{store.url}/all.json", **options, **OPTIONS)) as loader:
            list(loader), list(loader)
        return [message for message in caplog.messages if "reads are short" in message]

    (warning,) = warnings_with(10**6)
    memory, disk = map(int, re.findall(r"=([\d_]+)", warning))
    assert memory < 3 * 400 * STORED  # two of this rank's epochs, and some to spare
    assert not warnings_with(memory)
    assert not warnings_with(10**6, cache_dir=tmp_path, cache_size=disk)


def test_the_next_epoch_has_begun_to_arrive_when_one_ends(store):
    stream = sp.TrainStream(f"{store.url}/all.json", rank=0, world_size=16, **OPTIONS)
    with sp.Loader(stream, num_workers=0) as loader:
        list(loader)
        sent(store)
        store.fault = lambda _: "403"
        assert len(list(loader.batches(20))) == 20


@pytest.fixture
def no_venture(monkeypatch):
    """As with large samples, where an epoch's first job alone would touch all that may be read."""
    monkeypatch.setattr("shardpipe.stream.ahead.MIN_VENTURE", 0)
    monkeypatch.setattr("shardpipe.stream.ahead.VENTURE", 0)


@pytest.mark.usefixtures("no_venture")
@pytest.mark.parametrize("workers", [0, 2])
def test_an_epochs_opening_steps_arrive_however_little_else_may(store, workers):
    options = {**OPTIONS, "rank": 0, "world_size": 4, "batch_transform": itemgetter("jpg")}
    stream = sp.TrainStream(f"{store.url}/all.json", **options)
    with sp.Loader(stream, num_workers=workers, prefetch=1, start_method="fork") as loader:
        steps = len(list(loader))
        assert sent(store) <= 1.25 * steps * 8 * STORED
        store.fault = lambda _: "403"
        opening = list(loader.batches(OPENING))
    local = sp.TrainStream(store.folder / "all.json", **options)
    assert opening == list(islice(local, steps, steps + OPENING))


@pytest.mark.usefixtures("no_venture")
def test_opening_steps_do_not_break_up_the_ranges_around_them(store, monkeypatch):
    def requests(opening):
        monkeypatch.setattr("shardpipe.stream.ahead.OPENING", opening)
        before = len(store.reads())
        stream = sp.TrainStream(f"{store.url}/all.json", rank=0, world_size=4, **OPTIONS)
        with sp.Loader(stream, num_workers=0) as loader:
            list(loader), list(loader)
            sent(store)
        return len(store.reads()) - before

    assert 0 < requests(OPENING) - requests(0) <= 2 * OPENING * 8  # one a sample, at two boundaries


def test_the_lead_grows_though_a_job_is_larger_than_a_burst(store, monkeypatch):
    monkeypatch.setattr("shardpipe.stream.ahead.BURST", SAMPLE)
    monkeypatch.setattr("shardpipe.stream.spans.MAX_SPAN_BYTES", 2 * STORED)
    stream = sp.TrainStream(f"{store.url}/all.json", rank=0, world_size=4, **OPTIONS)
    with sp.Loader(stream, num_workers=0, prefetch=1) as loader:
        list(loader.batches(100))
        sent(store)
        store.fault = lambda _: "403"
        assert len(list(loader.batches(20))) == 20


def test_a_small_cache_costs_no_more_than_none(store, tmp_path, monkeypatch):
    monkeypatch.setattr("shardpipe.stream.ahead.MIN_VENTURE", 0)
    monkeypatch.setattr("shardpipe.stream.spans.MAX_SPAN_BYTES", 40 * STORED)
    cache = {"cache_dir": tmp_path, "cache_size": 400 * STORED}
    stream = sp.TrainStream(f"{store.url}/all.json", rank=0, world_size=4, **cache, **OPTIONS)
    with sp.Loader(stream, num_workers=0) as loader:
        samples = sum(len(batch["jpg"]) for batch in loader)
        assert sent(store) <= 1.25 * samples * STORED


def test_resuming_reads_no_consumed_sample(store):
    url, consumed = f"{store.url}/all.json", set()
    manifest = Manifest(store.folder / "all.json")
    with sp.Loader(
        sp.TrainStream(manifest.path, rank=0, world_size=4, **OPTIONS), num_workers=0
    ) as loader:
        for batch in loader.batches(20):
            names = (f"/{os.path.basename(path)}" for path in batch["__url__"])
            consumed |= set(zip(names, map(int, batch["__key__"]), strict=True))
    # Little enough read-ahead that it stays in this epoch.
    remote = Remote(read_ahead=100 * 8 * SAMPLE)
    with sp.Loader(
        sp.TrainStream(url, rank=0, world_size=4, remote=remote, **OPTIONS), num_workers=0
    ) as resumed:
        resumed.load_state_dict(loader.state_dict())
        list(resumed.batches(10))
        sent(store)
    read = {
        (seen.path, number)
        for seen in store.reads()
        for number in range(seen.start // STORED, (seen.start + seen.sent) // STORED + 1)
    }
    assert len(read) > 200 and {path for path, _ in read} & {path for path, _ in consumed}
    assert not read & consumed


def test_stock_workers_warn_unless_they_can_share(store, tmp_path, capfd):
    def show_warnings(_):
        warnings.showwarning = lambda message, *_: os.write(2, str(message).encode())

    for cache_dir, warned in (None, 1), (tmp_path, 0):
        options = {**OPTIONS, "rank": 0, "world_size": 64, "cache_dir": cache_dir}
        stream = sp.ValStream(f"{store.url}/all.json", batch_transform=len, **options)
        settings = {"worker_init_fn": show_warnings, "multiprocessing_context": "fork"}
        assert len(list(DataLoader(stream, None, num_workers=2, **settings))) == len(stream)
        assert capfd.readouterr().err.count("cannot share what they fetch") == warned


def test_stock_training_workers_read_as_well_as_one_through_a_cache(store, tmp_path):
    options = {**OPTIONS, "rank": 1, "world_size": 4, "batch_transform": itemgetter("__key__")}
    stream = sp.TrainStream(f"{store.url}/all.json", cache_dir=tmp_path, **options)
    batches = iter(DataLoader(stream, None, num_workers=2))
    local = sp.TrainStream(store.folder / "all.json", **options)
    assert list(islice(batches, 100)) == list(islice(local, 100))
    total = sent(store)
    spans = sorted((seen.path, seen.start, seen.start + seen.sent) for seen in store.reads())
    assert not [a for a, b in pairwise(spans) if a[0] == b[0] and a[2] > b[1]]  # none twice
    assert total / STORED / len(spans) >= 10
