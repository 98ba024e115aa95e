"""A picture's bytes to RGB, as stored: not yet upright. Damage is a `ValueError`."""

from contextlib import suppress
from typing import Any

import numpy as np
import simplejpeg
from numpy.typing import NDArray
from PIL import Image

from shardpipe.codecs.base import Colour
from shardpipe.codecs.picture.depth import as_8_bits, depth_of, needs_scaling
from shardpipe.formats.pictures import open_picture
from shardpipe.formats.pictures.header import Header

Pixels = NDArray[np.uint8]  # [height, width, 3]

MIN_SHRUNK_SIDE = 32  # under this, two of the decoder's scales can give the same size

# Pillow imports its plug-ins on first use. A fork during that import would inherit a held lock.
Image.init()


def decode_pixels(
    data: bytes,
    header: Header,
    at_least: tuple[int, int],
    background: Colour,
    buffer: Pixels | None = None,
) -> tuple[Pixels, int]:
    """The pixels, and the factor by which decoding has already shrunk them towards `at_least`.

    A decoder that can do so writes them to `buffer`.
    """
    if header.plain_jpeg:
        height, width = (max(side, MIN_SHRUNK_SIDE) for side in at_least)
        room = min(header.height // height, header.width // width)
        # Only halvings: the decoder's other eighths cost 14 dB against a bicubic resize.
        shrink = 8 if room >= 8 else 4 if room >= 4 else 2 if room >= 2 else 1
        height, width = -(-header.height // shrink), -(-header.width // shrink)
        with suppress(ValueError):  # it refuses blemishes that Pillow, like any viewer, reads past
            pixels = simplejpeg.decode_jpeg(data, min_height=height, min_width=width, buffer=buffer)
            return pixels, shrink
    with load_picture(data, header) as image:
        return np.array(_as_rgb(image, background)), 1


def load_picture(data: bytes, header: Header) -> Image.Image:
    image = open_picture(data)
    if image.format == "PNG" and image.mode in ("1", "L", "RGB") and "transparency" in image.info:
        # Pillow scales the pixels to 8 bits, but not the colour that stands for transparent.
        key, largest = image.info["transparency"], depth_of(image).largest
        if largest > 255:
            image.info["transparency"] = tuple(value >> 8 for value in key)
        elif largest == 1:  # newer versions have scaled this one
            image.info["transparency"] = 255 if key else 0
        elif largest < 255:
            image.info["transparency"] = key * 255 // largest
    try:
        image.load()
    except MemoryError:
        raise
    except Exception as error:  # each of Pillow's plug-ins fails in its own way
        fault = "cut short" if "truncated" in str(error).lower() else f"damaged ({error})"
        raise ValueError(f"picture is {fault}") from None
    if (image.height, image.width) != (header.height, header.width):
        raise ValueError("picture is not of the size that its header states")
    return image


def upright(pixels: NDArray[Any], orientation: int) -> NDArray[Any]:
    """Undo an EXIF orientation, as a view."""
    if orientation > 4:
        pixels = pixels.swapaxes(0, 1)
    rows = -1 if orientation in (3, 4, 7, 8) else 1
    columns = -1 if orientation in (2, 3, 6, 7) else 1
    return pixels[::rows, ::columns]


def _as_rgb(image: Image.Image, background: Colour) -> Image.Image:
    if needs_scaling(image):
        image = as_8_bits(image)
    if image.has_transparency_data:
        below = Image.new("RGBA", image.size, background)
        image = Image.alpha_composite(below, image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")
