"""A column: one number, boolean or short text for each sample, or none.

`Column` is the stored form, and `Cells` is what reading some samples of one gives. A new column is
put together by `assemble`, from the cells of each shard, table or array that has a part of it.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from datetime import date
from decimal import Decimal
from functools import cached_property
from itertools import count, filterfalse
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardpipe.arrays import Flags, Ints
from shardpipe.errors import ShardpipeError, printable

MAX_TEXT_BYTES = 255
BUILT_IN = ("width", "height", "bytes")  # from the index itself, so no column is stored as these

Kind = Literal["number", "boolean", "text"]
Where = Ints | slice

_KINDS: dict[type, Kind] = {bool: "boolean", int: "number", float: "number", str: "text"}
_NOUNS = {"number": "a number", "boolean": "true or false", "text": "text"}


@dataclass(frozen=True)
class Column:
    """A column as it is stored. A float marks a gap with NaN, and all else with `missing`."""

    kind: Kind
    values: NDArray[Any]
    missing: int | None = None
    labels: "TextValues | None" = None

    def __call__(self, where: Where) -> "Cells":
        values = self.values[where]
        if values.dtype.kind == "f":
            present = values == values
        elif self.missing is None:
            present = np.ones(len(values), np.bool_)
        else:
            present = values != values.dtype.type(self.missing)
        return Cells(self.kind, values, present, self.labels)

    def equals(self, other: "Column") -> bool:
        """Whether both store the same values in the same way."""
        pairs = [(self.values, other.values)]
        if self.labels and other.labels:
            pairs += [(self.labels.text, other.labels.text), (self.labels.ends, other.labels.ends)]
        is_alike = (self.kind, self.missing) == (other.kind, other.missing)
        return is_alike and all(np.array_equal(a, b, equal_nan=True) for a, b in pairs)


class Cells(NamedTuple):
    """The values of some samples. Where one is not `present`, its value means nothing."""

    kind: Kind
    values: NDArray[Any]  # for text, numbers into `labels`
    present: Flags
    labels: "TextValues | None" = None

    def array(self, rows: Flags | None = None) -> NDArray[Any]:
        """As users get them: with NaN or None in the gaps, exact, and in no narrow type."""
        values, present = (a if rows is None else a[rows] for a in (self.values, self.present))
        if self.labels is not None:
            texts = np.full(len(values), None, object)
            texts[present] = self.labels.strings[values[present]]
            return texts
        if not present.all():
            exact = values if fits_float(values[present]) else values.astype(object)
            return np.where(present, exact, np.nan)
        if self.kind == "boolean":
            return values.astype(np.bool_)
        is_narrow = values.dtype.kind in "iu" and values.dtype != np.uint64
        return values.astype(np.int64 if is_narrow else values.dtype)


class TextValues:
    """The distinct texts of a column, stored end to end and decoded when first needed."""

    def __init__(self, text: NDArray[np.uint8], ends: Ints) -> None:
        self.text, self.ends = text, ends

    @classmethod
    def of(cls, texts: Sequence[str]) -> "TextValues":
        encoded = [text.encode(errors="surrogatepass") for text in texts]
        ends = np.cumsum(list(map(len, encoded)), dtype=np.int64)
        return cls(np.frombuffer(b"".join(encoded), np.uint8), ends)

    def __len__(self) -> int:
        return len(self.ends)

    @cached_property
    def strings(self) -> NDArray[np.object_]:
        data, ends = self.text.tobytes(), self.ends.tolist()
        spans = zip([0, *ends], ends, strict=False)
        texts = (data[start:end].decode(errors="surrogatepass") for start, end in spans)
        return np.fromiter(texts, object, len(ends))


class Piece(NamedTuple):
    """Part of a column that is being put together."""

    samples: Where
    cells: Cells
    origin: Callable[[int], str]  # names the place that a cell came from, for a message


class UnstorableValue(ShardpipeError):
    """Values that make no column."""


def cells_of(name: str, values: Sequence[Any], origin: Callable[[int], str]) -> Cells:
    """From Python's values, with None or NaN for a gap."""
    values = [value if type(value) in _KINDS else to_python(value) for value in values]
    present = np.array([not _is_gap(value) for value in values], np.bool_)
    rows = np.flatnonzero(present).tolist()
    firsts = {_KINDS.get(type(values[row]), "other"): row for row in reversed(rows)}
    if "other" in firsts:
        row = firsts["other"]
        raise _unstorable(name, f"{origin(row)} has {values[row]!r:.40}, which is no single value")
    if len(firsts) > 1:
        first, second = sorted(firsts.values())[:2]
        raise _mixed_types(
            name, *(f"{origin(row)} has {values[row]!r:.40}" for row in (first, second))
        )

    given = [values[row] for row in rows]
    kind, labels = _KINDS[type(given[0])] if given else "number", None
    if kind == "text":
        numbers: dict[str, int] = {}
        given = [numbers.setdefault(text, len(numbers)) for text in given]
        labels = TextValues.of(list(numbers))
    found = _to_numbers(name, given)
    every = np.full(len(values), np.nan if found.dtype.kind == "f" else 0, found.dtype)
    every[present] = found
    return Cells(kind, every, present, labels)


