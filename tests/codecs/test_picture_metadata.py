"""Metadata that the pixels do not depend on changes nothing, however large or damaged."""

import io
import struct
import zlib

import numpy as np
import pytest
from PIL import Image
from support import picture
from support.pictures import chunk, png, rgb, segment, tiff
from support.reading import encoded

from shardpipe.codecs.picture.header import open_picture

pytestmark = pytest.mark.filterwarnings("error")

SCENE = Image.open(io.BytesIO(picture(48, 32, seed=3, format="PNG")))
LARGE = zlib.compress(bytes(3 << 20))
CHUNKS = {
    "large profile": chunk(b"iCCP" + b"name\0\0" + LARGE),
    "large text": chunk(b"zTXt" + b"workflow\0\0" + LARGE),
    "large XMP": chunk(b"iTXt" + b"XML:com.adobe.xmp\0\1\0\0\0" + LARGE),
    "broken profile": chunk(b"iCCP" + b"name\0\7?"),
    "short": chunk(b"pHYs") + chunk(b"gAMA\1") + chunk(b"cHRM\1") + chunk(b"sRGB"),
    "bad checksums": b"".join(chunk(name + b"?" * 9, 1) for name in (b"tEXt", b"eXIf", b"PLTE")),
    "bad name": chunk(b"\0\1\2\3?"),
    "text named like Pillow's own notes": b"".join(
        chunk(b"tEXt" + key + b"\0yes") for key in (b"transparency", b"interlace", b"bbox")
    ),
    "broken animation": chunk(b"acTL" + bytes(8)) + chunk(b"fcTL\1"),
}
SEGMENTS = {
    "JFIF": segment(0xE0, b"JFIF"),
    "EXIF": segment(0xE1, b"Exif\0\0MM\0*\0\0\0\x08\0\x09\x01\x1a"),
    "XMP": segment(0xE1, b"http://ns.adobe.com/xap/1.0/\0\xff<"),
    "ICC": segment(0xE2, b"ICC_PROFILE\0"),
    "MPF": segment(0xE2, b"MPF\0II*\0\x08\0\0\0\x09\0"),
    "Photoshop": segment(0xED, b"Photoshop 3.0\x008BIM\x04\x04"),
    "Adobe": segment(0xEE, b"Adobe"),
}
NOWHERE = 0x7FFFFFF0
TAGS = {
    "a description past the end": {270: (2, 50, NOWHERE)},
    "a resolution in words": {282: (2, 2, 0x41), 296: 3},
    "an EXIF directory past the end": {34665: (4, 1, NOWHERE), 34853: (2, 2, 0x41)},
    "a profile past the end": {34675: (7, 500, NOWHERE)},
    "XMP as numbers": {700: [1, 2, 3]},
    "too many extremes": {280: [1, 2, 3], 341: (2, 2, 0x41)},
    "an orientation past the end": {274: (3, 9, NOWHERE)},
}


def same(data, sound):
    return np.array_equal(rgb(data), np.asarray(Image.open(io.BytesIO(sound)).convert("RGB")))


@pytest.mark.parametrize("at", [33, -12], ids=["before the pixels", "after them"])
@pytest.mark.parametrize("name", CHUNKS)
def test_png_chunks(name, at):
    data = encoded(SCENE, "PNG")
    assert same(data[:at] + CHUNKS[name] + data[at:], data)


def test_a_png_that_is_cut_in_the_text_after_its_pixels():
    data = encoded(SCENE, "PNG")
    assert same(data[:-12] + chunk(b"tEXt" + b"a\0" + b"b" * 99)[:50], data)


def test_a_damaged_chunk_that_pixels_depend_on_is_still_refused():
    data = png(1, 1, 8, 3, b"\0\0", b"PLTEabc", b"tRNS\x80")
    for name, old, new in ("PLTE", b"abc", b"abd"), ("tRNS", b"S\x80", b"S\x81"):
        with pytest.raises(ValueError, match=f"bad checksum in its {name} chunk"):
            rgb(data.replace(old, new))


@pytest.mark.parametrize("mode", ["RGB", "CMYK"])  # the fast decoder, and Pillow
@pytest.mark.parametrize("name", SEGMENTS)
def test_jpeg_segments(name, mode):
    data = encoded(SCENE.convert(mode), "JPEG")
    assert np.array_equal(rgb(data[:2] + SEGMENTS[name] + data[2:]), rgb(data))


@pytest.mark.parametrize("deflated", [False, True])
@pytest.mark.parametrize("name", TAGS)
def test_tiff_tags(name, deflated):
    strip, tags = (zlib.compress(b"\1\2"), {259: 8}) if deflated else (b"\1\2", {})
    assert rgb(tiff(2, 8, strip, tags=tags | TAGS[name]))[0, :, 0].tolist() == [1, 2]


def test_webp_chunks():
    data = encoded(SCENE, "WEBP", lossless=True, exif=b"junk" * 9, xmp=b"<x>" * 9)
    overlong = data.replace(b"XMP " + struct.pack("<I", 27), b"XMP " + struct.pack("<I", 999))
    assert overlong != data
    assert all(same(damaged, data) for damaged in (data[:-10], data[:-50], overlong))


def test_avif_is_still_turned_when_its_exif_is_damaged():
    tags = Image.Exif()
    tags.update({0x0112: 6, 0x010F: "maker"})
    data = encoded(SCENE, "AVIF", exif=tags, speed=10)
    assert rgb(data).shape == (48, 32, 3)
    assert data.count(b"MM\0*") == 1
    assert np.array_equal(rgb(data.replace(b"MM\0*", b"????")), rgb(data))


@pytest.mark.parametrize(
    "extension", [b"!\xfe\0", b"!\xff\0", b"!\xff\x0bNETSCAPE2.0\0", b"!\xf9\1\0\0", b"!\x01\0"]
)
def test_gif_extensions(extension):
    data = encoded(SCENE.quantize(4), "GIF")
    frame = data.index(b",\0\0\0\0")
    assert same(data[:frame] + extension + data[frame:], data)


@pytest.mark.parametrize("format", ["PNG", "JPEG", "TIFF", "WEBP", "AVIF"])
def test_a_large_colour_profile_stays_within_reach(format):
    profile = bytes(range(256)) * 5000
    data = encoded(SCENE, format, icc_profile=profile)
    assert open_picture(data).info["icc_profile"] == profile
