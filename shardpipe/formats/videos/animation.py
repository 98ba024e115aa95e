"""How long each frame of an animated picture is shown. Pillow would decode them all to tell.

A frame that is cut short counts, so that the damage shows when it is decoded.
"""

import struct
from collections.abc import Iterator
from contextlib import suppress
from fractions import Fraction
from itertools import repeat

from shardpipe.formats.videos import mp4

_USUAL = Fraction(1, 10)  # what browsers give a frame whose time is left out


def frame_durations(data: bytes) -> Iterator[Fraction]:
    """In seconds. A picture that is no animation gives one, or none."""
    if data.startswith(b"GIF8"):
        durations = _of_gif(data)
    elif data.startswith(b"\x89PNG"):
        durations = _of_png(data)
    elif data.startswith(b"WEBPVP8X", 8):
        durations = _of_webp(data)
    elif data.startswith(b"ftypavis", 4):
        durations = _of_avif(data)
    else:
        return
    with suppress(IndexError, struct.error):  # the end of the bytes
        yield from (duration or _USUAL for duration in durations)


def _of_gif(data: bytes) -> Iterator[Fraction]:
    at, hundredths = 13 + _palette_bytes(data[10]), 0
    while (kind := data[at]) != ord(";"):
        if kind == ord(","):  # a frame
            yield Fraction(hundredths if hundredths > 1 else 0, 100)  # as browsers and FFmpeg do
            at, hundredths = at + 11 + _palette_bytes(data[at + 9]), 0
        elif kind == ord("!"):  # an extension
            if data[at + 1] == 0xF9:
                (hundredths,) = struct.unpack_from("<H", data, at + 4)
            at += 2
        while kind in b",!" and data[at]:
            at += 1 + data[at]
        at += 1


def _palette_bytes(flags: int) -> int:
    return 3 << (flags & 7) + 1 if flags & 0x80 else 0


def _of_png(data: bytes) -> Iterator[Fraction]:
    at, is_animated = 8, False
    while True:
        length, name = struct.unpack_from(">I4s", data, at)
        is_animated |= name == b"acTL"
        if name == b"IEND" or (name == b"IDAT" and not is_animated):
            return
        if name == b"fcTL" and is_animated:
            ticks, rate = struct.unpack_from(">HH", data, at + 28)
            yield Fraction(ticks, rate or 100)
        at += length + 12


def _of_webp(data: bytes) -> Iterator[Fraction]:
    at = 12
    while at < 8 + int.from_bytes(data[4:8], "little"):
        name, length = struct.unpack_from("<4sI", data, at)
        if name == b"ANMF":
            yield Fraction(int.from_bytes(data[at + 20 : at + 23], "little"), 1000)
        at += 8 + length + length % 2


def _of_avif(data: bytes) -> Iterator[Fraction]:
    runs, rate = mp4.read_durations(data)
    for count, ticks in runs if rate else ():
        yield from repeat(Fraction(ticks, rate), count)
