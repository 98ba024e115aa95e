"""The rows of a CSV or of JSON lines, as people really save them."""

import csv
import io
import json
import math
import re
from collections.abc import Iterator
from functools import lru_cache
from typing import Any, NamedTuple

from shardpipe.errors import ShardpipeError, abridge, printable

DELIMITERS = ",;\t|"


class Record(NamedTuple):
    """One row of a file."""

    file: str
    place: str  # the file and line, for messages
    columns: dict[str, Any]
    delimiter: str = ""  # of a CSV, in which all values are text

    def value(self, name: str) -> Any:
        """However its column's name is capitalised and spaced."""
        found = (value for column, value in self.columns.items() if same_column(column, name))
        return self.columns[name] if name in self.columns else next(found, None)

    def text(self, name: str) -> str | None:
        """A single value, or None for a gap, a list or an object."""
        value = self.value(name)
        missing = value is None or (isinstance(value, float) and math.isnan(value))
        return None if missing or isinstance(value, list | dict) else str(value).strip()


def same_column(first: str, second: str) -> bool:
    return _folded(first) == _folded(second)


def read_records(path: str, data: bytes, column: str, way_out: str) -> list[Record]:
    """A file that is no CSV or TSV holds JSON lines. It must have `column`, or else `way_out`."""
    try:
        text = io.TextIOWrapper(io.BytesIO(data), "utf-8-sig").read()
    except UnicodeDecodeError:
        text = "\0"
    if "\0" in text:
        raise _bad(path, 'it is not UTF-8. Save it as such ("CSV UTF-8" in a spreadsheet).')
    is_csv = path.lower().endswith((".csv", ".tsv"))
    rows = _csv_records(path, text, column, way_out) if is_csv else _json_records(path, text)
    records = list(rows)
    if records and not any(record.text(column) for record in records):
        found = abridge(list(records[0].columns))
        raise _bad(path, f"no row has a {column}. The first has the columns {found}. {way_out}")
    return records


def _json_records(path: str, text: str) -> Iterator[Record]:
    for number, line in enumerate(text.split("\n"), 1):
        if not line.strip():
            continue
        place, rule = f"{path}, line {number}", "each line must be one JSON object"
        try:
            columns = json.loads(line)
        except json.JSONDecodeError as error:
            raise _bad(place, f"{rule}: {error.msg}, at column {error.colno}.") from None
        if not isinstance(columns, dict):
            raise _bad(place, f"{rule}, and this is {line.strip()[:40]}.")
        yield Record(path, place, columns)


def _csv_records(path: str, text: str, column: str, way_out: str) -> Iterator[Record]:
    above, delimiter = _find_header(path, text, column, way_out)
    lines = io.StringIO(text).readlines()[above:]
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    header: list[str] = []
    place = f"{path}, line {above + 1}"
    try:
        for cells in reader:
            cells = [cell.strip() for cell in cells]
            if not header:
                header = _checked(cells, place)
            elif any(cells) and cells != header:  # tables joined with `cat` repeat their header
                yield Record(path, place, _named(cells, header, delimiter, place), delimiter)
            place = f"{path}, line {above + reader.line_num + 1}"
    except csv.Error as error:
        rule = 'A cell in quotes must end in one, and a quote inside it is written "".'
        raise _bad(place, f"{error}. {rule}") from None


def _find_header(path: str, text: str, column: str, way_out: str) -> tuple[int, str]:
    """The header is the first line that has `column`, and that shows the delimiter too."""
    for number, line in enumerate(io.StringIO(text)):
        for delimiter in DELIMITERS:
            if any(same_column(cell, column) for cell in line.split(delimiter)):
                return number, delimiter
    first = text.strip().partition("\n")[0][:80]
    raise _bad(
        path, f"it needs a header with a column {column}, and starts with {first!r}. {way_out}"
    )


def _checked(header: list[str], place: str) -> list[str]:
    if twice := sorted({name for name in header if name and header.count(name) > 1}):
        raise _bad(place, f"the header has {abridge(twice)} twice. Rename one.")
    return header


def _named(cells: list[str], header: list[str], delimiter: str, place: str) -> dict[str, str]:
    """Spreadsheets add empty cells at the end, and data frames an index column with no name."""
    width = max(number for number, name in enumerate(header, 1) if name)
    if any(cells[width:]):
        raise _bad(
            place,
            f"it has {len(cells)} cells, and the header names {width}. Put a cell that holds "
            f"{delimiter!r} in double quotes.",
        )
    cells = cells + [""] * width
    return {name: cell for name, cell in zip(header, cells, strict=False) if name}


@lru_cache(1024)
def _folded(column: str) -> str:
    return re.sub(r"[\W_]", "", column).casefold()


def _bad(place: str, cause: str) -> ShardpipeError:
    return ShardpipeError(printable(f"{place}: {cause}"))
