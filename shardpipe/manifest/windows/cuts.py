"""Where a manifest's samples are cut into windows: as listed, at regular steps, or into tiles.

A `Cuts` holds something for each file and nothing more for each window, whose bounds it works out
when asked. So regular windows take no memory, however many they are.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from functools import partial
from numbers import Real
from typing import Any

import numpy as np

from shardpipe.arrays import Ints, Runs, chunks_of, lazy_array
from shardpipe.codecs.table import is_spatial, listed_codec
from shardpipe.codecs.video.timing import ROUNDING, Floats, count_between
from shardpipe.errors import ShardpipeError, printable, whole_number
from shardpipe.manifest.columns import Column, Where
from shardpipe.manifest.main_image import clip_members, has_clips
from shardpipe.manifest.read import Manifest
from shardpipe.manifest.view import built_in_columns
from shardpipe.manifest.windows.stored import CutShapes, Documents, Form, WindowList
from shardpipe.storage.address import safe_repr

MAX_WINDOWS = 2_000_000_000  # as many as an epoch may have
OVERRUN = 0.05  # seconds, or else one frame, by which a rounded end may lie past its file's

_NO_LENGTH = "it has no video or sound that the index could read"


class Cuts(ABC):
    """The windows of all of a manifest's samples, numbered file after file.

    Attributes:
        runs: The windows of each file.
        name: All that the bounds depend on, beside the files.
        columns: The columns of a table, by window.
        cut_shapes: Those that the index has stored.
    """

    runs: Runs
    name: str
    form = Form()
    documents: Documents | None = None
    columns: Mapping[str, Column] = {}
    cut_shapes: CutShapes | None = None

    @abstractmethod
    def bounds(self, windows: Where) -> Floats:
        """As a `WindowTable` has them."""

    @abstractmethod
    def bound_columns(self) -> dict[str, Column]:
        """Those that say where each window lies."""

    @abstractmethod
    def explain_none(self) -> str:
        """Why a file has no window."""

    def find_bad(self) -> Ints:
        """The windows that cannot be used, in order."""
        return np.zeros(0, np.int64)

    def explain_bad(self, window: int) -> str:
        raise NotImplementedError

    def _number(self, counts: Floats) -> Runs:
        if (total := counts.sum()) > MAX_WINDOWS:
            raise ShardpipeError(
                f"That makes {total:,.0f} windows, past the limit of {MAX_WINDOWS:,}. Take a "
                "longer step."
            )
        return Runs(counts.astype(np.int64).cumsum())


class TimedCuts(Cuts):
    """Stretches of videos and recordings."""

    def __init__(self, files: Manifest) -> None:
        columns = built_in_columns(files)
        if "seconds" not in columns:
            lacks_pyav = clip_members(files) and not has_clips(files)
            way_out = "Index it again, with PyAV installed and --video."
            raise ShardpipeError(
                printable(f"Windows in time need the lengths of videos or sound, and {files} has ")
                + "none. "
                + (way_out if lacks_pyav else "For tiles of arrays, pass length=(256, 256).")
            )
        # By file, with NaN where it has none. A still has one frame and 0 seconds.
        self._seconds, self._frames = (
            columns[name](slice(None)).array().astype(np.float64)
            if name in columns
            else np.full(len(files), np.nan)
            for name in ("seconds", "frames")
        )
        is_cover = (self._frames == 1) & (self._seconds > 0)  # an image beside a recording
        self._frames[is_cover] = np.nan
        self._period = np.where(self._seconds > 0, self._seconds / self._frames, np.nan)

    @staticmethod
    def can_cut(files: Manifest) -> bool:
        return "seconds" in built_in_columns(files)

    @abstractmethod
    def times(self, windows: Where) -> tuple[Floats, Floats]:
        """The start and end of each, in seconds."""

    def bounds(self, windows: Where) -> Floats:
        start, end = self.times(windows)
        return np.column_stack([start, end, np.zeros((len(start), 2))])

    def count_frames(self, frames: Floats, seconds: Floats, windows: Where) -> Ints:
        """In each window, of clips with these `frames` and `seconds` by file. NaN gives 0."""
        own = [self.runs.spread(values, windows) for values in (frames, seconds)]
        with np.errstate(all="ignore"):  # a bad window's count means nothing
            counts = count_between(own[0], own[1], *self.times(windows))
        return np.where(own[0] > 0, np.maximum(counts, 1), 0)

    def bound_columns(self) -> dict[str, Column]:
        columns = {
            name: Column("number", lazy_array(len(self.runs), partial(self._time_column, name)))
            for name in ("start", "end", "seconds")
        }
        if (self._frames > 0).any():
            frames = partial(self.count_frames, self._frames, self._seconds)
            columns["frames"] = Column("number", lazy_array(len(self.runs), frames), 0)
        return columns

    def _time_column(self, name: str, windows: Where) -> Floats:
        start, end = self.times(windows)
        values = end - start if name == "seconds" else start if name == "start" else end
        return values.round(9)  # so that 2.1 to 4.1 is not under 2


class ListedCuts(TimedCuts):
    """Those of a list: from the samples' own documents, or from a table."""

    def __init__(
        self,
        files: Manifest,
        listed: WindowList,
        documents: Documents | None = None,
        columns: Mapping[str, Column] | None = None,
    ) -> None:
        super().__init__(files)
        self._listed, self.documents, self.columns = listed, documents, columns or {}
        self.runs, self.name, self.form = Runs(listed.ends), listed.digest, listed.form
        self.cut_shapes = listed.shapes
        self._latest = self._seconds + np.fmax(self._period, OVERRUN)

    def times(self, windows: Where) -> tuple[Floats, Floats]:
        start, end = self._listed.start[windows], self._listed.end[windows]
        if (in_frames := self._listed.in_frames[windows]).any():
            scale = np.where(in_frames, self.runs.spread(self._period, windows), 1)
            start, end = start * scale, end * scale
        return start, np.minimum(end, self.runs.spread(self._seconds, windows))

    def bounds(self, windows: Where) -> Floats:
        bounds, given = super().bounds(windows), self._listed.given(windows)
        bounds[:, 2:] = np.where(given[2] != 0, np.nan_to_num(given[:2], posinf=0, neginf=0), 0).T
        return bounds

    def explain_none(self) -> str:
        member, path, _ = self.form
        return f"it has no windows in {f'{member}.{path}'.rstrip('.') if member else 'the table'}"

    def find_bad(self) -> Ints:
        if (listed := self._listed).bad is not None:
            return listed.bad
        found = [super().find_bad()]
        for some in chunks_of(len(self.runs)):
            start, end = listed.start[some], listed.end[some]
            length, latest = (self.runs.spread(own, some) for own in (self._seconds, self._latest))
            if (in_frames := listed.in_frames[some]).any():
                frames = self.runs.spread(self._seconds / self._period, some).round()
                length, latest = (np.where(in_frames, frames, own) for own in (length, latest))
            is_good = (start >= 0) & (start < end) & (start < length) & (end <= latest)
            found.append(some.start + np.flatnonzero(~is_good))
        return np.concatenate(found)

    def explain_bad(self, window: int) -> str:
        one = np.array([window])
        (start, end, in_frames), (file,) = self._listed.given(one)[:, 0], self.runs.groups(one)
        length, unit = (self._frames, "frames") if in_frames else (self._seconds, "seconds")
        if math.isnan(start) or math.isnan(end):
            return (
                "the window needs start and end as numbers of seconds or as H:MM:SS.sss, or "
                "start_frame and end_frame as whole numbers"
            )
        which = f"the window from {start:.10g} to {end:.10g} {unit}"
        if end <= start:
            return f"{which} is {'empty' if end == start else 'reversed'}"
        if not self._seconds[file] > 0:
            return _NO_LENGTH
        if in_frames and math.isnan(self._period[file]):
            return f"{which} is of a file that has no video"
        return f"{which} is outside its clip, which has {length[file]:.7g}"


