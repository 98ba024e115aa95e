"""Columns from tables, joined to the samples by key. No shard is read."""

import os
import re
from collections import Counter, defaultdict
from typing import Any

import numpy as np

from shardpipe.errors import ShardpipeError, abridge, printable, warn
from shardpipe.manifest.columns import BUILT_IN, MAX_TEXT_BYTES, Cells, Column, Piece, assemble
from shardpipe.manifest.indexing.join import EXAMPLES, count_keys, unmatched
from shardpipe.manifest.indexing.table_files import Table, read_table
from shardpipe.manifest.keys import KeyIndex
from shardpipe.manifest.read import Manifest
from shardpipe.storage.address import is_remote

RECORD = "the table"  # its name among a manifest's joins
MANY_TEXTS = 1 << 16  # distinct ones, past which a column of mostly such is left out


def table_columns(manifest: Manifest, urls: list[str]) -> tuple[dict[str, Column], dict[str, Any]]:
    """The columns, and a record of the keys that did not match."""
    join = _Join(manifest)
    for url, within in zip(urls, join.scopes(urls), strict=True):
        join.add(url, read_table(url), within)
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
        self._matched = np.zeros(len(manifest), np.bool_)
        self._pieces: defaultdict[str, list[Piece]] = defaultdict(list)
        self._rows, self._texts = 0, Counter[str]()
        self._strays, self._first_strays = 0, list[str]()
        self._joined: set[str] = set()  # the columns of which some table has met a sample
        self._first_rows: dict[str, tuple[str, list[str]]] = {}  # of each: a table and some keys
        self.passed: set[str] = set()

    def scopes(self, urls: list[str]) -> list[range | None]:
        """For each table, the samples of the shard that it lies beside, or None for all."""
        manifest, ends = self._manifest, self._manifest.shard_samples.cumsum().tolist()
        shards = {
            _stem(shard.url): range(end - count, end)
            for shard, count, end, is_used in zip(
                manifest.shards, manifest.shard_samples, ends, manifest.shard_used, strict=True
            )
            if count or not is_used  # not the tars of a joined column
        }
        scopes = []
        for url in urls:
            stem = _stem(url)  # 00000.scores.csv is beside 00000.tar too
            while stem not in shards and (shorter := os.path.splitext(stem)[0]) != stem:
                stem = shorter
            scopes.append(shards.get(stem))
        # One table that is named like one of the shards may be for all, if keys say which is which.
        # A subset cannot tell whether they do.
        is_lone = len(set(scopes) - {None}) < 2 and not manifest.head.get("excluded")
        if is_lone and not self._index.repeated:
            return [None] * len(urls)
        return scopes

    def add(self, url: str, table: Table, within: range | None) -> None:
        if within is None and self._index.repeated:
            self._refuse_shared_keys(url, sorted(set(table.keys)))
        rows, samples = self._index.find(table.keys, within)
        self._matched[samples] = True
        strays = np.setdiff1d(np.arange(len(table.keys)), rows)
        self._strays, self._rows = self._strays + len(strays), self._rows + len(table.keys)
        self._first_strays += [table.keys[n] for n in strays[: EXAMPLES - len(self._first_strays)]]

        samples = samples.astype(np.min_scalar_type(len(self._manifest)))
        for name, read in table.columns.items():
            if len(rows):
                self._joined.add(name)
            self._first_rows.setdefault(name, (url, table.keys[:3]))
            if name in self.passed or (cells := read()) is None or self._is_bulky(name, cells):
                self.passed.add(name)
                self._pieces.pop(name, None)
                continue
            own = cells._replace(values=cells.values[rows], present=cells.present[rows])
            piece = Piece(samples, own, lambda row: self._manifest.name_of(samples[row]))
            self._pieces[name].append(piece)

    def record(self) -> dict[str, Any]:
        lost = [rows for name, rows in self._first_rows.items() if name not in self._joined]
        if lost or not self._matched.any():
            url, keys = lost[0] if lost else (RECORD, self._first_strays)
            raise ShardpipeError(
                printable(
                    f"Cannot join {url}: no key matches. The samples have "
                    f'keys such as "{self._index.example}", and the table has '
                    f"{abridge(keys, 3) or 'no row'}."
                )
            )
        return {
            "samples without it": count_keys(self._manifest, ~self._matched),
            "keys without a sample": {"count": self._strays, "first": self._first_strays},
        }

    def columns(self) -> dict[str, Column]:
        columns = {}
        for name, pieces in self._pieces.items():
            column = assemble(name, len(self._manifest), pieces)
            for samples, cells, origin in pieces:  # a key with two rows: the later has won
                given, stored = (own.array(cells.present) for own in (cells, column(samples)))
                differs = np.flatnonzero(cells.present)[given != stored]
                if len(differs):
                    raise ShardpipeError(
                        printable(
                            f"The table has several rows for {origin(int(differs[0]))}, "
                            f'which differ in "{name}". Keep one.'
                        )
                    )
            while name in BUILT_IN or name in columns:
                name = f"table_{name}"
            columns[name] = column
        return columns

    def _refuse_shared_keys(self, url: str, keys: list[str]) -> None:
        rows, samples = self._index.find(keys)
        if len(shared := np.flatnonzero(np.bincount(rows) > 1)):
            first, second = map(self._manifest.name_of, samples[rows == shared[0]][:2])
            raise ShardpipeError(
                printable(
                    f"A row of {url} may be for {first} or for {second}. Where shards share keys, "
                    "give --table one for each shard, beside it and with its name, as 00.parquet "
                    "is for 00.tar. Or add the values with Dataset.with_column()."
                )
            )

    def _is_bulky(self, name: str, cells: Cells) -> bool:
        if cells.labels is None:
            return False
        self._texts[name] += len(cells.labels)
        longest = np.diff(cells.labels.ends, prepend=0).max(initial=0)
        return bool(longest > MAX_TEXT_BYTES) or self._texts[name] > max(MANY_TEXTS, self._rows / 2)


def _stem(url: str) -> str:
    """A shard's or a table's place, without its ending, however the way to its folder is spelt."""
    if is_remote(url):
        url = url.partition("?")[0]
    else:
        url = os.path.join(os.path.realpath(os.path.dirname(url)), os.path.basename(url))
    return os.path.splitext(re.sub(r"(?i)(\.tar)\.\w+$", r"\1", url))[0]
