"""Workers agree on which iterator they serve, whatever the loop does with its iterators."""

import multiprocessing
import os

import pytest
import torch
import webdataset as wds
from support.shardlists import names
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

import shardpipe as sp

SHARDS = "s{00..11}.tar"


def expected(epochs, **options):
    """Two workers that take turns give the order of one."""
    source = sp.ShardList(SHARDS, **options)
    return [names(source, 12) for _ in range(epochs)]


def loader(data, workers=2, **options):
    return DataLoader(data, None, num_workers=workers, multiprocessing_context="fork", **options)


class Late(IterableDataset):
    """While `absent` is set, a worker ends before it has touched the source."""

    def __init__(self, source):
        self.source, self.absent = source, None

    def __iter__(self):
        return iter(() if get_worker_info().id == self.absent else self.source)


@pytest.mark.parametrize("absent", [0, 1])
def test_a_worker_that_missed_an_iterator_is_in_step_at_the_next(absent):
    data = Late(sp.ShardList(SHARDS))
    data.absent = absent
    torch.manual_seed(0)
    next(iter(loader(data)))
    data.absent = None
    torch.manual_seed(0)  # so that the workers' seeds cannot tell the iterators apart
    assert names(loader(data), 12) == expected(2)[1]


def test_the_count_goes_on_across_loaders_of_every_kind():
    source = sp.ShardList(SHARDS)
    persistent = loader(source, persistent_workers=True)
    loaders = source, loader(source, 1), persistent, persistent, loader(source), source
    assert [names(items, 12) for items in loaders] == expected(6)


def test_other_loaders_do_not_move_the_count():
    train, orders = loader(sp.ShardList(SHARDS)), []
    for _ in range(2):
        orders.append(names(train, 12))
        assert len(list(loader(sp.ShardList(SHARDS, infinite=False)))) == 12
    assert orders == expected(2)


def test_webdatasets_epochs_are_fresh():
    data = wds.DataPipeline(sp.ShardList(SHARDS)).with_epoch(6)
    batches = wds.WebLoader(data, batch_size=None, num_workers=2)
    assert [names(batches) for _ in range(3)] == expected(3)


def test_ranks_forked_from_one_parent_count_apart():
    source, fork = sp.ShardList(SHARDS), multiprocessing.get_context("fork")
    results = fork.SimpleQueue()

    def run(rank):
        os.environ.update(RANK=str(rank), WORLD_SIZE="2")
        results.put([names(loader(source), 6) for _ in range(2)])

    for rank in range(2):
        process = fork.Process(target=run, args=(rank,))
        process.start()
        process.join()
        assert process.exitcode == 0
        assert results.get() == [order[rank::2] for order in expected(2)]
