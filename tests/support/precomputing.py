"""A function to precompute, ranks that can be killed, and what their tars hold."""

import multiprocessing
import os
import signal
import tarfile
from pathlib import Path

import torch

import shardpipe as sp

OPTIONS = {"batch_size": 4, "buckets": 32, "crop": "random", "flip": True}


def encode(batch):
    """Every pixel counts, so another crop or flip gives another value."""
    pixels = batch["image"].float()
    latent = torch.nn.functional.avg_pool2d(pixels, 8).bfloat16()
    return {"latent": latent, "score": batch["image"][:, 0, :, 0].sum(1)}


class Counting:
    """`encode`, which notes the keys that it has been given."""

    def __init__(self, function=encode):
        self.function, self.keys = function, []

    def __call__(self, batch):
        self.keys += [k for k, valid in zip(batch["__key__"], batch["valid"], strict=True) if valid]
        return self.function(batch)


def rows(batches):
    """Each valid row as a dict of plain values, with the dtype of each tensor."""

    def plain(value):
        return (value.dtype, value.tolist()) if isinstance(value, torch.Tensor) else value

    return [
        {name: plain(column[row]) for name, column in batch.items() if name != "__url__"}
        for batch in batches
        for row in batch["valid"].nonzero()[:, 0].tolist()
    ]


def stored(data, **arguments):
    return rows(sp.ValStream(data, batch_size=16, **arguments))


def by_a_loop(stream, function=encode):
    """What `stored` should give, in the order of the stream's batches."""
    batches = (batch | function(batch) for batch in stream)
    return rows(
        {name: batch[name] for name in batch.keys() - {"image", "affine"}} for batch in batches
    )


def by_key(found):
    return sorted(found, key=lambda row: row["__key__"])


def keys_in_tars(folder):
    """One for each stored sample, whatever the records and the manifest say."""
    keys = []
    for path in Path(folder).glob("*.tar"):
        with tarfile.open(path) as tar:
            keys += [name.split(".")[0] for name in tar.getnames() if "precompute" in name]
    return sorted(keys)


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def exit_codes(world_size, work):
    """Run `work(rank)` in a process for each rank. A fork spares them the import of torch."""

    def rank_of_a_launcher(rank):
        os.environ.update(RANK=str(rank), WORLD_SIZE=str(world_size))
        torch.set_num_threads(1)
        work(rank)

    fork = multiprocessing.get_context("fork")
    ranks = [fork.Process(target=rank_of_a_launcher, args=(r,)) for r in range(world_size)]
    try:
        for process in ranks:
            process.start()
        for process in ranks:
            process.join(120)
        return [process.exitcode for process in ranks]
    finally:
        for process in ranks:
            process.kill()
