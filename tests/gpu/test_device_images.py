"""Which images a device decodes, what it makes of them, and what becomes of the others."""

import io
import random

import numpy as np
import pytest
import torch
from PIL import Image, ImageCms
from support import SHARED, needs_shared, picture
from support.batches import WAYS, from_stream, tar_of
from support.decoding import DEVICES, check_batch, count_decoded, needs_nvimgcodec, use_stand_in
from support.gpus import needs_gpu
from support.pictures import rgb
from torch.utils._python_dispatch import TorchDispatchMode

import shardpipe as sp
from shardpipe.gpu import codec, decoder, resize
from shardpipe.gpu.jpeg import strip_jpeg

pytestmark = [needs_nvimgcodec, pytest.mark.filterwarnings("ignore:.*(left out|mostly)")]
on_each_device = pytest.mark.parametrize("device", DEVICES)

CROPS = ["center", "random", sp.RandomResizedCrop(), sp.CenterCrop(), sp.Letterbox(fill=(9, 99, 0))]
GOOD = picture(96, 64)


def saved(mode, format="JPEG", **options):
    Image.open(io.BytesIO(GOOD)).convert(mode).save(file := io.BytesIO(), format, **options)
    return file.getvalue()


def compare(folder, images, device, way=from_stream, decode=(), close=("image",), **arguments):
    samples, arguments = [{"jpg": image} for image in images], {"buckets": ["56x40"]} | arguments
    batch, expected = (
        way(folder, samples, decode=sp.Decode(device=own, **dict(decode)), **arguments)
        for own in (device, None)
    )
    check_batch(batch, expected, device, close)
    return batch


