"""TIFF, with the directory of its first page cut down to the tags that decide the pixels."""

import io
import struct

from PIL import Image, TiffTags
from PIL.ExifTags import Base as Tag
from PIL.TiffImagePlugin import COMPRESSION_INFO, ImageFileDirectory_v2, TiffImageFile

from shardpipe.formats.pictures.common import CUT_SHORT, Depth, Unreadable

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
_SIGNED, _FLOAT = 2, 3  # values of SampleFormat
# libtiff gives samples in this machine's byte order, and Pillow would swap these once more.
_NATIVE = {"I;16BS": "I;16NS", "I;32BS": "I;32NS", "F;32BF": "F;32NF"}


class _Tiff(TiffImageFile):
    """Pillow's TIFF reader, under our pixel limit instead of its own."""

    def load_prepare(self) -> None:
        """Take the memory here, since Pillow would first apply its own pixel limit."""
        size = self.tag_v2[Tag.ImageWidth], self.tag_v2[Tag.ImageLength]
        self.im = Image.new(self.mode, size).im
        super().load_prepare()


def open_tiff(data: bytes) -> Image.Image:
    file = _without_metadata(data)
    try:
        image = _Tiff(file)
    except SyntaxError as error:
        raise Unreadable(_why_refused(file, error)) from None
    tags = image.tag_v2
    bits, kind = tags.get(Tag.BitsPerSample, (1,))[0], tags.get(Tag.SampleFormat, (1,))[0]
    # With no such tag, Pillow takes white for zero up to 8 bits.
    white_is_zero = tags.get(Tag.PhotometricInterpretation, bits > 8) == 0
    image.info["depth"] = Depth.of_bits(
        1 if kind == _FLOAT else bits, kind == _SIGNED, white_is_zero
    )

    for number, tile in enumerate(image.tile):
        assert isinstance(tile.args, tuple)
        layout, *rest = tile.args
        if image.use_load_libtiff:
            layout = _NATIVE.get(layout, layout)
        elif bits == 16 and layout in image.getbands():  # one plane, which Pillow takes for 8-bit
            layout += ";16L" if data.startswith(b"II") else ";16B"
        image.tile[number] = tile._replace(args=(layout, *rest))
    return image


def _without_metadata(data: bytes) -> io.BytesIO:
    """Pillow stops reading a directory at a tag that points nowhere, and follows every other."""
    if data.startswith(b"MM\0+"):
        raise Unreadable("is a big-endian BigTIFF, which must be converted first")
    order, big = "<" if data.startswith(b"II") else ">", data.startswith(b"II+")
    codes = ("Q", "Q", "HHQ8s") if big else ("I", "H", "HHI4s")
    offset, count, entry = (struct.Struct(order + code) for code in codes)
    (start,) = offset.unpack_from(data, offset.size)
    if not start:
        raise Unreadable("has no directory, as when its writing was interrupted")
    first = start + count.size
    stop = first + entry.size * count.unpack_from(data, min(start, len(data)))[0]
    if stop > len(data):
        raise Unreadable(CUT_SHORT)

    entries = list(entry.iter_unpack(data[first:stop]))
    one = struct.pack(order + "H", 1)
    planes = any(tag == Tag.SamplesPerPixel and value[:2] != one for tag, _, _, value in entries)
    kept = []
    for tag, kind, length, value in entries:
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
    file.seek(start)
    file.write(count.pack(len(kept)) + b"".join(kept) + offset.pack(0))
    file.seek(0)
    return file


def _why_refused(file: io.BytesIO, error: SyntaxError) -> str:
    file.seek(0)
    head = file.read(16)
    tags = ImageFileDirectory_v2(head if head.startswith(b"II+") else head[:8])
    file.seek(tags.next)
    tags.load(file)
    if not (tags.get(Tag.ImageWidth) and tags.get(Tag.ImageLength)):
        return "states no width or height"
    if (compression := tags.get(Tag.Compression, 1)) not in COMPRESSION_INFO:
        return f"has compression {compression!r}, which is not supported"
    if Tag.StripOffsets not in tags and Tag.TileOffsets not in tags:
        return "has no pixel data"
    bits, kind = tags.get(Tag.BitsPerSample, (1,))[0], tags.get(Tag.SampleFormat, (1,))[0]
    numbers = {1: "unsigned", _SIGNED: "signed", _FLOAT: "floating-point"}.get(kind, "other")
    order = "little" if head.startswith(b"II") else "big"
    return (
        f"has {tags.get(Tag.SamplesPerPixel, 1)} channel(s) of {bits}-bit {numbers} samples "
        f"({order}-endian, photometric interpretation {tags.get(Tag.PhotometricInterpretation)}), "
        f"which is not supported ({error})"
    )
