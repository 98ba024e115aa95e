"""`Decode(color_profile=True)` converts an embedded profile to sRGB."""

import io

import numpy as np
import pytest
from PIL import Image, ImageCms
from support.batches import from_stream

import shardpipe as sp

SRGB = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
# The same with the red and blue primaries swapped, which is easy to see.
SWAPPED = SRGB.replace(b"rXYZ", b"?XYZ").replace(b"bXYZ", b"rXYZ").replace(b"?XYZ", b"bXYZ")
COLOUR = 200, 100, 30


def saved(format, profile, mode="RGB", colour=COLOUR):
    Image.new(mode, (80, 80), colour).save(file := io.BytesIO(), format, icc_profile=profile)
    return file.getvalue()


def colour_of(folder, data, field="png", color_profile=True, **arguments):
    decode = sp.Decode(color_profile=color_profile, background=(0, 0, 0))
    batch = from_stream(folder, [{"png": data}], fields={"x": field}, decode=decode, **arguments)
    return batch["x"][0, :, 4, 4].numpy().astype(int)


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "TIFF"])
@pytest.mark.parametrize(
    "arguments",
    [{}, {"buckets": ["80x80"]}, {"buckets": ["32x32"]}, {"field": sp.Picture("png", size=8)}],
    ids=repr,
)
def test_a_profile_is_used_only_when_asked_for(tmp_path, format, arguments):
    data = saved(format, SWAPPED)
    assert abs(colour_of(tmp_path, data, **arguments) - COLOUR[::-1]).max() <= 3
    assert abs(colour_of(tmp_path, data, color_profile=False, **arguments) - COLOUR).max() <= 3


@pytest.mark.parametrize("profile", [None, SRGB, SWAPPED[:200], b"junk"], ids=range(4))
def test_no_profile_srgb_and_a_damaged_one_change_nothing(tmp_path, profile):
    assert tuple(colour_of(tmp_path, saved("PNG", profile))) == COLOUR


def test_transparency_is_kept_and_masks_are_not_converted(tmp_path):
    data = saved("PNG", SWAPPED, "RGBA", (*COLOUR, 128))
    assert abs(colour_of(tmp_path, data) - np.array(COLOUR[::-1]) / 2).max() <= 2
    assert tuple(colour_of(tmp_path, data, sp.Mask("png"))) == (*COLOUR, 128)