def as_array(values: Any) -> NDArray[Any]:
    """From whatever a user holds a column in, with no value changed."""
    if hasattr(values, "detach"):  # a tensor, perhaps on a GPU or of a type that NumPy lacks
        is_short = values.is_floating_point() and values.element_size() < 4
        values = (values.float() if is_short else values).numpy(force=True)
    elif hasattr(values, "to_pylist"):  # Arrow, whose gaps would make floats of whole numbers
        values = values.to_pylist()
    elif hasattr(values, "isna") and values.ndim == 1 and values.isna().any():  # pandas, likewise
        values = values.to_numpy(object, na_value=None)
    elif np.ma.is_masked(values):
        values = values.tolist()
    is_plain = isinstance(values, list | tuple)  # NumPy would make text of all, if one is text
    return np.fromiter(values, object, len(values)) if is_plain else np.asarray(values)


def cells_of_array(name: str, array: NDArray[Any], origin: Callable[[int], str]) -> Cells:
    if array.dtype.kind not in "biuf":
        return cells_of(name, list(array) if array.dtype.kind in "Mm" else array.tolist(), origin)
    present = array == array
    return Cells("boolean" if array.dtype.kind == "b" else "number", array, present)


def assemble(name: str, length: int, pieces: Sequence[Piece]) -> Column:
    """The narrowest column that holds some pieces. Samples that are in none have no value."""
    pieces = [piece for piece in pieces if piece.cells.present.any()]
    if not pieces:
        return Column("number", np.full(length, np.nan, np.float32))
    kind = pieces[0].cells.kind
    for piece in pieces:
        if piece.cells.kind != kind:
            places = (
                f"{origin(int(cells.present.argmax()))} has {_NOUNS[cells.kind]}"
                for _, cells, origin in (pieces[0], piece)
            )
            raise _mixed_types(name, *places)
    labels = None
    if kind == "text":
        labels, pieces = _with_common_labels(name, pieces)

    found = [cells.values[cells.present] for _, cells, _ in pieces]
    covered = np.zeros(length, np.bool_)
    for samples, cells, _ in pieces:
        covered[samples] |= cells.present
    dtype, missing = _choose_storage(name, found, has_gaps=not covered.all())
    values = np.full(length, np.nan if dtype.kind == "f" else missing or 0, dtype)
    for (samples, cells, _), own in zip(pieces, found, strict=True):
        if isinstance(samples, slice):
            values[samples][cells.present] = own
        else:
            values[samples[cells.present]] = own
    return Column(kind, values, missing, labels)


def narrow_floats(column: Column) -> Column:
    """In 32 bits, if that loses nothing. JSON gives every float back with 64."""
    if column.values.dtype != np.float64:
        return column
    with np.errstate(over="ignore"):
        narrow = column.values.astype(np.float32)
    is_exact = np.array_equal(narrow, column.values, equal_nan=True)
    return Column(column.kind, narrow) if is_exact else column


