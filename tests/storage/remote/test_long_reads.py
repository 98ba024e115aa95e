"""A rank reads few, long ranges of what it needs, within its bound on memory."""

import gc
import os
import re
import warnings
from itertools import islice, pairwise
from operator import itemgetter

import pytest
from support import SIZES, picture, write_tar
from support.fetching import index
from support.servers import Server
from torch.utils.data import DataLoader

import shardpipe as sp
from shardpipe.manifest.read import Manifest
from shardpipe.readahead.planner import OPENING_STEPS
from shardpipe.storage.options import Remote

SAMPLE, STORED = 12_000, 12_800  # bytes, and with its header and padding
PHOTO, STORED_PHOTO = 64_000, 64_512
OPTIONS = {"batch_size": 8, "buckets": ["32x32", "48x24", "24x48"], "decode": False}


def write_dataset(folder, size, shards):
    """6,400 pictures: one shard under many names."""
    pictures = [picture(*sides).ljust(size, b"\0") for sides in SIZES]
    members = {f"{n}.jpg": pictures[n % len(SIZES)] for n in range(6400 // shards)}
    write_tar(folder / "0.tar", members)
    for number in range(1, shards):
        os.link(folder / "0.tar", folder / f"{number}.tar")
    index(folder / f"{{0..{shards - 1}}}.tar", folder / "all.json", allow_overlap=True)
    return folder


@pytest.fixture(scope="module")
def folder(tmp_path_factory, _isolated):
    return write_dataset(tmp_path_factory.mktemp("long"), SAMPLE, 16)


@pytest.fixture(scope="module")
def photo_folder(tmp_path_factory, _isolated):
    """A quarter of it is so large that the share read past an epoch's end is over the minimum."""
    return write_dataset(tmp_path_factory.mktemp("photos"), PHOTO, 32)


@pytest.fixture
def store(folder):
    with Server(folder) as running:
        yield running


@pytest.fixture
def photo_store(photo_folder):
    with Server(photo_folder) as running:
        yield running


def sent(store):
    """Once no more is asked for."""
    store.settle()
    return sum(seen.sent for seen in store.reads())


@pytest.mark.parametrize(
    ("kind", "workers", "cache_size"),
    [
        (sp.TrainStream, 2, None),
        (sp.TrainStream, 0, 100 * PHOTO),  # a small cache costs no more than none
        (sp.ValStream, 2, None),
    ],
)
def test_an_epoch_takes_long_ranges_and_little_else(
    photo_store, tmp_path, kind, workers, cache_size
):
    cache = {"cache_dir": tmp_path, "cache_size": cache_size} if cache_size else {}
    stream = kind(f"{photo_store.url}/all.json", rank=2, world_size=4, **cache, **OPTIONS)
    stream.batch_transform = lambda batch: int(batch["valid"].sum())
    with sp.Loader(stream, num_workers=workers, start_method="fork") as loader:
        samples = sum(loader)
        assert sent(photo_store) <= 1.22 * samples * STORED_PHOTO
    assert samples == 1600
    assert samples / len(photo_store.reads()) >= 10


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


@pytest.mark.parametrize("workers", [0, 2])
def test_an_epochs_opening_steps_arrive_however_little_else_may(photo_store, workers):
    """The first step alone touches 32 blocks, which is more than may be read past the end."""
    options = {**OPTIONS, "rank": 0, "world_size": 4, "batch_size": 32}
    options["batch_transform"] = itemgetter("jpg")
    stream = sp.TrainStream(f"{photo_store.url}/all.json", **options)
    with sp.Loader(stream, num_workers=workers, prefetch=1, start_method="fork") as loader:
        steps = sum(1 for _ in loader)
        assert sent(photo_store) <= (1.18 * steps + OPENING_STEPS) * 32 * STORED_PHOTO
        photo_store.fault = lambda _: "403"
        opening = list(loader.batches(OPENING_STEPS))
    local = sp.TrainStream(photo_store.folder / "all.json", **options)
    assert opening == list(islice(local, steps, steps + OPENING_STEPS))


def test_reading_ahead_keeps_no_object_for_each_member(store):
    """The collector would visit them all, while the trainer waits."""
    stream = sp.TrainStream(f"{store.url}/all.json", **OPTIONS | {"batch_size": 64})
    with sp.Loader(stream, num_workers=0) as loader:
        gc.collect()
        before = len(gc.get_objects())
        list(loader.batches(10))
        members = sent(store) // STORED
        gc.collect()
        assert members > 5000 and len(gc.get_objects()) - before < members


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
