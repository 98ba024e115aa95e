"""Arrays: NumPy's npy, and the formats that hold several in one member."""

import io
import json
import math
import os
import sys
import threading
import zipfile
from contextlib import suppress
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardpipe.codecs.base import Codec, Context, Shape, as_value_error
from shardpipe.storage.compression import MAX_UNZIPPED_BYTES
from shardpipe.storage.stretches import Content

MAX_HEADER_BYTES = 1 << 16  # of an npy
LONE_TENSOR = {"shardpipe": "tensor"}  # the metadata of a safetensors file that `precompute` wrote
MAX_PROBED = 256  # arrays in an npz that has a shape in the index
MAX_SIDES = 64  # as in NumPy
# Only these two, and only when asked for a size, unpack no more than is stated.
_COMPRESSIONS = zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED

# NumPy parses a header with `ast`, which in Python 3.11 and 3.12 can fail if two threads do so at
# once. A fork waits for the lock, so that no child inherits it held.
_NPY_LOCK = threading.Lock()
os.register_at_fork(
    before=_NPY_LOCK.acquire, after_in_parent=_NPY_LOCK.release, after_in_child=_NPY_LOCK.release
)


class Npy(Codec):
    """One array. An array of Python objects is a fault, since it would have to be unpickled."""

    name = "array"
    has_shape = stacks = maskable = decodes_by_column = has_header = has_outline = True
    stretch_bytes = 16 << 10  # about a row of a large raster

    def probe(self, data: bytes) -> Shape:
        return _whole_npy_header(data).shape

    def outline(self, data: Content) -> tuple[Shape, bytes]:
        shape, _, dtype, size = _whole_npy_header(data)
        return shape, data[:size] if dtype.kind in "biufc" else b""

    def decode(self, data: bytes, context: Context) -> NDArray[Any]:
        with as_value_error(self.name):
            return _read_npy(data)

    def header_before_values(self, data: bytes) -> bytes | None:
        _, fortran, dtype, size = npy_header(data)
        return None if fortran or not dtype.isnative else data[:size]

    def stored_values(self, data: bytes) -> NDArray[Any]:
        return self.decode(data, Context())


class Npz(Codec):
    """NumPy's archive, as a dict of tensors. `numpy.load` would unpack any amount."""

    name = "npz"
    has_keys = has_tensors = decodes_by_column = True
    imports = ("shardpipe.codecs.tensors",)

    def probe(self, data: bytes) -> Shape:
        with suppress(ValueError), as_value_error(self.name):
            archive = zipfile.ZipFile(io.BytesIO(data))
            entries = archive.infolist()
            if len(entries) <= MAX_PROBED and all(
                e.compress_type in _COMPRESSIONS for e in entries
            ):
                starts = (archive.open(entry).read(MAX_HEADER_BYTES) for entry in entries)
                return _main_shape([npy_header(start).shape for start in starts])
        return ()

    def decode(self, data: bytes, context: Context) -> dict[str, Any]:
        from shardpipe.codecs.tensors import as_tensor

        arrays = {}
        with as_value_error(self.name), zipfile.ZipFile(io.BytesIO(data)) as archive:
            if (size := sum(entry.file_size for entry in archive.infolist())) > MAX_UNZIPPED_BYTES:
                raise ValueError(
                    f"it unzips to {size:,} bytes, past the limit of {MAX_UNZIPPED_BYTES:,}"
                )
            for entry in archive.infolist():
                if entry.compress_type not in _COMPRESSIONS:
                    raise ValueError("it is not compressed as numpy.savez_compressed does it")
                with archive.open(entry) as file:
                    array = _read_npy(file.read(entry.file_size))
                arrays[entry.filename.removesuffix(".npy")] = as_tensor(array)
        return arrays


