"""Captions and labels."""

import re

from shardpipe.codecs.base import Codec, Context


class Text(Codec):
    """UTF-8 text. Any other encoding is a fault, not a guess."""

    name = "text"

    def decode(self, data: bytes, context: Context) -> str:
        return read_text(data)

    def check_quickly(self, data: bytes) -> None:
        self.check(data)


class Label(Codec):
    """A whole number, written as text."""

    name = "label"
    stacks = True

    def decode(self, data: bytes, context: Context) -> int:
        text = read_text(data)
        # "3.0" is how a column of floats saves a 3. int() alone would also read "1_2", as 12.
        match = re.fullmatch(r"([+-]?\d{1,19})(\.0{1,2})?", text.strip())
        if not match or not -(1 << 63) <= int(match[1]) < 1 << 63:
            raise ValueError(
                f"label {text[:40]!r} is not a whole number of 64 bits. To read a name or a list, "
                "use a Field with a decode function"
            )
        return int(match[1])

    def check_quickly(self, data: bytes) -> None:
        self.check(data)


def read_text(data: bytes) -> str:
    try:
        text = data.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise ValueError(f"text is not UTF-8 (at byte {error.start:,})") from None
    if "\0" in text:
        raise ValueError("text is not UTF-8 (it has NUL bytes, as UTF-16 does)")
    return text.replace("\r\n", "\n").replace("\r", "\n")
