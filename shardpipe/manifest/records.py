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
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import lru_cache, partial
from itertools import islice, zip_longest
from typing import Any, BinaryIO, NamedTuple, NoReturn

from shardpipe.errors import ShardpipeError, abridge, printable
from shardpipe.storage.sequential import open_sequential

PARQUET = (".parquet", ".pq")

Keep = Callable[[Iterable[Any]], Sequence[Any]]  # `list`, or one that needs less memory
_Open = Callable[[], BinaryIO]
# A value and its delimiter. Then, if it is of a CSV and no gap, its lower case, and that parsed.
_Cell = tuple[Any, str, str, bool | int | float | None]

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
    return list(iterate_records(path, partial(io.BytesIO, data), column, way_out))


def iterate_records(path: str, open_file: _Open, column: str, way_out: str) -> Iterator[Record]:
    """The same, a row at a time. The table is known to be sound only after the last."""
    suffix = re.sub(r"(://[^?]*)\?.*", r"\1", path).lower()
    if suffix.endswith(PARQUET):
        records = _parquet_records(path, open_file)
    else:
        _check_text(path, open_file)
        if suffix.endswith((".csv", ".tsv")):
            records = _csv_records(path, open_file, column, way_out)
        else:
            records = _json_records(path, _lines(open_file))
    first, names, has_column = None, set[str](), False
    for record in records:
        first, has_column = first or record, has_column or bool(record.text(column))
        names.update(record.columns)
        yield record
    check_columns(path, names)
    if first and not has_column:
        found = abridge(list(first.columns))
        raise _table_error(
            path, f"no row has a {column}. The first has the columns {found}. {way_out}"
        )


def values_of(records: Sequence[Record], column: str, keep: Keep = list) -> Sequence[Any]:
    """One column's values, with None for a gap.

    Where most cells of a CSV are numbers the others stay text, so that the column is refused.
    """
    cells = keep(_read_cell(record, column) for record in records)
    filled = sum(bool(text) for _, _, text, _ in cells)
    typed = sum(parsed is not None for *_, parsed in cells)
    if 0 < filled >= 2 * typed or any(text and _is_no_number(text) for _, _, text, _ in cells):
        # "NA" may be a country.
        return keep(value or None if delimiter else value for value, delimiter, _, _ in cells)
    _check_marks(cells, records, column, keep)
    return keep(
        (value if text or not delimiter else None) if parsed is None else parsed
        for value, delimiter, text, parsed in cells
    )


def _read_cell(record: Record, column: str) -> _Cell:
    value = record.columns.get(column)
    text = value.lower() if record.delimiter and value and not is_gap(value) else ""
    return value, record.delimiter, text, _parse_cell(text) if text else None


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


def _parquet_records(path: str, open_file: _Open) -> Iterator[Record]:
    with open_file() as data:
        file = open_parquet(path, data.read())
    with parquet_errors(path):
        batches = file.iter_batches(1024, use_threads=False)
        for number, row in enumerate((row for rows in batches for row in rows.to_pylist()), 1):
            yield Record(path, f"{path}, row {number}", as_json_values(row))


def _lines(open_file: _Open, above: int = 0) -> Iterator[str]:
    with io.TextIOWrapper(open_file(), "utf-8-sig") as lines:
        yield from islice(lines, above, None)


def _check_text(path: str, open_file: _Open) -> None:
    with suppress(UnicodeDecodeError):
        if not any("\0" in line for line in _lines(open_file)):
            return
    raise _table_error(path, 'it is not UTF-8. Save it as such ("CSV UTF-8" in a spreadsheet).')


def _json_records(path: str, lines: Iterable[str]) -> Iterator[Record]:
    for number, line in enumerate(lines, 1):
        if not line.strip():
            continue
        place, rule = f"{path}, line {number}", "each line must be one JSON object"
        try:
            columns = json.loads(line.removesuffix("\n"))
        except json.JSONDecodeError as error:
            raise _table_error(place, f"{rule}: {error.msg}, at column {error.colno}.") from None
        except (RecursionError, ValueError):
            raise _table_error(
                place, "it is nested too deeply, or has too long a number."
            ) from None
        if not isinstance(columns, dict):
            raise _table_error(place, f"{rule}, and this is {line.strip()[:40]}.")
        yield Record(path, place, columns)


def _csv_records(path: str, open_file: _Open, column: str, way_out: str) -> Iterator[Record]:
    above, delimiter = _find_header(path, open_file, column, way_out)
    quote = None if _quotes_nothing(_lines(open_file, above), delimiter) else '"'
    reader = csv.reader(
        _lines(open_file, above),
        delimiter=delimiter,
        quotechar=quote,
        skipinitialspace=True,
        strict=True,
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


def _quotes_nothing(lines: Iterable[str], delimiter: str) -> bool:
    """Whether each line is a whole row, and some cell has a quote that no quoting would write."""
    if delimiter not in _UNQUOTED:
        return False
    widths, has_odd_quote = set(), False
    for row in filter(str.strip, lines):
        widths.add(row.count(delimiter))
        cells = map(str.strip, row.split(delimiter) if '"' in row else ())
        has_odd_quote |= any(cell.startswith('"') and not _QUOTED.fullmatch(cell) for cell in cells)
    return has_odd_quote and len(widths) == 1


def _find_header(path: str, open_file: _Open, column: str, way_out: str) -> tuple[int, str]:
    """The header is the first line that has `column`, and that shows the delimiter too."""
    for number, line in enumerate(_lines(open_file)):
        for delimiter in _DELIMITERS:
            if any(same_column(cell, column) for cell in line.split(delimiter)):
                return number, delimiter
    first = next(filter(None, map(str.strip, _lines(open_file))), "")[:80]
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


def _check_marks(
    cells: Sequence[_Cell], records: Sequence[Record], column: str, keep: Keep
) -> None:
    """Refuse dots and commas that may as well not be decimal points."""

    def numbers_with(mark: str) -> Sequence[tuple[int, str, str]]:
        return keep(
            (row, text, delimiter)
            for row, (_, delimiter, text, parsed) in enumerate(cells)
            if parsed is not None and mark in text
        )

    def refuse(number: tuple[int, str, str], mark: str, meanings: str, way_out: str) -> NoReturn:
        cell = f'{records[number[0]].place}: the {mark} in "{column}", as in {number[1]},'
        raise ShardpipeError(printable(f"{cell} may mark {meanings}. {way_out}"))

    dots, commas = map(numbers_with, ".,")
    if dots and all(delimiter == ";" and _THOUSANDS.fullmatch(text) for _, text, delimiter in dots):
        way_out = "Save the table with commas between its cells, or with no dots for thousands."
        refuse(dots[0], "dot", "thousands or a fraction", way_out)
    # Semicolons are how a spreadsheet with decimal commas saves, and no list has an item like "05".
    is_decimal = any(
        delimiter == ";" or (re.search(",0[0-9]", text) and not _THOUSANDS.fullmatch(text))
        for _, text, delimiter in commas
    )
    spellings = {text for _, text, _ in commas}
    merges = len(set(map(_parse_cell, spellings))) < len(spellings)
    if commas and (dots or merges or not is_decimal):
        way_out = "Write fractions with a dot, thousands with no mark, and lists with spaces."
        refuse(commas[0], "comma", "a fraction, thousands or a list", way_out)


def _table_error(place: str, cause: str) -> ShardpipeError:
    return ShardpipeError(printable(f"{place}: {cause}"))
