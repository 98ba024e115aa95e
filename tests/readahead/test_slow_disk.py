"""A slow disk is read in long ranges, and gives the batches and the errors of a fast one."""

import errno
import gzip
import os
import random
import shutil
import threading
from itertools import islice
from pathlib import Path

import pytest
from support import sample, valid_keys, write_shards
from support.disks import Disk, overwrite, vanish
from support.fetching import OPTIONS, epoch, index, plain, refusal
from support.reading import flip
from support.servers import Server
from torch.utils.data import DataLoader

import shardpipe as sp
from shardpipe.readahead.gauge import DiskGauge
from shardpipe.readahead.spool import MIN_LARGE_BYTES

pytestmark = pytest.mark.filterwarnings("ignore:.*mostly fillers")

SAMPLES = 120
KINDS = [sp.TrainStream, sp.ValStream]
LITTLE_AHEAD = sp.Remote(read_ahead=12 * MIN_LARGE_BYTES)


def half_large(number, prefix):
    (jpg, picture), *others = sample(number, prefix).items()
    padding = f"<{number}>".encode().ljust(MIN_LARGE_BYTES * (number % 2))
    return {jpg: picture + padding, **dict(others)}


@pytest.fixture(scope="module")
def sound(tmp_path_factory, _isolated):
    folder = tmp_path_factory.mktemp("slow")
    return index(write_shards(folder, SAMPLES, 3, make=half_large), folder / "train.json")


@pytest.fixture
def copy(sound, tmp_path):
    """A manifest whose shards may be damaged."""
    return shutil.copytree(sound.parent, tmp_path / "copy") / sound.name


@pytest.fixture
def disk(monkeypatch):
    return Disk(monkeypatch)


def fast_and_slow(disk, function, *arguments, **options):
    """The result on each kind of disk. The counts that are left are those of the slow one."""
    results = []
    for disk.seek in 0, 0.02:
        disk.reads.clear()
        results.append(function(*arguments, **options))
    return results


def spool_size(loader):
    return os.fstat(loader._runner.pipeline.reader.spool.descriptor).st_size


@pytest.mark.parametrize(("decode", "workers"), [(False, 0), (True, 1)])
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("mixed", [False, True])
def test_the_same_batches_take_few_seeks(disk, sound, manifest, mixed, kind, decode, workers):
    # Weighted by size: a source this small has no blocks, so a part of it would be full of gaps.
    source = sp.Mix({"large": (sound, SAMPLES), "small": (manifest, 101)}) if mixed else sound
    fast, slow = fast_and_slow(disk, epoch, source, workers, kind, decode=decode)
    assert fast == slow and len(slow) >= SAMPLES / 8
    assert 0 < disk.seeks() < SAMPLES / 4


def test_a_pass_reads_each_byte_once(disk, sound):
    epoch(sound, kind=sp.ValStream, decode=False)
    assert 0.9 < disk.bytes_read() / sum(map(os.path.getsize, sound.parent.glob("*.tar"))) <= 1


def test_a_fast_disk_is_read_by_member_with_no_memory_or_thread_for_reading_ahead(disk, sound):
    disk.seek = 0
    with sp.Loader(sp.ValStream(sound, batch_size=8, decode=False)) as loader:
        for _ in loader:
            assert spool_size(loader) == 0
            assert "shardpipe-fetch" not in {thread.name for thread in threading.enumerate()}
        assert len(disk.reads) == 3 * SAMPLES and disk.bytes_read() == loader.stats()["bytes_read"]


def test_read_ahead_bounds_the_memory_which_is_given_back(disk, sound, caplog):
    stream = sp.TrainStream(sound, remote=LITTLE_AHEAD, batch_size=2, decode=False)
    with sp.Loader(stream, prefetch=1) as loader:
        sizes = [spool_size(loader) for _ in loader.batches(3 * len(loader))]
        spool = loader._runner.pipeline.reader.spool
    under_way = 2 * 2 * MIN_LARGE_BYTES
    assert LITTLE_AHEAD.read_ahead / 4 < max(sizes) <= LITTLE_AHEAD.read_ahead + under_way
    assert os.fstat(spool.descriptor).st_size == 0 and not caplog.messages


