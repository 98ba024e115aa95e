"""Rows are read and planned in groups, and decoded afterwards. Each is as if it were alone."""

import weakref

import numpy as np
import pytest
import simplejpeg
import torch
from support import picture
from support.batches import tar_of
from torch.nn.functional import interpolate

import shardpipe as sp
from shardpipe.codecs.base import Context
from shardpipe.codecs.picture import fit
from shardpipe.codecs.picture.fit import fit_picture
from shardpipe.decode import samples
from shardpipe.geometry import Geometry
from shardpipe.storage.reader import Reader

RANDOM = {"crop": sp.RandomResizedCrop(), "flip": True}
PHOTOS = [{"jpg": picture(200 + 9 * n, 150, n), "txt": b"%d" % n} for n in range(12)]


def first_batch(tar, **arguments):
    stream = sp.TrainStream(tar, batch_size=12, **arguments)
    with sp.Loader(stream, num_workers=0, threads=1) as loader:
        return next(iter(loader))


@pytest.mark.parametrize("transform", [None, dict])
def test_the_size_of_a_group_bounds_what_is_read_and_changes_no_batch(
    tmp_path, monkeypatch, transform
):
    tar, sizes, read = tar_of(tmp_path, PHOTOS), [], Reader.read_all
    together = first_batch(tar, buckets=["32x24"], **RANDOM)
    monkeypatch.setattr(samples, "GROUP_BYTES", 1)
    monkeypatch.setattr(Reader, "read_all", lambda *a: sizes.append(a[1].sizes) or read(*a))
    alone = first_batch(tar, buckets=["32x24"], transform=transform, **RANDOM)
    photos_at_once = {sum(size > 100 for size in own) for own in sizes}
    assert max(photos_at_once) == 1 and alone["txt"] == together["txt"]
    assert all(torch.equal(alone[key], together[key]) for key in ("image", "affine", "flipped"))


def test_a_thread_holds_one_decoded_picture_at_a_time(tmp_path, monkeypatch):
    earlier, held, decode = [], [], simplejpeg.decode_jpeg

    def watched(*arguments, **options):
        held.append(sum(pixels() is not None for pixels in earlier))
        pixels = decode(*arguments, **options)
        earlier.append(weakref.ref(pixels))
        return pixels

    monkeypatch.setattr(simplejpeg, "decode_jpeg", watched)
    first_batch(
        tar_of(tmp_path, PHOTOS), fields={"v": sp.Picture("jpg", size=16, flip=True, views=2)}
    )
    assert len(held) >= 12 and not any(held)


def test_the_first_damaged_member_is_named_though_its_pixels_come_last(tmp_path):
    damaged = {"jpg": PHOTOS[0]["jpg"][:-300], "json": b"{"}
    with pytest.raises(sp.ShardpipeError, match=r"\.jpg: picture is cut short"):
        first_batch(tar_of(tmp_path, [damaged] * 12), fields={"image": "jpg", "data": "json"})


def test_the_kernel_is_that_of_interpolate():
    data = picture(90, 70)
    whole = torch.from_numpy(fit_picture(data, Context())).permute(2, 0, 1)[None]
    expected = interpolate(whole, (50, 61), mode="bicubic", antialias=True)[0].permute(1, 2, 0)
    geometry = Geometry.whole(whole.shape[2:], (50, 61))
    assert np.array_equal(fit_picture(data, Context(geometry)), expected)


def test_torch_gets_a_box_that_it_need_not_copy_on_its_own_threads(tmp_path, monkeypatch):
    sources, scale = [], fit._bicubic
    monkeypatch.setattr(fit, "_bicubic", lambda *a, **k: sources.append(a[0]) or scale(*a, **k))
    first_batch(tar_of(tmp_path, PHOTOS), buckets=["224x224"], **RANDOM)
    assert sources and all(s.is_contiguous(memory_format=torch.channels_last) for s in sources)
