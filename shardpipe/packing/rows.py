"""A sample for each row of the metadata, with the pictures, caption and label that it names."""

import json
import os
from collections.abc import Sequence
from pathlib import Path

from shardpipe.errors import describe
from shardpipe.manifest.records import Record
from shardpipe.packing.advice import advise
from shardpipe.packing.entry import FoundFile
from shardpipe.packing.files import Names
from shardpipe.packing.labels import give_labels
from shardpipe.packing.pairs import Pairing
from shardpipe.packing.sample import Collection


def row_entries(
    root: Path,
    records: list[Record],
    labels: Sequence[int | None],
    pictures: list[str],
    picture_column: str,
    paired_columns: dict[str, Pairing],
    collection: Collection,
) -> tuple[list[FoundFile], list[Record]]:
    """The entries, and the row of each. A row that names a missing picture is a fault."""
    names, entries, kept = Names(pictures), [], []
    unlisted = set(pictures)
    for record, label in zip(records, labels, strict=True):
        given = [picture_column, *filter(record.text, paired_columns)]
        found = {name: path for name in given if (path := _find(root, names, record, name))}
        if missing := next((column for column in given if column not in found), None):
            cause = (
                f'its {missing}, "{record.text(missing) or ""}", is not a {collection.noun.one} in '
                "the folder."
            )
            collection.faults.append(describe(record.place, None, cause))
            continue
        unlisted -= set(found.values())
        entry = FoundFile.of(found[picture_column])
        entry.members["json"] = json.dumps(record.columns).encode()
        for column in given[1:]:
            paired_columns[column].give(entry, found[column], collection)
        give_labels([entry], [label])
        entries.append(entry)
        kept.append(record)

    collection.ignored[f"{collection.noun.many} that the metadata does not list"] = list(unlisted)
    for column in paired_columns:
        collection.advice += advise(
            f'Rows with no value in the column "{column}"',
            [record.place for record in kept if not record.text(column)],
            "They were packed without that member.",
        )
    return entries, kept


def row_pictures(root: Path, records: list[Record], column: str) -> list[str]:
    """What each row calls its picture, as a path from `root`, whether that is there or not."""
    return [_path(root, row, (row.text(column) or "").replace("\\", "/")) for row in records]


def give_captions(entries: list[FoundFile], records: list[Record], column: str) -> None:
    for entry, record in zip(entries, records, strict=True):
        if (caption := record.text(column)) is not None:
            entry.members["txt"] = caption.encode(errors="surrogatepass")


def _find(root: Path, names: Names, record: Record, column: str) -> str | None:
    """The picture that a cell names, as a path from `root`."""
    typed = record.text(column) or ""
    spellings = (typed, typed.replace("\\", "/"))
    paths = (_path(root, record, spelling) for spelling in spellings)
    return next(filter(None, map(names.find, paths)), None)


def _path(root: Path, record: Record, typed: str) -> str:
    return os.path.relpath(Path(record.file).parent / typed, root)
