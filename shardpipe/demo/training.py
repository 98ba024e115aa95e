"""A tiny denoiser trained on two ranks, and resumed on one."""

import gc
import json
import os
import signal
import sys
import warnings
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.nn  # imported once a process group exists, it would hold that for good
from torch import nn

from shardpipe.stream.loader import Loader
from shardpipe.stream.train import TrainStream
from shardpipe.stream.val import ValStream

RANKS, BATCH_SIZE, EPOCHS = 2, 8, 3
_BOTH: dict[str, Any] = {"buckets": 64, "on_error": "skip"}


def train_on_two_ranks(folder: Path) -> None:
    torch.multiprocessing.spawn(_rank, (folder,), RANKS)  # type: ignore[attr-defined,no-untyped-call]


def resume_on_one_rank(folder: Path) -> bool:
    """Whether the saved state gives the batch that the two ranks went on with."""
    saved = json.loads((folder / "checkpoint.json").read_text())
    size = RANKS * BATCH_SIZE
    stream = TrainStream(folder / "train.json", batch_size=size, rank=0, world_size=1, **_BOTH)
    with Loader(stream, num_workers=0) as loader:
        loader.load_state_dict(saved["state"])
        keys: list[str] = next(iter(loader))["__key__"]
    print(f"  next batch on {RANKS} ranks: {' '.join(saved['next'][:4])} ...")
    print(f"  next batch on 1 rank:  {' '.join(keys[:4])} ...")
    return bool(keys == saved["next"])


def _rank(rank: int, folder: Path) -> None:
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    warnings.simplefilter("ignore")  # the resume, in the parent, shows the same ones once
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    meeting = f"file://{folder}/meeting"
    dist.init_process_group("gloo", meeting, timedelta(minutes=2), world_size=RANKS, rank=rank)
    _train(rank, folder)
    dist.barrier()
    gc.collect()  # the group's threads end with its last user; left running, they can abort
    dist.destroy_process_group()


def _train(rank: int, folder: Path) -> None:
    torch.set_num_threads(1)
    torch.manual_seed(rank)
    layers = nn.Conv2d(3, 8, 3, padding=1), nn.ReLU(), nn.Conv2d(8, 3, 3, padding=1)
    model = nn.parallel.DistributedDataParallel(nn.Sequential(*layers))
    optimiser = torch.optim.Adam(model.parameters(), 0.02)
    stream = TrainStream(folder / "train.json", batch_size=BATCH_SIZE, **_BOTH)
    train = Loader(stream, num_workers=0, threads=1)
    val = Loader(ValStream(folder / "val.json", batch_size=BATCH_SIZE, **_BOTH), threads=1)

    for epoch in range(EPOCHS):
        keys, shapes = [], set()
        for batch in train:
            optimiser.zero_grad()
            (_losses(model, batch["image"]) * batch["valid"]).mean().backward()
            optimiser.step()
            keys += [key for key, ok in zip(batch["__key__"], batch["valid"], strict=True) if ok]
            shapes.add(batch["image"].shape)
        keys, loss = _gathered(keys), _validate(model.module, val)
        if rank == 0:
            print(
                f"  epoch {epoch}: {len(train)} steps in {len(shapes)} shape(s), {len(keys)} "
                f"samples seen, {len(set(keys))} distinct; validation loss {loss:.4f}",
                flush=True,
            )

    train.skip(len(train) // 2)
    saved = {"state": train.state_dict(), "next": _gathered(next(iter(train))["__key__"])}
    if rank == 0:
        (folder / "checkpoint.json").write_text(json.dumps(saved))


def _losses(model: nn.Module, images: torch.Tensor) -> torch.Tensor:
    clean = images / 255
    errors: torch.Tensor = model(clean + 0.2 * torch.randn_like(clean)) - clean
    return errors.square().mean(dim=(1, 2, 3))


@torch.no_grad()
def _validate(model: nn.Module, loader: Loader) -> float:
    losses = torch.cat([_losses(model, batch["image"])[batch["valid"]] for batch in loader])
    return float(torch.tensor(_gathered(losses.tolist())).mean())


def _gathered(items: list[Any]) -> list[Any]:
    parts: list[list[Any]] = [[] for _ in range(RANKS)]
    dist.all_gather_object(parts, items)
    return [item for part in parts for item in part]
