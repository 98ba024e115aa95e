"""NumPy's npy."""

import io
import math
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from shardpipe.codecs.base import Codec, Context, Shape, unreadable


class Array(Codec):
    """One array. An array of Python objects is a fault, since it would have to be unpickled."""

    name = "array"
    has_shape = stacks = maskable = True

    def probe(self, data: bytes) -> Shape:
        return _shape(data)

    def decode(self, data: bytes, context: Context) -> NDArray[Any]:
        with unreadable(self.name):
            return read_array(data)

    def stored_values(self, data: bytes) -> NDArray[Any]:
        values = self.decode(data, Context())
        if values.ndim not in (2, 3) or values.dtype.kind not in "biufc":
            raise ValueError(
                f"a mask is numbers with 2 or 3 axes, not {values.dtype} of shape {values.shape}"
            )
        return values


def read_array(data: bytes) -> NDArray[Any]:
    _shape(data)  # NumPy would first allocate whatever the header claims
    return np.lib.format.read_array(io.BytesIO(data), allow_pickle=False)


def read_header(file: IO[bytes]) -> tuple[Shape, np.dtype[Any]]:
    npy = np.lib.format
    with unreadable(".npy header"):  # the header is Python source, and so are its errors
        old = npy.read_magic(file) == (1, 0)
        shape, _, dtype = (npy.read_array_header_1_0 if old else npy.read_array_header_2_0)(file)
    if not all(0 <= side < 1 << 32 for side in shape):
        raise ValueError(f"unreadable .npy header: impossible shape {shape}")
    return shape, dtype


def _shape(data: bytes) -> Shape:
    shape, dtype = read_header(file := io.BytesIO(data))
    if not dtype.hasobject and math.prod(shape) * dtype.itemsize > len(data) - file.tell():
        raise ValueError(f"the array of shape {shape} is cut short")
    return shape
