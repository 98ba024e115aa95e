"""The rows of a folder's metadata table: a sample for each, with its caption and its columns."""

import json
import os
import posixpath
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import Any

from shardpipe.arrays import chunks_of
from shardpipe.errors import ShardpipeError, abridge, describe, printable
from shardpipe.manifest.columns import BUILT_IN, MAX_TEXT_BYTES, Piece, assemble, cells_of
from shardpipe.manifest.records import Record, iterate_records, same_column, values_of
from shardpipe.packing.collection import Collection, Members, SourceOptions, note_count
from shardpipe.packing.files import FoundFile, NameMatcher, as_utf8
from shardpipe.packing.labels import ClassLabels, column_labels
from shardpipe.packing.pairs import Pairing
from shardpipe.packing.splits import other_splits
from shardpipe.packing.spool import HELD, Lookup, Spool

METADATA_NAMES = ("metadata.jsonl", "metadata.csv", "metadata.parquet")
PICTURE_COLUMN = "file_name"

FOLDER, LABEL = "folder", "cls"

CAPTION_COLUMNS = ("text", "caption", "prompt")

# How a data frame writes a list or a dict to a CSV.
_WRITTEN_OUT = re.compile(r"""\[(\s*['"].*['"]\s*|[\d\s.,-]*)\]|\{\s*['"].*:.*\}""", re.S)


def read_metadata(root: Path, tables: list[str], options: SourceOptions) -> Sequence[Record] | None:
    """The rows of all metadata files, or None if there is no such file."""
    read = partial(_read_table, options=options)
    if options.metadata:
        if not options.metadata.is_file():
            raise ShardpipeError(printable(f"--metadata {options.metadata} is no file."))
        return Spool(read(options.metadata))
    if len(set(map(posixpath.dirname, tables))) < len(tables):
        raise ShardpipeError(
            f"A folder has two metadata files. Keep one, or name it with --metadata: "
            f"{abridge(tables)}."
        )
    if tables:
        return Spool(record for table in tables for record in read(root / table))
    if options.caption_column or options.picture_column:
        flag = "--caption-column" if options.caption_column else "--picture-column"
        raise ShardpipeError(
            f"{flag} needs a {' or '.join(METADATA_NAMES[:2])} in the folder, or --metadata."
        )
    return None


def row_entries(
    root: Path,
    records: Sequence[Record],
    labels: Sequence[int | None],
    pictures: Sequence[str],
    others: Sequence[str],
    elsewhere: Iterable[str],
    picture_column: str,
    caption: str | None,
    paired_columns: dict[str, Pairing],
    collection: Collection,
) -> tuple[Sequence[FoundFile], Sequence[Record]]:
    """The entries, and the row of each. A row that names a missing image is a fault.

    `elsewhere` are the images that only rows of other splits name.
    """
    names, entries, kept = NameMatcher(pictures), Spool[FoundFile](), Spool[Record]()
    partners = NameMatcher(chain(pictures, others)) if paired_columns else names
    listed = Spool[str]()
    for record, label in zip(records, labels, strict=True):
        given = [picture_column, *filter(record.text, paired_columns)]
        found = {
            name: path
            for name in given
            if (
                path := _find_image(
                    root, partners if name in paired_columns else names, record, name
                )
            )
        }
        if missing := next((column for column in given if column not in found), None):
            cause = (
                f'its {missing}, "{record.text(missing) or ""}", is not a {collection.noun.one} in '
                "the folder."
            )
            collection.faults.append(describe(record.place, None, cause))
            continue
        listed.extend(found.values())
        entry = FoundFile.of(found[picture_column])
        entry.members.update(row_members(record, caption, label))
        for column in given[1:]:
            paired_columns[column].give(entry, found[column], collection)
        entries.append(entry)
        kept.append(record)

    known = Lookup.of(chain(listed, elsewhere))
    unlisted = Spool(name for name in pictures if name not in known)
    collection.ignored[f"{collection.noun.many} that the metadata does not list"] = unlisted
    for column in paired_columns:
        collection.advice += note_count(
            f'Rows with no value in the column "{column}"',
            (record.place for record in kept if not record.text(column)),
            "They were packed without that member.",
        )
    return entries, kept


def row_pictures(root: Path, records: Sequence[Record], column: str) -> Sequence[str]:
    """What each row calls its image, as a path from `root`, whether that is there or not."""
    return Spool(
        _path_from_root(root, row, (row.text(column) or "").replace("\\", "/")) for row in records
    )