@on_each_device
@pytest.mark.parametrize("crop", CROPS)
@pytest.mark.parametrize("way", WAYS)
def test_every_crop_in_every_orientation(tmp_path, monkeypatch, device, crop, way):
    images, decoded = [], count_decoded(monkeypatch)
    for number in range(16):
        (exif := Image.Exif())[0x0112] = 1 + number % 8
        images.append(picture(*[(70, 51), (33, 40)][number // 8], number, exif=exif))
    batch = compare(tmp_path, images, device, way, crop=crop, flip=True, buckets=["44x40"])
    assert decoded == [16] and 0 < batch["flipped"].sum() < 16


@on_each_device
@pytest.mark.parametrize("size", [(1, 1), (2, 300), (300, 1), (17, 9)])
def test_tiny_images_and_strips(tmp_path, device, size):
    fields = {
        f"view{n}": sp.Picture("jpg", size=24, crop=crop, flip=True) for n, crop in enumerate(CROPS)
    }
    image = picture(*size, subsampling=0)
    compare(tmp_path, [image], device, close=list(fields), fields=fields, buckets=None)


@on_each_device
def test_images_at_their_own_size(tmp_path, device):
    compare(tmp_path, [GOOD, GOOD], device, buckets=None)
    images, fields = [GOOD, picture(30, 50), saved("RGB", "PNG")], sp.Field("jpg", collate="list")
    compare(tmp_path, images, device, buckets=None, fields={"image": fields})
    with pytest.raises(sp.ShardpipeError, match=r"shape \(3, 50, 30\) and cannot be stacked"):
        compare(tmp_path, images, device, buckets=None)


@on_each_device
@pytest.mark.parametrize("field", [sp.Field("jpg", collate="stack"), sp.Field("jpg", collate=list)])
def test_a_field_that_collates_pixels_goes_the_usual_way(tmp_path, device, field):
    compare(tmp_path, [GOOD, GOOD], device, fields={"image": "jpg", "own": field}, close=["image"])


@on_each_device
def test_a_field_with_a_star_is_decoded_there(tmp_path, monkeypatch, device):
    decoded, images = count_decoded(monkeypatch), [GOOD, saved("RGB", "PNG"), picture(30, 50)]
    compare(
        tmp_path, images, device, fields={"image": "jpg", "own": "*jpg"}, close=["image", "own"]
    )
    assert decoded == [2]


@on_each_device
def test_ordinary_jpegs_are_decoded_there(tmp_path, monkeypatch, device):
    images = [saved("RGB", subsampling=kind) for kind in range(3)]
    images += saved("L"), saved("RGB", optimize=True), saved("RGB", restart_marker_blocks=2)
    images += GOOD + b"after the end\xff\xd9", saved("RGB", comment=b"\xff\xd9")
    decoded = count_decoded(monkeypatch)
    compare(tmp_path, images, device)
    assert decoded == [len(images)]


@on_each_device
def test_other_images_go_the_usual_way_into_the_same_batch(tmp_path, monkeypatch, device):
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    others = [saved("RGBA", "PNG"), saved("RGB", "WEBP"), saved("CMYK"), picture(9000, 40)]
    others += saved("RGB", progressive=True), saved("RGB", keep_rgb=True)
    others += [saved("RGB", icc_profile=profile)]
    monkeypatch.setattr(codec, "MAX_RESIZING_BYTES", 4 << 20)  # which makes the strip very large
    fields, decoded = {"image": sp.Picture("jpg", size="56x40")}, count_decoded(monkeypatch)
    arguments = {"fields": fields, "buckets": None, "decode": {"color_profile": True}}
    batch = compare(tmp_path, [GOOD, *others], device, **arguments)
    exact = compare(tmp_path, others, device, close=(), **arguments)
    assert decoded == [1] and torch.equal(batch["image"][1:], exact["image"])


@on_each_device
@pytest.mark.parametrize(
    "bad",
    [
        GOOD[:-200],
        GOOD[:900] + b"\xff\xc4\0\1" + GOOD[904:],  # a marker within the scan
        GOOD[:185] + b"\xff" * 8 + GOOD[193:],  # a Huffman table
    ],
    ids=["cut", "marker", "table"],
)
def test_a_bad_image_is_that_samples_fault(tmp_path, device, bad):
    messages, images = [], [GOOD, bad, picture(96, 64, 1)]
    for own in device, None:
        with pytest.raises(sp.ShardpipeError, match=r'sample "1": \.jpg: picture is') as caught:
            from_stream(tmp_path, [{"jpg": i} for i in images], decode=sp.Decode(device=own))
        messages.append(str(caught.value))
    assert messages[0] == messages[1]
    assert compare(tmp_path, images, device, on_error="skip")["valid"].tolist() == [1, 0, 1]


def test_the_cpu_never_fails_on_a_jpeg_that_a_device_may_have():
    draw, taken = random.Random(0), 0
    for _ in range(1500):
        data = bytearray(draw.choice([GOOD, RESTARTING]))
        for _ in range(draw.randint(1, 3)):
            at = draw.choice([*range(2, 163), *range(167, len(data))])  # all but the size
            data[at] = draw.choice([0, 255, draw.randrange(256)])
        if strip_jpeg(bytes(data), False):
            taken += rgb(bytes(data)).shape == (64, 96, 3)
    assert 500 < taken < 1400


RESTARTING = saved("RGB", restart_marker_blocks=3)


@on_each_device
def test_the_cpu_decodes_what_the_device_refuses(tmp_path, monkeypatch, device):
    decode = decoder.JpegDecoder.decode

    def refuse_the_first(self, jpegs, outs):
        return decode(self, [jpegs[0][:100], *jpegs[1:]], outs)

    monkeypatch.setattr(decoder.JpegDecoder, "decode", refuse_the_first)
    with pytest.warns(sp.ShardpipeWarning, match='sample "0": nvImageCodec refused'):
        compare(tmp_path, [GOOD, picture(96, 64, 1)], device)


def test_a_decoder_that_refuses_everything_is_an_error(tmp_path, monkeypatch):
    monkeypatch.setattr(decoder.JpegDecoder, "decode", lambda _, jpegs, outs: range(len(jpegs)))
    with pytest.raises(sp.ShardpipeError, match="and all others of the first batch"):
        compare(tmp_path, [GOOD] * 4, "cpu")


@on_each_device
def test_a_mismatch_at_the_start_is_an_error_even_when_skipping(tmp_path, monkeypatch, device):
    monkeypatch.setattr(decoder, "resize", lambda *given: resize.resize(*given).flip(-1))
    with pytest.raises(sp.ShardpipeError, match=r'sample "0": its image .* PSNR is \d+ dB'):
        compare(tmp_path, [GOOD], device, on_error="skip")


def test_a_gpus_tensors_are_handed_to_the_consumers_stream(tmp_path, monkeypatch):
    use_stand_in(monkeypatch)
    made = []
    monkeypatch.setattr(torch.Tensor, "record_stream", lambda tensor, _: made.append(tensor))
    batch = compare(tmp_path, [GOOD, saved("RGB", "PNG")], "cpu")
    assert batch["image"].data_ptr() in [tensor.data_ptr() for tensor in made]


class PeakMemory(TorchDispatchMode):
    """The most bytes that tensors made on this thread take at once."""

    def __init__(self):
        super().__init__()
        self.peak, self._storages = 0, {}

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        self._storages = {key: size for key, size in self._storages.items() if not key.expired()}
        if isinstance(result, torch.Tensor):
            storage = result.untyped_storage()
            self._storages[torch.multiprocessing.reductions.StorageWeakRef(storage)] = (
                storage.nbytes()
            )
        self.peak = max(self.peak, sum(self._storages.values()))
        return result


@on_each_device
def test_memory_keeps_to_its_limits(tmp_path, monkeypatch, device):
    monkeypatch.setattr(codec, "MAX_DECODED_BYTES", 1 << 20)
    monkeypatch.setattr(codec, "MAX_RESIZING_BYTES", 2 << 20)
    complete, memory = decoder.BatchDecoder.complete, PeakMemory()

    def measured(self, orders):
        with memory:
            return complete(self, orders)

    monkeypatch.setattr(decoder.BatchDecoder, "complete", measured)
    images = [picture(*[(200, 130), (60, 50)][n % 2], n) for n in range(16)]
    decoded = count_decoded(monkeypatch)
    batch = compare(tmp_path, images, device, crop=sp.Letterbox(), buckets=["112x80"])
    assert sum(decoded) == 16 and len(decoded) > 1
    assert 1 << 20 < memory.peak - batch["image"].nbytes <= 3 << 20


@needs_gpu
def test_batches_are_sound_while_the_gpu_is_busy(manifest):
    """The engines must not overwrite what queued kernels have yet to read."""

    def batches(busy):
        decode = sp.Decode(device="cuda")
        with sp.Loader(sp.TrainStream(manifest, batch_size=8, buckets=64, decode=decode)) as loader:
            for batch in loader.batches(30):
                torch.cuda._sleep(busy)
                yield batch["image"].clone()

    for ours, expected in zip(list(batches(20_000_000)), list(batches(0)), strict=True):
        assert torch.equal(ours, expected)


@needs_shared
@on_each_device
def test_random_crops_of_real_photos(tmp_path, device):
    photos = [path.read_bytes() for path in sorted((SHARED / "photos").rglob("*.*"))[:12]]
    arguments = {"batch_size": 12, "buckets": ["224x224"], "crop": sp.RandomResizedCrop()}
    tar = tar_of(tmp_path, [{"jpg": photo} for photo in photos])
    batch, expected = (
        next(iter(sp.ValStream(tar, decode=sp.Decode(device=own), **arguments)))["image"].cpu()
        for own in (device, None)
    )
    errors = (batch.float() - expected).square().mean((1, 2, 3)).numpy()
    assert np.median(10 * np.log10(255**2 / errors)) >= {"cpu": 50, "cuda": 38}[device]
