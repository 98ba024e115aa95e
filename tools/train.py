"""The reference trainer: a small convolutional denoiser, for any manifest of pictures.

    python tools/train.py train.json --val val.json
    torchrun --nproc-per-node 8 tools/train.py train.json --val val.json
    python tools/train.py --val val.json          # validate the checkpoint, and train nothing

Run the same command again, on any number of ranks, to go on from the checkpoint. For a task of your
own, replace `add_noise`, `new_model` and `losses`.
"""

import argparse
import gc
import json
import math
import os
import sys
from collections.abc import Iterator
from contextlib import nullcontext
from itertools import islice
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.nn  # imported once a process group exists, it would hold that for good
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim.lr_scheduler import LambdaLR
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

import shardpipe as sp

Batch = dict[str, Any]

NOISE = 25  # standard deviation, in grey levels
MOMENTUM = 0.8, 0.9  # at the start of warm-up, and from its end
RANK, WORLD_SIZE = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))


def add_noise(sample: Batch) -> Batch:
    """The stream seeds each visit to a sample, so the noise is the same on any topology."""
    image = sample["image"]
    noisy = image + NOISE * torch.randn(image.shape)
    return {"image": image, "noisy": noisy.round().clamp(0, 255).byte()}


def new_model(width: int = 16) -> nn.Module:
    """It takes any bucket's shape. BatchNorm would make the result depend on the world size."""
    layers: list[nn.Module] = []
    for inputs in 3, width, width:
        layers += [nn.Conv2d(inputs, width, 3, padding=1), nn.GroupNorm(4, width), nn.SiLU()]
    return nn.Sequential(*layers, nn.Conv2d(width, 3, 3, padding=1))


def losses(model: nn.Module, batch: Batch, device: torch.device) -> Tensor:
    """For each row, the squared error of the predicted noise. Predicting none scores about 1."""
    # Pictures cross the bus as bytes, from pinned memory, while the host goes on.
    image, noisy = (batch[key].to(device, non_blocking=True).float() for key in ("image", "noisy"))
    error: Tensor = model(noisy / 127.5 - 1) - (noisy - image) / NOISE
    return error.square().mean((1, 2, 3))


@torch.no_grad()
def validate(ema: AveragedModel, loader: sp.Loader, device: torch.device) -> dict[str, float]:
    means = sp.Means()
    for batch in loader:
        loss = losses(ema, batch, device)
        means.update(
            batch["valid"], val_loss=loss, val_psnr=10 * (255**2 / NOISE**2 / loss).log10()
        )
    return means.compute()


def accumulate(
    model: nn.Module, batches: Iterator[Batch], count: int, device: torch.device, means: sp.Means
) -> None:
    """The mean gradient of the next `count` batches. Ranks exchange it once, after the last."""
    for number, batch in enumerate(islice(batches, count), 1):
        with (
            model.no_sync()
            if isinstance(model, DistributedDataParallel) and number < count
            else nullcontext()
        ):
            loss = losses(model, batch, device)
            valid = batch["valid"].to(device, non_blocking=True)
            ((loss * valid).mean() / count).backward()
        means.update(valid, loss=loss)


