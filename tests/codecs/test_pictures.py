"""Any picture comes out as upright 8-bit RGB, at the size that the index recorded."""

import io
import random
import warnings

import numpy as np
import pytest
from PIL import Image, ImageOps
from support import SHARED, needs_shared, picture, write_tar
from support.pictures import png, png16
from support.reading import encoded, index, refusal, samples

import shardpipe as sp
from shardpipe.codecs.base import Context
from shardpipe.codecs.picture.header import picture_header
from shardpipe.codecs.picture.pixels import Decoding

SCENE = Image.open(io.BytesIO(picture(96, 64, seed=3, format="PNG")))
GREY = SCENE.convert("L")
DEEP = np.asarray(GREY).astype(np.uint16) * 257
FRAMES = {"save_all": True, "append_images": [ImageOps.invert(SCENE)]}
RAW = {"JPEG": {"quality": 95}, "WEBP": {"lossless": True}, "AVIF": {"quality": 95, "speed": 10}}

# name: (format, what is saved, options, how it looks)
PICTURES = {
    "baseline": ("JPEG", SCENE, {}, SCENE),
    "progressive": ("JPEG", SCENE, {"progressive": True}, SCENE),
    "grey JPEG": ("JPEG", GREY, {}, GREY),
    "CMYK JPEG": ("JPEG", SCENE.convert("CMYK"), {}, SCENE),
    "RGB JPEG": ("JPEG", SCENE, {"keep_rgb": True}, SCENE),
    "stereo JPEG": ("MPO", SCENE, FRAMES, SCENE),
    "palette PNG": ("PNG", SCENE.quantize(), {}, SCENE.quantize()),
    "1-bit PNG": ("PNG", GREY.point(lambda v: 255 * (v > 128), "1"), {}, None),
    "16-bit PNG": ("PNG", Image.fromarray(DEEP), {}, GREY),
    "animated PNG": ("PNG", SCENE, FRAMES, SCENE),
    "lossy WebP": ("WEBP", SCENE, {"lossless": False, "quality": 95}, SCENE),
    "animated WebP": ("WEBP", SCENE, FRAMES, SCENE),
    "animated GIF": ("GIF", SCENE.quantize(), FRAMES, SCENE.quantize()),
    "LZW TIFF": ("TIFF", SCENE, {"compression": "tiff_lzw"}, SCENE),
    "CMYK TIFF": ("TIFF", SCENE.convert("CMYK"), {}, SCENE),
    "big-endian 16-bit TIFF": ("TIFF", Image.fromarray(DEEP.astype(">u2")), {}, GREY),
    "float TIFF": ("TIFF", Image.fromarray(DEEP / np.float32(65535)), {}, GREY),
    "BMP": ("BMP", SCENE, {}, SCENE),
    "AVIF": ("AVIF", SCENE, {}, SCENE),
    "16-bit PGM": ("PPM", Image.fromarray(DEEP), {}, GREY),
}


def save(image, format, **options):
    return encoded(image, format, **RAW.get(format, {}) | options)


def decoded(folder, *pictures, **options):
    """Each as [height, width, 3], whatever it is, from a member that claims to be a JPEG."""
    shard = write_tar(folder / "a.tar", {f"{i}.jpg": data for i, data in enumerate(pictures)})
    found = samples(shard, **options)
    assert all(list(s["image"].shape[1:]) == s["target_size"].tolist() for s in found)
    return [s["image"].permute(1, 2, 0).numpy() for s in found]


def distance(pixels, image):
    expected = np.asarray(image.convert("RGB"), float)
    assert pixels.shape == expected.shape
    return np.abs(pixels - expected).mean()


def exif(orientation):
    tags = Image.Exif()
    tags[0x0112] = orientation
    return tags


@pytest.mark.parametrize("name", PICTURES)
def test_every_format_looks_as_it_should_whole_and_fitted(tmp_path, name):
    format, image, options, looks = PICTURES[name]
    data, looks = save(image, format, **options), (looks or image).convert("RGB")
    assert distance(*decoded(tmp_path, data), looks) < 3
    assert distance(*decoded(tmp_path, data, buckets=["48x32"]), looks.resize((48, 32))) < 3


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "TIFF", "AVIF"])
def test_all_eight_orientations_come_out_upright(tmp_path, format):
    undo = {2: 0, 3: 3, 4: 1, 5: 5, 6: 2, 7: 6, 8: 4}  # orientation: Pillow's Transpose
    stored = {1: SCENE} | {o: SCENE.transpose(Image.Transpose(t)) for o, t in undo.items()}
    files = [save(image, format, exif=exif(o)) for o, image in stored.items()]
    assert max(distance(pixels, SCENE) for pixels in decoded(tmp_path, *files)) < 3
    middle = SCENE.resize((48, 32)).crop((8, 0, 40, 32))
    assert max(distance(p, middle) for p in decoded(tmp_path, *files, buckets=["32x32"])) < 3


@needs_shared
def test_a_real_photo_in_all_eight_orientations(tmp_path):
    files = [path.read_bytes() for path in sorted((SHARED / "exif").glob("*.jpg"))]
    first, *others = decoded(tmp_path, *files, buckets=["192x128"])
    assert len(others) == 7
    assert max(distance(pixels, Image.fromarray(first)) for pixels in others) < 3


@pytest.mark.parametrize("tags", [b"Exif\0\0", b"Exif\0\0MM\0*\xff\xff\xff\xff", exif(0), exif(9)])
def test_damaged_exif_leaves_a_picture_as_stored(tmp_path, tags):
    assert distance(*decoded(tmp_path, save(SCENE, "JPEG", exif=tags)), SCENE) < 3


