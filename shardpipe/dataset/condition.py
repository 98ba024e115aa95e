"""A condition on columns, such as "score > 5 and lang in ['en', 'de']". It is parsed, never run."""

import ast
import keyword
import operator
import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from datetime import datetime, timedelta
from functools import partial, reduce
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from shardpipe.arrays import Flags
from shardpipe.errors import ShardpipeError, printable
from shardpipe.manifest.columns import fits_float
from shardpipe.manifest.main_image import having
from shardpipe.manifest.records import is_gap
from shardpipe.manifest.view import ColumnReader, View

_MAX_LENGTH = 100_000  # characters

_Test = Callable[[slice], Flags]  # for a stretch of samples
_Value = bool | int | float | str

_COMPARISONS: dict[type, Callable[[Any, Any], Any]] = {
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
}
_MIRRORED: dict[Any, Any] = {operator.lt: operator.gt, operator.le: operator.ge}
_MIRRORED |= {after: before for before, after in _MIRRORED.items()}
_SYNTAX = "and", "or", "not", "in", "is"
_AS_IN_SQL = {word.upper(): word for word in _SYNTAX} | {"null": "None", "NULL": "None"}
_AS_IN_SQL |= {"true": "True", "TRUE": "True", "false": "False", "FALSE": "False"}
# A quote that is never closed runs to the end, so that no text is gone through twice.
_WORD = re.compile(r""""(?:\\.|[^"\\])*"?|'(?:\\.|[^'\\])*'?|`([^`]+)`|(?<![\w.])(\w+)|\s""", re.S)
_NUMERAL = re.compile(  # a number or a date, of any form
    r"[+-]?[0-9][0-9.,:/-]*([ T][0-9].*)?"
    r"|(?i:(\w+\W+){0,2}(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\W+[0-9].*)"
)
_MOMENT = re.compile(
    r"(?P<year>\d{4})(-(?P<month>\d\d)(-(?P<day>\d\d)"
    r"([T ](?P<hour>\d\d)(:(?P<minute>\d\d)(:(?P<second>\d\d)([.,](?P<part>\d{1,9}))?)?)?"
    r" ?(?P<zone>Z|UTC|[+-]\d\d(:?\d\d)?)?)?)?)?"
)
_RULE = (
    "A condition compares columns with ==, !=, <, <=, >, >= or in, and joins comparisons with and, "
    "or and not. Text goes in quotes, and a column with an unusual name in `backticks`."
)


def filter_view(view: View, condition: str) -> View:
    """The samples that meet a condition."""
    if len(condition) > _MAX_LENGTH:
        raise ShardpipeError(
            f"A condition has at most {_MAX_LENGTH:,} characters, not {len(condition):,}. For a "
            "long list, use keep(), or give where() an array."
        )
    parser = _Parser(condition, view)
    test = parser.parse()
    view = replace(view, own_filters=view.own_filters | parser.named)
    return view.narrowed(map(test, view.spans()))


def filter_or_refuse(view: View, condition: str | None) -> View:
    """The same for a command's --where, which may be absent and must leave a sample."""
    narrower = view if condition is None else filter_view(view, condition)
    if not len(narrower):
        raise ShardpipeError(printable(f"No sample of {view.manifest} meets {condition!r:.200}."))
    return narrower


class _Operand(NamedTuple):
    """A column in a condition."""

    name: str
    read: ColumnReader

    @property
    def is_text(self) -> bool:
        return self.read(slice(0)).kind == "text"

    @property
    def texts(self) -> list[str]:
        """The distinct ones, by their numbers."""
        labels = self.read(slice(0)).labels
        return [] if labels is None else list(labels.strings)


