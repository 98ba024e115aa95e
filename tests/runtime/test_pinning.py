"""What gets pinned, and for which GPU. CUDA's three calls are stood in for."""

import threading
from collections import OrderedDict, UserDict, namedtuple
from types import SimpleNamespace
from unittest.mock import MagicMock

import pytest
import torch
from support import write_tar

import shardpipe as sp
from shardpipe.runtime.transfer import pin_batch

Pair = namedtuple("Pair", "left right")


@pytest.fixture
def gpu(monkeypatch):
    """This thread is on GPU 3, and any other starts on 0. A pinned copy notes its GPU."""
    chosen = threading.local()
    chosen.device = 3

    def pin_memory(tensor):
        copy = tensor.clone()
        copy.pinned_for = torch.cuda.current_device()
        return copy

    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: getattr(chosen, "device", 0))
    monkeypatch.setattr(torch.cuda, "set_device", lambda device: setattr(chosen, "device", device))
    monkeypatch.setattr(torch.Tensor, "pin_memory", pin_memory)


@pytest.mark.parametrize("mapping", [dict, OrderedDict, UserDict])
def test_containers_keep_their_types_and_the_original_is_untouched(gpu, mapping):
    one = torch.ones(1)
    batch = mapping(a=one, b=[Pair(one, "text"), (one, b"bytes", None)])
    pinned = pin_batch(batch)
    pair, others = pinned["b"]
    assert [type(x) for x in (pinned, pinned["b"], pair, others)] == [mapping, list, Pair, tuple]
    assert [t.pinned_for for t in (pinned["a"], pair.left, others[0])] == [3, 3, 3]
    assert pair.right == "text" and others[1:] == (b"bytes", None) and batch["a"] is one


def test_a_class_may_pin_itself(gpu):
    class Batch:
        def pin_memory(self):
            return "pinned"

    assert pin_batch([Batch()]) == ["pinned"]


@pytest.mark.parametrize("workers", [0, 1])
def test_a_loader_pins_for_the_gpu_of_its_caller(gpu, manifest, workers):
    stream = sp.TrainStream(manifest, batch_size=4, buckets=["64x48"])
    [batch] = sp.Loader(stream, num_workers=workers, pin_memory=True).batches(1)
    assert batch["image"].pinned_for == batch["valid"].pinned_for == 3


def test_without_a_gpu_it_warns_and_changes_nothing(monkeypatch, manifest):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    batch = {"a": torch.ones(1)}
    stream = sp.TrainStream(manifest, batch_size=4, decode=False, batch_transform=lambda _: batch)
    with pytest.warns(UserWarning, match="no CUDA device"):
        assert next(iter(sp.Loader(stream, num_workers=0, pin_memory=True))) is batch


@pytest.mark.parametrize("option", [{"pin_memory": True}, {"device": "cuda:1"}])
@pytest.mark.parametrize(("size", "workers"), [(10, 0), (10, 1), (5 << 20, 1)])
def test_only_our_own_threads_are_set_up(gpu, monkeypatch, tmp_path, option, size, workers):
    """Each takes the GPU and one core, and spares graph captures, before it calls into CUDA."""
    trainer, relaxed, calls = threading.current_thread(), set(), []
    driver = SimpleNamespace(
        cuThreadExchangeStreamCaptureMode=lambda mode: (
            mode._obj.value == 2 and relaxed.add(threading.current_thread())
        )
    )

    def pin_memory(tensor):
        if (thread := threading.current_thread()) is not trainer:
            calls.append((thread in relaxed, torch.get_num_threads(), torch.cuda.current_device()))
        return tensor

    monkeypatch.setattr("shardpipe.runtime.transfer.ctypes.CDLL", lambda name: driver)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    for name in "Stream", "stream", "current_stream":
        monkeypatch.setattr(torch.cuda, name, MagicMock())
    monkeypatch.setattr(torch.Tensor, "pin_memory", pin_memory)
    monkeypatch.setattr(torch.Tensor, "to", lambda tensor, *_, **__: tensor)
    monkeypatch.setattr(torch.Tensor, "record_stream", lambda *_: None)
    stream = sp.ValStream(write_tar(tmp_path / "a.tar", {"a.bin": bytes(size)}), batch_size=1)
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    try:
        assert len(list(sp.Loader(stream, num_workers=workers, **option))) == 1
        assert (torch.cuda.current_device(), torch.get_num_threads()) == (3, 2)
    finally:
        torch.set_num_threads(before)
    on_thread = {(True, 1, 3)} if (size, workers) == (10, 1) else set()
    assert set(calls) == ({(True, 1, torch.device("cuda:1"))} if "device" in option else on_thread)
    assert trainer not in relaxed
