"""The columns of a `Writer`: checked at each sample, and kept with its shard until the end."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardpipe.manifest.columns import (
    BUILT_IN,
    MAX_TEXT_BYTES,
    Column,
    Piece,
    assemble,
    cells_of,
    narrow_floats,
    to_python,
)
from shardpipe.manifest.indexing.shard_scan import ShardScan

_GIVEN = "="  # before its name among a scan's `values`, where all others begin with an extension
_KINDS = {bool: "true or false", int: "a number", float: "a number", str: "text"}
_EXACT = 1 << 53  # in a float


class _Seen(NamedTuple):
    """What a column has had so far, as far as that limits what else it can hold."""

    kind: str
    has_floats: bool = False
    low: int = 0
    high: int = 0


class ColumnRecorder:
    """For each sample: `check` its values, and `add` them once it is stored."""

    def __init__(self) -> None:
        self._seen: dict[str, _Seen] = {}
        self._checked: list[tuple[str, Any, _Seen | None]] = []
        self._values: defaultdict[str, list[tuple[int, Any]]] = defaultdict(list)

    def check(self, columns: Mapping[str, Any] | None) -> None:
        """Raises `ValueError` for a value that would keep its column from being stored."""
        if not isinstance(columns, Mapping | None):
            raise ValueError(f"columns is a dict of values by name, not {columns!r:.60}")
        self._checked = [self._check(*pair) for pair in (columns or {}).items()]

    def add(self, sample: int) -> None:
        """`sample` is its number in the shard."""
        for name, value, seen in self._checked:
            self._values[_GIVEN + name].append((sample, value))
            if seen:
                self._seen[name] = seen

    def move_to(self, scan: ShardScan) -> None:
        """At the end of each shard."""
        scan.values |= self._values
        self._values = defaultdict(list)

    def _check(self, name: str, value: Any) -> tuple[str, Any, _Seen | None]:
        if not isinstance(name, str) or not name or name in BUILT_IN:
            raise ValueError(
                f"a column's name is any text but {', '.join(BUILT_IN)}, which come from the "
                f"index itself, not {name!r:.60}"
            )
        if type(value) not in _KINDS:
            value = to_python(value.item() if _is_single(value) else value)
        if value is None or (isinstance(value, float) and value != value):
            return name, None, None
        if not (kind := _KINDS.get(type(value))):
            raise _misfit(name, f"takes a number, a boolean or a text, not {value!r:.40}")
        seen = self._seen.get(name) or _Seen(kind)
        if kind != seen.kind:
            raise _misfit(name, f"has had {seen.kind} so far, and this is {value!r:.40}")
        if isinstance(value, str) and len(value.encode(errors="surrogatepass")) > MAX_TEXT_BYTES:
            raise _misfit(name, f"takes up to {MAX_TEXT_BYTES} bytes. Store more as a member")
        if isinstance(value, float) and not seen.has_floats:
            seen = seen._replace(has_floats=True)
        elif isinstance(value, int) and not seen.low <= value <= seen.high:
            seen = _Seen(kind, seen.has_floats, min(seen.low, value), max(seen.high, value))
        else:
            return name, value, seen
        if not _has_exact_type(seen):
            raise _misfit(name, f"has no 64-bit type for both {value} and its earlier values")
        return name, value, seen


def given_columns(scan: ShardScan) -> Iterator[tuple[str, list[tuple[int, Any]]]]:
    """The name of each that was recorded in a shard, and its samples with their values."""
    for entry, pairs in scan.values.items():
        if entry.startswith(_GIVEN):
            yield entry.removeprefix(_GIVEN), pairs


def with_samples(scan: ShardScan, chosen: NDArray[np.bool_]) -> ShardScan:
    """With just the samples that `chosen` marks, and their recorded values."""
    if chosen.all():
        return scan
    numbers, values = (np.cumsum(chosen) - 1).tolist(), {}
    for entry, pairs in scan.values.items():
        if not entry.startswith(_GIVEN):
            values[entry] = pairs
        elif kept := [(numbers[sample], value) for sample, value in pairs if chosen[sample]]:
            values[entry] = kept
    return replace(scan.only(chosen.tolist()), values=values)


def gather_columns(scans: Iterable[tuple[str, ShardScan]]) -> dict[str, Column]:
    """Those that were recorded in some shards, for their manifest."""
    pieces: defaultdict[str, list[Piece]] = defaultdict(list)
    samples = 0
    for url, scan in scans:
        for name, pairs in given_columns(scan):
            pieces[name].append(_piece(name, url, samples, pairs))
        samples += len(scan.keys)
    return {name: narrow_floats(assemble(name, samples, own)) for name, own in pieces.items()}


def _piece(name: str, url: str, first: int, pairs: list[tuple[int, Any]]) -> Piece:
    numbers, values = zip(*pairs, strict=True)
    is_run = numbers[-1] + 1 == len(numbers)
    samples = slice(first, first + len(numbers)) if is_run else first + np.array(numbers)
    return Piece(samples, cells_of(name, values, lambda _: url), lambda _: url)


def _is_single(value: Any) -> bool:
    """Whether it is a tensor or an array with no axis."""
    return getattr(value, "shape", None) == () and not isinstance(value, np.generic)


def _has_exact_type(seen: _Seen) -> bool:
    if seen.has_floats:
        return max(-seen.low, seen.high) <= _EXACT
    return seen.low >= -(1 << 63) and seen.high < 1 << (63 if seen.low < 0 else 64)


def _misfit(name: str, cause: str) -> ValueError:
    return ValueError(f'the column "{name}" {cause}')
