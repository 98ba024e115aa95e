"""Reads the rows of a CSV, of JSON Lines or of Parquet, as people really save them.

`read_records` gives the rows, and `values_of` the values of one column. A CSV has only text, so the
types of its columns are inferred. `index --table` and `pack` both read tables through these.
"""

import csv
import io
import json
import math
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache
from itertools import zip_longest
from typing import Any, NamedTuple, NoReturn

from shardpipe.errors import ShardpipeError, abridge, printable
from shardpipe.storage.sequential import open_sequential

PARQUET = (".parquet", ".pq")

_MAX_COLUMNS = 2000
_DELIMITERS = ",;\t|"
_UNQUOTED = "\t|"  # files with these delimiters are often written with no quoting at all
_QUOTED = re.compile(r'"[^"]*(""[^"]*)*"')
_GAPS = {"", "-", "na", "n/a", "#n/a", "nan", "none", "null", "<na>"}
_GAPS |= {"#div/0!", "#value!", "#num!", "#ref!", "#name?", "#null!"}  # a formula that failed
_BOOLEANS = {"true": True, "false": False}
_WHOLE = re.compile(r"[+-]?(0|[1-9][0-9]{0,19})")
_NAME = re.compile(r"0[0-9]+|[+-]?[0-9]{21,}")  # digits that a number would not keep
_FRACTION = re.compile(r"[+-]?(((0|[1-9][0-9]*)(\.[0-9]*)?|\.[0-9]+)(e[+-]?[0-9]{1,3})?|inf)")
_THOUSANDS = re.compile(r"[+-]?[1-9][0-9]{0,2}[.,][0-9]{3}")
_LIST = re.compile(r"[0-9]+(,[0-9]+){2,}")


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


def read_file(what: str, url: str) -> bytes:
    """All of a file that a user has named, on a disk or in a store. `what` is for the message."""
    try:
        with open_sequential(url) as whole:
            return whole.file.read()
    except OSError as error:
        cause = error.strerror or "No such file"
        raise ShardpipeError(printable(f"Cannot read the {what} {url}: {cause}.")) from None


def read_records(path: str, data: bytes, column: str, way_out: str) -> list[Record]:
    """A file that is no CSV, TSV or Parquet holds JSON lines. It must have `column`."""
    suffix = re.sub(r"(://[^?]*)\?.*", r"\1", path).lower()
    if suffix.endswith(PARQUET):
        records = list(_parquet_records(path, data))
    elif suffix.endswith((".csv", ".tsv")):
        records = list(_csv_records(path, _decode(path, data), column, way_out))
    else:
        records = list(_json_records(path, _decode(path, data)))
    check_columns(path, {name for record in records for name in record.columns})
    if records and not any(record.text(column) for record in records):
        found = abridge(list(records[0].columns))
        raise _table_error(
            path, f"no row has a {column}. The first has the columns {found}. {way_out}"
        )
    return records


def values_of(records: Sequence[Record], column: str) -> list[Any]:
    """One column's values, with None for a gap.

    Where most cells of a CSV are numbers the others stay text, so that the column is refused.
    """
    values: list[Any] = [record.columns.get(column) for record in records]
    texts = {
        n: values[n] for n, row in enumerate(records) if row.delimiter and values[n] is not None
    }
    filled = {n: text.lower() for n, text in texts.items() if not is_gap(text)}
    typed = {n: value for n, text in filled.items() if (value := _parse_cell(text)) is not None}
    is_text = bool(filled) and 2 * len(typed) <= len(filled)
    if is_text or any(map(_is_no_number, filled.values())):
        for number, text in texts.items():
            values[number] = text or None  # "NA" may be a country
        return values
    _check_marks({n: filled[n] for n in typed}, records, column)
    for number, text in texts.items():
        values[number] = typed.get(number, text if number in filled else None)
    return values


def is_gap(text: str) -> bool:
    """Whether a cell is empty, or has a word that stands for no value among numbers."""
    return text.strip().lower() in _GAPS


def same_column(first: str, second: str) -> bool:
    return _fold_name(first) == _fold_name(second)


def import_parquet() -> Any:
    """pyarrow, with its module `parquet`."""
    try:
        import pyarrow.parquet
    except ImportError:
        raise ShardpipeError("Parquet needs pyarrow: pip install 'shardpipe[tables]'") from None
    return pyarrow


def as_json_values(row: dict[str, Any]) -> dict[str, Any]:
    """A row of Parquet as JSON has it: dates and decimals are text, and bytes are no value."""

    def spell(value: object) -> str | None:
        return None if isinstance(value, bytes) else str(value)

    is_plain = all(isinstance(value, str | int | float | None) for value in row.values())
    return row if is_plain else dict(json.loads(json.dumps(row, default=spell)))


def open_parquet(path: str, data: bytes, **options: Any) -> Any:
    """A `pyarrow.parquet.ParquetFile`. Read it under `parquet_errors`."""
    pyarrow = import_parquet()
    with parquet_errors(path, "it is not Parquet, or is cut short"):
        file = pyarrow.parquet.ParquetFile(pyarrow.BufferReader(data), **options)
        check_columns(path, file.schema_arrow.names)
    return file


@contextmanager
def parquet_errors(place: str, cause: str = "it is damaged") -> Iterator[None]:
    import pyarrow

    try:
        yield
    except UnicodeDecodeError:
        raise _table_error(place, "its text is not UTF-8. Write it again as such.") from None
    except (pyarrow.ArrowException, OSError, ValueError, OverflowError) as error:
        raise _table_error(place, f"{cause}: {error}") from None


