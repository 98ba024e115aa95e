"""A picture is scaled by the depth that it declares, or refused. A mask keeps its numbers."""

import zlib

import numpy as np
import pytest
from PIL import Image
from support.pictures import png, png16, rgb, tiff
from support.reading import encoded

from shardpipe.codecs.base import Context
from shardpipe.codecs.mask import MaskOf
from shardpipe.codecs.table import codec_for
from shardpipe.geometry import Geometry
from shardpipe.packing.resize import _mask

DEFLATE, WHITE_IS_ZERO, PLANES = {259: 8}, {262: 0}, {284: 2}


def as_mask(data):
    return MaskOf(codec_for("png")).decode(data, Context())


def row(values, dtype, tags=None):
    values, tags = np.array(values, dtype), tags or {}
    strip = zlib.compress(values.tobytes()) if 259 in tags else values.tobytes()
    tags = tags | {339: "uif".index(values.dtype.kind) + 1}
    order = ">" if dtype.startswith(">") else "<"
    return tiff(len(values), 8 * values.itemsize, strip, order=order, tags=tags)


def grey_tiff(values, dtype, tags=None):
    return row(values, dtype, tags), values


def pgm(maxval, values):
    body = np.array(values, ">u2" if maxval > 255 else "u1").tobytes()
    return b"P5 3 1 %d\n" % maxval + body, values


TWELVE = bytes.fromhex("000333fff0")
# Each shows black, a fifth of white, and white. name: (file, what it stores)
RAMPS = {
    "12-bit TIFF": (tiff(3, 12, TWELVE), [0, 819, 4095]),
    "12-bit deflated": (tiff(3, 12, zlib.compress(TWELVE), tags=DEFLATE), [0, 819, 4095]),
    "4-bit TIFF": (tiff(3, 4, b"\x03\xf0"), [0, 3, 15]),
    "4-bit, white is zero": (tiff(3, 4, b"\xfc\x00", tags=WHITE_IS_ZERO), [15, 12, 0]),
    "signed 16": grey_tiff([0, 6553, 32767], "<i2"),
    "signed 16, big-endian, deflated": grey_tiff([0, 6553, 32767], ">i2", DEFLATE),
    "signed 32, big-endian, deflated": grey_tiff([0, 2**31 // 5, 2**31 - 1], ">i4", DEFLATE),
    "unsigned 32": grey_tiff([0, 2**32 // 5, 2**32 - 1], "<u4"),
    "float, big-endian, deflated": grey_tiff([0, 0.19921875, 1], ">f4", DEFLATE),
    "8-bit, white is zero": grey_tiff([255, 204, 0], "u1", WHITE_IS_ZERO),
    "16-bit, white is zero": grey_tiff([65535, 52428, 0], "<u2", WHITE_IS_ZERO),
    "float, white is zero": grey_tiff([1, 0.80078125, 0], "<f4", WHITE_IS_ZERO),
    "16-bit in one plane": grey_tiff([0, 13107, 65535], "<u2", PLANES),
    "MaxSampleValue": grey_tiff([0, 13107, 65535], "<u2", {281: 4095}),
    "4-bit PNG": (png(3, 1, 4, 0, b"\0\x03\xf0"), [0, 3, 15]),
    "sBIT": (png16(np.array([[0, 13107, 65535]]), 0, b"sBIT\x0c"), [0, 13107, 65535]),
    "PGM to 20": pgm(20, [0, 4, 20]),
    "PGM to 1000": pgm(1000, [0, 200, 1000]),
    "plain PGM": (b"P2 3 1 4095\n0 819 4095\n", [0, 819, 4095]),
}


@pytest.mark.parametrize("name", RAMPS)
def test_a_picture_is_scaled_by_its_declared_depth(name):
    assert rgb(RAMPS[name][0]).tolist() == [[[0] * 3, [51] * 3, [255] * 3]]


@pytest.mark.parametrize("name", RAMPS)
def test_a_mask_keeps_its_stored_values_also_when_packed(name):
    data, stored = RAMPS[name]
    assert as_mask(data).tolist() == [[stored]]
    whole = Geometry.whole((1, 3), (1, 3))
    if name == "unsigned 32":
        with pytest.raises(ValueError, match=r"only as \.npy"):
            _mask("tif", data, whole)
    else:
        assert as_mask(_mask("tif", data, whole)).tolist() == [[stored]]


def test_signed_8_bits_end_at_127():
    assert rgb(row([0, 127], "i1"))[0, :, 0].tolist() == [0, 255]


@pytest.mark.parametrize("order", "<>")
def test_16_bit_colour_in_planes(order):
    planes = np.array([[0xFF00, 0], [0x3311, 0x0122], [0, 0x80FF]], order + "u2")
    data = tiff(2, [16] * 3, *map(bytes, planes), order=order, tags={262: 2, 277: 3} | PLANES)
    assert rgb(data).tolist() == [[[255, 51, 0], [0, 1, 128]]]


@pytest.mark.parametrize(
    ("values", "dtype", "cause"),
    [
        ([-1, 100], "i1", "outside 0 to 127"),
        ([-1000, 3000], "<i2", "outside 0 to 32767"),
        ([0, 255], "<f4", "outside 0 to 1"),
        ([0, 255], "<i4", "would all be black"),
        ([0, 65535], "<u4", "would all be black"),
    ],
)
def test_values_that_do_not_fit_the_depth_are_refused_but_make_a_mask(values, dtype, cause):
    with pytest.raises(ValueError, match=cause):
        rgb(row(values, dtype))
    assert as_mask(row(values, dtype)).tolist() == [[values]]


@pytest.mark.parametrize("format", ["PNG", "TIFF", "BMP", "PPM"])
def test_a_mask_of_one_bit(format):
    data = encoded(Image.fromarray(np.array([[True, False]])), format)
    assert as_mask(data).tolist() == [[[1, 0]]]


def test_a_mask_that_would_lose_its_low_bits_is_refused():
    for data in png16(np.full((1, 1, 3), 300), 2), b"P6 1 1 1023\n" + b"\x01\x2c" * 3:
        with pytest.raises(ValueError, match=r"store it as \.npy"):
            as_mask(data)
