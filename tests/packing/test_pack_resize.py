"""`pack --resize` stores the pixels that a stream would make, and what they were made from."""

import io
import json

import numpy as np
import pytest
from PIL import Image
from support import picture, write_tar
from support.commands import printed, refusal, unpacked, write_folder

import shardpipe as sp


def rows(manifest, buckets, **arguments):
    stream = sp.ValStream(manifest, batch_size=1, buckets=buckets, **arguments)
    return {batch["__key__"][0]: {k: v[0] for k, v in batch.items()} for batch in stream}


def psnr(first, second):
    error = np.mean((np.asarray(first, float) - second) ** 2)
    return 10 * np.log10(255**2 / max(error, 1e-9))


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    turned = Image.Exif()
    turned[0x0112] = 6
    clear = io.BytesIO()
    Image.new("RGBA", (90, 200), (200, 0, 0, 128)).save(clear, "PNG")
    files = {
        "wide.jpg": picture(700, 290, 1),
        "small.webp": picture(50, 61, 2, "WEBP"),
        "turned.jpg": picture(300, 170, 3, exif=turned),
        "clear.png": clear.getvalue(),
        "progressive.jpg": picture(128, 128, 4, progressive=True),
        "wide.txt": "a caption",
    }
    folder = write_folder(tmp_path_factory.mktemp("originals"), files)
    printed("pack", folder, "-o", folder / "shards")
    return folder


def test_pictures_are_baseline_jpegs_of_the_streams_pixels(originals, tmp_path):
    printed("pack", originals, "-o", tmp_path, "--resize", 128)
    expected, packed = rows(originals / "shards/manifest.json", 128), unpacked(tmp_path)
    assert packed.keys() == expected.keys() and packed["wide"]["txt"] == b"a caption"
    for key, row in expected.items():
        image = Image.open(io.BytesIO(packed[key]["jpg"]))
        assert image.format == "JPEG" and "progressive" not in image.info
        assert psnr(image, row["image"].permute(1, 2, 0).numpy()) > 38
        geometry = {name: row[name].tolist() for name in ("original_size", "crop_top_left")}
        assert json.loads(packed[key]["fit.json"]) == geometry
    assert json.loads(packed["turned"]["fit.json"])["original_size"] == [300, 170]


def test_a_manifest_resizes_to_the_same_bytes_as_its_folder(originals, tmp_path):
    printed("pack", originals, "-o", tmp_path / "a", "--resize", 128)
    printed("pack", originals / "shards/manifest.json", "-o", tmp_path / "b", "--resize", 128)
    assert unpacked(tmp_path / "a") == unpacked(tmp_path / "b")


def test_a_jpeg_of_the_right_size_is_not_encoded_again(tmp_path):
    jpeg = picture(64, 64, quality=50)
    printed("pack", write_folder(tmp_path / "in", {"a.jpg": jpeg}), "-o", tmp_path, "--resize", 64)
    assert unpacked(tmp_path)["a"]["jpg"] == jpeg


def test_resizing_twice_still_speaks_of_the_first_original(tmp_path):
    folder = write_folder(tmp_path / "in", {"a.jpg": picture(400, 100)})
    printed("pack", folder, "-o", tmp_path / "once", "--resize", "128x64")
    printed("pack", tmp_path / "once/manifest.json", "-o", tmp_path, "--resize", "32x32")
    record = json.loads(unpacked(tmp_path)["a"]["fit.json"])
    assert record == {
        "original_size": [100, 400],
        "crop_top_left": [0, 48],
        "scaled_size": [32, 128],
    }


def test_a_second_picture_keeps_its_name_and_gets_the_same_crop(tmp_path):
    members = {"a.jpg": picture(200, 90), "a.depth.png": picture(100, 45, 1, "PNG")}
    manifest = sp.build_manifest(write_tar(tmp_path / "a.tar", members), tmp_path / "a.json")
    printed("pack", manifest, "-o", tmp_path, "--resize", "64x64")
    before, after = (rows(m, ["64x64"])["a"] for m in (manifest, tmp_path / "manifest.json"))
    assert after["depth.png"].equal(before["depth.png"])


def test_a_picture_that_is_cut_short_is_named(tmp_path):
    folder = write_folder(tmp_path / "in", {"a.jpg": picture(300, 300)[:-900]})
    assert "a.jpg: picture is cut short" in refusal("pack", folder, "-o", tmp_path, "--resize", 64)


def test_a_stream_reports_the_size_and_crop_of_the_original(originals, tmp_path):
    printed("pack", originals, "-o", tmp_path, "--resize", "64,128")
    before = rows(originals / "shards/manifest.json", [64, 128])
    after = rows(tmp_path / "manifest.json", [64, 128])
    assert any(row["crop_top_left"].any() for row in before.values())
    for key, row in before.items():
        assert after[key].keys() == row.keys()
        for name in "original_size", "target_size", "crop_top_left":
            assert after[key][name].equal(row[name])


@pytest.mark.parametrize("extension", ["png", "palette.png", "deep.png", "npy"])
def test_a_mask_keeps_its_values(tmp_path, extension):
    values = np.random.default_rng(0).choice([0, 7, 200], (45, 100)).astype(np.uint8)
    mask = Image.fromarray(values.astype(np.uint16) * 300 if "deep" in extension else values)
    if "palette" in extension:
        mask.putpalette(bytes(range(256)) * 3)
    file = io.BytesIO()
    np.save(file, values) if extension == "npy" else mask.save(file, "PNG")
    members = {"a.jpg": picture(200, 90), f"a.{extension}": file.getvalue()}
    manifest = sp.build_manifest(write_tar(tmp_path / "a.tar", members), tmp_path / "a.json")
    words = "pack", manifest, "-o", tmp_path, "--resize", "64x64", "--mask"
    assert "none of the pictures" in refusal(*words, "seg.png")
    printed(*words, extension)
    fields = {"image": "jpg", "mask": sp.Mask(extension)}
    before, after = (
        rows(m, ["64x64"], fields=fields)["a"]["mask"]
        for m in (manifest, tmp_path / "manifest.json")
    )
    assert after.equal(before) and len(after.unique()) == 3


def test_a_second_picture_never_stands_in_for_a_missing_first(tmp_path):
    members = dict.fromkeys(["a.jpg", "a.png", "b.png"], picture(64, 48))
    manifest = sp.build_manifest(write_tar(tmp_path / "a.tar", members), tmp_path / "a.json")
    assert "b: it has no picture" in refusal("pack", manifest, "-o", tmp_path, "--resize", 32)


def test_images_are_not_resized_under_their_latents(pack_files, out, tmp_path):
    pack_files({"a.jpg": None, "b.jpg": None})

    def resize(name, function, run):
        stream = sp.ValStream(out / "manifest.json", batch_size=2, buckets=["32x32"])
        sp.precompute(stream, function, tmp_path / name)
        return run("pack", tmp_path / name / "manifest.json", "-o", out / name, "--resize", "16x16")

    assert "resize first" in resize("latents", lambda b: {"z": b["image"].float()}, refusal)
    assert not (out / "latents").exists()
    resize("scores", lambda b: {"score": b["image"].float().mean((1, 2, 3))}, printed)
