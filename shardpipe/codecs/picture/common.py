"""What the header of any format says, the pixel limit, and why a header is refused."""

import struct
from typing import Any, NamedTuple

from numpy.typing import NDArray

from shardpipe.geometry import Box, Size

MAX_PIXELS = 250_000_000  # the photos of a 200-megapixel phone have up to 16,384 x 12,288
CUT_SHORT = "is cut short"

_ORIENTATION = 0x0112  # its tag in EXIF
_UPSIDE_DOWN, _MIRRORED = (3, 4, 7, 8), (2, 3, 6, 7)  # orientations, once the sides are swapped


class Header(NamedTuple):
    """What a picture's first bytes say of it."""

    height: int  # as stored
    width: int
    orientation: int  # EXIF's 1 to 8; from 5 on, the sides are swapped
    plain_jpeg: bool  # 8-bit grey or colour, which the fast decoder takes

    @property
    def upright(self) -> Size:
        return self.as_stored((self.height, self.width))

    def as_stored(self, size: Size) -> Size:
        """An upright (height, width) as it lies in the file, or the other way round."""
        return (size[1], size[0]) if self.orientation > 4 else size

    def stored_box(self, box: Box) -> Box:
        """Where a box of the upright picture lies in the stored one."""
        (top, left, height, width), (h, w) = box, self.upright
        top = h - top - height if self.orientation in _UPSIDE_DOWN else top
        left = w - left - width if self.orientation in _MIRRORED else left
        if self.orientation > 4:
            return Box(left, top, width, height)
        return Box(top, left, height, width)

    def turn_upright(self, pixels: NDArray[Any]) -> NDArray[Any]:
        """Undo the orientation, as a view."""
        if self.orientation == 1:
            return pixels
        if self.orientation > 4:
            pixels = pixels.swapaxes(0, 1)
        rows = -1 if self.orientation in _UPSIDE_DOWN else 1
        columns = -1 if self.orientation in _MIRRORED else 1
        return pixels[::rows, ::columns]


class Depth(NamedTuple):
    """What a file declares of the numbers that it stores."""

    largest: int = 255  # 1 for floats
    signed: bool = False
    white_is_zero: bool = False

    @classmethod
    def of_bits(cls, bits: int, signed: bool = False, white_is_zero: bool = False) -> "Depth":
        return cls(2 ** (bits - signed) - 1, signed, white_is_zero)


class Unreadable(ValueError):
    """Why a header is refused, in words that follow the format's name: "the PNG ..."."""


class Unsupported(ValueError):
    """A sound picture of a kind that we do not decode. A user's own decoder may still read it."""

    def __init__(self, message: str, shape: tuple[int, ...] = ()) -> None:
        super().__init__(message)
        self.shape = shape  # the upright height and width, if the header gives them

    @classmethod
    def because(cls, what: str, height: int = 0, width: int = 0) -> "Unsupported":
        way_out = "Convert it, or read it with a decoder of your own: Field(..., decode=function)"
        shape = (height, width) if height and width else ()
        message = f"unreadable picture header: {what}, which is not supported. {way_out}"
        return cls(message, shape)


class TooLarge(ValueError):
    """A picture with more pixels than the limit."""


def check_size(width: int, height: int) -> None:
    if width * height > MAX_PIXELS:
        raise TooLarge(
            f"the picture is past the limit of {MAX_PIXELS:,} pixels: it is {width:,} x {height:,}"
        )


def exif_orientation(exif: object) -> int:
    """Damaged EXIF is common and harmless: viewers show such a picture as stored, and so do we."""
    if not isinstance(exif, bytes):
        return 1
    tiff = exif.removeprefix(b"Exif\0\0")
    order = "<" if tiff.startswith(b"II") else ">"
    try:
        (start,) = struct.unpack_from(order + "I", tiff, 4)
        (count,) = struct.unpack_from(order + "H", tiff, start)
        for at in range(start + 2, start + 2 + 12 * count, 12):
            tag, kind = struct.unpack_from(order + "HH", tiff, at)
            if tag == _ORIENTATION:
                (value,) = struct.unpack_from(order + ("I" if kind == 4 else "H"), tiff, at + 8)
                return int(value) if 1 <= value <= 8 else 1
    except struct.error:
        pass
    return 1
