"""The columns that go into the manifest: `folder`, `cls`, and the metadata's single values."""

import posixpath
from collections.abc import Sequence
from typing import Any

import numpy as np

from shardpipe.codecs.base import Context
from shardpipe.codecs.table import codec_for
from shardpipe.errors import ShardpipeError
from shardpipe.manifest.columns import (
    BUILT_IN,
    MAX_TEXT_BYTES,
    Column,
    Piece,
    assemble,
    cells_of,
)
from shardpipe.manifest.records import Record, same_column, values_of
from shardpipe.packing.columns import columns_of
from shardpipe.packing.files import as_utf8
from shardpipe.packing.sample import Collection, Members

FOLDER, LABEL = "folder", "cls"


def record_columns(
    pictures: list[str], records: list[Record], used: Sequence[str], collection: Collection
) -> None:
    """For a folder's samples. `used` are the metadata's columns of pictures and captions."""

    def record(name: str, values: list[Any]) -> None:
        if all(map(_is_short, values)):  # the others are in the json alone
            collection.columns[name] = cells_of(name, values, pictures.__getitem__)

    record(FOLDER, [as_utf8(posixpath.dirname(picture)) for picture in pictures])
    for name in columns_of(records):
        if not any(same_column(name, other) for other in used):
            is_taken = name in (*BUILT_IN, FOLDER, LABEL)
            try:
                record(f"json_{name}" if is_taken else name, values_of(records, name))
            except ShardpipeError:
                # JSON declares its types, so a column with several is sound, and stays in the json.
                if any(row.delimiter for row in records):
                    raise


def label_of(members: Members) -> int | None:
    if LABEL not in members:
        return None
    label: int = codec_for(LABEL).decode(members[LABEL], Context())
    return label


def columns_for(
    collection: Collection, keys: list[str], labels: dict[str, int | None]
) -> dict[str, Column]:
    """Those of the samples that were written, in their order."""
    numbers = {sample.key: number for number, sample in enumerate(collection.samples)}
    rows = np.array([numbers[key] for key in keys])
    found = {
        name: cells._replace(values=cells.values[rows], present=cells.present[rows])
        for name, cells in collection.columns.items()
    }
    if any(labels[key] is not None for key in keys):
        found.setdefault(LABEL, cells_of(LABEL, [labels[key] for key in keys], keys.__getitem__))
    return {
        name: assemble(name, len(keys), [Piece(slice(None), cells, keys.__getitem__)])
        for name, cells in found.items()
    }


def _is_short(value: object) -> bool:
    if isinstance(value, str):
        return len(value.encode(errors="surrogatepass")) <= MAX_TEXT_BYTES
    return not isinstance(value, list | dict)
