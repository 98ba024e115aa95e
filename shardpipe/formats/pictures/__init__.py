"""A picture's bytes go in, and a Pillow image that is not yet loaded comes out, or else an error.

`Image.open` does not serve: it hides why a plug-in refused a file, and its limits can only be set
for the whole process. The plug-ins also parse all metadata and fail with it. So a format's module
hands its plug-in only what the pixels need. The image's `info` still has `exif` and `icc_profile`
where they are sound, and `depth` where the format has more than one.

common   the pixel limit, `Depth`, and the errors of these modules
header   the size and orientation alone, for indexing

avif, gif, jpeg, png, ppm, tiff and webp each open one format.
"""

import io
import re
import struct
from collections.abc import Callable

from PIL import Image
from PIL.BmpImagePlugin import BmpImageFile

from shardpipe.formats.pictures import avif, gif, jpeg, png, ppm, tiff, webp
from shardpipe.formats.pictures.common import (
    CUT_SHORT,
    TooLarge,
    Unreadable,
    Unsupported,
    check_size,
)
from shardpipe.storage.filetypes import HEAD_BYTES, identify

# Pillow knows many more, among them EPS, which runs an outside program.
_FORMATS: dict[str, tuple[bytes, Callable[[bytes], Image.Image]]] = {
    "JPEG": (rb"\xff\xd8(\xff|\Z)", jpeg.open_jpeg),
    "PNG": (rb"\x89PNG", png.open_png),
    "WebP": (rb"RIFF....WEBP", webp.open_webp),
    "GIF": (rb"GIF8[79]a", gif.open_gif),
    "TIFF": (rb"(II|MM)([*+]\0|\0[*+])", tiff.open_tiff),
    "BMP": (rb"BM(.{13}\0\0\0|.{0,15}\Z)", lambda data: BmpImageFile(io.BytesIO(data))),
    "AVIF": (rb"....ftyp(.{4}){0,16}avi[fs]", avif.open_avif),
    "PPM": (rb"P[1-6f](\s|\Z)", ppm.open_ppm),
}


def open_picture(data: bytes) -> Image.Image:
    """Raises `ValueError` if the header is unreadable, or the picture is past the limit.

    That is an `Unsupported` if the file is sound, and only of a kind that we do not decode.
    """
    for name, (signature, open_format) in _FORMATS.items():
        if re.match(signature, data, re.DOTALL):
            try:
                image = open_format(data)
            except (TooLarge, Unsupported, MemoryError):
                raise
            except Exception as error:  # each of Pillow's plug-ins fails in its own way
                raise ValueError(f"unreadable picture header: the {name} {_cause(error)}") from None
            check_size(*image.size)
            return image
    raise ValueError(f"unreadable picture header: {_what_else(data)}")


def _what_else(data: bytes) -> str:
    start = data[:HEAD_BYTES]
    if not start.strip(b"\0"):
        return "it starts with zeros, as after an interrupted copy" if data else "it is empty"
    if not (what := identify(start)):
        return f"it is in no known format, or is damaged: it starts with {start[:16]!r}"
    return f"it is {what.name}" + ", which must be converted first" * (what.kind == "picture")


def _cause(error: Exception) -> str:
    if isinstance(error, Unreadable):
        return str(error)
    out_of_bytes = isinstance(error.__cause__ or error, struct.error | IndexError)
    if out_of_bytes or re.search("[Tt]runcated|EOF", str(error)):
        return CUT_SHORT
    if "not identified" in str(error):  # Pillow's last check, of the size
        return "has a width or height of 0"
    return f"is damaged or of an unsupported kind ({error})"