@pytest.mark.parametrize("seed", range(6))
def test_no_batch_depends_on_when_the_disk_changes_its_speed(copy, monkeypatch, seed):
    def run():
        with sp.Loader(KINDS[seed % 2](copy, **options), **settings) as loader:
            return [plain(batch) for _ in range(2) for batch in loader], loader.stats()["skipped"]

    draws = random.Random(seed)
    for number in draws.sample(range(40), 5):
        flip(copy.with_name("train-000.tar"), b"<%d>" % number)
    options = OPTIONS | {"on_error": sp.Skip(limit=0.5), "decode": draws.random() < 0.5}
    options |= {"remote": draws.choice([LITTLE_AHEAD, sp.Remote()])}
    settings = {"num_workers": seed % 3, "prefetch": draws.randint(1, 3)}
    monkeypatch.setattr(DiskGauge, "is_slow", lambda *_: False)
    expected = run()
    monkeypatch.setattr(DiskGauge, "is_slow", lambda *_: draws.random() < 0.6)
    assert run() == expected and expected[1] == 10
    assert "shardpipe-fetch" not in {thread.name for thread in threading.enumerate()}


def test_a_disk_that_becomes_fast_gets_its_memory_back(sound, monkeypatch):
    slow = iter([True] * 8)
    monkeypatch.setattr(DiskGauge, "is_slow", lambda *_: next(slow, False))
    with sp.Loader(sp.TrainStream(sound, **OPTIONS), num_workers=0) as loader:
        sizes = [spool_size(loader) for _ in loader]
    assert all(sizes[:8]) and not any(sizes[10:])


def test_a_state_resumes_on_either_kind_of_disk(disk, sound):
    def resumed(state):
        with sp.Loader(sp.TrainStream(sound, **OPTIONS), num_workers=0) as loader:
            loader.load_state_dict(state)
            return list(map(plain, loader.batches(3)))

    with sp.Loader(sp.TrainStream(sound, **OPTIONS), num_workers=0) as loader:
        steps = len(loader)
        run = [(plain(batch), loader.state_dict()) for batch in loader.batches(steps + 4)]
    for cut in 0, 7, steps - 2, steps - 1:
        expected = [batch for batch, _ in run[cut + 1 : cut + 4]]
        assert fast_and_slow(disk, resumed, run[cut][1]) == [expected] * 2


@pytest.mark.parametrize(("kind", "number"), [(sp.TrainStream, 16), (sp.ValStream, 17)])
def test_a_damaged_member_is_one_samples_fault(disk, copy, kind, number):
    """Picture 16 is small, and 17 large."""
    flip(copy.with_name("train-000.tar"), b"<%d>" % number)
    fast, slow = fast_and_slow(disk, refusal, epoch, copy, kind=kind)
    assert fast == slow and f'train-000.tar: sample "{number:05}": .jpg: its CRC-32' in slow
    fast, slow = fast_and_slow(disk, epoch, copy, 1, kind, on_error="skip")
    valid = sum(sum(batch["valid"]) for batch in slow)
    assert fast == slow and valid == SAMPLES - 1


