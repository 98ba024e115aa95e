"""Columns from tables, joined to the samples by key. No shard is read."""

import re
from collections import Counter, defaultdict
from typing import Any

import numpy as np

from shardpipe.errors import ShardpipeError, abridge, printable, warn
from shardpipe.manifest.columns import BUILT_IN, MAX_TEXT_BYTES, Cells, Column, Piece, assemble
from shardpipe.manifest.indexing.join import EXAMPLES, unmatched
from shardpipe.manifest.indexing.table_files import Table, read_table
from shardpipe.manifest.keys import KeyIndex
from shardpipe.manifest.read import Ints, Manifest

RECORD = "the table"  # its name among a manifest's joins
MANY_TEXTS = 1 << 16  # distinct ones, past which a column of mostly such is left out


def table_columns(manifest: Manifest, urls: list[str]) -> tuple[dict[str, Column], dict[str, Any]]:
    """The columns, and a record of the keys that did not match."""
    join = _Join(manifest)
    for url in urls:
        join.add(read_table(url))
    record = join.record()
    for line in unmatched(RECORD, record):
        warn(line.replace(f'"{RECORD}"', RECORD))
    if join.passed:
        warn(
            "Columns of the table that hold long or unique texts, or lists, were not taken: "
            f"{abridge(sorted(join.passed))}."
        )
    return join.columns(), record


class _Join:
    """The rows of one table after another, given to the samples with their keys."""

    def __init__(self, manifest: Manifest) -> None:
        self._manifest, self._index = manifest, KeyIndex(manifest)
        self._example = manifest.keys(np.zeros(1, np.int64))[0]
        self._matched = np.zeros(len(manifest), np.bool_)
        self._pieces: defaultdict[str, list[Piece]] = defaultdict(list)
        self._rows, self._texts = 0, Counter[str]()
        self._strays, self._first_strays = 0, list[str]()
        self.passed: set[str] = set()

    def add(self, table: Table) -> None:
        rows, samples = self._find(table.keys)
        self._matched[samples] = True
        strays = np.setdiff1d(np.arange(len(table.keys)), rows)
        self._strays, self._rows = self._strays + len(strays), self._rows + len(table.keys)
        self._first_strays += [table.keys[n] for n in strays[: EXAMPLES - len(self._first_strays)]]

        samples = samples.astype(np.min_scalar_type(len(self._manifest)))
        for name, read in table.columns.items():
            if name in self.passed or (cells := read()) is None or self._is_bulky(name, cells):
                self.passed.add(name)
                self._pieces.pop(name, None)
                continue
            own = cells._replace(values=cells.values[rows], present=cells.present[rows])
            piece = Piece(samples, own, lambda row: self._manifest.name_of(samples[row]))
            self._pieces[name].append(piece)

    def record(self) -> dict[str, Any]:
        if not self._matched.any():
            theirs = abridge(self._first_strays, 3) or "no row"
            raise ShardpipeError(
                printable(
                    f'Cannot join the table: no key matches. The samples have keys such as "'
                    f'{self._example}", and the table has {theirs}.'
                )
            )
        lacking = np.flatnonzero(~self._matched)
        first = self._manifest.keys(lacking[:EXAMPLES])
        return {
            "samples without it": {"count": len(lacking), "first": first},
            "keys without a sample": {"count": self._strays, "first": self._first_strays},
        }

    def columns(self) -> dict[str, Column]:
        columns = {}
        for name, pieces in self._pieces.items():
            column = assemble(name, len(self._manifest), pieces)
            for samples, cells, origin in pieces:  # a key with two rows: the later has won
                differs = cells.present & (cells.array() != _as_given(column(samples), cells))
                if differs.any():
                    raise ShardpipeError(
                        printable(
                            f"The table has several rows for {origin(int(differs.argmax()))}, "
                            f'which differ in "{name}". Keep one.'
                        )
                    )
            columns[f"table_{name}" if name in BUILT_IN else name] = column
        return columns

    def _find(self, keys: list[str]) -> tuple[Ints, Ints]:
        """The row and the sample of every match. A spreadsheet drops a number's leading zeros."""
        rows, samples = self._index.find(keys)
        left = np.setdiff1d(np.arange(len(keys)), rows)
        if match := re.fullmatch(r"(\./)?(?:([0-9]+)|.*)", self._example, re.S):
            start, width = match[1] or "", len(match[2] or "")
            respelt = [start + _padded(keys[row], width) for row in left.tolist()]
            more, others = self._index.find(respelt)
            rows, samples = np.append(rows, left[more]), np.append(samples, others)
        return rows, samples

    def _is_bulky(self, name: str, cells: Cells) -> bool:
        if cells.labels is None:
            return False
        self._texts[name] += len(cells.labels)
        longest = np.diff(cells.labels.ends, prepend=0).max(initial=0)
        return bool(longest > MAX_TEXT_BYTES) or self._texts[name] > max(MANY_TEXTS, self._rows / 2)


def _padded(key: str, width: int) -> str:
    match = re.fullmatch(r"([0-9]+)(\.0)?", key)
    return match[1].zfill(width) if match and width else key


def _as_given(stored: Cells, given: Cells) -> Any:
    """Stored values, with gaps where a piece has them, so that both come as the same type."""
    return stored._replace(present=given.present).array()
