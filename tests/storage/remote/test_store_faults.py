"""TransientError faults change nothing; lasting ones stop the run, and no setting hides them."""

import os
import threading
import time
from itertools import pairwise

import pytest
from support import sample, write_shards, write_tar
from support.fetching import OPTIONS, SHARDS, damage, epoch, index, plain, refusal, whole
from support.servers import FAULTS

import shardpipe as sp
from shardpipe.storage.options import Remote

NO_LEAD = Remote(read_ahead=0)  # so that a change at the server is met at once


@pytest.fixture(autouse=True)
def _hasty(monkeypatch):
    monkeypatch.setenv("SHARDPIPE_TIMEOUT", "0.3")


@pytest.mark.parametrize("workers", [0, 2])
def test_with_a_fifth_of_requests_failing_the_stream_is_identical(server, originals, workers):
    server.fail_a_share(0.2)
    options = {**OPTIONS, "shuffle": "full", "rank": 0, "world_size": 3}
    stream = sp.TrainStream(f"{server.url}/{SHARDS}", **options)
    with sp.Loader(stream, num_workers=workers) as loader:
        batches = list(map(plain, loader.batches(30)))
        assert loader.stats()["retries"] >= 10
    with sp.Loader(sp.TrainStream(originals, **options)) as local:
        assert batches == list(map(plain, local.batches(30)))
        assert local.stats()["bytes_read"] == loader.stats()["bytes_read"]
    assert {seen.fault for seen in server.log} == {None, *FAULTS}


@pytest.mark.parametrize("fault", ["cut", "stall in the body"])
def test_a_broken_body_goes_on_from_the_byte_reached(server, fault):
    server.fail_next(fault, fault)
    assert whole(f"{server.url}/train-000.tar") == (server.folder / "train-000.tar").read_bytes()
    assert len(server.log) >= 3
    assert all(after.start == seen.start + seen.sent for seen, after in pairwise(server.log))


def test_a_cut_is_mended_even_where_range_is_ignored(server):
    server.ranges = False
    server.fail_next("cut")
    assert whole(f"{server.url}/train-000.tar") == (server.folder / "train-000.tar").read_bytes()


def test_pauses_grow_and_retry_after_is_obeyed(server):
    server.retry_after = "1"
    server.fail_next("503", "503", "503", "429")
    whole(f"{server.url}/train.json")
    pauses = [after.time - seen.time for seen, after in pairwise(server.log)]
    assert all(pause >= least for pause, least in zip(pauses, (0.025, 0.05, 0.1, 1), strict=True))


def test_a_pause_past_all_patience_fails_at_once(server):
    server.retry_after = "Fri, 31 Dec 2100 00:00:00 GMT"
    server.fail_next("429")
    assert "asks for a pause" in refusal(whole, f"{server.url}/train.json")


def test_bytes_damaged_on_the_way_are_fetched_again(server, originals):
    stream = sp.ValStream(f"{server.url}/train.json", **OPTIONS)
    server.fail_next("flip")
    assert list(map(plain, stream)) == epoch(originals, kind=sp.ValStream)


@pytest.mark.parametrize("status", ["403", "404"])
@pytest.mark.parametrize("when", ["at the start", "later"])
def test_a_refusal_is_not_tried_again_and_names_the_url(server, tmp_path, status, when):
    manifest = index(f"{server.url}/train-001.tar", tmp_path / "a.json")
    stream = sp.ValStream(manifest, batch_size=40, on_error="skip")
    server.log.clear()
    server.fault = lambda _: status
    message = refusal(list, stream) if when == "later" else refusal(epoch, manifest)
    assert f"{server.url}/train-001.tar" in message and status in message
    assert len(server.log) == 1


def test_an_outage_is_never_skipped_and_the_run_resumes(server, originals, monkeypatch):
    monkeypatch.setenv("SHARDPIPE_PATIENCE", "0.5")
    options = {**OPTIONS, "on_error": "skip", "remote": NO_LEAD}
    loader = sp.Loader(sp.TrainStream(f"{server.url}/train.json", **options), num_workers=0)
    batches = list(map(plain, loader.batches(2)))
    server.fault = lambda _: "503"
    message = refusal(lambda: batches.extend(map(plain, loader)))
    assert "HTTP 503" in message and "SHARDPIPE_PATIENCE=0.5" in message
    assert loader.stats()["skipped"] == 0

    monkeypatch.setenv("SHARDPIPE_PATIENCE", "20")
    server.fault = lambda _: None
    with sp.Loader(sp.TrainStream(f"{server.url}/train.json", **options)) as again:
        again.load_state_dict(loader.state_dict())
        assert batches + list(map(plain, again)) == epoch(originals)


