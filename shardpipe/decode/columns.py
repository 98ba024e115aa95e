"""A job read and decoded a column at a time, with no object for each sample.

This serves jobs with no image and no transform of single samples. It reports nothing: if a row is
at fault, the job is made again by row, which names that row or replaces it.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import lru_cache, partial
from itertools import chain, compress
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from shardpipe.codecs.base import Codec, Context, Shape
from shardpipe.codecs.documents import Undecoded
from shardpipe.codecs.table import BYTES, codec_for, outside_windows
from shardpipe.codecs.tensors import as_tensor
from shardpipe.codecs.window import WINDOW
from shardpipe.decode.recipe import Recipe
from shardpipe.decode.replay import size_keys
from shardpipe.fields.base import WITH_LENGTHS
from shardpipe.job import RAW_KEY, ColumnRole, ColumnSpec, FieldMembers, Job, Rows
from shardpipe.stopwatch import Stage, timed
from shardpipe.storage.compression import unzip_member
from shardpipe.storage.reader import Reader
from shardpipe.storage.shard import Extents

_ROLES = ColumnRole.VALUE, ColumnRole.SIZES, ColumnRole.RAW
_NOT_VALUES = frozenset({"__key__", "__url__", "valid"})  # keys that a batch makes for itself
_UNDECODED = Undecoded()

Allocate = Callable[[int], NDArray[np.uint8]]
# Calls a function on slices that together cover members of these sizes, and gives its results.
Divide = Callable[[Callable[[slice], Any], Sequence[int]], Iterable[Any]]


class Columns(NamedTuple):
    """A job's decoded values, by batch key and in the batch's order."""

    values: dict[str, Any]  # one for each row
    stacked: dict[str, torch.Tensor]  # those that were read straight into their batch tensor


def loads_by_column(job: Job, recipe: Recipe) -> bool:
    """Whether each value of a job depends on nothing but its member's bytes."""
    rows = job.rows
    if recipe.transform or any(rows.sizes) or (recipe.valid_only and not all(job.valid)):
        return False
    if rows.windows and any(WINDOW in own.extensions for own in rows.columns.values()):
        return False  # that member is made from the row's window
    if job.packing and not _has_indexed_lengths(rows, recipe):
        return False
    if rows.own_columns and set(map(len, rows.own_columns)) != {len(rows.columns)}:
        return False
    return all(_is_plain(spec, members, recipe) for spec, members in rows.columns.items())


@timed(Stage.LOADING)
def load_columns(
    rows: Rows, recipe: Recipe, reader: Reader, allocate: Allocate, divide: Divide
) -> Columns | None:
    """None if anything at all goes wrong."""
    try:
        return _ColumnLoader(rows, recipe, reader, allocate, divide).load()
    except Exception:
        return None


def _has_indexed_lengths(rows: Rows, recipe: Recipe) -> bool:
    """Whether rows were packed by the shapes of the arrays that are read, and need no check."""
    name = recipe.measured or ""
    members, field = rows.columns.get(ColumnSpec(name)), recipe.fields.get(name)
    if not members or (field and not field.is_plain):
        return False
    return all(codec_for(own).is_probed for own in set(members.extensions) if own)


def _is_plain(spec: ColumnSpec, members: FieldMembers, recipe: Recipe) -> bool:
    codecs = _codecs_of(spec, members, recipe)
    if spec.role not in _ROLES or spec.name in _NOT_VALUES or not codecs:
        return False
    if spec.role is not ColumnRole.VALUE:
        return None not in members.extensions
    if recipe.collation(spec.name) in WITH_LENGTHS and spec.name not in recipe.blanks:
        return False  # which the first rows have yet to show
    field = recipe.fields.get(spec.name)
    is_measured_part = field and field.path and spec.name == recipe.measured
    if is_measured_part and any(codec_for(extension).has_tensors for extension in codecs):
        return False  # its shape is compared with that in the index
    return all(codec is BYTES or codec.decodes_by_column for codec in codecs.values())


def _codecs_of(spec: ColumnSpec, members: FieldMembers, recipe: Recipe) -> dict[str, Codec]:
    """By extension."""
    extensions = filter(None, set(members.extensions))
    if spec.role is ColumnRole.SIZES:
        return {extension: codec_for(extension) for extension in extensions}
    if spec.role is ColumnRole.RAW or not recipe.decode:
        return dict.fromkeys(extensions, _UNDECODED)
    return {e: outside_windows(recipe.codec(spec.name, e)) for e in extensions}


