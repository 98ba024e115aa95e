"""The values of one column of a table's rows. A CSV has only text, so its types are inferred."""

import re
from collections.abc import Sequence
from datetime import datetime, timedelta
from typing import Any, NamedTuple, NoReturn

from shardpipe.errors import ShardpipeError, printable
from shardpipe.formats.records import Record

_GAPS = {"", "-", "na", "n/a", "#n/a", "nan", "none", "null", "<na>"}
_GAPS |= {"#div/0!", "#value!", "#num!", "#ref!", "#name?", "#null!"}  # a formula that failed
_BOOLEANS = {"true": True, "false": False}
_WHOLE = re.compile(r"[+-]?(0|[1-9][0-9]{0,19})")
_NAME = re.compile(r"0[0-9]+|[+-]?[0-9]{21,}")  # digits that a number would not keep
_FRACTION = re.compile(r"[+-]?(((0|[1-9][0-9]*)(\.[0-9]*)?|\.[0-9]+)(e[+-]?[0-9]{1,3})?|inf)")
_THOUSANDS = re.compile(r"[+-]?[1-9][0-9]{0,2}[.,][0-9]{3}")
_LIST = re.compile(r"[0-9]+(,[0-9]+){2,}")
_MOMENT = re.compile(
    r"(?P<year>\d{4})(-(?P<month>\d\d)(-(?P<day>\d\d)"
    r"([T ](?P<hour>\d\d)(:(?P<minute>\d\d)(:(?P<second>\d\d)([.,](?P<part>\d{1,9}))?)?)?"
    r" ?(?P<zone>Z|UTC|[+-]\d\d(:?\d\d)?)?)?)?)?"
)


def is_gap(text: str) -> bool:
    """Whether a cell is empty, or has a word that stands for no value among numbers."""
    return text.strip().lower() in _GAPS


def values_of(records: Sequence[Record], column: str) -> list[Any]:
    """None is a gap. Where most cells of a CSV are numbers, the others stay text, as a fault."""
    values: list[Any] = [record.columns.get(column) for record in records]
    texts = {
        n: values[n] for n, row in enumerate(records) if row.delimiter and values[n] is not None
    }
    filled = {n: text.lower() for n, text in texts.items() if not is_gap(text)}
    typed = {n: value for n, text in filled.items() if (value := _typed(text)) is not None}
    is_text = bool(filled) and 2 * len(typed) <= len(filled)
    if is_text or any(map(_is_no_number, filled.values())):
        for number, text in texts.items():
            values[number] = text or None  # "NA" may be a country
        return values
    _check_marks({n: filled[n] for n in typed}, records, column)
    for number, text in texts.items():
        values[number] = typed.get(number, text if number in filled else None)
    return values


def as_moments(cells: list[str], others: list[str]) -> tuple[list[Any], list[Any]] | None:
    """For a column of ISO dates: its cells and some other texts as nanoseconds, or None for a gap.

    Times with no zone are compared with the clock times of those that have one. `ValueError` says
    why the others cannot be compared.
    """
    ours: list[_Moment | None] = []
    for cell in cells:
        ours.append(moment := _moment(cell))
        if not (moment.has_day if moment else is_gap(cell)):
            return None
    if not any(ours):
        return None
    theirs = list(map(_moment, others))
    for text, moment in zip(others, theirs, strict=True):
        if not moment and not is_gap(text):
            raise ValueError(f"{text!r:.40} is none. Write one as 2024-01-31 or 2024-01-31 18:30")
    is_zoned = any(moment.zone is not None for moment in filter(None, theirs))
    if is_zoned and any(moment.zone is None for moment in filter(None, ours + theirs)):
        raise ValueError("only some of the times have a zone. Leave it out, or give all one")

    def count(moment: _Moment | None) -> int | None:
        return None if moment is None else moment.clock - is_zoned * (moment.zone or 0)

    return list(map(count, ours)), list(map(count, theirs))


class _Moment(NamedTuple):
    """A date, with perhaps a time of day, in nanoseconds."""

    clock: int
    zone: int | None  # by how much the clock is ahead of UTC
    has_day: bool


def _moment(text: str) -> _Moment | None:
    if not (match := _MOMENT.fullmatch(text)):
        return None
    year, month, day = (int(match[name] or 1) for name in ("year", "month", "day"))
    hour, minute, second = (int(match[name] or 0) for name in ("hour", "minute", "second"))
    try:
        since = datetime(year, month, day, hour, minute, second) - datetime.min
    except ValueError:
        return None
    clock = since // timedelta(seconds=1) * 10**9 + int((match["part"] or "").ljust(9, "0"))
    zone = None
    if spelt := match["zone"]:
        hours, minutes = divmod(int(re.sub(r"\D", "", spelt).ljust(4, "0")), 100)
        zone = (60 * hours + minutes) * 60 * 10**9 * (-1 if spelt[0] == "-" else 1)
    return _Moment(clock, zone, bool(match["day"]))


def _typed(text: str) -> bool | int | float | None:
    text = text.replace(",", ".")
    if _WHOLE.fullmatch(text):
        return int(text)
    return float(text) if _FRACTION.fullmatch(text) else _BOOLEANS.get(text)


def _is_no_number(text: str) -> bool:
    """One such cell shows that its column holds codes or lists, whatever the others look like."""
    if _WHOLE.fullmatch(text):
        return not -(2**63) <= int(text) < 2**64
    return bool(_NAME.fullmatch(text) or _LIST.fullmatch(text))


def _check_marks(numbers: dict[int, str], records: Sequence[Record], column: str) -> None:
    """Refuse dots and commas that may as well not be decimal points."""

    def refuse(row: int, mark: str, meanings: str, way_out: str) -> NoReturn:
        cell = f'{records[row].place}: the {mark} in "{column}", as in {numbers[row]},'
        raise ShardpipeError(printable(f"{cell} may mark {meanings}. {way_out}"))

    dots, commas = ({n: t for n, t in numbers.items() if mark in t} for mark in ".,")
    if dots and all(records[n].delimiter == ";" and _THOUSANDS.fullmatch(dots[n]) for n in dots):
        way_out = "Save the table with commas between its cells, or with no dots for thousands."
        refuse(min(dots), "dot", "thousands or a fraction", way_out)
    # Semicolons are how a spreadsheet with decimal commas saves, and no list has an item like "05".
    is_decimal = any(
        records[n].delimiter == ";"
        or (re.search(",0[0-9]", text) and not _THOUSANDS.fullmatch(text))
        for n, text in commas.items()
    )
    spellings = set(commas.values())
    merges = len(set(map(_typed, spellings))) < len(spellings)
    if commas and (dots or merges or not is_decimal):
        way_out = "Write fractions with a dot, thousands with no mark, and lists with spaces."
        refuse(min(commas), "comma", "a fraction, thousands or a list", way_out)
