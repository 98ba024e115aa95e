"""The ranks of a machine ask for a stream's remote tars once between them, and see every change."""

import multiprocessing
import os
import time

import pytest
from support import valid_keys, write_tar
from support.fetching import refusal

import shardpipe as sp
from shardpipe.manifest.indexing import cached
from shardpipe.manifest.source import open_source

TARS, SPOTS, RANKS = 24, 2, 4  # tar 1 is in no spot check


@pytest.fixture
def urls(server, monkeypatch):
    """Tars of one sample each, which an earlier job has indexed."""
    monkeypatch.setattr(cached, "SPOT_CHECKS", SPOTS)
    monkeypatch.setattr("shardpipe.manifest.indexing.cached.usable_cores", lambda: 1)
    for number in range(TARS):
        write_tar(server.folder / f"{number}.tar", {f"{number}.txt": b"old"})
    pattern = f"{server.url}/{{0..{TARS - 1}}}.tar"
    start_job(pattern, 1)
    server.log.clear()
    return pattern


def start_job(urls, ranks):
    """The dataset that each rank finds. They open it in turn, as unlike in time as can be."""
    context = multiprocessing.get_context("fork")
    turn, results = context.Semaphore(0), context.Queue()

    def rank():
        with turn:
            results.put(open_source(urls).dataset)

    processes = [context.Process(target=rank, daemon=True) for _ in range(ranks)]
    for process in processes:
        process.start()
    time.sleep(cached.START_ERROR + 0.1 if ranks > 1 else 0)  # a real rank imports torch
    turn.release()
    datasets = [results.get(timeout=60) for _ in processes]
    for process in processes:
        process.join()
    return datasets


def change(server, number, files):
    os.utime(write_tar(server.folder / f"{number}.tar", files), (1, 1))


def test_ranks_share_one_round_of_requests_and_all_see_what_changed_before_they_began(server, urls):
    (before,) = set(start_job(urls, RANKS))
    assert len(server.log) == TARS + RANKS * SPOTS and not server.reads()
    change(server, 1, {"1.txt": b"new"})
    (after,) = set(start_job(urls, RANKS))
    assert after != before and [seen.path for seen in server.reads()] == ["/1.tar"]


def test_a_second_stream_of_a_process_sees_what_changed_since_the_first(server, urls):
    first = open_source(urls).dataset  # takes the answers of the earlier job, or asks itself
    change(server, 1, {"1.txt": b"new"})
    second = open_source(urls).dataset
    change(server, 1, {"1.txt": b"newer" * 10_000})
    assert len({first, second, open_source(urls).dataset}) == 3


@pytest.mark.parametrize("why", ["they are old", "another machine", "a spot check fails"])
def test_when_the_answers_of_another_process_are_not_taken(server, urls, monkeypatch, why):
    monkeypatch.setattr(cached, "START_ERROR", 0)
    change(server, 1, {"1.txt": b"new", "extra.txt": b"new"})
    if why == "they are old":
        monkeypatch.setattr(cached, "MAX_AGE", 0)
    elif why == "another machine":
        monkeypatch.setattr("socket.gethostname", lambda: "elsewhere")
    else:
        change(server, 0, {"0.txt": b"new"})
    assert len(open_source(urls)) == TARS + 1


@pytest.mark.parametrize(("text", "cause"), [(b"new", "CRC-32"), (b"new" * 10_000, "bytes")])
def test_a_change_after_the_shared_answers_is_an_error(server, urls, monkeypatch, text, cause):
    monkeypatch.setattr(cached, "START_ERROR", 0)
    change(server, 1, {"1.txt": text})
    message = refusal(lambda: valid_keys(sp.ValStream(urls, batch_size=4)))
    assert "/1.tar" in message and cause in message