@pytest.mark.parametrize("decode", [True, False])
@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda path: os.truncate(path, 600), "has 600 bytes"),
        (overwrite, "written to"),
        (vanish, "cannot open this shard"),
    ],
)
def test_a_shard_that_changes_ends_the_run_until_it_is_restored(
    disk, sound, copy, damage, message, decode
):
    options = OPTIONS | {"decode": decode, "on_error": sp.Skip(limit=0.99), "remote": LITTLE_AHEAD}
    os.utime(shard := copy.with_name("train-001.tar"), (0, 0))
    with sp.Loader(sp.TrainStream(copy, **options), num_workers=0) as loader:
        batches = list(loader.batches(8))
        damage(shard)
        error = refusal(lambda: [batches.append(batch) for batch in loader.batches(100)])
        assert error.startswith(str(shard)) and message in error
        shutil.copy(sound.with_name(shard.name), shard)
        batches += loader.batches(10)
        assert loader.stats()["skipped"] == 0
    expected = islice(sp.TrainStream(sound, **options), len(batches))
    assert list(map(plain, batches)) == list(map(plain, expected))


def test_a_shard_that_was_replaced_before_the_run_is_never_skipped(disk, copy):
    overwrite(copy.with_name("train-001.tar"))
    for error in fast_and_slow(disk, refusal, epoch, copy, on_error="skip"):
        assert "train-001.tar: no longer has the tar header" in error


@pytest.mark.parametrize("failures", [3, 10**6])
def test_a_fault_of_the_disk_is_tried_again_and_never_skipped(disk, sound, monkeypatch, failures):
    def pread(*arguments):
        if threading.current_thread().name == "shardpipe-fetch" and next(left, False):
            raise OSError(errno.ESTALE, "Stale file handle")
        return real(*arguments)

    real, left = os.pread, iter(range(1, failures + 1))
    monkeypatch.setattr(os, "pread", pread)
    monkeypatch.setattr("shardpipe.storage.retry.PAUSES", [0] * 8)
    stream = sp.ValStream(sound, batch_size=8, decode=False, on_error="skip")
    if failures == 3:
        assert len(valid_keys(stream)) == SAMPLES and next(left, None) is None
    else:
        assert "the disk has failed" in refusal(list, stream)


@pytest.mark.parametrize("thread", ["shardpipe-gauge", "shardpipe-fetch"])
def test_a_disk_that_hangs_keeps_to_the_timeout(disk, sound, monkeypatch, thread):
    def pread(*arguments):
        if threading.current_thread().name == thread:
            answers.wait()
        return real(*arguments)

    real, answers = os.pread, threading.Event()
    monkeypatch.setattr(os, "pread", pread)
    monkeypatch.setattr("shardpipe.waiting.MAX_CLOSING", 0)
    loader = sp.Loader(sp.ValStream(sound, **OPTIONS), timeout=0.1)
    try:
        assert "the disk that holds" in refusal(list, loader)
    finally:
        answers.set()
        for left in threading.enumerate():
            if left.name == thread:
                left.join()


def test_a_slow_disk_mixes_with_a_store_and_a_compressed_shard(disk, sound, manifest, tmp_path):
    (tar,) = write_shards(tmp_path, 40, 1, prefix="z")
    (packed := tmp_path / "z.tgz").write_bytes(gzip.compress(Path(tar).read_bytes()))
    with Server(manifest.parent) as server:
        sources = sound, f"{server.url}/{manifest.name}", index(packed, tmp_path / "z.json")
        mix = sp.Mix({str(number): (source, 1) for number, source in enumerate(sources)})
        fast, slow = fast_and_slow(disk, epoch, mix, decode=False)
    assert fast == slow and {name for batch in slow for name in batch["source"]} == set("012")
    assert max(read.size for read in disk.reads) > 4 * MIN_LARGE_BYTES


def test_the_workers_of_a_stock_dataloader_each_read_ahead(disk, sound):
    stream = sp.ValStream(sound, **OPTIONS)
    stream.batch_transform = lambda batch: (plain(batch), max(read.size for read in disk.reads))
    batches, longest = zip(*DataLoader(stream, None, num_workers=2, collate_fn=tuple), strict=True)
    assert list(batches) == epoch(sound, kind=sp.ValStream)
    assert min(longest[-2:]) > 2 * MIN_LARGE_BYTES
