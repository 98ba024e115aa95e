"""The formats that hold several arrays in one member."""

import io
import json
import math
import zipfile
from contextlib import suppress
from typing import Any

from shardpipe.codecs.array import read_array, read_header
from shardpipe.codecs.base import Codec, Context, Shape, unreadable
from shardpipe.formats.limits import MAX_UNZIPPED_BYTES

MAX_HEADER_BYTES = 1 << 16  # of an npy
LONE_TENSOR = {"shardpipe": "tensor"}  # the metadata of a safetensors file that `precompute` wrote
MAX_PROBED = 256  # arrays in an npz that has a shape in the index
MAX_SIDES = 64  # as in NumPy
# Only these two, and only when asked for a size, unpack no more than is stated.
_COMPRESSIONS = zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED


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
                return _main_shape([read_header(io.BytesIO(start))[0] for start in starts])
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
                    array = read_array(file.read(entry.file_size))
                arrays[entry.filename.removesuffix(".npy")] = as_tensor(array)
        return arrays


class Safetensors(Codec):
    """A safetensors file, as a dict of tensors. One that `precompute` wrote is just its tensor."""

    name = "safetensors"
    has_keys = has_tensors = True
    imports = ("safetensors.torch",)

    def probe(self, data: bytes) -> Shape:
        with suppress(ValueError), unreadable(self.name):
            header = _header(data)
            shapes = [tuple(own["shape"]) for key, own in header.items() if key != "__metadata__"]
            if all(map(_is_shape, shapes)):
                return _main_shape(shapes)
        return ()

    def decode(self, data: bytes, context: Context) -> Any:
        tensors = self.document(data, context)
        with unreadable(self.name):
            is_lone = len(tensors) == 1 and _header(data).get("__metadata__") == LONE_TENSOR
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


def _is_shape(sides: tuple[Any, ...]) -> bool:
    return len(sides) <= MAX_SIDES and all(type(n) is int and 0 <= n < 1 << 32 for n in sides)


def _main_shape(shapes: list[Shape]) -> Shape:
    """The index has room for one. A latent has more axes than the sizes that are kept beside it."""
    return max(shapes, key=lambda shape: (len(shape), math.prod(shape)), default=())


def _header(safetensors: bytes) -> Any:
    return json.loads(safetensors[8 : 8 + int.from_bytes(safetensors[:8], "little")])
