"""Members that are not pictures. Nothing is unpickled: unknown kinds stay bytes."""

import io
import json
from collections.abc import Callable
from typing import Any

import msgpack
import numpy as np
import torch
from numpy.typing import NDArray
from webdataset import tenbin


def decode_value(kind: str, data: bytes) -> Any:
    return _DECODERS[kind](data)


def as_tensor(array: NDArray[Any]) -> Any:
    """A tensor, unless torch has no type for the array's values."""
    if array.dtype.kind not in "biufc":
        return array
    return torch.from_numpy(np.require(array, array.dtype.newbyteorder("="), ["C", "W"]))


def _text(data: bytes) -> str:
    try:
        text = data.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise ValueError(f"text is not UTF-8 (at byte {error.start:,})") from None
    if "\0" in text:
        raise ValueError("text is not UTF-8 (it has NUL bytes, as UTF-16 does)")
    return text.replace("\r\n", "\n")


def _label(data: bytes) -> int:
    text = _text(data)
    try:
        return int(np.int64(text.strip()))
    except (ValueError, OverflowError):
        raise ValueError(f"label {text[:40]!r} is not a whole number of 64 bits") from None


def _json(data: bytes) -> Any:
    try:
        return json.loads(data)
    except ValueError as error:
        raise ValueError(f"not JSON ({error})") from None


_DECODERS: dict[str, Callable[[bytes], Any]] = {
    "text": _text,
    "label": _label,
    "json": _json,
    "msgpack": lambda data: msgpack.unpackb(data, strict_map_key=False),
    "tenbin": tenbin.decode_buffer,
    "array": lambda data: as_tensor(np.load(io.BytesIO(data), allow_pickle=False)),
    "bytes": bytes,
}
