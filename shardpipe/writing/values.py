"""A Python value to a member's bytes, in the form that its extension's codec reads back.

A value that would come back as another is refused. torch is imported only for a format that needs
it, so a program that writes images and arrays starts without it.
"""

import gzip
import io
import json
import os
import zipfile
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Any

import msgpack
import numpy as np
from numpy.typing import NDArray

from shardpipe.codecs.arrays import LONE_TENSOR
from shardpipe.codecs.table import listed_codec
from shardpipe.storage.compression import unzip_member
from shardpipe.writing.images import encode_image

_Encoder = Callable[[Any], bytes]

# What a library raises for a value that it cannot store.
_REFUSALS = TypeError, KeyError, RuntimeError, OverflowError, OSError


def encode(extension: str, value: Any) -> bytes:
    """Bytes stay as they are, and a path gives its file's. Raises `ValueError` for a misfit."""
    codec = listed_codec(extension := extension.lower())
    try:
        if isinstance(value, bytes | bytearray | memoryview | os.PathLike):
            data = Path(value).read_bytes() if isinstance(value, os.PathLike) else bytes(value)
            if codec.name in _UNPROBED:
                codec.check(unzip_member(extension, data))
            return data
        data = _encoder_of(extension)(value)
    except _REFUSALS as error:
        raise ValueError(str(error)) from None
    return gzip.compress(data, mtime=0) if extension.endswith(".gz") else data


def encode_tensor(value: Any, name: str = "tensor") -> bytes:
    """A safetensors file that is read back as the tensor itself, and not as a dict."""
    import safetensors.torch

    return safetensors.torch.save({name: as_plain_tensor(value)}, LONE_TENSOR)


def encode_json(value: Any, takes_arrays: bool = True) -> bytes:
    """An array in it becomes a list, and so loses its dtype."""
    return _JSON[takes_arrays].encode(value).encode()


def as_plain_tensor(value: Any) -> Any:
    """A tensor, an array or a number, in one piece of main memory."""
    from shardpipe.codecs.tensors import as_tensor

    tensor = value if _is_tensor(value) else as_tensor(_as_array(value))
    if not _is_tensor(tensor):
        raise ValueError(f"a tensor cannot hold {tensor.dtype}")
    return tensor.detach().cpu().resolve_conj().resolve_neg().contiguous()


@lru_cache(1024)
def _encoder_of(extension: str) -> _Encoder:
    codec, suffix = listed_codec(extension), extension.removesuffix(".gz").rpartition(".")[2]
    if codec.spatial and not codec.has_frames:
        return lambda value: _encode_image(suffix, value)
    return _ENCODERS.get(codec.name, _refuse_media if codec.needs_field else _refuse_unknown)


def _encode_image(suffix: str, value: Any) -> bytes:
    if _is_tensor(value):
        return encode_image(suffix, _as_array(value), channels_first=True)
    return encode_image(suffix, value, channels_first=False)


def _encode_text(value: Any) -> bytes:
    if not isinstance(value, str):
        raise _misfit("a str", value, "A whole number goes in .cls, and any other in .json")
    if "\0" in value:
        raise ValueError("text cannot hold NUL, by which readers tell UTF-16. Store it in .json")
    return value.encode()


def _encode_label(value: Any) -> bytes:
    number = value.item() if getattr(value, "shape", None) == () else value
    if isinstance(value, str):
        number = listed_codec("cls").decode_all([value.encode()])[0]
    if isinstance(number, float) and number.is_integer():
        number = int(number)
    if not (isinstance(number, int) and -(1 << 63) <= number < 1 << 63):
        raise ValueError(
            f"it takes a whole number of 64 bits, not {value!r:.40}. Use .json for that"
        )
    return b"%d" % number


def _encode_document(value: Any) -> bytes:
    if isinstance(value, str) and _is_document(value):  # webdataset would store it as it is
        raise ValueError(
            "this str is JSON already, and would be read back as text. Pass the dict or list "
            "itself, or the str's .encode()"
        )
    return encode_json(value)


def _is_document(text: str) -> bool:
    with suppress(ValueError, RecursionError):
        return isinstance(json.loads(text), dict | list)
    return False


def _encode_msgpack(value: Any) -> bytes:
    return bytes(msgpack.packb(value, default=_to_lists))


def _encode_npy(value: Any) -> bytes:
    array = _as_array(value)
    if array.dtype.kind in "biufc":
        return _npy_header(array.dtype.str, array.shape) + array.tobytes()
    np.save(file := io.BytesIO(), array, allow_pickle=False)
    return file.getvalue()


