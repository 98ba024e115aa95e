"""A job that is loaded by column gives the very batch, or the very error, that it gives by row."""

import gzip
import json
import random
from functools import partial

import msgpack
import numpy as np
import pytest
import safetensors.torch
import torch
from PIL import Image
from support import picture, write_shards, write_tar
from support.reading import flip, index, npy, saved

import shardpipe as sp
from shardpipe.codecs.arrays import LONE_TENSOR, Npy
from shardpipe.codecs.documents import Json
from shardpipe.runtime import maker

COUNT = 14
DTYPES = ["f2", "f4", "i8", "u1", "u2", "?", "c8", ">f4", "U2", np.ulonglong]
SHAPES = [(), (5,), (2, 3), (3, 3), (0, 2)]
FIELDS = [
    "latent.npy",
    "tokens.npy",
    "safetensors",
    "txt",
    "json",
    "cls",
    "mp",
    "npz",
    "bin",
    "npy.gz",
    "npy.gz;latent.npy",
    sp.Field("latent.npy", collate="stack"),
    sp.Field("latent.npy", collate="list"),
    sp.Field("latent.npy", collate="pad"),
    sp.Field("latent.npy", collate=len),
    sp.Field("latent.npy", decode=False),
    sp.Field("latent.npy", optional=True),
    sp.Field("tokens.npy", collate="pad"),
    sp.Field("tokens.npy", collate="pad", optional=True),
    sp.Field("txt", optional=True),
    sp.Field("json", path="score"),
    sp.Field("json", path="score", collate="stack"),
    sp.Field("json", path="ids", collate="pad", optional=True),
    sp.Field("safetensors", path="x"),
]
ODDITIES = [  # each makes one member of one sample unlike the others
    lambda a: {"latent.npy": npy(a.astype("f8" if a.dtype.kind in "fiub" else a.dtype))},
    lambda a: {"latent.npy": npy(a.view(f"i{min(a.itemsize, 8)}"))},
    lambda a: {"latent.npy": npy(a.reshape(a.shape[::-1]))},
    lambda a: {"latent.npy": npy(np.asfortranarray(a))},
    lambda a: {"latent.npy": npy(a) + b"more"},
    lambda a: {"latent.npy": None},
    lambda a: {"tokens.npy": None, "txt": None},
    lambda a: {"safetensors": safetensors.torch.save({"x": torch.ones(2, 2)})},
    lambda a: {"safetensors": b"not one"},
    lambda a: {"txt": b"\xff"},
    lambda a: {"json": b'{"score": null}'},
    lambda a: {"json": b"{"},
    lambda a: {"json": '{"score": 1}'.encode("utf-16")},
    lambda a: {"cls": b"cat"},
]

pytestmark = pytest.mark.filterwarnings("ignore::shardpipe.ShardpipeWarning")


