"""The formats that hold several arrays in one member."""

import io
import zipfile
from typing import Any

from shardpipe.codecs.array import read_array
from shardpipe.codecs.base import Codec, Context, unreadable
from shardpipe.formats.limits import MAX_UNZIPPED_BYTES


class Npz(Codec):
    """NumPy's archive, as a dict of tensors. `numpy.load` would unpack any amount."""

    name = "npz"
    has_keys = True
    imports = ("shardpipe.codecs.tensors",)

    def decode(self, data: bytes, context: Context) -> dict[str, Any]:
        from shardpipe.codecs.tensors import as_tensor

        arrays = {}
        with unreadable(self.name), zipfile.ZipFile(io.BytesIO(data)) as archive:
            if (size := sum(entry.file_size for entry in archive.infolist())) > MAX_UNZIPPED_BYTES:
                raise ValueError(
                    f"it unzips to {size:,} bytes, past the limit of {MAX_UNZIPPED_BYTES:,}"
                )
            for entry in archive.infolist():
                # Only these two, and only when asked for a size, unpack no more than is stated.
                if entry.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
                    raise ValueError("it is not compressed as numpy.savez_compressed does it")
                with archive.open(entry) as file:
                    array = read_array(file.read(entry.file_size))
                arrays[entry.filename.removesuffix(".npy")] = as_tensor(array)
        return arrays


class Safetensors(Codec):
    """A safetensors file, as a dict of tensors."""

    name = "safetensors"
    has_keys = True
    imports = ("safetensors.torch",)

    def decode(self, data: bytes, context: Context) -> dict[str, Any]:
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
