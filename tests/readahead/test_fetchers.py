"""Waiting for reads: in which order they run, for how long, and what a failure does."""

import threading
from contextlib import closing

import pytest

from shardpipe.errors import ShardpipeError
from shardpipe.readahead.prefetcher import THREADS, Fetchers
from shardpipe.storage.retry import Outage
from shardpipe.waiting import WaitReason, Watch


def times_out(fetchers, requests):
    with Watch(0.01).during(WaitReason("", "")), pytest.raises(ShardpipeError, match="fetched"):
        fetchers.wait(requests)


def test_a_wait_can_time_out_and_be_taken_up_again():
    arrived = threading.Event()
    with closing(Fetchers(lambda _: arrived.wait())) as fetchers:
        requests = [fetchers.start("range")]
        times_out(fetchers, requests)
        arrived.set()
        fetchers.wait(requests)


def test_a_read_that_gave_up_early_is_made_once_more_within_the_timeout():
    tries, back = [], threading.Event()

    def read(range):
        tries.append(range)
        if len(tries) == 1:
            raise Outage("down")
        back.wait()

    with closing(Fetchers(read)) as fetchers:
        request = fetchers.start("range")
        while not request.done:
            back.wait(0.001)
        times_out(fetchers, [request])
        back.set()
        fetchers.wait([request])
    assert tries == ["range"] * 2


def test_an_error_is_raised_by_the_wait_for_its_own_request():
    with closing(Fetchers(lambda number: 1 / number)) as fetchers:
        failing, sound = fetchers.start(0), fetchers.start(1)
        fetchers.wait([sound])
        with pytest.raises(ZeroDivisionError):
            fetchers.wait([failing])


def test_an_urgent_read_goes_before_those_that_wait():
    order, entered, turns = [], threading.Semaphore(0), threading.Semaphore(0)

    def read(name):
        if name == "busy":
            entered.release()
            turns.acquire()
        else:
            order.append(name)

    with closing(Fetchers(read)) as fetchers:
        for _ in range(THREADS):
            fetchers.start("busy")
            entered.acquire()
        requests = [fetchers.start("early"), fetchers.start("due", urgent=True)]
        turns.release()
        fetchers.wait(requests)
        turns.release(THREADS)
    assert order == ["due", "early"]
