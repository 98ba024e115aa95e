"""Fetched members wait in a file in memory, which is used again, kept small and given back."""

import gc
import os
import pickle
import random
import weakref
from contextlib import closing
from itertools import pairwise

import pytest
from support import sample, write_shards
from support.fetching import OPTIONS, damage, epoch, index, plain, refusal

import shardpipe as sp
from shardpipe.plan.position import Position
from shardpipe.readahead.spool import MIN_LARGE_BYTES, Spool
from shardpipe.runtime.jobs import Counters
from shardpipe.stream.base import cursor_of


def of_all_sizes(number, prefix):
    """Two pictures in three are large. Some captions are empty, and some labels missing."""
    (jpg, picture), (txt, caption), label = sample(number, prefix).items()
    padding = f"<{number}>".encode() + random.Random(number).randbytes(MIN_LARGE_BYTES + number)
    members = {jpg: picture + padding * (number % 3), txt: caption * bool(number % 5)}
    return members | dict([label] * bool(number % 7))


@pytest.fixture
def both(server):
    """The same manifest, on the server and on its disk."""
    index(write_shards(server.folder, 240, 3, "big", make=of_all_sizes), server.folder / "big.json")
    return f"{server.url}/big.json", server.folder / "big.json"


def size(spool):
    return os.fstat(spool.descriptor).st_size


def test_places_never_overlap_and_join_up_again():
    spool, draws, places = Spool(), random.Random(0), []
    for _ in range(2000):
        if len(places) > draws.randrange(100):
            spool.release(*places.pop(draws.randrange(len(places))))
        else:
            places.append((spool.reserve(length := draws.randint(1, 1000)), length))
        assert all(sum(a) <= b[0] for a, b in pairwise(sorted(places)))
        assert max(map(sum, places), default=0) < 100 * 1000
    for place in places:
        spool.release(*place)
    assert spool.reserve(10**9) == 0


@pytest.mark.parametrize("decode", [True, False])
@pytest.mark.parametrize("workers", [0, 2])
def test_members_of_all_sizes_arrive_as_from_a_disk(both, workers, decode):
    remote, local = (epoch(source, workers, decode=decode) for source in both)
    assert remote == local and len(local) == 30


def test_a_spawned_worker_reads_it(both):
    with sp.Loader(sp.TrainStream(both[0], **OPTIONS), num_workers=1, start_method="spawn") as run:
        assert list(map(plain, run)) == epoch(both[1])


def test_large_members_spill_to_the_cache_and_come_back(both, tmp_path):
    remote = sp.Remote(read_ahead=20 * MIN_LARGE_BYTES)
    assert epoch(both[0], 1, remote=remote, cache_dir=tmp_path / "cache") == epoch(both[1])


@pytest.mark.parametrize("batch_size", [1, 8])  # with 1, a failed sample needs spares
def test_a_damaged_large_member_is_one_samples_fault(server, both, batch_size):
    tar = server.folder / "big-000.tar"
    tar.write_bytes(tar.read_bytes().replace(b"<17>", b"<71>"))
    damage(tar, b"caption 31")
    options = {"batch_size": batch_size, "remote": sp.Remote(read_ahead=50 * MIN_LARGE_BYTES)}
    message = refusal(epoch, both[0], kind=sp.ValStream, **options)
    assert f'{server.url}/big-000.tar: sample "00017": .jpg: its CRC-32' in message
    remote, local = (epoch(source, 1, on_error="skip", **options) for source in both)
    assert remote == local


def test_it_stays_within_the_bound_over_many_epochs(both):
    bound = 100 * MIN_LARGE_BYTES
    stream = sp.TrainStream(both[0], remote=sp.Remote(read_ahead=bound), decode=False, **OPTIONS)
    with sp.Loader(stream, num_workers=0, prefetch=1) as loader:
        sizes = [
            size(loader._runner.pipeline.reader.spool) for _ in loader.batches(5 * len(loader))
        ]
        assert loader.stats()["bytes_read"] > 10 * bound
        assert bound / 4 < max(sizes) <= bound


def test_its_memory_is_given_back_after_a_pass_and_on_closing(both):
    with sp.Loader(sp.ValStream(both[0], **OPTIONS), num_workers=1) as loader:
        for _ in range(2):
            *during, after = [size(loader._runner.pipeline.reader.spool) for _ in loader]
            assert all(during) and after == 0
    with sp.Loader(sp.TrainStream(both[0], **OPTIONS), num_workers=1) as loader:
        list(loader.batches(1))
        assert size(spool := loader._runner.pipeline.reader.spool)
    assert size(spool) == 0


@pytest.mark.parametrize("workers", [0, 1])
def test_it_is_closed_with_its_loader_and_not_left_to_the_collector(both, workers):
    gc.disable()
    try:
        with sp.Loader(sp.TrainStream(both[0], **OPTIONS), num_workers=workers) as loader:
            list(loader.batches(2))
            spool = weakref.ref(loader._runner.pipeline.reader.spool)
        assert spool() is None
    finally:
        gc.enable()


def test_a_forked_child_does_not_clear_its_parents():
    spool = Spool()
    spool.write(spool.reserve(4), b"data")
    if not (child := os.fork()):
        spool.clear()
        os._exit(0)
    os.waitpid(child, 0)
    assert os.pread(spool.descriptor, 4, 0) == b"data"


def test_a_job_holds_neither_bytes_nor_secrets(both):
    stream = sp.ValStream(f"{both[0]}?Signature=hunter2", **OPTIONS)
    cursor = cursor_of(stream)
    reader = cursor.shards.new_reader()
    with closing(cursor.shards.jobs(cursor.schedule(), [Position()], reader, Counters())) as jobs:
        sent = list(map(pickle.dumps, jobs))
    assert len(sent[0]) < MIN_LARGE_BYTES and b"hunter2" not in sent[0]


def test_a_mix_of_remote_and_local_sources_arrives_as_from_a_disk(both, originals):
    remote, local = (
        epoch(sp.Mix({"big": (source, 1), "small": (originals, 1)}), decode=False)
        for source in both
    )
    assert remote == local and {"big", "small"} == set(remote[0]["source"])
