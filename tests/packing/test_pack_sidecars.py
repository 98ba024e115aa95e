"""Arrays and recordings, alone or beside other files, and members that are left out."""

import io

import numpy as np
import pytest
from support import picture
from support.clips import numbered_clip
from support.commands import refusal, result, unpacked, write_folder
from support.precomputing import encode
from support.sounds import recording

import shardpipe as sp

WAV = recording("wav", 0.1, rate=8000)


def npy(*shape):
    np.save(file := io.BytesIO(), np.ones(shape, np.int32))
    return file.getvalue()


def extensions(out):
    return {key: sorted(members.keys() - {"name.txt"}) for key, members in unpacked(out).items()}


def first_batch(out, summary, **options):
    fields = eval(summary["read_with"].removeprefix("fields="), {"sp": sp})
    return next(iter(sp.ValStream(out / "manifest.json", batch_size=2, fields=fields, **options)))


def test_beside_images(pack_files, out):
    files = {"jpg": None, "tokens.npy": npy(3), "wav": WAV, "voice.wav": WAV}
    summary = pack_files({f"{key}.{e}": data for key in "ab" for e, data in files.items()})
    assert extensions(out) == dict.fromkeys("ab", sorted(files)) and not summary["ignored"]
    batch = first_batch(out, summary, buckets=["32x32"])
    assert batch["tokens.npy"].shape == (2, 3)
    assert batch["audio"].shape == batch["voice"].shape == (2, 1, 800)


@pytest.mark.parametrize(
    ("files", "flags", "expected"),
    [
        ("a.wav a.txt a.tokens.npy b.wav cover.jpg", "", {"a": "tokens.npy txt wav", "b": "wav"}),
        ("cat/a.wav dog/b.wav", "", {"cat/a": "cls wav", "dog/b": "cls wav"}),
        ("noisy/a.wav clean/a.wav", "--pair=clean", {"noisy/a": "clean.wav wav"}),
        ("a.npy a.tokens.npy b.npy", "", {"a": "npy tokens.npy", "b": "npy"}),
        ("a.x.npy a.y.npy a.txt b.x.npy b.y.npy", "", {"a": "txt x.npy y.npy", "b": "x.npy y.npy"}),
        ("a.jpg a.x.npy b.png b.x.npy", "--without=jpg,png", {"a": "x.npy", "b": "x.npy"}),
    ],
)
def test_layouts(pack_files, out, files, flags, expected):
    contents = {"wav": WAV, "npy": npy(3), "txt": "hello"}
    summary = pack_files({name: contents.get(name[-3:]) for name in files.split()}, *flags.split())
    assert extensions(out) == {key: members.split() for key, members in expected.items()}
    assert first_batch(out, summary)["valid"][0]


def test_the_fields_say_how_an_array_meets_the_crop(pack_files, out):
    files = {"jpg": picture(96, 64), "ids.npy": npy(64, 96), "latent.npy": npy(4, 16, 24)}
    files |= {"flow.npy": npy(64, 96, 2), "tokens.npy": npy(5)}
    files = {f"{key}.{e}": data for key in "ab" for e, data in files.items()}
    summary = pack_files(files, "--pair=tokens")
    batch = first_batch(out, summary, buckets=["32x32"])
    assert batch["ids.npy"].shape == (2, 1, 32, 32) and batch["flow.npy"].shape == (2, 2, 32, 32)
    assert batch["latent.npy"].shape == (2, 4, 16, 24) and batch["tokens.npy"].shape == (2, 5)
    assert "vectors=True" in summary["read_with"]


def test_numbered_arrays_are_samples_of_their_own(pack_files, out):
    pack_files(
        {name: npy(3) for name in ("scan.001.npy", "scan.002.npy", "run.a.npy", "run.b.npy")}
    )
    assert list(extensions(out).values()) == [["npy"]] * 4


def test_recordings_with_metadata(pack_files, out):
    table = "file_name,text,label,codes\na.wav,one,up,c/1.npy\nb.wav,two,down,c/2.npy\n"
    files = {
        "a.wav": WAV,
        "b.wav": WAV,
        "c/1.npy": npy(2),
        "c/2.npy": npy(2),
        "metadata.csv": table,
    }
    summary = pack_files(files, "--pair=codes")
    batch = first_batch(out, summary)
    assert batch["caption"] == ["one", "two"] and batch["label"].tolist() == [1, 0]
    assert batch["audio"].shape == (2, 1, 800) and batch["codes.npy"].shape == (2, 2)
    assert not summary["ignored"]
    assert "b.wav" in pack_files({"b.wav": b"RIFF"}, run=refusal)