def random_source(rng, folder):
    dtype, shape, order = rng.choice(DTYPES), rng.choice(SHAPES), rng.choice("CCCF")
    numbers, files = np.random.default_rng(rng.getrandbits(32)), {}
    odd = {rng.randrange(COUNT): rng.choice(ODDITIES) for _ in range(rng.choice([0, 1, 2]))}
    for n in range(COUNT):
        latent = np.asarray(numbers.integers(0, 99, shape), order=order).astype(dtype)
        lone = {"x": torch.full((2, 2), n, dtype=torch.bfloat16)}
        members = {
            "latent.npy": npy(latent),
            "tokens.npy": npy(np.arange(1 + n % 5, dtype="u2") + n),
            "safetensors": safetensors.torch.save(lone, LONE_TENSOR),
            "txt": f"\ufeffcaption\r\n{n}".encode(),
            "json": json.dumps({"score": n / 2, "ids": [n] * (n % 3) or None}).encode(),
            "cls": b"%d" % n,
            "mp": msgpack.packb(n),
            "npz": saved(np.savez, a=latent),
            "bin": b"bytes %d" % n,
            "npy.gz": gzip.compress(npy(latent), mtime=0),
        }
        members |= odd[n](latent) if n in odd else {}
        files[n] = {f"{n}.{name}": data for name, data in members.items() if data is not None}
    shards = write_shards(folder, COUNT, 2, make=lambda n, _: files[n])
    source = index(folder, *shards)
    if rng.random() < 0.25:  # in a header, or in the values
        member = files[rng.randrange(COUNT // 2)]
        data = rng.choice([d for name, d in member.items() if name.endswith(("npy", "tensors"))])
        flip(shards[0], data[rng.choice([0, -8]) :])
    return source


def with_noise(batch):
    return batch | {"noise": torch.rand(2)}


def random_stream(rng, folder):
    """A function that makes it anew."""
    source, kind = random_source(rng, folder / "a"), rng.choice([sp.TrainStream, sp.ValStream])
    if kind is sp.TrainStream and rng.random() < 0.4:
        source = sp.Mix({"a": (source, 1), "b": (random_source(rng, folder / "b"), 1)})
    fields = {f"field{n}": field for n, field in enumerate(rng.sample(FIELDS, rng.randint(1, 4)))}
    options = {
        "batch_size": rng.randint(1, 5),
        "fields": rng.choice([None, fields, fields, fields | {"latent": "latent.npy"}]),
        "decode": rng.random() < 0.9,
        "on_error": rng.choice(["raise", "skip"]),
        "batch_transform": rng.choice([None, with_noise]),
    }
    if options["fields"] and options["decode"] and rng.random() < 0.3:
        options["fields"] |= {"tokens": sp.Field("tokens.npy", collate="pad")}
        options["buckets"] = sp.Buckets.by("tokens", [3, 8])
    return lambda: kind(source, **options)


def exactly(value):
    if isinstance(value, torch.Tensor):
        data = value.flatten().view(torch.uint8).tolist() if value.numel() else ()
        return value.dtype, value.shape, value.is_contiguous(), data
    if isinstance(value, dict):
        return [(name, exactly(own)) for name, own in value.items()]
    return list(map(exactly, value)) if isinstance(value, list) else repr(value)


def outcome(new_stream, workers=0, threads=1):
    """The batches, and then any error."""
    found = []
    try:
        with sp.Loader(new_stream(), num_workers=workers, threads=threads, prefetch=1) as loader:
            for batch in loader:
                found.append(exactly(batch))
    except sp.ShardpipeError as error:
        found.append(str(error))
    return found


def by_row(new_stream):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(maker, "loads_by_column", lambda job, recipe: False)
        patch.setattr(maker.ImageJob, "of", lambda job, recipe: None)
        return outcome(new_stream)


@pytest.mark.parametrize("seed", range(60))
def test_both_ways_give_the_same(tmp_path, monkeypatch, seed):
    rng = random.Random(seed)
    new_stream = random_stream(rng, tmp_path)
    monkeypatch.setattr(maker, "SMALL_BYTES", rng.choice([0, maker.SMALL_BYTES]))
    assert outcome(new_stream, threads=rng.randint(1, 3)) == by_row(new_stream)


@pytest.mark.parametrize("workers", [0, 1])
def test_precomputed_values_and_their_size_keys(tmp_path, monkeypatch, workers):
    def encode(batch):
        return {"latent": batch["image"].repeat(1, 8, 1, 1).bfloat16(), "text": batch["__key__"]}

    source = index(tmp_path, *write_shards(tmp_path, 10, 2))
    pictures = sp.ValStream(source, batch_size=4, buckets=["32x32"], fields={"image": "jpg"})
    data = sp.precompute(pictures, encode, tmp_path / "latents")
    expected = by_row(lambda: sp.ValStream(data, batch_size=4))
    assert {"latent", "text", "original_size"} <= dict(expected[0]).keys()
    monkeypatch.delattr(maker.BatchMaker, "_start_by_row")
    assert outcome(lambda: sp.ValStream(data, batch_size=4), workers) == expected


def test_a_header_that_arrays_share_is_decoded_once(tmp_path, monkeypatch):
    arrays, decoded, decode = np.arange(48.0).reshape(8, 2, 3), [], Npy.decode
    shard = write_tar(tmp_path / "a.tar", {f"{n}.npy": npy(own) for n, own in enumerate(arrays)})
    stream = sp.ValStream(index(tmp_path, shard), batch_size=4)
    monkeypatch.setattr(Npy, "decode", lambda *a: decoded.append(1) or decode(*a))
    assert np.array_equal(torch.cat([batch["npy"] for batch in stream]), arrays)
    assert len(decoded) <= 1


@pytest.mark.parametrize(
    "members", [[b"[1", b"2]", b"3,4,5"], [b"1,2"], [b"1", b"2,3,4"], [b""], [b'"a', b'b"']]
)
def test_broken_documents_do_not_mend_each_other(members):
    with pytest.raises(ValueError, match="not JSON"):
        Json().decode_all(members)


def photo(rng, size):
    exif = Image.Exif()
    exif[0x0112] = rng.choice([1, 1, 3, 6])
    size = size or (rng.choice([1, 40, 97, 300]), rng.choice([1, 64, 131]))
    return picture(*size, rng.getrandbits(16), rng.choice(["JPEG", "JPEG", "PNG"]), exif=exif)


@pytest.mark.parametrize("seed", range(24))
def test_images_give_the_same_both_ways(tmp_path, monkeypatch, seed):
    rng = random.Random(seed)
    resizes = seed % 4 > 0
    photos = [photo(rng, None if resizes else (20, 20)) for _ in range(COUNT)]
    shards = write_shards(
        tmp_path, COUNT, 2, make=lambda n, _: {f"{n}.cls": b"%d" % n, f"{n}.jpg": photos[n]}
    )
    source = index(tmp_path, *shards)
    if seed % 3 == 0:
        flip(shards[0], photos[1][-24:])
    options = {
        "batch_size": rng.randint(1, 5),
        "flip": rng.random() < 0.5,
        "fields": rng.choice([None, {"image": "jpg"}, {"label": "cls", "photo": "jpg"}]),
        "on_error": rng.choice(["raise", "skip"]),
        "batch_transform": rng.choice([None, with_noise]),
    }
    if resizes:
        crops = "random", sp.RandomResizedCrop(), sp.CenterCrop(0.5), sp.Letterbox()
        options |= {"buckets": [rng.choice(["24x16", "1x1", "80x90"])], "crop": rng.choice(crops)}
    new_stream = partial(sp.TrainStream, source, **options)
    expected = by_row(new_stream)
    if seed % 3:
        monkeypatch.delattr(maker.BatchMaker, "_start_by_row")
    assert outcome(new_stream, threads=rng.randint(1, 3)) == expected
