"""TIFF, with the directory of its first page cut down to the tags that decide the pixels."""

import io
import re
import struct
from contextlib import suppress

from PIL import Image, TiffTags
from PIL.ExifTags import Base as Tag
from PIL.TiffImagePlugin import (
    COMPRESSION_INFO,
    MAX_SAMPLESPERPIXEL,
    ImageFileDirectory_v2,
    TiffImageFile,
)

from shardpipe.codecs.picture.common import CUT_SHORT, Depth, Unreadable, Unsupported

SIGNATURE = rb"(II|MM)([*+]\0|\0[*+])"
MOST_BANDS = 32  # an array's side that is longer than this is more likely one of space

_SAVED_ARRAY = re.compile(rb'{"shape": \[([0-9]{1,9}), ([0-9]{1,9}), ([0-9]{1,9})\]}')
_NEEDED = frozenset(
    [
        *(Tag.ImageWidth, Tag.ImageLength, Tag.PhotometricInterpretation, Tag.ColorMap, Tag.InkSet),
        *(Tag.BitsPerSample, Tag.SamplesPerPixel, Tag.SampleFormat, Tag.ExtraSamples),
        *(Tag.StripOffsets, Tag.StripByteCounts, Tag.RowsPerStrip, Tag.PlanarConfiguration),
        *(Tag.TileOffsets, Tag.TileByteCounts, Tag.TileWidth, Tag.TileLength, Tag.FillOrder),
        *(Tag.Compression, Tag.Predictor, Tag.T4Options, Tag.T6Options, Tag.JPEGTables),
        *range(Tag.JPEGProc, Tag.ReferenceBlackWhite + 1),  # old-style JPEG, and YCbCr
    ]
)
_TYPE_BYTES = dict(enumerate((1, 1, 2, 4, 8, 1, 1, 2, 4, 8, 4, 8, 4, 0, 0, 8, 8, 8), start=1))
_NUMBER_CODES = {3: "H", 4: "I", 16: "Q"}  # by type
_ASSOCIATED_ALPHA = 1  # a value of ExtraSamples
_SIGNED, _FLOAT = 2, 3  # values of SampleFormat
# libtiff gives samples in this machine's byte order, and Pillow would swap these once more.
_NATIVE = {"I;16BS": "I;16NS", "I;32BS": "I;32NS", "F;32BF": "F;32NF"}


def open_tiff(data: bytes) -> Image.Image:
    """The image's `info` also has `bands`, and `lost` if it will not hold all the stored values."""
    directory = _Directory(data)
    if data.startswith(b"MM\0+"):
        raise _unsupported("the TIFF is a big-endian BigTIFF", *directory.upright)
    _refuse_rows_as_pages(directory)
    file = _strip_metadata(data, directory)
    if directory.number(Tag.SamplesPerPixel, 1) > MAX_SAMPLESPERPIXEL:  # Pillow would log an error
        raise _explain_refusal(file, directory)
    try:
        image = _Tiff(file)
    except SyntaxError:
        raise _explain_refusal(file, directory) from None
    tags = image.tag_v2
    bits, kind = tags.get(Tag.BitsPerSample, (1,))[0], tags.get(Tag.SampleFormat, (1,))[0]
    # With no such tag, Pillow takes white for zero up to 8 bits.
    white_is_zero = tags.get(Tag.PhotometricInterpretation, bits > 8) == 0
    image.info["depth"] = Depth.of_bits(
        1 if kind == _FLOAT else bits, kind == _SIGNED, white_is_zero
    )

    bands = image.info["bands"] = directory.number(Tag.SamplesPerPixel, 1)
    if bands > len(image.getbands()):
        image.info["lost"] = f"{bands} bands"
    elif _ASSOCIATED_ALPHA in tags.get(Tag.ExtraSamples, ()):
        image.info["lost"] = "premultiplied alpha"
    elif directory.has_more_pages():
        image.info["lost"] = "several pages"

    for number, tile in enumerate(image.tile):
        assert isinstance(tile.args, tuple)
        layout, *rest = tile.args
        if image.use_load_libtiff:
            layout = _NATIVE.get(layout, layout)
        elif bits == 16 and layout in image.getbands():  # one plane, which Pillow takes for 8-bit
            layout += ";16L" if data.startswith(b"II") else ";16B"
        image.tile[number] = tile._replace(args=(layout, *rest))
    return image


class _Tiff(TiffImageFile):
    """Pillow's TIFF reader, under our pixel limit instead of its own."""

    @property
    def _tile_size(self) -> tuple[int, int]:
        """Pillow applies its limit to this on opening, which is before it has any tiles."""
        return self._stored_size if self.tile or self._im else (1, 1)

    @_tile_size.setter
    def _tile_size(self, size: tuple[int, int]) -> None:
        self._stored_size = size

    def load_prepare(self) -> None:
        """Take the memory here, since Pillow would first apply its own pixel limit."""
        self.im = Image.new(self.mode, self._stored_size).im
        super().load_prepare()


