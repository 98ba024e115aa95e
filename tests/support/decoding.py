"""The devices that `Decode(device=)` is tested on, and how its batches are held to the CPU's."""

import math
from importlib.util import find_spec

import pytest
import torch

from support.gpus import needs_gpu, use_gpu

needs_nvimgcodec = pytest.mark.skipif(
    not (find_spec("nvidia") and find_spec("nvidia.nvimgcodec")),
    reason="nvImageCodec, of the extra gpu, is not installed",
)

DEVICES = ["cpu", pytest.param("cuda", marks=needs_gpu)]
LEAST_PSNR = {"cpu": 45, "cuda": 33}  # dB. A GPU's decoder may smooth colours in another way.


def use_stand_in(monkeypatch):
    """Makes device="cpu" take a GPU's way, in half precision and with a stand-in for streams."""
    from shardpipe.gpu import pipeline, resize

    use_gpu("stand-in", monkeypatch)
    monkeypatch.setattr(pipeline, "decoding_transfer", pipeline.CudaDecoding)
    monkeypatch.setattr(pipeline, "_decoding_stream", torch.cuda.Stream)
    monkeypatch.setattr(resize, "float_type", lambda device: torch.float16)


def count_decoded(monkeypatch):
    """A list that gets the number of JPEGs that nvImageCodec decodes in each call."""
    from shardpipe.gpu.decoder import JpegDecoder

    counts, decode = [], JpegDecoder.decode

    def counting(self, jpegs, outs):
        refused = decode(self, jpegs, outs)
        counts.append(len(jpegs) - len(refused))
        return refused

    monkeypatch.setattr(JpegDecoder, "decode", counting)
    return counts


def psnr(image, expected):
    error = (image.cpu().float() - expected.float()).square().mean().item()
    return 10 * math.log10(255**2 / error) if error else math.inf


def check_batch(batch, expected, device, close=("image",)):
    """Each image in the columns `close` is close to the CPU's, and all else is the same."""

    def check(ours, theirs, is_close):
        assert type(ours) is type(theirs)
        if isinstance(theirs, dict):
            assert list(ours) == list(theirs)
            for name in theirs:
                check(ours[name], theirs[name], name in close)
        elif isinstance(theirs, list):
            for pair in zip(ours, theirs, strict=True):
                check(*pair, is_close)
        elif not isinstance(theirs, torch.Tensor):
            assert ours == theirs
        else:
            assert ours.device.type == device
            assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
            if not is_close:
                assert torch.equal(ours.cpu(), theirs)
                return
            images = (tensor.reshape(-1, *tensor.shape[-3:]) for tensor in (ours, theirs))
            assert min(map(psnr, *images)) >= LEAST_PSNR[device]

    check(batch, expected, False)
