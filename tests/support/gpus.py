"""A GPU for the tests: the machine's own, or a stand-in that is made of the CPU."""

import io
from contextlib import nullcontext
from importlib.util import find_spec
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image, ImageOps

from shardpipe.codecs.picture.gpu import Undecodable
from shardpipe.runtime.transfer import CudaTransfer

needs_gpu = pytest.mark.skipif(not torch.cuda.device_count(), reason="no CUDA device")
needs_torchcodec = pytest.mark.skipif(not find_spec("torchcodec"), reason="no torchcodec")

GPUS = ["stand-in", pytest.param("real", marks=needs_gpu)]
DECODING_GPUS = ["stand-in", pytest.param("real", marks=[needs_gpu, needs_torchcodec])]


def use_gpu(kind, monkeypatch):
    """Returns a function that says whether a tensor has reached the GPU, for the consumer."""
    if kind == "real":
        return lambda tensor: tensor.is_cuda

    def decode_jpegs(jpegs, device):
        try:
            images = [ImageOps.exif_transpose(Image.open(io.BytesIO(data))) for data in jpegs]
            return [torch.from_numpy(np.array(i.convert("RGB"))).permute(2, 0, 1) for i in images]
        except OSError as error:
            raise Undecodable(str(error)) from None

    stream = SimpleNamespace(record_event=object, wait_event=lambda event: None)
    for name, value in {
        "torch.cuda.device_count": lambda: 1,
        "torch.cuda.current_device": lambda: 0,
        "torch.cuda.set_device": lambda device: None,
        "torch.cuda.Stream": lambda device, priority: stream,
        "torch.cuda.current_stream": lambda device: stream,
        "torch.cuda.stream": nullcontext,
        "torch.Tensor.pin_memory": torch.Tensor.clone,
        "torch.Tensor.record_stream": lambda tensor, _: setattr(tensor, "recorded", True),
        "shardpipe.runtime.executors.transfer_to": lambda _: CudaTransfer(torch.device("cpu")),
        "shardpipe.decode.settings._check_gpu": lambda device: None,
        "shardpipe.codecs.picture.gpu.decode_jpegs": decode_jpegs,
    }.items():
        monkeypatch.setattr(name, value)
    return lambda tensor: hasattr(tensor, "recorded")


def psnr(ours, theirs):
    """In dB, of the worst row."""
    errors = (ours.cpu().float() - theirs.cpu().float()).square().flatten(1).mean(1)
    return float(10 * torch.log10(255**2 / errors.max()))
