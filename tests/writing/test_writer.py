"""`Writer` gives standard tars, and the manifest that `index` would make of them, or none."""

import io
import json
import os
import random
import tarfile
import threading

import numpy as np
import pytest
import torch
import webdataset as wds
from PIL import Image
from support import picture
from support.clips import numbered_clip
from support.films import film
from support.precomputing import die, exit_codes
from support.sounds import recording

import shardpipe as sp
from shardpipe.writing import output, writer

NOISE = np.random.default_rng(0).integers(0, 256, (6, 8, 3), np.uint8)
PLANES = torch.from_numpy(NOISE).permute(2, 0, 1)
DEPTH = NOISE[..., 0].astype(np.uint16) * 200


def write(folder, samples, **options):
    with sp.Writer(folder, **options) as out:
        for sample in samples:
            out.write(sample)
    return sp.Dataset(out.manifest)


def texts(count, prefix=""):
    return [{"__key__": f"{prefix}{n}", "txt": f"text {prefix}{n}"} for n in range(count)]


def members_in(folder):
    found = {}
    for path in sorted(folder.glob("*.tar")):
        with tarfile.open(path) as tar:
            found |= {entry.name: tar.extractfile(entry).read() for entry in tar}
    return found


def assert_is_as_indexed(folder, **options):
    indexed = sp.build_manifest(folder, folder / "indexed.json", workers=1, **options)
    assert indexed.read_bytes() == (folder / "manifest.json").read_bytes()  # and the tables' CRC


def plain(value):
    if isinstance(value, dict):
        return {name: plain(own) for name, own in value.items()}
    if isinstance(value, np.ndarray | torch.Tensor):
        return str(value.dtype).removeprefix("torch."), value.tolist()
    return list(map(plain, value)) if isinstance(value, list) else value


def test_each_kind_of_value_comes_back(tmp_path):
    (path := tmp_path / "loose.bin").write_bytes(b"from a file")
    half = torch.tensor([1.5, -2], dtype=torch.bfloat16)
    cases = {  # what is given, and what comes back
        "png": (NOISE, PLANES),
        "pil.png": (Image.fromarray(NOISE), PLANES),
        "tensor.bmp": (PLANES, PLANES),
        "first.tif": (PLANES.numpy(), PLANES),
        "txt": ("Grüße\n",) * 2,
        "txt.gz": ("zipped",) * 2,
        "cls": (torch.tensor(-7), -7),
        "json": ({"a": np.float32(0.5), "b": np.arange(2)}, {"a": 0.5, "b": [0, 1]}),
        "text.json": ("12",) * 2,
        "msgpack": ({"a": [b"x", None]},) * 2,
        "npy": (DEPTH.T[::2],) * 2,
        "grad.npy": (torch.ones(2, requires_grad=True), torch.ones(2)),
        "list.npy": ([1, 2], np.array([1, 2])),
        "hashes.npy": ([[2**63 + 1], [np.int64(5)]], np.array([[2**63 + 1], [5]], np.uint64)),
        "large.npy": ([2**60, 1e300], np.array([2.0**60, 1e300])),
        "npz": ({"file": NOISE, "b": 1.5}, {"file": NOISE, "b": np.array(1.5)}),
        "safetensors": (half,) * 2,
        "both.safetensors": ({"a": half, "b": half[:1]},) * 2,
        "ten": ([DEPTH.T],) * 2,
        "bin": (memoryview(b"raw"), b"raw"),
        "file.bin": (path, b"from a file"),
    }
    given = {extension: value for extension, (value, _) in cases.items()}
    data = write(tmp_path / "out", [{"__key__": 7, "__url__": "x", "gone.txt": None} | given])
    assert data.keys() == ["7"] and data.fields == sorted(cases)
    read = data[0] | {"png": data[0]["image"]}
    for extension, (_, expected) in cases.items():
        assert plain(read[extension]) == plain(expected), extension