class Safetensors(Codec):
    """A safetensors file, as a dict of tensors. One that `precompute` wrote is just its tensor."""

    name = "safetensors"
    has_keys = has_tensors = decodes_by_column = has_header = True
    imports = ("safetensors.torch",)

    def probe(self, data: bytes) -> Shape:
        with suppress(ValueError), as_value_error(self.name):
            header = _safetensors_header(data)
            shapes = [tuple(own["shape"]) for key, own in header.items() if key != "__metadata__"]
            if all(map(_is_shape, shapes)):
                return _main_shape(shapes)
        return ()

    def decode(self, data: bytes, context: Context) -> Any:
        tensors = self.document(data, context)
        with as_value_error(self.name):
            is_lone = (
                len(tensors) == 1 and _safetensors_header(data).get("__metadata__") == LONE_TENSOR
            )
        return tensors.popitem()[1] if is_lone else tensors

    def document(self, data: bytes, context: Context) -> dict[str, Any]:
        import safetensors.torch

        with as_value_error(self.name):
            return dict(sorted(safetensors.torch.load(data).items()))

    def header_before_values(self, data: bytes) -> bytes | None:
        return data[: _safetensors_start(data)] if sys.byteorder == "little" else None


class Tenbin(Codec):
    """webdataset's own format, as a list of NumPy arrays."""

    name = "tenbin"
    decodes_by_column = True
    imports = ("webdataset.tenbin",)

    def decode(self, data: bytes, context: Context) -> Any:
        from webdataset import tenbin

        with as_value_error(self.name):
            return tenbin.read(io.BytesIO(data))  # decode_buffer would follow negative sizes


class _NpyHeader(NamedTuple):
    shape: Shape
    fortran: bool  # whether the first axis is the quickest in memory
    dtype: np.dtype[Any]
    size: int  # in bytes


def view_npy(data: bytes) -> NDArray[Any]:
    """An npy of numbers, in the memory of its bytes."""
    shape, fortran, dtype, size = _whole_npy_header(data)
    if dtype.kind not in "biufc":
        raise ValueError(f"the array holds {dtype}, and not numbers")
    return np.ndarray(shape, dtype, data, size, order="F" if fortran else "C")


def _read_npy(data: bytes) -> NDArray[Any]:
    header = _whole_npy_header(data)  # NumPy would first allocate whatever the header claims
    if header.dtype.kind in "biufc" and data[6:8] in (b"\1\0", b"\2\0"):
        return np.ndarray(
            header.shape, header.dtype, data, header.size, order="F" if header.fortran else "C"
        ).copy("K")
    with _NPY_LOCK:  # the rarer types and versions, for which NumPy parses the header again
        return np.lib.format.read_array(io.BytesIO(data), allow_pickle=False)


def _whole_npy_header(data: Content) -> _NpyHeader:
    """That of an npy that is not cut short."""
    shape, _, dtype, size = header = npy_header(data)
    if not dtype.hasobject and math.prod(shape) * dtype.itemsize > len(data) - size:
        raise ValueError(f"the array of shape {shape} is cut short")
    return header


def npy_header(data: Content) -> _NpyHeader:
    start = 10 if data[6:8] == b"\1\0" else 12  # after the magic, the version and its own length
    return _parse_npy_header(data[: start + int.from_bytes(data[8:start], "little")])


@lru_cache(1 << 13)  # tokens have a header for each length
def _parse_npy_header(header: bytes) -> _NpyHeader:
    npy, file = np.lib.format, io.BytesIO(header)
    with _NPY_LOCK, as_value_error(".npy header"):  # it is Python source, and so are its errors
        read = (
            npy.read_array_header_1_0
            if npy.read_magic(file) == (1, 0)
            else npy.read_array_header_2_0
        )
        shape, fortran, dtype = read(file)
    if not all(0 <= side < 1 << 32 for side in shape):
        raise ValueError(f"unreadable .npy header: impossible shape {shape}")
    return _NpyHeader(shape, fortran, dtype, file.tell())


def _is_shape(sides: tuple[Any, ...]) -> bool:
    return len(sides) <= MAX_SIDES and all(type(n) is int and 0 <= n < 1 << 32 for n in sides)


def _main_shape(shapes: list[Shape]) -> Shape:
    """The index has room for one. A latent has more axes than the sizes that are kept beside it."""
    return max(shapes, key=lambda shape: (len(shape), math.prod(shape)), default=())


def _safetensors_header(safetensors: bytes) -> Any:
    return json.loads(safetensors[8 : _safetensors_start(safetensors)])


def _safetensors_start(safetensors: bytes) -> int:
    """Where the header ends, and the values begin."""
    return 8 + int.from_bytes(safetensors[:8], "little")
