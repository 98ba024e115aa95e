"""Shard names, shards and pipelines for the tests of whole shards."""

from itertools import islice
from pathlib import Path

import torch
import webdataset as wds

import shardpipe as sp
from support import picture, write_shards

RATIOS = {"16:9": (64, 36), "1:1": (48, 48)}


def names(items, count=None):
    return [Path(item["url"]).stem for item in islice(items, count)]


def hands(source, workers, count=None, **options):
    """The first shards of each of so many one-worker ranks."""
    return [
        names(sp.ShardList(source, rank=rank, world_size=workers, **options), count)
        for rank in range(workers)
    ]


def write_ratios(folder, wide, square, samples=4):
    """So many shards of each of two aspect ratios, as a source."""
    source = {}
    for (ratio, size), name, shards in zip(
        RATIOS.items(), ("wide", "square"), (wide, square), strict=True
    ):

        def make(number, prefix, size=size):
            return {f"{prefix}{number}.jpg": picture(*size, number), f"{prefix}{number}.txt": b"a"}

        source[ratio] = write_shards(folder, shards * samples, shards, name, name, make)
    return source


def pipeline(source, *stages, **options):
    return wds.DataPipeline(sp.ShardList(source, **options), sp.read_shards(), *stages)


def same(first, second):
    """Whether two batches have the same keys, in the same order, and the same values."""
    return list(first) == list(second) and all(
        a.dtype == b.dtype and torch.equal(a, b) if isinstance(a, torch.Tensor) else a == b
        for a, b in zip(first.values(), second.values(), strict=True)
    )