class _Parser:
    """Turns each part of a condition into a `_Test`, checking its names and types on the way."""

    def __init__(self, text: str, view: View) -> None:
        self._text, self._view = text, view
        self.named: set[str] = set()  # the columns met so far
        self._names: dict[str, str] = {}  # of columns, by the identifier that stands for each

    def parse(self) -> _Test:
        try:
            tree = ast.parse(_WORD.sub(self._respell, self._text).strip(), mode="eval")
            return self._test(tree.body)
        except (SyntaxError, ValueError):
            raise self._error(f"there is a mistake of syntax. {_RULE}") from None
        except (RecursionError, MemoryError):
            raise self._error("the parts are nested too deeply.") from None

    def _respell(self, match: re.Match[str]) -> str:
        """Python's spelling of a word. A column may be named `class`, which is no identifier."""
        quoted, word = match.groups()
        reserved = word and keyword.iskeyword(word) and word not in _SYNTAX
        if quoted or (reserved and word in self._view.columns):
            stand_in = f"__column_{len(self._names)}"
            self._names[stand_in] = quoted or word
            return f" {stand_in} "
        if word and word not in self._view.columns:
            return _AS_IN_SQL.get(word, word)
        return " " if match[0].isspace() else match[0]

    def _test(self, node: ast.expr) -> _Test:
        match node:
            case ast.BoolOp(op, values):
                join = operator.and_ if isinstance(op, ast.And) else operator.or_
                return _combine(join, list(map(self._test, values)))
            case ast.UnaryOp(ast.Not(), operand):
                test = self._test(operand)
                return lambda span: ~test(span)
            case ast.Compare(left, ops, others):
                pairs = zip(ops, pairwise([left, *others]), strict=True)
                return _combine(operator.and_, [self._comparison(op, *pair) for op, pair in pairs])
            case ast.Name():
                column = self._column(node)
                if column.read(slice(0)).kind != "boolean":
                    raise self._error(f'"{column.name}" is not true or false, so compare it.')
                return _test_values(column, lambda values: values != 0)
            case ast.Call(ast.Name("has"), [ast.Constant(str() as text)], []):
                wanted = (extension.strip(" .").lower() for extension in text.split(";"))
                known = tuple(filter(self._view.manifest.fields.__contains__, wanted))
                return having(self._view.manifest, known).__getitem__
        raise self._not_understood(node)

    def _comparison(self, op: ast.cmpop, left: ast.expr, right: ast.expr) -> _Test:
        if isinstance(right, ast.Constant) and right.value is None:
            if isinstance(op, ast.Is | ast.IsNot):
                read, wanted = self._column(left).read, isinstance(op, ast.IsNot)
                return lambda span: read(span).present == wanted
            raise self._error('write "x is None" for the samples that have no value.')
        if isinstance(op, ast.In | ast.NotIn):
            if isinstance(right, ast.Name):
                raise self._error(
                    '"in" takes a list of values, and does not search a text. For that, give '
                    "where() an array, as [word in (text or '') for text in data.column(name)]."
                )
            return self._membership(self._column(left), right, isinstance(op, ast.NotIn))
        if type(op) not in _COMPARISONS:
            raise self._error('"is" goes only with None. Use == instead.')
        compare = _COMPARISONS[type(op)]
        if isinstance(left, ast.Name) and isinstance(right, ast.Name):
            return self._between_columns(compare, self._column(left), right)
        if isinstance(right, ast.Name):
            left, right, compare = right, left, _MIRRORED.get(compare, compare)
        value = self._value(right, column := self._column(left))
        if compare in (operator.eq, operator.ne):
            return self._is_among(column, [value], compare is operator.ne)
        if not isinstance(value, str):
            return _test_values(column, lambda values: _compare(compare, values, value))
        texts, (bound,) = self._make_comparable(column, [value], ordered=True)
        if bound is None:
            raise self._error(f'"{column.name}" holds dates, and {value!r} is none.')
        return _test_texts(column, [text is not None and compare(text, bound) for text in texts])

    def _membership(self, column: _Operand, node: ast.expr, invert: bool) -> _Test:
        items = node.elts if isinstance(node, ast.List | ast.Tuple | ast.Set) else [node]
        return self._is_among(column, [self._value(item, column) for item in items], invert)

    def _is_among(self, column: _Operand, values: list[Any], invert: bool) -> _Test:
        if column.is_text:
            texts, values = self._make_comparable(column, values, ordered=False)
            listed = set(values)
            return _test_texts(column, [(text in listed) != invert for text in texts])
        dtype = column.read(slice(0)).values.dtype  # 0.1 is meant as the column has it
        if dtype.kind != "f":
            low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
            values = [int(n) for n in values if low <= n <= high and n == int(n)]
        return _test_values(
            column, partial(np.isin, test_elements=np.array(values, dtype), invert=invert)
        )

    def _make_comparable(
        self, column: _Operand, others: list[str], ordered: bool
    ) -> tuple[list[Any], list[Any]]:
        """A column's distinct texts and some others: as moments, if they are dates."""
        texts = column.texts
        try:
            if moments := _as_moments(texts, others):
                return moments
        except ValueError as error:
            raise self._error(f'"{column.name}" holds dates, and {error}.') from None
        if (
            ordered
            and any(map(_NUMERAL.fullmatch, others))
            and (odd := _find_missorted(texts, others))
        ):
            raise self._error(
                f'"{column.name}" holds text such as {odd!r:.40}, whose order is not that of '
                "numbers or dates. Convert it with with_column(), to numbers or to dates such as "
                "2024-01-31."
            )
        return texts, others

    def _between_columns(
        self, compare: Callable[[Any, Any], Any], first: _Operand, node: ast.Name
    ) -> _Test:
        if first.is_text and self._names.get(node.id, node.id) not in self._view.columns:
            raise self._error(f'there is no column "{node.id}". If it is text, put it in quotes.')
        second = self._column(node)
        if first.is_text != second.is_text:
            raise self._error(f'only one of "{first.name}" and "{second.name}" is text.')

        by_label: Sequence[Any] = None, None
        if first.is_text:
            ordered = compare in _MIRRORED
            by_label = [
                np.array(t, object) for t in self._make_comparable(first, second.texts, ordered)
            ]

        def test(span: slice) -> Flags:
            cells = first.read(span), second.read(span)
            both: Flags = cells[0].present & cells[1].present
            sides = [own.values[both] for own in cells]
            if first.is_text:
                sides = [texts[codes] for texts, codes in zip(by_label, sides, strict=True)]
                known = (sides[0] != None) & (sides[1] != None)  # noqa: E711 (of arrays)
                both[both.copy()], sides = known, [side[known] for side in sides]
            both[both.copy()] = _compare(compare, *sides)
            return both

        return test

    def _column(self, node: ast.expr) -> _Operand:
        if not isinstance(node, ast.Name):
            raise self._not_understood(node)
        name = self._names.get(node.id, node.id)
        self.named.add(name)
        return _Operand(name, self._view.reader(name))

    def _value(self, node: ast.expr, column: _Operand) -> _Value:
        """A constant that a column is compared with."""
        match node:
            case ast.Constant(bool() | int() | float() | str() as value):
                pass
            case ast.UnaryOp(ast.USub(), ast.Constant(int() | float() as number)):
                value = -number
            case _:
                raise self._not_understood(node)
        if isinstance(value, int) and abs(value) >> 64:
            raise self._error("a whole number has at most 64 bits.")
        if column.is_text != isinstance(value, str):
            kind, hint = "numbers", "Give a number, with no quotes"
            if column.is_text:
                kind, hint = "text", "Put it in quotes"
            raise self._error(f'"{column.name}" holds {kind}, unlike {value!r:.40}. {hint}.')
        return value

    def _not_understood(self, node: ast.expr) -> ShardpipeError:
        part = re.sub(r"__column_\d+", lambda m: self._names.get(m[0], m[0]), ast.unparse(node))
        way_out = " To compute a value, use with_column()." * isinstance(node, ast.BinOp | ast.Call)
        return self._error(f"{part:.60} is not understood there. {_RULE}{way_out}")

    def _error(self, cause: str) -> ShardpipeError:
        return ShardpipeError(printable(f"In the condition {self._text!r:.200}, {cause}"))


