"""Columns from the samples' own members, such as "json.aesthetic" or "cls"."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from shardpipe.codecs.base import Context
from shardpipe.codecs.documents import PathNotFound, value_at
from shardpipe.codecs.table import codec_for
from shardpipe.errors import ShardpipeError, abridge, printable, warn
from shardpipe.manifest.columns import BUILT_IN, MAX_TEXT_BYTES, Column, Piece, assemble, cells_of
from shardpipe.manifest.indexing.shard_scan import ShardScan
from shardpipe.manifest.read import Manifest
from shardpipe.storage.address import safe_repr
from shardpipe.storage.compression import unzip_member
from shardpipe.storage.tar import TAR_BLOCK

_DOCUMENTS, _SINGLE_VALUES = ("json", "msgpack"), ("text", "label")  # kinds of member


class ColumnSource(NamedTuple):
    """Where a column's values are."""

    extension: str
    path: str  # into a document

    def __str__(self) -> str:
        return f"{self.extension}.{self.path}".rstrip(".")

    def in_own_tar(self, joins: Iterable[str]) -> "ColumnSource":
        """As a scan sees it: a parallel tar's members do not have its name in front."""
        name, _, rest = self.extension.partition(".")
        return ColumnSource(rest, self.path) if rest and name in joins else self


def parse_columns(columns: Any) -> dict[str, ColumnSource]:
    """Read the `columns` argument."""
    is_list = isinstance(columns, Iterable) and not isinstance(columns, str)
    texts = list(columns) if is_list else [columns]
    if not all(isinstance(text, str) for text in texts):
        raise ShardpipeError(f'columns is a list such as ["json.score"], not {safe_repr(columns)}.')
    parsed: dict[str, ColumnSource] = {}
    for text in texts:
        given, _, place = text.rpartition("=")
        source = _parse_source(place.strip(" ."))
        name = given.strip() or str(source).removesuffix(".gz").rpartition(".")[2]
        if name in BUILT_IN or parsed.get(name, source) != source:
            why = "comes from the index itself" if name in BUILT_IN else "is asked for twice"
            raise ShardpipeError(
                printable(f'The column "{name}" {why}. Name this one otherwise: my_{name}={place}')
            )
        parsed[name] = source
    return parsed


def values_in(data: bytes, extension: str, paths: Sequence[str]) -> list[Any]:
    """One member's value at each path, fit for JSON. A list holds why it is no value at all."""
    try:
        value = codec_for(extension).decode(unzip_member(extension, data), Context())
    except ValueError as error:
        return [[str(error)]] * len(paths)
    return [_value_at(value, path) for path in paths]


def member_columns(
    manifest: Manifest,
    scans: Iterable[tuple[str, ShardScan]],
    columns: dict[str, ColumnSource],
    joins: Iterable[str],
    skip_bad: bool,
) -> dict[str, Column]:
    """`scans` are those that the manifest was written from."""
    collectors = {
        name: _ColumnCollector(manifest, name, own, skip_bad) for name, own in columns.items()
    }
    for number, (_, scan) in enumerate(scans):
        for name, collector in collectors.items():
            collector.add(number, dict(scan.values.get(str(columns[name].in_own_tar(joins)), ())))
    return {name: collector.column() for name, collector in collectors.items()}


class _ColumnCollector:
    """Gives the values that the scans found, by offset, to the samples of their members."""

    def __init__(self, manifest: Manifest, name: str, source: ColumnSource, skip_bad: bool) -> None:
        if source.extension not in manifest.fields:
            raise ShardpipeError(
                printable(f'No sample has a .{source.extension}, wanted for the column "{name}". ')
                + f"The samples have {abridge(sorted(manifest.fields), 30)}."
            )
        self._manifest, self._name, self._source, self._skip_bad = manifest, name, source, skip_bad
        field = self._field = manifest.fields[source.extension]
        self._samples = np.arange(len(manifest)) if field.sample is None else field.sample
        shards = manifest.shard_numbers(self._samples) if field.shard is None else field.shard
        self._by_shard = np.argsort(shards, kind="stable")
        self._edges = np.append(0, np.bincount(shards, minlength=len(manifest.shards)).cumsum())
        self._pieces: list[Piece] = []
        self._faults: list[str] = []
        self._hint = ""  # of where the path leads nowhere

    def add(self, shard: int, by_offset: dict[int, Any]) -> None:
        rows = self._by_shard[self._edges[shard] : self._edges[shard + 1]]
        samples = self._samples[rows]
        values = [by_offset.get(n * TAR_BLOCK) for n in self._field.offset[rows].tolist()]

        def origin(row: int) -> str:
            return self._manifest.name_of(samples[row])

        for row, value in enumerate(values):
            if isinstance(value, dict):
                values[row], self._hint = None, value["missing"]
            elif isinstance(value, list):
                values[row] = None
                self._faults.append(f"{origin(row)}: {self._source}: {value[0]}")
        self._pieces.append(Piece(samples, cells_of(self._name, values, origin), origin))

    def column(self) -> Column:
        if faults := self._faults:
            text = printable(f'{len(faults):,} value(s) of "{self._name}" are unfit: {faults[0]}.')
            if not self._skip_bad:
                raise ShardpipeError(f"{text} With --skip-bad, they count as missing.")
            warn(f"{text} They count as missing.")
        if self._hint and not any(piece.cells.present.any() for piece in self._pieces):
            raise ShardpipeError(printable(f"No sample has {self._source}: {self._hint}."))
        return assemble(self._name, len(self._manifest), self._pieces)


def _parse_source(place: str) -> ColumnSource:
    parts = place.split(".")
    for count in range(1, len(parts) + 1):
        extension = ".".join(parts[:count]).lower()
        kind, rest = codec_for(extension).name, parts[count:]
        if (kind in _DOCUMENTS and rest[:1] != ["gz"]) or (kind in _SINGLE_VALUES and not rest):
            return ColumnSource(extension, ".".join(rest))
    raise ShardpipeError(
        printable(
            f'A column comes from a label, a text or a path into JSON, as "cls" or "json.score", '
            f'and "{place}" is none of these.'
        )
    )


def _value_at(value: Any, path: str) -> Any:
    try:
        value = value_at(value, path) if path else value
    except PathNotFound as error:
        return {"missing": str(error)[:200]}
    if isinstance(value, str) and len(value.encode(errors="surrogatepass")) > MAX_TEXT_BYTES:
        return [f"it is a text of over {MAX_TEXT_BYTES} bytes"]
    if not isinstance(value, bool | int | float | str | None):
        return [f"it is {value!r:.40}, and no single value"]
    return value
