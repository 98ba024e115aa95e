"""Which JPEGs a GPU decodes, and what becomes of all other pictures."""

import io
import sys

import pytest
import torch
from PIL import Image
from support import picture
from support.batches import WAYS, from_stream, tar_of
from support.gpus import DECODING_GPUS, needs_gpu, needs_torchcodec, psnr, use_gpu

import shardpipe as sp
from shardpipe.codecs.picture import gpu

PLAIN = picture(96, 64)


def converted(mode, **options):
    Image.open(io.BytesIO(PLAIN)).convert(mode).save(file := io.BytesIO(), "JPEG", **options)
    return file.getvalue()


def turned(orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    return picture(96, 64, orientation, exif=exif)


def with_bad_table(data):
    """It states more Huffman codes than it has."""
    at = data.index(b"\xff\xc4") + 5
    return data[:at] + b"\xff" * 16 + data[at + 16 :]


FOR_GPU = [
    *(picture(95, 63, subsampling=kind) for kind in ("4:4:4", "4:2:2", "4:2:0")),
    *map(turned, range(2, 9)),
    converted("L"),
    picture(96, 64, restart_marker_blocks=2),
    picture(1, 1),
    picture(700, 500),
]
FOR_CPU = [
    picture(96, 64, progressive=True),
    picture(96, 64, format="PNG"),
    converted("CMYK"),
    converted("RGB", keep_rgb=True),
    picture(1600, 1600),  # too much to shrink
    PLAIN + b"more",
]


@pytest.fixture(params=DECODING_GPUS)
def is_on_gpu(request, monkeypatch):
    return use_gpu(request.param, monkeypatch)


@pytest.fixture
def decoded(is_on_gpu, monkeypatch):
    """The JPEGs of each call to the GPU's decoder."""
    calls, decode = [], gpu.decode_jpegs
    monkeypatch.setattr(
        gpu, "decode_jpegs", lambda jpegs, device: (calls.append(jpegs), decode(jpegs, device))[1]
    )
    return calls


@pytest.mark.parametrize("way", WAYS)
def test_ordinary_jpegs_go_to_the_gpu_and_the_rest_are_as_ever(
    tmp_path, is_on_gpu, decoded, way, caplog
):
    samples, count = [{"jpg": data} for data in FOR_GPU + FOR_CPU], len(FOR_GPU)
    expected = way(tmp_path, samples, buckets=["48x32"])
    batch = way(tmp_path, samples, buckets=["48x32"], decode=sp.Decode(device="cuda"))
    assert decoded == [FOR_GPU] and is_on_gpu(batch["image"]) and "refused" not in caplog.text
    assert batch["image"].stride() == expected["image"].stride()
    assert psnr(batch["image"][:count], expected["image"][:count]) > 33
    assert torch.equal(batch["image"][count:].cpu(), expected["image"][count:])


def test_pictures_at_their_own_size_are_decoded_in_bounded_groups(tmp_path, decoded, monkeypatch):
    monkeypatch.setattr(gpu, "MAX_PIXELS", 2 * 96 * 64)
    samples = [{"jpg": picture(96, 64, seed)} for seed in range(5)]
    batch = from_stream(tmp_path, samples, flip=True, decode=sp.Decode(device="cuda"))
    assert list(map(len, decoded)) == [2, 2, 1]
    assert psnr(batch["image"], from_stream(tmp_path, samples, flip=True)["image"]) > 33


@pytest.mark.parametrize("damaged", [PLAIN[:-200], with_bad_table(PLAIN)], ids=["cut", "table"])
@pytest.mark.parametrize("workers", [0, 1])
def test_a_damaged_jpeg_is_named_or_skipped(tmp_path, is_on_gpu, damaged, workers):
    tar = tar_of(tmp_path, [{"jpg": damaged if n == 3 else PLAIN} for n in range(6)])
    arguments = {"batch_size": 2, "buckets": ["48x32"], "decode": sp.Decode(device="cuda")}
    with pytest.raises(sp.ShardpipeError, match=r'sample "3": .jpg: picture is'):
        list(sp.Loader(sp.ValStream(tar, **arguments), num_workers=workers))
    with sp.Loader(sp.ValStream(tar, on_error="skip", **arguments), num_workers=workers) as loader:
        batches = list(loader)
    assert [b["valid"].tolist() for b in batches] == [[True, True], [True, False], [True, True]]
    assert all(is_on_gpu(b["image"]) for b in batches) and loader.stats()["skipped"] == 1


def test_a_batch_transform_gets_the_pictures_on_the_gpu(manifest, is_on_gpu):
    stream = sp.TrainStream(manifest, batch_size=4, buckets=32, decode=sp.Decode(device="cuda"))
    stream.batch_transform = lambda batch: is_on_gpu(batch["image"])
    assert list(sp.Loader(stream, num_workers=1).batches(2)) == [True, True]


def test_what_cannot_work_is_refused(manifest, is_on_gpu):
    stream = sp.ValStream(manifest, batch_size=4, buckets=32, decode=sp.Decode(device="cuda"))
    with pytest.raises(sp.ShardpipeError, match="Give both the same"):
        list(sp.Loader(stream, device="cpu"))
    with pytest.raises(sp.ShardpipeError, match=r"Use shardpipe\.Loader"):
        list(torch.utils.data.DataLoader(stream, batch_size=None, num_workers=1))
    with pytest.raises(sp.ShardpipeError, match="Use a batch_transform"):
        stream.transform = dict
        list(stream)


def test_another_device_or_a_missing_torchcodec_is_refused(monkeypatch):
    with pytest.raises(sp.ShardpipeError, match="Only a CUDA device"):
        sp.Decode(device="meta")
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setitem(sys.modules, "torchcodec.decoders", None)
    with pytest.raises(sp.ShardpipeError, match="pip install .torchcodec"):
        sp.Decode(device="cuda")


@needs_gpu
@needs_torchcodec
def test_the_decoder_leaves_memory_alone_that_queued_kernels_will_read():
    jpegs, device = [picture(1024, 1024)] * 4, torch.device("cuda", 0)
    for _ in range(10):
        ones = [torch.ones(3, 1024, 1024, dtype=torch.uint8, device=device) for _ in jpegs]
        torch.cuda.synchronize()
        torch.cuda._sleep(50_000_000)
        largest = [tensor.max() for tensor in ones]
        del ones  # the decoder's output is of just this size
        gpu.decode_jpegs(jpegs, device)
        assert [value.item() for value in largest] == [1] * 4