class _Directory:
    """The entries of one page: by default, of the first."""

    def __init__(self, data: bytes, start: int | None = None) -> None:
        self._data, self.order = data, "<" if data.startswith(b"II") else ">"
        codes = ("Q", "Q", "HHQ8s") if b"+" in data[2:4] else ("I", "H", "HHI4s")
        self.offset, self.count, self.entry = (struct.Struct(self.order + code) for code in codes)
        self.start = start or self.offset.unpack_from(data, self.offset.size)[0]
        if not self.start:
            raise Unreadable("has no directory, as when its writing was interrupted")
        first = self.start + self.count.size
        (count,) = self.count.unpack_from(data, min(self.start, len(data)))
        self._stop = first + self.entry.size * count
        if self._stop > len(data):
            raise Unreadable(CUT_SHORT)
        self.entries = list(self.entry.iter_unpack(data[first : self._stop]))

    def number(self, wanted: int, default: int = 0) -> int:
        """The value of a tag that holds one whole number."""
        for tag, kind, length, value in self.entries:
            if tag == wanted and length == 1 and kind in _NUMBER_CODES:
                return int(struct.unpack_from(self.order + _NUMBER_CODES[kind], value)[0])
        return default

    def text(self, wanted: int, most: int) -> bytes:
        """The start of a tag's text, if it is too long to lie in its entry."""
        for tag, _, length, value in self.entries:
            if tag == wanted and length > self.offset.size:
                (start,) = self.offset.unpack(value)
                return self._data[start : start + min(length, most)]
        return b""

    @property
    def upright(self) -> tuple[int, int]:
        height, width = self.number(Tag.ImageLength), self.number(Tag.ImageWidth)
        return (width, height) if 4 < self.number(Tag.Orientation) <= 8 else (height, width)

    def has_more_pages(self) -> bool:
        """A smaller page is an overview of this one, and does not count."""
        with suppress(Unreadable, struct.error):
            if (start := self.offset.unpack_from(self._data, self._stop)[0]) not in (0, self.start):
                return _Directory(self._data, start).upright == self.upright
        return False


def _refuse_rows_as_pages(directory: _Directory) -> None:
    """By default, tifffile saves an array of [height, width, 13] with a page for each row."""
    if found := _SAVED_ARRAY.match(directory.text(Tag.ImageDescription, 64)):
        height, width, bands = map(int, found.groups())
        if (
            directory.upright == (width, bands)
            and bands <= MOST_BANDS
            and bands < min(height, width)
        ):
            raise _unsupported(f"the TIFF holds an array with {bands} bands", height, width)


def _strip_metadata(data: bytes, directory: _Directory) -> io.BytesIO:
    """Pillow stops reading a directory at a tag that points nowhere, and follows every other."""
    offset, count, entry = directory.offset, directory.count, directory.entry
    planes = directory.number(Tag.SamplesPerPixel, 1) != 1
    kept = []
    for tag, kind, length, value in directory.entries:
        size = length * _TYPE_BYTES.get(kind, 0)
        inside = size <= offset.size or offset.unpack(value)[0] + size <= len(data)
        if tag in _NEEDED and not inside:
            raise Unreadable(f"{CUT_SHORT}: its {TiffTags.lookup(tag).name} lies past its end")
        if tag == Tag.PlanarConfiguration:
            keep = planes  # for one channel it means nothing, but Pillow would ignore the depth
        elif tag == Tag.Orientation:
            keep = inside and length == 1
        else:
            keep = tag in _NEEDED or (tag == Tag.InterColorProfile and inside)
        if keep:
            kept.append(entry.pack(tag, kind, length, value))

    file = io.BytesIO(data)
    file.seek(directory.start)
    file.write(count.pack(len(kept)) + b"".join(kept) + offset.pack(0))
    file.seek(0)
    return file


def _explain_refusal(file: io.BytesIO, directory: _Directory) -> ValueError:
    file.seek(0)
    head = file.read(16)
    tags = ImageFileDirectory_v2(head if head.startswith(b"II+") else head[:8])
    file.seek(tags.next)
    tags.load(file)
    if not (tags.get(Tag.ImageWidth) and tags.get(Tag.ImageLength)):
        return Unreadable("states no width or height")
    if Tag.StripOffsets not in tags and Tag.TileOffsets not in tags:
        return Unreadable("has no pixel data")
    if (compression := tags.get(Tag.Compression, 1)) not in COMPRESSION_INFO:
        return _unsupported(f"the TIFF has compression {compression!r}", *directory.upright)
    bits, kind = tags.get(Tag.BitsPerSample, (1,))[0], tags.get(Tag.SampleFormat, (1,))[0]
    numbers = {1: "unsigned", _SIGNED: "signed", _FLOAT: "floating-point"}.get(kind, "other")
    order = "little" if head.startswith(b"II") else "big"
    return _unsupported(
        f"the TIFF has {tags.get(Tag.SamplesPerPixel, 1)} channel(s) of {bits}-bit {numbers} "
        f"samples ({order}-endian, photometric interpretation "
        f"{tags.get(Tag.PhotometricInterpretation)})",
        *directory.upright,
    )


def _unsupported(what: str, height: int, width: int) -> Unsupported:
    error = Unsupported.because(what, height, width)
    return Unsupported(f'{error}. To keep its bands and type, read it as Array("tif")', error.shape)
