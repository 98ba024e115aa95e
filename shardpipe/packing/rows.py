"""A sample for each row of the metadata, with the pictures, caption and label that it names."""

import json
import os
from pathlib import Path

from shardpipe.errors import describe
from shardpipe.formats.records import Record
from shardpipe.packing import columns
from shardpipe.packing.advice import advise
from shardpipe.packing.entry import Entry
from shardpipe.packing.files import Names
from shardpipe.packing.labels import Labels, column_labels, give_labels
from shardpipe.packing.pairs import Pairing
from shardpipe.packing.sample import Collection


def row_entries(
    root: Path,
    records: list[Record],
    pictures: list[str],
    picture_column: str,
    paired_columns: dict[str, Pairing],
    collection: Collection,
) -> tuple[list[Entry], list[Record]]:
    """The entries, and the row of each. A row that names a missing picture is a fault."""
    names, entries, kept, lost = Names(pictures), [], [], []
    unlisted = set(pictures)
    for record in records:
        given = [picture_column, *filter(record.text, paired_columns)]
        found = {name: path for name in given if (path := _find(root, names, record, name))}
        if missing := next((column for column in given if column not in found), None):
            cause = (
                f'its {missing}, "{record.text(missing) or ""}", is not a {collection.noun.one} in '
                "the folder."
            )
            collection.faults.append(describe(record.place, None, cause))
            lost.append(record)
            continue
        unlisted -= set(found.values())
        entry = Entry.of(found[picture_column])
        entry.members["json"] = json.dumps(record.columns).encode()
        for column in given[1:]:
            paired_columns[column].give(entry, found[column], collection)
        entries.append(entry)
        kept.append(record)

    numbers, classes = column_labels(kept + lost)  # a lost picture must not shift the classes
    give_labels(entries, numbers[: len(kept)])
    collection.classes = classes
    collection.advice += columns.label_advice(kept + lost, Labels(numbers, classes))
    collection.advice += columns.split_advice(kept)
    collection.ignored[f"{collection.noun.many} that the metadata does not list"] = list(unlisted)
    used = [picture_column, *paired_columns]
    collection.advice += columns.picture_advice(kept, unlisted, used, collection.noun)
    for column in paired_columns:
        collection.advice += advise(
            f'Rows with no value in the column "{column}"',
            [record.place for record in kept if not record.text(column)],
            "They were packed without that member.",
        )
    return entries, kept


def give_captions(entries: list[Entry], records: list[Record], column: str) -> None:
    for entry, record in zip(entries, records, strict=True):
        if (caption := record.text(column)) is not None:
            entry.members["txt"] = caption.encode(errors="surrogatepass")


def _find(root: Path, names: Names, record: Record, column: str) -> str | None:
    """The picture that a cell names, as a path from `root`."""
    typed = record.text(column) or ""
    spellings = (typed, typed.replace("\\", "/"))
    paths = (os.path.relpath(Path(record.file).parent / spelling, root) for spelling in spellings)
    return next(filter(None, map(names.find, paths)), None)
