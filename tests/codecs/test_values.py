"""Captions, labels, documents and arrays, however they were saved, and samples that lack them."""

import ast
import gzip
import pickle
import struct
import time
import warnings
import zipfile
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import safetensors.torch
import torch
from support import picture, sample, valid_keys, write_tar
from support.reading import npy, refusal, samples, saved

import shardpipe as sp
from shardpipe.codecs.base import Context
from shardpipe.codecs.table import codec_for


def value(folder, extension, data):
    (only,) = samples(write_tar(folder / "a.tar", {f"a.{extension}": data}))
    return only[extension]


@pytest.mark.parametrize(
    ("extension", "data", "expected"),
    [
        ("txt", b"\xef\xbb\xbfcaf\xc3\xa9", "café"),
        ("txt", b"one\r\ntwo\r\n", "one\ntwo\n"),
        ("txt", b"one\rtwo ", "one\ntwo "),
        ("txt", b"", ""),
        ("en.txt.gz", gzip.compress(b"\xef\xbb\xbfa cat"), "a cat"),
        *(("cls", text, 7) for text in (b"7\n", b"\xef\xbb\xbf7\r\n", b" 007 \n\n", b"7.0", b"+7")),
        ("cls", b"-9223372036854775808", -(2**63)),
        ("json", b'\xef\xbb\xbf{\r\n"a": [1]}\r\n', {"a": [1]}),
        ("mp", b"\x81\x01\x02", {1: 2}),
        ("bin", b"\xef\xbb\xbf\r\n", b"\xef\xbb\xbf\r\n"),
    ],
    ids=lambda case: case if isinstance(case, str) else "",
)
def test_a_value_is_that_of_a_clean_file(tmp_path, extension, data, expected):
    assert value(tmp_path, extension, data) == expected


def zipped(method, **files):
    def write(file):
        with zipfile.ZipFile(file, "w", method) as archive:
            for name, data in files.items():
                archive.writestr(name, data)

    return saved(write)


@pytest.mark.parametrize(
    ("extension", "data", "cause"),
    [
        ("txt", "café".encode("cp1252"), "not UTF-8 (at byte 3)"),
        ("txt", "a cat".encode("utf-16"), "not UTF-8"),
        ("txt", "a cat".encode("utf-16-le"), "UTF-16"),
        *(
            ("cls", t.encode(), repr(t))
            for t in ("", "cat", "1.5", "1.000", "1_2", "1 2", "9" * 19)
        ),
        ("json", b'{"a": 1,}', "line 1"),
        ("json", b"[" * 200_000, "not JSON"),
        ("mp", b"\xc1", "unreadable msgpack: FormatError"),
        ("ten", b"~TenBin~" + struct.pack("q", -64), "negative"),
        ("txt.gz", gzip.compress(b"a cat")[:-3], "cannot be unzipped"),
        ("npy", npy(np.zeros(9))[:-1], "cut short"),
        ("npz", b"PK", "not a zip"),
        ("npz", zipped(zipfile.ZIP_STORED, a=npy(np.zeros(9))[:-1]), "cut short"),
        ("npz", zipped(zipfile.ZIP_BZIP2, a=npy(np.zeros(9))), "not compressed as"),
        ("safetensors", safetensors.torch.save({"a": torch.ones(9)})[:-1], "safetensors"),
    ],
    ids=lambda case: case if isinstance(case, str) else "",
)
def test_an_ambiguous_or_damaged_value_is_named(tmp_path, extension, data, cause):
    message = refusal(value, tmp_path, extension, data)
    assert cause in message.partition(f'a.tar: sample "a": .{extension}: ')[2]


def test_arrays_in_any_byte_order_and_layout(tmp_path):
    array = np.arange(6).reshape(2, 3)
    for stored in array.astype(">f4"), np.asfortranarray(array), array.astype("f2"):
        assert value(tmp_path, "npy", npy(stored)).tolist() == array.tolist()
    for other in np.array(["a", "b"]), array.astype(np.longdouble):
        assert value(tmp_path, "npy", npy(other)).tolist() == other.tolist()


