"""A clip's frames look as they do in a player, and are cropped as a picture is."""

import io
import struct
from fractions import Fraction

import av
import numpy as np
import pytest
from PIL import Image
from support import picture
from support.clips import encoded, plainly_decoded

import shardpipe as sp
from shardpipe.codecs.base import Context
from shardpipe.codecs.picture import PictureCodec
from shardpipe.codecs.video import VideoCodec
from shardpipe.crops import center_crop, random_crop

LOSSLESS = {"codec": "libx264rgb", "pixels": "rgb24", "options": "crf=0"}
SCENE = np.asarray(Image.open(io.BytesIO(picture(96, 64, format="PNG"))))
COLOURS = np.array([[200, 30, 40], [20, 180, 60], [30, 40, 220], [0, 0, 0], [255] * 3], np.uint8)


def frames_of(clip, **context):
    """[time, height, width, 3]"""
    return np.moveaxis(VideoCodec().decode(clip, Context(**context)).value, 0, -1)


def with_matrix(clip, a, b, c, d, box=b"tkhd"):
    at = clip.rindex(box) + {b"tkhd": 44, b"mvhd": 40}[box]
    matrix = struct.pack(">9i", a << 16, b << 16, 0, c << 16, d << 16, 0, 0, 0, 1 << 30)
    return clip[:at] + matrix + clip[at + 36 :]


def tagged(**tags):
    return lambda stream: [setattr(stream.codec_context, *tag) for tag in tags.items()]


@pytest.mark.parametrize("box", [b"tkhd", b"mvhd"])
@pytest.mark.parametrize(
    ("matrix", "shown"),
    [
        ((0, 1, -1, 0), np.rot90(SCENE, -1)),  # a phone that was held upright
        ((-1, 0, 0, -1), np.rot90(SCENE, 2)),
        ((0, -1, 1, 0), np.rot90(SCENE)),
        ((-1, 0, 0, 1), SCENE[:, ::-1]),
        ((1, 0, 0, -1), SCENE[::-1]),
        ((0, 1, 1, 0), SCENE.swapaxes(0, 1)),
        ((0, -1, -1, 0), SCENE[::-1, ::-1].swapaxes(0, 1)),
    ],
)
def test_an_mp4_is_turned_upright(matrix, shown, box):
    clip = with_matrix(encoded([SCENE] * 2, **LOSSLESS), *matrix, box)
    assert VideoCodec().probe(clip)[:2] == shown.shape[:2]
    assert (frames_of(clip) == shown).all()


@pytest.mark.skipif(av.__version__.startswith("17"), reason="it cannot write a rotation")
@pytest.mark.parametrize("format", ["matroska", "mp4"])
@pytest.mark.parametrize("mirrored", [False, True])
@pytest.mark.parametrize("turns", range(4))
def test_a_rotation_means_what_it_does_to_ffmpeg(format, turns, mirrored):
    def rotate(stream):
        stream.set_display_rotation(90 * turns, hflip=mirrored)

    clip = encoded([SCENE], format=format, prepare=rotate, **LOSSLESS)
    assert np.array_equal(frames_of(clip)[0], np.rot90(SCENE, turns)[:, :: -1 if mirrored else 1])


@pytest.mark.parametrize("where", ["mp4", "matroska", "the stream alone", "turned"])
def test_pixels_are_made_square(where):
    narrow = np.asarray(Image.fromarray(SCENE).resize((48, 64), Image.Resampling.BICUBIC))
    wide, format = tagged(sample_aspect_ratio=Fraction(2)), "matroska" if "k" in where else "mp4"
    clip, shown = encoded([narrow], format=format, prepare=wide, **LOSSLESS), SCENE
    if where == "the stream alone":
        at = clip.rindex(b"tkhd") + 80
        clip = (clip[:at] + struct.pack(">I", 48 << 16) + clip[at + 4 :]).replace(b"pasp", b"free")
    if where == "turned":
        clip, shown = with_matrix(clip, 0, -1, 1, 0), np.rot90(SCENE)
    assert VideoCodec().probe(clip)[:2] == shown.shape[:2]
    assert np.abs(frames_of(clip)[0] - shown.astype(int)).mean() < 1


@pytest.mark.parametrize(
    ("width", "stored", "tags"),
    [
        (80, {"matrix": "itu709"}, {"colorspace": 1}),
        (1280, {"matrix": "itu601"}, {"colorspace": 6}),
        (80, {"matrix": "itu601"}, {}),
        (1280, {"matrix": "itu709"}, {}),
        (80, {"full_range": True}, {"color_range": 2}),
        (80, {"full_range": True, "codec": "libvpx-vp9"}, {"color_range": 2}),
        (80, {"matrix": "itu709", "pixels": "yuv420p10le"}, {"colorspace": 1}),
        (80, {"full_range": True, "pixels": "yuv422p10le"}, {"color_range": 2}),
        # HDR keeps its stored levels.
        (80, {"matrix": 9, "pixels": "yuv420p10le"}, {"colorspace": 9, "color_trc": 16}),
    ],
)
def test_colours_are_right_for_every_matrix_range_and_depth(width, stored, tags):
    if stored.get("matrix") == 9 and av.__version__.startswith("17"):
        pytest.skip("it cannot write BT.2020")
    bars = np.tile(COLOURS.repeat(width // 5, axis=0), (16, 1, 1))
    clip = encoded([bars], options="crf=1", prepare=tagged(**tags), **stored)
    assert plainly_decoded(clip)[0].colorspace == tags.get("colorspace", 2)
    for geometry in None, center_crop((16, width), (8, width // 2)):
        row = frames_of(clip, geometry=geometry)[0, 4]
        assert np.abs(row[len(row) // 10 :: len(row) // 5] - COLOURS.astype(int)).max() <= 3


def test_a_matrix_that_cannot_be_converted_is_named():
    for work in frames_of, VideoCodec().check:
        with pytest.raises(ValueError, match="colour matrix, number 8 "):
            work(encoded([SCENE], prepare=tagged(colorspace=8)))


def test_the_fields_of_an_interlaced_frame_are_scaled_together():
    combed = np.zeros((64, 64, 3), np.uint8)
    combed[::2] = 200
    clip = encoded([combed], options="crf=1 flags=+ildct")
    assert plainly_decoded(clip)[0].interlaced_frame
    frame = frames_of(clip, geometry=center_crop((64, 64), (16, 16)))[0]
    assert np.abs(frame[2:-2].astype(int) - 100).max() <= 3


@pytest.mark.parametrize("turned", [False, True])
@pytest.mark.parametrize("flipped", [False, True])
@pytest.mark.parametrize(
    "crop", [center_crop, random_crop, sp.RandomResizedCrop(), sp.CenterCrop(), sp.Letterbox()]
)
def test_every_frame_gets_the_crop_and_flip_that_a_picture_would(crop, flipped, turned):
    scenes = [SCENE, 255 - SCENE]
    clip = encoded(scenes, **LOSSLESS)
    if turned:
        clip, scenes = with_matrix(clip, 0, -1, 1, 0), list(map(np.rot90, scenes))
    for target in (32, 32), (8, 120):
        geometry = crop(scenes[0].shape[:2], target, 7, flipped)
        for frame, scene in zip(frames_of(clip, geometry=geometry), scenes, strict=True):
            Image.fromarray(scene).save(file := io.BytesIO(), "PNG")
            expected = PictureCodec().decode(file.getvalue(), Context(geometry, flipped))
            assert np.abs(frame - expected.transpose(1, 2, 0).astype(int)).mean() < 1
