"""`Decode(device=)` with the other arguments, and through each interface."""

import sys
from dataclasses import replace
from functools import partial

import pytest
import torch
from hydra.utils import instantiate
from support import ROOT, examples, picture, run
from support.batches import tar_of
from support.decoding import DEVICES, check_batch, needs_nvimgcodec
from support.gpus import use_gpu
from torch.utils.data import DataLoader

import shardpipe as sp
from shardpipe.stream.loader import adapted_batches

sys.path.insert(0, str(ROOT))

from tools.benchmark.cases.gpu_decode import time_loader
from tools.benchmark.comparison.job import Job
from tools.benchmark.data import find_jpegs, write_shards

pytestmark = needs_nvimgcodec
on_each_device = pytest.mark.parametrize("device", DEVICES)


def stream_on(manifest, device, kind=sp.ValStream, **more):
    decode = device if isinstance(device, sp.Decode) else sp.Decode(device=device)
    return kind(manifest, batch_size=32, buckets=["40x40"], decode=decode, **more)


@pytest.mark.parametrize("device", ["mps", "gpu", "", -1, True, 1.0])
def test_other_devices_are_refused(device):
    with pytest.raises(sp.ShardpipeError, match='device must be "cuda"'):
        sp.Decode(device=device)


def test_a_gpu_has_one_name():
    assert sp.Decode(device=1) == sp.Decode(device="cuda:1")
    assert sp.Decode(device=torch.device("cuda", 0)) == sp.Decode(device=0)


def test_the_pixel_cache_is_refused():
    with pytest.raises(sp.ShardpipeError, match="cache=True or a device, not both"):
        sp.Decode(device="cpu", cache=True)


def test_a_transform_is_refused(manifest):
    stream = stream_on(manifest, "cpu")
    for give in [
        lambda: stream_on(manifest, "cpu", transform=dict),
        lambda: setattr(stream, "transform", dict),
        lambda: sp.bucket_batches(64, batch_size=2, decode=stream.decode, transform=dict),
    ]:
        with pytest.raises(sp.ShardpipeError, match="Use a batch_transform"):
            give()
    assert stream.transform is None


def test_a_missing_gpu_or_library_is_named(manifest, monkeypatch):
    with pytest.raises(sp.ShardpipeError, match='device is "cuda:99", and this torch'):
        next(iter(stream_on(manifest, 99)))
    monkeypatch.setitem(sys.modules, "nvidia.nvimgcodec", None)
    with pytest.raises(sp.ShardpipeError, match=r"pip install 'shardpipe\[gpu\]'"):
        next(iter(sp.Loader(stream_on(manifest, "cpu"), num_workers=1)))


def test_the_loader_may_name_only_the_same_device(manifest, monkeypatch):
    assert next(iter(sp.Loader(stream_on(manifest, "cpu"), device="cpu")))["image"].is_cpu
    use_gpu("stand-in", monkeypatch)
    with pytest.raises(sp.ShardpipeError, match="Give both the same"):
        next(iter(sp.Loader(stream_on(manifest, "cpu"), device="cuda")))


def test_a_stock_dataloaders_workers_never_start_cuda(manifest):
    loader = DataLoader(stream_on(manifest, "cuda"), batch_size=None, num_workers=1)
    with pytest.raises(sp.ShardpipeError, match="must not start CUDA"):
        next(iter(loader))


@on_each_device
def test_passes_of_a_stock_dataloader_and_of_a_loader(manifest, device):
    stream, expected = stream_on(manifest, device), list(stream_on(manifest, None))
    with sp.Loader(stream, num_workers=1) as loader:
        for batches in DataLoader(stream, batch_size=None), loader, loader:
            for batch, theirs in zip(batches, expected, strict=True):
                check_batch(dict(batch), theirs, device)


