"""The quick way to a PNG's header and pixels never differs from opening it."""

import io
import random
import struct
import zlib

import pytest
from PIL import Image

from shardpipe.codecs.picture.common import exif_orientation
from shardpipe.codecs.picture.header import open_picture
from shardpipe.codecs.picture.pixels import load_picture
from shardpipe.codecs.picture.png import load_plain_png, plain_png_header


@pytest.mark.parametrize("mode", ["1", "L", "LA", "P", "RGB", "RGBA", "I;16"])
def test_sound_and_damaged_pngs(mode):
    (exif := Image.Exif())[0x0112] = 6
    Image.frombytes(mode, (5, 3), bytes(range(3, 183, 3))).save(
        file := io.BytesIO(), "png", exif=exif
    )
    assert plain_png_header(file.getvalue()).upright == (5, 3)

    assert bool(load_plain_png(file.getvalue())) == (mode in ("L", "RGB"))

    draw = random.Random(mode)
    for _ in range(400):
        data = bytearray(file.getvalue())
        data[draw.randrange(len(data))] = draw.choice([0, 1, 3, 8, 255])
        data[29:33] = struct.pack(">I", zlib.crc32(data[12:29]))
        data = bytes(data[: draw.choice([None, draw.randrange(len(data))])])
        if (header := plain_png_header(data)) and header.height * header.width < 10**8:
            image = open_picture(data)
            orientation = exif_orientation(image.info.get("exif"))
            assert header == (image.height, image.width, orientation, False)
            if quick := load_plain_png(data):
                assert quick.tobytes() == load_picture(data, header).tobytes()
