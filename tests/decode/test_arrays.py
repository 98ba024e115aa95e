"""An `Array` keeps its type and channels, and lies over its image under every crop and flip."""

import gzip
import io
from itertools import islice

import imagecodecs
import numpy as np
import pytest
import tifffile
import torch
import torch.nn.functional as F
from support import picture
from support.rasters import manifest_of, noise, npy, png, rows_of, tiff

import shardpipe as sp

CROPS = ["center", "random", sp.RandomResizedCrop(), sp.CenterCrop(), sp.Letterbox()]
BANDS = noise((13, 40, 48))
LAST = BANDS.transpose(1, 2, 0)


def read_one(folder, extension, data, field=None, **options):
    fields = {"image": field or sp.Array(extension)}
    source = manifest_of(folder, [{extension: data}])
    (batch,) = sp.ValStream(source, batch_size=1, fields=fields, **options)
    return batch["image"][0].numpy()


def coordinates(height, width):
    """[height, width, 2]: the x and y of each pixel's centre."""
    return np.stack(np.meshgrid(np.arange(width), np.arange(height)), -1).astype("float32") + 0.5


def with_overview():
    with tifffile.TiffWriter(file := io.BytesIO()) as writer:
        options = {"photometric": "minisblack", "planarconfig": "contig", "metadata": None}
        writer.write(LAST, tile=(16, 16), **options)
        writer.write(LAST[::2, ::2], subfiletype=1, **options)
    return file.getvalue()


PLAIN = {"photometric": "minisblack", "metadata": None}
FILES = {
    "npy": ("npy", lambda: npy(LAST), BANDS),
    "zipped, Fortran, big-endian": (
        "npy.gz",
        lambda: gzip.compress(npy(np.asfortranarray(LAST.astype(">u2")))),
        BANDS,
    ),
    "one channel": ("npy", lambda: npy(BANDS[0]), BANDS[:1]),
    "16-bit PNG": ("png", lambda: png(BANDS[0]), BANDS[:1]),
    "16-bit RGB PNG": ("png", lambda: imagecodecs.png_encode(LAST[..., :3].copy()), BANDS[:3]),
    "interleaved": ("tif", lambda: tiff(LAST, planarconfig="contig", **PLAIN), BANDS),
    "planes, LZW": (
        "tif",
        lambda: tiff(BANDS, planarconfig="separate", compression="lzw", **PLAIN),
        BANDS,
    ),
    "pages": ("tif", lambda: tiff(BANDS, **PLAIN), BANDS),
    "ImageJ": ("tif", lambda: tiff(BANDS, imagej=True, metadata={"axes": "CYX"}), BANDS),
    "a page for each row": ("tif", lambda: tiff(LAST), BANDS),
    "tiled, with an overview": ("tiff", with_overview, BANDS),
    "doubles": ("tif", lambda: tiff(BANDS[0] / 7), BANDS[:1] / 7),
    "turned": (
        "tif",
        lambda: tiff(np.rot90(BANDS[0]), extratags=[(274, "H", 1, 6)], **PLAIN),
        BANDS[:1],
    ),
}


@pytest.mark.parametrize("case", FILES)
def test_a_file_gives_its_values_and_the_index_has_its_size(tmp_path, case):
    extension, make, expected = FILES[case]
    # With buckets of its very size, the crop goes by the index, and changes nothing.
    for buckets in None, ["48x40"]:
        found = read_one(tmp_path / str(bool(buckets)), extension, make(), buckets=buckets)
        assert found.dtype == expected.dtype
        np.testing.assert_array_equal(found, expected)


