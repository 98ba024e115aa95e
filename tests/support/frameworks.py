"""Runs the blocks of docs/guides/frameworks.md on real ranks, and judges what the model was given.

A launch is slow, so each `ranks_*.py` script plays many scenarios and writes down what it saw.
"""

import json
import multiprocessing
import os
import re
import shutil
import warnings
from contextlib import suppress
from functools import cached_property
from pathlib import Path

import torch
import torch.distributed as dist

import shardpipe as sp
from support import ROOT, valid_keys, write_shards

HERE = Path(__file__).parents[1] / "frameworks"
TRAIN, VAL = 101, 31  # samples; on two ranks, the last validation batch of rank 0 is a filler
STEPS, EPOCHS = 7, 3  # of 16 rows
SAVED = {"mid-epoch": STEPS + 2, "epoch's end": STEPS}
OFFLINE = {
    "GLOO_SOCKET_IFNAME": "lo" if Path("/sys/class/net/lo").exists() else "lo0",
    "CUDA_VISIBLE_DEVICES": "",
    "ACCELERATE_USE_CPU": "true",
    "HF_HUB_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "DO_NOT_TRACK": "1",
    "OMP_NUM_THREADS": "1",
}
VAL_MEAN = sum(range(VAL)) / VAL  # a validation sample's loss is its number


def recipe(heading):
    """The code under a heading of the page."""
    page = (ROOT / "docs/guides/frameworks.md").read_text()
    section = page.split(f"\n## {heading}\n")[1].split("\n## ")[0]
    (code,) = re.findall(r"^```python\n(.*?)^```", section, re.M | re.S)
    return compile(code, f"frameworks.md: {heading}", "exec")


# In the ranks.


class Crash(Exception):
    pass


class Script:
    """One life of a user's script, which crashes when handed training batch `crash_after` + 1."""

    def __init__(self, save_every=1000, crash_after=None):
        # A function that is defined in a block of the page can reach a worker in no other way.
        multiprocessing.set_start_method("fork", force=True)
        self.crash_after = crash_after
        self.seen = {"train": [], "val": [], "printed": []}
        torch.manual_seed(0)
        model = torch.nn.Linear(3, 1)
        self.names = {
            "model": model,
            "optimizer": torch.optim.SGD(model.parameters(), lr=0.1),
            "losses": self.losses,
            "print": lambda *values: self.seen["printed"].append(values),
        }
        exec(recipe("Common setting"), self.names)
        exec(recipe("Validation metrics"), self.names)
        self.names |= {"epochs": EPOCHS, "save_every": save_every}

    def losses(self, model, batch):
        outputs = model(batch["image"].float().mean((2, 3)) / 255)[:, 0]
        self.note(batch)
        if torch.is_grad_enabled():
            return (outputs - batch["cls"]) ** 2
        numbers = torch.tensor([float(key[1:]) for key in batch["__key__"]])
        return numbers.where(batch["valid"], torch.nan)

    def note(self, batch):
        training = torch.is_grad_enabled()
        if training and len(self.seen["train"]) == self.crash_after:
            raise Crash
        self.seen["train" if training else "val"].append(summary(batch))

    def losses_in_step(self, model, batch):
        """As DDP would, keep rank 0 from saving again before another has read the checkpoint."""
        if torch.is_grad_enabled() and not self.seen["train"]:
            dist.barrier()
        return self.losses(model, batch)

    def run(self, heading):
        self.names["losses"] = self.losses_in_step
        with suppress(Crash), warnings.catch_warnings(record=True) as caught:
            exec(recipe(heading), self.names)
        for loader in self.names["train"], self.names["val"]:
            if loader is not None:
                loader.close()
        self.names.pop("loader", None)  # a DataLoader left to the cycle collector is slow to stop
        dist.barrier()
        return self.seen | {"warnings": [str(warning.message) for warning in caught]}


def summary(batch):
    pixels = batch["image"].sum((1, 2, 3)).tolist()
    return {"__key__": batch["__key__"], "valid": batch["valid"].tolist(), "pixels": pixels}


def crash_and_resume(live, saved, crashed):
    """`live(save_every, crash_after)` is one life. The second has only the files of the first."""
    first, second = live(saved, crashed), live(saved, None)
    remove_checkpoints()
    return {"first": first, "second": second, "saved": saved, "crashed": crashed}


def remove_checkpoints():
    dist.barrier()  # another rank may still be reading them
    if dist.get_rank() == 0:
        for path in Path().iterdir():
            if path.suffix == ".pt":
                path.unlink()
            elif path.name in ("checkpoint", "checkpoints", "out"):
                shutil.rmtree(path)
    dist.barrier()


def refusal(action):
    try:
        action()
    except sp.ShardpipeError as error:
        return str(error)
    return "accepted"


def report(results):
    Path(f"rank-{dist.get_rank()}.json").write_text(json.dumps(results))
    dist.barrier()
    os._exit(0)  # frameworks keep the group alive, and its threads can abort an orderly exit


# In the tests.


class Launch:
    """A folder with data, in which ranks run and leave their results."""

    def __init__(self, folder):
        self.folder = folder
        sp.build_manifest(write_shards(folder, TRAIN, 3), folder / "train.json")
        sp.build_manifest(write_shards(folder, VAL, 2, "val", "v"), folder / "val.json")
        self.options = {"cwd": folder, "env": OFFLINE | {"HF_HOME": str(folder / "hub")}}

    def results(self):
        """By scenario, what each rank reported."""
        ranks = [json.loads(file.read_text()) for file in sorted(self.folder.glob("rank-*.json"))]
        assert len(ranks) >= 2
        return {scenario: [rank[scenario] for rank in ranks] for scenario in ranks[0]}

    @cached_property
    def expected(self):
        """The global batches, from one process that nothing interrupts."""
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".* pictures lose over a quarter")
            stream = sp.TrainStream(self.folder / "train.json", batch_size=16, buckets=64)
        with sp.Loader(stream) as loader:
            return [summary(batch) for batch in loader.batches(STEPS * EPOCHS)]

    def check_resume(self, ranks):
        """Equal steps, the very next batch after the checkpoint, and every sample once."""
        saved, crashed = ranks[0]["saved"], ranks[0]["crashed"]
        first, second = (joined([r[life]["train"] for r in ranks]) for life in ("first", "second"))
        assert first == self.expected[:crashed]
        assert second == self.expected[saved:]
        whole = first[:saved] + second
        for epoch in range(EPOCHS):
            keys = valid_keys(whole[epoch * STEPS :][:STEPS])
            assert sorted(keys) == [f"{number:05}" for number in range(TRAIN)]


def joined(ranks):
    """Global batches. It fails unless all ranks took the same number of steps."""
    return [
        {name: [row for batch in step for row in batch[name]] for name in step[0]}
        for step in zip(*ranks, strict=True)
    ]