class RegularCuts(TimedCuts):
    """One every `step` seconds. The last ends with its file, and a short file is one window."""

    def __init__(self, files: Manifest, length: float, step: float) -> None:
        super().__init__(files)
        self._length, self._step, self.name = length, step, f"{length!r} every {step!r}"
        # A remainder in which no frame begins would only repeat a window. Ten seconds at 29.97
        # fps are 10.01, and a sound's encoder adds a few milliseconds too.
        slack = np.fmin(self._period - 2 * ROUNDING, OVERRUN).clip(ROUNDING)
        slack = slack.clip(max=min(length, step) / 2)
        counts = _count_steps(self._seconds - slack, length, step)
        self.runs = self._number(np.nan_to_num(counts))

    def times(self, windows: Where) -> tuple[Floats, Floats]:
        seconds = self.runs.spread(self._seconds, windows)
        start = _start_at(self.runs.places(windows), seconds, self._length, self._step).round(9)
        return start, np.minimum((start + self._length).round(9), seconds)

    def explain_none(self) -> str:
        return _NO_LENGTH


class TileCuts(Cuts):
    """The same along each axis of an array, with the last axis changing fastest."""

    def __init__(self, files: Manifest, length: Sequence[int | None], step: Sequence[int]) -> None:
        """A None at one end of `length` marks the channels."""
        size = tuple(side for side in length if side is not None)
        self._size, self._step = np.array(size), np.array(step)
        self.form, self.name = Form(tile=size), f"tiles of {tuple(length)} every {tuple(step)}"
        self._sides = _spatial_sides(files, length)
        self._counts = _count_steps(self._sides, self._size, self._step).astype(np.int64)
        self.runs = self._number(self._counts.prod(axis=1, dtype=float) * self._sides.all(axis=1))

    def bounds(self, windows: Where) -> Floats:
        sides, places = (
            self.runs.spread(self._sides, windows),
            self.runs.spread(self._counts, windows),
        )
        rest = self.runs.places(windows)
        for axis in reversed(range(len(self._size))):
            rest, places[:, axis] = np.divmod(rest, places[:, axis])
        return np.hstack([_start_at(places, sides, self._size, self._step), sides], dtype=float)

    def bound_columns(self) -> dict[str, Column]:
        return {
            f"{name}_{axis}": Column(
                "number", lazy_array(len(self.runs), partial(self._edge, name, axis))
            )
            for name in ("start", "end")
            for axis in range(len(self._size))
        }

    def explain_none(self) -> str:
        return f"it has no array or image of {len(self._size)} axes, with or without channels"

    def _edge(self, name: str, axis: int, windows: Where) -> Ints:
        start, side = self.bounds(windows).astype(np.int64).T[axis :: len(self._size)]
        return np.asarray(start if name == "start" else np.minimum(start + self._size[axis], side))