def _find_missorted(texts: list[str], others: list[str]) -> str | None:
    """One of some numerals that do not sort as text does, as "10" before "9"."""
    if 2 * sum(bool(_NUMERAL.fullmatch(text)) for text in texts) < len(texts):
        return None
    forms = {re.sub("[0-9]", "0", text): text for text in (*others, *texts)}
    odd = [text for form, text in forms.items() if not re.fullmatch("0+|(0000[-/:]|00:).*", form)]
    return odd[-1] if odd else texts[0] if len(forms) > 1 and texts else None


def _combine(join: Callable[[Flags, Flags], Flags], tests: list[_Test]) -> _Test:
    return lambda span: reduce(join, (test(span) for test in tests))


def _test_values(column: _Operand, holds: Callable[[Any], Any]) -> _Test:
    """A test of one column's values, which a sample with no value fails."""

    def test(span: slice) -> Flags:
        _, values, present, _ = column.read(span)
        passed: Flags = holds(values) & present
        return passed

    return test


def _test_texts(column: _Operand, passed: list[bool]) -> _Test:
    return _test_values(column, partial(np.array([*passed, False]).take, mode="clip"))


def _compare(compare: Callable[[Any, Any], Any], values: Any, other: Any) -> Any:
    """Exactly: NumPy would round large whole numbers to compare them with floats."""
    if np.asarray(other).dtype.kind == "f" and not fits_float(values):
        values = values.astype(object)
    elif isinstance(other, np.ndarray) and values.dtype.kind == "f" and not fits_float(other):
        other = other.astype(object)
    return compare(values, other)


def _as_moments(cells: list[str], others: list[str]) -> tuple[list[Any], list[Any]] | None:
    """For a column of ISO dates: its cells and some other texts as nanoseconds, or None for a gap.

    Times with no zone are compared with the clock times of those that have one. `ValueError` says
    why the others cannot be compared.
    """
    ours: list[_Moment | None] = []
    for cell in cells:
        ours.append(moment := _parse_moment(cell))
        if not (moment.has_day if moment else is_gap(cell)):
            return None
    if not any(ours):
        return None
    theirs = list(map(_parse_moment, others))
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


def _parse_moment(text: str) -> _Moment | None:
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
    if offset := match["zone"]:
        hours, minutes = divmod(int(re.sub(r"\D", "", offset).ljust(4, "0")), 100)
        zone = (60 * hours + minutes) * 60 * 10**9 * (-1 if offset[0] == "-" else 1)
    return _Moment(clock, zone, bool(match["day"]))
