"""What a manifest stores of windows. docs/reference/formats.md describes each entry.

In a manifest of files, a `WindowList` has what `index --windows` found. In a manifest whose samples
are windows, such as a saved view or a result of `precompute`, a `WindowTable` says what each is.
"""

import hashlib
import math
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta
from decimal import Decimal
from typing import Any, NamedTuple, cast

import numpy as np
from numpy.typing import NDArray

from shardpipe.arrays import Ints
from shardpipe.codecs.video.timing import Floats
from shardpipe.codecs.window import ListItem, Tile, Window
from shardpipe.manifest.columns import Where, to_python

Store = Callable[[NDArray[Any]], str]  # puts an array in the tables, and describes it
Mapped = Callable[[str], NDArray[Any]]  # the reverse
Documents = Callable[[Ints], list[bytes]]  # the table's row of some windows, as JSON, or nothing

FILE = "file"  # the column with the key of each window's file
# The names of a window's bounds in time. A `WindowTable` has 0 for the frames if none were given.
BOUNDS = "start", "end", "start_frame", "end_frame"
# As in "0:01:04.5". With two parts it could be hours and minutes, and a fourth would count frames.
_CLOCK = re.compile(r"(\d{1,9}):([0-5]\d):([0-5]\d(?:[.,]\d+)?)")


class Form(NamedTuple):
    """What the windows of one source have in common."""

    member: str = ""  # the extension of the document that lists them, if one does
    path: str = ""  # of that list
    tile: tuple[int, ...] = ()  # the size of tiles, whose bounds are their start and then `whole`


@dataclass(frozen=True, eq=False)
class WindowTable:
    """The window that each sample of a manifest is."""

    forms: Sequence[Form]
    form: Ints  # [sample]: counted from 1. A result of a Mix has 0 for a sample that is no window.
    number: Ints  # [sample]: its place in its file's list
    bounds: Floats  # [sample, bound], padded with zeros
    documents: Documents | None = None

    def windows(self, samples: Ints) -> list[Window | None]:
        arrays = (array[samples].tolist() for array in (self.form, self.number, self.bounds))
        documents = self.documents(samples) if self.documents else [b""] * len(samples)
        return list(map(self._window, *arrays, documents))

    def _window(self, form: int, number: int, bounds: list[float], row: bytes) -> Window | None:
        if not form:
            return None
        member, path, size = self.forms[form - 1]
        if axes := len(size):
            whole = tuple(map(int, bounds))
            return Window(tile=Tile(whole[:axes], size, whole[axes : 2 * axes]))
        start, end, first, stop = bounds[: len(BOUNDS)]
        item = ListItem(member, path, number) if member else row or None
        return Window(start, end, range(int(first), int(stop)) or None, None, item)

    def describe(self, store: Store) -> dict[str, Any]:
        """Its entry in the JSON."""
        entry: dict[str, Any] = {"forms": [form._asdict() for form in self.forms]}
        entry |= {name: store(getattr(self, name)) for name in ("form", "number", "bounds")}
        if isinstance(self.documents, _StoredDocuments):
            entry |= {name: store(array) for name, array in vars(self.documents).items()}
        return entry

    @classmethod
    def read(cls, entry: Mapping[str, Any], mapped: Mapped, samples: int) -> "WindowTable":
        """Damage is a `ValueError`."""
        forms = [Form(own["member"], own["path"], tuple(own["tile"])) for own in entry["forms"]]
        form, number = mapped(entry["form"]), mapped(entry["number"])
        documents = None
        if "text" in entry:
            documents = _StoredDocuments(mapped(entry["text"]), mapped(entry.get("edges", "")))
        if {len(form), len(number), len(documents.edges) - 1 if documents else samples} != {
            samples
        }:
            raise ValueError("its windows' tables have wrong lengths")
        return cls(forms, form, number, mapped(entry["bounds"]).reshape(samples, -1), documents)


def gather_windows(parts: Sequence[tuple[WindowTable | None, Ints]]) -> WindowTable | None:
    """The table of a new manifest, from some samples of each of several others."""
    tables = [table for table, _ in parts if table]
    if not tables:
        return None
    forms = list(dict.fromkeys(form for table in tables for form in table.forms))
    count, done = sum(len(samples) for _, samples in parts), 0
    form, number = np.zeros(count, np.min_scalar_type(len(forms))), np.zeros(count, np.uint32)
    bounds = np.zeros((count, max(table.bounds[:1].shape[1] for table in tables)))
    rows = [b""] * count if any(table.documents for table in tables) else []
    for table, samples in parts:
        own, done = slice(done, done + len(samples)), done + len(samples)
        if table:
            renumbered = np.array([0, *(forms.index(one) + 1 for one in table.forms)])
            form[own], number[own] = renumbered[table.form[samples]], table.number[samples]
            bounds[own, : table.bounds[:1].shape[1]] = table.bounds[samples]
            if table.documents:
                rows[own] = table.documents(samples)
    documents = None
    if rows:
        edges = np.cumsum([0, *map(len, rows)], dtype=np.uint64)
        documents = _StoredDocuments(np.frombuffer(b"".join(rows), np.uint8), edges)
    return WindowTable(forms, form, number, bounds, documents)


