"""A GPU for the tests: the machine's own, or a stand-in that is made of the CPU."""

from contextlib import nullcontext
from types import SimpleNamespace

import pytest
import torch

from shardpipe.runtime.transfer import CudaTransfer

needs_gpu = pytest.mark.skipif(not torch.cuda.device_count(), reason="no CUDA device")

GPUS = ["stand-in", pytest.param("real", marks=needs_gpu)]


def use_gpu(kind, monkeypatch):
    """Returns a function that says whether a tensor has reached the GPU, for the consumer."""
    if kind == "real":
        return lambda tensor: tensor.is_cuda

    stream = SimpleNamespace(record_event=object, wait_event=lambda event: None)
    for name, value in {
        "torch.cuda.device_count": lambda: 1,
        "torch.cuda.current_device": lambda: 0,
        "torch.cuda.set_device": lambda device: None,
        "torch.cuda.Stream": lambda device: stream,
        "torch.cuda.current_stream": lambda device: stream,
        "torch.cuda.stream": nullcontext,
        "torch.Tensor.pin_memory": torch.Tensor.clone,
        "torch.Tensor.record_stream": lambda tensor, _: setattr(tensor, "recorded", True),
        "shardpipe.runtime.transfer.transfer_to": lambda _: CudaTransfer(torch.device("cpu")),
    }.items():
        monkeypatch.setattr(name, value)
    return lambda tensor: hasattr(tensor, "recorded")
