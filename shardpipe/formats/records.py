"""The rows of a CSV, of JSON lines or of Parquet, as people really save them."""

import csv
import io
import json
import math
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import lru_cache
from itertools import zip_longest
from typing import Any, NamedTuple

from shardpipe.errors import ShardpipeError, abridge, printable

DELIMITERS = ",;\t|"
PARQUET = (".parquet", ".pq")
MAX_COLUMNS = 2000

_UNQUOTED = "\t|"  # files with these delimiters are often written with no quoting at all
_QUOTED = re.compile(r'"[^"]*(""[^"]*)*"')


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
    """A file that is no CSV, TSV or Parquet holds JSON lines. It must have `column`."""
    suffix = re.sub(r"(://[^?]*)\?.*", r"\1", path).lower()
    if suffix.endswith(PARQUET):
        records = list(_parquet_records(path, data))
    elif suffix.endswith((".csv", ".tsv")):
        records = list(_csv_records(path, _decode(path, data), column, way_out))
    else:
        records = list(_json_records(path, _decode(path, data)))
    _check_names(path, {name for record in records for name in record.columns})
    if records and not any(record.text(column) for record in records):
        found = abridge(list(records[0].columns))
        raise _bad(path, f"no row has a {column}. The first has the columns {found}. {way_out}")
    return records


def open_parquet(path: str, data: bytes, **options: Any) -> Any:
    """A `pyarrow.parquet.ParquetFile`. Read it under `parquet_errors`."""
    try:
        import pyarrow.parquet
    except ImportError:
        raise ShardpipeError("Parquet needs pyarrow: pip install 'shardpipe[tables]'") from None
    with parquet_errors(path, "it is not Parquet, or is cut short"):
        file = pyarrow.parquet.ParquetFile(pyarrow.BufferReader(data), **options)
        _check_names(path, file.schema_arrow.names)
    return file


@contextmanager
def parquet_errors(place: str, cause: str = "it is damaged") -> Iterator[None]:
    import pyarrow

    try:
        yield
    except UnicodeDecodeError:
        raise _bad(place, "its text is not UTF-8. Write it again as such.") from None
    except (pyarrow.ArrowException, OSError, ValueError, OverflowError) as error:
        raise _bad(place, f"{cause}: {error}") from None


def _parquet_records(path: str, data: bytes) -> Iterator[Record]:
    """With values as JSON has them: dates and decimals are text, and bytes are no value."""

    def spell(value: object) -> str | None:
        return None if isinstance(value, bytes) else str(value)

    file = open_parquet(path, data)
    with parquet_errors(path):
        batches = file.iter_batches(1024, use_threads=False)
        for number, row in enumerate((row for rows in batches for row in rows.to_pylist()), 1):
            yield Record(path, f"{path}, row {number}", json.loads(json.dumps(row, default=spell)))


def _decode(path: str, data: bytes) -> str:
    try:
        text = io.TextIOWrapper(io.BytesIO(data), "utf-8-sig").read()
    except UnicodeDecodeError:
        text = "\0"
    if "\0" in text:
        raise _bad(path, 'it is not UTF-8. Save it as such ("CSV UTF-8" in a spreadsheet).')
    return text


def _json_records(path: str, text: str) -> Iterator[Record]:
    for number, line in enumerate(text.split("\n"), 1):
        if not line.strip():
            continue
        place, rule = f"{path}, line {number}", "each line must be one JSON object"
        try:
            columns = json.loads(line)
        except json.JSONDecodeError as error:
            raise _bad(place, f"{rule}: {error.msg}, at column {error.colno}.") from None
        except (RecursionError, ValueError):
            raise _bad(place, "it is nested too deeply, or has too long a number.") from None
        if not isinstance(columns, dict):
            raise _bad(place, f"{rule}, and this is {line.strip()[:40]}.")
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
                _check_names(place, filter(None, header := cells))
            elif cells and cells != header:  # tables joined with `cat` repeat their header
                yield Record(path, place, _named(cells, header, delimiter, place), delimiter)
            place = f"{path}, line {above + reader.line_num + 1}"
    except csv.Error as error:
        rule = 'A cell in quotes must end in one, and a quote inside it is written "".'
        raise _bad(place, f"{error}. {rule}") from None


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
        for delimiter in DELIMITERS:
            if any(same_column(cell, column) for cell in line.split(delimiter)):
                return number, delimiter
    first = text.strip().partition("\n")[0][:80]
    raise _bad(
        path, f"it needs a header with a column {column}, and starts with {first!r}. {way_out}"
    )


def _check_names(place: str, names: Iterable[str]) -> None:
    counts = Counter(names)
    if len(counts) > MAX_COLUMNS:
        raise _bad(
            place,
            f"a table has at most {MAX_COLUMNS:,} columns, and this has {len(counts):,}. Keep "
            "those that you need.",
        )
    if twice := sorted(name for name, count in counts.items() if count > 1):
        raise _bad(place, f"the header has {abridge(twice)} twice. Rename one.")


def _named(cells: list[str], header: list[str], delimiter: str, place: str) -> dict[str, str]:
    """A data frame adds an index column with no name."""
    if len(cells) > len(header):
        raise _bad(
            place,
            f"it has {len(cells)} cells, and the header names {len(header)}. Put a cell that "
            f"holds {delimiter!r} in double quotes.",
        )
    return {name: cell for name, cell in zip_longest(header, cells, fillvalue="") if name}


@lru_cache(2 * MAX_COLUMNS)
def _folded(column: str) -> str:
    return re.sub(r"[\W_]", "", column).casefold()


def _bad(place: str, cause: str) -> ShardpipeError:
    return ShardpipeError(printable(f"{place}: {cause}"))
