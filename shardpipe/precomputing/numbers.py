"""What a record holds in binary: values that are single numbers, and the samples' hashes."""

import json
import zlib
from base64 import b64decode, b64encode
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import safetensors.torch
import torch
from numpy.typing import NDArray

from shardpipe.arrays import Flags
from shardpipe.decode.replay import AXES, VISIT
from shardpipe.manifest.held import SIZE_BYTES, Bytes, pad_members, sizes_in
from shardpipe.manifest.keys import Hashes
from shardpipe.precomputing.values import Computed, extensions_of
from shardpipe.selection.catalog import SIZES


def is_number(name: str, samples: Sequence[Computed]) -> bool:
    """Whether a value is a single number in some samples, and None in all others."""
    cells = [sample.cells.get(name, "") for sample in samples]
    return any(cell is not None for cell in cells) and not any(isinstance(c, str) for c in cells)


def hold(samples: Sequence[Computed], names: Sequence[str], with_sizes: bool) -> dict[str, str]:
    """A record's entry `held`, for the values with these names."""
    extensions = (extensions_of(name)[0] for name in names)
    members = {e: [sample.members.get(e, b"") for sample in samples] for e in extensions}
    if with_sizes and any(sizes := list(map(_size_keys, samples))):
        members[SIZES] = sizes
    return {extension: pack_rows(pad_members(own)) for extension, own in members.items()}


def pack_rows(rows: NDArray[Any]) -> str:
    """The first byte of every row, then the second and so on, since that compresses best."""
    rows = np.ascontiguousarray(rows, rows.dtype.newbyteorder("<"))
    table = (rows if rows.ndim > 1 else rows[:, None]).view(np.uint8)
    return b64encode(zlib.compress(table.T.tobytes(), 9)).decode()


def unpack_rows(text: str, count: int) -> Bytes:
    return _unpack(text).reshape(-1, count).T.copy()


def unpack_hashes(text: str) -> Hashes:
    return np.frombuffer(_unpack(text).reshape(8, -1).T.tobytes(), "<u8")


def read_numbers(padded: Bytes) -> Iterator[tuple[Flags, tuple[int, ...], list[Any]]]:
    """For each safetensors header among some rows: which have it, its shape, and their values."""
    sizes = sizes_in(padded)
    left = sizes > 0
    while left.any():
        row = left.argmax()
        end = SIZE_BYTES + int(sizes[row])
        try:
            (tensor,) = safetensors.torch.load(padded[row, SIZE_BYTES:end].tobytes()).values()
        except safetensors.SafetensorError as error:
            raise ValueError(error) from None
        start = end - tensor.element_size()
        alike = (padded[:, :start] == padded[row, :start]).all(axis=1)
        values = torch.frombuffer(bytearray(padded[alike, start:end].tobytes()), dtype=tensor.dtype)
        yield alike, tuple(tensor.shape), values.tolist()
        left &= ~alike


def _unpack(text: str) -> Bytes:
    try:
        return np.frombuffer(zlib.decompress(b64decode(text)), np.uint8)
    except zlib.error as error:
        raise ValueError(error) from None


def _size_keys(sample: Computed) -> bytes:
    """Nothing if the source has the same. Only a latent needs its visit repeated."""
    if sample.keeps_sizes:
        return b""
    sizes = json.loads(sample.members[SIZES])
    if not sizes.get(AXES):
        sizes.pop(VISIT, None)
    entries = (f"{json.dumps(name)}:{_in_fixed_width(value)}" for name, value in sizes.items())
    return f"{{{','.join(entries)}}}".encode()


def _in_fixed_width(value: Any) -> str:
    """As JSON in which two samples differ only where their digits do."""
    if isinstance(value, list):
        return f"[{','.join(map(_in_fixed_width, value))}]"
    return json.dumps(value).rjust(5)
