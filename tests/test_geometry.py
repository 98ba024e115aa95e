"""A geometry maps a box of the picture to a box of the output, for pictures and masks alike."""

import io

import numpy as np
import pytest
from PIL import Image

from shardpipe.codecs.base import Context
from shardpipe.codecs.mask import MaskOf
from shardpipe.codecs.table import codec_for
from shardpipe.crops import random_crop
from shardpipe.geometry import Box, Geometry


def test_a_crop_keeps_to_whole_pixels_of_the_scaled_picture():
    draw = np.random.default_rng(0)
    for _ in range(2000):
        (h, w), (height, width) = np.exp(draw.uniform(0, 9.5, (2, 2))).astype(int).tolist()
        seed, flipped = int(draw.integers(1 << 62)), bool(draw.integers(2))
        geometry, scale = (
            random_crop((h, w), (height, width), seed, flipped),
            max(height / h, width / w),
        )
        rows, columns = max(height, round(h * scale)), max(width, round(w * scale))
        assert geometry.scaled == (rows, columns)
        assert geometry.corner == (seed % (rows - height + 1), seed % (columns - width + 1))


@pytest.mark.parametrize("flipped", [False, True])
@pytest.mark.parametrize(
    ("codec", "padding"), [(codec_for("png"), 255), (MaskOf(codec_for("png")), 0)]
)
def test_the_source_box_lands_in_the_destination_box(codec, padding, flipped):
    values = np.arange(48, dtype=np.uint8).reshape(6, 8)
    Image.fromarray(values).save(file := io.BytesIO(), "PNG")
    geometry = Geometry((6, 8), Box(1, 2, 3, 4), (5, 9), Box(2, 1, 3, 4), flipped, fill=(255,) * 3)
    expected = np.full((5, 9), padding)
    expected[2:5, 1:5] = values[1:4, 2:6][:, :: -1 if flipped else 1]
    assert (codec.decode(file.getvalue(), Context(geometry, flipped))[0] == expected).all()