@lru_cache(1 << 13)  # tokens have a header for each length
def _npy_header(dtype: str, shape: tuple[int, ...]) -> bytes:
    header = {"descr": dtype, "fortran_order": False, "shape": shape}
    np.lib.format.write_array_header_1_0(file := io.BytesIO(), header)
    return file.getvalue()


def _encode_npz(value: Any) -> bytes:
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        for name, array in _by_name(value).items():
            archive.writestr(zipfile.ZipInfo(f"{name}.npy"), _encode_npy(array))  # with no date
    return file.getvalue()


def _encode_safetensors(value: Any) -> bytes:
    if not isinstance(value, Mapping):
        return encode_tensor(value)
    if "__metadata__" in value:
        raise ValueError('the format keeps the name "__metadata__" for itself. Choose another')
    import safetensors.torch

    # Copies, since the format refuses tensors that share memory.
    tensors = {name: as_plain_tensor(own).clone() for name, own in _by_name(value).items()}
    return safetensors.torch.save(tensors)


def _encode_tenbin(value: Any) -> bytes:
    from webdataset import tenbin

    arrays = value if isinstance(value, list | tuple) else [value]
    return bytes(tenbin.encode_buffer([np.array(_as_array(own), order="C") for own in arrays]))


def _refuse_media(value: Any) -> bytes:
    raise _misfit("a file's bytes or its Path", value, "Store frames or samples in .npy")


def _refuse_unknown(value: Any) -> bytes:
    way_out = "End the name in a format, as in NAME.txt, NAME.json or NAME.npy"
    raise _misfit("only bytes, since no format has that extension", value, way_out)


def _by_name(value: Any) -> Mapping[str, Any]:
    if not (isinstance(value, Mapping) and all(isinstance(name, str) for name in value)):
        raise _misfit("a dict of arrays by name", value, "A single one goes in .npy")
    return value


def _as_array(value: Any) -> NDArray[Any]:
    if type(value) is np.ndarray and not value.dtype.hasobject:
        return value
    if _is_tensor(value):
        try:
            return np.asarray(value.numpy(force=True))
        except TypeError as error:
            raise ValueError(f"NumPy cannot hold it ({error}). Use .safetensors") from None
    if np.ma.is_masked(value):
        raise ValueError("the array's mask would be lost. Store it apart, or call .filled()")
    array = np.asarray(value)
    if array.dtype.hasobject or (array.dtype.kind in "SU" and not isinstance(value, np.ndarray)):
        raise _misfit("an array, a tensor or a list of numbers", value, "Store others in .json")
    return _unrounded(value, array) if isinstance(value, list | tuple) else array


def _unrounded(numbers: Any, array: NDArray[Any]) -> NDArray[Any]:
    """NumPy makes floats of a list that has whole numbers on both sides of 2**63, as hashes are."""
    if array.dtype != np.float64 or not (np.abs(array) >= 1 << 53).any():
        return array
    given = [np.asarray(number).item() for number in np.array(numbers, object).flat]
    if all(isinstance(number, int) and number >= 0 for number in given):
        return np.array(given, np.uint64).reshape(array.shape)
    for number, stored in zip(given, array.ravel().tolist(), strict=True):
        if isinstance(number, int) and number != stored:
            raise ValueError(f"no type of array holds both {number} and the others. Use .json")
    return array


def _is_tensor(value: Any) -> bool:
    return hasattr(value, "detach") and hasattr(value, "shape")  # an open file has `detach` too


def _to_lists(value: Any) -> Any:
    if isinstance(value, Mapping):
        return dict(value)
    if hasattr(value, "tolist") and not isinstance(value, np.longdouble):
        return value.tolist()
    raise ValueError(f"it holds a {type(value).__name__}, which a document cannot")


def _to_number(value: Any) -> Any:
    if isinstance(value, np.number | np.bool_):
        return value.item()
    raise ValueError(f"it holds a {type(value).__name__}: give each array a name of its own")


def _misfit(wanted: str, value: Any, way_out: str) -> ValueError:
    return ValueError(f"it takes {wanted}, not this {type(value).__name__}. {way_out}")


_JSON = {True: json.JSONEncoder(default=_to_lists), False: json.JSONEncoder(default=_to_number)}
_ENCODERS: dict[str, _Encoder] = {  # by the codec's name
    "text": _encode_text,
    "label": _encode_label,
    "json": _encode_document,
    "msgpack": _encode_msgpack,
    "array": _encode_npy,
    "npz": _encode_npz,
    "safetensors": _encode_safetensors,
    "tenbin": _encode_tenbin,
}
_UNPROBED = "text", "label", "json", "msgpack", "tenbin"  # the index looks into all others
