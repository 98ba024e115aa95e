"""Members that are not pictures. Nothing is unpickled: unknown kinds stay bytes."""

import io
import json
import re
import zipfile
from collections.abc import Callable
from typing import Any

import msgpack
import numpy as np
import safetensors.torch
import torch
from numpy.typing import NDArray
from webdataset import tenbin

from shardpipe.formats.probe import MAX_UNZIPPED_BYTES, array_shape


def decode_value(kind: str, data: bytes) -> Any:
    """Damage is a `ValueError`."""
    try:
        return _DECODERS[kind](data)
    except MemoryError:
        raise
    except Exception as error:  # each library fails in its own way
        if kind in ("text", "label", "json"):  # these say it themselves
            raise
        raise ValueError(f"unreadable {kind}: {str(error) or type(error).__name__}") from None


def as_tensor(array: NDArray[Any]) -> Any:
    """A tensor, unless torch has no type for the array's values."""
    if array.dtype.kind not in "biufc" or array.dtype.char in "gG":  # long doubles
        return array
    return torch.from_numpy(np.require(array, array.dtype.newbyteorder("="), ["C", "W"]))


def _text(data: bytes) -> str:
    try:
        text = data.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise ValueError(f"text is not UTF-8 (at byte {error.start:,})") from None
    if "\0" in text:
        raise ValueError("text is not UTF-8 (it has NUL bytes, as UTF-16 does)")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _label(data: bytes) -> int:
    text = _text(data)
    # "3.0" is how a column of floats saves a 3. int() alone would also read "1_2", as 12.
    match = re.fullmatch(r"([+-]?\d{1,19})(\.0{1,2})?", text.strip())
    if not match or not -(1 << 63) <= int(match[1]) < 1 << 63:
        raise ValueError(f"label {text[:40]!r} is not a whole number of 64 bits")
    return int(match[1])


def _json(data: bytes) -> Any:
    try:
        return json.loads(data)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"not JSON ({error})") from None


def _array(data: bytes) -> Any:
    array_shape(data)  # NumPy would first allocate whatever the header claims
    return as_tensor(np.lib.format.read_array(io.BytesIO(data), allow_pickle=False))


def _npz(data: bytes) -> dict[str, Any]:
    """`numpy.load` would unpack any amount."""
    arrays = {}
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        if (size := sum(entry.file_size for entry in archive.infolist())) > MAX_UNZIPPED_BYTES:
            raise ValueError(
                f"it unzips to {size:,} bytes, past the limit of {MAX_UNZIPPED_BYTES:,}"
            )
        for entry in archive.infolist():
            # Only these two, and only when asked for a size, unpack no more than is stated.
            if entry.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
                raise ValueError("it is not compressed as numpy.savez_compressed does it")
            with archive.open(entry) as file:
                arrays[entry.filename.removesuffix(".npy")] = _array(file.read(entry.file_size))
    return arrays


_DECODERS: dict[str, Callable[[bytes], Any]] = {
    "text": _text,
    "label": _label,
    "json": _json,
    "msgpack": lambda data: msgpack.unpackb(data, strict_map_key=False),
    "tenbin": lambda data: tenbin.read(io.BytesIO(data)),  # decode_buffer follows negative sizes
    "array": _array,
    "npz": _npz,
    "safetensors": lambda data: dict(sorted(safetensors.torch.load(data).items())),
    "bytes": bytes,
}
