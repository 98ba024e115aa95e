"""The cells that become members: embedded files, whose bytes tell their format, and arrays."""

import io
import os
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple

import filetype
import numpy as np

from shardpipe.codecs.table import has_frames, is_recording, is_spatial
from shardpipe.packing.files import extension_of, read_file
from shardpipe.packing.rasters import NPY
from shardpipe.storage.address import is_remote, redact
from shardpipe.storage.compression import MAX_MEMBER_BYTES
from shardpipe.storage.filetypes import HEAD_BYTES, identify

Kind = Literal["image", "video", "audio"]
Place = tuple[str | int, ...]  # a column, and the names and positions that lead on from it

BINARY = "bin"  # the extension of bytes in no known format
IMAGE_FORMATS = ("jpg", "png", "webp", "avif", "tif", "bmp", "gif", "ppm", "pgm", "pbm")

# Formats that `filetype` does not know, or not in all their forms.
_SIGNATURES = {
    NPY: rb"\x93NUMPY",
    "pbm": rb"P[14]\s",
    "pgm": rb"P[25]\s",
    "ppm": rb"P[36]\s",
    "tif": rb"II[*+]\0|MM\0[*+]",
    "wav": rb"(RIFF|RF64)....WAVE",
    "mp3": rb"\xff[\xe2\xe3\xf2\xf3\xfa\xfb]",
    "mp4": rb"....ftyp(iso|mp4|avc1|dash|3g|MSNV|XAVC)",
}
_SIGNATURE = re.compile(
    b"|".join(b"(?P<%b>%b)" % (e.encode(), s) for e, s in _SIGNATURES.items()), re.S
)


class Embedded(NamedTuple):
    """A file in a cell. The library `datasets` may have stored its path alone."""

    data: bytes | None
    path: str | None

    def read(self, table: str, folders: Sequence[Path]) -> bytes:
        """A table may be anyone's, so a path is followed only into one of `folders`."""
        if self.data is not None:
            if len(self.data) > MAX_MEMBER_BYTES:
                raise ValueError(f"it is past the limit of {MAX_MEMBER_BYTES:,} bytes")
            return self.data
        path = self.path or ""
        starts = [*folders] if is_remote(table) else [Path(table).parent, *folders]
        for start in [] if is_remote(path) else starts:
            file = Path(os.path.abspath(start / path))
            if any(map(file.is_relative_to, folders)) and os.path.isfile(file):
                return read_file(file)
        raise ValueError(
            f"it holds no bytes but the path {redact(path)}, which is no file in the source's "
            "folder. Name a local folder that has such files with --images"
        )


def replace_files(value: Any, place: Place, replace: Callable[[Place, Embedded], Any]) -> Any:
    """A cell with each embedded file replaced, at whatever depth. An empty one is None."""
    if isinstance(value, bytes):
        return replace(place, Embedded(value, None)) if value else None
    if isinstance(value, list | tuple):
        return [replace_files(item, (*place, n), replace) for n, item in enumerate(value)]
    if not isinstance(value, dict):
        return value
    if "bytes" in value and value.keys() <= {"bytes", "path"}:
        data, path = value["bytes"], value.get("path")
        if isinstance(data, bytes | None) and isinstance(path, str | None):
            return replace(place, Embedded(data or None, path)) if data or path else None
    return {name: replace_files(item, (*place, name), replace) for name, item in value.items()}


def format_of(data: bytes) -> str:
    """The extension of an image, a clip, a recording or an array, and else `BINARY`."""
    if match := _SIGNATURE.match(data):
        return str(match.lastgroup)
    found = filetype.guess_extension(data[:8192]) or BINARY
    return "png" if found == "apng" else found if kind_of_format(found) else BINARY


def guess_format(file: Embedded) -> str:
    """Without opening a file that is only named."""
    named = extension_of(file.path or "")
    return format_of(file.data) if file.data else "tif" if named == "tiff" else named


def media_format(data: bytes, kind: Kind) -> str:
    """Of a file in a column of that kind. A container that may hold either is taken for sound."""
    found = format_of(data)
    if not kind_of_format(found):
        what = identify(data[:HEAD_BYTES])
        raise ValueError(
            f"it is {what.name if what else 'in no known format'}, and no {kind} that can be read"
        )
    return "m4a" if kind == "audio" and found in ("mp4", "mov") else found


def kind_of_format(extension: str) -> Kind | None:
    if is_spatial(extension):
        return "image"
    return "video" if has_frames(extension) else "audio" if is_recording(extension) else None


def may_hold_files(form: Any) -> bool:
    """Whether an Arrow type has bytes in it, or a place for them."""
    if hasattr(form, "storage_type"):
        return str(form) != "extension<arrow.uuid>" and may_hold_files(form.storage_type)
    if hasattr(form, "index_type"):  # a dictionary
        return may_hold_files(form.value_type)
    inner = [form.field(number) for number in range(form.num_fields)]
    if not inner:
        return "binary" in str(form)
    names = {field.name for field in inner}
    return names == {"bytes", "path"} or any(may_hold_files(field.type) for field in inner)


def holds_numbers(form: Any, fixed: bool) -> bool:
    """Whether an Arrow type is numbers in lists, to any depth, and with `fixed` of set sizes."""
    form = getattr(form, "storage_type", form)
    if "list<" not in str(form) or not hasattr(form, "value_type"):
        return False
    inner = form.value_type
    is_number = re.fullmatch(r"u?int\d+|halffloat|float|double|bool", str(inner))
    return (hasattr(form, "list_size") or not fixed) and bool(
        is_number or holds_numbers(inner, fixed)
    )


def as_python(batch: Any) -> list[dict[str, Any]]:
    """The rows of a record batch. Times in nanoseconds, which Python lacks, become text."""
    for number, field in enumerate(batch.schema):
        if getattr(field.type, "unit", None) == "ns":
            batch = batch.set_column(number, field.name, batch.column(number).cast("string"))
    return list(batch.to_pylist())


def as_npy(cell: Any) -> bytes:
    """From an array of one row, whose type `holds_numbers`. It keeps that type of number."""
    if hasattr(cell, "to_numpy_ndarray"):  # Arrow's own tensor
        array = cell.to_numpy_ndarray()[0]
    else:
        values, shape = getattr(cell, "storage", cell), list[int]()
        while hasattr(values, "value_lengths"):
            lengths = set(values.value_lengths().to_pylist())
            if len(lengths) > 1 or None in lengths:
                raise ValueError("its lists differ in length, so it is no array")
            values, shape = values.flatten(), [*shape, max(lengths, default=0)]
        if values.null_count:
            raise ValueError("it has a null among its numbers")
        array = values.to_numpy(zero_copy_only=False).reshape(shape)
    np.save(file := io.BytesIO(), array, allow_pickle=False)
    return file.getvalue()
