"""PNG, of which only the chunks that decide the pixels reach Pillow."""

import io
import re
import struct
import zlib
from collections.abc import Iterator
from fractions import Fraction
from typing import NamedTuple

from PIL import Image
from PIL.PngImagePlugin import PngImageFile
from zlib_ng.zlib_ng import crc32

from shardpipe.codecs.picture.common import CUT_SHORT, Depth, Header, Unreadable, exif_orientation

MAX_PROFILE_BYTES = 16 << 20

_SIGNATURE = b"\x89PNG\r\n\x1a\n"
# The size, 8 bits, the colour type, and no interlacing.
_PLAIN_START = re.compile(_SIGNATURE + rb"\0\0\0\rIHDR(.{8})\x08([\0\x02])\0\0\0", re.DOTALL)
_NOT_PLAIN = frozenset([b"tRNS", b"CgBI"])
# By colour type: the bits that a sample may have, and the further chunks that pixels depend on.
_COLOUR_TYPES = {
    0: ((1, 2, 4, 8, 16), (b"tRNS",)),
    2: ((8, 16), (b"tRNS",)),
    3: ((1, 2, 4, 8), (b"PLTE", b"tRNS")),
    4: ((8, 16), ()),
    6: ((8, 16), ()),
}


def plain_png_header(data: bytes) -> Header | None:
    """The header of a PNG that Pillow is sure to open, without the cost of that. Otherwise None."""
    if not data.startswith(_SIGNATURE):
        return None
    try:
        head = _read_head(_chunks(data))
        width, height, filtering = struct.unpack(">II3xBx", head[b"IHDR"].content)
    except (ValueError, struct.error):  # `open_png` says what is wrong
        return None
    if not width or not height or filtering or b"tRNS" in head:
        return None
    return Header(height, width, exif_orientation(_find_exif(head)), False)


def load_plain_png(data: bytes) -> Image.Image | None:
    """The pixels of a sound PNG of 8-bit grey or RGB with no transparency, or else None.

    They go straight to Pillow's decoder. For a thumbnail, the plug-in takes longer than that.
    """
    if not (plain := _PLAIN_START.match(data)):
        return None
    chunks = list(_chunks(data))
    if any(chunk.name in _NOT_PLAIN or not chunk.sound for chunk in chunks):
        return None
    size, mode = struct.unpack(">II", plain[1]), "L" if plain[2] == b"\0" else "RGB"
    packed = b"".join([chunk.whole[8:-4] for chunk in chunks if chunk.name == b"IDAT"])
    try:
        return Image.frombytes(mode, size, packed, "zip", mode)
    except ValueError:  # the plug-in says what is wrong
        return None


def open_png(data: bytes) -> Image.Image:
    if not _SIGNATURE.startswith(data[:8]):
        raise Unreadable("has a damaged signature, as after a transfer in text mode")
    chunks = _chunks(data)
    head = _read_head(chunks, is_whole=b"IEND" in data[-12:])
    bits, colour_type = head[b"IHDR"].content[8:10]
    names = b"IHDR", *_COLOUR_TYPES[colour_type][1], b"IDAT"
    kept = [head[name] for name in names if name in head]
    kept += (c for c in chunks if c.name == b"IDAT" or (c.name == b"tRNS" and c.sound))
    image = PngImageFile(io.BytesIO(b"".join([_SIGNATURE, *(chunk.whole for chunk in kept)])))

    image.info["depth"] = Depth.of_bits(bits)
    # Pillow scales the pixels to 8 bits, but not always the colour that stands for transparent.
    if "transparency" in image.info and image.mode == "RGB" and bits == 16:
        image.info["transparency"] = tuple(head[b"tRNS"].content[:6:2])
    elif "transparency" in image.info and image.mode in ("1", "L") and bits < 8:
        key, largest = int.from_bytes(head[b"tRNS"].content[:2], "big"), 2**bits - 1
        image.info["transparency"] = min(key, largest) * 255 // largest
    if (exif := _find_exif(head)) is not None:
        image.info["exif"] = exif
    if b"iCCP" in head and (profile := _inflate_profile(head[b"iCCP"])):
        image.info["icc_profile"] = profile
    return image


def png_durations(data: bytes) -> Iterator[Fraction]:
    """How long each frame of an APNG is shown, in seconds. Bytes that end early raise."""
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


class _Chunk(NamedTuple):
    """One chunk of a PNG file."""

    name: bytes
    whole: memoryview  # with its length, name and checksum

    @property
    def content(self) -> bytes:
        return bytes(self.whole[8:-4])

    @property
    def sound(self) -> bool:
        return bool(crc32(self.whole[4:-4]) == int.from_bytes(self.whole[-4:], "big"))


def _chunks(data: bytes) -> Iterator[_Chunk]:
    """The last may be cut short."""
    view, at = memoryview(data), len(_SIGNATURE)
    while at + 8 <= len(data):
        length, name = struct.unpack_from(">I4s", data, at)
        if name == b"IEND":
            return
        yield _Chunk(name, view[at : at + length + 12])
        at += length + 12


def _read_head(chunks: Iterator[_Chunk], is_whole: bool = True) -> dict[bytes, _Chunk]:
    """The chunks up to the first of the pixels, by name. Those that the pixels need are checked."""
    head = {}
    for chunk in chunks:
        if chunk.name != b"tEXt" or bytes(chunk.whole[8:13]) == b"exif\0":
            head[chunk.name] = chunk
        if chunk.name == b"IDAT":
            break
    else:
        raise Unreadable(
            "has no pixel data, or a chunk of a wrong length" if is_whole else CUT_SHORT
        )
    if b"CgBI" in head:
        raise Unreadable("is of Apple's CgBI kind, which must be converted first")
    if b"IHDR" not in head:
        raise Unreadable("has no IHDR chunk")

    bits, colour_type = _require_sound(head[b"IHDR"]).content[8:10]
    depths, needed = _COLOUR_TYPES.get(colour_type, ((), ()))
    if bits not in depths:
        raise Unreadable(f"has {bits} bits and colour type {colour_type}, which PNG does not allow")
    for name in needed:
        if name in head:
            _require_sound(head[name])
    return head


def _find_exif(head: dict[bytes, _Chunk]) -> bytes | None:
    chunk = head.get(b"eXIf") or head.get(b"tEXt")
    return chunk.content.removeprefix(b"exif\0") if chunk and chunk.sound else None


def _require_sound(chunk: _Chunk) -> _Chunk:
    if not chunk.sound:
        raise Unreadable(f"has a bad checksum in its {chunk.name.decode()} chunk")
    return chunk


def _inflate_profile(chunk: _Chunk) -> bytes | None:
    """Pillow would refuse the whole picture for a profile of over 1 MiB."""
    inflater = zlib.decompressobj()
    try:
        profile = inflater.decompress(chunk.content.partition(b"\0\0")[2], MAX_PROFILE_BYTES)
    except zlib.error:
        return None
    return profile if inflater.eof else None