def cut_regularly(files: Manifest, length: Any, step: Any) -> Cuts:
    """From a user's arguments: numbers are seconds, and tuples are an array's elements."""
    if not _is_tuple(length):
        length = _check_seconds("length", length)
        return RegularCuts(files, length, length if step is None else _check_seconds("step", step))
    marked = [None if side is None else whole_number("length", side, least=1) for side in length]
    size = [side for side in marked if side is not None]
    if len(size) not in (2, 3) or marked not in (size, [None, *size], [*size, None]):
        raise ShardpipeError(
            "A tile has 2 or 3 sides, with a None before or after them if you mark the channels, "
            f"as in length=(None, 64, 64, 64), not {safe_repr(length)}."
        )
    steps = size if step is None else step if _is_tuple(step) else [step] * len(size)
    steps = [whole_number("step", side, least=1) for side in steps if side is not None]
    if len(steps) != len(size):
        raise ShardpipeError(f"step needs {len(size)} sides, as length has, not {safe_repr(step)}.")
    return TileCuts(files, marked, steps)


def _count_steps(whole: Any, length: Any, step: Any) -> Floats:
    return np.asarray(np.ceil((whole - length) / step).clip(0) + 1)


def _start_at(place: Ints, whole: Any, length: Any, step: Any) -> Floats:
    return np.asarray(np.minimum(place * step, whole - length).clip(0))


def _spatial_sides(files: Manifest, length: Sequence[int | None]) -> Ints:
    """[file, axis]: those of its largest raster or volume, or zeros.

    An array does not say which of its axes has the channels. Unless `length` does, they are the
    shorter of the two ends. A field that is told otherwise refuses the tile.
    """
    axes, table = len(length) - length.count(None), files.shape_table().astype(np.int64)
    table = np.pad(table, [(0, 0), (0, max(0, axes + 2 - table.shape[1]))])
    rank, sides = table[:, 0], table[:, 1 : axes + 2]
    are_first = sides[:, 0] < sides[:, axes] if len(length) == axes else length[0] is None
    of_arrays = np.where((are_first & (rank > axes))[:, None], sides[:, 1:], sides[:, :-1])
    of_arrays *= ((rank == axes) | (rank == axes + 1))[:, None]
    of_images = sides[:, :axes] * (axes == 2)

    best = np.zeros((len(files), axes), np.int64)
    for extension, field in files.fields.items():
        if field.shape is None or not (is_spatial(extension) or listed_codec(extension).stacks):
            continue
        if listed_codec(extension).has_frames:
            continue
        own = (of_images if is_spatial(extension) else of_arrays)[field.shape]
        samples = np.arange(len(files)) if field.sample is None else field.sample
        # The shortest side decides, so that a long list of points is not taken for a raster.
        is_better = own.min(axis=1) > best[samples].min(axis=1)
        best[samples[is_better]] = own[is_better]
    return best


def _is_tuple(value: object) -> bool:
    """Or a list, or a config's."""
    return isinstance(value, Sequence | np.ndarray) and not isinstance(value, str | bytes)


def _check_seconds(name: str, value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, Real) or not 0 < float(value) < math.inf:
        raise ShardpipeError(
            f"{name} is a number of seconds above 0 or, for tiles, a tuple of sides, not "
            f"{safe_repr(value)}."
        )
    return float(value)
