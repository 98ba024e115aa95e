"""Class numbers for pictures, from their folders or from a column of the metadata."""

import posixpath
from collections.abc import Sequence
from decimal import Decimal, InvalidOperation
from pathlib import PurePosixPath
from typing import NamedTuple

from shardpipe.errors import ShardpipeError, abridge

SPLITS = {"train", "training", "val", "valid", "validation", "dev", "eval", "test", "testing"}
NO_NUMBER = {"", "-", "na", "n/a", "#n/a", "nan", "none", "null"}


class Labels(NamedTuple):
    numbers: Sequence[int | None]  # one for each picture
    classes: list[str]  # the name of each number, if they had names


def folder_labels(pictures: list[str]) -> Labels:
    """A picture's class is its folder, at the first level where the pictures part ways."""
    folders = [posixpath.dirname(name) for name in pictures]
    depth = len(PurePosixPath(posixpath.commonpath(folders)).parts)
    labels = _numbered(["".join(folder.split("/")[depth : depth + 1]) for folder in folders])
    if len(labels.classes) < 2:
        return Labels([None] * len(pictures), [])
    if {name.lower() for name in labels.classes} <= SPLITS:
        raise ShardpipeError(
            f"The folder holds the splits {abridge(labels.classes)}, which would all end up in "
            "training. Pack each of them on its own."
        )
    return labels


def column_labels(cells: list[str | None]) -> Labels:
    """Whole numbers stay as they are, and names are numbered. Scores are no classes."""
    texts = [cell or "" for cell in cells]
    try:
        values = {text: Decimal(text) for text in set(texts) if text.lower() not in NO_NUMBER}
    except InvalidOperation:
        return _numbered(texts)
    # A data frame writes 3.0 as soon as its column has a gap.
    if all(v.is_finite() and abs(v) < 2**63 and v == int(v) for v in values.values()):
        return Labels([int(values[text]) if text in values else None for text in texts], [])
    return Labels([None] * len(texts), [])


def _numbered(names: list[str]) -> Labels:
    """In sorted order, as torchvision numbers them."""
    classes = sorted(set(names) - {""})
    numbers = {name: number for number, name in enumerate(classes)}
    return Labels(list(map(numbers.get, names)), classes)
