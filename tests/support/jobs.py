"""Runs the pages of docs/jobs. As a module under torchrun, it runs one function on each rank."""

import importlib.util
import inspect
import os
import shlex
import sys
import tempfile
from pathlib import Path

import torch
import torch.distributed as dist

from support import examples, torchrun
from support.commands import printed


def run_commands(block):
    for line in block.splitlines():
        printed(*shlex.split(line)[1:])


def run_page(page, *, without=(), **names):
    """Run the Python blocks but those numbered in `without`, and return the names they leave."""
    names = {"device": "cpu", "epochs": 1} | names
    for number, code in enumerate(examples(page)):
        if number not in without:
            exec(code, names)
    names["train"].close()
    return names


def on_ranks(count, function):
    """What a test file's function returns on each rank of a process group."""
    with tempfile.TemporaryDirectory() as folder:
        arguments = inspect.getfile(function), function.__name__, folder
        torchrun(count, "-m", __name__, *arguments, env={"HF_HUB_OFFLINE": "1"})
        return [torch.load(Path(folder, str(rank)), weights_only=False) for rank in range(count)]


def _one_rank(file, function, folder):
    spec = importlib.util.spec_from_file_location(Path(file).stem, file)
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    dist.init_process_group("gloo")
    torch.save(getattr(module, function)(), Path(folder, str(dist.get_rank())))
    dist.barrier()
    os._exit(0)  # Gloo can abort in an orderly exit


if __name__ == "__main__":
    _one_rank(*sys.argv[1:])
