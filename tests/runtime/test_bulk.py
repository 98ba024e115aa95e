"""Large members that stay bytes make no trip through a worker, and few of them wait at a time."""

import random

import pytest
from support import picture, write_tar
from support.fetching import epoch, index, plain, refusal
from support.reading import flip
from support.servers import Server

import shardpipe as sp
from shardpipe.readahead.gauge import DiskGauge
from shardpipe.readahead.spool import Spool
from shardpipe.runtime import executors
from shardpipe.runtime.maker import BatchMaker
from shardpipe.runtime.workers.pool import Workers
from shardpipe.storage.shard import PIECE_BYTES

VIDEO = 2 * PIECE_BYTES + 100
OPTIONS = {"batch_size": 2, "buckets": None}


def video(number, size=VIDEO):
    return random.Random(number).randbytes(size)


def dataset(folder, sizes, extension="mp4"):
    members = {}
    for n, size in enumerate(sizes):
        data = video(n, size) if extension == "mp4" else picture(8, 8).ljust(size)
        members |= {f"{n}.{extension}": data, f"{n}.txt": b"caption %d" % n}
    return index(write_tar(folder / "a.tar", members), folder / "a.json")


@pytest.fixture(autouse=True)
def _smaller_videos(monkeypatch):
    monkeypatch.setattr(executors, "MIN_ROW_BYTES", VIDEO // 3)


@pytest.fixture
def started(monkeypatch):
    """The class that took each job, in this process."""
    log = []
    for kind in Workers, BatchMaker:

        def start(self, *arguments, real=kind.start):
            log.append(type(self))
            return real(self, *arguments)

        monkeypatch.setattr(kind, "start", start)
    return log


@pytest.mark.parametrize(
    ("extension", "size", "options", "maker"),
    [
        ("mp4", VIDEO, {}, BatchMaker),
        ("jpg", VIDEO, {"decode": False}, BatchMaker),
        ("jpg", VIDEO, {}, Workers),
        ("mp4", 1000, {}, Workers),
        ("mp4", VIDEO, {"transform": dict}, Workers),
        ("mp4", VIDEO, {"batch_transform": dict}, Workers),
    ],
)
def test_only_batches_with_no_work_in_them_stay_here(
    tmp_path, started, extension, size, options, maker
):
    manifest = dataset(tmp_path, [size] * 4, extension)
    batches = epoch(manifest, 1, **OPTIONS, **options)
    assert set(started) == {maker}
    assert batches == epoch(manifest, 0, **OPTIONS, **options)


def test_one_such_batch_is_made_ahead_however_many_workers_there_are(tmp_path, started):
    stream = sp.TrainStream(dataset(tmp_path, [VIDEO] * 4), batch_size=1)
    with sp.Loader(stream, num_workers=2, prefetch=4) as loader:
        assert [len(started) for _ in loader] == [2, 3, 4, 5]


@pytest.mark.filterwarnings("ignore:.*mostly fillers")
@pytest.mark.parametrize("kind", [sp.TrainStream, sp.ValStream])
def test_large_and_small_batches_keep_their_order_and_get_spares(tmp_path, started, kind):
    manifest = dataset(tmp_path, sizes := [VIDEO, 1000, 1000, 1000] * 3)
    for number in 0, 3, 6:
        flip(tmp_path / "a.tar", video(number, sizes[number])[:20])
    assert "its CRC-32" in refusal(epoch, manifest, 1, kind, **OPTIONS)
    options = OPTIONS | {"on_error": sp.Skip(limit=0.9)}
    batches = epoch(manifest, 2, kind, **options)
    assert set(started) == {Workers, BatchMaker}
    assert batches == epoch(manifest, 0, kind, **options)
    assert sum(sum(batch["valid"]) for batch in batches) == 9


@pytest.mark.parametrize("place", ["store", "slow disk"])
def test_a_video_reaches_the_spool_in_pieces_and_within_the_bound(tmp_path, monkeypatch, place):
    def write(spool, offset, data, real=Spool.write):
        writes.append((offset, len(data)))
        real(spool, offset, data)

    manifest, writes, bound = dataset(tmp_path, [VIDEO] * 8), [], 4 * VIDEO
    monkeypatch.setattr(Spool, "write", write)
    monkeypatch.setattr(DiskGauge, "is_slow", lambda *_: True)
    with Server(tmp_path) as server:
        source = f"{server.url}/a.json" if place == "store" else manifest
        stream = sp.TrainStream(source, batch_size=1, remote=sp.Remote(read_ahead=bound))
        with sp.Loader(stream, num_workers=2) as loader:
            for batch in loader.batches(12):
                assert batch["mp4"] == [video(int(batch["__key__"][0]))]
    assert max(size for _, size in writes) == PIECE_BYTES
    assert max(map(sum, writes)) <= bound + 2 * VIDEO


def test_a_piece_that_is_damaged_on_the_way_is_fetched_again(tmp_path):
    manifest = dataset(tmp_path, [VIDEO] * 2)
    with Server(tmp_path) as server:
        stream = sp.ValStream(f"{server.url}/a.json", batch_size=2)
        server.fail_next("flip")
        assert list(map(plain, stream)) == epoch(manifest, kind=sp.ValStream, **OPTIONS)
        assert [seen.fault for seen in server.reads()].count("flip") == 1
