"""Columns from the samples' own members, such as "json.aesthetic" or "cls", and their windows."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from shardpipe.arrays import Ints
from shardpipe.codecs.base import Context
from shardpipe.codecs.documents import PathNotFound, value_at
from shardpipe.codecs.table import codec_for
from shardpipe.errors import ShardpipeError, abridge, printable, warn
from shardpipe.manifest.columns import BUILT_IN, MAX_TEXT_BYTES, Column, Piece, assemble, cells_of
from shardpipe.manifest.indexing.shard_scan import ShardScan
from shardpipe.manifest.read import Manifest
from shardpipe.manifest.windows.stored import BOUNDS, Form, WindowList, bounds_of, to_number
from shardpipe.storage.address import safe_repr
from shardpipe.storage.compression import unzip_member
from shardpipe.storage.tar import TAR_BLOCK

_DOCUMENTS, _SINGLE_VALUES = ("json", "msgpack"), ("text", "label")  # kinds of member
_WINDOWS = "[start, end]"  # after a path: a scan is to record the bounds of that list's items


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


def parse_windows(place: object) -> ColumnSource:
    """Read the `windows` argument."""
    if isinstance(place, str):
        with suppress(ShardpipeError):
            source = _parse_source(place.strip(" ."))
            if codec_for(source.extension).name in _DOCUMENTS:
                return source
    raise ShardpipeError(
        'windows is the path of a list in each sample\'s JSON, such as "json.scenes", not '
        f"{safe_repr(place)}. A table of windows goes to Dataset.windows()."
    )


def bounds_in(source: ColumnSource) -> ColumnSource:
    """What a scan must record for the windows at `source`."""
    return source._replace(path=source.path + _WINDOWS)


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
    for number, (_, scan) in enumerate(scans if columns else ()):
        for name, collector in collectors.items():
            collector.add(number, dict(scan.values.get(str(columns[name].in_own_tar(joins)), ())))
    return {name: collector.column() for name, collector in collectors.items()}


def member_windows(
    manifest: Manifest,
    scans: Iterable[tuple[str, ShardScan]],
    source: ColumnSource,
    joins: Iterable[str],
    skip_bad: bool,
) -> WindowList:
    """The same for the list at `source`."""
    collector = _WindowCollector(manifest, "windows", source, skip_bad)
    for number, (_, scan) in enumerate(scans):
        collector.add(number, dict(scan.values.get(str(bounds_in(source).in_own_tar(joins)), ())))
    return collector.windows()


class _Collector:
    """Gives the values that the scans found, by offset, to the samples of their members."""

    def __init__(self, manifest: Manifest, name: str, source: ColumnSource, skip_bad: bool) -> None:
        if source.extension not in manifest.fields:
            raise ShardpipeError(
                printable(f'No sample has a .{source.extension}, wanted for "{name}". ')
                + f"The samples have {abridge(sorted(manifest.fields), 30)}."
            )
        self._manifest, self._name, self._source, self._skip_bad = manifest, name, source, skip_bad
        field = self._field = manifest.fields[source.extension]
        self._samples = np.arange(len(manifest)) if field.sample is None else field.sample
        shards = manifest.shard_numbers(self._samples) if field.shard is None else field.shard
        self._by_shard = np.argsort(shards, kind="stable")
        self._edges = np.append(0, np.bincount(shards, minlength=len(manifest.shards)).cumsum())
        self._pieces: list[Any] = []  # one for each shard
        self._faults: list[str] = []
        self._hint = ""  # of where the path leads nowhere

    def add(self, shard: int, by_offset: dict[int, Any]) -> None:
        rows = self._by_shard[self._edges[shard] : self._edges[shard + 1]]
        samples = self._samples[rows]
        values = [by_offset.get(n * TAR_BLOCK) for n in self._field.offset[rows].tolist()]
        for row, value in enumerate(values):
            if isinstance(value, dict) and "missing" in value:
                values[row], self._hint = None, value["missing"]
            elif isinstance(value, list):
                values[row] = None
                sample = self._manifest.name_of(samples[row])
                self._faults.append(f"{sample}: {self._source}: {value[0]}")
        self._pieces.append(self._make_piece(samples, values))

    def _make_piece(self, samples: Ints, values: list[Any]) -> Any:
        raise NotImplementedError

    def _check(self, has_any: bool) -> None:
        if faults := self._faults:
            text = printable(f'{len(faults):,} value(s) of "{self._name}" are unfit: {faults[0]}.')
            if not self._skip_bad:
                raise ShardpipeError(f"{text} With --skip-bad, they count as missing.")
            warn(f"{text} They count as missing.")
        if self._hint and not has_any:
            raise ShardpipeError(printable(f"No sample has {self._source}: {self._hint}."))


class _ColumnCollector(_Collector):
    def column(self) -> Column:
        self._check(any(piece.cells.present.any() for piece in self._pieces))
        return assemble(self._name, len(self._manifest), self._pieces)

    def _make_piece(self, samples: Ints, values: list[Any]) -> Piece:
        def origin(row: int) -> str:
            return self._manifest.name_of(samples[row])

        return Piece(samples, cells_of(self._name, values, origin), origin)


class _WindowCollector(_Collector):
    def windows(self) -> WindowList:
        samples, counts, bounds = (np.hstack(own) for own in zip(*self._pieces, strict=True))
        self._check(bool(bounds.size))
        if np.isnan(bounds[:2]).any(axis=0).all():
            raise ShardpipeError(
                printable(f"No item of {self._source} has start and end as numbers of seconds, ")
                + "or start_frame and end_frame. If yours have other names, put them in a table "
                "for Dataset.windows()."
            )
        by_sample = np.zeros(len(self._manifest), np.int64)
        by_sample[samples] = counts
        if (samples[1:] < samples[:-1]).any():  # as joined members may be
            bounds = bounds[:, np.argsort(samples.repeat(counts), kind="stable")]
        return WindowList.of(Form(*self._source), by_sample, bounds)

    def _make_piece(self, samples: Ints, values: list[Any]) -> tuple[Ints, Ints, Any]:
        lists: list[Any] = [value["windows"] if value else [] for value in values]
        given = np.array([item for items in lists for item in items], np.float64)
        counts = np.array(list(map(len, lists)), np.int64)
        return samples, counts, bounds_of(given.reshape(-1, len(BOUNDS)).T)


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
    is_list, path = path.endswith(_WINDOWS), path.removesuffix(_WINDOWS)
    try:
        value = value_at(value, path) if path else value
    except PathNotFound as error:
        return {"missing": str(error)[:200]}
    if is_list and value is not None:
        if not isinstance(value, list):
            return [f"it is {value!r:.40}, and no list"]
        items = (item if isinstance(item, dict) else {} for item in value)
        return {"windows": [[to_number(item.get(name)) for name in BOUNDS] for item in items]}
    if isinstance(value, str) and len(value.encode(errors="surrogatepass")) > MAX_TEXT_BYTES:
        return [f"it is a text of over {MAX_TEXT_BYTES} bytes"]
    if not isinstance(value, bool | int | float | str | None):
        return [f"it is {value!r:.40}, and no single value"]
    return value
