"""A clip's frames look as they do in a player, and are cropped as a picture is."""

import io
import struct
from fractions import Fraction

import av
import numpy as np
import pytest
from PIL import Image
from support import picture, write_tar
from support.clips import as_matroska, encoded, plainly_decoded

import shardpipe as sp
from shardpipe.codecs.base import Context
from shardpipe.codecs.picture.codec import PictureCodec
from shardpipe.codecs.video.codec import VideoCodec
from shardpipe.crops import center_crop, random_crop
from shardpipe.selection.samples import Selection

LOSSLESS = {"codec": "libx264rgb", "pixels": "rgb24", "options": "crf=0"}
SCENE = np.asarray(Image.open(io.BytesIO(picture(96, 64, format="PNG"))))
COLOURS = np.array([[200, 30, 40], [20, 180, 60], [30, 40, 220], [0, 0, 0], [255] * 3], np.uint8)


def frames_of(clip, frames=None, **context):
    """[time, height, width, 3]"""
    return np.moveaxis(VideoCodec(frames=frames).decode(clip, Context(**context)).value, 0, -1)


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
        (1280, {"matrix": "itu601"}, {}),
        (80, {"full_range": True}, {"color_range": 2}),
        (80, {"full_range": True, "codec": "libvpx-vp9"}, {"color_range": 2}),
        (80, {"matrix": "itu709", "pixels": "yuv420p10le"}, {"colorspace": 1}),
        (80, {"full_range": True, "pixels": "yuv422p10le"}, {"color_range": 2}),
        (80, {"matrix": 9, "pixels": "yuv420p10le"}, {"colorspace": 9}),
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


def flat(colour, size=(16, 16)):
    return np.full((*size, len(colour)), colour, np.uint8)


def assert_near(pixels, colour, within=3):
    assert np.abs(pixels - np.array(colour, int)).max() <= within


@pytest.mark.parametrize("codec", ["libx264", "libvpx"])
def test_matrix_is_that_of_a_clip_with_no_tag(codec):
    def read(stored, **tags):
        options = {"format": "matroska", "codec": codec, "matrix": stored}
        clip = encoded([flat(COLOURS[1])], prepare=tagged(**tags), **options)
        return VideoCodec(matrix="bt709").decode(clip, Context()).value[:, 0, 0, 0]

    assert_near(read("itu709"), COLOURS[1])
    assert_near(read("itu601", colorspace=6), COLOURS[1])


@pytest.mark.parametrize("codec", ["libx264", "libx265", "libvpx", "libvpx-vp9"])
def test_tags_that_only_the_container_has_count(codec):
    options = {"format": "matroska", "codec": codec, "matrix": "itu709", "full_range": True}
    clip = encoded([flat(COLOURS[1], (64, 64))] * 6, **options)
    assert_near(frames_of(as_matroska(clip, video={0x55B0: {0x55B1: 1, 0x55B9: 2}})), COLOURS[1])


def pq(light):
    power = (np.array(light) * 0.0203) ** (2610 / 16384)
    return ((3424 + 77216 * power) / (4096 + 76544 * power)) ** (2523 / 32)


def hlg(light):
    shown = np.array(light) * 0.203
    scene = 12 * shown / np.dot(shown, [0.2627, 0.678, 0.0593]) ** (1 / 6)
    upper = 0.17883277 * np.log(np.maximum(scene, 1) - 0.28466892) + 0.55991073
    return np.where(scene > 1, upper, np.sqrt(scene) / 2)


def srgb(light):
    return 1.055 * np.array(light) ** (1 / 2.4) - 0.055


def wide_clip(light, curve, size=(16, 16), **tags):
    """Light of BT.709, with 1 for white, in 10 bits of BT.2020."""
    gamut = [[0.6274, 0.3293, 0.0433], [0.0691, 0.9195, 0.0114], [0.0164, 0.088, 0.8956]]
    red, green, blue = curve(np.dot(gamut, light))
    luma = 0.2627 * red + 0.678 * green + 0.0593 * blue
    levels = [64 + 876 * luma, 512 + 476.24 * (blue - luma), 512 + 607.62 * (red - luma)]
    frame = av.VideoFrame(*size[::-1], "yuv420p10le")
    for plane, level in zip(frame.planes, levels, strict=True):
        np.frombuffer(plane, "<u2")[:] = round(level)
    with av.open(file := io.BytesIO(), "w", "mp4") as container:
        stream = container.add_stream("libx264", 24, {"qp": "1"}, pix_fmt="yuv420p10le")
        tagged(height=size[0], width=size[1], **tags)(stream)
        container.mux([*stream.encode(frame), *stream.encode()])
    return file.getvalue()


@pytest.mark.parametrize(("curve", "transfer"), [(pq, 16), (hlg, 18), (srgb, 14)])
@pytest.mark.parametrize("light", [(0.01,) * 3, (0.18,) * 3, (0.45, 0.05, 0.04), (0.05, 0.4, 0.2)])
def test_hdr_and_wide_gamuts_keep_the_colours_that_a_screen_can_show(curve, transfer, light):
    clip = wide_clip(light, curve, (64, 64), color_trc=transfer, color_primaries=9, colorspace=9)
    crops = [crop((64, 64), (8, 8), 1, False) for crop in (center_crop, sp.RandomResizedCrop())]
    for geometry in None, *crops:
        assert_near(frames_of(clip, geometry=geometry), np.rint(255 * srgb(light)))


