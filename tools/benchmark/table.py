"""Rows take turns at being measured, and are printed as medians with their spread."""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from operator import itemgetter
from statistics import median
from typing import Any, TypeVar

from tqdm import tqdm

from tools.benchmark.launch import Failure

T = TypeVar("T")
Figures = dict[str, float]
Column = Callable[["Row"], object]


class Row:
    """One thing that is measured: the settings that tell it apart, and each round's figures."""

    def __init__(self, **settings: Any) -> None:
        self.settings = settings
        self.name = ", ".join(map(str, settings.values()))
        self.runs: list[Figures] = []
        self.skipped: str | None = None
        self.failed: str | None = None

    def __getitem__(self, setting: str) -> Any:
        return self.settings[setting]

    @property
    def in_play(self) -> bool:
        return not (self.skipped or self.failed)

    def figures(self, name: str) -> list[float]:
        return [run[name] for run in self.runs if name in run]

    def record(self) -> dict[str, Any]:
        return self.settings | {"runs": self.runs, "skipped": self.skipped, "failed": self.failed}

    @contextmanager
    def noting_failure(self) -> Iterator[None]:
        """One row's failure does not cost the others their figures."""
        try:
            yield
        except Failure as failure:
            print(f"{self.name} failed:\n{failure}", file=sys.stderr)
            self.failed = str(failure).splitlines()[-1]


def take_rounds(rows: list[Row], measure: Callable[[Row], Figures], rounds: int = 1) -> list[Row]:
    for row in tqdm(turns(rows, rounds), "runs", leave=False, disable=None):
        if row.in_play:
            with row.noting_failure():
                row.runs.append(measure(row))
    return rows


def turns(players: Sequence[T], rounds: int) -> list[T]:
    """Every other round goes backwards, so that a drift in the machine's speed favours nobody."""
    return [p for n in range(rounds) for p in (reversed(players) if n % 2 else players)]


@dataclass
class Table:
    """A benchmark's result: a sentence on what was run, its rows, and any columns of its own."""

    about: str
    rows: list[Row]
    columns: dict[str, Column] | None = None

    def markdown(self) -> str:
        rows, columns = [row for row in self.rows if row.in_play], self.columns or plain(self.rows)
        cells = [[str(column(row)) for column in columns.values()] for row in rows]
        lines = [f"| {' | '.join(line)} |" for line in [columns, ["---"] * len(columns), *cells]]
        notes = [f"- {row.name}: skipped: {row.skipped}" for row in self.rows if row.skipped]
        notes += [f"- {row.name}: failed: {row.failed}" for row in self.rows if row.failed]
        return "\n\n".join([self.about, "\n".join(lines), "\n".join(notes)]).strip()


def plain(rows: list[Row]) -> dict[str, Column]:
    """A column for each setting and each figure, under its own name."""
    columns: dict[str, Column] = {name.capitalize(): itemgetter(name) for name in rows[0].settings}
    return columns | {name: figure(name) for row in rows for run in row.runs for name in run}


def figure(name: str, style: str | None = None, factor: float = 1) -> Column:
    return lambda row: spread([value * factor for value in row.figures(name)], style)


def ratios(row: Row, base: Row, name: str) -> list[float]:
    """Each round's own ratio, since the machine drifts less within a round than between them."""
    pairs = zip(row.figures(name), base.figures(name), strict=False)  # `base` may have failed
    return [ours / theirs for ours, theirs in pairs]


def spread(values: list[float], style: str | None = None) -> str:
    """The median, then the lowest and highest. By default they have about three digits."""
    if not values:
        return ""
    style = style or (",.0f" if max(values) >= 100 else ".3g")
    middle, low, high = (format(pick(values), style) for pick in (median, min, max))
    return middle if low == high else f"{middle} ({low} to {high})"
