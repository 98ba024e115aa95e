"""Run by every rank under torchrun. An all-reduce at each step hangs if the ranks drift apart."""

import json
import sys
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
from support import valid_keys
from torch.utils.data import DataLoader

import shardpipe as sp


def in_step(batches, same_shape):
    for batch in batches:
        shape = torch.tensor(batch["image"].shape)
        dist.all_reduce(total := shape.clone())
        assert not same_shape or torch.equal(total, shape * dist.get_world_size())
        yield batch


def main(tars, out):
    # Before the process group exists, and from tars that all ranks ask to index at once.
    train = sp.Loader(sp.TrainStream(tars, batch_size=4, buckets=32), num_workers=2)
    val = sp.Loader(sp.ValStream(tars, batch_size=4, buckets=32), num_workers=1)
    dist.init_process_group("gloo", timeout=timedelta(seconds=120))
    rank, result = dist.get_rank(), {"train": [], "val": []}
    for _ in range(2):
        result["train"].append(valid_keys(in_step(train, same_shape=True)))
        result["val"].append(valid_keys(in_step(val, same_shape=False)))
    result["state"] = train.state_dict()

    unsynced = sp.TrainStream(tars, batch_size=4, buckets=32, sync_buckets=False)
    result["unsynced"] = valid_keys(in_step(sp.Loader(unsynced), same_shape=False))
    alone = [dist.new_group([r]) for r in range(dist.get_world_size())][rank]
    result["alone"] = valid_keys(
        sp.Loader(sp.TrainStream(tars, batch_size=8, buckets=32, group=alone))
    )

    sp_stream = sp.TrainStream(tars, batch_size=4, buckets=32)
    stock = DataLoader(sp_stream, None, num_workers=1, multiprocessing_context="spawn")
    result["stock"] = next(iter(stock))["__key__"]
    (out / f"{rank}.json").write_text(json.dumps(result))


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
    dist.barrier()
    dist.destroy_process_group()