@pytest.mark.parametrize("crop", CROPS, ids=str)
def test_arrays_lie_over_their_image(tmp_path, crop):
    sizes = [(60, 80), (90, 50), (20, 24)]
    samples = [
        {
            "jpg": picture(width, height),
            "xy.npy": npy(coordinates(height, width)),
            "half.npy": npy(coordinates(height // 2, width // 2).transpose(2, 0, 1) * 2),
            "ids.png": png(noise((height, width))),
            "flow.npy": npy(np.full((height // 2, width // 2, 2), [3, -2], "float32")),
        }
        for height, width in sizes
    ]
    fields = {
        "xy": sp.Array("xy.npy", fill=float("nan")),
        "half": sp.Array("half.npy", channels="first"),
        "ids": sp.Array("ids.png", resize="nearest", fill=65535),
        "mask": sp.Mask("ids.png", fill=65535),
        "flow": sp.Array("flow.npy", vectors=True),
        "photo": "jpg",
    }
    options = {"buckets": ["40x32"], "crop": crop, "flip": True, "fields": fields}
    rows = list(rows_of(sp.TrainStream(manifest_of(tmp_path, samples), batch_size=3, **options), 4))
    assert {bool(row["flipped"]) for row in rows} == {True, False}
    for row in rows:
        assert row["ids"].dtype == torch.uint16
        assert torch.equal(row["ids"].int(), row["mask"])
        inside = (row["mask"][0] != 65535).numpy()
        assert (row["xy"].isnan().numpy() != inside).all()
        matrix, shift = row["affine"][:, :2].numpy(), row["affine"][:, 2].numpy()
        expected = (coordinates(32, 40) - shift) @ np.linalg.inv(matrix).T
        for name, pixel in ("xy", 1), ("half", 2):  # only a border is off, by under half a pixel
            error = abs(row[name].permute(1, 2, 0).numpy() - expected)[inside]
            assert np.median(error) < 0.1 and error.max() < pixel * max(1, 1 / abs(matrix[0, 0]))
        np.testing.assert_allclose(
            row["flow"].numpy()[:, inside].T - matrix @ [6, -4], 0, atol=1e-3
        )
        assert not row["flow"][:, ~inside].any()


@pytest.mark.parametrize("dtype", ["uint8", "int16", "uint16", "int64", "float16", "float64"])
@pytest.mark.parametrize("size", [(15, 18), (60, 72)])
def test_bilinear_is_that_of_torch_with_antialiasing(tmp_path, dtype, size):
    array = noise((40, 48, 5), dtype)
    found = read_one(tmp_path, "npy", npy(array), buckets=[f"{size[1]}x{size[0]}"])
    exact = torch.from_numpy(array.astype("float64")).permute(2, 0, 1)[None]
    expected = F.interpolate(exact, size, mode="bilinear", antialias=True)[0]
    assert found.dtype == dtype
    np.testing.assert_allclose(found, expected, atol=0.51, rtol=1e-3 * (dtype == "float16"))


def test_a_nan_reaches_only_the_pixels_that_it_has_a_share_in(tmp_path):
    array = np.ones((8, 8), "float32")
    array[4, 4] = np.nan
    assert np.isnan(read_one(tmp_path, "npy", npy(array), buckets=["24x24"])).sum() == 5 * 5


def test_a_main_array_picks_the_bucket_and_masks_and_boxes_follow(tmp_path):
    samples = [
        {"npy": npy(noise((5, h, w))), "png": png(noise((h, w), "uint8")), "json": b"[[0,0,8,8]]"}
        for h, w in [(32, 64), (64, 32)] * 2
    ]
    fields = {
        "mask": sp.Mask("png"),
        "bands": sp.Array("npy", channels="first"),
        "boxes": sp.Boxes("json", format="xyxy"),
    }
    options = {"batch_size": 2, "buckets": ["32x16", "16x32"], "fields": fields}
    batches = list(sp.ValStream(manifest_of(tmp_path, samples), **options))
    assert sorted(b["bands"].shape for b in batches) == [(2, 5, 16, 32), (2, 5, 32, 16)]
    for batch in batches:
        assert batch["mask"].shape[2:] == batch["bands"].shape[2:]
        assert batch["boxes"][0]["boxes"].tolist() == [[0, 0, 4, 4]]

    loose = ({"__key__": str(number), **sample} for number, sample in enumerate(samples))
    indexed = {row["__key__"]: row["bands"] for row in rows_of(batches)}
    for row in rows_of(sp.bucket_batches(**options)(loose)):
        assert torch.equal(row["bands"], indexed.pop(row["__key__"]))
    assert not indexed


def test_a_crop_of_two_axes_leaves_a_volume_its_depth(tmp_path):
    volume = noise((6, 20, 40), "int16")
    field = sp.Array("npy", channels=None)
    found = read_one(tmp_path, "npy", npy(volume), field, buckets=["20x20"])
    np.testing.assert_array_equal(found, volume[None, :, :, 10:30])


def test_a_decoder_reads_any_format_and_its_value_is_flipped(tmp_path):
    field = sp.Array("raw", decode=lambda data: np.frombuffer(data, "uint16").reshape(LAST.shape))
    source = manifest_of(tmp_path, [{"raw": LAST.tobytes()}] * 4)
    stream = sp.TrainStream(source, batch_size=4, flip=True, fields={"bands": field})
    rows = list(rows_of(stream, 3))
    assert {bool(row["flipped"]) for row in rows} == {True, False}
    for row in rows:
        assert row["original_size"].tolist() == [40, 48]
        np.testing.assert_array_equal(row["bands"], BANDS[..., ::-1] if row["flipped"] else BANDS)
    with pytest.raises(sp.ShardpipeError, match=r"has none for 'raw'.*Patch"):
        sp.TrainStream(source, batch_size=4, buckets=32, fields={"bands": field})


def test_rows_of_other_types_than_the_first_are_not_forced_into_its_type(tmp_path):
    arrays = [noise((8, 8), dtype, seed=1) for dtype in ["int32"] * 8 + ["float32", "int16"] * 4]
    source = manifest_of(tmp_path, [{"npy": npy(array)} for array in arrays])
    stream = sp.ValStream(source, batch_size=1, buckets=["8x8"], fields={"a": sp.Array("npy")})
    for batch, array in zip(stream, arrays, strict=True):
        assert batch["a"].numpy().dtype == array.dtype
        np.testing.assert_array_equal(batch["a"][0, 0], array)


@pytest.mark.parametrize(
    ("data", "settings", "options", "message"),
    [
        (BANDS, {}, {}, 'means 48 channels. Pass Array\\(..., channels="first"'),
        (LAST, {"resize": "nearest"}, {"crop": sp.Letterbox()}, 'Array\\("npy", fill=255'),
        (LAST, {"fill": -1}, {}, "uint16, which cannot hold fill=-1"),
        (LAST[..., :2], {"vectors": True}, {}, "signed numbers"),
        (LAST[None], {"channels": None}, {}, "2 or 3 axes besides its channels"),
        (np.array([["a"]]), {}, {}, "not numbers"),
    ],
)
def test_what_would_come_wrong_is_refused(tmp_path, data, settings, options, message):
    with pytest.raises(sp.ShardpipeError, match=message):
        field = sp.Array("npy", **settings)
        read_one(tmp_path, "npy", npy(data), field, buckets=["32x32"], **options)


def test_a_saved_array_with_its_channels_first_must_say_so(tmp_path):
    with pytest.raises(sp.ShardpipeError, match='channels="first"'):
        read_one(tmp_path / "a", "tif", tiff(BANDS))
    found = read_one(tmp_path / "b", "tif", tiff(BANDS), sp.Array("tif", channels="first"))
    np.testing.assert_array_equal(found, BANDS)


def test_a_damaged_or_unrelated_array_is_an_error_in_its_sample(tmp_path):
    good = tiff(LAST, planarconfig="contig", compression="zlib", **PLAIN)
    members = [good, good[:-200] + bytes(200), tiff(BANDS[0].T.copy()), good]
    source = manifest_of(tmp_path, [{"jpg": picture(48, 40), "b.tif": data} for data in members])
    options = {"batch_size": 1, "buckets": ["24x20"]}
    options["fields"] = {"image": "jpg", "bands": sp.Array("b.tif")}
    with pytest.raises(sp.ShardpipeError, match=r'"1".*unreadable TIFF'):
        list(islice(sp.ValStream(source, **options), 2))
    skipping = sp.ValStream(source, on_error="skip", **options)
    assert [row["__key__"] for row in rows_of(skipping)] == ["0", "3"]