class _ColumnLoader:
    """The work on one job. Fields that name the same members share their reading."""

    def __init__(
        self, rows: Rows, recipe: Recipe, reader: Reader, allocate: Allocate, divide: Divide
    ) -> None:
        self._rows, self._recipe, self._reader = rows, recipe, reader
        self._allocate, self._divide = allocate, divide
        self._bytes: dict[tuple[str, tuple[bool, ...]], list[bytes]] = {}  # by extension and rows

    def load(self) -> Columns:
        rows, raw = self._rows, {}
        values: dict[str, Any] = {"source": rows.sources} if rows.sources else {}
        stacked = {}
        for spec in rows.own_columns[0] if rows.own_columns else rows.columns:
            members = rows.columns[spec]
            codecs = _codecs_of(spec, members, self._recipe)
            if spec.role is ColumnRole.RAW:
                raw[spec.name] = values[RAW_KEY] = self._decode(spec.name, members, codecs)
            elif spec.role is ColumnRole.SIZES:
                values |= _size_columns(self._decode(spec.name, members, codecs))
            elif (tensor := self._read_stacked(spec.name, members, codecs)) is not None:
                values[spec.name] = stacked[spec.name] = tensor
            else:
                values[spec.name] = self._decode(spec.name, members, codecs)
        if raw:
            values[RAW_KEY] = _by_row(raw)
        return Columns(values, stacked)

    def _decode(self, name: str, members: FieldMembers, codecs: dict[str, Codec]) -> list[Any]:
        """The value of each row. Members with one extension are decoded together."""
        values = {
            extension: self._decode_all(extension, codec, self._read(members, extension))
            for extension, codec in codecs.items()
        }
        if len(values) == 1 and None not in members.extensions:
            return list(*values.values())
        absent = partial(self._recipe.absent, name)
        return [next(values[own]) if own else absent() for own in members.extensions]

    def _decode_all(self, extension: str, codec: Codec, contents: list[bytes]) -> Iterator[Any]:
        def decode(part: slice) -> list[Any]:
            own = contents[part]
            if codec.unzips and extension.endswith(".gz"):
                own = [unzip_member(extension, data) for data in own]
            return [as_tensor(v) if isinstance(v, np.ndarray) else v for v in codec.decode_all(own)]

        if codec is _UNDECODED:
            return iter(contents)
        return chain.from_iterable(self._divide(decode, list(map(len, contents))))

    def _read(self, members: FieldMembers, extension: str) -> list[bytes]:
        """The bytes of the rows whose member has an extension."""
        extensions, contents = members
        has: tuple[bool, ...] = ()  # for all rows
        if extensions.count(extension) < len(extensions):
            has = tuple(own == extension for own in extensions)
        if not isinstance(contents, Extents):
            return list(compress(contents, has)) if has else contents
        if (key := (extension, has)) not in self._bytes:
            extents = Extents._make([*compress(own, has)] for own in contents) if has else contents
            read_all = self._reader.read_all
            parts = self._divide(lambda part: read_all(_cut(extents, part)), extents.sizes)
            self._bytes[key] = list(chain.from_iterable(parts))
        return self._bytes[key]

    def _read_stacked(
        self, name: str, members: FieldMembers, codecs: dict[str, Codec]
    ) -> torch.Tensor | None:
        """Arrays that all have the same header go from their files to the batch, with no copy."""
        (extensions, extents), (codec, *others) = members, set(codecs.values())
        if others or not codec.has_header or self._recipe.collation(name) not in (None, "stack"):
            return None
        if None in extensions or any(extension.endswith(".gz") for extension in codecs):
            return None
        if not isinstance(extents, Extents) or len(set(extents.sizes)) > 1:
            return None
        (data,) = self._reader.read_all(_cut(extents, slice(1)))
        header = codec.header_before_values(data)
        if not (header and (row := _row_after(header, len(data), codec))):
            return None
        dtype, shape = row
        memory = self._allocate(len(extensions) * (len(data) - len(header)))
        memory = memory.reshape(len(extensions), -1)

        def read(part: slice) -> bool:
            return self._reader.read_into(_cut(extents, part), header, memory[part])

        if not all(list(self._divide(read, extents.sizes))):
            return None
        return torch.from_numpy(memory).view(dtype).view(len(memory), *shape)


@lru_cache(256)
def _row_after(header: bytes, size: int, codec: Codec) -> tuple[torch.dtype, Shape] | None:
    """The type and shape of any member of `size` with this header, if the rest is one tensor."""
    value = codec.decode(header.ljust(size, b"\0"), Context())
    row = as_tensor(value) if isinstance(value, np.ndarray) else value
    is_the_rest = isinstance(row, torch.Tensor) and 0 < row.nbytes == size - len(header)
    return (row.dtype, tuple(row.shape)) if is_the_rest else None


def _cut(extents: Extents, part: slice) -> Extents:
    return Extents._make(own[part] for own in extents)


def _size_columns(records: list[Any]) -> dict[str, list[Any]]:
    """The size keys of records that all have the same ones."""
    names = size_keys(records[0]).keys()
    if len(set(map(tuple, records))) > 1 or _NOT_VALUES & names:
        raise ValueError("the records do not have the same size keys")
    columns = {name: [record[name] for record in records] for name in names}
    return {
        name: [tuple(value) if type(value) is list else value for value in column]
        for name, column in columns.items()
    }


def _by_row(columns: dict[str, list[bytes]]) -> list[dict[str, bytes]]:
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