def fits_float(values: NDArray[Any]) -> bool:
    """Whether a float64 tells each of them from its neighbours."""
    if values.dtype.kind not in "iu":
        return True
    return max(int(values.max(initial=0)), -int(values.min(initial=0))) <= 2**53


def to_python(value: object) -> object:
    """NumPy's numbers as Python's, and dates as text in ISO form."""
    if isinstance(value, np.timedelta64):
        return float(value / np.timedelta64(1, "s"))
    if isinstance(value, date | np.datetime64):
        return str(value).replace("T", " ") if value == value else None
    return value.item() if isinstance(value, np.generic) else value


def _is_gap(value: object) -> bool:
    return value is None or (isinstance(value, float) and value != value)


def _to_numbers(name: str, given: list[Any]) -> NDArray[Any]:
    """Whole numbers stay exact, or are refused."""
    if not any(isinstance(number, float) for number in given):
        for dtype in np.int64, np.uint64:
            limits = np.iinfo(dtype)
            if limits.min <= min(given, default=0) and max(given, default=0) <= limits.max:
                return np.array(given, dtype)
    if large := next((n for n in given if isinstance(n, int) and abs(n) > 2**53), None):
        raise _inexact_number(name, large)
    return np.array(given, np.float64)


def _with_common_labels(name: str, pieces: Sequence[Piece]) -> tuple[TextValues, list[Piece]]:
    def used() -> Iterator[str]:
        for _, (_, codes, present, labels), origin in pieces:
            assert labels is not None
            sizes = np.diff(labels.ends.astype(np.int64), prepend=0).take(codes, mode="clip")
            if len(long := np.flatnonzero(present & (sizes > MAX_TEXT_BYTES))):
                place, size = origin(int(long[0])), sizes[long[0]]
                raise _unstorable(
                    name, f"{place} has a text of {size:,} bytes, past {MAX_TEXT_BYTES}"
                )
            yield from labels.strings[np.unique(codes[present])]

    numbers = {text: number for number, text in enumerate(sorted(set(used())))}
    renumbered = []
    for piece in pieces:
        assert piece.cells.labels is not None
        new = np.array([numbers.get(text, 0) for text in piece.cells.labels.strings])
        codes = new.take(piece.cells.values, mode="clip")
        renumbered.append(piece._replace(cells=piece.cells._replace(values=codes)))
    return TextValues.of(list(numbers)), renumbered


def _choose_storage(
    name: str, found: list[NDArray[Any]], has_gaps: bool
) -> tuple[np.dtype[Any], int | None]:
    """The type to store some values in, and the whole number that marks a gap."""
    if any(values.dtype.kind == "f" for values in found):
        for values in filterfalse(fits_float, found):
            raise _inexact_number(name, max(int(values.min()), int(values.max()), key=abs))
        return np.result_type(np.float32, *(values.dtype for values in found)), None
    low, high = min(int(v.min()) for v in found), max(int(v.max()) for v in found)
    for dtype in "uint8", "int8", "uint16", "int16", "uint32", "int32", "int64", "uint64":
        limits = np.iinfo(dtype)
        if limits.min <= low and high + has_gaps <= limits.max:
            return np.dtype(dtype), high + 1 if has_gaps else None
        if limits.bits == 64 and limits.min <= low and high == limits.max:  # a hash, perhaps
            free = (n for n in count(high, -1) if not any((v == n).any() for v in found))
            return np.dtype(dtype), next(free)
    raise _inexact_number(name, high)


def _inexact_number(name: str, number: int) -> UnstorableValue:
    cause = f"no 64-bit type holds both {Decimal(number):.30} and its other values exactly"
    return _unstorable(name, f"{cause}. Give them all as text, or all as whole numbers of one sign")


def _mixed_types(name: str, *places: str) -> UnstorableValue:
    found = ", and ".join(places)
    return _unstorable(
        name, f"its values are of several types: {found}. Correct or empty the odd ones"
    )


def _unstorable(name: str, cause: str) -> UnstorableValue:
    return UnstorableValue(printable(f'"{name}" cannot be a column: {cause}.'))
