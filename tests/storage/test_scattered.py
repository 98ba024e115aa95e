"""Many reads in one system call give what `os.pread` gives for each."""

import multiprocessing
import os
import random
from concurrent.futures import ThreadPoolExecutor

import pytest

from shardpipe.storage import scattered
from shardpipe.storage.scattered import MAX_READS, MIN_READS, read_scattered

SIZE = 100_000


@pytest.fixture
def files(tmp_path):
    """The contents of some open files, by descriptor."""
    contents = {}
    for number in range(3):
        (path := tmp_path / str(number)).write_bytes(data := random.Random(number).randbytes(SIZE))
        contents[os.open(path, os.O_RDONLY)] = data
    yield contents
    for descriptor in contents:
        os.close(descriptor)


def check(files, count, seed=0, last=(SIZE - 10, 10)):
    rng = random.Random(seed)
    spans = [(rng.randrange(SIZE - 4096), rng.choice([0, 1, 7, 4096])) for _ in range(count - 1)]
    offsets, sizes = map(list, zip(*spans, last, strict=True))
    descriptors = rng.choices(list(files), k=count)
    reads = zip(descriptors, offsets, sizes, strict=True)
    expected = [files[descriptor][offset : offset + size] for descriptor, offset, size in reads]
    assert read_scattered(descriptors, sizes, offsets) == expected


@pytest.mark.parametrize("count", [1, MIN_READS, MAX_READS + 1, 3 * MAX_READS])
def test_any_number_of_reads_on_any_thread(files, count):
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(check, [files] * 6, [count] * 6, range(6)))


def test_no_member_takes_a_call_of_its_own_here_or_in_a_forked_child(files, monkeypatch):
    check(files, 200)
    if not scattered._calls:
        pytest.skip("this system has no io_submit")
    monkeypatch.delattr(os, "pread")
    check(files, 200)
    child = multiprocessing.get_context("fork").Process(target=check, args=(files, 200))
    child.start()
    child.join()
    assert child.exitcode == 0


def test_a_read_past_the_end_is_short(files):
    check(files, 200, last=(SIZE - 10, 50))


def test_a_fault_is_raised_and_harms_no_later_call(files, tmp_path):
    folder = os.open(tmp_path, os.O_RDONLY)
    with pytest.raises(IsADirectoryError):
        read_scattered([*files] * 50 + [folder], [5] * 151, [0] * 151)
    os.close(folder)
    check(files, 200)


@pytest.mark.parametrize("refused", ["setup", "submit", "get_events"])
def test_a_system_that_refuses_a_call_is_read_member_by_member(files, monkeypatch, refused):
    calls = scattered._calls and scattered._calls._replace(**{refused: -1})
    monkeypatch.setattr(scattered, "_calls", calls)
    monkeypatch.setattr(scattered, "_idle", [])
    check(files, 200)
    assert scattered._calls is None or len(scattered._idle) == 1  # no queue is lost time after time