@pytest.mark.parametrize(("curve", "transfer"), [(pq, 16), (hlg, 18)])
def test_highlights_are_squeezed_and_not_clipped(curve, transfer):
    clips = [wide_clip([light] * 3, curve, color_trc=transfer) for light in (1, 2, 4)]
    for clip, grey in zip(clips, (225, 240, 248), strict=True):
        assert_near(frames_of(clip), grey, within=1)


def test_hdr_that_only_the_container_declares_is_mapped():
    tags = {0x55B0: {0x55B1: 9, 0x55BA: 16, 0x55BB: 9}}
    clip = as_matroska(wide_clip((0.45, 0.05, 0.04), pq), video=tags)
    assert_near(frames_of(clip), (179, 63, 56))


@pytest.mark.parametrize(
    ("format", "codec", "pixels"),
    [
        ("mov", "prores_ks", "yuva444p10le"),
        ("mov", "qtrle", "argb"),
        ("matroska", "ffv1", "bgra"),
        ("webm", "libvpx-vp9", "yuva420p"),
        ("webm", "libvpx", "yuva420p"),
    ],
)
def test_transparency_shows_the_background_as_in_a_picture(format, codec, pixels):
    scene = np.hstack([flat((0, 255, 0, 0)), flat((200, 0, 0, 128)), flat((200, 0, 0, 255))])
    clip = encoded([scene] * 3, 24, format, codec, "auto-alt-ref=0", pixels)
    frames = frames_of(clip, background=(0, 0, 100), geometry=center_crop((16, 48), (4, 12)))
    assert_near(frames[:, 2, 1::4], [(0, 0, 100), (100, 0, 50), (200, 0, 0)], within=6)
    assert frames[..., 1].max() < 12  # the hidden green leaves no fringe


def with_clean_aperture(clip, *numbers):
    """Width, height, and the centre's way to the right and down."""
    box = struct.pack(">I4s8i", 40, b"clap", *(n for number in numbers for n in (2 * number, 2)))
    data = bytearray(clip.replace(b"pasp", b"free"))
    for name in b"moov", b"trak", b"mdia", b"minf", b"stbl", b"stsd", b"avc1":
        at = data.rindex(name) - 4
        struct.pack_into(">I", data, at, struct.unpack_from(">I", data, at)[0] + len(box))
    at = data.rindex(b"avcC") - 4
    return bytes(data[:at] + box + data[at:])


@pytest.mark.parametrize("where", ["matroska", "mp4", "the track's size too", "turned"])
def test_the_crop_of_a_container_is_applied(where):
    whole, shown = encoded([SCENE] * 2, **LOSSLESS), SCENE[3:-13, 20:-4]
    clip = with_clean_aperture(whole, 72, 48, 8, -5)
    if where == "matroska":
        clip = as_matroska(whole, video={0x54BB: 3, 0x54AA: 13, 0x54CC: 20, 0x54DD: 4})
    if where == "the track's size too":
        at = clip.rindex(b"tkhd") + 80
        clip = clip[:at] + struct.pack(">II", 72 << 16, 48 << 16) + clip[at + 8 :]
    if where == "turned":
        clip, shown = with_matrix(clip, 0, -1, 1, 0), np.rot90(shown)
    assert VideoCodec().probe(clip)[:2] == shown.shape[:2]
    assert (frames_of(clip) == shown).all()
    geometry = random_crop(shown.shape[:2], (20, 20), 5, True)
    plain = frames_of(encoded([shown.copy()], **LOSSLESS), geometry=geometry)
    assert np.abs(frames_of(clip, geometry=geometry) - plain.astype(int)).mean() < 2


@pytest.mark.parametrize("video", [{0xBA: 72, 0x54AA: 8}, {0x54CC: 0}])
def test_a_crop_that_the_codec_has_made_is_not_made_twice(video):
    assert (frames_of(as_matroska(encoded([SCENE], **LOSSLESS), video=video)) == SCENE).all()


def test_a_size_of_its_own_gives_a_centre_crop_that_is_not_flipped():
    context = Context(random_crop((90, 160), (32, 32), 3, True), flipped=True)
    video = VideoCodec(size=(64, 64)).decode(encoded([SCENE], **LOSSLESS), context).value
    assert (np.moveaxis(video, 0, -1) == SCENE[:, 16:-16]).all()


def test_a_clip_is_not_stretched_to_the_size_that_an_old_manifest_has():
    frames = frames_of(encoded([SCENE], **LOSSLESS), geometry=center_crop((80, 80), (64, 64)))
    assert (frames == SCENE[:, 16:-16]).all()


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


def test_a_state_does_not_resume_where_a_video_now_has_another_size(tmp_path, monkeypatch):
    cropped = with_clean_aperture(encoded([SCENE] * 2), 48, 48, 0, 0)
    shard = write_tar(tmp_path / "a.tar", {"a.mp4": cropped})
    options = {"fields": {"video": sp.Video("mp4")}, "buckets": sp.Buckets(["16x16"], frames=2)}
    stream = sp.TrainStream(shard, batch_size=1, **options)
    stream.load_state_dict(stream.state_dict())
    assert next(iter(stream))["original_size"].tolist() == [[48, 48]]
    with monkeypatch.context() as patch:  # the same digest as the earlier releases gave
        patch.setattr(Selection, "has_revised_videos", lambda _: False)
        earlier = sp.TrainStream(shard, batch_size=1, **options).state_dict()
    with pytest.raises(sp.ShardpipeError, match="videos whose size or frames were misread"):
        stream.load_state_dict(earlier)