@pytest.mark.parametrize(("workers", "cached"), [(0, False), (2, False), (0, True)])
def test_an_outage_that_ended_while_the_trainer_paused_is_no_error(
    server, originals, tmp_path, monkeypatch, workers, cached
):
    monkeypatch.setenv("SHARDPIPE_PATIENCE", "0.001")  # so a read gives up at its second failure
    options = {**OPTIONS, "batch_size": 2, "shuffle": "full", "rank": 0, "world_size": 2}
    options["cache_dir"] = tmp_path / "cache" if cached else None
    stream = sp.TrainStream(f"{server.url}/train.json", **options)
    with sp.Loader(stream, num_workers=workers, prefetch=1) as loader:
        batches = list(map(plain, loader.batches(1)))
        server.settle()
        server.fault = lambda _: "503"
        batches += map(plain, loader.batches(1))
        server.settle()
        assert "503" in {seen.fault for seen in server.log}
        server.fault = lambda _: None
        batches += map(plain, loader)
    assert batches == epoch(originals, **options)


def test_an_outage_is_no_bad_shard_to_the_index_or_a_pipeline(server, tmp_path, monkeypatch):
    monkeypatch.setenv("SHARDPIPE_PATIENCE", "0.1")
    server.fault = lambda seen: "reset" if "001" in seen.path else None
    urls = f"{server.url}/{SHARDS}"
    assert "has failed" in refusal(index, urls, tmp_path / "a.json", skip_bad=True)
    samples = sp.read_shards(on_error="skip")(sp.ShardList(urls, infinite=False))
    assert "has failed" in refusal(list, samples)


def test_closing_during_an_outage_leaves_no_thread(server):
    earlier = set(threading.enumerate())
    loader = sp.Loader(sp.TrainStream(f"{server.url}/train.json", **OPTIONS), num_workers=0)
    list(loader.batches(1))
    server.fault = lambda _: "503"
    list(loader.batches(1))
    loader.close()
    assert not [t for t in set(threading.enumerate()) - earlier if "shardpipe" in t.name]


@pytest.mark.parametrize("change", ["same length", "longer", "shorter"])
def test_an_object_replaced_during_a_run_is_an_error_even_when_skipping(server, change):
    stream = sp.TrainStream(f"{server.url}/train.json", on_error="skip", remote=NO_LEAD, **OPTIONS)
    loader, tar = sp.Loader(stream, num_workers=0), server.folder / "train-001.tar"
    list(loader.batches(1))
    if change == "same length":
        damage(tar, b"caption")
    else:
        os.truncate(tar, 10**6 if change == "longer" else 100)
    assert f"{server.url}/train-001.tar: was replaced" in refusal(list, loader)


def test_a_replacement_is_also_seen_in_a_shard_that_was_not_yet_touched(server):
    index(write_shards(server.folder, 34, 17, "many"), server.folder / "many.json")
    stream = sp.ValStream(f"{server.url}/many.json", batch_size=2, buckets=32, on_error="skip")
    assert not [seen for seen in server.log if "many-001" in seen.path]
    damage(tar := server.folder / "many-001.tar", b"caption")
    os.utime(tar, (time.time() + 5,) * 2)
    assert "many-001.tar: was replaced" in refusal(list, stream)


def test_a_replacement_between_a_cut_and_its_retry_is_not_spliced(server):
    def fault(seen):
        if "Range" not in seen.headers:
            return "cut"
        return damage(server.folder / "train-000.tar", b"caption")

    server.fault = fault
    assert "was replaced" in refusal(whole, f"{server.url}/train-000.tar")


def test_a_shard_of_another_length_is_refused_at_the_start(server):
    write_tar(server.folder / "train-002.tar", sample(0))
    assert "when it was indexed" in refusal(sp.ValStream, f"{server.url}/train.json", batch_size=1)


@pytest.mark.parametrize("workers", [0, 1])
def test_a_damaged_member_is_one_samples_fault_as_on_a_disk(server, workers):
    damage(server.folder / "train-000.tar", b"caption 17")
    url, options = f"{server.url}/train.json", {"batch_size": 1, "on_error": "skip"}  # needs spares
    assert 'sample "00017": .txt: its CRC-32' in refusal(epoch, url, workers)
    assert epoch(url, workers, **options) == epoch(server.folder / "train.json", **options)


def test_a_setting_that_is_no_time_is_refused(server, monkeypatch):
    monkeypatch.setenv("SHARDPIPE_TIMEOUT", "10s")
    assert "SHARDPIPE_TIMEOUT must be a number" in refusal(epoch, f"{server.url}/train.json")
