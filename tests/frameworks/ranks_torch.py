"""The recipes that need torch alone, on two ranks."""

from functools import partial

import torch
import torch.distributed as dist
from support.frameworks import SAVED, Script, crash_and_resume, remove_checkpoints, report
from torch.nn.parallel import DistributedDataParallel

import shardpipe as sp


def live(heading, save_every, crash_after):
    script = Script(save_every, crash_after)
    script.names["model"] = DistributedDataParallel(script.names["model"])
    return script.run(heading)


def rescaled(heading):
    """Three lives in one epoch, each with a batch size of its own, and so a longer state."""
    lives = []
    for batch_size, crash_after in (8, 2), (3, 2), (5, None):
        script = Script(1, crash_after)
        stream = sp.TrainStream("train.json", batch_size=batch_size, buckets=64)
        script.names |= {"train": sp.Loader(stream), "epochs": 1}
        lives.append(script.run(heading)["train"])
    remove_checkpoints()
    return [batch for life in lives for batch in life]


def uneven_means():
    """Only rank 1 has a value under one name, and rank 0 has fillers alone under another."""
    means, rank = sp.Means(), dist.get_rank()
    means.update(torch.tensor([rank == 1] * 2), both=torch.tensor([1.0, 2.0]) + 10 * rank)
    if rank == 1:
        means.update(torch.tensor([True]), one=torch.tensor([5]))
    return means.compute()


if __name__ == "__main__":
    dist.init_process_group("gloo")
    results = {"means": uneven_means()}
    for heading in "PyTorch", "torch.distributed.checkpoint", "StatefulDataLoader":
        for when, saved in SAVED.items():
            results[f"{heading}, {when}"] = crash_and_resume(
                partial(live, heading), saved, saved + 2
            )
    report(results | {"rescaled": rescaled("torch.distributed.checkpoint")})