def test_images_keep_their_values_and_stand_upright(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    bands = np.arange(40 * 48 * 7, dtype=np.float32).reshape(40, 48, 7)
    sample = {
        "__key__": "a",
        "jpg": Image.open(io.BytesIO(picture(64, 32, exif=exif))),
        "opaque.jpg": Image.new("RGBA", (8, 8), (9, 9, 9, 255)),
        "depth.png": DEPTH,
        "mask.png": torch.tensor([[0, 300]]),
        "tif": bands,
        "alpha.tif": np.dstack([NOISE, NOISE[..., 0]]),
    }
    data = write(tmp_path, [sample])
    assert data[0]["image"].shape == (3, 64, 32)
    stored = members_in(tmp_path)
    assert np.array_equal(Image.open(io.BytesIO(stored["a.depth.png"])), DEPTH)
    assert np.array(Image.open(io.BytesIO(stored["a.mask.png"]))).tolist() == [[0, 300]]
    assert np.array_equal(np.array(Image.open(io.BytesIO(stored["a.alpha.tif"])))[..., :3], NOISE)
    (batch,) = sp.ValStream(data, batch_size=1, fields={"bands": sp.Array("tif")})
    assert np.array_equal(batch["bands"][0].permute(1, 2, 0), bands)


@pytest.mark.parametrize("seed", range(3))
def test_any_samples_give_standard_tars_and_the_manifest_of_index(tmp_path, seed):
    draws, given = random.Random(seed), []
    for number in range(60):
        key = draws.choice(["{}", "v1.0/{}", "ü {}", "./{}", "long" * 30 + "{}"]).format(number)
        sample = {"__key__": key, "txt": b"x" * draws.choice([0, 1, 512, 513, 30_000])}
        if draws.random() < 0.7:
            sample["JPG"] = picture(draws.randint(8, 12), 8)
        given.append(sample | ({"tokens.npy": np.arange(number)} if number % 3 else {}))
    data = write(tmp_path, given, shard_size="20KiB")
    assert data.keys() == [sample["__key__"] for sample in given]
    assert_is_as_indexed(tmp_path)
    tars = sorted(map(str, tmp_path.glob("*.tar")))
    theirs = list(wds.DataPipeline(wds.SimpleShardList(tars), wds.tarfile_to_samples()))
    assert [(s["__key__"], s["txt"]) for s in theirs] == [(s["__key__"], s["txt"]) for s in given]
    shards = json.loads((tmp_path / "manifest.json").read_text())["shards"]
    assert all(shard["bytes"] <= 20_480 or shard["samples"] == 1 for shard in shards)
    assert {path.suffix for path in tmp_path.iterdir()} == {".tar", ".json", ".tables"}


def test_clips_windows_and_large_members_are_as_indexed(tmp_path):
    samples = [
        {"__key__": n} | {name.partition(".")[2]: data for name, data in film(n).items()}
        for n in range(3)
    ]
    samples[1] |= {"npy": np.zeros((1100, 1000), np.float32), "wav": recording("wav", 0.1)}
    samples[2] |= {"m4v": recording("m4a", 0.1)}  # sound alone is no damage
    data = write(tmp_path, samples, windows="json.scenes", shard_size=10**6)
    assert len(data.windows()) == 14
    assert "stretches" in json.loads((tmp_path / "manifest.json").read_text())
    assert_is_as_indexed(tmp_path, windows="json.scenes")


def animation():
    frames = [Image.new("L", (8, 8), shade) for shade in (0, 255)]
    frames[0].save(file := io.BytesIO(), "GIF", save_all=True, append_images=frames[1:])
    return Image.open(file)


REFUSED = [
    ({"__key__": "a.b"}, 'first dot of its name. Use "a_b"'),
    ({"__key__": "first"}, "has that key already"),
    ({"__key__": "./first"}, "has that key already"),
    ({"__key__": ""}, "a file's name or path"),
    ({"__key__": "a/"}, "a file's name or path"),
    ({"__key__": "../a"}, "relative path"),
    ({"__key__": "a\nb/c"}, "control character"),
    ({"__key__": "__meta__/a"}, "readers pass over"),
    ({"__key__": "\ud800"}, "surrogates"),
    ({"__key__": None}, 'needs a "__key__"'),
    ({"txt": None}, "no member"),
    ({"TXT": "again"}, "twice"),
    ({".jpg": picture(8, 8)}, "no extension"),
    ({"a/b": b""}, "no extension"),
    ({"jpg": b"no picture"}, r"\.jpg: "),
    ({"jpg": "cat.jpg"}, "bytes or Path, not this str"),
    ({"jpg": io.BytesIO(picture(8, 8))}, "bytes or Path, not this BytesIO"),
    ({"jpg": NOISE / 255}, "range of a float64 image"),
    ({"jpg": DEPTH}, "JPEG cannot hold uint16"),
    ({"webp": Image.fromarray(DEPTH)}, "WEBP cannot hold uint16"),
    ({"jpg": Image.new("RGBA", (8, 8))}, "transparency"),
    ({"jpg": animation()}, "only one frame"),
    ({"png": np.zeros((8, 8, 8), np.uint8)}, "is no image"),
    ({"png": np.array([[-1]])}, "from -1 to -1"),
    ({"txt": 5}, "takes a str"),
    ({"txt": b"\xff"}, "not UTF-8"),
    ({"cls": 1.5}, "whole number"),
    ({"cls": "dog"}, "whole number"),
    ({"json": '{"a": 1}'}, "JSON already"),
    ({"json": b"{"}, "not JSON"),
    ({"json": {"a": {1}}}, "holds a set"),
    ({"json": {"scenes": 5}}, "no list"),
    ({"npy": torch.ones(1, dtype=torch.bfloat16)}, "Use .safetensors"),
    ({"npy": [[1], [1, 2]]}, "inhomogeneous"),
    ({"npy": {"a": 1}}, "not this dict"),
    ({"npy": np.ma.masked_equal([1, 2], 1)}, "mask would be lost"),
    ({"npy": io.BytesIO()}, "not this BytesIO"),
    ({"npy": [2**63 + 1, -1]}, "holds both 9223372036854775809 and"),
    ({"npy": [2**53 + 1, 0.5]}, "holds both"),
    ({"safetensors": {"__metadata__": NOISE}}, "keeps the name"),
    ({"npz": NOISE}, "dict of arrays"),
    ({"safetensors": b"junk"}, "unreadable safetensors"),
    ({"mp4": numbered_clip(2)[:40]}, r"\.mp4: "),
    ({"wav": b"junk"}, r"\.wav: "),
    ({"wav": np.zeros(8)}, "bytes or its Path"),
    ({"url": "a text"}, "NAME.txt"),
]
REFUSED_COLUMNS = [
    ({"score": "high"}, "has had a number"),
    ({"score": 2**60}, "no 64-bit type"),
    ({"new": "a text", "id": -1}, "no 64-bit type"),
    ({"new": [1]}, "takes a number, a boolean or a text"),
    ({"new": "x" * 256}, "up to 255 bytes"),
    ({"width": 1}, "come from the index"),
    (["score"], "dict of values"),
]


@pytest.mark.parametrize("shard_size", [10**6, 10_240])
def test_a_refused_sample_leaves_no_trace(tmp_path, shard_size):
    def attempt(folder, samples, columns):
        with sp.Writer(tmp_path / folder, shard_size=shard_size, windows="json.scenes") as out:
            first = {"__key__": "first", "json": {"scenes": [{"start": 0, "end": 1}]}}
            out.write(first | {"bin": bytes(7000)}, {"score": 0.5, "id": 2**64 - 1})
            for entries, cause in samples:
                with pytest.raises(sp.ShardpipeError, match=cause):
                    out.write({"__key__": "last", "txt": "text"} | entries, {"new": "a text"})
            for values, cause in columns:
                with pytest.raises(sp.ShardpipeError, match=f'sample "last": .*{cause}'):
                    out.write({"__key__": "last", "txt": "text"}, values)
            out.write({"__key__": "last", "txt": "text"}, {"new": 3})
        return {path.name: path.read_bytes() for path in (tmp_path / folder).iterdir()}

    assert attempt("tried", REFUSED, REFUSED_COLUMNS) == attempt("clean", [], [])


def test_columns_keep_their_values_over_shards(tmp_path, monkeypatch):
    monkeypatch.setattr(writer, "MAX_SHARD_SAMPLES", 2)
    rows = [
        {"score": torch.tensor(0.25), "ok": np.True_},
        None,
        {"score": 3, "lang": "de", "id": 2**63},
        {"score": float("nan"), "ok": False},
        {"lang": "en", "score": None},
    ]
    with sp.Writer(tmp_path) as out:
        for sample, columns in zip(texts(5), rows, strict=True):
            out.write(sample, columns=columns)
    data = sp.Dataset(out.manifest)
    assert len(list(tmp_path.glob("*.tar"))) == 3
    np.testing.assert_array_equal(data.column("score"), [0.25, np.nan, 3, np.nan, np.nan])
    assert data.column("lang").tolist() == [None, None, "de", None, "en"]
    assert data.where("ok").keys() == ["0"] and data.column("id")[2] == 2**63


def test_an_exception_keeps_the_samples_and_writes_no_manifest(tmp_path):
    def samples():
        yield from texts(20)
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        write(tmp_path, samples(), shard_size=10_240)
    assert len(members_in(tmp_path)) == 20 and not (tmp_path / "manifest.json").exists()
    for source in tmp_path, tmp_path / "*.tar":
        with pytest.raises(sp.ShardpipeError, match="a Writer that has not finished"):
            sp.Dataset(source)
    with pytest.warns(sp.ShardpipeWarning, match="has not finished"):
        assert (
            len(sp.Dataset(sp.build_manifest(tmp_path, tmp_path / "a.json", skip_bad=True))) == 20
        )
    with pytest.raises(sp.ShardpipeError, match=r"did not finish.*overwrite=True"):
        sp.Writer(tmp_path)


@pytest.mark.filterwarnings("ignore:Left out of")
def test_a_kill_at_any_step_leaves_no_manifest_or_a_whole_one(tmp_path):
    for moment in range(0, 100, 3):

        def doomed(rank, moment=moment):
            steps, sync = iter(range(moment)), output._sync
            output._sync = lambda path: die() if next(steps, None) is None else sync(path)
            write(tmp_path, texts(20), shard_size=10_240, overwrite=True)

        if exit_codes(1, doomed) == [0]:
            break
        assert not (tmp_path / "manifest.json").exists()
        with pytest.raises(sp.ShardpipeError, match=r"has not finished|holds no tar"):
            sp.Dataset(tmp_path)
    assert moment > 9 and len(sp.Dataset(tmp_path / "manifest.json")) == 20
    assert {path.suffix for path in tmp_path.iterdir()} == {".tar", ".json", ".tables"}


def test_a_full_disk_is_not_taken_for_a_refusal(tmp_path, monkeypatch):
    def full(path):
        raise OSError(28, "No space left on device")

    out, errors = sp.Writer(tmp_path, shard_size=10_240), 0
    with monkeypatch.context() as patch:
        patch.setattr(output, "_sync", full)
        for sample in texts(30):
            try:
                out.write(sample)
            except sp.ShardpipeError:  # as a loop would that skips bad samples
                errors += 1
    assert errors
    with pytest.raises(sp.ShardpipeError, match=r"has failed.*No space left"):
        out.close()
    assert not (tmp_path / "manifest.json").exists()


def test_only_a_writers_own_files_are_replaced_and_only_if_asked(tmp_path):
    write(tmp_path, texts(20), shard_size=10_240)
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(sp.ShardpipeError, match=r"already holds manifest\.json"):
        sp.Writer(tmp_path)
    assert write(tmp_path, texts(2, "new"), overwrite=True).keys() == ["new0", "new1"]
    assert len(list(tmp_path.iterdir())) == 4
    (tmp_path / "shard-000000.tar").rename(tmp_path / "other.tar")
    sp.build_manifest(tmp_path, tmp_path / "manifest.json")
    with pytest.raises(sp.ShardpipeError, match="not one that a Writer wrote"):
        sp.Writer(tmp_path, overwrite=True)


def test_a_writer_whose_folder_another_has_taken_stops(tmp_path):
    first = sp.Writer(tmp_path)
    first.write(texts(1)[0])
    write(tmp_path, texts(2, "new"), overwrite=True)
    with pytest.raises(sp.ShardpipeError, match="Another Writer"):
        first.close()
    assert sp.verify(first.manifest)["ok"]


def test_a_key_of_several_shards_is_named_and_loses_no_sample(tmp_path):
    samples = [{"__key__": key, "bin": bytes(7000)} for key in "abcb"]
    with pytest.warns(sp.ShardpipeWarning, match='1 sample.*"b", have the key of'):
        assert write(tmp_path, samples, shard_size=10_240).keys() == list("abcb")


def test_slips_are_named(tmp_path):
    with pytest.raises(sp.ShardpipeError, match="output is a folder"):
        sp.Writer(tmp_path / "train-%06d.tar")
    with pytest.raises(sp.ShardpipeError, match="No sample was written"):
        write(tmp_path, [])
    out = sp.Writer(tmp_path)
    out.write(texts(1)[0])

    def from_a_worker(rank):
        with pytest.raises(sp.ShardpipeError, match="Only the process that opened"):
            out.write(texts(2)[1])

    assert exit_codes(1, from_a_worker) == [0]
    with pytest.raises(OSError), pytest.warns(sp.ShardpipeWarning, match="may lack samples"):
        try:
            os.stat("")
        finally:
            out.close()
    out.close()
    with pytest.raises(sp.ShardpipeError, match="is closed"):
        out.write(texts(2)[1])
    with pytest.warns(sp.ShardpipeWarning, match="never closed"):
        sp.Writer(tmp_path / "forgotten").write(texts(1)[0])


def test_threads_may_share_a_writer(tmp_path):
    with sp.Writer(tmp_path, shard_size=50_000) as out:

        def work(prefix):
            for sample in texts(100, prefix):
                out.write(sample, {"key": sample["__key__"]})

        threads = [threading.Thread(target=work, args=(prefix,)) for prefix in "abc"]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    data = sp.Dataset(out.manifest)
    assert len(data) == 300 and data.column("key").tolist() == data.keys()
    assert sp.verify(data)["ok"]
