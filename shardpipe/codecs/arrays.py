"""Arrays: NumPy's npy, and the formats that hold several in one member."""

import io
import json
import math
import zipfile
from contextlib import suppress
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from shardpipe.codecs.base import Codec, Context, Shape, unreadable
from shardpipe.storage.compression import MAX_UNZIPPED_BYTES

MAX_HEADER_BYTES = 1 << 16  # of an npy
LONE_TENSOR = {"shardpipe": "tensor"}  # the metadata of a safetensors file that `precompute` wrote
MAX_PROBED = 256  # arrays in an npz that has a shape in the index
MAX_SIDES = 64  # as in NumPy
# Only these two, and only when asked for a size, unpack no more than is stated.
_COMPRESSIONS = zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED


class Array(Codec):
    """One array. An array of Python objects is a fault, since it would have to be unpickled."""

    name = "array"
    has_shape = stacks = maskable = True

    def probe(self, data: bytes) -> Shape:
        return _npy_shape(data)

    def decode(self, data: bytes, context: Context) -> NDArray[Any]:
        with unreadable(self.name):
            return _read_npy(data)

    def stored_values(self, data: bytes) -> NDArray[Any]:
        values = self.decode(data, Context())
        if values.ndim not in (2, 3) or values.dtype.kind not in "biufc":
            raise ValueError(
                f"a mask is numbers with 2 or 3 axes, not {values.dtype} of shape {values.shape}"
            )
        return values


class Npz(Codec):
    """NumPy's archive, as a dict of tensors. `numpy.load` would unpack any amount."""

    name = "npz"
    has_keys = has_tensors = True
    imports = ("shardpipe.codecs.tensors",)

    def probe(self, data: bytes) -> Shape:
        with suppress(ValueError), unreadable(self.name):
            archive = zipfile.ZipFile(io.BytesIO(data))
            entries = archive.infolist()
            if len(entries) <= MAX_PROBED and all(
                e.compress_type in _COMPRESSIONS for e in entries
            ):
                starts = (archive.open(entry).read(MAX_HEADER_BYTES) for entry in entries)
                return _main_shape([_read_npy_header(io.BytesIO(start))[0] for start in starts])
        return ()

    def decode(self, data: bytes, context: Context) -> dict[str, Any]:
        from shardpipe.codecs.tensors import as_tensor

        arrays = {}
        with unreadable(self.name), zipfile.ZipFile(io.BytesIO(data)) as archive:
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
    has_keys = has_tensors = True
    imports = ("safetensors.torch",)

    def probe(self, data: bytes) -> Shape:
        with suppress(ValueError), unreadable(self.name):
            header = _safetensors_header(data)
            shapes = [tuple(own["shape"]) for key, own in header.items() if key != "__metadata__"]
            if all(map(_is_shape, shapes)):
                return _main_shape(shapes)
        return ()

    def decode(self, data: bytes, context: Context) -> Any:
        tensors = self.document(data, context)
        with unreadable(self.name):
            is_lone = (
                len(tensors) == 1 and _safetensors_header(data).get("__metadata__") == LONE_TENSOR
            )
        return tensors.popitem()[1] if is_lone else tensors

    def document(self, data: bytes, context: Context) -> dict[str, Any]:
        import safetensors.torch

        with unreadable(self.name):
            return dict(sorted(safetensors.torch.load(data).items()))


class Tenbin(Codec):
    """webdataset's own format, as a list of NumPy arrays."""

    name = "tenbin"
    imports = ("webdataset.tenbin",)

    def decode(self, data: bytes, context: Context) -> Any:
        from webdataset import tenbin

        with unreadable(self.name):
            return tenbin.read(io.BytesIO(data))  # decode_buffer would follow negative sizes


def _read_npy(data: bytes) -> NDArray[Any]:
    _npy_shape(data)  # NumPy would first allocate whatever the header claims
    return np.lib.format.read_array(io.BytesIO(data), allow_pickle=False)


def _read_npy_header(file: IO[bytes]) -> tuple[Shape, np.dtype[Any]]:
    npy = np.lib.format
    with unreadable(".npy header"):  # the header is Python source, and so are its errors
        old = npy.read_magic(file) == (1, 0)
        shape, _, dtype = (npy.read_array_header_1_0 if old else npy.read_array_header_2_0)(file)
    if not all(0 <= side < 1 << 32 for side in shape):
        raise ValueError(f"unreadable .npy header: impossible shape {shape}")
    return shape, dtype


def _npy_shape(data: bytes) -> Shape:
    shape, dtype = _read_npy_header(file := io.BytesIO(data))
    if not dtype.hasobject and math.prod(shape) * dtype.itemsize > len(data) - file.tell():
        raise ValueError(f"the array of shape {shape} is cut short")
    return shape


def _is_shape(sides: tuple[Any, ...]) -> bool:
    return len(sides) <= MAX_SIDES and all(type(n) is int and 0 <= n < 1 << 32 for n in sides)


def _main_shape(shapes: list[Shape]) -> Shape:
    """The index has room for one. A latent has more axes than the sizes that are kept beside it."""
    return max(shapes, key=lambda shape: (len(shape), math.prod(shape)), default=())


def _safetensors_header(safetensors: bytes) -> Any:
    return json.loads(safetensors[8 : 8 + int.from_bytes(safetensors[:8], "little")])
