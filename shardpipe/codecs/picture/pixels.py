"""A picture's bytes to RGB, as stored: not yet upright. Damage is a `ValueError`."""

from typing import NamedTuple

import numpy as np
import simplejpeg
from numpy.typing import NDArray
from PIL import Image

from shardpipe.codecs.base import Context
from shardpipe.codecs.picture.colour import (
    as_8_bits,
    jpeg_profile,
    needs_scaling,
    profile_of,
)
from shardpipe.codecs.picture.common import Header, Unsupported
from shardpipe.codecs.picture.header import open_picture
from shardpipe.codecs.picture.jpeg import cut_top
from shardpipe.codecs.picture.png import load_plain_png

Pixels = NDArray[np.uint8]  # [height, width, 3]

MIN_SHRUNK_SIDE = 32  # under this, two of the decoder's scales can give the same size

# Pillow imports its plug-ins on first use. A fork during that import would inherit a held lock.
Image.init()


class Decoded(NamedTuple):
    """A picture's pixels, and the factor by which the decoder has already shrunk them."""

    pixels: Pixels
    shrink: int


def shrink_towards(header: Header, at_least: tuple[int, int]) -> int:
    """The factor by which the decoder can shrink a picture, and leave it that large."""
    if not header.plain_jpeg:
        return 1
    height, width = max(at_least[0], MIN_SHRUNK_SIDE), max(at_least[1], MIN_SHRUNK_SIDE)
    room = min(header.height // height, header.width // width)
    # Only halvings: the decoder's other eighths cost 14 dB against a bicubic resize.
    return 8 if room >= 8 else 4 if room >= 4 else 2 if room >= 2 else 1


class Decoding:
    """A picture that is ready to be decoded.

    A decoder that can do so shrinks it by `shrink`, writes to `buffer`, and stops soon after the
    first `rows` of the stored picture.
    """

    def __init__(
        self,
        data: bytes,
        header: Header,
        shrink: int,
        context: Context,
        buffer: Pixels | None = None,
        rows: int | None = None,
    ) -> None:
        self.shrink = shrink
        self._data, self._header, self._context, self._buffer = data, header, context, buffer
        self._height, self._width = -(-header.height // shrink), -(-header.width // shrink)
        can_stop = header.plain_jpeg and self._width >= MIN_SHRUNK_SIDE
        self._top = cut_top(data, rows, shrink) if rows and can_stop else None

    def run(self) -> Decoded:
        if self._header.plain_jpeg:
            try:
                return self.run_shrunk()
            except ValueError:  # it refuses blemishes that Pillow, like any viewer, reads past
                pass
        if not self._context.color_profile and (image := load_plain_png(self._data)):
            return Decoded(np.array(image if image.mode == "RGB" else image.convert("RGB")), 1)
        with load_picture(self._data, self._header) as image:
            return Decoded(np.array(as_rgb(image, self._context)), 1)

    def run_shrunk(self) -> Decoded:
        """Decode a plain JPEG with the fast decoder alone."""
        pixels = self._top.decode() if self._top else None
        if pixels is None:
            pixels = simplejpeg.decode_jpeg(
                self._data, min_height=self._height, min_width=self._width, buffer=self._buffer
            )
        if self._context.color_profile and (profile := jpeg_profile(self._data)):
            pixels = np.array(profile.to_srgb(Image.fromarray(pixels)))
        return Decoded(pixels, self.shrink)


def load_picture(data: bytes, header: Header) -> Image.Image:
    image = open_picture(data)
    if (bands := image.info.get("bands", 1)) > len(image.getbands()) < 3:
        raise Unsupported.because(f"the TIFF has {bands} bands that are not colours")
    try:
        image.load()
    except MemoryError:
        raise
    except Exception as error:  # each of Pillow's plug-ins fails in its own way
        if "unknown raw mode" in str(error):
            raise Unsupported.because(
                f"the {image.format} stores its bands in an unusual way"
            ) from None
        fault = "cut short" if "truncated" in str(error).lower() else f"damaged ({error})"
        raise ValueError(f"picture is {fault}") from None
    if (image.height, image.width) != (header.height, header.width):
        raise ValueError("picture is not of the size that its header states")
    return image


def as_rgb(image: Image.Image, context: Context) -> Image.Image:
    profile = context.color_profile and profile_of(image)
    if needs_scaling(image):
        image = as_8_bits(image)
    if profile:
        image = profile.to_srgb(image)
    if image.has_transparency_data:
        below = Image.new("RGBA", image.size, context.background)
        image = Image.alpha_composite(below, image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")
