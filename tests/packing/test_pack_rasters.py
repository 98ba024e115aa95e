"""`pack` takes multi-band TIFFs and folders of npy, and names the fields that read them."""

import re
from itertools import islice

import numpy as np
import pytest
from support.commands import printed, refusal, write_folder
from support.rasters import block_of, noise, npy, png, rows_of, tiff

import shardpipe as sp

BANDS = noise((13, 40, 48))
TIFF = tiff(BANDS, photometric="minisblack", planarconfig="separate")


def pack(tmp_path, files, *flags):
    """The manifest, and the fields that the command suggests."""
    output = tmp_path / "packed"
    said = printed("pack", write_folder(tmp_path / "in", files), "-o", output, *flags)
    return str(output / "manifest.json"), eval(re.search(r"fields=({.*})", said)[1])


def test_tiffs_of_many_bands_with_classes_masks_and_pairs(tmp_path):
    mask, radar = noise((40, 48), "uint8"), noise((40, 48, 2), "float32")
    files = {}
    for name in "forest/a", "river/b":
        files |= {f"{name}.tif": TIFF, f"{name}_mask.png": png(mask)}
        files[f"{name}_radar.tif"] = tiff(radar, photometric="minisblack", planarconfig="contig")
    source, fields = pack(tmp_path, files, "--mask", "mask", "--pair", "radar")
    assert fields["image"] == sp.Array("tif") and fields["radar"] == sp.Array("radar.tif")
    rows = list(rows_of(sp.ValStream(source, batch_size=2, crop=sp.Patch(16), fields=fields)))
    assert sorted(int(row["label"]) for row in rows) == [0, 1]
    for row in rows:
        np.testing.assert_array_equal(row["image"], block_of(BANDS, row))
        np.testing.assert_array_equal(row["mask"], block_of(mask[None], row))
        np.testing.assert_array_equal(row["radar"], block_of(radar.transpose(2, 0, 1), row))
    assert "no fault" in printed("verify", source, "--decode")


def test_a_folder_of_arrays(tmp_path):
    image, labels = noise((2, 8, 40, 48)), noise((8, 40, 48), "uint8")
    files = {"images/a.npy": npy(image), "labels/a.npy": npy(labels)}
    files["points/a.npy"] = npy(np.array([[4, 20, 30]]))
    source, fields = pack(tmp_path, files, "--mask", "labels", "--pair", "points")
    crop = sp.Patch((4, 8, 8), around="points.npy", share=1)
    (row,) = rows_of(sp.ValStream(source, batch_size=1, crop=crop, fields=fields))
    assert row["crop_start"].tolist() == [2, 16, 26]
    np.testing.assert_array_equal(row["image"], block_of(image, row))
    np.testing.assert_array_equal(row["labels"], block_of(labels[None], row))


def test_arrays_are_the_samples_where_all_images_are_masks(tmp_path):
    files = {"a.npy": npy(BANDS), "a_mask.png": png(BANDS[0])}
    _, fields = pack(tmp_path, files, "--mask", "mask")
    assert fields == {"image": sp.Array("npy", channels="first"), "mask": sp.Mask("mask.png")}


def test_such_a_tiff_among_photos_is_still_a_bad_sample(tmp_path):
    folder = write_folder(tmp_path / "in", {"a.jpg": None, "b.jpg": None, "c.tif": TIFF})
    assert "--skip-bad" in refusal("pack", folder, "-o", tmp_path / "packed")


@pytest.mark.parametrize("axis", [0, 2])
def test_paired_flow_is_never_moved_without_its_values(tmp_path, axis):
    flow = np.ones((2, 40, 48), np.float32)
    files = {"a.png": png(noise((40, 48), "uint8")), "a_flow.npy": npy(np.moveaxis(flow, 0, axis))}
    source, fields = pack(tmp_path, files, "--pair", "flow")
    stream = sp.TrainStream(source, batch_size=1, buckets=["24x20"], flip=True, fields=fields)
    seen = {(bool(b["flipped"]), *b["flow"][0, :, 5, 5].tolist()) for b in islice(stream, 8)}
    assert seen == {(False, 0.5, 0.5), (True, -0.5, 0.5)}
    with pytest.raises(sp.ShardpipeError, match="follow its crop"):
        next(iter(sp.TrainStream(source, batch_size=1, buckets=["24x20"], flip=True)))
    for given in [source], [tmp_path / "in", "--pair", "flow"]:
        assert "flow, whose" in refusal("pack", *given, "-o", tmp_path / "out", "--resize", "24x20")


@pytest.mark.parametrize(("shape", "channels"), [((1, 8, 16, 16), "first"), ((8, 16, 16), None)])
def test_the_labels_of_a_volume_show_where_its_channels_are(tmp_path, shape, channels):
    files = {"images/a.npy": npy(noise(shape)), "labels/a.npy": npy(noise((8, 16, 16), "uint8"))}
    assert pack(tmp_path, files, "--mask", "labels")[1]["image"] == sp.Array(
        "npy", channels=channels
    )


@pytest.mark.parametrize("form", ["png", "tif"])
def test_flow_in_an_image_format_keeps_its_values(tmp_path, form):
    if form == "png":
        flow = pytest.importorskip("imagecodecs").png_encode(noise((40, 48, 3)))
    else:
        flow = tiff(noise((40, 48, 2), "float32"), photometric="minisblack", planarconfig="contig")
    files = {"a.png": png(noise((40, 48), "uint8")), f"a_flow.{form}": flow}
    source, fields = pack(tmp_path, files, "--pair", "flow")
    assert fields["flow"] == sp.Array(f"flow.{form}", vectors=form == "tif")
    for given in [source], [tmp_path / "in", "--pair", "flow"]:
        said = refusal("pack", *given, "-o", tmp_path / "out", "--resize", "24x20")
        assert "without --resize" in said