@on_each_device
def test_a_batch_transform_draws_the_same_on_the_device(manifest, device):
    def noise(batch):
        return torch.rand(3, device=batch["image"].device)

    torch.manual_seed(0)
    ours = torch.rand(3, device=device)
    torch.manual_seed(0)
    first = list(stream_on(manifest, device, batch_transform=noise))
    assert torch.equal(torch.rand(3, device=device), ours)
    second = list(stream_on(manifest, device, batch_transform=noise))
    assert all(map(torch.equal, first, second)) and not torch.equal(*first[:2])
    assert first[0].device.type == device


def mean_colour(batch):
    return {"colour": batch["image"].float().mean((2, 3))}


@on_each_device
def test_precompute_stores_nearly_the_same_and_goes_on_either_way(manifest, tmp_path, device):
    def stored(device, name):
        data = sp.precompute(stream_on(manifest, device), mean_colour, tmp_path / name)
        return next(iter(sp.ValStream(data, batch_size=101, fields={"colour": "colour"})))

    ours, expected = stored(device, "device"), stored(None, "cpu")
    assert ours["__key__"] == expected["__key__"]
    assert torch.allclose(ours["colour"], expected["colour"], atol=1)
    assert torch.equal(stored(None, "device")["colour"], ours["colour"])


@on_each_device
def test_an_image_beside_precomputed_values_gets_their_crop(manifest, tmp_path, device):
    stream = stream_on(manifest, None, crop=sp.RandomResizedCrop(), flip=True)
    data = sp.precompute(stream, lambda batch: {"latent": batch["image"]}, tmp_path)
    fields = {"image": "jpg", "latent": "latent"}
    batch = next(iter(stream_on(data, device, fields=fields)))
    check_batch({"image": batch["image"]}, {"image": batch["latent"].cpu()}, device)


@on_each_device
def test_a_trainer_gets_only_the_valid_rows(tmp_path, device):
    tar = tar_of(
        tmp_path, [{"jpg": picture(64, 48, n)[: 700 if n == 1 else None]} for n in range(3)]
    )

    def first(device):
        loader = sp.Loader(stream_on(tar, device, on_error="skip"))
        ((batch, rows, _),) = adapted_batches(loader, 1, partial(replace, valid_only=True))
        assert len(batch["image"]) == rows == 2
        return batch

    check_batch(first(device), first(None), device)


def test_the_benchmark_checks_and_times_it(tmp_path):
    for number in range(4):
        (tmp_path / f"{number}.jpg").write_bytes(picture(120, 90, number))
    data = write_shards(tmp_path / "shards", find_jpegs(tmp_path), "jpg", shards=1)
    sp.build_manifest(data.shards, data.manifest)
    figures = time_loader("device", Job(data, 32, 4, 0, random_crop=True), "cpu", seconds=0)
    assert figures["psnr"] >= 45 and figures["samples_per_second"] > 0


def test_hydra_builds_it(manifest):
    decode = instantiate({"_target_": "shardpipe.Decode", "device": "cpu"})
    batches = (next(iter(stream_on(manifest, own))) for own in (decode, None))
    check_batch(*batches, "cpu")


QUIET_START = """
import sys, shardpipe as sp

def loaded(data):
    return "nvidia.nvimgcodec" in sys.modules

fields = {"image": "jpg", "loaded": sp.Field("cls", decode=loaded)}
decode = sp.Decode(device=sys.argv[2])
stream = sp.TrainStream(sys.argv[1], batch_size=4, buckets=["40x40"], fields=fields, decode=decode)
with sp.Loader(stream, num_workers=1, start_method="fork") as loader:
    assert not any(batch["loaded"].any() for batch in loader.batches(8)) and loaded(None)
"""


@on_each_device
def test_it_starts_quietly_and_not_in_the_workers(manifest, device):
    assert run(sys.executable, "-c", QUIET_START, manifest, device).stderr == ""


@on_each_device
def test_the_guides_example(manifest, monkeypatch, device):
    (code,), seen = examples("docs/guides/gpu.md"), []
    monkeypatch.chdir(manifest.parent)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: device == "cuda")
    exec(code, {"step": lambda images, labels: seen.append(images)})
    assert {(i.shape, i.dtype, i.device.type) for i in seen} == {
        ((8, 3, 224, 224), torch.float32, device)
    }