def row_labels(records: Sequence[Record], options: SourceOptions) -> ClassLabels:
    """The classes in the column `label`, numbered together with those of the other splits."""

    def read_other_splits() -> list[Sequence[Record]]:
        tables: list[Sequence[Record]] = []
        for file in dict.fromkeys(record.file for record in records):
            for path in other_splits(Path(file)):
                with suppress(ShardpipeError):  # it is no table of images
                    tables.append(Spool(_read_table(path, options)))
        return tables

    if _find_list_cell(records, "label"):  # lists are no classes
        return ClassLabels.none(len(records))
    return column_labels(records, read_other_splits)


def caption_column(records: Sequence[Record], wanted: str | None) -> str | None:
    """`wanted` is the value of --caption-column, which is empty for no caption."""
    columns = column_names(records)
    names = CAPTION_COLUMNS if wanted is None else filter(None, [wanted])
    found = [name for name in names if any(same_column(name, column) for column in columns)]
    if wanted and not found:
        raise ShardpipeError(f"The metadata has no column {wanted!r}, only {abridge(columns)}.")
    if len(found) > 1:
        raise ShardpipeError(
            f"The caption could be the column {' or '.join(found)}. Pick one with --caption-column."
        )
    if found and (record := _find_list_cell(records, found[0])):
        raise ShardpipeError(
            printable(
                f'{record.place}: its "{found[0]}" is a list or an object, and a caption is one '
                "text. Repeat the row for each caption, or pass --caption-column '' to keep the "
                "column in the json alone."
            )
        )
    return found[0] if found else None


def row_members(record: Record, caption: str | None, label: int | None) -> Members:
    """What a row adds to its files. `caption` is the column of that."""
    members = {"json": json.dumps(record.columns).encode()}
    if caption and (text := record.text(caption)) is not None:
        members["txt"] = text.encode(errors="surrogatepass")
    if label is not None:
        members[LABEL] = b"%d" % label
    return members


def column_name(name: str) -> str:
    """What the manifest calls a column of the table."""
    return f"json_{name}" if name in (*BUILT_IN, FOLDER, LABEL) else name


def record_columns(
    pictures: Sequence[str], records: Sequence[Record], used: Sequence[str], collection: Collection
) -> None:
    """For a folder's samples. `used` are the metadata's columns of images and captions."""

    def record(name: str, values: Sequence[Any]) -> None:
        if all(map(is_short, values)):  # the others are in the json alone
            column = assemble(name, len(values), list(_as_pieces(name, values, pictures)))
            collection.columns[name] = column(slice(None))

    record(FOLDER, Spool(as_utf8(posixpath.dirname(picture)) for picture in pictures))
    for name in column_names(records):
        if not any(same_column(name, other) for other in used):
            try:
                record(column_name(name), values_of(records, name, Spool))
            except ShardpipeError:
                # JSON declares its types, so a column with several is sound, and stays in the json.
                if any(row.delimiter for row in records):
                    raise


def column_names(records: Sequence[Record]) -> list[str]:
    return list(dict.fromkeys(column for record in records for column in record.columns))


def _as_pieces(name: str, values: Sequence[Any], pictures: Sequence[str]) -> Iterator[Piece]:
    rest = iter(values)
    for rows in chunks_of(len(values), HELD):

        def origin(row: int, start: int = rows.start) -> str:
            return pictures[start + row]

        yield Piece(rows, cells_of(name, list(islice(rest, HELD)), origin), origin)


def _read_table(path: Path, options: SourceOptions) -> Iterator[Record]:
    column = options.picture_column or PICTURE_COLUMN
    way_out = "Name the column of the pictures with --picture-column."
    return iterate_records(str(path), lambda: path.open("rb"), column, way_out)


def _find_image(root: Path, names: NameMatcher, record: Record, column: str) -> str | None:
    """The image that a cell names, as a path from `root`."""
    typed = record.text(column) or ""
    spellings = (typed, typed.replace("\\", "/"))
    paths = (_path_from_root(root, record, spelling) for spelling in spellings)
    return next(filter(None, map(names.find, paths)), None)


def _path_from_root(root: Path, record: Record, typed: str) -> str:
    return os.path.relpath(os.path.join(os.path.dirname(record.file), typed) or os.curdir, root)


def _find_list_cell(records: Sequence[Record], column: str) -> Record | None:
    """The first whose cell is a list or an object. Text counts as one if most cells are like it."""
    spelt = Spool[Record]()
    for record in records:
        if isinstance(value := record.value(column), list | dict):
            return record
        if isinstance(value, str) and _WRITTEN_OUT.fullmatch(value.strip()):
            spelt.append(record)
    return spelt[0] if 2 * len(spelt) > len(records) else None


def is_short(value: object) -> bool:
    """Whether it fits a column of the manifest."""
    if isinstance(value, str):
        return len(value.encode(errors="surrogatepass")) <= MAX_TEXT_BYTES
    return not isinstance(value, list | dict)
