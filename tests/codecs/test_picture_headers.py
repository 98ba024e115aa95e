"""A refused header names its cause, and the pixel limit is ours alone."""

import gzip
import struct

import numpy as np
import pytest
from PIL import Image
from support.pictures import png, rgb, tiff
from support.reading import encoded, npy

from shardpipe.codecs.picture.header import picture_header

pytestmark = pytest.mark.filterwarnings("error")

FORMATS = ["JPEG", "PNG", "WEBP", "GIF", "TIFF", "BMP", "AVIF", "PPM"]
SMALL = Image.new("RGB", (24, 16), (200, 10, 10))
JPEG, PNG = encoded(SMALL, "JPEG"), encoded(SMALL, "PNG")
FRAME = b"\xff\xc0\0\x11"
CAUSES = {
    "HEIC picture, which must be converted": b"\0\0\0\x18ftypmif1\0\0\0\0mif1heic",
    "JPEG XL": b"\0\0\0\x0cJXL \r\n\x87\n",
    "JPEG 2000": encoded(SMALL, "JPEG2000"),
    "PDF": encoded(SMALL, "PDF"),
    "PSD": b"8BPS\0\1" + bytes(20),
    "OpenEXR": b"\x76\x2f\x31\x01\2\0\0\0",
    "ICO": encoded(SMALL, "ICO"),
    "DICOM": bytes(128) + b"DICM\2\0",
    "a video": b"\0\0\0\x18ftypisom\0\0\2\0isomiso2",
    "zip file": b"PK\3\4\x14\0",
    "compressed": gzip.compress(JPEG),
    "NumPy array": npy(np.zeros(3)),
    "Git LFS pointer": b"version https://git-lfs.github.com/spec/v1\n",
    "is JSON": b'{"error": 404}',
    "plain text": b"BMW for sale, with few miles",
    "starts with zeros": bytes(4000) + JPEG,
    "no known format.*starts with": b"\x07\x91\x13\xee",
    "JPEG has 12-bit samples": JPEG.replace(FRAME + b"\x08", FRAME + b"\x0c"),
    "JPEG has a width or height of 0": JPEG.replace(FRAME + b"\x08\0\x10", FRAME + b"\x08\0\0"),
    "is JPEG-LS": JPEG.replace(FRAME, b"\xff\xf7\0\x11"),
    "bad checksum in its IHDR": PNG[:29] + bytes(4) + PNG[33:],
    "PNG has 3 bits": png(1, 1, 3, 0, b"\0\0"),
    "PNG has no pixel data": PNG[:33] + PNG[-12:],
    "text mode": PNG.replace(b"\r\n", b"\n"),
    "TIFF has 1 channel.s. of 14-bit unsigned": tiff(1, 14, b"\0\0"),
    "64-bit floating-point": tiff(1, 64, bytes(8), tags={339: 3}),
    "TIFF has compression 34712": tiff(1, 8, b"\0", tags={259: 34712}),
    "GIF has no frame": b"GIF89a\1\0\1\0\0\0\0;",
    "PPM .*maxval": b"P5 1 1 70000\n",
}


@pytest.mark.parametrize("cause", CAUSES)
def test_a_refusal_names_its_cause(cause):
    with pytest.raises(ValueError, match=f"^unreadable picture header: .*{cause}"):
        picture_header(CAUSES[cause])


@pytest.mark.parametrize("format", FORMATS)
def test_a_header_that_is_cut_anywhere_is_said_to_be(format):
    data = encoded(SMALL, format)
    with pytest.raises(ValueError, match="cut short"):
        picture_header(data[: 5 if format == "PPM" else 12])
    for stop in range(12, min(len(data), 400)):
        try:
            picture_header(data[:stop])
        except ValueError as error:
            assert f"the {format} is cut short".lower() in str(error).lower(), stop


def claiming(format, width, height):
    """A small picture whose header states this size."""
    if format == "PNG":
        return png(width, height, 8, 2, b"")
    if format == "TIFF":
        return tiff(width, 8, b"\0", tags={257: height, 259: 8})
    if format == "PPM":
        return b"P6 %d %d 255\n" % (width, height)
    data = bytearray(encoded(SMALL.convert("CMYK") if format == "JPEG" else SMALL, format))
    if format == "JPEG":
        struct.pack_into(">HH", data, data.index(b"\xff\xc0") + 5, height, width)
    else:
        at = data.find(b"ispe") + 8
        layout = {"WEBP": ("<HH", 26), "GIF": ("<HH", 6), "BMP": ("<II", 18), "AVIF": (">II", at)}
        struct.pack_into(layout[format][0], data, layout[format][1], width, height)
    return bytes(data)


@pytest.mark.parametrize("format", FORMATS)
def test_the_limit_admits_a_200_megapixel_photo_and_not_much_more(format):
    assert picture_header(claiming(format, 16320, 12240)).upright == (12240, 16320)
    with pytest.raises(ValueError, match="limit of 250,000,000 pixels: it is 16,000 x 15,626"):
        picture_header(claiming(format, 16000, 15626))


@pytest.mark.parametrize("format", FORMATS)
def test_pillows_own_limit_is_neither_met_in_decoding_nor_changed(format, monkeypatch):
    options = {"GIF": {"disposal": 2}, "TIFF": {"compression": "tiff_lzw"}}.get(format, {})
    data = encoded(SMALL.convert("CMYK") if format == "JPEG" else SMALL, format, **options)
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 10)
    assert np.allclose(rgb(data), np.asarray(SMALL), atol=4)
    assert Image.MAX_IMAGE_PIXELS == 10