def test_latents_without_their_images(pack_files, out, tmp_path):
    pack_files({"a.jpg": None, "a.txt": "one", "b.jpg": None, "b.txt": "two"})
    stream = sp.ValStream(out / "manifest.json", batch_size=2, buckets=["32x32"])
    sp.precompute(stream, encode, tmp_path / "latents")
    source, copy = tmp_path / "latents/manifest.json", tmp_path / "copy"
    expected = next(iter(sp.ValStream(source, batch_size=2)))
    summary = result("pack", source, "-o", copy, "--without=jpg", "--no-shuffle")
    assert "jpg" not in summary["splits"]["train"]["fields"]
    for batch in (
        first_batch(copy, summary),
        next(iter(sp.ValStream(copy / "manifest.json", batch_size=2))),
    ):
        assert batch["latent"].equal(expected["latent"]) and batch["score"].equal(expected["score"])
        assert batch["original_size"].equal(expected["original_size"])

    summary = result(
        "pack", source, "-o", copy, "--overwrite", "--without=latent", "--resize=16x16"
    )
    assert "latent" not in first_batch(copy, summary)
    assert "latent" not in next(iter(sp.ValStream(copy / "manifest.json", batch_size=2)))


def test_without_refuses_what_is_not_there_or_everything(pack_files):
    assert "jpg, name.txt" in pack_files({"a.jpg": None}, "--without=png", run=refusal)
    assert "nothing to pack" in pack_files({}, "--without=jpg;name.txt", run=refusal)
    assert "nothing to pack" in pack_files({}, "--without=jpg", run=refusal)


@pytest.mark.parametrize(
    ("files", "said", "flag", "expected"),
    [
        ("a.jpg r.wav s.wav", "", "--without=wav", {"a": "jpg"}),
        ("a.jpg r.wav s.wav", "", "--video", {"a": "jpg"}),
        ("a.png r.npy s.npy", "more arrays", "--without=png", {"r": "npy", "s": "npy"}),
        ("a.png r.npy s.npy", "more arrays", "--without=npy", {"a": "png"}),
        ("a.0.jpg a.txt", "a.txt would be lost", "--without=txt", {"a_0": "jpg"}),
        (
            "x/a.npy x/b.npy y/a.npy y/b.npy",
            "--pair y",
            "--pair=y",
            {"x/a": "npy y.npy", "x/b": "npy y.npy"},
        ),
    ],
)
def test_a_flag_settles_which_files_are_samples(pack_files, out, files, said, flag, expected):
    contents = {"wav": WAV, "npy": npy(3), "txt": "hello"}
    files = {name: contents.get(name[-3:]) for name in files.split()}
    assert not said or said in pack_files(files, run=refusal)
    pack_files(files, flag)
    found = {key.partition("-")[0]: " ".join(own) for key, own in extensions(out).items()}
    assert found == expected


def test_latents_come_as_they_are_stored(pack_files, out):
    summary = pack_files({"a.npy": npy(4, 8, 6), "b.npy": npy(4, 8, 6)})
    assert first_batch(out, summary)["npy"].shape == (2, 4, 8, 6)


@pytest.mark.parametrize("is_indexed", [False, True])
def test_samples_of_one_image_stay_together_without_it(tmp_path, is_indexed):
    files = {f"{n}.jpg": picture(16, 16, n % 8) for n in range(32)}
    source = write_folder(tmp_path / "in", files | {f"{n}.txt": "a" for n in range(32)})
    if is_indexed:
        with sp.Writer(tmp_path / "shards") as writer:
            for n in range(32):
                writer.write({"__key__": str(n), "jpg": files[f"{n}.jpg"], "txt": "a"})
        source = tmp_path / "shards/manifest.json"
    sp.pack(source, tmp_path / "out", without="jpg")
    sides = sp.Dataset(tmp_path / "out/manifest.json").split(0.5)
    first, second = ({int(key) % 8 for key in side.keys()} for side in sides)  # noqa: SIM118
    assert first and second and not first & second


def test_metadata_that_names_a_clip_packs_it_beside_images(pack_files, out):
    table = "file_name\na.mp4\nb.jpg\n"
    pack_files({"a.mp4": numbered_clip(3), "b.jpg": None, "metadata.csv": table})
    assert extensions(out) == {"a": ["json", "mp4"], "b": ["jpg", "json"]}
