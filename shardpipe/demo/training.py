"""A tiny denoiser trained on two ranks, and resumed on one."""

import gc
import json
import os
import signal
import sys
import warnings
from datetime import timedelta
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
import torch.distributed.nn  # imported once a process group exists, it would hold that for good
from torch import nn

from shardpipe.fields import Video
from shardpipe.plan.buckets import Buckets
from shardpipe.stream.loader import Loader
from shardpipe.stream.train import TrainStream
from shardpipe.stream.val import ValStream

RANKS, EPOCHS = 2, 3


class DemoRun(NamedTuple):
    """What is denoised, and how it is read."""

    key: str  # in a batch
    convolution: type[nn.Conv2d | nn.Conv3d]
    batch_size: int
    arguments: dict[str, Any]  # of both streams


def for_images() -> DemoRun:
    return DemoRun("image", nn.Conv2d, 8, {"buckets": 64, "on_error": "skip"})


def for_videos() -> DemoRun:
    buckets = Buckets(["24x24", "30x24", "24x30"], frames=[5, 9])
    fields = {"video": Video("mp4", fps=8), "caption": "txt"}
    return DemoRun("video", nn.Conv3d, 4, {"buckets": buckets, "fields": fields})


def train_on_two_ranks(folder: Path, task: DemoRun) -> None:
    torch.multiprocessing.spawn(_run_rank, (folder, task), RANKS)  # type: ignore[attr-defined,no-untyped-call]


def resume_on_one_rank(folder: Path, task: DemoRun) -> bool:
    """Whether the saved state gives the batch that the two ranks went on with."""
    saved = json.loads((folder / "checkpoint.json").read_text())
    alone: dict[str, Any] = {"batch_size": RANKS * task.batch_size, "rank": 0, "world_size": 1}
    stream = TrainStream(folder / "train.json", **task.arguments | alone)
    with Loader(stream, num_workers=0) as loader:
        loader.load_state_dict(saved["state"])
        keys: list[str] = next(iter(loader))["__key__"]
    print(f"  next batch on {RANKS} ranks: {' '.join(saved['next'][:4])} ...")
    print(f"  next batch on 1 rank:  {' '.join(keys[:4])} ...")
    return bool(keys == saved["next"])


def _run_rank(rank: int, folder: Path, task: DemoRun) -> None:
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    warnings.simplefilter("ignore")  # the resume, in the parent, shows the same ones once
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    meeting = f"file://{folder}/meeting"
    dist.init_process_group("gloo", meeting, timedelta(minutes=2), world_size=RANKS, rank=rank)
    _train(rank, folder, task)
    dist.barrier()
    gc.collect()  # the group's threads end with its last user; left running, they can abort
    dist.destroy_process_group()


def _train(rank: int, folder: Path, task: DemoRun) -> None:
    torch.set_num_threads(1)
    torch.manual_seed(rank)
    layers = task.convolution(3, 8, 3, padding=1), nn.ReLU(), task.convolution(8, 3, 3, padding=1)
    model = nn.parallel.DistributedDataParallel(nn.Sequential(*layers))
    optimiser = torch.optim.Adam(model.parameters(), 0.02)
    arguments: dict[str, Any] = task.arguments | {"batch_size": task.batch_size}
    train = Loader(TrainStream(folder / "train.json", **arguments), num_workers=0, threads=1)
    val = Loader(ValStream(folder / "val.json", **arguments), threads=1)

    for epoch in range(EPOCHS):
        keys, shapes = [], set()
        for batch in train:
            optimiser.zero_grad()
            (_losses(model, batch[task.key]) * batch["valid"]).mean().backward()
            optimiser.step()
            keys += [key for key, ok in zip(batch["__key__"], batch["valid"], strict=True) if ok]
            shapes.add(batch[task.key].shape)
        keys, loss = _gather(keys), _validate(model.module, val, task.key)
        if rank == 0:
            print(
                f"  epoch {epoch}: {len(train)} steps in {len(shapes)} shape(s), {len(keys)} "
                f"samples seen, {len(set(keys))} distinct; validation loss {loss:.4f}",
                flush=True,
            )

    train.skip(len(train) // 2)
    saved = {"state": train.state_dict(), "next": _gather(next(iter(train))["__key__"])}
    if rank == 0:
        (folder / "checkpoint.json").write_text(json.dumps(saved))


def _losses(model: nn.Module, pixels: torch.Tensor) -> torch.Tensor:
    clean = pixels / 255
    errors: torch.Tensor = model(clean + 0.2 * torch.randn_like(clean)) - clean
    return errors.square().flatten(1).mean(dim=1)


@torch.no_grad()
def _validate(model: nn.Module, loader: Loader, key: str) -> float:
    losses = torch.cat([_losses(model, batch[key])[batch["valid"]] for batch in loader])
    return float(torch.tensor(_gather(losses.tolist())).mean())


def _gather(items: list[Any]) -> list[Any]:
    parts: list[list[Any]] = [[] for _ in range(RANKS)]
    dist.all_gather_object(parts, items)
    return [item for part in parts for item in part]