@pytest.mark.parametrize("workers", [0, 1])
def test_npz_and_safetensors_are_dicts_of_tensors(tmp_path, workers):
    def tensors(n):
        return {"latent": torch.full((2, n), 0.5), "step": torch.tensor(n), "none": torch.ones(0)}

    files = {}
    for n in 1, 2:
        files[f"{n}.npz"] = saved([np.savez, np.savez_compressed][n - 1], **tensors(n))
        files[f"{n}.safetensors"] = safetensors.torch.save(tensors(n))
        files[f"{n}.half.safetensors.gz"] = gzip.compress(
            safetensors.torch.save({"x": torch.ones(n).bfloat16()})
        )
    stream = sp.ValStream(write_tar(tmp_path / "a.tar", files), batch_size=2)
    with sp.Loader(stream, num_workers=workers) as loader:
        (batch,) = loader
    torch.testing.assert_close(batch["npz"], [tensors(1), tensors(2)])
    torch.testing.assert_close(batch["safetensors"], [tensors(1), tensors(2)])
    torch.testing.assert_close(batch["half.safetensors.gz"][1], {"x": torch.ones(2).bfloat16()})


class Touch:
    """Unpickling it makes a file."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return self.path.touch, ()


def test_nothing_is_unpickled_unless_a_transform_does_it(tmp_path):
    touch = Touch(tmp_path / "unpickled")
    data, array = pickle.dumps(touch), np.array([touch])
    for extension in "pkl", "pickle", "pyd", "pth", "pt":
        assert value(tmp_path, extension, data) == data
    for extension, stored in ("npy", npy(array)), ("npz", saved(np.savez, array)):
        assert "pickle" in refusal(value, tmp_path, extension, stored).rpartition(".tar")[2]
    for extension in "npy", "npz", "safetensors":
        assert "unreadable" in refusal(value, tmp_path, extension, data)
    assert not touch.path.exists()
    shard = write_tar(tmp_path / "b.tar", {"a.pkl": data})
    samples(shard, transform=lambda sample: {"pkl": pickle.loads(sample["pkl"])})
    assert touch.path.exists()


@pytest.fixture
def gappy(tmp_path):
    files = {name: data for number in range(6) for name, data in sample(number).items()}
    files |= {f"{number:05}.jpg": picture(16, 16, number) for number in range(6)}
    for name in "00000.txt", "00003.txt", "00001.cls", "00004.jpg":
        del files[name]
    return write_tar(tmp_path / "a.tar", files)


def test_rows_stay_aligned_where_a_field_is_lacking(gappy):
    (batch,) = sp.ValStream(gappy, batch_size=6)
    assert batch["txt"] == [None, "caption 1", "caption 2", None, "caption 4", "caption 5"]
    assert batch["cls"] == [0, None, 2, 3, 4, 5]
    assert [image is None for image in batch["image"]] == [False] * 4 + [True, False]


@pytest.mark.parametrize("stream", [sp.TrainStream, sp.ValStream])
@pytest.mark.parametrize(
    ("options", "kept", "warning"),
    [
        ({"fields": {"caption": "txt"}}, "1245", ["2 of 6 samples", 'a.tar: sample "00000"']),
        ({"buckets": ["16x16"]}, "01235", ["1 of 6 samples", 'a.tar: sample "00004"']),
    ],
)
def test_a_sample_that_lacks_what_is_needed_is_left_out(gappy, stream, options, kept, warning):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        with sp.Loader(stream(gappy, batch_size=2, **options)) as loader:
            epochs = [sorted(valid_keys(loader)) for _ in range(2)]
    assert epochs == [[f"0000{digit}" for digit in kept]] * 2
    (message,) = (str(w.message) for w in caught if "samples are left out" in str(w.message))
    assert all(part in message for part in warning)


def test_no_two_threads_parse_npy_headers_at_once(monkeypatch):
    parse, inside, crowds = ast.literal_eval, [], []

    def slowly(text):
        inside.append(text)
        time.sleep(0.002)
        crowds.append(len(inside))
        inside.pop()
        return parse(text)

    arrays = [np.arange(n * 6).reshape(n, 2, 3) for n in range(700, 708)]
    arrays += [np.asfortranarray(arrays[0]), arrays[1].astype(">f4"), arrays[2].astype("U5")]
    arrays += [np.zeros((0, 701)), np.array(1.5), np.zeros(3, [("a", "i2"), ("b", "f4")])]
    members = list(map(npy, arrays))
    monkeypatch.setattr(ast, "literal_eval", slowly)
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(lambda data: codec_for("npy").decode(data, Context()), members))
    assert set(crowds) == {1}
    for array, expected in zip(found, arrays, strict=True):
        np.testing.assert_array_equal(array, expected, strict=True)
        assert array.flags.writeable