def train(args: argparse.Namespace, device: torch.device, val: sp.Loader | None) -> None:
    # The order rests on the global batch size alone, so every world size trains on the same steps.
    stream = sp.TrainStream(
        args.train,
        batch_size=batch_size_for(args.equivalent_batch_size, args.batch_size),
        global_batch_size=args.equivalent_batch_size,
        buckets=args.resolution,
        crop="random",
        transform=add_noise,
        seed=args.seed,
    )
    loader = sp.Loader(stream, num_workers=args.workers, pin_memory=device.type == "cuda")
    full = stream.batches_per_step
    warm_up = full * round(args.warmup_epochs * len(loader) / full)  # in batches, as is `done`
    total = args.epochs * len(loader)

    def warmed(done: int) -> float:
        return min(1, done / warm_up) if warm_up else 1

    def rate(done: int) -> float:
        return (0.1 + 0.9 * warmed(done)) * (1 + math.cos(math.pi * done / total)) / 2

    torch.manual_seed(args.seed)
    model = new_model().to(device)
    ema = AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(args.ema_decay)).eval()
    optimizer = torch.optim.SGD(model.parameters(), args.lr, MOMENTUM[0])
    parts: dict[str, Any] = {"model": model, "ema": ema, "optimizer": optimizer, "loader": loader}
    done = saved_at = 0
    if args.checkpoint.exists():
        saved = torch.load(args.checkpoint, map_location="cpu")
        if (before := saved["equivalent_batch_size"]) != args.equivalent_batch_size:
            sys.exit(f"{args.checkpoint} was trained with --equivalent-batch-size {before}.")
        if (before := saved["optimizer"]["param_groups"][0]["initial_lr"]) != args.lr:
            sys.exit(f"{args.checkpoint} was trained with --lr {before}.")
        for name, part in parts.items():
            part.load_state_dict(saved[name])
        done = saved_at = saved["steps"] * full  # batches differ by world size, and steps do not
        report(resumed=saved["steps"])
    scheduler = LambdaLR(optimizer, rate, last_epoch=done - 1)
    replica = replicated(model, device)

    def save() -> None:
        if RANK == 0:  # every part is the same on all ranks
            state = {name: part.state_dict() for name, part in parts.items()}
            state |= {"steps": done // full, "equivalent_batch_size": args.equivalent_batch_size}
            write_whole(state, args.checkpoint)
        report(saved=done // full)

    for epoch in range(loader.epoch, args.epochs):
        batches, means, end = iter(loader), sp.Means(), (epoch + 1) * len(loader)
        while done < end:
            # A step never spans the end of warm-up, so each later one is exactly a global batch.
            stop = min(warm_up, end) if done < warm_up else end
            count = min(round(1 + (full - 1) * warmed(done)), stop - done)
            momentum = MOMENTUM[0] + (MOMENTUM[1] - MOMENTUM[0]) * warmed(done)
            optimizer.param_groups[0]["momentum"] = momentum
            if args.verbose:
                report(
                    batch=done, accumulate=count, lr=scheduler.get_last_lr()[0], momentum=momentum
                )

            optimizer.zero_grad()
            accumulate(replica, batches, count, device, means)
            optimizer.step()
            ema.update_parameters(model)
            for _ in range(count):
                scheduler.step()
            done += count

            # Between global batches, a checkpoint suits every world size.
            if done - saved_at >= args.save_every * full and done % full == 0 and done < end:
                save()
                saved_at = done
        metrics = means.compute() | (validate(ema, val, device) if val is not None else {})
        report(epoch=epoch, **metrics, **loader.stats())
        save()
        saved_at = done


def batch_size_for(equivalent: int, most: int) -> int:
    """The largest batch for one rank of which a whole number make the equivalent batch."""
    share, rest = divmod(equivalent, WORLD_SIZE)
    if rest:
        sys.exit(f"--equivalent-batch-size {equivalent} cannot be split over {WORLD_SIZE} ranks.")
    return max(size for size in range(1, min(most, share) + 1) if share % size == 0)


def replicated(model: nn.Module, device: torch.device) -> nn.Module:
    if not dist.is_initialized():
        return model
    replica = DistributedDataParallel(model)
    # DDP regroups the gradients after its first backward pass, which changes how their sums round.
    # With that behind it, a resumed run adds them up just as an unbroken one does.
    replica(torch.zeros(1, 3, 8, 8, device=device)).sum().backward()
    return replica


def write_whole(state: dict[str, Any], path: Path) -> None:
    """A run killed at any moment leaves the old checkpoint or the new one."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with open(f"{path}.part", "wb") as file:
        torch.save(state, file)
        file.flush()
        os.fsync(file.fileno())
    os.replace(file.name, path)


def report(**values: object) -> None:
    if RANK == 0:
        print(json.dumps(values), flush=True)


def parse_arguments() -> argparse.Namespace:
    def positive(text: str) -> int:
        if int(text) < 1:
            raise ValueError
        return int(text)

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=Help)
    add = parser.add_argument
    add("train", nargs="?", help="manifest to train on")
    add("--val", help="manifest to validate on")
    add("--checkpoint", type=Path, default="checkpoint.pt", help="resumed from, if it exists")
    add("--save-every", type=positive, default=1000, help="global batches between checkpoints")
    add("--epochs", type=positive, default=10, help="length of the whole run")
    add("--warmup-epochs", type=float, default=1.0, help="may be a fraction")
    add("--batch-size", type=positive, default=16, help="most pictures on one rank at a time")
    add("--equivalent-batch-size", type=positive, default=64, help="pictures in a step")
    add("--resolution", type=positive, default=128, help="side of the square bucket")
    add("--lr", type=float, default=0.1, help="learning rate, before its cosine decay")
    add("--ema-decay", type=float, default=0.99, help="for each optimiser step")
    add("--seed", type=int, default=0, help="of the weights, the order and the noise")
    add("--workers", type=int, default=2, help="processes that make training batches")
    add("--val-workers", type=int, default=0, help="processes that make validation batches")
    add(
        "--device",
        choices=["cpu", "cuda"],
        default="cuda" if torch.cuda.is_available() else "cpu",
        help="where the model runs",
    )
    add("--verbose", action="store_true", help="report every optimiser step")
    args = parser.parse_args()
    if not args.train and not (args.val and args.checkpoint.exists()):
        parser.error("give a manifest to train on, or --val and an existing --checkpoint")
    if not (0 <= args.warmup_epochs <= args.epochs and 0 <= args.ema_decay <= 1 and args.lr > 0):
        parser.error("--warmup-epochs must be 0 to --epochs, --ema-decay 0 to 1, and --lr over 0")
    return args


class Help(argparse.ArgumentDefaultsHelpFormatter, argparse.RawDescriptionHelpFormatter):
    pass


def main() -> None:
    args = parse_arguments()
    device = torch.device("cpu")
    if args.device == "cuda":
        device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
        torch.cuda.set_device(device)
        torch.backends.cudnn.deterministic = True
    if WORLD_SIZE > 1:
        dist.init_process_group("nccl" if device.type == "cuda" else "gloo")

    val = None
    if args.val:
        stream = sp.ValStream(
            args.val, batch_size=args.batch_size, buckets=args.resolution, transform=add_noise
        )
        val = sp.Loader(stream, num_workers=args.val_workers, pin_memory=device.type == "cuda")
    if args.train:
        train(args, device, val)
    elif val is not None:
        ema = AveragedModel(new_model(), device).eval()
        ema.load_state_dict(torch.load(args.checkpoint, map_location="cpu")["ema"])
        report(**validate(ema, val, device))
    if dist.is_initialized():
        gc.collect()  # the group's threads end with its last user; left running, they can abort
        dist.destroy_process_group()


if __name__ == "__main__":
    try:
        main()
    except sp.ShardpipeError as error:
        sys.exit(str(error))
