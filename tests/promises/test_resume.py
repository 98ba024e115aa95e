"""A state resumes with the very next batch, on any topology, and only on its own data."""

import json
import pickle
import shutil

import pytest
import torch
from support import valid_keys, write_shards
from torch.utils.data import DataLoader, get_worker_info

import shardpipe as sp
from shardpipe.storage.reader import Reader


def stream(source, **arguments):
    return sp.TrainStream(source, **{"batch_size": 12, "buckets": 32, "crop": "random"} | arguments)


def same(first, second):
    return first["__key__"] == second["__key__"] and torch.equal(first["image"], second["image"])


def test_a_cut_at_every_step_resumes_with_the_next_batch(manifest):
    with sp.Loader(stream(manifest, global_batch_size=24), num_workers=2) as loader:
        states, batches = [loader.state_dict()], []
        for batch in loader.batches(2 * len(loader) + 2):
            states.append(loader.state_dict())
            batches.append(batch)
    for cut, saved in enumerate(states[:-2]):
        assert len(json.dumps(saved)) < 1000
        with sp.Loader(stream(manifest, global_batch_size=24), num_workers=0) as resumed:
            resumed.load_state_dict(json.loads(json.dumps(saved)))
            assert resumed.epoch == cut // len(resumed)
            assert all(map(same, resumed.batches(2), batches[cut : cut + 2]))
            assert resumed.state_dict() == states[cut + 2]


def test_ranks_joined_are_the_single_rank_in_keys_pixels_and_state(manifest):
    whole = sp.Loader(stream(manifest))
    ranks = [
        sp.Loader(
            stream(manifest, batch_size=4, rank=rank, world_size=3), num_workers=0, threads=rank + 1
        )
        for rank in range(3)
    ]
    for batch, *parts in zip(*(loader.batches(12) for loader in [whole, *ranks]), strict=True):
        assert batch["__key__"] == [key for part in parts for key in part["__key__"]]
        assert torch.equal(batch["image"], torch.cat([part["image"] for part in parts]))
        assert all(loader.state_dict() == whole.state_dict() for loader in ranks)


def test_resuming_reads_no_consumed_sample(manifest, monkeypatch):
    first = sp.Loader(stream(manifest))
    first.skip(2)
    read, original = [], Reader.read_all
    monkeypatch.setattr(Reader, "read_all", lambda *a: read.extend(new := original(*a)) or new)
    with sp.Loader(stream(manifest), num_workers=0) as resumed:
        resumed.load_state_dict(first.state_dict())
        next(iter(resumed))
    monkeypatch.undo()
    captions = {data.decode() for data in read if data.startswith(b"caption")}
    consumed = {text for batch in sp.Loader(stream(manifest)).batches(2) for text in batch["txt"]}
    assert len(captions) >= 12 and not captions & consumed


def test_a_state_loaded_into_a_running_loader_takes_effect(manifest):
    with sp.Loader(stream(manifest), num_workers=1) as loader:
        saved = loader.state_dict()
        first = list(loader)
        loader.load_state_dict(saved)
        assert all(same(*pair) for pair in zip(loader, first, strict=True))


def test_a_moved_dataset_is_the_same_dataset(manifest, tmp_path):
    loader = sp.Loader(stream(manifest))
    loader.skip(3)
    moved = sp.Loader(stream(shutil.copytree(manifest.parent, tmp_path / "moved") / manifest.name))
    moved.load_state_dict(loader.state_dict())
    batch = next(iter(moved))
    assert same(batch, next(iter(loader))) and batch["__url__"][0].startswith(str(tmp_path))


@pytest.mark.parametrize(
    ("change", "named"),
    [({"seed": 1}, "seed"), ({"buckets": 64}, "bucket set"), ({"shuffle": "full"}, "shuffle")],
)
def test_a_state_of_another_order_is_refused_by_name(manifest, change, named):
    with pytest.raises(sp.ShardpipeError, match=rf"saved with another {named} \([^;]*$"):
        stream(manifest, **change).load_state_dict(stream(manifest).state_dict())