def _parquet_records(path: str, data: bytes) -> Iterator[Record]:
    file = open_parquet(path, data)
    with parquet_errors(path):
        batches = file.iter_batches(1024, use_threads=False)
        for number, row in enumerate((row for rows in batches for row in rows.to_pylist()), 1):
            yield Record(path, f"{path}, row {number}", as_json_values(row))


def _decode(path: str, data: bytes) -> str:
    try:
        text = io.TextIOWrapper(io.BytesIO(data), "utf-8-sig").read()
    except UnicodeDecodeError:
        text = "\0"
    if "\0" in text:
        raise _table_error(path, 'it is not UTF-8. Save it as such ("CSV UTF-8" in a spreadsheet).')
    return text


def _json_records(path: str, text: str) -> Iterator[Record]:
    for number, line in enumerate(text.split("\n"), 1):
        if not line.strip():
            continue
        place, rule = f"{path}, line {number}", "each line must be one JSON object"
        try:
            columns = json.loads(line)
        except json.JSONDecodeError as error:
            raise _table_error(place, f"{rule}: {error.msg}, at column {error.colno}.") from None
        except (RecursionError, ValueError):
            raise _table_error(
                place, "it is nested too deeply, or has too long a number."
            ) from None
        if not isinstance(columns, dict):
            raise _table_error(place, f"{rule}, and this is {line.strip()[:40]}.")
        yield Record(path, place, columns)


def _csv_records(path: str, text: str, column: str, way_out: str) -> Iterator[Record]:
    above, delimiter = _find_header(path, text, column, way_out)
    lines = io.StringIO(text).readlines()[above:]
    quote = None if _quotes_nothing(lines, delimiter) else '"'
    reader = csv.reader(
        lines, delimiter=delimiter, quotechar=quote, skipinitialspace=True, strict=True
    )
    header: list[str] = []
    place = f"{path}, line {above + 1}"
    try:
        for cells in reader:
            if delimiter in _UNQUOTED and any("\n" in c and delimiter in c for c in cells):
                raise csv.Error("a quote that opens here takes in the rows below")
            cells = [cell.strip() for cell in cells]
            while cells and not cells[-1]:  # spreadsheets add empty cells at the end
                cells.pop()
            if not header:
                check_columns(place, filter(None, header := cells))
            elif cells and cells != header:  # tables joined with `cat` repeat their header
                yield Record(path, place, _name_cells(cells, header, delimiter, place), delimiter)
            place = f"{path}, line {above + reader.line_num + 1}"
    except csv.Error as error:
        rule = 'A cell in quotes must end in one, and a quote inside it is written "".'
        raise _table_error(place, f"{error}. {rule}") from None


def _quotes_nothing(lines: list[str], delimiter: str) -> bool:
    """Whether each line is a whole row, and some cell has a quote that no quoting would write."""
    rows = [line for line in lines if line.strip()]
    if delimiter not in _UNQUOTED or len({row.count(delimiter) for row in rows}) > 1:
        return False
    cells = (cell.strip() for row in rows if '"' in row for cell in row.split(delimiter))
    return any(cell.startswith('"') and not _QUOTED.fullmatch(cell) for cell in cells)


def _find_header(path: str, text: str, column: str, way_out: str) -> tuple[int, str]:
    """The header is the first line that has `column`, and that shows the delimiter too."""
    for number, line in enumerate(io.StringIO(text)):
        for delimiter in _DELIMITERS:
            if any(same_column(cell, column) for cell in line.split(delimiter)):
                return number, delimiter
    first = text.strip().partition("\n")[0][:80]
    raise _table_error(
        path, f"it needs a header with a column {column}, and starts with {first!r}. {way_out}"
    )


def check_columns(place: str, names: Iterable[str]) -> None:
    counts = Counter(names)
    if len(counts) > _MAX_COLUMNS:
        raise _table_error(
            place,
            f"a table has at most {_MAX_COLUMNS:,} columns, and this has {len(counts):,}. Keep "
            "those that you need.",
        )
    if twice := sorted(name for name, count in counts.items() if count > 1):
        raise _table_error(place, f"the header has {abridge(twice)} twice. Rename one.")


def _name_cells(cells: list[str], header: list[str], delimiter: str, place: str) -> dict[str, str]:
    """A data frame adds an index column with no name."""
    if len(cells) > len(header):
        raise _table_error(
            place,
            f"it has {len(cells)} cells, and the header names {len(header)}. Put a cell that "
            f"holds {delimiter!r} in double quotes.",
        )
    return {name: cell for name, cell in zip_longest(header, cells, fillvalue="") if name}


@lru_cache(2 * _MAX_COLUMNS)
def _fold_name(column: str) -> str:
    return re.sub(r"[\W_]", "", column).casefold()


def _parse_cell(text: str) -> bool | int | float | None:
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
    merges = len(set(map(_parse_cell, spellings))) < len(spellings)
    if commas and (dots or merges or not is_decimal):
        way_out = "Write fractions with a dot, thousands with no mark, and lists with spaces."
        refuse(min(commas), "comma", "a fraction, thousands or a list", way_out)


def _table_error(place: str, cause: str) -> ShardpipeError:
    return ShardpipeError(printable(f"{place}: {cause}"))
