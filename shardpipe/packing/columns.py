"""Which column of the metadata is the caption, and which cells could not be used as they are."""

import posixpath
import re
from collections import defaultdict
from collections.abc import Iterator
from decimal import Decimal

from shardpipe.errors import ShardpipeError, abridge, printable
from shardpipe.formats.records import Record, same_column
from shardpipe.packing.advice import PICTURES, Noun, advise
from shardpipe.packing.labels import NO_NUMBER, NUMBER, Labels, is_class_number
from shardpipe.packing.splits import split_in

CAPTION_COLUMNS = ("text", "caption", "prompt")
_PLURALS = ("texts", "captions", "prompts", "sentences", "descriptions")
_LIKE_LABEL = ("labels", "class", "class_id", "class_name", "cls", "category", "category_id")
_SPLIT_COLUMNS = ("split", "subset", "set", "partition")

# How a data frame writes a list, a dict or a gap to a CSV.
_WRITTEN_OUT = re.compile(r"""\[(\s*['"].*['"]\s*|[\d\s.,-]*)\]|\{\s*['"].*:.*\}""", re.S)
_GAPS = {"nan", "NaN", "None", "null", "NULL", "NA", "N/A", "#N/A", "<NA>"}

_IN_JSON = "the values are in json. Give each row one string, and repeat a row for more captions."
_AS_SPELT = "Their txt is the value as it is spelt."
_ODD_CAPTIONS = {
    "a list": f"They have no txt, and {_IN_JSON}",
    "an object": f"They have no txt, and {_IN_JSON}",
    "a list or object written as text": f"{_AS_SPELT} Give each row one plain string.",
    "a number": _AS_SPELT,
    "true or false": _AS_SPELT,
    "a word for a missing value": _AS_SPELT,
    "no value": "They have no txt.",
    "an empty string": "Their txt is empty.",
}


def caption_column(records: list[Record], wanted: str | None) -> str | None:
    found = _present(records, (wanted,) if wanted else CAPTION_COLUMNS)
    if wanted and not found:
        raise ShardpipeError(
            f"The metadata has no column {wanted!r}, only {abridge(_columns(records))}."
        )
    if len(found) > 1:
        raise ShardpipeError(
            f"The caption could be the column {' or '.join(found)}. Pick one with --caption-column."
        )
    return found[0] if found else None


def caption_advice(records: list[Record], column: str) -> Iterator[str]:
    # A CSV has only strings, and one caption such as "1984" is text.
    numeric = all(NUMBER.fullmatch(text) for record in records if (text := record.text(column)))
    odd = defaultdict(list)
    for record in records:
        if kind := _other_than_text(record, column, numeric):
            odd[kind].append(record.place)
    for kind, places in odd.items():
        what = f'Rows with {kind} in the caption column "{column}"'
        yield from advise(what, places, _ODD_CAPTIONS[kind])


def no_caption_advice(records: list[Record], tried: str | None, used: list[str]) -> Iterator[str]:
    """For a source in which no sample has a caption. `used` are the columns of pictures."""
    texts = dict.fromkeys(
        column
        for record in records
        for column, cell in record.columns.items()
        if isinstance(cell, str) and cell.lower() not in NO_NUMBER and not NUMBER.fullmatch(cell)
    )
    taken = (*used, "label", tried or "label")
    if free := [c for c in texts if not any(same_column(c, name) for name in taken)]:
        yield (
            "No column of the metadata was taken as the caption. To store one as txt, pass "
            f"--caption-column with its name: {abridge(free)}."
        )
    for column in () if tried else _present(records, _PLURALS):
        lists = [record.place for record in records if isinstance(record.value(column), list)]
        yield from advise(
            f'Rows with a list in the column "{column}"', lists, _ODD_CAPTIONS["a list"]
        )


def label_advice(records: list[Record], labels: Labels) -> Iterator[str]:
    if not _present(records, ("label",)):
        if similar := _present(records, _LIKE_LABEL):
            yield (
                f"Only a column named label gives cls, so {abridge(similar)} is in json alone. "
                "Rename it if it holds one class for each row."
            )
        return
    several, spelt, fractions, gaps = [], [], [], []
    for record, number in zip(records, labels.numbers, strict=True):
        text = record.text("label") or ""
        if isinstance(record.value("label"), list | dict):
            several.append(record.place)
        elif _WRITTEN_OUT.fullmatch(text):
            spelt.append(record.place)
        elif NUMBER.fullmatch(text):
            if number is None and not is_class_number(Decimal(text)):
                fractions.append(record.place)
        elif number is None:
            gaps.append(record.place)
    for kind, places, result in (
        ("a list or object", several, "They have no cls, and the values are in json."),
        ("a list or object written as text", spelt, "Each spelling became a class."),
        ("a fraction or a huge number", fractions, "So no row has a cls. The values are in json."),
        ("no value", gaps, "They have no cls."),
    ):
        yield from advise(f'Rows with {kind} in the column "label"', places, result)


def split_advice(records: list[Record]) -> Iterator[str]:
    for column in _present(records, _SPLIT_COLUMNS):
        values = {record.text(column) or "" for record in records}
        if len(splits := sorted(filter(split_in, values))) > 1:
            yield printable(
                f'The column "{column}" names the splits {abridge(splits)}, which were packed '
                "together. To pack one, keep only its rows in the metadata."
            )


def picture_advice(
    records: list[Record], unlisted: set[str], used: list[str], noun: Noun
) -> Iterator[str]:
    """Of columns such as `mask_file_name`, whose pictures no sample has."""
    names = set(map(posixpath.basename, unlisted))
    places = defaultdict(list)
    for record in records if names else ():
        for column, cell in record.columns.items():
            named = isinstance(cell, str) and cell.replace("\\", "/").rpartition("/")[2] in names
            if named and not any(same_column(column, name) for name in used):
                places[column].append(record.place)
    for column, some in places.items():
        what = f'Rows whose column "{column}" names a {noun.one} that was not packed'
        flags = "--pair or --mask" if noun == PICTURES else "--pair"
        yield from advise(what, some, f"To pack it, pass {flags} with {column}.")


def _other_than_text(record: Record, column: str, numeric: bool) -> str | None:
    value, text = record.value(column), record.text(column)
    if isinstance(value, list | dict):
        return "a list" if isinstance(value, list) else "an object"
    if text is None:
        return "no value"
    if not text:
        return "an empty string"
    if text.lower() in ("true", "false"):
        return "true or false"
    if numeric or not isinstance(value, str):
        return "a number"
    if text in _GAPS:
        return "a word for a missing value"
    return "a list or object written as text" if _WRITTEN_OUT.fullmatch(text) else None


def _columns(records: list[Record]) -> list[str]:
    return list(dict.fromkeys(column for record in records for column in record.columns))


def _present(records: list[Record], names: tuple[str, ...]) -> list[str]:
    columns = _columns(records)
    return [name for name in names if any(same_column(name, column) for column in columns)]