@dataclass(frozen=True, eq=False)
class _StoredDocuments:
    text: NDArray[np.uint8]
    edges: Ints  # [sample + 1]

    def __call__(self, samples: Ints) -> list[bytes]:
        pairs = zip(self.edges[samples].tolist(), self.edges[samples + 1].tolist(), strict=True)
        return [self.text[start:end].tobytes() for start, end in pairs]


class CutShapes(NamedTuple):
    """The shapes of the windows' parts of clips."""

    by_field: Mapping[str, Ints]  # for each extension of clips, [window]: the number of its shape
    sides: Ints  # those of the shapes that follow the manifest's own, row after row


@dataclass(frozen=True, eq=False)
class WindowList:
    """The windows of a manifest's samples, file after file, as they were given."""

    form: Form
    ends: Ints  # [sample]: the windows of the samples up to it, and its own
    start: Floats  # [window], or NaN if it is not a number
    end: Floats
    in_frames: NDArray[np.uint8]  # [window]: 1 if those two count frames, and not seconds
    digest: str  # of those four arrays
    bad: Ints | None = None  # the windows that cannot be used, if they were looked for
    shapes: CutShapes | None = None  # likewise

    @classmethod
    def of(cls, form: Form, counts: Ints, bounds: Floats) -> "WindowList":
        """`counts` are each sample's windows, and `bounds` the three arrays, as rows."""
        start, end = (np.ascontiguousarray(row, "<f8") for row in bounds[:2])
        arrays = np.cumsum(counts, dtype="<i8"), start, end, bounds[2].astype(np.uint8)
        digest = hashlib.sha256()
        for array in arrays:
            digest.update(array.data)
        return cls(form, *arrays, digest.hexdigest()[:32])

    def given(self, windows: Where) -> Floats:
        """The `bounds` of some."""
        return np.stack([self.start[windows], self.end[windows], self.in_frames[windows]])

    def of_samples(self, kept: NDArray[np.bool_]) -> "WindowList":
        counts = np.diff(self.ends, prepend=0)
        return self.of(self.form, counts[kept], self.given(np.flatnonzero(kept.repeat(counts))))

    def describe(self, store: Store) -> dict[str, Any]:
        """Its entry in the JSON."""
        arrays: dict[str, Any] = {name: store(getattr(self, name)) for name in _LIST_ARRAYS}
        if self.bad is not None and self.shapes:
            arrays |= {"bad": store(self.bad), "sides": store(self.shapes.sides)}
            arrays["shape"] = {name: store(own) for name, own in self.shapes.by_field.items()}
        return {"member": self.form.member, "path": self.form.path, "digest": self.digest, **arrays}

    @classmethod
    def read(cls, entry: Mapping[str, Any], mapped: Mapped, samples: int) -> "WindowList":
        """Damage is a `ValueError`."""
        ends, start, end, in_frames = (mapped(entry[name]) for name in _LIST_ARRAYS)
        by_field = {name: mapped(own) for name, own in entry.get("shape", {}).items()}
        lengths = set(map(len, [start, end, in_frames, *by_field.values()]))
        if len(ends) != samples or lengths != {int(ends[-1])}:
            raise ValueError("its windows' tables have wrong lengths")
        form = Form(entry["member"], entry["path"])
        bad = shapes = None
        if "bad" in entry:
            bad, shapes = mapped(entry["bad"]), CutShapes(by_field, mapped(entry.get("sides", "")))
        return cls(form, ends, start, end, in_frames, entry["digest"], bad, shapes)


def to_number(value: object) -> float:
    """One of a window's `BOUNDS`, as a document or a table has it, or NaN."""
    value = value.total_seconds() if isinstance(value, timedelta) else to_python(value)
    if isinstance(value, str) and (clock := _CLOCK.fullmatch(value.strip())):
        hours, minutes, seconds = (Decimal(part.replace(",", ".")) for part in clock.groups())
        value = 3600 * hours + 60 * minutes + seconds
    with suppress(ValueError, TypeError, OverflowError):
        if not isinstance(value, bool) and math.isfinite(number := float(cast(Any, value))):
            return number
    return math.nan


def bounds_of(given: Floats) -> Floats:
    """Those of a `WindowList`, from a row for each of the `BOUNDS`. Frames, being exact, win."""
    in_frames = (given[2:] == given[2:].round()).all(axis=0)
    return np.vstack([np.where(in_frames, given[2:], given[:2]), in_frames])


_LIST_ARRAYS = "ends", "start", "end", "in_frames"

# As `format` checks the JSON.
TABLE_FORM = {
    "forms": [{"member": str, "path": str, "tile": [range(1, 1 << 32)]}],
    **dict.fromkeys(["form", "number", "bounds", "text?", "edges?"], str),
}
LIST_FORM = {
    "shape?": {str: str},
    **dict.fromkeys(["member", "path", "digest", *_LIST_ARRAYS, "bad?", "sides?"], str),
}
