"""The values of one column of a table's rows. A CSV has only text, so its types are inferred."""

import re
from collections.abc import Sequence
from typing import Any

from shardpipe.errors import ShardpipeError, printable
from shardpipe.formats.records import Record

_GAPS = {"", "-", "na", "n/a", "#n/a", "nan", "none", "null", "<na>"}
_GAPS |= {"#div/0!", "#value!", "#num!", "#ref!", "#name?", "#null!"}  # a formula that failed
_BOOLEANS = {"true": True, "false": False}
_WHOLE = re.compile(r"[+-]?(0|[1-9][0-9]{0,30})")  # with a leading zero, it is a name
_FRACTION = re.compile(r"[+-]?(((0|[1-9][0-9]*)(\.[0-9]*)?|\.[0-9]+)(e[+-]?[0-9]{1,3})?|inf)")
_THOUSANDS = re.compile(r"[+-]?[1-9][0-9]{0,2},[0-9]{3}")


def values_of(records: Sequence[Record], column: str) -> list[Any]:
    """None is a gap. Where most cells of a CSV are numbers, the others stay text, as a fault."""
    values: list[Any] = [record.columns.get(column) for record in records]
    texts = {
        n: values[n] for n, row in enumerate(records) if row.delimiter and values[n] is not None
    }
    spelt = {n: text.lower() for n, text in texts.items() if text.lower() not in _GAPS}
    # "5,25" has a decimal comma. "5,250" may as well be thousands, unless the locale shows.
    commas = [n for n, text in spelt.items() if "," in text]
    if any(records[n].delimiter == ";" or not _THOUSANDS.fullmatch(spelt[n]) for n in commas):
        spelt = {n: text.replace(",", ".") for n, text in spelt.items()}
    dotted = [n for n, text in texts.items() if records[n].delimiter == ";" and "." in text]
    if dotted and all(_THOUSANDS.fullmatch(texts[n].replace(".", ",")) for n in dotted):
        raise ShardpipeError(
            printable(
                f'{records[dotted[0]].place}: the dot in "{column}", as in {texts[dotted[0]]}, may '
                "mark thousands or a fraction. Save the table with commas between its cells, or "
                "with no dots for thousands."
            )
        )
    typed = {n: value for n, text in spelt.items() if (value := _typed(text)) is not None}
    is_text = 2 * len(typed) <= len(spelt) and bool(spelt)
    for number, text in texts.items():
        if is_text:
            values[number] = text or None  # "NA" may be a country
        else:
            values[number] = typed.get(number, text if number in spelt else None)
    return values


def _typed(text: str) -> bool | int | float | None:
    if _WHOLE.fullmatch(text):
        return int(text)
    return float(text) if _FRACTION.fullmatch(text) else _BOOLEANS.get(text)
