"""An animated picture is a clip to a `Video` field, and its first frame to any other."""

import io
import random

import numpy as np
import pytest
from PIL import Image
from support import write_tar
from support.clips import numbered_clip, numbered_frame, numbers_in

import shardpipe as sp
from shardpipe.codecs.base import Context
from shardpipe.codecs.video.codec import VideoCodec

FORMATS = ["gif", "png", "webp", "avif"]


def saved(frames, format, **options):
    first, *rest = map(Image.fromarray, frames)
    first.save(file := io.BytesIO(), format, save_all=True, append_images=rest, **options)
    return file.getvalue()


def animation(count, format, duration=50, **options):
    frames = [numbered_frame(number, (24, 36)) for number in range(count)]
    return saved(frames, format, duration=duration, quality=95, **options)


def decoded(data, fps=None, frames=None, training=False, **context):
    return VideoCodec(fps, still=True).for_row(frames, training).decode(data, Context(**context))


@pytest.mark.parametrize("format", FORMATS)
def test_each_frame_is_shown_for_its_own_time(format):
    data = animation(5, format, [100, 300, 100, 50, 250])
    assert VideoCodec(still=True).probe(data) == (24, 36, 5, 4, 5)
    video, extras, _ = decoded(data)
    assert numbers_in(video) == [0, 1, 2, 3, 4]
    assert extras["times"].tolist() == [0, 0.1, 0.4, 0.5, 0.55]
    assert numbers_in(decoded(data, fps=10).value) == [0, 1, 1, 1, 2, 3, 4, 4]
    assert numbers_in(decoded(data, frames=1, training=True).value) == [0]
    assert VideoCodec(still=True).probe(animation(1, format)) == (24, 36)


@pytest.mark.parametrize(("format", "duration"), [("gif", 10), ("gif", 0), ("png", 0)])
def test_a_frame_with_no_time_gets_a_tenth_of_a_second(format, duration):
    assert VideoCodec(still=True).probe(animation(4, format, duration))[2:] == (4, 2, 5)


def test_deep_grey_is_scaled():
    frames = [np.full((4, 4), 257 * grey, np.uint16) for grey in (10, 200)]
    assert decoded(saved(frames, "png")).value[0, :, 0, 0].tolist() == [10, 200]


def test_the_stand_in_picture_of_a_png_is_no_frame():
    assert numbers_in(decoded(animation(4, "png", default_image=True)).value) == [1, 2, 3]


@pytest.mark.parametrize(
    ("format", "options"), [("gif", {"disposal": 2}), ("png", {}), ("webp", {"lossless": True})]
)
def test_what_a_frame_leaves_transparent_shows_the_background(format, options):
    frames = np.zeros((3, 4, 3, 4), np.uint8)
    for number in range(3):
        frames[number, :, number] = 200, 0, 0, 255
    video = decoded(saved(frames, format, duration=50, **options), background=(0, 0, 90)).value
    assert (video[0, :, 0] == 200 * np.eye(3)).all()
    assert (video[2, :, 0] == 90 - 90 * np.eye(3)).all()


@pytest.mark.parametrize("format", FORMATS)
def test_damage_is_a_value_error(format):
    data, draw = animation(4, format), random.Random(0)
    with pytest.raises(ValueError, match="unreadable"):
        VideoCodec(still=True).check(data[: len(data) * 9 // 10])
    for _ in range(50):
        at = draw.randrange(len(data))
        try:
            assert decoded(data[:at] + draw.randbytes(2) + data[at + 2 :]).value.ndim == 4
        except ValueError as error:
            assert "picture" in str(error) or "animation" in str(error)


def test_a_manifest_serves_them_as_clips_and_as_pictures(tmp_path):
    samples = {f"{n}.gif": animation(count, "gif") for n, count in enumerate([1, 1, 6, 9])}
    tar = write_tar(tmp_path / "a.tar", samples | {"4.mp4": numbered_clip(5, (24, 36))})
    manifest = sp.build_manifest(tar, tmp_path / "a.json")
    assert sp.Dataset(manifest).column("frames").tolist() == [1, 1, 6, 9, 5]

    options = {"buckets": sp.Buckets(["36x24"], frames=[1, 5]), "batch_size": 1}
    clips = sp.ValStream(manifest, fields={"video": sp.Video("mp4;gif")}, **options)
    rows = {batch["__key__"][0]: numbers_in(batch["video"][0]) for batch in clips}
    assert rows == {"0": [0], "1": [0], "2": [*range(5)], "3": [*range(2, 7)], "4": [*range(5)]}

    pictures = sp.Dataset(manifest).exclude(["4"])
    (batch,) = sp.ValStream(pictures, batch_size=4, buckets="stored", fields={"image": "gif"})
    assert numbers_in(batch["image"].transpose(0, 1)) == [0, 0, 0, 0]
