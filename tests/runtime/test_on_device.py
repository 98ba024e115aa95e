"""Batches on their way to a device: how far ahead, in which containers, and how safely."""

import threading
import time
from collections import UserDict, namedtuple
from dataclasses import dataclass

import pytest
import torch
from support import valid_keys
from support.gpus import GPUS, needs_gpu, use_gpu

import shardpipe as sp
from shardpipe.runtime.transfer import CudaTransfer

Pair = namedtuple("Pair", "left right")
CYCLES = 50_000_000  # that a GPU spins for, which is some 30 ms


@dataclass(frozen=True)
class Inputs:
    pixels: torch.Tensor
    names: list


class MovesItself:
    def to(self, device):
        return f"moved to {device.type}"


def stream_of(manifest, kind=sp.TrainStream, **more):
    return kind(manifest, **{"batch_size": 8, "buckets": ["32x32"]} | more)


@pytest.fixture(params=GPUS)
def is_on_gpu(request, monkeypatch):
    return use_gpu(request.param, monkeypatch)


@pytest.mark.parametrize("workers", [0, 2])
def test_one_batch_is_sent_ahead_and_no_more(manifest, is_on_gpu, monkeypatch, workers):
    sent, send = threading.Semaphore(0), CudaTransfer.send
    monkeypatch.setattr(CudaTransfer, "send", lambda *both: (sent.release(), send(*both))[1])
    with sp.Loader(stream_of(manifest), num_workers=workers, device="cuda") as loader:
        for number, _ in enumerate(loader.batches(4)):
            for _ in range(1 if number else 2):
                assert sent.acquire(timeout=30)
            assert not sent.acquire(timeout=0.02)
    assert "shardpipe-copy" not in [thread.name for thread in threading.enumerate()]


@pytest.mark.parametrize("workers", [0, 1])
def test_tensors_move_in_any_container(manifest, is_on_gpu, workers):
    def pack(batch):
        wide = batch["cls"][:, None].expand(-1, 3)
        inputs = Inputs(batch["image"], batch["__key__"])
        return UserDict(inputs=inputs, more=[Pair(wide, "text"), (torch.zeros(0), MovesItself())])

    stream = stream_of(manifest, sp.ValStream, batch_transform=pack)
    [batch] = sp.Loader(stream, num_workers=workers, device="cuda").batches(1)
    inputs, (pair, (empty, own)) = batch["inputs"], batch["more"]
    assert [type(value) for value in (batch, inputs, pair)] == [UserDict, Inputs, Pair]
    assert all(map(is_on_gpu, [inputs.pixels, pair.left, empty])) and own.startswith("moved to")
    assert inputs.pixels.is_contiguous(memory_format=torch.channels_last)
    assert pair.left.tolist() == [[n] * 3 for n in range(8)] and inputs.names[0] == "00000"


@pytest.mark.parametrize("workers", [0, 1])
def test_the_error_of_the_batch_ahead_waits_for_its_turn(manifest, is_on_gpu, workers):
    def refuse(sample):
        return 1 / 0 if sample["__key__"] == "00016" else sample

    stream = stream_of(manifest, sp.ValStream, transform=refuse, resume=True)
    loader, batches = sp.Loader(stream, num_workers=workers, device="cuda"), []
    with pytest.raises(sp.ShardpipeError, match=r'"00016".*ZeroDivisionError'):
        for batch in loader:
            batches.append(batch)
    stream.transform = None
    assert len(batches) == 2 and valid_keys([*batches, *loader]) == [f"{n:05}" for n in range(101)]


def test_another_kind_of_device_gets_plain_copies_and_the_cpu_none(manifest):
    [batch] = sp.Loader(stream_of(manifest), num_workers=0, device="meta").batches(1)
    assert batch["image"].is_meta and batch["valid"].is_meta and len(batch["txt"]) == 8
    [batch] = sp.Loader(stream_of(manifest), num_workers=0, device="cpu").batches(1)
    assert torch.equal(batch["image"], next(iter(stream_of(manifest)))["image"])


@pytest.mark.parametrize(
    "device, message",
    [
        ("gpu", "must be a name"),
        (True, "must be a name"),
        (-1, "must be"),
        ("cuda:99", "sees" if torch.backends.cuda.is_built() else "built without CUDA"),
        ("hpu", "cannot use"),
        ("ipu", "cannot use"),
    ],
)
def test_a_wrong_device_is_refused_at_once(manifest, device, message):
    with pytest.raises(sp.ShardpipeError, match=message):
        sp.Loader(stream_of(manifest), device=device)


def keep_image(batch):
    return batch["image"]


LARGE = {"buckets": ["256x256"], "batch_transform": keep_image}


@needs_gpu
@pytest.mark.parametrize("own_stream", [False, True])
def test_a_consumer_that_lags_behind_still_reads_its_own_batch(manifest, own_stream):
    """Each batch is dropped while the kernel that reads it is queued, which frees its memory."""
    expected = [image.sum().item() for image in stream_of(manifest, sp.ValStream, **LARGE)]
    loader, sums = sp.Loader(stream_of(manifest, sp.ValStream, **LARGE), device="cuda"), []
    with torch.cuda.stream(torch.cuda.Stream() if own_stream else None):
        for _ in range(2):  # the first pass loads kernels and allocates, which both synchronise
            for image in loader:
                torch.cuda._sleep(CYCLES)
                sums.append(image.sum())
        assert [total.item() for total in sums] == 2 * expected


@needs_gpu
def test_a_consumer_waits_for_a_copy_that_lags_behind(manifest, monkeypatch):
    def late(transfer, batch, send=CudaTransfer.send):
        with torch.cuda.stream(transfer._stream):
            torch.cuda._sleep(CYCLES)
        return send(transfer, batch)

    monkeypatch.setattr(CudaTransfer, "send", late)
    expected = [image.sum().item() for image in stream_of(manifest, sp.ValStream, **LARGE)]
    loader = sp.Loader(stream_of(manifest, sp.ValStream, **LARGE), device="cuda")
    assert [image.sum().item() for _ in range(2) for image in loader] == 2 * expected


@needs_gpu
def test_no_batch_stays_on_the_gpu_between_passes(manifest):
    before = torch.cuda.memory_allocated()
    loader = sp.Loader(stream_of(manifest, sp.ValStream, **LARGE), device="cuda")
    assert sum(map(len, loader)) == 101 and torch.cuda.memory_allocated() <= before


@needs_gpu
@pytest.mark.parametrize("option", [{"device": "cuda"}, {"pin_memory": True}])
def test_a_graph_is_captured_while_batches_arrive(manifest, option):
    def slow_and_ever_larger(batch):
        time.sleep(0.1)
        return torch.zeros(1 << 10 + int(batch["__key__"][0]) // 8)  # which needs new memory

    stream = stream_of(manifest, sp.ValStream, batch_transform=slow_and_ever_larger)
    total, graph = torch.zeros((), device="cuda"), torch.cuda.CUDAGraph()
    total += 1
    with sp.Loader(stream, num_workers=1, prefetch=8, **option) as loader:
        next(batches := iter(loader))
        with torch.cuda.graph(graph):
            time.sleep(0.5)
            total += 1
        graph.replay()
        assert total.item() == 2 and len(list(batches)) == 12
