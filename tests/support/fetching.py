"""Runs streams, and reduces their batches to values that compare with ==."""

import pytest
import torch

import shardpipe as sp
from shardpipe.storage.sequential import open_sequential

SHARDS = "train-{000..002}.tar"
OPTIONS = {"batch_size": 8, "buckets": ["32x32", "36x28"]}


def plain(batch):
    """All of a batch but where it came from."""
    return {
        name: value.numpy().tobytes() if torch.is_tensor(value) else value
        for name, value in batch.items()
        if name != "__url__"
    }


def epoch(source, workers=0, kind=sp.TrainStream, **options):
    with sp.Loader(kind(source, **OPTIONS | options), num_workers=workers) as loader:
        return list(map(plain, loader))


def refusal(function, *arguments, **options):
    with pytest.raises(sp.ShardpipeError) as caught:
        function(*arguments, **options)
    return str(caught.value)


def index(urls, output, **options):
    return sp.build_manifest(urls, output, workers=1, **options)


def damage(tar, text):
    """Change one member's bytes, and keep the shard's length."""
    data = tar.read_bytes()
    assert text in data
    tar.write_bytes(data.replace(text, text.upper()))


def whole(url):
    """An object's bytes, read without a stream."""
    with open_sequential(url) as opened:
        return opened.file.read()
