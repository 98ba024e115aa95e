"""What the modules of all formats share."""

from typing import NamedTuple

MAX_PIXELS = 250_000_000  # the photos of a 200-megapixel phone have up to 16,384 x 12,288
CUT_SHORT = "is cut short"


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


class Depth(NamedTuple):
    """What a file declares of the numbers that it stores."""

    largest: int = 255  # 1 for floats
    signed: bool = False
    white_is_zero: bool = False

    @classmethod
    def of_bits(cls, bits: int, signed: bool = False, white_is_zero: bool = False) -> "Depth":
        return cls(2 ** (bits - signed) - 1, signed, white_is_zero)


def check_size(width: int, height: int) -> None:
    if width * height > MAX_PIXELS:
        raise TooLarge(
            f"the picture is past the limit of {MAX_PIXELS:,} pixels: it is {width:,} x {height:,}"
        )
