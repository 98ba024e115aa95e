"""Class numbers for images, from their folders or from a column of the metadata."""

import posixpath
import re
from collections.abc import Callable, Iterable, Sequence
from decimal import Decimal
from itertools import repeat
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from shardpipe.errors import ShardpipeError, printable
from shardpipe.manifest.records import Record, is_gap
from shardpipe.packing.files import FoundFile, as_utf8, list_class_folders
from shardpipe.packing.splits import IMAGE_WORDS, names_a_part, other_splits, split_in
from shardpipe.packing.spool import Spool
from shardpipe.storage.locations.splits import words

NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)(e[+-]?\d{1,3})?", re.I)


class ClassLabels(NamedTuple):
    """The classes of a list of images."""

    numbers: Sequence[int | None]  # one for each image
    classes: list[str]  # the name of each number, if they had names

    @classmethod
    def none(cls, count: int) -> "ClassLabels":
        return cls(Spool(repeat(None, count)), [])


def folder_labels(
    root: Path, output: Path, pictures: Sequence[str], others: Sequence[str]
) -> ClassLabels:
    """An image's class is its folder, at the first level where the images part ways.

    A class that has no image, or a folder only in another split, keeps its number, so that
    splits which are packed apart agree.
    """
    folders = Spool(map(posixpath.dirname, pictures))
    shared = PurePosixPath(posixpath.commonpath(set(folders))).parts

    def names_at(depth: int) -> Sequence[str]:
        return Spool("".join(folder.split("/")[depth : depth + 1]) for folder in folders)

    def classes_in(parent: str) -> set[str]:
        theirs = [list_class_folders(other, output) for other in other_splits(root / parent)]
        return _with_other_splits(list_class_folders(root / parent, output), theirs)

    names, none = names_at(len(shared)), ClassLabels.none(len(pictures))
    if len(filled := set(names) - {""}) > 1:
        is_layout = all(map(names_a_part, filled)) and any(
            IMAGE_WORDS & {*words(n)} for n in filled
        )
        return none if is_layout else _number_classes(names, classes_in("/".join(shared)))

    # One folder has all the images. It is a class if those beside it lack captions too, which
    # tells `cat` and an empty `dog` from `images` and `labels`.
    for depth, name in enumerate(shared):
        parent = "/".join(shared[:depth])
        beside = classes_in(parent) - {name}
        inside = tuple(posixpath.join(parent, other, "") for other in beside)
        is_class = not (split_in(name) or names_a_part(name))
        if beside and is_class and not any(n.startswith(inside) for n in others):
            return _number_classes(names_at(depth), beside)
    return none


def column_labels(
    records: Sequence[Record], elsewhere: Callable[[], Iterable[Sequence[Record]]]
) -> ClassLabels:
    """Whole numbers stay as they are, and names are numbered. Scores are no classes.

    `elsewhere` reads the tables of the other splits.
    """
    texts = Spool(record.text("label") or "" for record in records)
    numbers = Spool(filter(NUMBER.fullmatch, texts))
    names = Spool(text for text in texts if not (is_gap(text) or NUMBER.fullmatch(text)))
    if names and numbers:
        odd, usual = sorted((names, numbers), key=len)
        raise ShardpipeError(
            printable(
                f'{records[texts.index(odd[0])].place}: the label "{odd[0]}" is among labels '
                f'such as "{usual[0]}". Labels are all numbers, which stay as they are, or all '
                "names, which are numbered. Correct the cell, leave it empty for no label, or "
                "start every label with a letter."
            )
        )
    if names:
        theirs = [{row.text("label") or "" for row in table} - {""} for table in elsewhere()]
        return _number_classes(texts, _with_other_splits(set(texts), theirs))
    # A data frame writes 3.0 as soon as its column has a gap.
    if all(map(_is_class_number, map(Decimal, numbers))):
        return ClassLabels(
            Spool(None if is_gap(text) else int(Decimal(text)) for text in texts), []
        )
    return ClassLabels.none(len(texts))


def give_label(entry: FoundFile, number: int | None) -> FoundFile:
    if number is not None:
        entry.members["cls"] = b"%d" % number
    return entry


def _is_class_number(value: Decimal) -> bool:
    return abs(value) < 2**63 and value == int(value)


def _with_other_splits(classes: set[str], others: list[set[str]]) -> set[str]:
    """A split that shares no class, such as a test set in one folder `images`, adds none."""
    while more := [names for names in others if names & classes and not names <= classes]:
        classes = classes.union(*more)
    return classes


def _number_classes(names: Sequence[str], unused: Iterable[str] = ()) -> ClassLabels:
    """In sorted order, as torchvision numbers them."""
    classes = sorted({*names, *unused} - {""})
    numbers = {name: number for number, name in enumerate(classes)}
    return ClassLabels(Spool(map(numbers.get, names)), list(map(as_utf8, classes)))
