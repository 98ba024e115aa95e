"""PBM, PGM, PPM and PFM."""

import io

from PIL import Image
from PIL.PpmImagePlugin import PpmImageFile

from shardpipe.codecs.picture.common import Depth


def open_ppm(data: bytes) -> Image.Image:
    image = PpmImageFile(io.BytesIO(data))
    decoder, _, _, arguments = image.tile[0]
    if decoder != "raw" and isinstance(arguments, tuple):
        image.info["depth"] = Depth(arguments[-1])  # the header's maxval
    else:
        image.info["depth"] = Depth({"I": 65535, "F": 1, "1": 1}.get(image.mode, 255))
    return image
