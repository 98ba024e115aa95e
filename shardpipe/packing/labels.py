"""Class numbers for pictures, from their folders or from a column of the metadata."""

import posixpath
import re
from collections.abc import Callable, Iterable, Sequence
from decimal import Decimal
from pathlib import PurePosixPath
from typing import NamedTuple

from shardpipe.errors import ShardpipeError, printable
from shardpipe.formats.records import Record
from shardpipe.packing.entry import Entry

SPLITS = {"train", "training", "val", "valid", "validation", "dev", "eval", "test", "testing"}
NO_NUMBER = {"", "-", "na", "n/a", "#n/a", "nan", "none", "null"}
NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)(e[+-]?\d{1,3})?", re.I)


class Labels(NamedTuple):
    """The classes of a list of pictures."""

    numbers: Sequence[int | None]  # one for each picture
    classes: list[str]  # the name of each number, if they had names


def folder_labels(
    pictures: list[str], others: list[str], subfolders: Callable[[str], set[str]]
) -> Labels:
    """A picture's class is its folder, at the first level where the pictures part ways.

    A folder with no picture keeps its number, so that splits which are packed apart agree.
    """
    folders = [posixpath.dirname(name) for name in pictures]
    shared = PurePosixPath(posixpath.commonpath(folders)).parts

    def names_at(depth: int) -> list[str]:
        return ["".join(folder.split("/")[depth : depth + 1]) for folder in folders]

    names = names_at(len(shared))
    if len(set(names) - {""}) > 1:
        return _numbered(names, subfolders("/".join(shared)))

    # One folder has all the pictures. It is a class if those beside it lack captions too, which
    # tells `cat` and an empty `dog` from `images` and `labels`.
    for depth, name in enumerate(shared):
        parent = "/".join(shared[:depth])
        beside = subfolders(parent) - {name}
        inside = tuple(posixpath.join(parent, other, "") for other in beside)
        if beside and name.lower() not in SPLITS and not any(n.startswith(inside) for n in others):
            return _numbered(names_at(depth), beside)
    return Labels([None] * len(pictures), [])


def column_labels(records: list[Record]) -> Labels:
    """Whole numbers stay as they are, and names are numbered. Scores are no classes."""
    texts = [record.text("label") or "" for record in records]
    given = [text for text in texts if text.lower() not in NO_NUMBER]
    numbers = [text for text in given if NUMBER.fullmatch(text)]
    names = [text for text in given if not NUMBER.fullmatch(text)]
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
        return _numbered(texts)
    values = {text: Decimal(text) for text in set(numbers)}
    # A data frame writes 3.0 as soon as its column has a gap.
    if all(map(is_class_number, values.values())):
        return Labels([int(values[text]) if text in values else None for text in texts], [])
    return Labels([None] * len(texts), [])


def give_labels(entries: list[Entry], numbers: Sequence[int | None]) -> None:
    for entry, number in zip(entries, numbers, strict=True):
        if number is not None:
            entry.members["cls"] = b"%d" % number


def is_class_number(value: Decimal) -> bool:
    return abs(value) < 2**63 and value == int(value)


def _numbered(names: list[str], unused: Iterable[str] = ()) -> Labels:
    """In sorted order, as torchvision numbers them."""
    classes = sorted({*names, *unused} - {""})
    numbers = {name: number for number, name in enumerate(classes)}
    return Labels(list(map(numbers.get, names)), classes)
