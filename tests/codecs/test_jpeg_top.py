"""Stopping below a crop's last row gives the same pixels, and hides no damage."""

import io

import numpy as np
import pytest
import simplejpeg
from PIL import Image

from shardpipe.codecs.base import Context
from shardpipe.codecs.picture import pixels
from shardpipe.codecs.picture.jpeg import cut_top
from shardpipe.codecs.table import codec_for
from shardpipe.crops import RandomResizedCrop


def noise(height, width, mode="RGB", **options):
    values = np.random.default_rng(0).integers(0, 256, (height, width, 3), np.uint8)
    Image.fromarray(values).convert(mode).save(file := io.BytesIO(), "JPEG", **options)
    return file.getvalue()


@pytest.mark.parametrize("shrink", [1, 2, 4, 8])
@pytest.mark.parametrize(
    "options", [{"subsampling": 0}, {"subsampling": 1}, {"subsampling": 2}, {"mode": "L"}], ids=repr
)
def test_the_top_rows_are_those_of_the_whole_picture(shrink, options):
    data = noise(141, 259, **options)
    whole = simplejpeg.decode_jpeg(data, min_height=-(-141 // shrink), min_width=-(-259 // shrink))
    for rows in range(1, 105):
        top, needed = cut_top(data, rows, shrink).decode(), -(-rows // shrink)
        assert needed < len(top) < len(whole) and (top[:needed] == whole[:needed]).all()


@pytest.mark.parametrize("options", [{"progressive": True}, {"restart_marker_rows": 1}], ids=repr)
def test_a_jpeg_of_several_parts_is_left_to_be_decoded_whole(options):
    assert cut_top(noise(128, 64, **options), 8, 1) is None


def test_damage_has_the_same_result_as_when_all_rows_are_decoded(monkeypatch):
    def result(data, seed):
        geometry = RandomResizedCrop((0.05, 0.3))((160, 64), (64, 64), seed, False)
        try:
            return codec_for("jpg").decode(data, Context(geometry)).tobytes()
        except ValueError as error:
            return str(error)

    sound, draw, damaged = noise(160, 64), np.random.default_rng(0), []
    for at in draw.integers(700, len(sound), 60):
        for middle in draw.bytes(3), b"\xff" + draw.bytes(1), b"\xff\xd9":
            damaged.append(sound[:at] + middle + sound[at + 2 :])
        damaged += [sound[:at], sound[:at] + b"\xff\xd9"]
    found = list(map(result, damaged, range(len(damaged))))
    monkeypatch.setattr(pixels, "cut_top", lambda *_: None)
    assert found == list(map(result, damaged, range(len(damaged))))
    assert "picture is cut short" in found and bytes in map(type, found)