def test_a_state_of_other_data_or_a_damaged_one_is_refused(manifest, tmp_path):
    saved = stream(manifest).state_dict()
    with pytest.raises(sp.ShardpipeError, match="another dataset"):
        stream(write_shards(tmp_path, 101, 3, prefix="x")).load_state_dict(saved)
    with pytest.raises(sp.ShardpipeError, match="another kind of stream"):
        sp.ValStream(manifest, batch_size=1, buckets=32).load_state_dict(saved)
    damaged = [{"plan": 99}, {"epoch": -1}, {"progress": "1/0@4"}, {"progress": "999@12"}]
    for bad in [{"model": 1}, None, *(saved | change for change in damaged)]:
        with pytest.raises(sp.ShardpipeError, match="state"):
            loader = sp.Loader(stream(manifest))
            loader.load_state_dict(bad)
            next(iter(loader))


def test_a_job_saved_on_eight_ranks_goes_on_with_seven_then_with_another_batch_size(manifest):
    saved, keys = None, []
    for world_size, batch_size, count in (8, 2, 2), (7, 2, 1), (1, 5, None):
        for rank in range(world_size):
            arguments = {"batch_size": batch_size, "rank": rank, "world_size": world_size}
            with sp.Loader(stream(manifest, **arguments)) as loader:
                if saved:
                    loader.load_state_dict(saved)
                keys += valid_keys(loader.batches(count) if count else loader)
        saved = loader.state_dict()
    assert sorted(keys) == [f"{number:05}" for number in range(101)]
    assert (saved["epoch"], saved["progress"]) == (1, "")


def test_a_new_phase_keeps_the_epoch_count_and_needs_the_end_of_an_epoch(manifest, tmp_path):
    before = sp.Loader(stream(manifest))
    before.skip(2 * len(before) - 1)
    grown = write_shards(tmp_path, 120, 2)
    after = sp.Loader(stream(grown, buckets=64))
    with pytest.raises(sp.ShardpipeError, match="part-way through epoch 1"):
        after.load_state_dict(before.state_dict(), new_phase=True)
    before.skip(1)
    with pytest.raises(sp.ShardpipeError, match="new_phase=True"):
        after.load_state_dict(before.state_dict())
    after.load_state_dict(before.state_dict(), new_phase=True)
    assert after.epoch == 2
    keys = valid_keys(after.batches(3))
    restarted = sp.Loader(stream(grown, buckets=64))
    restarted.load_state_dict(after.state_dict(), new_phase=True)  # the same script, run again
    assert len(set(keys + valid_keys(restarted))) == 120 and restarted.epoch == 3


@pytest.mark.parametrize("workers", [0, 1, 3])
def test_a_stock_dataloader_gives_the_same_batches(manifest, workers):
    expected = list(sp.Loader(stream(manifest)).batches(12))
    assert all(map(same, expected, DataLoader(stream(manifest), None, num_workers=workers)))
    val = sp.ValStream(manifest, batch_size=7, buckets=32)
    stock = DataLoader(val, None, num_workers=workers)
    assert all(same(*pair) for _ in range(2) for pair in zip(stock, val, strict=True))


@pytest.mark.parametrize("persistent", [False, True])
def test_a_stock_dataloader_never_replays_in_silence(manifest, persistent):
    source = stream(manifest)
    stock = DataLoader(source, None, num_workers=1, persistent_workers=persistent)
    next(iter(stock))
    with pytest.raises(sp.ShardpipeError, match=r"shardpipe\.Loader"):
        next(iter(stock))
    with pytest.raises(sp.ShardpipeError, match=r"shardpipe\.Loader"):
        source.state_dict()


def test_without_workers_a_second_iterator_or_a_copy_goes_on(manifest):
    expected, source = list(sp.Loader(stream(manifest)).batches(3)), stream(manifest)
    assert all(same(batch, next(iter(DataLoader(source, None)))) for batch in expected[:2])
    assert same(expected[2], next(iter(pickle.loads(pickle.dumps(source)))))


def test_a_stock_worker_that_failed_does_not_drop_out_in_silence(manifest):
    def fail(batch):
        assert get_worker_info().id == 0
        return batch

    batches = iter(DataLoader(stream(manifest, batch_transform=fail), None, num_workers=2))
    for _ in range(3):
        next(batches)
        with pytest.raises(sp.ShardpipeError, match="batch_transform raised"):
            next(batches)