def test_an_orientation_in_xmp_alone_turns_nothing(tmp_path):
    xmp = b'<rdf:Description tiff:Orientation="6"/>'
    files = save(SCENE, "TIFF", tiffinfo={700: xmp}), save(SCENE, "JPEG", xmp=xmp)
    assert max(distance(pixels, SCENE) for pixels in decoded(tmp_path, *files)) < 3


def test_jpegs_of_a_few_pixels_are_decoded_at_full_scale(tmp_path):
    noise = np.random.default_rng(0).integers(0, 256, (9, 9), np.uint8)
    files = [save(Image.fromarray(noise[:side, :side]), "JPEG") for side in range(1, 10)]
    for pixels, data in zip(decoded(tmp_path, *files), files, strict=True):
        assert distance(pixels, Image.open(io.BytesIO(data))) < 1


def test_blemishes_that_viewers_read_past(tmp_path):
    data = save(SCENE, "JPEG")
    tables = data.index(b"\xff\xdb")
    files = data + b"trailer", data[:tables] + b"\xff\xff" + data[tables:]
    files += (data[:tables] + b"\0junk" + data[tables:], data[:-2] + b"junk" * 4 + data[-2:])
    assert max(distance(pixels, SCENE) for pixels in decoded(tmp_path, *files)) < 3


def test_16_bit_colour_is_scaled(tmp_path):
    data = png16(np.asarray(SCENE).astype(np.uint16) * 257, 2)
    assert distance(*decoded(tmp_path, data), SCENE) == 0


@pytest.mark.parametrize("background", [None, (0, 128, 40)])
def test_transparency_is_laid_on_the_background(tmp_path, background):
    rgba = Image.fromarray(np.array([[[9, 9, 9, 0], [100, 100, 100, 255]]], np.uint8))
    palette = Image.fromarray(np.array([[0, 1]], np.uint8))
    palette.putpalette([9, 9, 9, 100, 100, 100])
    files = [
        *(save(rgba, format) for format in ("PNG", "WEBP", "TIFF")),
        save(rgba.convert("LA"), "PNG"),
        save(rgba.convert("RGB"), "PNG", transparency=(9, 9, 9)),
        *(save(palette, format, transparency=0) for format in ("PNG", "GIF")),
        png16(np.array([[9, 25700]]), 0, b"tRNS\0\x09"),
        png16(np.array([[[0x1234] * 3, [25700] * 3]]), 2, b"tRNS" + b"\x12\x34" * 3),
        png16(np.array([[[9, 0], [25700, 65535]]]), 4),
    ]
    options = {"decode": sp.Decode(background=background)} if background else {}
    expected = [[list(background or (255, 255, 255)), [100, 100, 100]]]
    assert [p.tolist() for p in decoded(tmp_path, *files, **options)] == [expected] * len(files)


def test_a_transparent_grey_of_under_8_bits(tmp_path):
    rows = {1: b"\0\x80", 2: b"\0\x40", 4: b"\0\x10"}  # the values 1 and 0
    files = [png(2, 1, bits, 0, row, b"tRNS\0\1") for bits, row in rows.items()]
    for pixels in decoded(tmp_path, *files, decode=sp.Decode(background=(1, 2, 3))):
        assert pixels.tolist() == [[[1, 2, 3], [0, 0, 0]]]


def test_half_transparency_blends(tmp_path):
    (pixels,) = decoded(tmp_path, save(Image.new("RGBA", (1, 1), (255, 0, 100, 128)), "PNG"))
    assert pixels.tolist() == [[[255, 127, 177]]]


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "it is empty"),
        (b"\n<!DOCTYPE html><title>404</title>", "it is an HTML"),
        (b"\0\0\0\x18ftypheic\0\0\0\0mif1heic", "it is a HEIC"),
        (b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 8 8\n", "it is plain text"),
        (picture(8, 8)[:40], "the JPEG is cut short"),
    ],
    ids=["empty", "page", "HEIC", "PostScript", "cut"],
)
def test_an_unreadable_header_is_named_at_index_time(tmp_path, data, cause):
    message = refusal(index, tmp_path, write_tar(tmp_path / "a.tar", {"x/y.jpg": data}))
    assert f'a.tar: sample "x/y": .jpg: unreadable picture header: {cause}' in message


@pytest.mark.parametrize("format", ["JPEG", "PNG", "GIF", "BMP", "TIFF", "WEBP", "AVIF"])
def test_a_picture_cut_in_half_is_never_handed_over(tmp_path, format):
    data = save(SCENE, format)
    assert 'a.tar: sample "0": .jpg: ' in refusal(decoded, tmp_path, data[: len(data) // 2])


@pytest.mark.parametrize("name", PICTURES)
def test_after_any_damage_the_decoder_agrees_with_the_index_or_refuses(name):
    format, image, options, _ = PICTURES[name]
    data, draw, agreed = save(image, format, **options), random.Random(name), 0
    for at in [*draw.sample(range(200), 30), *draw.sample(range(len(data)), 20), -1]:
        damaged = bytearray(data)
        damaged[at] ^= 1 << draw.randrange(8)
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                header = picture_header(bytes(damaged))
                if header.height * header.width > 1 << 20:
                    continue
                pixels, _ = Decoding(bytes(damaged), header, 1, Context()).run()
        except ValueError:
            continue
        assert (pixels.shape, pixels.dtype) == ((*header[:2], 3), np.uint8)
        agreed += 1
    assert agreed
