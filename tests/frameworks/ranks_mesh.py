"""Two replicas of two ranks each."""

import torch
import torch.distributed as dist
from support.frameworks import SAVED, Script, crash_and_resume, recipe, report

import shardpipe as sp


def on_mesh(*arguments):
    script = Script(*arguments)
    exec(recipe("Tensor and context parallelism"), script.names)
    return script


def add_noise(sample):
    return sample | {"noise": torch.rand(())}


if __name__ == "__main__":
    dist.init_process_group("gloo")
    results = {
        when: crash_and_resume(lambda *a: on_mesh(*a).run("PyTorch"), saved, saved + 2)
        for when, saved in SAVED.items()
    }
    names = on_mesh().names
    torch.manual_seed(dist.get_rank())
    names["train"].stream.transform = add_noise
    results["noise"] = next(iter(names["train"]))["noise"].tolist()
    means = sp.Means(group=names["mesh"]["dp"])
    means.update(torch.tensor([True]), rank=torch.tensor([dist.get_rank()]))
    results["means"] = means.compute()
    report(results)
